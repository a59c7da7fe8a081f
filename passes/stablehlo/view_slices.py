"""A fusion that only cuts whole rows from weights or an argument -> a view of them, so that `scan` copies no layer."""

import math
from typing import Any

from iree.compiler import ir
from iree.compiler.dialects import arith, flow

from ternq_iree.core.options import Options
from ternq_iree.dialect import ops
from ternq_iree.kernels.fusions.elements import element_of
from ternq_iree.kernels.fusions.fusion import Fusion
from ternq_iree.kernels.fusions.positions import Position
from ternq_iree.kernels.fusions.reading import Reader, shifted_inside
from ternq_iree.kernels.lang.values import I32, Value, as_value
from ternq_iree.passes.rewriting import apply_patterns, memory_of
from ternq_iree.passes.stablehlo.protect_updates import updated_operand

_ALIGNMENT = 256  # bytes: the most that Vulkan may ask of a binding's offset
_WORD = 4  # bytes: kernels read narrower elements a word at a time


def run(module: Any, options: Options) -> None:
    apply_patterns(module, {ops.FUSION: lambda op: _view(op, options)})


def _view(op: Any, options: Options) -> Any:
    fusion = Fusion.of(op)
    root, outside = fusion.root, dict(zip(fusion.body.arguments, op.operands, strict=True))
    if root.name not in ("stablehlo.slice", "stablehlo.dynamic_slice") or fusion.has_owner or not fusion.is_static:
        return None
    source, *starts = root.operands
    if fusion.tensors != [source] or len(list(source.uses)) > 1 or not _never_changes(outside[source], options):
        return None
    whole, part = source.type.shape, root.result.type.shape
    row_bytes = math.prod(whole[1:]) * element_of(source).stored.bits // 8
    if not part or part[1:] != whole[1:] or not _are_plain_integers(fusion):
        return None
    start_bytes = row_bytes * (1 if starts else root.attributes["start_indices"][0])  # or a factor of them
    if start_bytes % _ALIGNMENT or part[0] * row_bytes % _WORD:
        return None
    if starts:
        numbers = [Value(outside[number], I32) for number in fusion.numbers]
        shapes = fusion.shapes(dict(zip(fusion.host_values, numbers, strict=True)))
        first = shifted_inside(Reader(options.device, shapes, {}), starts, part, whole, Position((0,) * len(part))).axes
    elif set(root.attributes["strides"]) == {1}:
        first = tuple(root.attributes["start_indices"])
    else:
        return None
    if not starts and not start_bytes:
        _bind_whole(op.result, outside[source])
    offsets, sizes = (
        [arith.index_castui(ir.IndexType.get(), as_value(n).mlir) for n in side] for side in (first, part)
    )
    return flow.TensorSliceOp(root.result.type, outside[source], [], offsets, sizes, []).result


def _bind_whole(start: Any, whole: Any) -> None:
    """IREE copies a view of an argument. A kernel that only reads its start can as well be given all of it."""
    for user, position in [(use.owner.operation, use.operand_number) for use in start.uses]:
        if user.name == ops.RESHAPE:
            _bind_whole(user.result, whole)
        elif user.name == "flow.dispatch" and updated_operand(user) != position:
            user.operands[position] = whole


def _never_changes(value: Any, options: Options) -> bool:
    source = memory_of(value)
    if isinstance(source, ir.BlockArgument):
        return source.owner.owner.operation.name == "func.func" and source.arg_number not in options.donated
    return ops.producer(source, "util.global.load") is not None


def _are_plain_integers(fusion: Fusion) -> bool:
    """Whether the host can compute all that comes before the root."""
    types = (str(result.type) for op in list(fusion.body.operations)[:-1] for result in op.results)
    return all(type.endswith(("<i32>", "<i1>", "xi32>")) or type == "i32" for type in types)
