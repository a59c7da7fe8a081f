"""Group the StableHLO ops into ternq.fusion regions, each of which becomes one kernel.

A value is stored if something other than a fusion needs it, or if computing it wherever it is read would cost more.
Each stored value is then the root of a fusion, which has its own copy of the ops that lead up to it. On a GPU
those may include reductions along its rows: see `row_groups`. Attention is one root there: see `raise_attention`.
"""

import math
from collections import defaultdict
from collections.abc import Hashable, Sequence
from typing import Any

from iree.compiler import ir

from ternq_iree.core.devices import Device
from ternq_iree.core.options import Options
from ternq_iree.core.supported import ON_SCALARS
from ternq_iree.dialect import ops
from ternq_iree.kernels.fusions import elementwise
from ternq_iree.kernels.fusions.attention import reads_of_operand
from ternq_iree.kernels.fusions.choice import IN_PLACE, SORT
from ternq_iree.kernels.fusions.fusion import assumed_shape
from ternq_iree.kernels.fusions.reading import is_read_by_element
from ternq_iree.kernels.fusions.summands import moves_rows
from ternq_iree.passes.rewriting import BROADCASTS, RESHAPES, enclose, erase_unused, memory_of, replace_all, walk
from ternq_iree.passes.stablehlo.row_groups import RowGroups

_DOT, _REDUCE, _EMPTY = "stablehlo.dot_general", "stablehlo.reduce", "tensor.empty"
_ROOTS = (*IN_PLACE, SORT, _DOT, _REDUCE, ops.SOFTMAX_ATTENTION)

# Costs, in simple instructions for one element.
_FUNCTIONS = "exponential exponential_minus_one log log_plus_one tanh sqrt rsqrt cbrt power atan2 remainder"
_FUNCTION = 30
_COSTS = {f"stablehlo.{name}": _FUNCTION for name in _FUNCTIONS.split()}
_COSTS |= {f"stablehlo.{name}": 80 for name in ("sine", "cosine", "tan")} | {ops.PHILOX: 150}
_COSTS |= {f"stablehlo.{name}": 4 for name in ("divide", "gather", "concatenate", "pad", "reduce")}
_STRIDED_READ = 30
_STORING = 8  # and loading again
_CACHED_READS = 8  # count as one, where a kernel passes over its rows again: arithmetic is cheaper than memory
_CPU_DISPATCH, _GPU_DISPATCH = 200_000, 5_000_000
_TRIVIAL = 8  # up to this, what is made of constants alone is never stored
_MOST_TABULATED = 2**20  # elements

_MOST_COPIES = 4  # of an op that computes anything
_MOST_INPUTS = 7
_MOST_OPS = 200  # of one fusion, which is read recursively


def run(module: Any, options: Options) -> None:
    candidates = [op.operation for op in walk(module) if _is_candidate(op.operation)]
    plan = _Plan(candidates, options.device)
    for op in reversed(candidates):  # so that the ops to be copied are still there
        if op in plan.roots and not plan.is_alias(op):
            with ir.InsertionPoint(op), op.location:
                replace_all(op.results, fuse(op, plan.members(op)).results)
    erase_unused(module)


def _is_candidate(op: Any) -> bool:
    is_ours = op.name in (*_ROOTS, _EMPTY) or is_read_by_element(op)
    return is_ours and op.parent.name not in (*ON_SCALARS, ops.SOFTMAX_ATTENTION, ops.FUSION) and not _serves_linalg(op)


def _serves_linalg(op: Any) -> bool:
    """Our passes make these two ops only with no elements, and of int32 sizes. Others came with an MLIR file."""
    if op.name == _EMPTY:
        return 0 not in op.result.type.shape
    return op.name == "tensor.from_elements" and str(op.result.type.element_type) != "i32"


def _in_memory(op: Any) -> range:
    """The operands that a root does not compute for itself."""
    return range(len(op.operands) if op.name == SORT else op.name in IN_PLACE)


def fuse(root: Any, members: Sequence[Any] = ()) -> Any:
    """A fusion of copies of `members`, which are in order, and of `root`."""
    listed = (operand for op in (*members, root) for operand in op.operands)
    fixed_sizes = [op for each in dict.fromkeys(listed) if (op := ops.producer(each, "arith.constant")) is not None]
    members = [*fixed_sizes, *members]
    inside = {result for op in members for result in op.results}
    operands = [operand for op in (*members, root) for operand in op.operands if operand not in inside]
    stored = [root.operands[position] for position in _in_memory(root)]
    # An updated tensor is the first input, even if it is read as another too.
    inputs = stored + list(dict.fromkeys(operand for operand in operands if operand not in stored))
    inputs += [each for each in stored[: root.name in IN_PLACE] if operands.count(each) > (each not in inside)]
    fusion = enclose(ops.FUSION, [*members, root], inputs, root.results.types)
    block = fusion.regions[0].blocks[0]
    for position in range(len(stored)):
        block.operations[-1].operands[position] = block.arguments[position]
    return fusion


def _count(value: Any) -> int:
    return math.prod(assumed_shape(value))


def _tensors(op: Any) -> list[tuple[int, Any]]:
    return [(at, each) for at, each in enumerate(op.operands) if isinstance(each.type, ir.RankedTensorType)]


class _Plan:
    def __init__(self, candidates: list[Any], device: Device):
        self._order = {op: number for number, op in enumerate(candidates)}
        self._device, self._dispatch = device, _CPU_DISPATCH if device.is_cpu else _GPU_DISPATCH
        self._makers = {op.result: op for op in candidates if op.name == _EMPTY or is_read_by_element(op)}
        self._costs: dict[Any, int] = {}
        self._trivial: set[Any] = set()  # values that are computed wherever they are read, even if they are stored too
        self._fixed: set[Any] = set()  # values that are made of constants alone
        self.roots = {op for op in candidates if len(op.results) > 1 or op.result not in self._makers}
        self._rows = RowGroups([] if device.is_cpu else candidates)
        for value, op in self._makers.items():
            self._estimate(value, op)
        self._makers |= {result: op for op in self._rows.inner for result in op.results}
        self.roots = self.roots - self._rows.inner | self._rows.ends
        self._choose_roots(candidates)
        self._bound_fusions(candidates)

    def is_alias(self, op: Any) -> bool:
        """A reshape of memory is that memory."""
        return op.name in RESHAPES and self._maker(op.operands[0]) is None

    def members(self, root: Any) -> list[Any]:
        return sorted(self._closure(root)[0], key=self._order.__getitem__)

    def _maker(self, value: Any) -> Any:
        """The op that computes `value` inside its readers' fusions, or None if they load it."""
        op = self._makers.get(value)
        return op if op is not None and (value in self._trivial or op not in self.roots) else None

    def _estimate(self, value: Any, op: Any) -> None:
        operands = [operand for _, operand in _tensors(op)]
        if op.name in BROADCASTS and op not in self._rows.inner and self._is_worth_storing_first(operands[0], value):
            self.roots.add(self._makers[operands[0]])
            self._costs[operands[0]] = 0
        own = _STRIDED_READ if moves_rows(op) else _COSTS.get(op.name, int(op.name in elementwise.NAMES))
        cost = min(own + sum(self._costs.get(operand, 0) for operand in operands), 1000)
        self._costs[value] = 0 if op in self._rows.ends else cost
        if op.name.startswith("stablehlo.") and len(operands) == len(op.operands) and self._fixed.issuperset(operands):
            self._fixed.add(value)
        if cost <= _TRIVIAL and self._trivial.issuperset(operands):
            self._trivial.add(value)

    def _is_worth_storing_first(self, small: Any, broadcast: Any) -> bool:
        """As RoPE's cosines are. Judged from its users back, each of those would seem as costly, and be stored."""
        if small in self._fixed and not self._device.is_cpu and self._costs[small] >= _FUNCTION:
            return _count(small) <= _MOST_TABULATED  # IREE then computes it once, when it loads the function
        return small in self._costs and self._is_worth_storing(self._makers[small], {broadcast: _count(broadcast)})

    def _choose_roots(self, candidates: list[Any]) -> None:
        """From the users back. A reading is one way in which one root reaches a value, with its number of reads."""
        readings: dict[Any, dict[Hashable, int]] = defaultdict(dict)
        for op in reversed(candidates):
            own = readings.pop(op.results[0], {})
            is_reduction = op.name == _REDUCE and not is_read_by_element(op)
            if not (op in self.roots or is_reduction) and (self._is_needed(op) or self._is_worth_storing(op, own)):
                self.roots.add(op)
            if op in self.roots or is_reduction:
                own = {op: _reads_of_root(op) // (1 if op in self.roots else _CACHED_READS)}
            for position, operand in _tensors(op):
                if op.name == ops.SOFTMAX_ATTENTION:
                    own = {op: reads_of_operand(op, position, self._device)}
                if op.name in elementwise.NAMES or self._spreads_one_element(op):
                    readings[operand].update(own)
                    continue
                # A short reduction reads its operand in several places.
                ways = _count(operand) // _count(op.result) if op.name == _REDUCE and not is_reduction else 1
                for way in range(max(ways, 1)):
                    readings[operand].update({(path, op, position, way): reads for path, reads in own.items()})

    def _spreads_one_element(self, op: Any) -> bool:
        """All such ways lead to the same place, as those to the words of a random key do."""
        return op.name in (*RESHAPES, *BROADCASTS) and _count(op.operands[0]) == 1 and not self._device.is_cpu

    def _is_needed(self, op: Any) -> bool:
        for use in op.result.uses:
            user = use.owner.operation
            if user not in self._order or use.operand_number in _in_memory(user):
                return True
            is_aliased = user.name in RESHAPES and user in self.roots
            if op.result not in self._trivial and (is_aliased or user.block != op.block):
                return True
        return False

    def _is_worth_storing(self, op: Any, readings: dict[Hashable, int]) -> bool:
        if (value := op.result) in self._trivial:
            return False
        cost, count = self._costs[value], _count(value)
        if op in self._rows.inner:  # a row is still in the cache, and what is the same along it is computed once
            return len(readings) > _MOST_COPIES**2
        is_slight = cost <= _TRIVIAL and count <= _MOST_COPIES and not self._device.is_cpu  # as a random key's words
        if len(readings) > (_MOST_COPIES if cost and not is_slight else _MOST_COPIES**2):
            return True
        return cost * (sum(readings.values()) - count) > self._dispatch + _STORING * count

    def _closure(self, op: Any, positions: Sequence[int] | None = None) -> tuple[set[Any], set[Any]]:
        """The ops that some of `op`'s operands bring into its fusion, and the tensors that are loaded for them."""
        members, loaded = set(), set()
        chosen = [(at, each) for at, each in _tensors(op) if positions is None or at in positions]
        pending = [each for at, each in chosen if at not in _in_memory(op)]
        while pending:
            if (maker := self._maker(value := pending.pop())) is None:
                loaded.add(value)
            elif maker not in members:
                members.add(maker)
                pending += [operand for _, operand in _tensors(maker)]
        return members, loaded

    def _bound_fusions(self, candidates: list[Any]) -> None:
        """Stores operands until each fusion is small enough, and no update reads what it is overwriting."""
        for op in candidates:
            fused = [at for at, each in _tensors(op) if self._maker(each) is not None and each not in self._trivial]
            if op.name in IN_PLACE:
                target = memory_of(op.operands[0])
                for at in fused:
                    if any(memory_of(each) == target for each in self._closure(op, [at])[1]):
                        self.roots.add(self._makers[op.operands[at]])
            while fused and self._is_too_large(*self._closure(op), len(op.results)):
                fused.sort(key=lambda at: tuple(map(len, self._closure(op, [at])))[::-1])
                self.roots.add(self._makers[op.operands[fused.pop()]])

    def _size_of(self, op: Any) -> float:
        """Arithmetic on one element counts less on a GPU, so that a draw of random numbers fits with its key's."""
        return 1 / 3 if op.name in elementwise.NAMES and _count(op.result) == 1 and not self._device.is_cpu else 1

    def _is_too_large(self, members: set[Any], loaded: set[Any], results: int) -> bool:
        computed = sum(self._size_of(op) for op in members if op.results[0] not in self._trivial)
        return computed > _MOST_OPS or len(loaded) + 2 * (results - 1) > _MOST_INPUTS


def _reads_of_root(op: Any) -> int:
    """How often it reads an element of an operand, in all."""
    if op.name == _DOT:  # sqrt(a b c) is the number of products, of which tiles save most
        products = math.isqrt(math.prod(map(_count, (*op.operands, op.result))))
        return max(products // 16, *map(_count, op.operands))
    if op.name in IN_PLACE:
        return max(map(_count, list(op.operands)[1:]))
    return _count(op.operands[0] if op.name == _REDUCE and not is_read_by_element(op) else op.results[0])
