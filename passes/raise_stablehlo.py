"""Turn the front end's StableHLO custom calls into ternq ops."""

from typing import Any

from ternq_iree.dialect import ops
from ternq_iree.dialect.types import WeightType, value_of
from ternq_iree.formats import format_named
from ternq_iree.layout import TILE_ROWS
from ternq_iree.options import Options
from ternq_iree.passes.rewriting import apply_patterns, custom_call_fields
from ternq_iree.rotation import Rotation


def run(module: Any, options: Options) -> None:
    apply_patterns(module, {"stablehlo.custom_call": _raise})


def _raise(call: Any) -> Any:
    """The operands are the codes, the scales, then x and the ids where the op has them."""
    found = custom_call_fields(call, "ternq.")
    if found is None or found[0] not in (*ops.PRODUCTS, *ops.DECODERS):
        return None
    target, fields = found[0], value_of(found[1])
    codes, scales, *rest = call.operands
    fmt, (*leading, tiles, blocks, _) = format_named(fields["format"]), codes.type.shape
    type = WeightType(fmt, (*leading, tiles * TILE_ROWS - fields["padding_rows"], blocks * fmt.block))
    weight = ops.bind(codes, scales, type, Rotation.from_fields(fields["rotation"]) if "rotation" in fields else None)
    if target == ops.MATMUL:
        return ops.matmul(rest[0], weight, fields["precision"], call.result.type.element_type)
    if target == ops.EXPERT_MATMUL:
        return ops.expert_matmul(rest[0], weight, rest[1], fields["precision"], call.result.type.element_type)
    return ops.take(weight, rest[0]) if target == ops.TAKE else ops.dequantize(weight)
