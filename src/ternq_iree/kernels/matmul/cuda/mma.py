"""The small-batch CUDA kernels. Tokens are the 8 columns of an `mma`, so up to 8 cost the same as one.

A workgroup owns a few row tiles, and its warps split K. Each warp streams its blocks through a ring of its own in
shared memory, so that memory is kept busy from the first instruction on, and warps meet only to add up their sums.
"""

import abc
import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import ClassVar, Self

from ternq_iree.core.devices import Device
from ternq_iree.core.layout import TILE_ROWS
from ternq_iree.kernels.isa import cuda_isa
from ternq_iree.kernels.lang import elementary, floats
from ternq_iree.kernels.lang.builder import Buffer, Builder, Kernel, barrier, loop, when
from ternq_iree.kernels.lang.fragment import Fragment, registers_of
from ternq_iree.kernels.lang.values import F32, I32, Index, Value, as_value, ceil_div, constant, fma, from_lanes
from ternq_iree.kernels.matmul.cuda.activations import TOKEN_SHARES, RawActivations, StagedActivations
from ternq_iree.kernels.matmul.cuda.fragments import SUMS, WARP, Cell, WeightStage, encoding_of
from ternq_iree.kernels.matmul.cuda.one_token import Gate, OneToken
from ternq_iree.kernels.matmul.cuda.rings import BulkRing
from ternq_iree.kernels.matmul.operands import Operands, operands_of
from ternq_iree.kernels.matmul.problem import Matmul, MatmulSchedule
from ternq_iree.kernels.prologue.staging import Floats, Fragments
from ternq_iree.kernels.resident import stages as resident
from ternq_iree.kernels.tiles.unpack import EACH_BYTE

_TOKENS = Fragments.TOKENS
_LONGEST_SHARE = 4096  # of K, for a warp whose code is all unrolled
# For one token, as measured on the H100. With more loads on their way, all arrive at once and no work overlaps them.
_MOST_TILES, _MOST_STEPS_AHEAD, _BYTES_AHEAD = 6, 3, 48 << 10
_WARPS, _MOST_WARPS = 16, 24  # on a multiprocessor

# From a cell of weights to its results for each octet of tokens, as two factors.
_Multiplier = Callable[[Cell], list[tuple[Fragment, Fragment]]]


@dataclass(frozen=True)
class _SplitDepth(MatmulSchedule):
    ordering_fields: ClassVar = ("warps",)
    switches: ClassVar[tuple[str, ...]] = ("bulk",)

    tiles: int  # row tiles in a workgroup
    warps: int
    octets: int  # groups of 8 tokens in a workgroup
    stages: int  # blocks in a warp's ring
    bulk: int  # above 0: the weights come by bulk copies, through a ring of that many stages for all warps

    @abc.abstractmethod
    def activations(self, problem: Matmul) -> RawActivations | StagedActivations: ...

    @abc.abstractmethod
    def multiplier(
        self, k: Builder, problem: Matmul, shared: Buffer, at: Index, first_token: Index, group: int
    ) -> _Multiplier:
        """For one group of the block of activations at `at`."""

    @classmethod
    def _shapes(cls, problem: Matmul, device: Device) -> Iterator[tuple[int, int, int, int]]:
        """Tiles, warps, stages and bulk. Many tiles in many warps spill, and a third stage helps only few tiles."""
        tile_counts = sorted({problem.even_tiles(device, most) for most in (3, 9)})
        for tiles, most in itertools.product(tile_counts, (4, 8, 16)):
            if tiles * most <= 72:
                for stages, bulk in [(2, 0), (2, 2)] + [(3, 0)] * (len(tile_counts) == 1):
                    yield tiles, problem.even_split(most), stages, bulk

    def _fitted(self, problem: Matmul, device: Device) -> Self:
        stages = min(self.stages, ceil_div(problem.blocks, self.warps))
        return dataclasses.replace(self, stages=stages).adapted(problem)._shrunk(problem, device)

    def _shrunk(self, problem: Matmul, device: Device) -> Self:
        """With fewer stages, and then fewer tiles, where shared memory asks for it."""
        schedule = self
        while schedule.shared_bytes(problem) > device.shared_bytes and schedule.tiles * schedule.stages > 1:
            field = "stages" if schedule.stages > 2 or schedule.tiles == 1 else "tiles"
            schedule = dataclasses.replace(schedule, **{field: getattr(schedule, field) - 1})
        return schedule

    def as_stage(self, problem: Matmul, device: Device) -> Self:
        """Teams share a multiprocessor's rows and memory. Rings hold all the weights that fit, and fill early."""
        teams = max(resident.THREADS // self.threads, 1)
        shared_bytes = (device.shared_bytes - resident.CONTROL_BYTES) // teams - resident.ALIGNMENT
        team = dataclasses.replace(device, units=device.units * teams, shared_bytes=shared_bytes)
        tiles = min(self.tiles, 9 if self.staging(problem) else 6)  # more would spill
        if problem.experts:
            return dataclasses.replace(self, tiles=tiles, bulk=0)._shrunk(problem, team)
        stages = ceil_div(problem.blocks, self.warps)
        tiled = dataclasses.replace(self, tiles=problem.even_tiles(team, tiles), stages=stages, bulk=0)
        return tiled._shrunk(problem, team)

    def adapted(self, problem: Matmul) -> Self:
        return dataclasses.replace(
            self,
            bulk=min(self.bulk, ceil_div(problem.blocks, self.warps)),
            octets=ceil_div(problem.columns(self.octets * _TOKENS), _TOKENS),
        )

    @property
    def threads(self) -> int:
        return self.warps * WARP

    def shared_bytes(self, problem: Matmul) -> int:
        rings = self.bulk * self._weights(problem).words + self.warps * self.stages * self._stage_words(problem)
        partial_sums = self.warps * self.width(problem) * self._pitch  # in the end they replace the rings
        return 4 * (max(rings, partial_sums) + self.bulk * BulkRing.EXTRA_WORDS)

    def misfit(self, problem: Matmul, device: Device) -> str | None:
        if self.octets * self.tiles > 36 or (problem.takes_slots_singly and self.octets > 1):
            return "it has more accumulators than registers"
        if self.bulk and (device.capability < 90 or (self.bulk == 1 and self.warps < problem.blocks)):
            return "bulk copies need sm_90 or later, and two stages"
        return super().misfit(problem, device)

    def grid(self, problem: Matmul, slots: Index) -> tuple[Index, Index]:
        return ceil_div(problem.tiles, self.tiles), ceil_div(slots, self.width(problem))

    def width(self, problem: Matmul) -> int:
        if problem.sorted_by_expert:
            return self.octets * _TOKENS
        return min(self.octets * _TOKENS, 1 if problem.experts else problem.tokens or self.octets * _TOKENS)

    @property
    def _pitch(self) -> int:
        """Words between two tokens' partial sums: padded, so that a warp's stores spread over the banks."""
        return self.tiles * TILE_ROWS + 8

    def _weights(self, problem: Matmul) -> WeightStage:
        return WeightStage(problem, self.tiles, self.warps if self.bulk else 1)

    def _stage_words(self, problem: Matmul) -> int:
        """Of a warp's own ring."""
        return self.activations(problem).words + (0 if self.bulk else self._weights(problem).words)

    def emit(self, k: Builder, problem: Matmul) -> None:
        operands, lane, warp = operands_of(k, problem, self), k.thread % WARP, cuda_isa.warp_of(k.thread)
        activations, weights = self.activations(problem), self._weights(problem)
        stage_words = self._stage_words(problem)
        shared, steps = k.scratch(self.shared_bytes(problem) // 4), ceil_div(problem.blocks, self.warps)
        own_ring = warp * (self.stages * stage_words) + self.bulk * weights.words
        ring = BulkRing(k, shared, self.bulk, weights.words, self.warps, self.warps) if self.bulk else None
        first_tile, first_slot = k.group_x * self.tiles, k.group_y * self.width(problem)
        first_token = operands.token(first_slot)
        octets, lag = ceil_div(self.width(problem), _TOKENS), min(2, self.bulk - 1)
        normalizes, registers = self.normalizes(problem), self.tiles * octets * SUMS.registers

        def token_of(column: Index) -> Index:
            return operands.token(first_slot + column)

        def stage_at(step: Index) -> Index:
            return own_ring + step % self.stages * stage_words

        def start_copies(step: Index, of_activations: bool = True, of_weights: bool = not ring) -> None:
            block = warp + step * self.warps
            with when(block < problem.blocks):
                if of_activations:
                    activations.start_copies(k, shared, stage_at(step), token_of, block)
                if of_weights:
                    weights.start_copies(k, operands, shared, stage_at(step) + activations.words, first_tile, block)
            if of_activations:
                cuda_isa.commit_copies()

        def start_bulk_copies(ring: BulkRing, step: Index) -> None:
            with when(cuda_isa.elected()):
                place = shared, ring.at(step), first_tile, step * self.warps
                weights.start_bulk_copies(k, operands, *place, warp, functools.partial(ring.fill, step))

        def parted(carried: list[Value]) -> tuple[list[Fragment], list[Value]]:
            """The totals by tile and octet, and with a norm the lane's share of its token's squares."""
            return SUMS.split(carried[:registers]), carried[registers:]

        def add_block(step: Index, carried: list[Value]) -> list[Value]:
            totals, squares = parted(carried)
            if ring and self.bulk < steps:
                with when(as_value(step - lag) < steps - self.bulk):
                    start_bulk_copies(ring, step + (self.bulk - lag))
            cuda_isa.await_copies(self.stages - 1)
            cuda_isa.sync_warp()
            at, block = (ring.at(step), warp) if ring else (stage_at(step) + activations.words, 0)
            for group in range(problem.groups_per_block):
                multiply = self.multiplier(k, problem, shared, stage_at(step), first_token, group)
                if normalizes:
                    squares[0] += activations.squares(k, shared, stage_at(step), group)  # type: ignore[union-attr]
                if ring and group == 0:
                    ring.acquire(step)
                for tile, plane in itertools.product(range(self.tiles), range(len(problem.format.planes))):
                    cell = weights.cell(k, operands, shared, at, first_tile, tile, block, plane)
                    for index, (terms, factors) in enumerate(multiply(cell), tile * octets):
                        totals[index] = terms.map(fma, factors, totals[index])
            if ring and self.bulk < steps:
                ring.release(step)
            cuda_isa.sync_warp()
            if self.stages < steps:
                start_copies(step + self.stages)
            else:
                cuda_isa.commit_copies()
            return registers_of(totals) + squares

        if starts_early := problem.is_stage(k.device) and not problem.experts and not ring:
            for step in range(self.stages):
                start_copies(step, of_activations=False)
            cuda_isa.mark_inputs_needed([k.binding("codes"), k.binding("scales")])
        for step in range(max(self.stages, self.bulk)):
            if ring and step < min(self.bulk, steps):
                start_bulk_copies(ring, step)
            if step < self.stages:
                start_copies(step, of_weights=not (ring or starts_early))
        own_steps = (problem.blocks + self.warps - 1 - warp) // self.warps if problem.blocks % self.warps else steps
        totals, squares = parted(loop(own_steps, add_block, [constant(0, F32)] * (registers + normalizes)))
        barrier()
        columns = self.width(problem)
        own_sums = warp * (columns * self._pitch)
        if normalizes:  # into the padding after the token's sums
            [of_token] = Fragment(TOKEN_SHARES, squares).reduce_rows(k.device, Value.__add__)
            token = TOKEN_SHARES.rows.index(lane)
            with when(token < columns):
                shared.store(own_sums + token * self._pitch + self.tiles * TILE_ROWS, of_token.bitcast(I32))
        for octet, own in itertools.product(range(octets), range(min(2, columns))):
            column = SUMS.columns.index(lane, own) + octet * _TOKENS
            with when(column < columns):
                for tile in range(self.tiles):
                    pair = from_lanes(totals[tile * octets + octet].column(own)).bitcast(I32)
                    shared.store(own_sums + column * self._pitch + SUMS.rows.index(lane) + tile * TILE_ROWS, pair)
        barrier()
        self._sum_over_warps(k, problem, operands, shared)

    def _sum_over_warps(self, k: Builder, problem: Matmul, operands: Operands, shared: Buffer) -> None:
        columns, width = self.width(problem), self.tiles * TILE_ROWS
        stride = columns * self._pitch
        lanes = 1 if columns * width <= self.threads else 2 if columns * width <= 2 * self.threads else 4

        def over_warps(at: Index, lanes: int) -> Value:
            parts = (shared.load(at + warp * stride, lanes).bitcast(F32) for warp in range(self.warps))
            return functools.reduce(Value.__add__, parts)

        for first in range(0, columns * width, self.threads * lanes):
            cell = k.thread * lanes + first
            with when(cell < columns * width):
                start = cell // width * self._pitch
                total = over_warps(start + cell % width, lanes if lanes > 1 else 0)
                if self.normalizes(problem):
                    total *= elementary.norm_factor(over_warps(start + width, 0), problem.depth, problem.norm_eps)
                operands.store(k.group_y * columns + cell // width, k.group_x * width + cell % width, total)


@dataclass(frozen=True)
class CudaMma(_SplitDepth):
    family = "cuda-mma"
    summary = "int8 tensor cores, 8 tokens at a time"
    switches: ClassVar = ("bulk", "fused", "planes")

    fused: int  # 1: each workgroup rounds the activations itself, which saves a launch
    planes: int = 0  # 1: the kernel for one token, with the same results. Its `stages` are in registers

    @classmethod
    def refusal(cls, problem: Matmul, device: Device) -> str | None:
        if "mma" in device.matrix and problem.rounds_activations:
            return "it takes an expert's tokens one at a time" if problem.sorted_by_expert else None
        return "it needs CUDA tensor cores (sm_80 or later) and int8 activations"

    @classmethod
    def suits(cls, problem: Matmul, device: Device) -> bool:
        """Few rows need the split of K for longer."""
        return problem.batch <= (96 if problem.tiles <= 3 * device.units else 32)

    @classmethod
    def default(cls, problem: Matmul, device: Device) -> Self:
        """As measured on the H100. Long blocks and many tokens leave registers for few tiles."""
        roomy = problem.batch <= 24 and problem.format.radix != 3
        tiles = problem.even_tiles(device, 9 if roomy else 3)
        narrow = problem.tiles <= 3 * device.units
        warps = (16 if narrow else 8) // (2 if problem.format.block > 128 or problem.batch > 24 else 1)
        is_shallow = 4 * problem.depth <= 5 * problem.rows  # timed up to a square; the rest is for DeltaNet's output
        fused = problem.batch <= 4 and is_shallow and (roomy or narrow)
        return (
            cls(tiles, problem.even_split(warps), 4, 2, 0, int(fused))._fitted(problem, device).alone(problem, device)
        )

    @classmethod
    def candidates(cls, problem: Matmul, device: Device) -> Iterator[Self]:
        for tiles, warps, stages, bulk in cls._shapes(problem, device):
            # Each further wave of workgroups would round the activations again.
            may_fuse = problem.batch <= _TOKENS and tiles == problem.even_tiles(device, 9)
            for fused, planes in itertools.product(range(1 + may_fuse), range(1 + _has_planes(problem))):
                yield cls(tiles, warps, 4, stages, bulk, fused, planes)._fitted(problem, device)

    def adapted(self, problem: Matmul) -> Self:
        fused, planes = self.fused and not problem.has_prologue, self.planes and _has_planes(problem)
        adapted = super().adapted(problem)
        return dataclasses.replace(adapted, fused=int(fused), planes=int(planes), bulk=0 if planes else adapted.bulk)

    def alone(self, problem: Matmul, device: Device) -> Self:
        """1-bit `mma` is known to be fast only on Hopper."""
        steps = ceil_div(problem.blocks, self.warps)
        if not _has_planes(problem) or device.capability != 90 or steps * problem.format.block > _LONGEST_SHARE:
            return self
        units = ceil_div(device.units * max(_WARPS // self.warps, 1), (problem.tokens or 1) * problem.picks)
        tiles = problem.even_tiles(dataclasses.replace(device, units=units), 2 * _MOST_TILES)
        tiled = dataclasses.replace(self, tiles=min(tiles, _MOST_TILES), bulk=0, planes=1)
        # Each further wave of workgroups would round the activations again.
        fused = self.fused if problem.has_prologue else problem.tiles <= units * tiles
        step_bytes = tiled._per_unit(problem, device) * self.warps * tiled.tiles * 4 * problem.layout.cell_words
        stages = max(1, min(_BYTES_AHEAD // step_bytes, ceil_div(steps, 2), _MOST_STEPS_AHEAD))
        return dataclasses.replace(tiled, stages=stages, fused=int(fused))

    def _per_unit(self, problem: Matmul, device: Device) -> int:
        """The workgroups for one token on a multiprocessor. 1-bit codes leave registers for more, to save a wave."""
        usual, most = (max(warps // self.warps, 1) for warps in (_WARPS, _MOST_WARPS))
        needed = ceil_div(problem.row_groups(self.tiles), device.units)
        return most if usual < needed <= most and problem.format.radix == 2 and self.tiles <= _MOST_TILES else usual

    def as_stage(self, problem: Matmul, device: Device) -> Self:
        return self if self.planes else super().as_stage(problem, device)

    def with_glu(self, problems: Sequence[Matmul]) -> Self | None:
        is_able = self.planes and all(problem.output == "f32" for problem in problems)
        return dataclasses.replace(self, tiles=self.tiles + self.tiles % 2) if is_able else None

    def shared_bytes(self, problem: Matmul) -> int:
        return 4 * self._one_token(problem).shared_words if self.planes else super().shared_bytes(problem)

    def kernel(self, problem: Matmul, device: Device) -> Kernel:
        return dataclasses.replace(
            super().kernel(problem, device), per_unit=self.planes * self._per_unit(problem, device)
        )

    def emit(self, k: Builder, problem: Matmul, gate: Gate | None = None) -> None:
        return self._one_token(problem, gate).emit(k) if self.planes else super().emit(k, problem)

    def _one_token(self, problem: Matmul, gate: Gate | None = None) -> OneToken:
        return OneToken(problem, self.tiles, self.warps, self.stages, bool(self.fused), gate)

    def refitted(self, problem: Matmul, device: Device) -> Self:
        """Taking in a norm or a GLU saves a launch. It changes the last bits, so it must not depend on the tiling or on
        a batch of up to 8."""
        takes_in = problem.may_take_in_gating or (device.fuses_norm and problem.may_take_in_norm(device))
        fused = self.fused or (takes_in and problem.format.block <= 128)
        return dataclasses.replace(self, fused=int(fused))._shrunk(problem, device)

    def misfit(self, problem: Matmul, device: Device) -> str | None:
        may_take_in = problem.norm_eps is not None or problem.may_take_in_gating
        if self.fused and problem.has_prologue and (not may_take_in or self.octets > 1):
            return "a rotation, a long GLU, or the prologue of more than 8 tokens needs a dispatch of its own"
        if self.planes and not _has_planes(problem):
            return "bit planes are for one token, and codes of 1 or 2 bits"
        return super().misfit(problem, device)

    def staging(self, problem: Matmul) -> Fragments | None:
        return None if self.fused else Fragments(problem.depth, problem.group)

    def activations(self, problem: Matmul) -> RawActivations | StagedActivations:
        if self.fused:
            return RawActivations(problem, self.width(problem), self.normalizes(problem), self.gates(problem))
        return StagedActivations(problem, self.width(problem), bool(problem.experts))

    def multiplier(
        self, k: Builder, problem: Matmul, shared: Buffer, at: Index, first_token: Index, group: int
    ) -> _Multiplier:
        encoding, columns = encoding_of(problem.format, centred=False), []
        for octet in range(ceil_div(self.width(problem), _TOKENS)):
            b, scales = self.activations(problem).operands(k, shared, at, first_token, group, octet)
            # Sums start at MAGIC_BITS, so that they read as floats, less the zero's share.
            seeds = SUMS.filled(constant(floats.MAGIC_BITS, I32))
            if encoding.zero:
                seeds = cuda_isa.mma_steps([constant(0xFF * EACH_BYTE, I32)] * (2 * len(b)), b, seeds)
            columns.append((b, SUMS.by_column([scale * (1 / encoding.gain) for scale in scales]), seeds))

        def multiply(cell: Cell) -> list[tuple[Fragment, Fragment]]:
            a = cell.operands(group, encoding)
            return [(cell.scaled(cuda_isa.mma_steps(a, b, seeds)), factors) for b, factors, seeds in columns]

        return multiply


def _has_planes(problem: Matmul) -> bool:
    return (problem.tokens == 1 or problem.takes_slots_singly) and problem.format.radix in (2, 4)


@dataclass(frozen=True)
class CudaMmaFloat(_SplitDepth):
    family = "cuda-mma-float"
    summary = "bfloat16 tensor cores on unrounded activations, split into three exact parts"

    @classmethod
    def refusal(cls, problem: Matmul, device: Device) -> str | None:
        if "mma" in device.matrix and problem.format.is_low_bit:
            return None
        return "it needs CUDA tensor cores (sm_80 or later) and 1-bit or ternary weights"

    @classmethod
    def default(cls, problem: Matmul, device: Device) -> Self:
        warps = problem.even_split(8 if device.shared_bytes > 2**17 or problem.format.block <= 128 else 4)
        return cls(problem.even_tiles(device, 9), warps, 1, 2, 0)._fitted(problem, device)

    @classmethod
    def candidates(cls, problem: Matmul, device: Device) -> Iterator[Self]:
        for (tiles, warps, stages, bulk), octets in itertools.product(cls._shapes(problem, device), (1, 2)):
            yield cls(tiles, warps, octets, stages, bulk)._fitted(problem, device)

    def staging(self, problem: Matmul) -> Floats | None:
        return Floats(problem.depth, problem.group) if problem.has_prologue else None

    def activations(self, problem: Matmul) -> RawActivations:
        return RawActivations(problem, self.width(problem))

    def multiplier(
        self, k: Builder, problem: Matmul, shared: Buffer, at: Index, first_token: Index, group: int
    ) -> _Multiplier:
        octets = range(ceil_div(self.width(problem), _TOKENS))
        columns = [self.activations(problem).limbs(k, shared, at, group, octet) for octet in octets]

        def multiply(cell: Cell) -> list[tuple[Fragment, Fragment]]:
            chunks, scales, terms = cell.bfloat16_operands(group), cell.scales(), []
            for limbs in columns:
                # Tensor cores cut their sums short instead of rounding them, so the small limbs go in first.
                sums = SUMS.filled(constant(0, F32))
                for b, (chunk, a) in itertools.product(limbs, enumerate(chunks)):
                    sums = cuda_isa.mma_bfloat16(a, b[2 * chunk : 2 * chunk + 2], sums)
                terms.append((sums, scales))
            return terms

        return multiply
