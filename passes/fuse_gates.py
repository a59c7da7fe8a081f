"""`silu(gate) * up` before a ternq op -> ternq.gate, which the dispatch that rounds the activations then computes.

ReLU and its square count too.
"""

import itertools
from collections.abc import Iterator
from typing import Any

from iree.compiler import ir

from ternq_iree.dialect import ops
from ternq_iree.limits import NORM_MULTIPLE
from ternq_iree.options import Options
from ternq_iree.passes.rewriting import apply_patterns

_MULTIPLY = "stablehlo.multiply"


def run(module: Any, options: Options) -> None:
    apply_patterns(module, {_MULTIPLY: _fuse})


def _fuse(product: Any) -> Any:
    type = product.result.type
    if str(type.element_type) != "f32" or not type.has_static_shape or not _only_feeds_ours(product.result):
        return None
    if not type.rank or type.shape[-1] % NORM_MULTIPLE:
        return None
    for activated, up in _factors(product.result, _MULTIPLY):
        for name, find in (("silu", _silu_input), ("relu", _relu_input), ("relu_squared", _squared_relu_input)):
            if (gate := find(activated)) is not None:
                return ops.gate(gate, up, name)
    return None


def _only_feeds_ours(value: Any) -> bool:
    users = [(use.owner.operation, use.operand_number) for use in value.uses]
    return all(
        _only_feeds_ours(user.result)
        if user.name == ops.RESHAPE
        else user.name in (*ops.PRODUCTS, ops.RMS_NORM) and not at
        for user, at in users
    )


def _factors(value: Any, name: str) -> Iterator[tuple[Any, ...]]:
    """The operands of the op of that name that makes `value`, in both orders."""
    return itertools.permutations(_operands(value, name), 2)


def _operands(value: Any, name: str, *earlier: str) -> list[Any]:
    """What goes into a chain of ops of those names that makes `value`. Empty if there is no such chain."""
    op = ops.producer(value, name)
    return [] if op is None else _operands(op.operands[0], *earlier) if earlier else list(op.operands)


def _is_all(value: Any, number: float) -> bool:
    constant = ops.producer([*_operands(value, "stablehlo.broadcast_in_dim"), value][0], "stablehlo.constant")
    numbers = None if constant is None else constant.attributes["value"]
    return isinstance(numbers, ir.DenseElementsAttr) and numbers.is_splat and numbers.get_splat_value().value == number


def _silu_input(value: Any) -> Any:
    """JAX writes it as x * (1 / (1 + exp(-x)))."""
    for x, sigmoid in _factors(value, _MULTIPLY):
        if x in _operands(sigmoid, "stablehlo.logistic"):
            return x
        if (divide := ops.producer(sigmoid, "stablehlo.divide")) is not None and _is_all(divide.operands[0], 1):
            for one, power in _factors(divide.operands[1], "stablehlo.add"):
                if _is_all(one, 1) and x in _operands(power, "stablehlo.exponential", "stablehlo.negate"):
                    return x
    return None


def _relu_input(value: Any) -> Any:
    return next((x for x, zero in _factors(value, "stablehlo.maximum") if _is_all(zero, 0)), None)


def _squared_relu_input(value: Any) -> Any:
    roots = [a for a, b in _factors(value, _MULTIPLY) if a == b] + _operands(value, "chlo.square")
    return _relu_input(roots[0]) if roots else None
