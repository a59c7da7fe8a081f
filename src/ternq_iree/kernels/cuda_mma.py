"""The small-batch CUDA kernel. Tokens are the 8 columns of an int8 `mma`, so up to 8 cost the same as one.

A workgroup owns a few row tiles, and its warps split K. Each warp streams its blocks through a ring of its own in
shared memory, so that memory is kept busy from the first instruction on, and warps meet only to add up their sums.
"""

import dataclasses
import functools
import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import ClassVar, Self

from ternq_iree.devices import Device
from ternq_iree.kernels import cuda_isa, floats, gpu_isa
from ternq_iree.kernels.builder import Buffer, Builder, barrier, loop, when
from ternq_iree.kernels.cuda_fragments import WARP, WeightStage, copy_rows, encoding_of, load_activation_operands
from ternq_iree.kernels.decode import EACH_BYTE
from ternq_iree.kernels.operands import ACTIVATIONS, Operands
from ternq_iree.kernels.problem import Matmul, Schedule
from ternq_iree.kernels.staging import CHUNK, Fragments
from ternq_iree.kernels.values import (
    F32,
    I32,
    Index,
    Value,
    ceil_div,
    constant,
    fma,
    from_lanes,
    maximum,
    minimum,
)
from ternq_iree.layout import TILE_ROWS

_TOKENS = Fragments.TOKENS


class _StagedActivations:
    """One block of the records that `gpu_prepare` wrote."""

    def __init__(self, problem: Matmul, columns: int):
        self._problem, self._octets = problem, ceil_div(columns, _TOKENS)
        self._staging = Fragments(problem.depth, problem.group)
        self._run = self._octets * self._staging.record_words
        self.words = problem.groups_per_block * self._run

    def start_copies(self, k: Builder, shared: Buffer, at: Index, first_token: Index, block: Index) -> None:
        count = self._problem.groups_per_block

        def source(group: Index) -> Index:
            return self._staging.record(k.tokens, first_token, block * count + group)

        copy_rows(shared, at, k.bind(ACTIVATIONS), source, count, self._run, k.thread % WARP, WARP)

    def operands(
        self, k: Builder, shared: Buffer, at: Index, first_token: Index, group: int, octet: int
    ) -> tuple[list[Value], list[Value]]:
        """The `b` registers of a group, and the scales of the lane's two columns of sums."""
        record = at + group * self._run + octet * self._staging.record_words
        scales = record + self._staging.scale_offset
        if self._problem.experts:  # the one token fills every column
            b = load_activation_operands(k, self._staging, shared, record, first_token % _TOKENS)
            return b, [shared.load(scales + first_token % _TOKENS).bitcast(F32)] * 2
        b = load_activation_operands(k, self._staging, shared, record, k.thread % _TOKENS)
        return b, shared.load(scales + k.thread % 4 * 2, 2).bitcast(F32).lanes()


class _RawActivations:
    """One block of x itself, which each warp rounds to the bits that `gpu_prepare` would give."""

    def __init__(self, problem: Matmul, columns: int):
        self._problem, self._columns = problem, columns
        self._quad_words = 4 if problem.input == "f32" else 2
        self._row_words = problem.format.block // 4 * self._quad_words
        self._pitch = self._row_words + 4 * self._quad_words  # puts neighbouring tokens in other banks
        self.words = columns * self._pitch

    def start_copies(self, k: Builder, shared: Buffer, at: Index, first_token: Index, block: Index) -> None:
        def source(column: Index) -> Index:
            return (minimum(first_token + column, k.tokens - 1) * self._problem.blocks + block) * self._row_words

        lane, x = k.thread % WARP, k.bind(ACTIVATIONS)
        copy_rows(shared, at, x, source, self._columns, self._row_words, lane, WARP, self._pitch)

    def operands(
        self, k: Builder, shared: Buffer, at: Index, first_token: Index, group: int, octet: int
    ) -> tuple[list[Value], list[Value]]:
        problem, lane = self._problem, k.thread % WARP
        row = at + minimum(lane // 4 + octet * _TOKENS, self._columns - 1) * self._pitch + lane % 4 * self._quad_words
        firsts = range(group * problem.group, (group + 1) * problem.group, CHUNK)
        loaded = [shared.load(row + first // 4 * self._quad_words, self._quad_words).lanes() for first in firsts]
        if problem.input == "f32":
            quads = [[word.bitcast(F32) for word in words] for words in loaded]
        else:
            quads = [
                [floats.widen(k.device, w >> s, problem.input) for w in words for s in (0, 16)] for words in loaded
            ]
        # The four lanes of a token hold its whole group between them.
        peaks = [functools.reduce(cuda_isa.larger_magnitude, quad) for quad in zip(*quads, strict=True)]
        peak = functools.reduce(cuda_isa.larger_magnitude, peaks).bitcast(I32)
        for distance in (1, 2):
            peak = maximum(peak, cuda_isa.from_lane(peak, lane ^ distance))
        factor, scale = floats.int8_scaling(k.device, peak)
        b = [gpu_isa.pack_bytes(k.device, [floats.round_to_bytes(k.device, v * factor) for v in q]) for q in quads]
        if self._columns == 1:
            return b, [scale, scale]
        return b, [cuda_isa.from_lane(scale.bitcast(I32), lane % 4 * 8 + 4 * side).bitcast(F32) for side in (0, 1)]


@dataclass(frozen=True)
class CudaMma(Schedule):
    family = "cuda-mma"
    summary = "int8 tensor cores, 8 tokens at a time"
    ordering_fields: ClassVar = ("warps",)
    switches: ClassVar = ("fused",)

    tiles: int  # row tiles in a workgroup
    warps: int
    octets: int  # groups of 8 tokens in a workgroup
    stages: int  # blocks in a warp's ring
    fused: int  # 1: each workgroup rounds the activations itself, which saves a launch

    @classmethod
    def refusal(cls, problem: Matmul, device: Device) -> str | None:
        if "mma" in device.matrix and problem.rounds_activations:
            return None
        return "it needs CUDA tensor cores (sm_80 or later) and int8 activations"

    @classmethod
    def default(cls, problem: Matmul, device: Device) -> Self:
        warps = ceil_div(problem.blocks, ceil_div(problem.blocks, 8))
        return cls._fitted(problem, device, min(ceil_div(problem.tiles, device.units), 3), warps, 2, 0)

    @classmethod
    def candidates(cls, problem: Matmul, device: Device) -> Iterator[Self]:
        all_tiles = {min(ceil_div(problem.tiles, device.units * resident), 9) for resident in (1, 2, 3)}
        all_warps = {ceil_div(problem.blocks, ceil_div(problem.blocks, most)) for most in (4, 8, 12, 20)}
        for tiles, warps, stages, fused in itertools.product(sorted(all_tiles), sorted(all_warps), (2, 4), (0, 1)):
            yield cls._fitted(problem, device, tiles, warps, stages, fused)

    @classmethod
    def _fitted(cls, problem: Matmul, device: Device, tiles: int, warps: int, stages: int, fused: int) -> Self:
        """With fewer stages, and then fewer tiles, where shared memory asks for it."""
        stages = min(stages, ceil_div(problem.blocks, warps))
        schedule = cls(tiles, warps, 4, stages, fused).adapted(problem)
        while schedule.shared_bytes(problem) > device.shared_bytes and schedule.tiles * schedule.stages > 1:
            field = "stages" if schedule.stages > 2 or schedule.tiles == 1 else "tiles"
            schedule = dataclasses.replace(schedule, **{field: getattr(schedule, field) - 1})
        return schedule

    def adapted(self, problem: Matmul) -> Self:
        octets = ceil_div(problem.columns(self.octets * _TOKENS), _TOKENS)
        return dataclasses.replace(self, octets=octets, fused=int(self.fused and not problem.rotated))

    @property
    def threads(self) -> int:
        return self.warps * WARP

    def shared_bytes(self, problem: Matmul) -> int:
        return 4 * self.warps * self._warp_words(problem)

    def misfit(self, problem: Matmul, device: Device) -> str | None:
        if self.fused and problem.rotated:
            return "a rotation needs a dispatch of its own"
        if self.octets * self.tiles > 36 or (problem.experts and self.octets > 1):
            return "it has more accumulators than registers"
        return super().misfit(problem, device)

    def staging(self, problem: Matmul) -> Fragments | None:
        return None if self.fused else Fragments(problem.depth, problem.group)

    def grid(self, problem: Matmul, slots: Index) -> tuple[Index, Index]:
        return ceil_div(problem.tiles, self.tiles), ceil_div(slots, self._columns(problem))

    def _columns(self, problem: Matmul) -> int:
        return min(self.octets * _TOKENS, 1 if problem.experts else problem.tokens or self.octets * _TOKENS)

    def _parts(self, problem: Matmul) -> tuple[_RawActivations | _StagedActivations, WeightStage]:
        """What a stage holds."""
        kind = _RawActivations if self.fused else _StagedActivations
        return kind(problem, self._columns(problem)), WeightStage(problem, self.tiles, 1)

    @property
    def _pitch(self) -> int:
        """Words between two tokens' partial sums: padded, so that a warp's stores spread over the banks."""
        return self.tiles * TILE_ROWS + 8

    def _warp_words(self, problem: Matmul) -> int:
        """The ring, which in the end holds the warp's partial sums."""
        return max(self.stages * sum(part.words for part in self._parts(problem)), self._columns(problem) * self._pitch)

    def emit(self, k: Builder, problem: Matmul) -> None:
        operands, fmt, (activations, weights) = Operands(k, problem), problem.format, self._parts(problem)
        lane, warp, encoding = k.thread % WARP, k.thread // WARP, encoding_of(fmt, centred=False)
        shared, ring = k.scratch(self.shared_bytes(problem) // 4), warp * self._warp_words(problem)
        first_tile, first_token = k.group_x * self.tiles, operands.token(k.group_y * self._columns(problem))
        octets, refills = ceil_div(self._columns(problem), _TOKENS), self.stages * self.warps < problem.blocks

        def stage_at(step: Index) -> Index:
            return ring + (step % self.stages if refills else step) * (activations.words + weights.words)

        def start_copies(step: Index) -> None:
            block = warp + step * self.warps
            with when(block < problem.blocks):
                activations.start_copies(k, shared, stage_at(step), first_token, block)
                weights.start_copies(k, operands, shared, stage_at(step) + activations.words, first_tile, block)
            cuda_isa.commit_copies()

        def add_block(step: Index, totals: list[Value]) -> list[Value]:
            cuda_isa.await_copies(self.stages - 1)
            cuda_isa.sync_warp()
            at = stage_at(step)
            for group in range(problem.groups_per_block):
                columns = []
                for octet in range(octets):
                    b, scales = activations.operands(k, shared, at, first_token, group, octet)
                    # Sums start at MAGIC_BITS, so that they read as floats, less the zero's share.
                    seeds = [constant(floats.MAGIC_BITS, I32)] * 4
                    if encoding.zero:
                        seeds = cuda_isa.mma_steps([constant(0xFF * EACH_BYTE, I32)] * (2 * len(b)), b, seeds)
                    columns.append((b, [scale * (1 / encoding.gain) for scale in scales], seeds))
                for tile, plane in itertools.product(range(self.tiles), range(len(fmt.planes))):
                    cell = weights.cell(k, operands, shared, at + activations.words, first_tile, tile, 0, plane)
                    a, w_scales = cell.operands(group, encoding), cell.scales()
                    for octet, (b, factors, seeds) in enumerate(columns):
                        for i, total in enumerate(cuda_isa.mma_steps(a, b, seeds)):
                            index = (tile * octets + octet) * 4 + i
                            term = (total.bitcast(F32) - floats.MAGIC) * factors[i % 2]
                            totals[index] = fma(term, w_scales[i // 2], totals[index])
            cuda_isa.sync_warp()
            if refills:
                start_copies(step + self.stages)
            else:
                cuda_isa.commit_copies()
            return totals

        for step in range(self.stages):
            start_copies(step)
        steps = (problem.blocks + self.warps - 1 - warp) // self.warps
        totals = loop(steps, add_block, [constant(0, F32)] * (self.tiles * octets * 4))
        for octet, side in itertools.product(range(octets), range(min(2, self._columns(problem)))):
            column = lane % 4 * 2 + (octet * _TOKENS + side)
            with when(column < self._columns(problem)):
                for tile in range(self.tiles):
                    index = (tile * octets + octet) * 4 + side
                    pair = from_lanes([totals[index], totals[index + 2]]).bitcast(I32)
                    shared.store(ring + column * self._pitch + lane // 4 * 2 + tile * TILE_ROWS, pair)
        barrier()
        self._sum_over_warps(k, problem, operands, shared)

    def _sum_over_warps(self, k: Builder, problem: Matmul, operands: Operands, shared: Buffer) -> None:
        columns, width, stride = self._columns(problem), self.tiles * TILE_ROWS, self._warp_words(problem)
        lanes = 1 if columns * width <= self.threads else 2 if columns * width <= 2 * self.threads else 4
        for first in range(0, columns * width, self.threads * lanes):
            cell = k.thread * lanes + first
            with when(cell < columns * width):
                at = cell // width * self._pitch + cell % width
                parts = [shared.load(at + warp * stride, lanes if lanes > 1 else 0) for warp in range(self.warps)]
                total = functools.reduce(Value.__add__, [part.bitcast(F32) for part in parts])
                operands.store(k.group_y * columns + cell // width, k.group_x * width + cell % width, total)
