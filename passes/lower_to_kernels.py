"""Replace ternq ops by dispatches of generated kernels.

Ops are lowered from the users back, so that each kernel can take in the ops that make its input.
"""

import functools
from typing import Any

from ternq_iree.dialect import ops
from ternq_iree.dialect.types import WeightType, shape_of, value_of
from ternq_iree.errors import TernqError
from ternq_iree.kernels import choice
from ternq_iree.kernels.merged import Products
from ternq_iree.kernels.staging import Floats
from ternq_iree.kernels.take import Take
from ternq_iree.kernels.transposed import SumOfSplits, transposed_for
from ternq_iree.kernels.values import F32
from ternq_iree.options import Options
from ternq_iree.passes import lower_nn
from ternq_iree.passes.dispatching import Dispatcher
from ternq_iree.passes.lower_activations import JOIN, ActivationLowering
from ternq_iree.passes.rewriting import apply_patterns, ops_named
from ternq_iree.passes.select_kernels import group_of, plain_norm, problem_of, unrounded


def run(module: Any, options: Options) -> None:
    dispatch = Dispatcher(module, options.device)
    activations = ActivationLowering(dispatch)
    weights = _WeightLowering(dispatch, activations, ops_named(module, *ops.PRODUCTS))
    on_heads = {ops.ATTENTION: lower_nn.attention, ops.UPDATE_CACHE: lower_nn.update_cache, ops.TOP_K: lower_nn.top_k}
    rounds: list[dict[str, Any]] = [
        {name: functools.partial(pattern, dispatch) for name, pattern in on_heads.items()},
        {ops.ROPE: functools.partial(lower_nn.rope, dispatch)},
        dict.fromkeys(ops.PRODUCTS, weights.product)
        | dict.fromkeys(ops.DECODERS, weights.decode)
        | {ops.TRANSPOSED_MATMUL: weights.transposed},
        *({name: activations.alone} for name in (ops.ROTATE, ops.RMS_NORM, ops.GATE, JOIN)),
    ]
    for patterns in rounds:
        if ops_named(module, *patterns):
            apply_patterns(module, patterns)


class _WeightLowering:
    def __init__(self, dispatch: Dispatcher, activations: ActivationLowering, products: list[Any]):
        self._dispatch, self._activations = dispatch, activations
        self._problems = {op.result: problem_of(op) for op in products}  # as they were when their kernels were chosen
        self._merged: dict[Any, Any] = {}

    def product(self, op: Any) -> Any:
        """The first of a group dispatches them all."""
        if (result := self._merged.pop(op.result, None)) is not None:
            return result
        if "kernel" not in op.attributes:
            raise TernqError("it has no kernel yet; run ternq-select-kernels first")
        members = group_of(op)
        problem, *_ = problems = tuple(self._problems[member.result] for member in members)
        schedule = choice.schedule_of(op.attributes["kernel"].value, value_of(op.attributes["tiling"]))
        for each in problems:
            choice.check(schedule, each, self._dispatch.device)
        x, staging = unrounded(op.operands[0]), schedule.staging(problem)
        as_it_is = staging is None or (isinstance(staging, Floats) and problem.input == "f32" and not problem.prepared)
        operands = [x if staging is None or as_it_is else self._activations.staged(x, staging)]
        operands += [leaf for member in members for leaf in member.operands[1].owner.operands] + list(op.operands)[2:]
        if schedule.normalizes(problem):
            operands[0], gain = plain_norm(x).operands
            operands.append(gain)
        results = self._dispatch.many(Products(problems, schedule), operands, [m.result.type for m in members], x)
        self._merged.update(zip((member.result for member in members[1:]), results[1:], strict=True))
        return results[0]

    def transposed(self, op: Any) -> Any:
        (dy, weight, *ids), problem = op.operands, problem_of(op)
        choice.check_size(problem)
        plan, operands = transposed_for(problem, self._dispatch.device), [dy, *weight.owner.operands, *ids]
        if plan.splits == 1:
            return self._dispatch(plan, operands, op.result.type, dy)
        parts = self._dispatch(plan, operands, (F32, lambda tokens: tokens * (plan.splits * problem.depth)), dy)
        return self._dispatch(SumOfSplits(plan.splits, problem.tokens, problem.depth), [parts], op.result.type, dy)

    def decode(self, op: Any) -> Any:
        weight, *ids = op.operands
        type = WeightType.of(weight)
        take = Take(type.format, type.shape[-2], type.shape[-1], count=shape_of(op.result.type)[0], has_ids=bool(ids))
        return self._dispatch(take, [*weight.owner.operands, *ids], op.result.type, *ids)
