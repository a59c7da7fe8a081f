"""Give each matmul its kernel family and tiling, from the device's description and the shapes, with the reason."""

from typing import Any

from ternq_iree.dialect import ops
from ternq_iree.dialect.types import WeightType, activations_type, attribute_of, shape_of
from ternq_iree.kernels.choice import choose
from ternq_iree.kernels.problem import Matmul
from ternq_iree.options import Options
from ternq_iree.passes.rewriting import at_source_line, ops_named


def run(module: Any, options: Options) -> None:
    def select(op: Any) -> None:
        choice = choose(problem_of(op), options.device, options.tuning, options.kernel)
        op.attributes["kernel"] = attribute_of(choice.schedule.family)
        op.attributes["tiling"] = attribute_of(choice.schedule.tiling)
        op.attributes["reason"] = attribute_of(choice.reason)

    for op in ops_named(module, *ops.PRODUCTS):
        if "kernel" not in op.attributes:
            at_source_line(op, select)


def problem_of(op: Any) -> Matmul:
    x, weight = op.operands[0], WeightType.of(op.operands[1])
    *leading, rows, depth = weight.shape
    return Matmul(
        weight.format,
        rows,
        depth,
        tokens=shape_of(activations_type(x))[0],
        precision=op.attributes["precision"].value,
        input=str(activations_type(x).element_type),
        output=str(op.result.type.element_type),
        rotated=ops.producer(unrounded(x), ops.ROTATE) is not None,
        experts=leading[0] if leading else 0,
        picks=op.result.type.shape[1] if leading else 1,
    )


def unrounded(x: Any) -> Any:
    quantize = ops.producer(x, ops.QUANTIZE)
    return x if quantize is None else quantize.operands[0]
