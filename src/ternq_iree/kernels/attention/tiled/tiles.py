"""Heads in shared memory, and the loaders that bring each step's keys and values there."""

import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import ClassVar

from ternq_iree.core.kv_cache import CacheLayout
from ternq_iree.kernels.attention.cache import KEYS, PIECE, SIDES, VALUES, GpuCache
from ternq_iree.kernels.attention.causal import Attention
from ternq_iree.kernels.isa import cuda_isa
from ternq_iree.kernels.lang.builder import Buffer, Builder, barrier, when
from ternq_iree.kernels.lang.values import I32, Index, Value, as_value, constant, minimum, select

_EXPONENTS, _LOWEST_EXPONENTS, _SIGNS, _NANS = (half * 0x10001 for half in (0x7C00, 0x0400, 0x8000, 0x7E00))


@dataclass(frozen=True)
class Tile:
    """float16 `[rows, size]` from word `start` on. Rows are padded, so that eight of them fall in different banks."""

    shared: Buffer
    start: Index
    rows: int
    size: int

    ALIGNMENT: ClassVar[int] = 4  # words

    @staticmethod
    def pitch(size: int) -> int:
        return size // 2 + 4

    def at(self, row: Index, piece: Index = 0) -> Value:
        return as_value(row * self.pitch(self.size) + piece * 4 + self.start)


class SwizzledTile(Tile):
    """As `wgmma` reads it: all rows of 64 features, then of the next 64, with a row's pieces shuffled by its number."""

    ALIGNMENT = 256
    BLOCK_WORDS = 32

    @staticmethod
    def pitch(size: int) -> int:
        return size // 2

    def at(self, row: Index, piece: Index = 0) -> Value:
        row, piece = as_value(row), as_value(piece)
        octets, low = divmod(row.addend, 8)  # kept apart, so that they fold into the address
        row = row.base + low
        return (piece // 8 * self.rows + row + octets * 8) * self.BLOCK_WORDS + (piece ^ row) % 8 * 4 + self.start


@dataclass(frozen=True)
class Steps:
    """The tiles of the cache that a workgroup takes."""

    count: Value
    positions: int  # of each
    first: Callable[[Index], Value]  # position of a step
    needed: Value  # positions: those from here on may hold anything
    step_of: Callable[[Value], Value]  # a position that one of them holds


class Loader:
    """Each thread carries its pieces of the next step in registers. It works on any GPU."""

    def __init__(self, k: Builder, problem: Attention, steps: Steps, first_tile: Tile, stages: int):
        self._k, self._problem, self._steps, self._first_tile, self._stages = k, problem, steps, first_tile, stages
        self._cache, pieces = GpuCache(k, problem.cache), problem.queries.pieces
        self._piece, self._own_row, self._rows_at_once = k.thread % pieces, k.thread // pieces, k.threads // pieces

    @staticmethod
    def words(cache: CacheLayout, tile_words: int, positions: int, stages: int) -> int:
        return len(SIDES) * tile_words

    def start(self) -> list[Value]:
        """Gives what the loop must carry."""
        return self._fetch(0)

    def acquire(self, step: Index, carried: list[Value], is_masked: Value) -> tuple[Tile, Tile, list[Value]]:
        """The step's keys and values, and what to carry on. All threads call, when done with the step before."""
        barrier()
        fetched = iter(carried)
        for row in self._own_rows():
            for side in SIDES:
                self._store(self._tile(side), row, self._cache.halves(next(fetched), self._piece))
        carried = self._fetch(step + 1)
        return *self._published(self._tile(KEYS), self._tile(VALUES), is_masked), carried

    def _fetch(self, step: Index) -> list[Value]:
        cache, steps = self._cache, self._steps
        rows = [self._own_row + first for first in range(0, steps.positions, self._rows_at_once)]
        positions = [minimum(steps.first(step) + row, steps.needed - 1) for row in rows]
        numbers = [self._problem.cache_row(self._k, side, position) for position in positions for side in SIDES]
        return [cache.fetch(cache.buffer, number * cache.row_words, self._piece) for number in numbers]

    def _tile(self, number: Index) -> Tile:
        like = self._first_tile
        return type(like)(like.shared, like.start + number * (like.rows * like.pitch(like.size)), like.rows, like.size)

    def _own_rows(self) -> Iterator[Value]:
        """The code that takes each runs only if the row is within the tile."""
        for first in range(0, self._steps.positions, self._rows_at_once):
            row = self._own_row + first
            with when(first + self._rows_at_once <= self._steps.positions or row < self._steps.positions):
                yield row

    def _store(self, tile: Tile, row: Value, words: Value) -> None:
        tile.shared.store(tile.at(row, self._piece), words)

    def _published(self, keys: Tile, values: Tile, is_masked: Value) -> tuple[Tile, Tile]:
        if self._problem.tokens != 1:
            with when(is_masked):
                self._move_faults_to_keys(keys, values)
        if isinstance(keys, SwizzledTile):
            cuda_isa.publish_to_wgmma()
        barrier()
        return keys, values

    def _move_faults_to_keys(self, keys: Tile, values: Tile) -> None:
        """A matrix unit multiplies a hidden value by zero, which gives NaN if it is not finite. A hidden score is
        replaced whatever it is. So such a value becomes zero and its key NaN, which only tokens that see it get."""
        for row in self._own_rows():
            words = values.shared.load(values.at(row, self._piece), 4).lanes()
            carries = functools.reduce(Value.__or__, ((word & _EXPONENTS) + _LOWEST_EXPONENTS for word in words))
            with when(carries & _SIGNS >= 1):
                self._store(values, row, constant(0, I32 * 4))
                self._store(keys, row, constant(_NANS, I32 * 4))


class AsyncLoader(Loader):
    """CUDA's asynchronous copies fill a ring of stages. Those of an int8 cache follow the tiles that they expand to."""

    @staticmethod
    def words(cache: CacheLayout, tile_words: int, positions: int, stages: int) -> int:
        if cache.is_int8:
            return len(SIDES) * (tile_words + stages * positions * cache.row_bytes // 4)
        return len(SIDES) * stages * tile_words

    def start(self, first_new: Value | None = None) -> list[Value]:
        """With `first_new`, these copies leave out the tokens' own rows, for `store_new_row` to fill."""
        for step in range(self._stages - 1):
            self._start_copies(step, first_new)
        return []

    def store_new_row(self, position: Value, encoded: list[list[Value]], is_written: Value) -> None:
        """Later steps' copies find it in the cache."""
        cache, shared, piece = self._cache, self._first_tile.shared, self._piece
        step, row = self._steps.step_of(position), position % self._steps.positions
        with when((step < self._stages - 1) & (position < self._steps.needed)):
            for side in SIDES:
                start = self._stage(step, side).at(row)
                if self._problem.cache.is_int8:
                    start = row * cache.row_words + self._packed_stage(step, side)
                with when(is_written):
                    cache.store(shared, start, piece, encoded[side])
                with when(is_written.equals(0) & (piece * 4 < cache.row_words)):
                    kept = self._problem.cache_row(self._k, side, position) * cache.row_words
                    shared.store(start + piece * 4, cache.buffer.load(kept + piece * 4, 4))

    def acquire(self, step: Index, carried: list[Value], is_masked: Value) -> tuple[Tile, Tile, list[Value]]:
        cuda_isa.await_copies(self._stages - 2)
        if not self._problem.cache.is_int8:
            tiles = self._published(self._stage(step, KEYS), self._stage(step, VALUES), is_masked)
            self._start_copies(step + (self._stages - 1))
            return *tiles, []
        barrier()
        self._start_copies(step + (self._stages - 1))
        for row in self._own_rows():
            for side in SIDES:
                start = self._packed_stage(step, side) + row * self._cache.row_words
                fetched = self._cache.fetch(self._first_tile.shared, start, self._piece)
                self._store(self._tile(side), row, self._cache.halves(fetched, self._piece))
        return *self._published(self._tile(KEYS), self._tile(VALUES), is_masked), []

    def _stage(self, step: Index, side: int) -> Tile:
        return self._tile(step % self._stages * len(SIDES) + side)

    def _packed_stage(self, step: Index, side: int) -> Index:
        words = self._steps.positions * self._cache.row_words
        return self._tile(len(SIDES)).start + (step % self._stages * len(SIDES) + side) * words

    def _start_copies(self, step: Index, first_new: Value | None = None) -> None:
        """A tile's rows are neighbours in the cache. What is not needed is not read, and arrives as zeros."""
        k, steps, shared, row_words = self._k, self._steps, self._first_tile.shared, self._cache.row_words
        with when(as_value(step) < steps.count):
            first, all_words = steps.first(step), steps.positions * row_words
            needed_words = minimum(steps.needed - first, steps.positions) * row_words
            starts = [self._problem.cache_row(k, side, first) * row_words + k.thread * 4 for side in SIDES]
            for turn, offset in enumerate(range(0, all_words, 4 * k.threads)):
                word = k.thread * 4 + offset
                size = select(word < needed_words, 2 * PIECE, 0)
                is_copied = offset + 4 * k.threads <= all_words or word < all_words
                if first_new is not None:
                    is_old = (first - first_new + word // row_words >= k.tokens) | (word >= needed_words)
                    is_copied = is_old & is_copied
                with when(is_copied):
                    for side in SIDES:
                        if self._problem.cache.is_int8:
                            target = self._packed_stage(step, side) + word
                        else:
                            target = self._stage(step, side).at(self._own_row + turn * self._rows_at_once, self._piece)
                        source = self._cache.buffer.address(starts[side]) + 4 * offset
                        cuda_isa.copy_async(cuda_isa.shared_address(shared, target), source, size)
        cuda_isa.commit_copies()
