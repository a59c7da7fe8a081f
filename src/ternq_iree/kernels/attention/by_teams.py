"""Decoding on NVIDIA's GPUs without matrix instructions: large workgroups, so that few of them share a context."""

import functools
import itertools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

from ternq_iree.core.devices import Device
from ternq_iree.kernels.attention.cache import KEYS, PIECE, VALUES, GpuCache
from ternq_iree.kernels.attention.causal import Attention, BySets
from ternq_iree.kernels.attention.heads import HeadReader, warp_of
from ternq_iree.kernels.attention.new_rows import NewRows, with_writer
from ternq_iree.kernels.attention.sequences import NO_SCORE
from ternq_iree.kernels.isa import gpu_isa
from ternq_iree.kernels.lang import elementary, floats
from ternq_iree.kernels.lang.builder import Builder, Kernel, barrier, either, loop, when
from ternq_iree.kernels.lang.collectives import Collective
from ternq_iree.kernels.lang.values import F32, I32, Index, Value, ceil_div, constant, fma, from_lanes, minimum, select
from ternq_iree.kernels.matmul.portable.integer import MOST_JOINED_FLOATS
from ternq_iree.kernels.prologue.sources import Joined
from ternq_iree.kernels.schedule import INVARIANT_TOKENS

_WARP = 32
_WARPS, _TILES, _MOST_HEADS = 16, 4, 4  # which leave a thread just enough registers
_LONG_CONTEXT = 8192  # where it pays to have twice the splits, so that two heads share each load of the cache


@dataclass(frozen=True)
class TeamAttention(BySets):
    """A team is the threads that hold a head, with a piece each. It takes one position of each tile, straight from the
    cache, and has a softmax of its own until the end. A split takes every `splits`-th tile."""

    family = "team-attention"
    summary = "online softmaxes in float32, each in the registers of a few threads"

    warps: int
    tiles: int  # of a step
    splits: int

    @classmethod
    def refusal(cls, problem: Attention, device: Device) -> str | None:
        is_small = problem.is_decoding and problem.sequences <= INVARIANT_TOKENS
        return None if device.is_nvidia and is_small else "it needs NVIDIA's shuffles, and few sequences of few tokens"

    @classmethod
    def default(cls, problem: Attention, device: Device) -> Self:
        """A lone token has a workgroup for each query head and split. More tokens have larger sets of heads."""
        wanted = device.units // problem.queries.count
        if problem.context > _LONG_CONTEXT:
            wanted = max(wanted, min(2 * wanted, MOST_JOINED_FLOATS // (problem.queries.count * problem.queries.size)))
        splits = problem.splits(_WARPS * _WARP // problem.queries.pieces, 1, wanted * problem.key_heads)
        counts, singly = problem.head_counts(_MOST_HEADS), problem.sequences * problem.queries.count * splits
        fitting = (count for count in reversed(counts) if (problem.tokens or 1) * singly <= count * device.units)
        return cls(next(fitting, counts[0]), _WARPS, _TILES, splits)

    @property
    def threads(self) -> int:
        return self.warps * _WARP

    def positions(self, problem: Attention) -> int:
        """Of a tile."""
        return self.threads // problem.queries.pieces

    def shared_bytes(self, problem: Attention) -> int:
        size = problem.queries.size
        return 4 * (self.heads * (size + self.warps) + self.warps * (size + 1))

    def joined(self, problem: Attention) -> Joined | None:
        return Joined(problem.queries.size, self.splits) if self.splits > 1 else None

    def is_idle(self, k: Builder, problem: Attention) -> Value | None:
        return problem.is_past_the_end(k, self.positions(problem)) if self.splits > 1 else None

    def grid(self, problem: Attention, tokens: Index) -> tuple[Index, Index]:
        return problem.key_heads * self.splits, tokens * self.sets(problem)

    def kernel(self, problem: Attention, device: Device) -> Kernel:
        def write(k: Builder) -> None:
            height = self.grid(problem, problem.tokens or 1)[1]
            NewRows(k, problem, self.positions(problem), self.splits, height).write_all()

        return with_writer(super().kernel(problem, device), problem, write)

    def emit(self, k: Builder, problem: Attention) -> None:
        _Workgroup(k, problem, self).emit()


class _Workgroup:
    """A head's softmax so far is a list: its peak, its total, and the thread's piece of the weighted values."""

    def __init__(self, k: Builder, problem: Attention, schedule: TeamAttention):
        self._k, self._problem, self._schedule, self._cache = k, problem, schedule, GpuCache(k, problem.cache)
        self._reader, self._team = HeadReader(k, problem.queries), k.thread // problem.queries.pieces
        self._split, self._size = k.group_x // problem.key_heads, problem.queries.size
        self._token, self._first_head, self._visible = schedule.place(k, problem, k.group_y)

    def emit(self) -> None:
        schedule, words = self._schedule, 2 + PIECE
        first_fetched = self._fetch(KEYS, 0) + self._fetch(VALUES, 0)
        queries = self._queries()

        def add_step(step: Index, carried: list[Value]) -> list[Value]:
            keys, values = carried[: schedule.tiles], carried[schedule.tiles : 2 * schedule.tiles]
            softmaxes = [carried[first : first + words] for first in range(2 * schedule.tiles, len(carried), words)]
            scores = [self._scores(queries, key) for key in keys]
            keys = self._fetch(KEYS, step + 1)
            seen, rows = [position < self._visible for position in self._positions(step)], list(map(self._row, values))
            advanced = [
                self._advanced(softmax, own, seen, rows) for softmax, *own in zip(softmaxes, *scores, strict=True)
            ]
            return [*keys, *self._fetch(VALUES, step + 1), *itertools.chain(*advanced)]

        empty = [constant(NO_SCORE, F32), *[constant(0, F32)] * (words - 1)]
        tiles = ceil_div(self._visible, schedule.positions(self._problem))
        steps = ceil_div((tiles + (schedule.splits - 1) - self._split) // schedule.splits, schedule.tiles)
        done = loop(steps, add_step, first_fetched + empty * schedule.heads)[len(first_fetched) :]
        self._store([done[first : first + words] for first in range(0, len(done), words)])

    def _positions(self, step: Index) -> list[Value]:
        schedule = self._schedule
        tiles = [self._split + (step * schedule.tiles + tile) * schedule.splits for tile in range(schedule.tiles)]
        return [tile * schedule.positions(self._problem) + self._team for tile in tiles]

    def _fetch(self, side: int, step: Index) -> list[Value]:
        """Zeros for a position that the token does not see."""
        cache, zeros = self._cache, [constant(0, I32 * 4)]

        def fetch(position: Value) -> Value:
            start = self._problem.cache_row(self._k, side, position) * cache.row_words
            is_seen = position < self._visible
            return either(
                is_seen, zeros, lambda: [cache.fetch(cache.buffer, start, self._reader.piece)], lambda: zeros
            )[0]

        return list(map(fetch, self._positions(step)))

    def _row(self, fetched: Value) -> list[Value]:
        return floats.unpack_halves(self._k.device, self._cache.halves(fetched, self._reader.piece).lanes())

    def _queries(self) -> list[list[Value]]:
        """The first teams prepare a head each, for all."""
        k, reader, heads, size = self._k, self._reader, self._schedule.heads, self._size
        shared = k.scratch(heads * size, F32, 4)
        with when(warp_of(k) < ceil_div(heads * self._problem.queries.pieces, _WARP)):
            vectors = reader.read(self._token, self._first_head + minimum(self._team, heads - 1))
            with when(self._team < heads):
                for at, vector in zip(reader.features, vectors, strict=True):
                    shared.store(self._team * size + at, vector * (self._problem.scale * elementary.LOG2_E))
        barrier()
        return [
            [x for at in reader.features for x in shared.load(at + head * size, 4).lanes()] for head in range(heads)
        ]

    def _scores(self, queries: list[list[Value]], fetched: Value) -> list[Value]:
        key = self._row(fetched)
        return [self._reader.sharers.all_reduce("scores", Value.__add__, _dot(query, key)) for query in queries]

    def _advanced(
        self, softmax: list[Value], scores: list[Value], seen: list[Value], rows: list[list[Value]]
    ) -> list[Value]:
        device, (earlier, total, *sums) = self._k.device, softmax
        scores = [select(is_seen, score, NO_SCORE) for is_seen, score in zip(seen, scores, strict=True)]
        peak = functools.reduce(functools.partial(elementary.larger_number, device), scores, earlier)
        fade, *weights = (elementary.native_exp2(device, score - peak) for score in (earlier, *scores))
        weights = [select(is_seen, weight, 0.0) for is_seen, weight in zip(seen, weights, strict=True)]
        terms = [
            functools.reduce(Value.__add__, weights),
            *(_dot(weights, list(each)) for each in zip(*rows, strict=True)),
        ]
        return [peak, *(fma(before, fade, term) for before, term in zip((total, *sums), terms, strict=True))]

    def _store(self, softmaxes: list[list[Value]]) -> None:
        """Joins the teams' softmaxes: within a warp by shuffles, and then through shared memory."""
        k, warps, size, pieces = self._k, self._schedule.warps, self._size, self._problem.queries.pieces
        warp, lane, larger = k.thread // _WARP, k.thread % _WARP, functools.partial(elementary.larger_number, k.device)
        peaks, totals = k.scratch(len(softmaxes) * warps, F32), k.scratch(warps, F32)
        sums = k.scratch(warps * size, F32, 4)

        def across_teams(combine: Callable[[Value, Value], Value], own: Value) -> Value:
            for bit in range(pieces.bit_length() - 1, _WARP.bit_length() - 1):
                own = combine(own, gpu_isa.from_other_lane(k.device, own, 1 << bit))
            return own

        for head, softmax in enumerate(softmaxes):
            peak = across_teams(larger, softmax[0])
            with when(lane.equals(0)):
                peaks.store(warp + head * warps, peak)
        for head, (own_peak, *terms) in enumerate(softmaxes):
            barrier()
            peak = Collective(k, warps).all_reduce("peaks", larger, peaks.load(lane % warps + head * warps))
            fade = elementary.native_exp2(k.device, own_peak - peak)
            total, *weighted = (across_teams(Value.__add__, fma(term, fade, 0.0)) for term in terms)
            with when(lane < pieces):
                for first, at in enumerate(self._reader.features):
                    sums.store(warp * size + at, from_lanes(weighted[4 * first : 4 * first + 4]))
            with when(lane.equals(0)):
                totals.store(warp, total)
            barrier()
            with when(k.thread < size // 4):
                total = functools.reduce(Value.__add__, map(totals.load, range(warps)))
                quad = functools.reduce(Value.__add__, (sums.load(k.thread * 4 + n * size, 4) for n in range(warps)))
                self._store_quad(self._first_head + head, quad, peak, total)

    def _store_quad(self, head: Value, quad: Value, peak: Value, total: Value) -> None:
        k, joined = self._k, self._schedule.joined(self._problem)
        result, row = k.bind("result", F32, lanes=4), self._token * self._problem.queries.count + head
        if joined is None:
            return result.store(row * self._size + k.thread * 4, quad * (1.0 / total))
        record = (row * joined.splits + self._split) * joined.record_words
        result.store(record + k.thread * 4, quad)
        with when(k.thread.equals(0)):
            result.store(record + self._size, from_lanes([peak, total, total, total]))


def _dot(a: list[Value], b: list[Value]) -> Value:
    """Each step is fused, so no compiler has a choice that could differ between batches."""
    return functools.reduce(lambda total, pair: fma(pair[0], pair[1], total), zip(a, b, strict=True), constant(0, F32))
