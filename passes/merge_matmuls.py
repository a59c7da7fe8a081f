"""Mark the matmuls of one input as a group, which a GPU runs as one dispatch with one tiling.

A CPU gains nothing by it, and a matmul that the user has tuned keeps its own tiling.
"""

import dataclasses
from collections import defaultdict
from typing import Any

from iree.compiler import ir

from ternq_iree.dialect import ops
from ternq_iree.dialect.types import attribute_of
from ternq_iree.kernels.choice import tuning_key
from ternq_iree.options import Options
from ternq_iree.passes.rewriting import ops_named
from ternq_iree.passes.select_kernels import MERGED, problem_of
from ternq_iree.tuning import shipped_tuning

_MOST = 3  # Vulkan guarantees few bindings, and each member adds its code


def run(module: Any, options: Options) -> None:
    if options.device.is_cpu:
        return
    alike = defaultdict(list)
    for op in ops_named(module, ops.MATMUL):
        problem = problem_of(op)
        key = tuning_key(problem, options.device)
        is_tuned = options.tuning.matching(key) != shipped_tuning().matching(key)
        if problem.tokens and not (problem.residual or is_tuned or "kernel" in op.attributes):
            alike[op.operands[0], op.block, dataclasses.replace(problem, rows=0)].append(op)
    for number, (first, *others) in enumerate(alike.values()):
        group = [first]
        for op in others:
            if len(group) < _MOST and _bring_before(op.operands[1], first):
                op.move_after(group[-1])
                group.append(op)
        for op in group if len(group) > 1 else ():
            op.attributes[MERGED] = attribute_of(number)


def _bring_before(value: Any, place: Any) -> bool:
    """Whether `value` is known at `place`, after moving its definition up if that costs nothing."""
    if isinstance(value, ir.BlockArgument):
        return True
    op = value.owner.operation
    if op.block != place.block or op.is_before_in_block(place):
        return True
    is_free = op.name == ops.BIND or (op.name == "stablehlo.custom_call" and not op.operands)  # a parameter
    if is_free and all(_bring_before(operand, place) for operand in op.operands):
        op.move_before(place)
        return True
    return False
