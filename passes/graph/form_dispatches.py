"""Group the ternq ops into ternq.dispatch regions. This alone decides what fuses; lowering builds what a region says.

| A region's root | What it takes in |
|---|---|
| An op on heads | The RMSNorm and the RoPE of its first operand |
| Attention for a few tokens, on a GPU | Also the ternq.update_cache before it, with what that takes in |
| A matmul | The matmuls merged with it, and an RMSNorm, a GLU or attention's join if its kernel computes that |
| A GLU that its matmuls compute | Those two, with what they take in |
| ternq.stage, before a matmul | Its prologue: the join of attention's splits, a GLU, an RMSNorm, and a rotation |
| The first ternq.stage of an RMSNorm | Also that norm's thin matmuls. Without a stage, they get one |
| An inverse rotation | The ternq.take whose rows it rotates |
| Any other op of a prologue | What comes before it there |
| ternq.sort_picks, before an expert_matmul that sorts its tokens | Nothing |

Regions are formed from the users back, and an op that two of them take in is computed in both.
"""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

from iree.compiler import ir

from ternq_iree.core.definitions import DEFINITIONS
from ternq_iree.core.devices import Device
from ternq_iree.core.errors import TernqError
from ternq_iree.core.options import Options
from ternq_iree.dialect import ops
from ternq_iree.dialect.types import activations_type, attribute_of, rotation_of, value_of
from ternq_iree.kernels.attention import choice as attention_choice
from ternq_iree.kernels.attention.heads import HeadWriter
from ternq_iree.kernels.matmul import choice as matmul_choice
from ternq_iree.kernels.matmul.portable.integer import GpuDot
from ternq_iree.kernels.matmul.problem import Matmul
from ternq_iree.kernels.matmul.routes import Routes
from ternq_iree.kernels.prologue.staging import CHUNK, Floats, Staging
from ternq_iree.passes.graph import select_kernels
from ternq_iree.passes.graph.attention_problems import attention_of, cache_layout_of, heads_of, rope_before, slots_of
from ternq_iree.passes.graph.find_thin_matmuls import thin_matmuls_of
from ternq_iree.passes.graph.select_kernels import group_of, plain_norm, problem_of, symbolic_tokens, unrounded
from ternq_iree.passes.rewriting import at_source_line, enclose, erase_unused, ops_named, replace_all, users_of

TOKENS = "tokens"  # a region's count of them, unless that is symbolic, and so its first operand
_PROLOGUE = ops.STAGE, ops.ROTATE, ops.RMS_NORM, ops.GATE, ops.JOIN  # from the matmul back
_TAKEN_BYTES = 9  # of shared memory for each feature of a rotation's block: as unpacked, and padded for the butterflies


def run(module: Any, options: Options) -> None:
    for op in ops_named(module, *ops.PRODUCTS):
        select_kernels.record_prologue(op)
    former = _Former(options.device)
    others = [name for name in DEFINITIONS if name not in (ops.ATTENTION, ops.ROPE, *_PROLOGUE)]
    rounds = [
        [ops.ATTENTION],
        others,
        [ops.ROPE],
        [*ops.PRODUCTS, ops.TRANSPOSED_MATMUL],
        [ops.STAGE],
        [ops.THIN_MATMUL],
    ]
    for names in [*rounds, *([name] for name in _PROLOGUE[1:]), [*ops.UNPACKERS, ops.SORT_PICKS]]:
        for op in (found := ops_named(module, *names)):
            if _is_used(op):  # else it went with another
                with ir.InsertionPoint(op), op.location:
                    at_source_line(op, former.form)
        if found:
            erase_unused(module)


def schedule_of(matmul: Any) -> Any:
    if "kernel" not in matmul.attributes:
        raise TernqError("it has no kernel yet; run ternq-select-kernels first")
    return matmul_choice.schedule_of(matmul.attributes["kernel"].value, value_of(matmul.attributes["tiling"]))


def writer_of(update: Any) -> HeadWriter:
    """For the ternq.update_cache in attention's region."""
    keys, _, _, cache, *further = update.operands
    heads, slots = heads_of(before_heads(update), keys), slots_of(update, cache)
    has_count = slots is not None and len(further) > slots.are_named
    return HeadWriter(keys.type.shape[0], heads, cache_layout_of(cache), slots, has_count, reads_back=True)


class _Former:
    def __init__(self, device: Device):
        self._device = device
        self._staged: dict[tuple[Any, Staging, Any], Any] = {}
        self._routed: dict[tuple[Any, Routes, Any], Any] = {}

    def form(self, op: Any) -> None:
        takes_in = DEFINITIONS[op.name].takes_in if op.name in DEFINITIONS else None
        if op.name in ops.PRODUCTS:
            self._products(op)
        elif op.name == ops.ATTENTION:
            self._attention(op)
        elif takes_in == "heads":
            _enclose(before_heads(op), [op], _tokens(op.operands[0]))
        elif op.name == ops.THIN_MATMUL:
            x = op.operands[0]
            self._prologue(ops.create(ops.STAGE, x.type, [x], form=Floats.__name__, group=CHUNK).owner.operation)
        elif takes_in == "prologue" or op.name in _PROLOGUE:
            self._prologue(op)
        else:
            batch = op.result if op.name == ops.DEQUANTIZE else op.operands[op.name == ops.TAKE]
            _enclose(_binds([op]), [op], _tokens(batch))

    def _prologue(self, root: Any) -> None:
        members = self._rows_taken_by(root) or _before_in_prologue(root)
        tokens = _tokens(root.result, rows_of=activations_type(root.result).shape[-1])
        norm, thin = next((op for op in members if op.name == ops.RMS_NORM), None), []
        if norm is not None and root.name == ops.STAGE and root.block == norm.block:
            thin = list(filter(_is_used, thin_matmuls_of(norm)))
        with ir.InsertionPoint.after(norm) if thin else ir.InsertionPoint(root):
            _enclose(members + _binds(thin), [*thin, root], tokens)

    def _rows_taken_by(self, root: Any) -> list[Any]:
        """The ternq.take before an inverse rotation, with its weights."""
        take = ops.producer(root.operands[0], ops.TAKE)
        if take is None or root.name != ops.ROTATE or not root.attributes["inverse"].value:
            return []
        rotation = rotation_of(root)
        assert rotation is not None
        fits = self._device.is_cpu or _TAKEN_BYTES * rotation.block <= self._device.shared_bytes
        return [*_binds([take]), take] if fits else []

    def _attention(self, op: Any) -> None:
        queries, members, roots = op.operands[0], before_heads(op), [op]
        problem = attention_of(op, heads_of(members, queries))
        if attention_choice.may_write_cache(problem, self._device) and (update := _update_before(op)) is not None:
            members, roots = list(dict.fromkeys([*before_heads(update), *members])), [update, op]
            problem = dataclasses.replace(problem, writer=writer_of(update))
        choice = attention_choice.choose(problem, self._device)
        select_kernels.annotate(op, choice)
        region = _enclose(members, roots, _tokens(queries))
        # For a symbolic batch the region joins its own parts, since their size does not tell the count of tokens.
        if (joined := choice.schedule.joined(problem)) is not None and queries.type.has_static_shape:
            parts = region.results[len(roots) - 1]
            whole = ops.create(ops.JOIN, op.result.type, [parts], splits=joined.splits)
            parts.replace_all_uses_except(whole, whole.owner.operation)

    def _products(self, first: Any) -> None:
        group, problem, schedule = group_of(first), problem_of(first), schedule_of(first)
        given, staging = first.operands[0], schedule.staging(problem)
        x, tokens = unrounded(given), _tokens(given)
        is_plain_float = problem.input == "f32" and not problem.has_prologue
        members = [] if x == given else [given.owner.operation]
        if schedule.normalizes(problem):
            members = _up_to(x, plain_norm(x)) + members
        elif schedule.gates(problem):
            members = _up_to(x, ops.producer(ops.before_reshapes(x), ops.GATE)) + members
        elif joining := self._joining(first, problem, schedule):
            members = joining + members
        elif staging is not None and not (isinstance(staging, Floats) and is_plain_float):
            key = given, staging, first.block  # ops come in order, so the first user dominates the rest
            if key not in self._staged:
                form = {"form": type(staging).__name__, "group": staging.group}
                self._staged[key] = ops.create(ops.STAGE, given.type, [x], **form)
            members = []
            for op in group:
                op.operands[0] = self._staged[key]
        if problem.sorted_by_expert:
            first.operands[2] = self._routes(first.operands[2], schedule.routes(problem), first.block)
        members += _binds(group)
        if (gate := select_kernels.gate_after(group)) is None or select_kernels.IN_MATMULS not in gate.attributes:
            _enclose(members, group, tokens)
            return
        products = [op for x in gate.operands for op in _up_to(x, ops.before_reshapes(x).owner.operation)]
        _enclose(members + products, [gate], tokens)
        for op in reversed([*products, gate]):  # so that the second matmul is seen to have gone
            if op not in group:
                op.erase()

    def _joining(self, matmul: Any, problem: Matmul, schedule: Any) -> list[Any]:
        """The join of attention's splits, and any GLU after it, if the matmul takes them in with a new tiling."""
        x, is_alone = unrounded(matmul.operands[0]), len(group_of(matmul)) == 1
        if not (isinstance(schedule, GpuDot) and matmul.name == ops.MATMUL and is_alone and problem.tokens):
            return []
        gate = ops.producer(ops.before_reshapes(x), ops.GATE)
        join = ops.producer(ops.before_reshapes(joined := gate.operands[1] if gate else x), ops.JOIN)
        if join is None or problem.depth % join.result.type.shape[-1]:
            return []
        if gate is not None and ops.before_reshapes(gate.operands[0]) == join.result:  # a gate is read from memory
            return []
        if (fused := schedule.joining(problem, join.attributes["splits"].value, self._device)) is None:
            return []
        matmul.attributes["tiling"] = attribute_of(fused.tiling)
        return _up_to(joined, join) + (_up_to(x, gate) if gate else [])

    def _routes(self, ids: Any, routes: Routes, block: Any) -> Any:
        """Once for the gate and the up projection, which have the same ids."""
        if (key := (ids, routes, block)) not in self._routed:
            self._routed[key] = ops.create(ops.SORT_PICKS, ids.type, [ids], experts=routes.experts, width=routes.width)
        return self._routed[key]


def _is_used(op: Any) -> bool:
    return any(True for result in op.results for _ in result.uses)


def _binds(users: Sequence[Any]) -> list[Any]:
    makers = (ops.producer(operand, ops.BIND) for op in users for operand in op.operands)
    return list(dict.fromkeys(bind for bind in makers if bind is not None))


def _up_to(value: Any, maker: Any) -> list[Any]:
    """`maker`, and the reshapes between it and `value`, in order."""
    op = value.owner.operation
    return [op] if op == maker else [*_up_to(op.operands[0], maker), op]


def before_heads(root: Any) -> list[Any]:
    x, members = root.operands[0], []
    size = x.type.shape[-1]
    if (rope := rope_before(root)) is not None:
        x, members = rope.operands[0], _up_to(x, rope)
    norm = ops.producer(ops.before_reshapes(x), ops.RMS_NORM)
    is_of_a_head = norm is not None and norm.operands[0].type == norm.result.type and norm.result.type.shape[1] == size
    return _up_to(x, norm) + members if is_of_a_head else members


def _update_before(attention: Any) -> Any:
    """The ternq.update_cache that writes just the tokens that attend, if it can wait until then."""
    queries, cache, position, *slots = attention.operands
    update = ops.producer(cache, ops.UPDATE_CACHE)
    if update is None or not all(x.type.has_static_shape for x in (*attention.operands, *update.operands)):
        return None
    keys, _, its_position, _, *further = update.operands
    its_slots = further[:1] if (batch := slots_of(update, cache)) and batch.are_named else []
    if (its_position, its_slots, keys.type.shape[0]) != (position, slots, queries.type.shape[0]):
        return None
    if any(user.block != update.block or user.is_before_in_block(attention) for user in users_of(update)):
        return None
    # The kernel reads each of these from memory.
    chains = [[*before_heads(root), root] for root in (update, attention)]
    read = {update.operands[1], *(chain[0].operands[0] for chain in chains)}
    return None if any(op.result in read for chain in chains for op in chain) else update


def _before_in_prologue(root: Any) -> list[Any]:
    depth, last, members = activations_type(root.result).shape[-1], root, list[Any]()
    rounds = root.name == ops.STAGE and root.attributes["form"].value != Floats.__name__
    for name in _PROLOGUE[_PROLOGUE.index(root.name) + 1 :]:
        op = ops.producer(ops.before_reshapes(x := last.operands[last.name == ops.GATE]), name)
        if op is None or (name == ops.ROTATE and rounds and op.attributes["inverse"].value):
            continue
        if last.name == ops.GATE and ops.before_reshapes(last.operands[0]) == op.result:  # a gate is read from memory
            continue
        own_depth = op.result.type.shape[-1]
        if name == ops.GATE or (depth % own_depth == 0 if name == ops.JOIN else depth == own_depth):
            last, members = op, _up_to(x, op) + members
    return members


def _tokens(x: Any, rows_of: int = 0) -> Any:
    """Its first axis, or its rows of that length: an integer, or else an index."""
    type = activations_type(x)
    if not type.has_static_shape:
        return symbolic_tokens(x)
    return math.prod(type.shape) // rows_of if rows_of else (type.shape or [1])[0]


def _enclose(members: Sequence[Any], roots: Sequence[Any], tokens: Any) -> Any:
    """A region with copies of the ops, which takes the roots' place."""
    made = {result for op in (*members, *roots) for result in op.results}
    needed = (operand for op in (*members, *roots) for operand in op.operands if operand not in made)
    counts, results = [tokens] if isinstance(tokens, ir.Value) else [], [each for op in roots for each in op.results]
    region = enclose(ops.DISPATCH, [*members, *roots], [*counts, *dict.fromkeys(needed)], [r.type for r in results])
    if not counts:
        region.attributes[TOKENS] = attribute_of(tokens)
    replace_all(results, region.results)
    return region
