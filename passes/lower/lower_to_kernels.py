"""Replace each ternq.dispatch by dispatches of generated kernels. Ops that are in none yet are grouped first."""

from collections.abc import Callable
from typing import Any

from ternq_iree.core.definitions import DEFINITIONS
from ternq_iree.core.options import Options
from ternq_iree.dialect import ops
from ternq_iree.kernels.lang.values import F32, I32
from ternq_iree.kernels.matmul import choice
from ternq_iree.kernels.matmul.merged import Products
from ternq_iree.kernels.matmul.routes import Routes
from ternq_iree.kernels.matmul.transposed import SumOfSplits
from ternq_iree.passes.graph import form_dispatches
from ternq_iree.passes.graph.select_kernels import problem_of
from ternq_iree.passes.lower import joint_regions
from ternq_iree.passes.lower.dispatching import Dispatcher
from ternq_iree.passes.lower.fetch_ahead import Fetcher
from ternq_iree.passes.lower.region import Region
from ternq_iree.passes.rewriting import apply_patterns, ops_named


def run(module: Any, options: Options) -> None:
    if not ops_named(module, ops.DISPATCH):
        form_dispatches.run(module, options)
    dispatcher = Dispatcher(module, options.device)
    fetcher = Fetcher(module, options.device)
    kernels = _KERNELS | {name: definition.kernel for name, definition in DEFINITIONS.items()}

    def lower(op: Any) -> list[Any]:
        region = Region(op, dispatcher, fetcher)
        return (joint_regions.lowering_of(region) or kernels[region.root.name])(region)

    apply_patterns(module, {ops.DISPATCH: lower})


def _products(region: Region) -> list[Any]:
    matmuls = [op for op in region.body if op.name in ops.PRODUCTS]
    problems, schedule = tuple(map(problem_of, matmuls)), form_dispatches.schedule_of(region.root)
    for problem in problems:
        choice.check(schedule, problem, region.device)
    return region.dispatch_products(Products(problems, schedule), matmuls)


def _sort_picks(region: Region) -> list[Any]:
    [ids] = region.root.operands
    routes = Routes(region.tokens, ids.type.shape[1], region.setting("experts"), region.setting("width"))
    return region.dispatch(routes, {"ids": region.outside(ids)}, [(I32, routes.words)])


def _transposed(region: Region) -> list[Any]:
    (dy, weight, *ids), problem = region.root.operands, problem_of(region.root)
    choice.check_size(problem)
    plan, operands = (
        choice.transposed_for(problem, region.device),
        {"dy": region.outside(dy), **region.weights(weight, *ids)},
    )
    if plan.splits == 1:
        return region.dispatch(plan, operands)
    [parts] = region.dispatch(plan, operands, [(F32, lambda tokens: tokens * (plan.splits * problem.depth))])
    return region.dispatch(SumOfSplits(plan.splits, problem.tokens, problem.depth), {"parts": parts})


def _unpack(region: Region) -> list[Any]:
    return region.dispatch(*region.unpacker(region.root))


_KERNELS: dict[str, Callable[[Region], list[Any]]] = {
    **dict.fromkeys(ops.PRODUCTS, _products),
    **dict.fromkeys(ops.UNPACKERS, _unpack),
    **dict.fromkeys((ops.STAGE, ops.ROTATE, ops.GATE, ops.JOIN), Region.dispatch_prologue),
    ops.SORT_PICKS: _sort_picks,
    ops.TRANSPOSED_MATMUL: _transposed,
}
