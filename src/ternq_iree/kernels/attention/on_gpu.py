"""Attention on any GPU: one subgroup for each set of heads, and no matrix instructions."""

import itertools
from dataclasses import dataclass
from typing import Self

from ternq_iree.core.devices import Device
from ternq_iree.kernels.attention.cache import SIDES, GpuCache
from ternq_iree.kernels.attention.causal import Attention, BySets
from ternq_iree.kernels.attention.heads import HeadReader
from ternq_iree.kernels.attention.new_rows import NewRows, with_writer
from ternq_iree.kernels.attention.sequences import NO_SCORE
from ternq_iree.kernels.lang import elementary, floats
from ternq_iree.kernels.lang.builder import Builder, Kernel, barrier, loop, when
from ternq_iree.kernels.lang.collectives import Collective
from ternq_iree.kernels.lang.values import (
    F32,
    Index,
    Value,
    ceil_div,
    constant,
    fma,
    from_lanes,
    minimum,
    select,
)
from ternq_iree.kernels.prologue.sources import Joined

SUBGROUP = 32  # threads. `Collective` makes them act as one subgroup on any device
_TILE = SUBGROUP  # positions, one for each lane
_SUBGROUPS = 4  # more were no faster on the H100


def _pitch(problem: Attention) -> int:
    """Words between two positions in shared memory: padded, so that threads' rows fall in different banks."""
    return problem.queries.size // 2 + 4


@dataclass(frozen=True)
class GpuAttention(BySets):
    family = "gpu-attention"
    summary = "an online softmax in float32, over tiles of 32 positions in shared memory"
    result_lanes = 2

    subgroups: int  # of a workgroup
    splits: int  # workgroups that share a context

    @classmethod
    def refusal(cls, problem: Attention, device: Device) -> str | None:
        return "it needs a GPU" if device.is_cpu else None

    @classmethod
    def default(cls, problem: Attention, device: Device) -> Self:
        """For a few tokens, the smallest sets with which one workgroup takes all. Else the largest sets that fit."""
        workgroups = problem.tokens and ceil_div(problem.tokens, _SUBGROUPS)
        splits, counts = problem.splits(_TILE, workgroups, 2 * device.units), problem.head_counts(8)
        tilings = [cls(heads, _SUBGROUPS, splits) for heads in counts]
        if problem.tokens is not None and problem.is_decoding:
            wide = [cls(heads, subgroups, splits) for subgroups in (_SUBGROUPS, 8) for heads in reversed(counts)]
            tilings[:0] = [tiling for tiling in wide if tiling.grid(problem, problem.tokens)[1] == 1]
        return next((tiling for tiling in tilings if not tiling.misfit(problem, device)), tilings[-1])

    @property
    def threads(self) -> int:
        return self.subgroups * SUBGROUP

    def _scratch_words(self, problem: Attention) -> tuple[int, int, int]:
        """Of the tile of keys or values, the queries, and the softmax's weights."""
        heads = self.subgroups * self.heads
        return _TILE * _pitch(problem), heads * problem.queries.size, heads * _TILE

    def shared_bytes(self, problem: Attention) -> int:
        reductions = 3 * self.heads * self.threads  # of each head's norm, peak and total
        if problem.writer:  # a key's norm, and for int8 each side's peaks and words of scales
            reductions += (1 + problem.cache.is_int8 * 2 * (1 + problem.queries.pieces // 8)) * self.threads
        return 4 * (sum(self._scratch_words(problem)) + reductions)

    def joined(self, problem: Attention) -> Joined | None:
        return Joined(problem.queries.size, self.splits) if self.splits > 1 else None

    def is_idle(self, k: Builder, problem: Attention) -> Value | None:
        return problem.is_past_the_end(k, _TILE) if self.splits > 1 and problem.is_decoding else None

    def grid(self, problem: Attention, tokens: Index) -> tuple[Index, Index]:
        return problem.key_heads * self.splits, ceil_div(tokens * self.sets(problem), self.subgroups)

    def kernel(self, problem: Attention, device: Device) -> Kernel:
        def write(k: Builder) -> None:
            NewRows(k, problem, _TILE, self.splits, self.grid(problem, problem.tokens or 1)[1]).write_all()

        return with_writer(super().kernel(problem, device), problem, write)

    def emit(self, k: Builder, problem: Attention) -> None:
        """Tiles of 32 positions pass through shared memory. A subgroup's lane scores one position, and then sums a few
        features of the values. A split takes every `splits`-th tile."""
        size, heads, pitch = problem.queries.size, range(self.heads), _pitch(problem)
        own_words = size // 2 // SUBGROUP  # of a position's values
        lane, subgroup = k.thread % SUBGROUP, k.thread // SUBGROUP
        split, lanes = k.group_x // problem.key_heads, Collective(k, SUBGROUP)
        own_set = k.group_y * self.subgroups + subgroup
        token, first_head, visible = self.place(k, problem, own_set)
        needed = self.place(k, problem, k.group_y * self.subgroups + (self.subgroups - 1))[2]
        own_lanes, cache = own_words if own_words > 1 else 0, GpuCache(k, problem.cache)
        tile_words, query_words, weight_words = self._scratch_words(problem)
        tile = k.scratch(tile_words, lanes=own_lanes)
        queries, weights = k.scratch(query_words, F32, 4), k.scratch(weight_words, F32)
        reader, at_once = HeadReader(k, problem.queries), k.threads // problem.queries.pieces
        rows = [k.thread // problem.queries.pieces + first for first in range(0, _TILE, at_once)]  # of a tile

        def fetch(step: Index) -> list[Value]:
            positions = [minimum((step * self.splits + split) * _TILE + row, needed - 1) for row in rows]
            starts = [
                problem.cache_row(k, side, position) * cache.row_words for side in SIDES for position in positions
            ]
            return [cache.fetch(cache.buffer, start, reader.piece) for start in starts]

        def share(vectors: list[Value]) -> None:
            barrier()
            for row, vector in zip(rows, vectors, strict=True):
                tile.store(row * pitch + reader.piece * 4, cache.halves(vector, reader.piece))

        def score_eight(number: Index, dots: list[Value]) -> list[Value]:
            key = floats.unpack_halves(k.device, tile.load(lane * pitch + number * 4, 4).lanes())
            for head, half in itertools.product(heads, (0, 1)):
                query = queries.load(subgroup * (self.heads * size) + number * 8 + (head * size + 4 * half), 4)
                for a, b in zip(query.lanes(), key[4 * half :], strict=False):
                    dots[2 * head + half] = fma(a, b, dots[2 * head + half])
            return dots

        def parted(carried: list[Value]) -> list[list[Value]]:
            values = iter(carried)
            return [list(itertools.islice(values, count)) for count in counts]

        def add_tile(step: Index, carried: list[Value]) -> list[Value]:
            peaks, totals, sums, keys, held = parted(carried)
            first = (step * self.splits + split) * _TILE
            share(keys)
            fetched = fetch(step + 1)
            barrier()
            dots = loop(size // 8, score_eight, [constant(0, F32)] * (2 * self.heads), k.device.unrolls)
            share(held)
            fades = []
            for head in heads:
                score = select(first + lane < visible, dots[2 * head] + dots[2 * head + 1], NO_SCORE)
                peak = elementary.larger(lanes.all_reduce(("peak", head), elementary.larger, score), peaks[head])
                weight = select(first + lane < visible, elementary.exp2(k.device, score - peak), 0.0)
                fade = select(peak.above(peaks[head]), elementary.exp2(k.device, peaks[head] - peak), 1.0)
                weights.store(subgroup * (self.heads * _TILE) + lane + head * _TILE, weight)
                peaks[head], totals[head] = peak, fma(totals[head], fade, weight)
                fades.append(fade)
            barrier()

            def add_four(number: Index, sums: list[Value]) -> list[Value]:
                shares = [
                    weights.load(subgroup * (self.heads * _TILE) + number * 4 + head * _TILE, 4) for head in heads
                ]
                for i in range(4):
                    words = tile.load(lane * own_words + (number * 4 + i) * pitch, own_lanes).lanes()
                    words = [select(first + (number * 4 + i) < visible, word, 0) for word in words]
                    terms = itertools.product(floats.unpack_halves(k.device, words), shares)
                    sums = [fma(value, four[i], total) for (value, four), total in zip(terms, sums, strict=True)]
                return sums

            # Summed from zero, so that a long context's roundings build up by the tile, and not by the position.
            terms = loop(_TILE // 4, add_four, [constant(0, F32)] * len(sums), k.device.unrolls)
            return [*peaks, *totals, *map(fma, sums, itertools.cycle(fades), terms), *fetched]

        fetched, count = fetch(0), self.subgroups * self.heads
        for first in range(0, count, at_once):
            number = k.thread // problem.queries.pieces + first
            its_token, its_first_head, _ = self.place(k, problem, k.group_y * self.subgroups + number // self.heads)
            vectors = reader.read(its_token, its_first_head + number % self.heads)
            with when(first + at_once <= count or number < count):
                for at, vector in zip(reader.features, vectors, strict=True):
                    queries.store(number * size + at, vector * (problem.scale * elementary.LOG2_E))
        counts = self.heads, self.heads, self.heads * 2 * own_words, len(rows), len(rows)
        start = [constant(NO_SCORE, F32)] * self.heads + [constant(0, F32)] * (counts[1] + counts[2])
        steps = (ceil_div(needed, _TILE) + (self.splits - 1) - split) // self.splits
        peaks, totals, sums, *_ = parted(loop(steps, add_tile, start + fetched))
        # Spare subgroups help to copy the tiles and meet every barrier, but have no result.
        sets = k.tokens * self.sets(problem)
        is_wanted = (isinstance(sets, int) and sets % self.subgroups == 0) or own_set < sets
        for head in heads:
            total = lanes.all_reduce(("total", head), Value.__add__, totals[head])
            weighted = from_lanes(sums[head :: self.heads])
            with when(is_wanted):
                self._store(k, problem, token * problem.queries.count + first_head + head, weighted, peaks[head], total)

    def _store(self, k: Builder, problem: Attention, head: Value, sums: Value, peak: Value, total: Value) -> None:
        result, lane, size = k.bind("result", F32, self.result_lanes), k.thread % SUBGROUP, problem.queries.size
        if (joined := self.joined(problem)) is None:
            return result.store(head * size + lane * sums.type.lanes, sums * (1.0 / total))
        record = (head * self.splits + k.group_x // problem.key_heads) * joined.record_words
        for first in range(0, sums.type.lanes, 4):
            result.store(record + lane * sums.type.lanes + first, from_lanes(sums.lanes()[first : first + 4]))
        with when(lane.equals(0)):
            result.store(record + size, from_lanes([peak, total, total, total]))
