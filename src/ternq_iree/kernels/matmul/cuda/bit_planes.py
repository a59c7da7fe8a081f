"""One token's integer sums with no unpacking: the 8 columns of a 1-bit `mma` are the bit planes of its activations.

The counts that come out fit bytes, so an int8 `mma` weighs the planes and adds them up, with no shuffle. Its 8 columns
then hold two groups of four tiles, so that no two lanes scale the same sum.
"""

import functools
from collections.abc import Sequence

from ternq_iree.core.devices import Device
from ternq_iree.kernels.isa import cuda_isa, gpu_isa
from ternq_iree.kernels.lang.fragment import Fragment
from ternq_iree.kernels.lang.values import I32, Value, as_value, constant, select
from ternq_iree.kernels.matmul.cuda.fragments import SUMS, Cell
from ternq_iree.kernels.matmul.problem import Matmul
from ternq_iree.kernels.tiles.unpack import EACH_BYTE

QUARTET = 4  # tiles whose sums are one fragment. Lane 4g + t has those of tile t


def transposed(device: Device, lane: Value, quad: Value) -> Value:
    """Lane 4c + t gives quad t of chunk c. Lane 4g + t gets bit g of those eight quads, with chunk c's at bit c."""
    for distance, low in ((4, 0x0F * EACH_BYTE), (2, 0x33 * EACH_BYTE), (1, 0x55 * EACH_BYTE)):
        is_low, other = (lane & 4 * distance).equals(0), gpu_isa.from_other_lane(device, quad, 4 * distance)
        moved = cuda_isa.rotate_left(other, select(is_low, distance, 32 - distance))
        quad = moved ^ (moved ^ quad) & select(is_low, low, ~low)
    return quad


class BitPlanes:
    """Of one group of a block. Its chunks start at bit `first` of `bits`, which `transposed` gave."""

    def __init__(self, problem: Matmul, lane: Value, bits: Value, first: int, group: int):
        self._is_binary, self._group, self._lane = problem.format.radix == 2, group, lane
        masks: dict[int, dict[int, int]] = {}  # by word, and by how far those bits move
        for bit, place in enumerate(problem.quads(group)[::4], first):
            moves, distance = masks.setdefault(place.word, {}), place.digit * problem.format.code_bits - bit
            moves[distance] = moves.get(distance, 0) | EACH_BYTE << bit + distance
        planes = [
            functools.reduce(
                Value.__or__, ((bits << by if by > 0 else bits >> -by) & mask for by, mask in moves.items())
            )
            for moves in masks.values()
        ]
        # A 2-bit code is the count of both its bits, and of the upper one again.
        self._operands = [[plane] if self._is_binary else [plane * 3, plane * 2] for plane in planes]

    def add_products(self, cells: Sequence[Cell], side: int, sums: Fragment) -> Fragment:
        """To column `2 * t + side` it adds the activations times the levels of cell t, each raised by one."""
        selector = 0x4040 if self._is_binary else 0x1140  # a set bit is 2 above the lowest level, so it counts twice
        significances = as_value(0x02010201) << self._lane % 4 * 2  # the last, 128, reads as -128
        for number, cell in enumerate(cells):
            in_column = select((self._lane // 4).equals(2 * number + side), significances, 0)
            for rows, planes in zip(cell.words(self._group), self._operands, strict=True):
                counts = cuda_isa.mma_bits(rows * len(planes), planes, SUMS.filled(constant(0, I32))).registers
                as_bytes = [gpu_isa.permute_bytes(counts[first], counts[first + 1], selector) for first in (0, 2)]
                sums = cuda_isa.mma_counts(as_bytes, in_column, sums)
        return sums
