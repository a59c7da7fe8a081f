"""`silu(gate) * up` before a ternq op -> ternq.gate, which the dispatch that rounds the activations then computes.

ReLU, its square and a sigmoid count too.
"""

import itertools
from collections.abc import Iterator
from typing import Any

from iree.compiler import ir

from ternq_iree.core.limits import NORM_MULTIPLE
from ternq_iree.core.options import Options
from ternq_iree.dialect import ops
from ternq_iree.passes.rewriting import apply_patterns

_MULTIPLY = "stablehlo.multiply"


def run(module: Any, options: Options) -> None:
    apply_patterns(module, {_MULTIPLY: _fuse})


def fuse_plain_product(product: Any) -> Any:
    """Of two matmuls' results. Any activation is in the epilogue of one of them."""
    are_stored = all(ops.producer(ops.before_reshapes(factor), ops.MATMUL) for factor in product.operands)
    return (
        ops.gate(product.operands[0], product.operands[1], "identity")
        if are_stored and fits_prologue(product)
        else None
    )


def fits_prologue(product: Any) -> bool:
    type = product.result.type
    if str(type.element_type) != "f32" or not type.has_static_shape or not _only_feeds_ours(product.result):
        return False
    return type.rank > 0 and type.shape[-1] % NORM_MULTIPLE == 0


def _fuse(product: Any) -> Any:
    if not fits_prologue(product):
        return None
    finders = {"silu": _silu_input, "relu": _relu_input, "relu_squared": _squared_relu_input, "sigmoid": _sigmoid_input}
    for name, find in finders.items():
        for activated, up in _factors(product.result, _MULTIPLY):
            if (gate := find(activated)) is not None:
                return ops.gate(gate, up, name)
    return None


def _only_feeds_ours(value: Any) -> bool:
    users = [(use.owner.operation, use.operand_number) for use in value.uses]
    return all(
        _only_feeds_ours(user.result)
        if user.name == ops.RESHAPE
        else user.name in (*ops.PRODUCTS, ops.RMS_NORM, ops.ROTATE, ops.QUANTIZE) and not at
        for user, at in users
    )


def _factors(value: Any, name: str) -> Iterator[tuple[Any, ...]]:
    """The operands of the op of that name that makes `value`, in both orders."""
    return itertools.permutations(_operands(value, name), 2)


def _operands(value: Any, name: str, *earlier: str) -> list[Any]:
    """What goes into a chain of ops of those names that makes `value`. Empty if there is no such chain."""
    op = ops.producer(value, name)
    return [] if op is None else _operands(op.operands[0], *earlier) if earlier else list(op.operands)


def is_all(value: Any, number: float) -> bool:
    constant = ops.producer([*_operands(value, "stablehlo.broadcast_in_dim"), value][0], "stablehlo.constant")
    numbers = None if constant is None else constant.attributes["value"]
    return isinstance(numbers, ir.DenseElementsAttr) and numbers.is_splat and numbers.get_splat_value().value == number


def _silu_input(value: Any) -> Any:
    return next((x for x, sigmoid in _factors(value, _MULTIPLY) if x in _sigmoid_inputs(sigmoid)), None)


def _sigmoid_input(value: Any) -> Any:
    return next(iter(_sigmoid_inputs(value)), None)


def _sigmoid_inputs(value: Any) -> list[Any]:
    """One, or none. JAX writes it as 1 / (1 + exp(-x))."""
    if (divide := ops.producer(value, "stablehlo.divide")) is not None and is_all(divide.operands[0], 1):
        for one, power in _factors(divide.operands[1], "stablehlo.add"):
            if is_all(one, 1):
                return _operands(power, "stablehlo.exponential", "stablehlo.negate")
    return _operands(value, "stablehlo.logistic")


def _relu_input(value: Any) -> Any:
    return next((x for x, zero in _factors(value, "stablehlo.maximum") if is_all(zero, 0)), None)


def _squared_relu_input(value: Any) -> Any:
    roots = [a for a, b in _factors(value, _MULTIPLY) if a == b] + _operands(value, "chlo.square")
    return _relu_input(roots[0]) if roots else None
