"""Which devices have which `Unit`, and its default tilings."""

import dataclasses
from collections.abc import Iterator
from dataclasses import dataclass
from typing import ClassVar, Self

from ternq_iree.core.devices import CUDA, Device
from ternq_iree.kernels.attention.causal import Attention
from ternq_iree.kernels.attention.tiled import cuda_units, portable_units
from ternq_iree.kernels.attention.tiled.algorithm import TiledAttention
from ternq_iree.kernels.lang.values import ceil_div
from ternq_iree.kernels.schedule import INVARIANT_TOKENS

_FIRST_WITH_MMA, FIRST_WITH_COPIES = 75, 80  # compute capabilities


@dataclass(frozen=True)
class _Family(TiledAttention):
    instructions: ClassVar[tuple[str, ...]] = ()  # of `Device.matrix`, or none for CUDA's float16 `mma`

    @classmethod
    def refusal(cls, problem: Attention, device: Device) -> str | None:
        has_mma = device.target == CUDA and device.capability >= _FIRST_WITH_MMA
        if not (set(cls.instructions) & set(device.matrix) if cls.instructions else has_mma):
            return "it needs other matrix instructions"
        if cls.unit.terms == 1 and (not problem.may_round or problem.is_decoding):
            return "it rounds to float16"
        return None

    @classmethod
    def default(cls, problem: Attention, device: Device) -> Self:
        tilings = list(cls._tilings(problem, device))
        best = next((tiling for tiling in tilings if not tiling.misfit(problem, device.portable)), tilings[-1])
        workgroups = problem.tokens and ceil_div(problem.tokens * problem.heads_per_key, best.row_groups * best.rows)
        splits = problem.splits(best.positions, workgroups, _residents(problem) * device.units)
        return dataclasses.replace(best, splits=splits)

    @classmethod
    def _tilings(cls, problem: Attention, device: Device) -> Iterator[Self]:
        """From the best to the smallest."""
        most = 2 if device.capability >= FIRST_WITH_COPIES else 1
        least = 16 if problem.queries.size == 256 else 32  # their sums take half of the registers
        for row_groups in (8, 4, 2):
            for positions in (2 * least, least) if most > 1 else (least,):
                yield cls._of(device, row_groups, 1, positions, most)

    @classmethod
    def _of(cls, device: Device, row_groups: int, parts: int, positions: int, stages: int, helpers: int = 0) -> Self:
        of_device = device.subgroup, cls.unit.rows(device), int(device.is_nvidia)
        return cls(*of_device, row_groups, parts, positions, stages, splits=1, helpers=helpers)


@dataclass(frozen=True)
class WgmmaAttention(_Family):
    family = "wgmma-attention"
    summary = "an online softmax over float16 products on Hopper's tensor cores (wgmma)"
    unit, instructions = cuda_units.WgmmaUnit, ("wgmma",)

    @classmethod
    def _tilings(cls, problem: Attention, device: Device) -> Iterator[Self]:
        for stages in (3, 2):
            yield cls._of(device, 8, 1, 64 if problem.queries.size == 256 else 128, stages)


@dataclass(frozen=True)
class MmaAttention(_Family):
    family = "mma-attention"
    summary = "an online softmax over float16 products on tensor cores (mma)"
    unit = cuda_units.MmaUnit


@dataclass(frozen=True)
class ExactMmaAttention(_Family):
    family = "mma-attention-exact"
    summary = "an online softmax on tensor cores (mma), with each query and weight as two float16"
    unit = cuda_units.ExactMmaUnit

    @classmethod
    def _tilings(cls, problem: Attention, device: Device) -> Iterator[Self]:
        """In decoding each warp takes 16 positions. The tile orders a token's sums, so the batch must not change it."""
        if not problem.is_decoding:
            yield from super()._tilings(problem, device)
            return
        assert problem.tokens is not None
        parts, needed = 2 if problem.queries.size == 256 else 4, ceil_div(problem.tokens * problem.heads_per_key, 8)
        # A batch has many short workgroups. With two stages, several share a multiprocessor and hide each one's start.
        stages = (1,) if device.capability < FIRST_WITH_COPIES else (2,) if problem.sequences > 1 else (4, 3, 2)
        warps = _warps(problem)
        room = device.portable.shared_bytes // _residents(problem)
        for row_groups in (count for count in (4, 2, 1) if count < 2 * needed):
            helpers = max(warps - row_groups * parts, 0)
            tilings = [cls._of(device, row_groups, parts, 16 * parts, count, helpers) for count in stages]
            yield from sorted(tilings, key=lambda tiling: tiling.shared_bytes(problem) > room)


def _warps(problem: Attention) -> int:
    """In decoding. 8 where 4 would take a token's queries and its key in turns. More gained nothing on the H100."""
    threads = (problem.heads_per_key + 1) * problem.queries.pieces
    return 8 if threads > 4 * 32 and problem.sequences <= INVARIANT_TOKENS else 4


def _residents(problem: Attention) -> int:
    """Workgroups on a multiprocessor. One keeps the memory busy, but does not unpack an int8 cache as fast."""
    return 2 if problem.is_decoding and problem.cache.is_int8 else 1


@dataclass(frozen=True)
class CooperativeAttention(_Family):
    family = "cooperative-attention"
    summary = "an online softmax over float16 products on cooperative matrices"
    unit, instructions = portable_units.CooperativeUnit, ("cooperative",)


@dataclass(frozen=True)
class AmdAttention(_Family):
    family = "amd-attention"
    summary = "an online softmax over float16 products on WMMA or MFMA"
    unit, instructions = portable_units.AmdUnit, ("wmma", "wmma12", "mfma")


@dataclass(frozen=True)
class SimdgroupAttention(_Family):
    family = "simdgroup-attention"
    summary = "an online softmax over float16 queries on simdgroup matrices"
    unit, instructions = portable_units.SimdgroupUnit, ("simdgroup",)


IN_ORDER_OF_PREFERENCE = (
    WgmmaAttention,
    MmaAttention,
    ExactMmaAttention,
    CooperativeAttention,
    AmdAttention,
    SimdgroupAttention,
)
