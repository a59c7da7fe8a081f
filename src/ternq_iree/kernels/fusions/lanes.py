"""How a GPU's threads combine their totals, for any reducer: in a tree, by shuffles where those are at hand."""

import itertools
from collections.abc import Callable, Sequence

from ternq_iree.kernels.fusions.elements import Slots
from ternq_iree.kernels.fusions.summands import Summands
from ternq_iree.kernels.isa import gpu_isa
from ternq_iree.kernels.lang.builder import Builder, barrier, repeat, when
from ternq_iree.kernels.lang.values import BOOL, F32, I32, Value, as_value, select

_SUBGROUP = 32  # of NVIDIA's
_Combine = Callable[[Sequence[Value], Sequence[Value]], list[Value]]


def across_lanes(
    k: Builder, reductions: Sequence[Summands], totals: Sequence[list[Value]], lanes: int, stride: int = 1
) -> list[Value]:
    """The results of several reductions, in each of `lanes` threads that are `stride` apart."""
    elements, own = [each for summands in reductions for each in summands.elements], list(itertools.chain(*totals))
    parts = list(itertools.pairwise(itertools.accumulate(map(len, totals), initial=0)))

    def combine(a: Sequence[Value], b: Sequence[Value]) -> list[Value]:
        pairs = zip(reductions, parts, strict=True)
        return [total for summands, (at, end) in pairs for total in summands.combine(a[at:end], b[at:end])]

    if lanes == 1:
        return own
    if stride > 1 or not k.device.is_nvidia or any(total.type not in (F32, I32, BOOL) for total in own):
        return _in_shared_memory(k, combine, Slots(k, k.threads, elements), own, lanes, stride)
    own = _by_shuffles(k, combine, own, min(lanes, _SUBGROUP))
    if (subgroups := lanes // _SUBGROUP) <= 1:
        return own
    slots = Slots(k, k.threads, elements)
    slots.store(k.thread, own)  # all do, since LLVM would move the kernel's loads down past a branch
    barrier()
    other = k.thread % subgroups * (_SUBGROUP + 1)  # each in a bank of its own
    return _by_shuffles(k, combine, slots.load(k.thread // lanes * lanes + other), subgroups)


def _by_shuffles(k: Builder, combine: _Combine, own: list[Value], lanes: int) -> list[Value]:
    """Both of a pair put the lower lane first, so they get the same bits from any reducer."""

    def from_other_lane(total: Value, flip: int) -> Value:
        if total.type == BOOL:
            return from_other_lane(select(total, 1, 0), flip) >= 1
        return gpu_isa.from_other_lane(k.device, total, flip)

    for flip in (1 << bit for bit in range(lanes.bit_length() - 1)):
        is_lower, pairs = (k.thread & flip).equals(0), [(total, from_other_lane(total, flip)) for total in own]
        own = combine([select(is_lower, a, b) for a, b in pairs], [select(is_lower, b, a) for a, b in pairs])
    return own


def _in_shared_memory(
    k: Builder, combine: _Combine, slots: Slots, own: list[Value], lanes: int, stride: int
) -> list[Value]:
    thread = k.thread
    lane = thread // stride % lanes
    slots.store(thread, own)

    def halve(level: Value) -> None:
        barrier()
        half = as_value(lanes // 2) >> level
        with when(lane < half):
            slots.store(thread, combine(slots.load(thread), slots.load(thread + half * stride)))

    repeat(lanes.bit_length() - 1, halve)
    barrier()
    return slots.load(thread - lane * stride)
