"""The regions whose root is computed in the kernel of a larger op before it, or beside it."""

import dataclasses
from collections.abc import Callable
from typing import Any

from ternq_iree.dialect import ops
from ternq_iree.kernels.attention import choice as attention_choice
from ternq_iree.kernels.attention.new_rows import KEY_NAMES
from ternq_iree.kernels.lang.signature import present
from ternq_iree.kernels.lang.values import F32
from ternq_iree.kernels.matmul import choice as matmul_choice
from ternq_iree.kernels.matmul.cuda.mma import CudaMma
from ternq_iree.kernels.matmul.merged import GatedProducts
from ternq_iree.kernels.matmul.portable.integer import JoiningDot
from ternq_iree.kernels.matmul.portable.matvec import GatedMatVec
from ternq_iree.kernels.matmul.portable.paired_rows import GATE_NAMES
from ternq_iree.kernels.prologue.sources import Glu
from ternq_iree.kernels.schedule import Scheduled
from ternq_iree.passes.graph.attention_problems import attention_of, heads_of
from ternq_iree.passes.graph.form_dispatches import before_heads, schedule_of, writer_of
from ternq_iree.passes.graph.select_kernels import IN_MATMULS, problem_of
from ternq_iree.passes.lower.region import Region


def lowering_of(region: Region) -> Callable[[Region], list[Any]] | None:
    """None for any other region."""
    if region.root.name == ops.ATTENTION and region.member(ops.UPDATE_CACHE) is not None:
        return _update_and_attention
    if region.root.name == ops.MATMUL and region.member(ops.JOIN) is not None:
        return _join_and_matmul
    return _gated_matmuls if IN_MATMULS in region.root.attributes else None


def _gated_matmuls(region: Region) -> list[Any]:
    gate, up = (ops.before_reshapes(x).owner.operation for x in region.root.operands)
    problem, schedule = problem_of(up), schedule_of(up)
    matmul_choice.check(schedule, problem, region.device)
    glu = Glu(region.setting("activation"))
    if isinstance(schedule, CudaMma):
        return region.dispatch_products(GatedProducts((problem, problem_of(gate)), schedule, glu), [up, gate])
    first = next(op for op in region.body if op.name != ops.BIND)
    operands = {"x": region.outside(first.operands[0]), **region.weights(up.operands[1])}
    operands |= {GATE_NAMES[name]: value for name, value in region.weights(gate.operands[1]).items()}
    if first.name == ops.RMS_NORM:
        operands["gain"] = region.outside(first.operands[1])
    return region.dispatch(GatedMatVec(problem, schedule, glu), operands)


def _join_and_matmul(region: Region) -> list[Any]:
    matmul, (source, operands) = region.root, region.source()
    problem, schedule = problem_of(matmul), JoiningDot(**region.setting("tiling"), source=source)
    operands |= region.weights(matmul.operands[1])
    further = *present(residual=problem.residual), *problem.term_names
    operands |= dict(zip(further, map(region.outside, list(matmul.operands)[2:]), strict=True))
    return region.dispatch(Scheduled(problem, schedule), operands)


def _update_and_attention(region: Region) -> list[Any]:
    update, attention = region.member(ops.UPDATE_CACHE), region.root
    writer, queries = writer_of(update), heads_of(before_heads(attention), attention.operands[0])
    problem = dataclasses.replace(attention_of(attention, queries), writer=writer)
    names = "values", "start", "cache", *(writer.slots.inputs if writer.slots else ()), "count"
    given = _of_heads(attention) | {KEY_NAMES[name]: value for name, value in _of_heads(update).items()}
    given |= dict(zip(names, list(update.operands)[1:], strict=False))
    schedule = attention_choice.schedule_of(region.setting("kernel"), region.setting("tiling"))
    result = attention.result.type
    if (joined := schedule.joined(problem)) is not None:
        result = F32, lambda tokens: tokens * (queries.count * joined.splits * joined.record_words)
    operands = {name: region.outside(value) for name, value in given.items()}
    return region.dispatch(Scheduled(problem, schedule), operands, [update.result.type, result])


def _of_heads(root: Any) -> dict[str, Any]:
    """The operands with which a kernel reads the root's first one."""
    members = before_heads(root)
    operands = {"x": [*members, root][0].operands[0]}
    for op in members:
        names = {ops.RMS_NORM: ("gain",), ops.ROPE: ("positions", "turns")}.get(op.name, ())
        operands |= dict(zip(names, list(op.operands)[1:], strict=True))
    return operands
