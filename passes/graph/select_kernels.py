"""Give each matmul its kernel family and tiling, from the device's description and the shapes, with the reason."""

import dataclasses
import itertools
from typing import Any, NamedTuple

from iree.compiler import ir
from iree.compiler.dialects import arith, flow, scf

from ternq_iree.core.devices import CUDA
from ternq_iree.core.limits import DEFAULT_GROUP
from ternq_iree.core.options import Options
from ternq_iree.dialect import ops
from ternq_iree.dialect.types import Int8Type, WeightType, activations_type, attribute_of, shape_of
from ternq_iree.kernels.matmul.choice import choose, sorts_by_expert
from ternq_iree.kernels.matmul.epilogue import Epilogue, terms_of
from ternq_iree.kernels.matmul.portable.matvec import MatVec
from ternq_iree.kernels.matmul.problem import Matmul
from ternq_iree.kernels.schedule import INVARIANT_TOKENS, Choice
from ternq_iree.passes.rewriting import at_source_line, dynamic_sizes, ops_named, users_of

# Where M is known only at run time, each of these has a kernel for the counts up to it. The last takes the rest too.
_TOKEN_RANGES = (1, 4, INVARIANT_TOKENS, 16, 32, 128, 512)
_EXPERT_RANGES = (INVARIANT_TOKENS, 32, 128, 512)  # an expert's share of the tokens grows more slowly
_PROLOGUE = ops.ROTATE, ops.RMS_NORM, ops.GATE, ops.ATTENTION
MERGED = "merged"  # neighbouring matmuls with the same number are one dispatch
AMONG_EXPERTS = "among_experts"  # a plain matmul that is merged with expert matmuls
IN_MATMULS = "in_matmuls"  # a ternq.gate that the dispatch of its two matmuls computes, so that it is no prologue
_TOKEN_HINT, _SORTED = "tiled_for", "sorted_by_expert"
_HAS_PROLOGUE, _EPS, _GATING = "has_prologue", "norm_eps", "gating"
_LONGEST_GATING = 2048


class _Plan(NamedTuple):
    hint: int
    sorts: bool
    choice: Choice

    def apply(self, op: Any, prefix: str = "") -> None:
        annotate(op, self.choice, prefix)
        if self.hint:
            op.attributes[_TOKEN_HINT] = attribute_of(self.hint)
        if self.sorts:
            op.attributes[_SORTED] = attribute_of(True)


def run(module: Any, options: Options) -> None:
    def planned(op: Any, hint: int = 0) -> _Plan:
        group = group_of(op)
        rows = tuple(member.result.type.shape[-1] for member in group)
        problem = dataclasses.replace(problem_of(group[0]), rows=sum(rows), merged_rows=rows, token_hint=hint)
        sorts = sorts_by_expert(problem, options.device, options.kernel)
        problem = dataclasses.replace(problem, sorted_by_expert=sorts)
        return _Plan(hint, sorts, choose(problem, options.device, options.tuning, options.kernel))

    def select(op: Any) -> None:
        if (problem := problem_of(op)).tokens:
            plan = planned(op)
            if problem.tokens <= INVARIANT_TOKENS and (gate := gate_after(group := group_of(op))) is not None:
                schedule, problems = plan.choice.schedule, list(map(problem_of, group))
                is_plain = options.device.target != CUDA and not any(each.epilogue for each in problems)
                # CUDA gates only a lone token here, and a norm after it would then sum in another order than among 8.
                for_one = None if _feeds_norm(gate) else schedule.with_glu(problems)
                if gated := schedule if isinstance(schedule, MatVec) and is_plain else for_one:
                    gate.attributes[IN_MATMULS] = attribute_of(True)
                    plan = plan._replace(choice=Choice(gated, plan.choice.reason))
            return plan.apply(op)
        plans = [planned(op, hint) for hint in (_EXPERT_RANGES if problem.experts else _TOKEN_RANGES)]
        alike = itertools.groupby(plans, lambda plan: (plan.sorts, plan.choice.schedule))
        _branch(op, [list(same)[-1] for _, same in alike])

    for op in ops_named(module, *ops.PRODUCTS):
        if "kernel" not in op.attributes:
            at_source_line(op, select)


def annotate(op: Any, choice: Choice, prefix: str = "") -> None:
    op.attributes["kernel"] = attribute_of(choice.schedule.family)
    op.attributes["tiling"] = attribute_of(choice.schedule.tiling)
    op.attributes["reason"] = attribute_of(prefix + choice.reason)


def _branch(op: Any, plans: list[_Plan]) -> None:
    def from_range(number: int) -> Any:
        hint = plans[number].hint

        def copy(condition: str) -> Any:
            plans[number].apply(clone := op.clone().operation, f"{condition}: ")
            return clone.result

        if number == len(plans) - 1:
            return copy(f"M above {plans[number - 1].hint}" if number else "any M")
        fits = arith.cmpi(arith.CmpIPredicate.ule, tokens, arith.constant(ir.IndexType.get(), hint))
        branch = scf.IfOp(fits, [op.result.type], has_else=True)
        with ir.InsertionPoint(branch.then_block):
            scf.YieldOp([copy(f"M up to {hint}")])
        with ir.InsertionPoint(branch.else_block):
            scf.YieldOp([from_range(number + 1)])
        return branch.results[0]

    with ir.InsertionPoint(op), op.location:
        tokens = symbolic_tokens(op.operands[0])
        op.result.replace_all_uses_with(flow.TensorTieShapeOp(from_range(0), [tokens]).result)
    op.erase()


def group_of(op: Any) -> list[Any]:
    if MERGED not in op.attributes:
        return [op]
    users = [use.owner.operation for use in op.operands[0].uses]
    members = [user for user in users if MERGED in user.attributes and user.attributes[MERGED] == op.attributes[MERGED]]
    return sorted(members, key=lambda member: sum(other.is_before_in_block(member) for other in members))


def gate_after(group: list[Any]) -> Any:
    """The ternq.gate that is all that becomes of two merged matmuls' results, or None."""
    are_plain = all(op.name == ops.MATMUL for op in group)
    if len(group) != 2 or not are_plain or group[0].result.type != group[1].result.type:
        return None
    first, second = map(_only_user, group)
    is_gate = first is not None and first == second and first.name == ops.GATE and first.block == group[0].block
    return first if is_gate and not problem_of(group[0]).gating else None


def _feeds_norm(op: Any) -> bool:
    return any(_feeds_norm(user) if user.name == ops.RESHAPE else user.name == ops.RMS_NORM for user in users_of(op))


def _only_user(op: Any) -> Any:
    """Past any reshapes. None if there are several."""
    users = users_of(op)
    return None if len(users) != 1 else _only_user(users[0]) if users[0].name == ops.RESHAPE else users[0]


def problem_of(op: Any) -> Matmul:
    x, weight = op.operands[0], WeightType.of(op.operands[1])
    (*leading, rows, depth), rounded = weight.shape, Int8Type.of(x)
    has_prologue, norm_eps, gating = _prologue_of(op)
    return Matmul(
        weight.format,
        rows,
        depth,
        tokens=shape_of(activations_type(x))[0],
        precision=op.attributes["precision"].value,
        input=str(activations_type(x).element_type),
        output=str(op.result.type.element_type),
        has_prologue=has_prologue,
        largest_group=rounded.group if rounded else DEFAULT_GROUP,
        norm_eps=norm_eps,
        residual=op.name == ops.MATMUL and len(op.operands) - len(terms_of(op)) > 2,
        experts=leading[0] if leading else int(AMONG_EXPERTS in op.attributes),
        picks=op.result.type.shape[1] if op.name == ops.EXPERT_MATMUL else 1,
        token_hint=op.attributes[_TOKEN_HINT].value if _TOKEN_HINT in op.attributes else _TOKEN_RANGES[-1],
        sorted_by_expert=_SORTED in op.attributes,
        gating=gating,
        is_shared_expert=AMONG_EXPERTS in op.attributes,
        epilogue=Epilogue.of(op),
    )


def _prologue_of(op: Any) -> tuple[bool, float | None, str | None]:
    """Whether there is one, and the eps of a norm or the activation of a GLU that the kernel may take in."""
    if _HAS_PROLOGUE in op.attributes:
        eps, gating = (op.attributes[name].value if name in op.attributes else None for name in (_EPS, _GATING))
        return op.attributes[_HAS_PROLOGUE].value, eps, gating
    x, is_among_experts = unrounded(op.operands[0]), AMONG_EXPERTS in op.attributes
    norm = plain_norm(x) if op.name == ops.MATMUL and not is_among_experts else None
    eps = None if norm is None else norm.attributes["eps"].value
    gating = None if is_among_experts else _short_gating(x, WeightType.of(op.operands[1]))
    return _last_in_prologue(x) is not None, eps, gating


def _last_in_prologue(x: Any) -> Any:
    op = ops.producer(ops.before_reshapes(x), *_PROLOGUE)
    return None if op is None or IN_MATMULS in op.attributes else op


def _short_gating(x: Any, weight: WeightType) -> str | None:
    """The activation of a GLU as short as an expert's. Each workgroup of a matmul would compute all of it."""
    gate, (rows, depth) = _last_in_prologue(x), weight.shape[-2:]
    if gate is None or gate.name != ops.GATE or depth > min(_LONGEST_GATING, rows // 2):
        return None
    is_in_memory = ops.producer(ops.before_reshapes(gate.operands[1]), ops.ATTENTION) is None
    return gate.attributes["activation"].value if is_in_memory else None


def record_prologue(op: Any) -> None:
    """So that `problem_of` still gives what the kernel was chosen for, once x is made in another dispatch."""
    has_prologue, norm_eps, gating = _prologue_of(op)
    op.attributes[_HAS_PROLOGUE] = attribute_of(has_prologue)
    if norm_eps is not None:
        op.attributes[_EPS] = ir.FloatAttr.get_f64(norm_eps)
    if gating is not None:
        op.attributes[_GATING] = attribute_of(gating)


def symbolic_tokens(x: Any) -> Any:
    """The size of x's first axis, from before the ops that may be fused away."""
    while (op := ops.producer(x, ops.QUANTIZE, ops.STAGE, ops.JOIN, ops.ROPE, ops.TAKE, *_PROLOGUE)) is not None:
        x = op.operands[op.name == ops.TAKE]
    return dynamic_sizes(x)[0]


def plain_norm(x: Any) -> Any:
    """The RMSNorm that makes x straight from float32 in memory, or None."""
    norm = ops.producer(ops.before_reshapes(x), ops.RMS_NORM)
    if norm is None or norm.operands[0].type != x.type:
        return None
    return norm if _last_in_prologue(norm.operands[0]) is None else None


def unrounded(x: Any) -> Any:
    quantize = ops.producer(x, ops.QUANTIZE)
    return x if quantize is None else quantize.operands[0]
