"""The one place that decides which kernel runs a matmul, and with which tiling, or refuses it."""

import dataclasses
from dataclasses import dataclass

from ternq_iree.devices import Device
from ternq_iree.errors import TernqError
from ternq_iree.kernels.cpu_matmul import CpuDot, CpuFloat, CpuLookUp
from ternq_iree.kernels.cuda_mma import CudaMma, CudaMmaFloat
from ternq_iree.kernels.cuda_tiled import CudaTiled, CudaWgmma
from ternq_iree.kernels.decode import group_size
from ternq_iree.kernels.gpu_float import GpuFloat, GpuFloatTiled
from ternq_iree.kernels.gpu_integer import GpuDot, GpuPopcount
from ternq_iree.kernels.gpu_tiled import GpuDotTiled, GpuMatrix
from ternq_iree.kernels.problem import INVARIANT_TOKENS, Matmul, Schedule
from ternq_iree.tuning import Entry, Tuning

_IN_ORDER_OF_PREFERENCE: tuple[type[Schedule], ...] = (
    *(CpuLookUp, CpuDot, CpuFloat),
    *(CudaMma, CudaWgmma, CudaTiled, GpuMatrix, GpuDotTiled, GpuDot, GpuPopcount),
    *(CudaMmaFloat, GpuFloatTiled, GpuFloat),
)
FAMILIES = {family.family: family for family in _IN_ORDER_OF_PREFERENCE}
_MAX_ELEMENTS = 2**31 - 2**20  # kernels index with 32 bits


@dataclass(frozen=True)
class Choice:
    schedule: Schedule
    reason: str


def choose(problem: Matmul, device: Device, tuning: Tuning, family: str | None = None) -> Choice:
    """`family` forces one, for comparisons."""
    check_size(problem)
    if entry := _measured_entry(problem, device, tuning, family):
        schedule = schedule_of(entry.family, entry.tiling).adapted(problem)
        reason = f"measured at M = {entry.tokens}"
    else:
        kind = family_named(family) if family else preferred_family(problem, device)
        _refuse(kind.family, kind.refusal(problem, device))
        schedule = kind.default(problem, device)
        basis = "" if device.measured else ", never timed on such a device"
        reason = f"{'forced; ' if family else ''}default tiling for {device.arch}{basis}"
    if problem.group != group_size(problem.format) or problem.norm_eps is not None:
        schedule = schedule.refitted(problem, device)
    check(schedule, problem, device)
    return Choice(schedule, f"{schedule.summary}; {reason}")


def check(schedule: Schedule, problem: Matmul, device: Device) -> None:
    _refuse(schedule.family, schedule.refusal(problem, device) or schedule.misfit(problem, device))


def preferred_family(problem: Matmul, device: Device) -> type[Schedule]:
    able = (kind for kind in _IN_ORDER_OF_PREFERENCE if not kind.refusal(problem, device))
    return next(kind for kind in able if kind.suits(problem, device))


def contenders(problem: Matmul, device: Device) -> list[type[Schedule]]:
    """The families worth measuring: those preferred at a batch size nearby, and their close seconds."""
    sizes = [problem.batch] if problem.batch <= INVARIANT_TOKENS else [problem.batch // 2, problem.batch * 2]
    kinds = [preferred_family(dataclasses.replace(problem, tokens=tokens), device) for tokens in sizes]
    kinds += [CpuDot] * (CpuLookUp in kinds) + [GpuFloat] * (GpuPopcount in kinds)
    return list(dict.fromkeys(kinds))


def family_named(name: str) -> type[Schedule]:
    if name not in FAMILIES:
        raise TernqError(f"unknown kernel family {name!r}; choose one of {', '.join(FAMILIES)}")
    return FAMILIES[name]


def schedule_of(family: str, tiling: dict[str, int]) -> Schedule:
    kind = family_named(family)
    fields = kind.field_names()
    if sorted(tiling) != sorted(fields) or any(size < (name not in kind.switches) for name, size in tiling.items()):
        raise TernqError(f"a {family} tiling has the positive fields {', '.join(fields)}, got {tiling}")
    return kind(**tiling)


def tuning_key(problem: Matmul, device: Device) -> tuple[str, str, str, int, int, str]:
    return device.target, device.arch, problem.format.name, problem.rows, problem.depth, problem.precision


def _measured_entry(problem: Matmul, device: Device, tuning: Tuning, family: str | None) -> Entry | None:
    """The nearest measurement at or above this batch size, on the same side of INVARIANT_TOKENS."""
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


def _refuse(family: str, reason: str | None) -> None:
    if reason:
        raise TernqError(f"the kernel {family} cannot run this matmul: {reason}; choose another kernel or tune again")
