"""`x * rsqrt(mean(x**2) + eps) * gain` before a matmul -> ternq.rms_norm, which then takes no dispatch of its own.

The factors may come in any order, as in Flax and Equinox, or x may be divided by the root. It reorders the float sum
and the products.
"""

import itertools
import math
from typing import Any

from iree.compiler import ir

from ternq_iree.core.options import Options
from ternq_iree.dialect import ops
from ternq_iree.kernels.fusions.attributes import integers
from ternq_iree.passes import hlo
from ternq_iree.passes.graph.fuse_gates import fits_prologue, is_all
from ternq_iree.passes.rewriting import apply_patterns
from ternq_iree.passes.stablehlo.named_axes import Named

_ADD, _MULTIPLY, _DIVIDE = (f"stablehlo.{name}" for name in ("add", "multiply", "divide"))


def run(module: Any, options: Options) -> None:
    apply_patterns(module, {_MULTIPLY: _raise})


def _raise(product: Any) -> Any:
    if not fits_prologue(product):
        return None
    shape = product.result.type.shape
    whole = Named.of(product.result, range(len(shape)))
    for first, second in itertools.permutations(_operands(whole, _MULTIPLY), 2):
        inner = [*itertools.permutations(_operands(second, _MULTIPLY), 2)]
        # Each is x, the root or its inverse, the gain, and the root's op.
        ways = [(x, root, first, "rsqrt") for x, root in inner] + [(first, root, gain, "rsqrt") for root, gain in inner]
        if quotient := _operands(second, _DIVIDE):
            ways.append((quotient[0], quotient[1], first, "sqrt"))
        for x, root, gain, name in ways:
            x, gain = _uncentred(x), _source(gain)
            if x.long != whole.long or x.value.type != whole.value.type or gain.long != whole.names[-1:]:
                continue
            if (eps := _eps_of(x, root, name)) is not None:
                rows = hlo.reshape(x.value, [math.prod(shape[:-1]), shape[-1]])
                operands = [rows, hlo.reshape(gain.value, shape[-1:])]
                normed = ir.Operation.create(ops.RMS_NORM, [rows.type], operands, {"eps": eps}).result
                return hlo.reshape(normed, shape)
    return None


def _source(x: Named) -> Named:
    return x if (earlier := x.unmoved()) is None else _source(earlier)


def _operands(x: Named, name: str) -> list[Named]:
    """Of the elementwise op of that name that makes x, before any moves. Empty if there is none."""
    x = _source(x)
    return x.operands() if ops.producer(x.value, name) else []


def _uncentred(x: Named) -> Named:
    """Flax subtracts a mean of zero."""
    sides = x.operands() if ops.producer(x.value, "stablehlo.subtract") else []
    return sides[0] if sides and is_all(_source(sides[1]).value, 0) else x


def _eps_of(x: Named, root: Named, name: str) -> Any:
    """Its attribute, if `root` is that function of `mean(x**2) + eps`."""
    for radicand in _operands(root, f"stablehlo.{name}"):
        for mean, eps in itertools.permutations(_operands(radicand, _ADD), 2):
            constant = ops.producer(_source(eps).value, "stablehlo.constant")
            numbers = None if constant is None else constant.attributes["value"]
            if isinstance(numbers, ir.DenseElementsAttr) and numbers.is_splat and _is_mean_square(mean, x):
                number = numbers.get_splat_value()
                return number if 0 <= number.value < math.inf else None
    return None


def _is_mean_square(mean: Named, x: Named) -> bool:
    shape = x.value.type.shape
    if not (sides := _operands(mean, _DIVIDE)) or not is_all(_source(sides[1]).value, shape[-1]):
        return False
    total = _source(sides[0])
    reduce = ops.producer(total.value, "stablehlo.reduce")
    if reduce is None or len(reduce.results) > 1 or total.long != x.long[:-1]:
        return False
    (squares, start), block = reduce.operands, reduce.regions[0].blocks[0]
    adding = ops.producer(block.operations[-1].operands[0], _ADD)
    is_sum = adding is not None and set(adding.operands) == set(block.arguments) and is_all(start, 0)
    square = ops.producer(squares, _MULTIPLY, "chlo.square")
    is_of_x = square is not None and set(square.operands) == {x.value}
    return is_sum and is_of_x and list(integers(reduce, "dimensions")) == [len(shape) - 1]
