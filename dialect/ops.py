"""Builders of the dialect's ops. Each builds at the current insertion point and returns the result."""

import math
from collections.abc import Sequence
from typing import Any

from iree.compiler import ir

from ternq_iree.core.rotation import Rotation
from ternq_iree.dialect.types import Int8Type, WeightType, activations_type, attribute_of, shape_of, tensor_type

BIND, ROTATE, QUANTIZE = "ternq.bind", "ternq.rotate", "ternq.quantize"
MATMUL, EXPERT_MATMUL, TAKE, DEQUANTIZE = "ternq.matmul", "ternq.expert_matmul", "ternq.take", "ternq.dequantize"
TRANSPOSED_MATMUL = "ternq.transposed_matmul"
RMS_NORM, GATE, ROPE, TOP_K = "ternq.rms_norm", "ternq.gate", "ternq.rope", "ternq.top_k"
ATTENTION, UPDATE_CACHE, GATED_DELTA_NET = "ternq.attention", "ternq.update_cache", "ternq.gated_delta_net"
# These are made by passes, after verification.
DISPATCH = "ternq.dispatch"  # a region of ternq ops, which is one kernel, or a few that one schedule implies
FUSION = "ternq.fusion"  # a region of StableHLO, likewise. A region sees only its operands, and ends in its root
STAGE = "ternq.stage"  # x, rounded and laid out in the form that a matmul's kernel reads
SORT_PICKS = "ternq.sort_picks"  # an expert_matmul's ids, sorted by expert and cut into runs of `width`
THIN_MATMUL = "ternq.thin_matmul"  # a norm's result times a few rows of floats, in the dispatch of that norm
JOIN = "ternq.join"  # attention's result, from those for parts of the context
SOFTMAX_ATTENTION = "ternq.softmax_attention"  # as plain code wrote it. Its region gives a score from a product
WINDOWS = "ternq.windows"  # y[i..., j...] = x[i * strides + j * dilations]
PHILOX = "ternq.philox"  # random words [blocks, 4], from a state of a 64-bit key and counter
AFTER = "ternq.after"  # its first operand, once the second has been computed
YIELD = "ternq.yield"  # ends a region that gives one result from one product, such as a matmul's epilogue
REGIONS = DISPATCH, FUSION
RESHAPE = "stablehlo.reshape"
PRODUCTS = (MATMUL, EXPERT_MATMUL)
UNPACKERS = (TAKE, DEQUANTIZE)


def create(name: str, result: Any, operands: list[Any], **attributes: Any) -> Any:
    given = {key: attribute_of(value) for key, value in attributes.items() if value is not None}
    return ir.Operation.create(name, [result], operands, given).result


def bind(codes: Any, scales: Any, type: WeightType, rotation: Rotation | None = None) -> Any:
    return create(BIND, type.mlir, [codes, scales], rotation=rotation and rotation.fields())


def rotate(x: Any, rotation: Rotation, inverse: bool) -> Any:
    result = tensor_type(shape_of(x.type), ir.F32Type.get())
    return create(ROTATE, result, [x], rotation=rotation.fields(), inverse=inverse)


def quantize(x: Any, group: int) -> Any:
    return create(QUANTIZE, Int8Type(x.type, group).mlir, [x])


def matmul(x: Any, weight: Any, precision: str, element: Any, group_size: int | None = None) -> Any:
    result = tensor_type((shape_of(activations_type(x))[0], WeightType.of(weight).shape[-2]), element)
    return create(MATMUL, result, [x, weight], precision=precision, group_size=group_size)


def expert_matmul(x: Any, weight: Any, ids: Any, precision: str, element: Any, group_size: int | None = None) -> Any:
    result = tensor_type((*shape_of(ids.type), WeightType.of(weight).shape[-2]), element)
    return create(EXPERT_MATMUL, result, [x, weight, ids], precision=precision, group_size=group_size)


def transposed_matmul(dy: Any, weight: Any, ids: Sequence[Any], precision: str) -> Any:
    result = tensor_type((shape_of(dy.type)[0], WeightType.of(weight).shape[-1]), ir.F32Type.get())
    return create(TRANSPOSED_MATMUL, result, [dy, weight, *ids], precision=precision)


def take(weight: Any, ids: Any) -> Any:
    result = tensor_type((*shape_of(ids.type), WeightType.of(weight).shape[-1]), ir.F32Type.get())
    return create(TAKE, result, [weight, ids])


def dequantize(weight: Any) -> Any:
    *rows, depth = WeightType.of(weight).shape
    return create(DEQUANTIZE, tensor_type((math.prod(rows), depth), ir.F32Type.get()), [weight])


def gate(gate: Any, up: Any, activation: str) -> Any:
    return create(GATE, up.type, [gate, up], activation=activation)


def before_reshapes(value: Any) -> Any:
    """The same elements, in the shape in which they were made."""
    while (reshape := producer(value, RESHAPE)) is not None:
        value = reshape.operands[0]
    return value


def producer(value: Any, *names: str) -> Any:
    """The op that defines `value`, if it has one of these names; else None."""
    return value.owner.operation if isinstance(value, ir.OpResult) and value.owner.name in names else None
