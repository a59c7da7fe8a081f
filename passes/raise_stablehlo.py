"""Turn the front end's StableHLO custom calls into ternq ops."""

from typing import Any

from iree.compiler import ir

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
    found = custom_call_fields(call, "ternq.")
    if found is None or found[0] not in (*ops.PRODUCTS, *ops.DECODERS, ops.TRANSPOSED_MATMUL, *ops.AROUND_MATMULS):
        return None
    operands = list(call.operands)
    if "indices_of_shape_operands" in call.attributes:  # symbolic results' shapes, which our ops imply
        del operands[-len(call.results) :]
    if found[0] in ops.AROUND_MATMULS:
        attributes = {entry.name: entry.attr for entry in found[1]}
        return list(ir.Operation.create(found[0], call.results.types, operands, attributes).results)
    return op_on_weights(found[0], value_of(found[1]), operands, call.result.type.element_type)


def op_on_weights(target: str, fields: dict[str, Any], operands: list[Any], element: Any) -> Any:
    """The operands are the codes, the scales, then x and the ids where the op has them."""
    codes, scales, *rest = operands
    fmt, (*leading, tiles, blocks, _) = format_named(fields["format"]), codes.type.shape
    type = WeightType(fmt, (*leading, tiles * TILE_ROWS - fields["padding_rows"], blocks * fmt.block))
    weight = ops.bind(codes, scales, type, Rotation.from_fields(fields["rotation"]) if "rotation" in fields else None)
    if target == ops.MATMUL:
        return ops.matmul(rest[0], weight, fields["precision"], element, fields.get("group_size"))
    if target == ops.EXPERT_MATMUL:
        return ops.expert_matmul(rest[0], weight, rest[1], fields["precision"], element, fields.get("group_size"))
    if target == ops.TRANSPOSED_MATMUL:
        return ops.transposed_matmul(rest[0], weight, rest[1:], fields["precision"])
    return ops.take(weight, rest[0]) if target == ops.TAKE else ops.dequantize(weight)
