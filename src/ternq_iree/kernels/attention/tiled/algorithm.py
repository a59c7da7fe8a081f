"""Attention over tiles of the cache, with an online softmax on the fragments of a `Unit`.

A row is one query head of one token, and a workgroup takes neighbouring rows of one key head. Its subgroups are a grid:
`row_groups` of them have different rows, and `parts` of them different positions of each tile. A split takes every
`splits`-th tile, up to the last that one of its rows sees. Scores are binary logarithms.
"""

import functools
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

from ternq_iree.core.devices import Device
from ternq_iree.kernels.attention.causal import Attention, AttentionSchedule
from ternq_iree.kernels.attention.heads import HeadReader
from ternq_iree.kernels.attention.new_rows import NewRows, with_writer
from ternq_iree.kernels.attention.sequences import NO_SCORE
from ternq_iree.kernels.attention.tiled.tiles import AsyncLoader, Loader, Steps, SwizzledTile, Tile
from ternq_iree.kernels.attention.tiled.unit import Share, Unit
from ternq_iree.kernels.isa import cuda_isa
from ternq_iree.kernels.lang import elementary, floats
from ternq_iree.kernels.lang.builder import Builder, Kernel, barrier, either, loop, repeat, when
from ternq_iree.kernels.lang.fragment import Fragment
from ternq_iree.kernels.lang.values import (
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
    select,
)
from ternq_iree.kernels.prologue.sources import Joined

_QUERY_EXPONENT = 13  # of a head's largest feature in float16. A power of two brings it there, so nothing overflows
_LEAST_FACTOR_EXPONENT = -24  # so that NO_SCORE over that power of two is finite
_WEIGHT_EXPONENT = 7.0  # of the largest weight, so that small ones stay clear of float16's subnormals
_SUMMARY_WORDS = 8  # after a part's sums of a row: its offset and total, and padding that spreads rows over the banks


class _Memory(NamedTuple):
    """In words, from the loader's first."""

    scratch: int
    queries: int
    end: int


@dataclass(frozen=True)
class TiledAttention(AttentionSchedule):
    lanes: int  # of a subgroup
    rows: int  # likewise
    shuffles: int  # 1 where `Collective` needs no shared memory
    row_groups: int
    parts: int
    positions: int  # of a tile
    stages: int  # of asynchronous copies. With 1, tiles pass through registers
    splits: int
    helpers: int = 0  # further subgroups, which share all the work but the products

    unit: ClassVar[type[Unit]]

    @property
    def threads(self) -> int:
        return (self.row_groups * self.parts + self.helpers) * self.lanes

    @property
    def subgroup(self) -> int:
        return self.lanes

    @property
    def loader(self) -> type[Loader]:
        return AsyncLoader if self.stages > 1 else Loader

    def joined(self, problem: Attention) -> Joined | None:
        return Joined(problem.queries.size, self.splits) if self.splits > 1 else None

    def is_idle(self, k: Builder, problem: Attention) -> Value | None:
        return problem.is_past_the_end(k, self.positions) if self.splits > 1 and problem.is_decoding else None

    def grid(self, problem: Attention, tokens: Index) -> tuple[Index, Index]:
        return problem.key_heads * self.splits, ceil_div(tokens * problem.heads_per_key, self.row_groups * self.rows)

    def memory(self, problem: Attention) -> _Memory:
        """Where the loader starts after the queries are in registers, it takes their place. So do the parts' sums."""
        size, pitch = problem.queries.size, self.unit.tile.pitch(problem.queries.size)
        scratch = self.loader.words(problem.cache, self.positions * pitch, self.positions, self.stages)
        after = scratch + self.row_groups * self.unit.scratch_words(self.rows, self.positions)
        queries = 0 if self.stages == 1 and self.unit.holds_queries(size) else after
        handed_over = (self.parts > 1) * self.parts * self.row_groups * self.rows * (size + _SUMMARY_WORDS)
        end = max(after, handed_over, queries + self.row_groups * self.rows * self.unit.terms * pitch)
        return _Memory(scratch, queries, end + self.unit.tile.ALIGNMENT - Tile.ALIGNMENT)

    def shared_bytes(self, problem: Attention) -> int:
        by_row, reductions = 2 * self.row_groups * self.rows, 0 if self.shuffles else 4 * self.threads
        return 4 * (self.memory(problem).end + by_row + reductions)

    def writes_beside_copies(self, problem: Attention) -> bool:
        """Whether a sequence's new rows are computed while the old ones are on their way, and not before."""
        return problem.writer is not None and problem.is_causal and self.stages > 1

    def new_rows(self, k: Builder, problem: Attention) -> NewRows:
        return NewRows(k, problem, self.positions, self.splits, self.grid(problem, problem.tokens or 1)[1])

    def kernel(self, problem: Attention, device: Device) -> Kernel:
        def first(k: Builder) -> None:
            if self.writes_beside_copies(problem):
                self.new_rows(k, problem).write_others()
            else:
                self.new_rows(k, problem).write_all(is_fenced=True)

        return with_writer(super().kernel(problem, device), problem, first)

    def emit(self, k: Builder, problem: Attention) -> None:
        _Workgroup(k, problem, self).emit()


class _Softmax(NamedTuple):
    """So far. A weight is `2 ** (score - offset)`."""

    offsets: list[Value]  # for each of the lane's rows
    totals: list[Value]  # likewise, of the lane's own weights
    sums: list[Value]  # of weighted values, as the unit holds them

    def flat(self) -> list[Value]:
        return [*self.offsets, *self.totals, *self.sums]

    def like(self, values: list[Value]) -> "_Softmax":
        rows = len(self.offsets)
        return _Softmax(values[:rows], values[rows : 2 * rows], values[2 * rows : 2 * rows + len(self.sums)])


class _Workgroup:
    def __init__(self, k: Builder, problem: Attention, schedule: TiledAttention):
        self._k, self._device, self._problem, self._schedule = k, k.device, problem, schedule
        self._rows, self._split = schedule.row_groups * schedule.rows, k.group_x // problem.key_heads
        self._real_rows = min(self._rows, (problem.tokens or self._rows) * problem.heads_per_key)  # at most
        # The last rows see the most, so they start first.
        self._first_row = (schedule.grid(problem, k.tokens)[1] - 1 - k.group_y) * self._rows
        self._start, self._factors = k.bind("start").load(0), k.scratch(self._rows, F32)

        memory, size, tile = schedule.memory(problem), problem.queries.size, schedule.unit.tile
        shared = k.scratch(memory.end, lanes=4)
        origin = (0 - cuda_isa.shared_address(shared) // 4) % tile.ALIGNMENT if tile is SwizzledTile else 0
        self._first_tile = tile(shared, origin, schedule.positions, size)
        subgroup, positions = schedule.unit.subgroup(k), schedule.positions // schedule.parts
        self._subgroup, self._part = subgroup, subgroup // schedule.row_groups
        self._multiplies = not schedule.helpers or self._part < schedule.parts
        self._share = Share(
            tile(shared, origin + memory.queries, self._rows * schedule.unit.terms, size),
            subgroup % schedule.row_groups,
            self._part * positions if schedule.parts > 1 else 0,
            positions,
            subgroup * schedule.unit.scratch_words(schedule.rows, positions) + memory.scratch,
        )
        self._unit = schedule.unit(k, self._share)
        rows, first = self._unit.layout.rows, self._share.row_group * schedule.rows
        self._own_rows = [first + rows.index(self._unit.lane, own) for own in range(len(rows.offsets))]

    def emit(self) -> None:
        schedule, unit, steps = self._schedule, self._unit, self._steps()
        loader = schedule.loader(self._k, self._problem, steps, self._first_tile, schedule.stages)
        in_flight = self._start_with_queries(loader)
        barrier()
        held = unit.queries() if unit.holds_queries(self._problem.queries.size) else None
        factors, seen_by_all = [self._factors.load(row) for row in self._own_rows], self._visible(0)
        rows = len(self._own_rows)
        empty = _Softmax([constant(NO_SCORE, F32)] * rows, [constant(0, F32)] * rows, unit.no_sums())

        def add_tile(step: Index, carried: list[Value]) -> list[Value]:
            first = steps.first(step)
            is_masked = seen_by_all < first + schedule.positions
            keys, values, in_flight = loader.acquire(step, carried[len(empty.flat()) :], is_masked)
            before = carried[: len(empty.flat())]

            def advanced() -> list[Value]:
                scores = unit.scores(held or unit.queries(), keys)
                masked = functools.partial(self._masked, scores, factors, first)
                registers = either(is_masked, scores.registers, masked, lambda: scores.registers)
                return self._advanced(empty.like(before), Fragment(scores.layout, registers), factors, values).flat()

            if isinstance(self._multiplies, bool):
                return advanced() + in_flight
            return either(self._multiplies, before, advanced, lambda: before) + in_flight

        softmax = empty.like(loop(steps.count, add_tile, empty.flat() + in_flight))
        if schedule.parts == 1:
            return self._store(softmax)
        barrier()
        with when(self._multiplies):
            self._hand_over(softmax)
        barrier()
        repeat(ceil_div(self._real_rows * self._problem.queries.size, 4 * self._k.threads), self._store_joined_parts)

    def _start_with_queries(self, loader: Loader) -> list[Value]:
        if not self._schedule.writes_beside_copies(self._problem):
            in_flight = loader.start()
            self._store_queries()
            return in_flight
        assert isinstance(loader, AsyncLoader)
        loader.start(first_new=self._start)
        self._store_queries()
        self._schedule.new_rows(self._k, self._problem).write_own(loader.store_new_row)
        return []

    def _steps(self) -> Steps:
        positions, splits, needed = self._schedule.positions, self._schedule.splits, self._visible(self._rows - 1)
        count = (ceil_div(needed, positions) + (splits - 1) - self._split) // splits

        def first(step: Index) -> Value:
            return (self._split + step * splits) * positions

        return Steps(count, positions, first, needed, lambda position: position // (positions * splits))

    def _place(self, row: Index) -> tuple[Value, Value]:
        """A row's token and head. One past the end gets the last one's, which are safe to read."""
        problem, each = self._problem, self._problem.heads_per_key
        number = minimum(self._first_row + row, self._k.tokens * each - 1)
        return number // each, self._k.group_x % problem.key_heads * each + number % each

    def _visible(self, row: Index) -> Value:
        return self._problem.visible(self._start, self._place(row)[0])

    def _store_queries(self) -> None:
        k, problem = self._k, self._problem
        reader, at_once = HeadReader(k, problem.queries), k.threads // problem.queries.pieces

        def store(first: Index, role: int) -> None:
            row = k.thread // problem.queries.pieces + first
            numbers = [
                n * (problem.scale * elementary.LOG2_E) for v in reader.read(*self._place(row)) for n in v.lanes()
            ]
            peak = reader.sharers.all_reduce(
                role, maximum, functools.reduce(maximum, map(floats.magnitude_bits, numbers))
            )
            exponent = maximum(peak >> 23, 127 + _QUERY_EXPONENT + _LEAST_FACTOR_EXPONENT) - _QUERY_EXPONENT
            factor, inverse = ((biased << 23).bitcast(F32) for biased in (exponent, 2 * 127 - exponent))
            with when(at_once <= self._rows or row < self._rows):
                self._unit.store_query(row, reader.piece, [number * inverse for number in numbers])
                with when(reader.piece.equals(0)):
                    self._factors.store(row, factor)

        def store_two(step: Index, _: list[Value]) -> None:
            """Each one's barrier keeps the other's reductions apart."""
            for role in range(min(2, ceil_div(self._real_rows, at_once))):
                first, lanes = (step * 2 + role) * at_once, self._schedule.lanes
                is_real = self._subgroup * lanes // problem.queries.pieces + first < self._real_rows
                with when(not self._schedule.shuffles or self._real_rows % (2 * at_once) == 0 or is_real):
                    store(first, role)

        loop(ceil_div(self._real_rows, 2 * at_once), store_two)

    def _masked(self, scores: Fragment, factors: list[Value], first: Value) -> list[Value]:
        columns, masked = scores.layout.columns, []
        own_first = first + self._share.first_position + columns.index(self._unit.lane)
        for row, registers, factor in zip(self._own_rows, scores.rows(), factors, strict=True):
            seen = self._visible(row) - own_first
            hidden = ((2 * 127 << 23) - factor.bitcast(I32)).bitcast(F32) * (2 * NO_SCORE)
            masked += [
                select(seen.signed_above(at), x, hidden) for at, x in zip(columns.offsets, registers, strict=True)
            ]
        return masked

    def _advanced(self, before: _Softmax, scores: Fragment, factors: list[Value], values: Tile) -> _Softmax:
        """A tile that a row does not see leaves its bits as they are, so they do not depend on the rows beside it."""
        device, by_row = self._device, scores.layout.by_row
        larger = functools.partial(elementary.larger_number, device)
        peaks = zip(scores.reduce_rows(device, larger), factors, before.offsets, strict=True)
        offsets = [larger(fma(peak, factor, -_WEIGHT_EXPONENT), earlier) for peak, factor, earlier in peaks]
        fades = [_fade(device, earlier, offset) for earlier, offset in zip(before.offsets, offsets, strict=True)]
        exponents = scores.map(fma, by_row(factors), by_row([0.0 - offset for offset in offsets]))
        weights = exponents.map(functools.partial(elementary.native_exp2, device))
        totals = list(map(fma, before.totals, fades, weights.reduce_own_columns(Value.__add__)))
        return _Softmax(offsets, totals, self._unit.add(before.sums, fades, weights, values))

    def _handed_over(self, part: Index, row: Value) -> Value:
        """The first word of a part's sums for a row."""
        return (row + part * self._rows) * (self._problem.queries.size + _SUMMARY_WORDS)

    def _hand_over(self, softmax: _Softmax) -> None:
        """For a unit whose lanes each have one row, with pairs of columns."""
        shared, results = self._first_tile.shared, self._unit.results(softmax.sums)
        columns, start = results.layout.columns, self._handed_over(self._part, self._own_rows[0])
        total, column = columns.combined(self._device, Value.__add__, softmax.totals[0]), columns.index(self._unit.lane)
        for first in range(0, len(results.registers), 2):
            pair = from_lanes(results.registers[first : first + 2])
            shared.store(start + column + columns.offsets[first], pair.bitcast(I32))
        with when(column.equals(0)):
            shared.store(start + self._problem.queries.size, from_lanes([softmax.offsets[0], total]).bitcast(I32))

    def _store_joined_parts(self, turn: Index) -> None:
        """A thread takes four features of a row."""
        k, shared, size = self._k, self._first_tile.shared, self._problem.queries.size
        number = k.thread + turn * k.threads
        row, feature = number // (size // 4), number % (size // 4) * 4
        with when((row < self._rows) & self._is_real(row)):
            starts = [self._handed_over(part, row) for part in range(self._schedule.parts)]
            summaries = [shared.load(start + size, 2).bitcast(F32) for start in starts]
            offset = functools.reduce(elementary.larger, (summary[0] for summary in summaries))
            total, sums = constant(0, F32), constant(0, F32 * 4)
            for start, summary in zip(starts, summaries, strict=True):
                fade = _fade(self._device, summary[0], offset)
                total, sums = (
                    fma(summary[1], fade, total),
                    fma(shared.load(start + feature, 4).bitcast(F32), fade, sums),
                )
            self._store_row(row, feature, {0: sums}, offset, total)

    def _store(self, softmax: _Softmax) -> None:
        results = self._unit.results(softmax.sums)
        columns = results.layout.columns
        run = 4 if columns.offsets[:4] == (0, 1, 2, 3) else 2
        for own, (row, numbers) in enumerate(zip(self._own_rows, results.rows(), strict=True)):
            total = columns.combined(self._device, Value.__add__, softmax.totals[own])
            runs = {columns.offsets[at]: from_lanes(numbers[at : at + run]) for at in range(0, len(numbers), run)}
            with when(self._is_real(row)):
                self._store_row(row, columns.index(self._unit.lane), runs, softmax.offsets[own], total)

    def _is_real(self, row: Value) -> Value:
        return self._first_row + row < self._k.tokens * self._problem.heads_per_key

    def _store_row(self, row: Value, column: Value, runs: dict[int, Value], offset: Value, total: Value) -> None:
        """`runs` are sums, by their distance from `column`."""
        problem, joined, (token, head) = self._problem, self._schedule.joined(self._problem), self._place(row)
        result, start = self._k.bind("result", F32, lanes=runs[0].type.lanes), token * problem.queries.count + head
        if joined is None:
            start, inverse = start * problem.queries.size, 1.0 / total
            runs = {distance: sums * inverse for distance, sums in runs.items()}
        else:
            start = (start * joined.splits + self._split) * joined.record_words
        for distance, sums in runs.items():
            result.store(start + column + distance, sums)
        if joined is not None:
            with when(column.equals(0)):
                result.store(start + problem.queries.size, from_lanes([offset, total, total, total]))


def _fade(device: Device, earlier: Value, offset: Value) -> Value:
    return select(offset.above(earlier), elementary.native_exp2(device, earlier - offset), 1.0)
