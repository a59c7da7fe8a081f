"""The small-batch CUDA kernel. Tokens are the 8 columns of an int8 `mma`, so up to 8 cost the same as one.

A workgroup owns a few row tiles, and its warps split K. Operands go straight from global memory to registers.
"""

import dataclasses
import functools
import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import ClassVar, Self

from ternq_iree.devices import Device
from ternq_iree.kernels import cuda_isa, floats, gpu_isa
from ternq_iree.kernels.builder import Builder, barrier, loop, when
from ternq_iree.kernels.cuda_fragments import WeightFragments, encoding_of, load_scales
from ternq_iree.kernels.decode import EACH_BYTE
from ternq_iree.kernels.operands import ACTIVATIONS, CODES, SCALES, Operands
from ternq_iree.kernels.problem import Matmul, Schedule
from ternq_iree.kernels.staging import CHUNK, Fragments
from ternq_iree.kernels.values import (
    F32,
    I32,
    Index,
    Value,
    as_value,
    ceil_div,
    constant,
    fma,
    from_lanes,
    maximum,
    minimum,
    select,
)
from ternq_iree.layout import TILE_ROWS

_WARP = 32
_TOKENS = Fragments.TOKENS


@dataclass(frozen=True)
class CudaMma(Schedule):
    family = "cuda-mma"
    summary = "int8 tensor cores, 8 tokens at a time"
    ordering_fields: ClassVar = ("warps",)
    switches: ClassVar = ("fused", "prefetch")

    tiles: int  # row tiles in a workgroup
    warps: int
    octets: int  # groups of 8 tokens in a workgroup
    unroll: int  # blocks whose loads a warp issues together
    fused: int  # 1: each workgroup rounds the activations itself, to the same bits, which saves a launch
    prefetch: int  # 1: a workgroup first asks L2 for all its weights

    @classmethod
    def refusal(cls, problem: Matmul, device: Device) -> str | None:
        if "mma" in device.matrix and problem.rounds_activations:
            return None
        return "it needs CUDA tensor cores (sm_80 or later) and int8 activations"

    @classmethod
    def default(cls, problem: Matmul, device: Device) -> Self:
        octets = ceil_div(problem.columns(32), _TOKENS)
        warps = ceil_div(problem.blocks, ceil_div(problem.blocks, 16))
        tiles = min(ceil_div(problem.tiles, device.units), 3)
        return cls(tiles, warps, octets, 1, 0, 0)

    @classmethod
    def candidates(cls, problem: Matmul, device: Device) -> Iterator[Self]:
        octets = ceil_div(problem.columns(32), _TOKENS)
        all_tiles = {min(ceil_div(problem.tiles, device.units * resident), 9) for resident in (1, 2, 3, 4, 8)}
        all_warps = {ceil_div(problem.blocks, ceil_div(problem.blocks, most)) for most in (4, 8, 12, 20)}
        for tiles, warps, fused, prefetch in itertools.product(sorted(all_tiles), sorted(all_warps), (0, 1), (0, 1)):
            for unroll in sorted({1, min(ceil_div(problem.blocks, warps), max(1, 16 // tiles), 5)}):
                yield cls(tiles, warps, octets, unroll, fused, prefetch)

    @property
    def threads(self) -> int:
        return self.warps * _WARP

    @property
    def _pitch(self) -> int:
        """Words between two tokens' partial sums: padded, so that a warp's stores spread over the banks."""
        return self.tiles * TILE_ROWS + 4

    def shared_bytes(self, problem: Matmul) -> int:
        return self.warps * self._columns(problem) * self._pitch * 4

    def adapted(self, problem: Matmul) -> Self:
        octets = ceil_div(problem.columns(self.octets * _TOKENS), _TOKENS)
        return dataclasses.replace(self, octets=octets, fused=int(self.fused and not problem.rotated))

    def misfit(self, problem: Matmul, device: Device) -> str | None:
        if self.fused and problem.rotated:
            return "a rotation needs a dispatch of its own"
        if self.prefetch and device.capability < 90:
            return "bulk prefetch needs sm_90"
        if self.octets * self.tiles > 36 or (problem.experts and self.octets > 1):
            return "it has more accumulators than registers"
        return super().misfit(problem, device)

    def staging(self, problem: Matmul) -> Fragments | None:
        return None if self.fused else Fragments(problem.depth, problem.group)

    def _columns(self, problem: Matmul) -> int:
        return min(self.octets * _TOKENS, 1 if problem.experts else problem.tokens or self.octets * _TOKENS)

    def grid(self, problem: Matmul, slots: Index) -> tuple[Index, Index]:
        return ceil_div(problem.tiles, self.tiles), ceil_div(slots, self._columns(problem))

    def emit(self, k: Builder, problem: Matmul) -> None:
        operands, fmt, columns = Operands(k, problem), problem.format, self._columns(problem)
        lane, warp = k.thread % _WARP, k.thread // _WARP
        codes, scales, encoding = k.bind(CODES), k.bind(SCALES), encoding_of(fmt, centred=False)
        tiles = [operands.tile(k.group_x * self.tiles + tile) for tile in range(self.tiles)]
        planes, first_slot = range(len(fmt.planes)), k.group_y * columns
        if self.prefetch:
            self._prefetch(k, problem, operands, tiles[0])

        def token(octet: int, column: Value) -> Index:
            return operands.token(first_slot + minimum(column + octet * _TOKENS, columns - 1))

        def load_activations(group: Index, octet: int) -> tuple[list[Value], list[Value]]:
            """The `b` registers of a group, and the scales of the lane's two columns of sums."""
            if self.fused:
                return _round_in_registers(k, problem, lane, token(octet, lane // 4), group)
            staging, staged = Fragments(problem.depth, problem.group), k.bind(ACTIVATIONS)
            mine, *summed = (token(octet, column) for column in (lane // 4, lane % 4 * 2, lane % 4 * 2 + 1))
            at = staging.record(k.tokens, mine, group) + mine % _TOKENS * 4 + lane % 4
            scales_at = [staging.record(k.tokens, t, group) + t % _TOKENS + staging.scale_offset for t in summed]
            return [staged.load(at + 32 * c) for c in range(staging.chunks)], [staged.load(a) for a in scales_at]

        def add_blocks(first_step: Index, count: int, totals: list[Value]) -> list[Value]:
            wanted = [warp + (first_step + step) * self.warps for step in range(count)]
            ragged = problem.blocks % self.warps != 0
            blocks = [minimum(block, problem.blocks - 1) if ragged else block for block in wanted]
            weights = {
                (step, tile, plane): (
                    WeightFragments(k.device, fmt, lane, codes, operands.codes_at(tiles[tile], block, plane)),
                    load_scales(k.device, fmt, lane, scales, operands.scales_at(tiles[tile], block, plane)),
                )
                for (step, block), tile, plane in itertools.product(enumerate(blocks), range(self.tiles), planes)
            }
            for step, group in itertools.product(range(count), range(problem.groups_per_block)):
                columns_of = []
                for octet in range(self.octets):
                    b, x_scales = load_activations(blocks[step] * problem.groups_per_block + group, octet)
                    factors = [scale.bitcast(F32) * (1 / encoding.gain) for scale in x_scales]
                    if ragged:
                        factors = [select(wanted[step] < problem.blocks, factor, 0.0) for factor in factors]
                    # Sums start at MAGIC_BITS, so that they read as floats, less the zero's share.
                    seeds = [constant(floats.MAGIC_BITS, I32)] * 4
                    if encoding.zero:
                        seeds = cuda_isa.mma_steps([constant(0xFF * EACH_BYTE, I32)] * (2 * len(b)), b, seeds)
                    columns_of.append((b, factors, seeds))
                for tile, plane in itertools.product(range(self.tiles), planes):
                    fragments, row_scales = weights[step, tile, plane]
                    a, w_scales = fragments.operands(group, encoding), row_scales()
                    for octet, (b, factors, seeds) in enumerate(columns_of):
                        for i, total in enumerate(cuda_isa.mma_steps(a, b, seeds)):
                            cell = (tile * self.octets + octet) * 4 + i
                            term = (total.bitcast(F32) - floats.MAGIC) * factors[i % 2]
                            totals[cell] = fma(term, w_scales[i // 2], totals[cell])
            return totals

        rounds, rest = divmod(ceil_div(problem.blocks, self.warps), self.unroll)
        totals = [constant(0, F32)] * (self.tiles * self.octets * 4)
        totals = loop(rounds, lambda number, totals: add_blocks(number * self.unroll, self.unroll, totals), totals)
        self._sum_over_warps(k, problem, operands, add_blocks(rounds * self.unroll, rest, totals))

    def _prefetch(self, k: Builder, problem: Matmul, operands: Operands, first_tile: Index) -> None:
        layout = problem.layout
        cells = minimum(problem.tiles - k.group_x * self.tiles, self.tiles) * problem.blocks
        with when(k.thread.equals(0)):
            if layout.scale_words:
                start = k.bind(SCALES).address(operands.scales_at(first_tile, 0))
                cuda_isa.prefetch_range(start, as_value(cells * (layout.scale_words * 4)))
            start = k.bind(CODES).address(operands.codes_at(first_tile, 0))
            cuda_isa.prefetch_range(start, as_value(cells * (layout.cell_words * 4)))
        barrier()  # or ptxas moves the prefetch behind the first loads

    def _sum_over_warps(self, k: Builder, problem: Matmul, operands: Operands, totals: list[Value]) -> None:
        lane, warp, columns = k.thread % _WARP, k.thread // _WARP, self._columns(problem)
        shared, stride = k.scratch(self.shared_bytes(problem) // 4, F32), columns * self._pitch
        for octet, side in itertools.product(range(self.octets), (0, 1)):
            column = lane % 4 * 2 + (octet * _TOKENS + side)
            with when(column < columns if columns < self.octets * _TOKENS else True):
                for tile in range(self.tiles):
                    cell = (tile * self.octets + octet) * 4 + side
                    at = warp * stride + column * self._pitch + lane // 4 * 2 + tile * TILE_ROWS
                    shared.store(at, from_lanes([totals[cell], totals[cell + 2]]))
        barrier()
        width = self.tiles * TILE_ROWS
        lanes = 1 if columns * width <= self.threads else 2 if columns * width <= 2 * self.threads else 4
        for first in range(0, columns * width, self.threads * lanes):
            cell = k.thread * lanes + first
            with when(cell < columns * width):
                at = cell // width * self._pitch + cell % width
                parts = [shared.load(at + part * stride, lanes if lanes > 1 else 0) for part in range(self.warps)]
                total = functools.reduce(Value.__add__, parts)
                operands.store(k.group_y * columns + cell // width, k.group_x * width + cell % width, total)


def _round_in_registers(
    k: Builder, problem: Matmul, lane: Value, token: Index, group: Index
) -> tuple[list[Value], list[Value]]:
    """What `gpu_prepare` would stage. The four lanes of a token hold its whole group between them."""
    x, first = floats.FloatInput(k, ACTIVATIONS, problem.input), token * problem.depth + group * problem.group
    quads = [x.load(first + lane % 4 * 4 + chunk).lanes() for chunk in range(0, problem.group, CHUNK)]
    peak = functools.reduce(cuda_isa.larger_magnitude, itertools.chain(*quads), constant(0, F32)).bitcast(I32)
    for distance in (1, 2):
        peak = maximum(peak, cuda_isa.from_lane(peak, lane ^ distance))
    factor, scale = floats.int8_scaling(k.device, peak)
    codes = [
        gpu_isa.pack_bytes(k.device, [floats.round_to_bytes(k.device, v * factor) for v in quad]) for quad in quads
    ]
    return codes, [cuda_isa.from_lane(scale.bitcast(I32), lane % 4 * 8 + 4 * side) for side in (0, 1)]
