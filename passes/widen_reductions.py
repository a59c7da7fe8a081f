"""Reduce bfloat16 in float32, for SPIR-V: IREE's reduction across a subgroup makes invalid code of bfloat16."""

from typing import Any

from iree.compiler import ir

from ternq_iree.options import Options
from ternq_iree.passes.rewriting import apply_patterns


def run(module: Any, options: Options) -> None:
    if options.device.is_spirv:
        apply_patterns(module, {"stablehlo.reduce": _widen})


def _widen(reduce: Any) -> Any:
    body, wide = reduce.regions[0].blocks[0].operations, ir.F32Type.get()
    if len(reduce.results) > 1 or len(body) > 2 or str(reduce.result.type.element_type) != "bf16":
        return None
    operands = [_convert(operand, wide) for operand in reduce.operands]
    type, scalar = ir.RankedTensorType.get(reduce.result.type.shape, wide), operands[1].type
    widened = ir.Operation.create(
        reduce.name, [type], operands, {"dimensions": reduce.attributes["dimensions"]}, regions=1
    )
    with ir.InsertionPoint(block := widened.regions[0].blocks.append(scalar, scalar)):
        combined = ir.Operation.create(body[0].name, [scalar], list(block.arguments))
        ir.Operation.create("stablehlo.return", [], [combined.result])
    return _convert(widened.result, reduce.result.type.element_type)


def _convert(value: Any, element: Any) -> Any:
    return ir.Operation.create(
        "stablehlo.convert", [ir.RankedTensorType.get(value.type.shape, element)], [value]
    ).result
