"""The CUDA prefill kernels. Asynchronous copies stream both operands through a ring of stages in shared memory.

Each warp owns its row tiles for all of K. It unpacks them in registers, multiplies one activation group in int8, and
scales that group's sums into float32 totals.
"""

import abc
import dataclasses
import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import ClassVar, Self

from ternq_iree.devices import Device
from ternq_iree.formats import Order
from ternq_iree.kernels import cuda_isa, floats
from ternq_iree.kernels.builder import Buffer, Builder, loop, when
from ternq_iree.kernels.cuda_fragments import WARP, Cell, WeightStage, encoding_of, load_activation_operands
from ternq_iree.kernels.cuda_rings import GatedRing, LockstepRing
from ternq_iree.kernels.operands import ACTIVATIONS, Operands
from ternq_iree.kernels.problem import Matmul, Schedule
from ternq_iree.kernels.staging import Fragments
from ternq_iree.kernels.values import F32, I32, Index, Value, ceil_div, constant, fma, from_lanes, minimum
from ternq_iree.layout import TILE_ROWS

_TOKENS = Fragments.TOKENS


@dataclass(frozen=True)
class _Tiled(Schedule):
    warps: int
    tiles: int  # row tiles of a warp
    octets: int  # groups of 8 tokens in a workgroup
    blocks: int  # of K in a stage
    stages: int

    row_axis: ClassVar = 1
    instruction: ClassVar[str]
    ring: ClassVar[type[LockstepRing]]

    @classmethod
    def refusal(cls, problem: Matmul, device: Device) -> str | None:
        if cls.instruction not in device.matrix or not problem.rounds_activations:
            return f"it needs CUDA tensor cores with {cls.instruction}, and int8 activations"
        return "each expert takes one token" if problem.experts else None

    @property
    def threads(self) -> int:
        return self.warps * WARP

    def staging(self, problem: Matmul) -> Fragments:
        return Fragments(problem.depth, problem.group)

    def _activation_words(self, problem: Matmul) -> int:
        return self.blocks * problem.groups_per_block * self.octets * self.staging(problem).record_words

    def _stage_words(self, problem: Matmul) -> int:
        return self._activation_words(problem) + self.warps * WeightStage(problem, self.tiles, self.blocks).words

    def shared_bytes(self, problem: Matmul) -> int:
        return 4 * self.stages * (self._stage_words(problem) + self.ring.EXTRA_WORDS)

    def adapted(self, problem: Matmul) -> Self:
        return dataclasses.replace(self, octets=self._octets(problem, self.octets * _TOKENS))

    def refitted(self, problem: Matmul, device: Device) -> Self:
        if self.shared_bytes(problem) <= device.shared_bytes:
            return self
        return self._fitted(
            problem, device, self.warps, self.tiles, self.octets, self.blocks * problem.format.block // 2
        )

    @staticmethod
    def _octets(problem: Matmul, most: int) -> int:
        return ceil_div(problem.columns(most), _TOKENS)

    def misfit(self, problem: Matmul, device: Device) -> str | None:
        if self.stages < 2 or self.octets > Fragments.SLACK_RECORDS or self.tiles * self.octets > 32:
            return "it needs two stages or more, and at most 32 tiles of sums in a warp"
        return super().misfit(problem, device)

    def grid(self, problem: Matmul, slots: Index) -> tuple[Index, Index]:
        # Workgroups that share weights are neighbours, so that DRAM is read once.
        return ceil_div(slots, self.octets * _TOKENS), ceil_div(problem.tiles, self.warps * self.tiles)

    @abc.abstractmethod
    def products(
        self, k: Builder, staging: Fragments, shared: Buffer, records: Index, cells: list[Cell], group: int
    ) -> Iterator[list[Value]]:
        """For each octet of the records at `records`: the four sums of each cell, times the weights' scales."""

    def emit(self, k: Builder, problem: Matmul) -> None:
        operands, fmt, staging = Operands(k, problem), problem.format, self.staging(problem)
        lane, warp = k.thread % WARP, cuda_isa.warp_of(k.thread)
        weights, stage_words = WeightStage(problem, self.tiles, self.blocks), self._stage_words(problem)
        shared = k.scratch(self.shared_bytes(problem) // 4)
        own_weights = self._activation_words(problem) + warp * weights.words
        first_tile, steps = (k.group_y * self.warps + warp) * self.tiles, ceil_div(problem.blocks, self.blocks)
        groups, run = self.blocks * problem.groups_per_block, self.octets * staging.record_words
        ring = self.ring(k, shared, self.stages, stage_words, self.warps)

        def start_copies(step: Index) -> None:
            def source(group: Index) -> Index:
                first_token = k.group_x * (self.octets * _TOKENS)
                return staging.record(k.tokens, first_token, minimum(step * groups + group, staging.groups - 1))

            with when(step < steps):
                weights.start_copies(k, operands, shared, ring.at(step) + own_weights, first_tile, step * self.blocks)
                ring.start_copies(step, k.bind(ACTIVATIONS), source, groups, run)
            cuda_isa.commit_copies()

        def add_block(block: Index, start: Index, totals: list[Value]) -> list[Value]:
            for plane, group in itertools.product(range(len(fmt.planes)), range(problem.groups_per_block)):
                cells = [
                    weights.cell(k, operands, shared, start + own_weights, first_tile, tile, block, plane)
                    for tile in range(self.tiles)
                ]
                records = start + (block * problem.groups_per_block + group) * run
                for octet, terms in enumerate(self.products(k, staging, shared, records, cells, group)):
                    at = records + lane % 4 * 2 + (octet * staging.record_words + staging.scale_offset)
                    scales = shared.load(at, 2).bitcast(F32).lanes()
                    for index, term in enumerate(terms, octet * len(terms)):
                        totals[index] = fma(term, scales[index % 2], totals[index])
            return totals

        def add_stage(step: Index, totals: list[Value]) -> list[Value]:
            cuda_isa.await_copies(ring.lead - 1)
            ring.acquire(step)
            start_copies(step + ring.lead)
            left = problem.blocks - step * self.blocks
            blocks = minimum(left, self.blocks) if problem.blocks % self.blocks else self.blocks
            totals = loop(blocks, lambda block, totals: add_block(block, ring.at(step), totals), totals)
            ring.release(step)
            return totals

        for step in range(ring.lead):
            start_copies(step)
        totals = loop(steps, add_stage, [constant(0, F32)] * (self.octets * self.tiles * 4))
        for octet, tile, side in itertools.product(range(self.octets), range(self.tiles), (0, 1)):
            cell = (octet * self.tiles + tile) * 4 + side
            slot = k.group_x * (self.octets * _TOKENS) + lane % 4 * 2 + (octet * _TOKENS + side)
            row = first_tile * TILE_ROWS + lane // 4 * 2 + tile * TILE_ROWS
            operands.store(slot, row, from_lanes([totals[cell], totals[cell + 2]]))

    @classmethod
    def _fitted(cls, problem: Matmul, device: Device, warps: int, tiles: int, octets: int, depth: int) -> Self:
        """With stages of about `depth` weights, and as many of them as are useful and shared memory holds."""
        blocks = min(max(1, depth // problem.format.block), problem.blocks)
        stage_bytes = cls(warps, tiles, octets, blocks, 1).shared_bytes(problem)
        return cls(warps, tiles, octets, blocks, max(2, min(cls.ring.MOST_STAGES, device.shared_bytes // stage_bytes)))


@dataclass(frozen=True)
class CudaTiled(_Tiled):
    family = "cuda-tiled"
    summary = "int8 tensor cores (mma) behind asynchronous copies"
    instruction = "mma"
    ring = LockstepRing

    @classmethod
    def default(cls, problem: Matmul, device: Device) -> Self:
        return cls._fitted(problem, device, 4, 2, ceil_div(problem.columns(64), _TOKENS), 128)

    @classmethod
    def candidates(cls, problem: Matmul, device: Device) -> Iterator[Self]:
        for (warps, tiles), most, depth in itertools.product(((4, 1), (9, 1), (4, 2), (8, 2)), (32, 64), (128, 512)):
            yield cls._fitted(problem, device, warps, tiles, ceil_div(problem.columns(most), _TOKENS), depth)

    def products(
        self, k: Builder, staging: Fragments, shared: Buffer, records: Index, cells: list[Cell], group: int
    ) -> Iterator[list[Value]]:
        encoding = encoding_of(cells[0].format, centred=True)
        operands = [(cell, cell.operands(group, encoding)) for cell in cells]
        for octet in range(self.octets):
            b = load_activation_operands(k, staging, shared, records + octet * staging.record_words, k.thread % _TOKENS)
            seeds = [constant(floats.MAGIC_BITS, I32)] * 4
            yield [t for cell, a in operands for t in cell.scaled(cuda_isa.mma_steps(a, b, seeds), 1 / encoding.gain)]


@dataclass(frozen=True)
class CudaWgmma(_Tiled):
    family = "cuda-wgmma"
    summary = "Hopper's int8 tensor cores (wgmma) behind asynchronous copies"
    instruction = "wgmma"
    ring = GatedRing

    @staticmethod
    def _octets(problem: Matmul, most: int) -> int:
        """`wgmma` takes 8, 16 or 24 tokens, or a multiple of 16."""
        octets = ceil_div(problem.columns(most), _TOKENS)
        return octets + (octets % 2 if octets > 3 else 0)

    @classmethod
    def _tiles_by_cost(cls, problem: Matmul, device: Device) -> list[tuple[int, int]]:
        """Warps and octets, by a cost that fits the H100: the waves, times a workgroup's work with its overheads."""

        def cost(tile: tuple[int, int]) -> int:
            warps, octets = tile
            groups = ceil_div(problem.tiles, warps) * ceil_div(problem.batch, octets * _TOKENS)
            return ceil_div(groups, device.units) * (warps + 3) * (octets + 3)

        tiles = ((warps, cls._octets(problem, most)) for warps in (12, 8, 4) for most in (128, 64, 32, 16))
        return sorted(dict.fromkeys(tiles), key=cost)

    @classmethod
    def default(cls, problem: Matmul, device: Device) -> Self:
        warps, octets = cls._tiles_by_cost(problem, device)[0]
        return cls._fitted(problem, device, warps, 1, octets, 512 if problem.format.order is Order.ADJACENT else 128)

    @classmethod
    def candidates(cls, problem: Matmul, device: Device) -> Iterator[Self]:
        for (warps, octets), depth in itertools.product(cls._tiles_by_cost(problem, device)[:3], (128, 256, 512)):
            yield cls._fitted(problem, device, warps, 1, octets, depth)

    def misfit(self, problem: Matmul, device: Device) -> str | None:
        if self.warps % 4 or self.tiles != 1 or (self.octets > 3 and self.octets % 2):
            return "wgmma needs warps in fours, one tile each, and 8, 24 or a multiple of 16 tokens"
        return super().misfit(problem, device)

    def products(
        self, k: Builder, staging: Fragments, shared: Buffer, records: Index, cells: list[Cell], group: int
    ) -> Iterator[list[Value]]:
        [cell], encoding = cells, encoding_of(cells[0].format, centred=True)
        address, a = cuda_isa.shared_address(shared, records), cell.operands(group, encoding)
        sums = cuda_isa.wgmma(a, address, 128, staging.record_words * 4, self.octets * _TOKENS)
        scales = [scale * (1 / encoding.gain) for scale in cell.scales()]
        for octet in range(self.octets):
            yield [total.to(F32) * scales[i // 2] for i, total in enumerate(sums[4 * octet : 4 * octet + 4])]
