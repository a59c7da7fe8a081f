"""Float32 products of a normalized token with a few rows, such as a router's, in further workgroups of its prologue.

They read what the norm reads, so they wait for nothing. The norm's factor is the same for a whole token, and is applied
to the results. A token has workgroups of its own, so its bits do not depend on the batch.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from ternq_iree.core.devices import CUDA
from ternq_iree.core.formats import Format
from ternq_iree.core.layout import TILE_ROWS
from ternq_iree.kernels.lang import elementary
from ternq_iree.kernels.lang.builder import Builder, barrier, loop, when
from ternq_iree.kernels.lang.collectives import Collective
from ternq_iree.kernels.lang.values import (
    F32,
    Index,
    Value,
    as_value,
    ceil_div,
    constant,
    fma,
    from_lanes,
    minimum,
    select,
)
from ternq_iree.kernels.matmul.operands import WeightAddresses
from ternq_iree.kernels.matmul.problem import Matmul
from ternq_iree.kernels.prologue.sources import Plain, Source
from ternq_iree.kernels.prologue.staging import CHUNK
from ternq_iree.kernels.tiles import unpack

_ROWS = 4  # of a workgroup: one load holds a word of each
_MOST_UNROLLED = 10  # steps, whose loads are then in flight together


@dataclass(frozen=True)
class ThinMatmul:
    """From "weights" to "product", float32 `[tokens, rows]`."""

    rows: int
    depth: int
    format: Format | None  # 16-bit floats in tiles, on a GPU; or else float32 `[rows, depth]`

    @property
    def workgroups(self) -> int:
        """For each token."""
        return ceil_div(self.rows, _ROWS)

    def own_sums(self, k: Builder, source: Source) -> list[Value]:
        """A thread's part of the token's squares, and of each of the workgroup's rows."""
        # With a pair of features to a thread, one load of a warp takes all that it needs of a tile's cache lines.
        takes_pairs = self.format is not None and k.device.target == CUDA and source == Plain("f32")
        lanes, first_row = CHUNK if k.device.is_cpu else 2 if takes_pairs else 4, k.group_x * _ROWS
        x = source.reader(k, self.depth)
        gain, weights, shares = k.bind("gain", F32, lanes=4), self._reader(k, first_row, lanes), self.depth // lanes

        def add_share(step: Index, sums: list[Value]) -> list[Value]:
            share = step if k.device.is_cpu else k.thread + step * k.threads
            position = minimum(share, shares - 1) * lanes
            value = x(k.group_y, position, lanes)
            scaled = value * gain.load(position, lanes)
            pairs = [(value, value), *((scaled, row) for row in weights(position))]
            added = [fma(a, b, total) for (a, b), total in zip(pairs, sums, strict=True)]
            if shares % k.threads == 0:
                return added
            return [select(share < shares, new, old) for new, old in zip(added, sums, strict=True)]

        steps = ceil_div(shares, k.threads)
        vectors = loop(steps, add_share, [constant(0, F32 * lanes)] * (1 + _ROWS), unroll=steps <= _MOST_UNROLLED)
        return [vector.reduce("ADD") for vector in vectors]

    def _reader(self, k: Builder, first_row: Value, lanes: int) -> Callable[[Index], list[Value]]:
        """From a position to each row's weights there. Rows past the end are the last, or a tile's padding."""
        if (fmt := self.format) is None:
            dense = k.bind("weights", F32, lanes=4)
            starts = [minimum(first_row + row, self.rows - 1) * self.depth for row in range(_ROWS)]
            return lambda position: [dense.load(start + position, lanes) for start in starts]
        codes, addresses = k.bind("weights", lanes=_ROWS), WeightAddresses(Matmul(fmt, self.rows, self.depth, None))

        def read(position: Index) -> list[Value]:
            cell = addresses.codes_at(first_row // TILE_ROWS, position // fmt.block)
            at = cell + position % fmt.block // 2 * TILE_ROWS + first_row % TILE_ROWS
            rows = zip(*(codes.load(at + word * TILE_ROWS, _ROWS).lanes() for word in range(lanes // 2)), strict=True)
            return [from_lanes([w for word in row for w in unpack.levels(k.device, fmt, word, 0)]) for row in rows]

        return read


def emit(k: Builder, matmuls: Sequence[ThinMatmul], source: Source, eps: float) -> None:
    """In the first workgroups. They share a barrier: lavapipe is slow to compile several."""
    size = k.device.subgroup if k.device.is_nvidia else 1  # elsewhere a collective would take barriers of its own
    count, thread = k.threads // size, as_value(0) if k.device.is_cpu else k.thread
    shared, lanes, parts = k.scratch((1 + _ROWS) * count, F32), min(count, 4), []
    first_group = 0
    for number, matmul in enumerate(matmuls):
        part = k.part({name: f"{name}{number}" for name in ("weights", "product")}, k.group_x - first_group, k.group_y)
        parts.append(part)
        first_group += matmul.workgroups
        with when(part.group_x < matmul.workgroups):
            sums = matmul.own_sums(part, source)
            if size > 1:
                sums = [Collective(k, size).all_reduce("sums", Value.__add__, value) for value in sums]
            with when((thread % size).equals(0)):
                for place, value in enumerate(sums):
                    shared.store(thread // size + place * count, value)

    def total_of(place: Index) -> Value:
        def add(step: Index, totals: list[Value]) -> list[Value]:
            return [totals[0] + shared.load(place * count + step * lanes, lanes)]

        return loop(count // lanes, add, [constant(0, F32 * lanes)])[0].reduce("ADD")

    def finish(own_row: Index) -> None:
        product = total_of(own_row + 1) * elementary.norm_factor(total_of(0), matmuls[0].depth, eps)
        for part, matmul in zip(parts, matmuls, strict=True):
            row = part.group_x * _ROWS + own_row
            with when((part.group_x < matmul.workgroups) & (row < matmul.rows)):
                part.bind("product", F32).store(k.group_y * matmul.rows + row, product)

    is_thin = parts[0].group_x < sum(matmul.workgroups for matmul in matmuls)
    if k.device.is_cpu:
        with when(is_thin):
            loop(_ROWS, lambda row, _: finish(row))
    else:
        barrier()
        with when(is_thin & (thread < _ROWS)):
            finish(thread)
