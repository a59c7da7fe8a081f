"""Part of ternq-lower-to-kernels: the ops on heads, and top-k. A head's RMSNorm and RoPE run inside their user."""

from typing import Any

from ternq_iree.devices import Device
from ternq_iree.dialect import ops
from ternq_iree.dialect.types import shape_of, tensor_type
from ternq_iree.kernels.attention import Attention
from ternq_iree.kernels.heads import Heads, HeadWriter, Rope
from ternq_iree.kernels.top_k import TopK
from ternq_iree.kernels.values import F32, I32
from ternq_iree.passes.dispatching import Dispatcher
from ternq_iree.passes.lower_activations import JOIN


def rope(dispatch: Dispatcher, op: Any) -> Any:
    heads, operands = _heads(op.result)
    return dispatch(HeadWriter(shape_of(op.result.type)[0], heads), operands, op.result.type, op.operands[0])


def update_cache(dispatch: Dispatcher, op: Any) -> Any:
    keys, *rest = op.operands
    heads, operands = _heads(keys)
    writer = HeadWriter(shape_of(keys.type)[0], heads, op.result.type.shape[2])
    return dispatch.many(writer, [*operands, *rest], [op.result.type], operands[0], writer.tokens, in_place=True)[0]


def attention(dispatch: Dispatcher, op: Any) -> Any:
    plan, (queries, *rest) = _attention_plan(op, dispatch.device), op.operands
    operands = [*_heads(queries)[1], *rest]
    if plan.splits == 1:
        return dispatch(plan, operands, op.result.type, operands[0], plan.tokens)
    words = plan.queries.count * plan.splits * plan.joined.record_words
    parts = dispatch(plan, operands, (F32, lambda tokens: tokens * words), operands[0], plan.tokens)
    return ops.create(JOIN, op.result.type, [parts], head_size=plan.queries.size, splits=plan.splits)


def _attention_plan(op: Any, device: Device) -> Attention:
    queries, cache, _ = op.operands
    tokens, scale = shape_of(queries.type)[0], op.attributes["scale"].value
    _, key_heads, context, _ = cache.type.shape
    return Attention(tokens, _heads(queries)[0], key_heads, context, scale).fitted(device)


def top_k(dispatch: Dispatcher, op: Any) -> list[Any]:
    x, operands = op.operands[0], list(op.operands)
    current = TopK(shape_of(x.type)[0], x.type.shape[1], op.attributes["count"].value)
    while (following := current.next_round(dispatch.device)) is not None:
        operands = dispatch.many(current, operands, [tensor_type((current.rows, following.length), I32.mlir)] * 2, x)
        current = following
    return dispatch.many(current, operands, list(op.results.types), x)


def _heads(x: Any) -> tuple[Heads, list[Any]]:
    """How a kernel reads x, and the operands for that."""
    (_, count, size), turning, eps, gain, turns = x.type.shape, None, None, [], []
    if (op := ops.producer(x, ops.ROPE)) is not None:
        x, *turns = op.operands
        settings = (op.attributes[name].value for name in ("pairs", "interleaved", "scale"))
        turning = Rope(*settings, each_position=turns[0].type.rank == 1)  # type: ignore[misc]
    norm = ops.producer(ops.before_reshapes(x), ops.RMS_NORM)
    if norm is not None and norm.operands[0].type == norm.result.type and norm.result.type.shape[1] == size:
        (x, *gain), eps = norm.operands, norm.attributes["eps"].value
    return Heads(count, size, eps, turning), [x, *gain, *turns]
