"""The prefill kernel for Hopper. Four warps multiply together, and read the activations straight from shared memory.

Scaling takes three instructions for each sum of a group: a conversion, and a product with each scale. That is more time
than the tensor cores take for a group of 64, so a tiling may save some (`paired`) or hide some (`overlap`).
"""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import ClassVar, Self

from ternq_iree.core.devices import Device
from ternq_iree.core.formats import Order
from ternq_iree.kernels.isa import cuda_isa
from ternq_iree.kernels.lang.builder import loop
from ternq_iree.kernels.lang.fragment import Fragment, registers_of
from ternq_iree.kernels.lang.values import F32, Index, Value, ceil_div, fma
from ternq_iree.kernels.matmul.cuda.fragments import SUMS, encoding_of
from ternq_iree.kernels.matmul.cuda.rings import BulkRing, LockstepRing, WgmmaLockstepRing
from ternq_iree.kernels.matmul.cuda.tiled import Stage, Tiled
from ternq_iree.kernels.matmul.cuda.token_stages import CHUNK_WORDS
from ternq_iree.kernels.matmul.problem import Matmul
from ternq_iree.kernels.prologue.staging import Fragments

_TOKENS = Fragments.TOKENS

# Takes the count of later products that may still run, waits for its own, and adds it to the totals of each octet.
_Pending = Callable[[int, list[Fragment]], None]


@dataclass(frozen=True)
class CudaWgmma(Tiled):
    family = "cuda-wgmma"
    summary = "Hopper's int8 tensor cores (wgmma) behind asynchronous copies"
    instruction = "wgmma"
    switches: ClassVar = ("paired", "overlap")

    slices: int = 1  # the tokens are multiplied in about this many parts, whose sums take fewer registers
    paired: int = 0  # 1: two groups of a block are multiplied together, and the weights' scale is applied once
    overlap: int = 0  # 1: a product runs while the one before is scaled

    @classmethod
    def ring(cls, problem: Matmul) -> type[LockstepRing]:
        return WgmmaLockstepRing if problem.sorted_by_expert else BulkRing

    @staticmethod
    def valid_octets(octets: int) -> int:
        """`wgmma` takes 8, 16 or 24 tokens, or a multiple of 16."""
        return octets + (octets % 2 if octets > 3 else 0)

    @classmethod
    def _tiles_by_cost(cls, problem: Matmul, device: Device) -> list[tuple[int, int]]:
        """Warps and octets, by a cost that fits the H100: the waves, times a workgroup's work with its overheads."""

        def cost(tile: tuple[int, int]) -> int:
            warps, octets = tile
            groups = problem.matrices * problem.row_groups(warps) * ceil_div(problem.batch, octets * _TOKENS)
            return ceil_div(groups, device.units) * (warps + 3) * (octets + 3)

        widest = 96 if problem.sorted_by_expert else 128  # gathering takes a register for each octet
        tiles = [(warps, cls._octets(problem, most)) for warps in (12, 8, 4) for most in (widest, 64, 32, 16)]
        if problem.sorted_by_expert:  # a short run starts with three dependent loads, which a second workgroup hides
            tiles = [(warps, octets) for warps, octets in tiles if warps <= 8 or octets > 6]
        return sorted(dict.fromkeys(tiles), key=cost)

    @classmethod
    def default(cls, problem: Matmul, device: Device) -> Self:
        warps, octets = cls._tiles_by_cost(problem, device)[0]
        depth = 256 if problem.sorted_by_expert else 512  # leaves shared memory for that second workgroup
        best = cls._fitted(problem, device, warps, 1, octets, depth if problem.format.order is Order.ADJACENT else 128)
        if problem.format.block == 64 and (warps, octets) == (8, 16):  # more warps lack the registers for it
            return dataclasses.replace(best, slices=2, overlap=1)
        if problem.groups_per_block == 1 or problem.format.order is not Order.ADJACENT:
            return best
        return dataclasses.replace(best, slices=ceil_div(octets, 8), paired=1)

    @classmethod
    def candidates(cls, problem: Matmul, device: Device) -> Iterator[Self]:
        for (warps, octets), depth in itertools.product(cls._tiles_by_cost(problem, device)[:3], (128, 256, 512)):
            yield cls._fitted(problem, device, warps, 1, octets, depth)
        yield dataclasses.replace(cls.default(problem, device), slices=2, overlap=1)

    def misfit(self, problem: Matmul, device: Device) -> str | None:
        if self.warps % 4 or self.tiles != 1 or self.octets != self.valid_octets(self.octets):
            return "wgmma needs warps in fours, one tile each, and 8, 24 or a multiple of 16 tokens"
        return super().misfit(problem, device)

    def add_stage(self, stage: Stage, blocks: Index, totals: list[Value]) -> list[Value]:
        def add_block(block: Index, carried: list[Value]) -> list[Value]:
            totals, running = SUMS.split(carried), list[_Pending]()
            for product in self._started_products(stage, block, len(totals)):
                running.append(product)
                if len(running) > bool(self.overlap):
                    running.pop(0)(len(running), totals)
            for product in running:
                product(0, totals)
            return registers_of(totals)

        return loop(blocks, add_block, totals)

    def _started_products(self, stage: Stage, block: Index, octets: int) -> Iterator[_Pending]:
        """Each starts when it is asked for."""
        problem, encoding = stage.problem, encoding_of(stage.problem.format, centred=True)
        together = 2 if self.paired and problem.groups_per_block > 1 else 1
        size = self.valid_octets(ceil_div(octets, self.slices))  # what remains is even, or at most 3
        firsts = range(0, problem.groups_per_block, together)
        for plane, first in itertools.product(range(len(problem.format.planes)), firsts):
            [cell], groups = stage.cells(block, plane), range(first, first + together)
            operands, scales = [cell.operands(group, encoding) for group in groups], cell.scales(1 / encoding.gain)
            for own in (range(start, min(start + size, octets)) for start in range(0, octets, size)):
                records = [stage.record(block, group, own.start) for group in groups]
                addresses = [cuda_isa.shared_address(stage.shared, record) for record in records]
                strides = 4 * CHUNK_WORDS, 4 * stage.tokens.octet_words
                sums = cuda_isa.start_wgmma(operands, addresses, *strides, len(own) * _TOKENS)
                yield functools.partial(_add_scaled, stage, block, groups, own, scales, sums)


def _add_scaled(
    stage: Stage,
    block: Index,
    groups: range,
    octets: range,
    row_scales: Fragment,
    unfinished: list[Value],
    later: int,
    totals: list[Fragment],
) -> None:
    sums = SUMS.split([total.to(F32) for total in cuda_isa.await_wgmma(unfinished, later)])
    for number, octet in enumerate(octets):
        own, scales = sums[number :: len(octets)], [stage.token_scales(block, group, octet) for group in groups]
        if len(groups) == 1:
            totals[octet] = own[0].map(Value.__mul__, row_scales).map(fma, scales[0], totals[octet])
        else:
            both = own[1].map(fma, scales[1], own[0].map(Value.__mul__, scales[0]))
            totals[octet] = both.map(fma, row_scales, totals[octet])
