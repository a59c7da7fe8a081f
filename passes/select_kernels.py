"""Give each matmul its kernel family and tiling, from the device's description and the shapes, with the reason."""

import dataclasses
import itertools
from typing import Any

from iree.compiler import ir
from iree.compiler.dialects import arith, flow, scf

from ternq_iree.dialect import ops
from ternq_iree.dialect.types import Int8Type, WeightType, activations_type, attribute_of, shape_of
from ternq_iree.kernels.choice import Choice, choose
from ternq_iree.kernels.problem import INVARIANT_TOKENS, Matmul
from ternq_iree.limits import DEFAULT_GROUP
from ternq_iree.options import Options
from ternq_iree.passes.rewriting import at_source_line, dynamic_sizes, ops_named

# Where M is known only at run time, each of these has a kernel for the counts up to it. The last takes the rest too.
_TOKEN_RANGES = (1, 4, INVARIANT_TOKENS, 16, 32, 128, 512)
_PREPARING = ops.ROTATE, ops.RMS_NORM, ops.GATE, ops.ATTENTION
MERGED = "merged"  # neighbouring matmuls with the same number are one dispatch
_TOKEN_HINT = "tiled_for"


def run(module: Any, options: Options) -> None:
    def chosen(op: Any, hint: int = 0) -> Choice:
        rows = sum(member.result.type.shape[-1] for member in group_of(op))
        problem = dataclasses.replace(problem_of(op), rows=rows, token_hint=hint)
        return choose(problem, options.device, options.tuning, options.kernel)

    def select(op: Any) -> None:
        if (problem := problem_of(op)).tokens or problem.experts:
            return _annotate(op, chosen(op))
        choices = [(hint, chosen(op, hint)) for hint in _TOKEN_RANGES]
        _branch(op, [list(same)[-1] for _, same in itertools.groupby(choices, lambda pair: pair[1].schedule)])

    for op in ops_named(module, *ops.PRODUCTS):
        if "kernel" not in op.attributes:
            at_source_line(op, select)


def _annotate(op: Any, choice: Choice, prefix: str = "") -> None:
    op.attributes["kernel"] = attribute_of(choice.schedule.family)
    op.attributes["tiling"] = attribute_of(choice.schedule.tiling)
    op.attributes["reason"] = attribute_of(prefix + choice.reason)


def _branch(op: Any, choices: list[tuple[int, Choice]]) -> None:
    def from_range(number: int) -> Any:
        hint, choice = choices[number]

        def copy(condition: str) -> Any:
            _annotate(clone := op.clone().operation, choice, f"{condition}: ")
            clone.attributes[_TOKEN_HINT] = attribute_of(hint)
            return clone.result

        if number == len(choices) - 1:
            return copy(f"M above {choices[number - 1][0]}" if number else "any M")
        fits = arith.cmpi(arith.CmpIPredicate.ule, tokens, arith.constant(ir.IndexType.get(), hint))
        branch = scf.IfOp(fits, [op.result.type], has_else=True)
        with ir.InsertionPoint(branch.then_block):
            scf.YieldOp([copy(f"M up to {hint}")])
        with ir.InsertionPoint(branch.else_block):
            scf.YieldOp([from_range(number + 1)])
        return branch.results[0]

    with ir.InsertionPoint(op), op.location:
        [tokens] = dynamic_sizes(unrounded(op.operands[0]))
        op.result.replace_all_uses_with(flow.TensorTieShapeOp(from_range(0), [tokens]).result)
    op.erase()


def group_of(op: Any) -> list[Any]:
    if MERGED not in op.attributes:
        return [op]
    users = [use.owner.operation for use in op.operands[0].uses]
    members = [user for user in users if MERGED in user.attributes and user.attributes[MERGED] == op.attributes[MERGED]]
    return sorted(members, key=lambda member: sum(other.is_before_in_block(member) for other in members))


def problem_of(op: Any) -> Matmul:
    x, weight = op.operands[0], WeightType.of(op.operands[1])
    (*leading, rows, depth), rounded = weight.shape, Int8Type.of(x)
    norm = plain_norm(unrounded(x)) if op.name == ops.MATMUL else None
    return Matmul(
        weight.format,
        rows,
        depth,
        tokens=shape_of(activations_type(x))[0],
        precision=op.attributes["precision"].value,
        input=str(activations_type(x).element_type),
        output=str(op.result.type.element_type),
        prepared=ops.producer(ops.before_reshapes(unrounded(x)), *_PREPARING) is not None,
        largest_group=rounded.group if rounded else DEFAULT_GROUP,
        norm_eps=None if norm is None else norm.attributes["eps"].value,
        residual=op.name == ops.MATMUL and len(op.operands) > 2,
        experts=leading[0] if leading else 0,
        picks=op.result.type.shape[1] if op.name == ops.EXPERT_MATMUL else 1,
        token_hint=op.attributes[_TOKEN_HINT].value if _TOKEN_HINT in op.attributes else _TOKEN_RANGES[-1],
    )


def plain_norm(x: Any) -> Any:
    """The RMSNorm that makes x straight from float32 in memory, or None."""
    norm = ops.producer(ops.before_reshapes(x), ops.RMS_NORM)
    if norm is None or norm.operands[0].type != x.type:
        return None
    return norm if ops.producer(ops.before_reshapes(norm.operands[0]), *_PREPARING) is None else None


def unrounded(x: Any) -> Any:
    quantize = ops.producer(x, ops.QUANTIZE)
    return x if quantize is None else quantize.operands[0]
