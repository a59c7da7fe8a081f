"""The one place that decides which kernel runs a matmul, and with which tiling, or refuses it."""

import dataclasses

from ternq_iree.core.devices import Device
from ternq_iree.core.errors import TernqError
from ternq_iree.core.limits import group_size
from ternq_iree.core.tuning import Entry, Tuning
from ternq_iree.kernels.matmul.cpu.families import CpuDot, CpuFloat, CpuLookUp
from ternq_iree.kernels.matmul.cpu.shuffle import CpuShuffle, CpuShuffleLookUp
from ternq_iree.kernels.matmul.cpu.table import CpuTable
from ternq_iree.kernels.matmul.cpu.tiled import CpuDotTiled
from ternq_iree.kernels.matmul.cpu.transposed import CpuTransposed, CpuTransposedTable
from ternq_iree.kernels.matmul.cuda.mma import CudaMma, CudaMmaFloat
from ternq_iree.kernels.matmul.cuda.tiled import CudaTiled
from ternq_iree.kernels.matmul.cuda.wgmma import CudaWgmma
from ternq_iree.kernels.matmul.portable.integer import GpuDot, GpuPopcount
from ternq_iree.kernels.matmul.portable.tiled import GpuDotTiled, GpuMatrix
from ternq_iree.kernels.matmul.portable.unrounded import GpuFloat, GpuFloatTiled
from ternq_iree.kernels.matmul.problem import Matmul, MatmulSchedule
from ternq_iree.kernels.matmul.transposed import CudaTransposed, Transposed
from ternq_iree.kernels.schedule import INVARIANT_TOKENS, Choice, check, default_reason, first_suited

_IN_ORDER_OF_PREFERENCE: tuple[type[MatmulSchedule], ...] = (
    *(CpuLookUp, CpuShuffleLookUp, CpuTable, CpuShuffle, CpuDotTiled, CpuDot, CpuFloat),
    *(CudaMma, CudaWgmma, CudaTiled, GpuMatrix, GpuDotTiled, GpuDot, GpuPopcount),
    *(CudaMmaFloat, GpuFloatTiled, GpuFloat),
)
FAMILIES = {family.family: family for family in _IN_ORDER_OF_PREFERENCE}
_CLOSE_SECONDS: tuple[tuple[type[MatmulSchedule], type[MatmulSchedule]], ...] = (
    *((first, CpuDot) for first in (CpuLookUp, CpuShuffleLookUp, CpuTable, CpuShuffle, CpuDotTiled)),
    (CpuTable, CpuDotTiled),
    (GpuPopcount, GpuFloat),
)
_MAX_ELEMENTS = 2**31 - 2**20  # kernels index with 32 bits
# For each expert. With fewer, sorting gains little, and it would reach a down projection's rows for 8 tokens.
_LEAST_SLOTS_TO_SORT = 4
_MOST_EXPERTS_TO_SORT = 4096  # a CPU counts their slots on its stack


def choose(problem: Matmul, device: Device, tuning: Tuning, family: str | None = None) -> Choice[MatmulSchedule]:
    """`family` forces one, for comparisons."""
    check_size(problem)
    if entry := _measured_entry(problem, device, tuning, family):
        schedule = schedule_of(entry.family, entry.tiling).adapted(problem)
        reason = f"measured at M = {entry.tokens}"
        if entry.tokens > 1 and (alone := schedule.alone(problem, device)) != schedule:
            schedule, reason = alone, f"{default_reason(device)}, and the split of K {reason}"
    else:
        kind = family_named(family) if family else preferred_family(problem, device)
        kind.refuse(kind.refusal(problem, device))
        device = device.portable
        schedule = kind.default(problem, device)
        reason = f"{'forced; ' if family else ''}{default_reason(device)}"
    if problem.group != group_size(problem.format) or problem.norm_eps is not None or problem.gating:
        schedule = schedule.refitted(problem, device)
    if problem.is_stage(device):
        schedule, reason = schedule.as_stage(problem, device), f"{reason}, as a stage"
    check(schedule, problem, device)
    return Choice(schedule, f"{schedule.summary}{', tokens sorted by expert' * problem.sorted_by_expert}; {reason}")


def transposed_for(problem: Matmul, device: Device) -> Transposed:
    for kind in (CpuTransposedTable, CpuTransposed):
        if kind.runs_on(problem, device):
            return kind.fitted(problem, device)
    on_tensor_cores = "mma" in device.matrix and (problem.input, problem.precision) == ("bf16", "int8")
    return (CudaTransposed if on_tensor_cores and not problem.experts else Transposed).fitted(problem, device)


def sorts_by_expert(problem: Matmul, device: Device, family: str | None = None) -> bool:
    """Whether to sort the slots. A forced family that runs only one way has its way."""
    if not 0 < problem.experts <= _MOST_EXPERTS_TO_SORT or (problem.tokens or problem.token_hint) <= INVARIANT_TOKENS:
        return False
    ways = [dataclasses.replace(problem, sorted_by_expert=sorts) for sorts in (False, True)]
    able = [way for way in ways if not (family and family_named(family).refusal(way, device))]
    return able[0].sorted_by_expert if len(able) == 1 else problem.slots_per_expert >= _LEAST_SLOTS_TO_SORT


def preferred_family(problem: Matmul, device: Device) -> type[MatmulSchedule]:
    return first_suited(_IN_ORDER_OF_PREFERENCE, problem, device)


def contenders(problem: Matmul, device: Device) -> list[type[MatmulSchedule]]:
    """The families worth measuring: those preferred at a batch size nearby, and their close seconds."""
    sizes = [problem.batch] if problem.batch <= INVARIANT_TOKENS else [problem.batch // 2, problem.batch * 2]
    kinds = [preferred_family(dataclasses.replace(problem, tokens=tokens), device) for tokens in sizes]
    kinds += [second for first, second in _CLOSE_SECONDS if first in kinds]
    return list(dict.fromkeys(kinds))


def family_named(name: str) -> type[MatmulSchedule]:
    if name not in FAMILIES:
        raise TernqError(f"unknown kernel family {name!r}; choose one of {', '.join(FAMILIES)}")
    return FAMILIES[name]


def schedule_of(family: str, tiling: dict[str, int]) -> MatmulSchedule:
    kind = family_named(family)
    fields = kind.field_names()
    # Older tuning files lack the fields that came later, which have defaults.
    needed = {field.name for field in dataclasses.fields(kind) if field.default is dataclasses.MISSING}
    if not needed <= set(tiling) <= set(fields) or any(n < (name not in kind.switches) for name, n in tiling.items()):
        raise TernqError(f"a {family} tiling has the positive fields {', '.join(fields)}, got {tiling}")
    return kind(**tiling)


def tuning_key(problem: Matmul, device: Device) -> tuple[str, str, str, int, int, str]:
    return device.target, device.arch, problem.format.name, problem.rows, problem.depth, problem.precision


def _measured_entry(problem: Matmul, device: Device, tuning: Tuning, family: str | None) -> Entry | None:
    """The nearest measurement at or above this batch size, on the same side of INVARIANT_TOKENS."""
    if problem.sorted_by_expert:  # a tiling for one matrix would cut the work of many far too finely
        return None
    small = problem.batch <= INVARIANT_TOKENS
    key = tuning_key(problem, device)
    entries = [
        e for e in tuning.matching(key) if (e.tokens <= INVARIANT_TOKENS) == small and family in (None, e.family)
    ]
    if small:
        schedules = [schedule_of(entry.family, entry.tiling) for entry in entries]
        if len({schedule.ordering for schedule in schedules}) > 1:
            raise TernqError(
                f"the tuning for {key} varies the kernel or the split of K up to M = {INVARIANT_TOKENS}, which would "
                "make a token's result depend on its batch; run ternq-iree tune again"
            )
    else:
        entries = [
            entry
            for entry in entries
            if entry.tokens < 2 * problem.batch and (entry.tokens >= problem.batch or entry.tokens >= 256)
        ]
    return min(entries, key=lambda e: (e.tokens < problem.batch, abs(e.tokens - problem.batch)), default=None)


def check_size(problem: Matmul) -> None:
    slots = (problem.tokens or 1) * problem.picks
    halves = 2 * max(problem.experts, 1) * problem.tiles * problem.blocks * problem.layout.cell_words
    for what, count in (
        ("weights", halves),
        ("activations", 2 * slots * problem.depth),
        ("results", slots * problem.rows),
    ):
        if count > _MAX_ELEMENTS:
            raise TernqError(f"one matmul's {what} are too large for 32-bit indices ({count} elements); split it up")
