"""The one place that decides which kernel runs attention, and with which tiling, or refuses it."""

from ternq_iree.core.devices import Device
from ternq_iree.kernels.attention.by_teams import TeamAttention
from ternq_iree.kernels.attention.causal import Attention, AttentionSchedule
from ternq_iree.kernels.attention.cpu_tiled import CpuTiledAttention
from ternq_iree.kernels.attention.on_cpu import CpuAttention
from ternq_iree.kernels.attention.on_gpu import GpuAttention
from ternq_iree.kernels.attention.tiled import families
from ternq_iree.kernels.schedule import INVARIANT_TOKENS, Choice, check, default_reason, first_suited

_IN_ORDER_OF_PREFERENCE: tuple[type[AttentionSchedule], ...] = (
    CpuTiledAttention,
    CpuAttention,
    *families.IN_ORDER_OF_PREFERENCE,
    TeamAttention,
    GpuAttention,
)


def choose(problem: Attention, device: Device) -> Choice[AttentionSchedule]:
    schedule = first_suited(_IN_ORDER_OF_PREFERENCE, problem, device).default(problem, device)
    check(schedule, problem, device)
    return Choice(schedule, f"{schedule.summary}; {default_reason(device)}")


def may_write_cache(problem: Attention, device: Device) -> bool:
    """Without CUDA's asynchronous copies a workgroup goes through all sequences first, so there must be few."""
    is_quick = problem.sequences <= INVARIANT_TOKENS or device.capability >= families.FIRST_WITH_COPIES
    return problem.is_decoding and is_quick and not device.is_cpu


def schedule_of(family: str, tiling: dict[str, int]) -> AttentionSchedule:
    return next(known for known in _IN_ORDER_OF_PREFERENCE if known.family == family)(**tiling)
