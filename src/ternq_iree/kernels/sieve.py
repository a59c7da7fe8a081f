"""The best few of a long row, in two dispatches of a GPU.

The best k numbers lie in the k cells with the best maxima. So the first dispatch finds each cell's maximum, and in the
second a workgroup takes the best k cells of its row, and then the best k of their numbers.
"""

import functools
from dataclasses import dataclass
from typing import NamedTuple

from ternq_iree.core.devices import Device
from ternq_iree.kernels.lang.builder import Builder, Kernel, barrier, loop, repeat, when
from ternq_iree.kernels.lang.signature import KernelSignature
from ternq_iree.kernels.lang.values import Index, Value, as_value, ceil_div, maximum, minimum, select
from ternq_iree.kernels.top_k import TopK

_CELL = 32
_CELL_THREADS = 64
_MOST_THREADS = 256
_MOST_ENTRIES = 32  # of a thread
_GROUPS = 128  # with at least twice k of them, about 1.4 k entries pass the bound
_AT_ONCE = 16  # neighbours that a thread reads from shared memory


class _Entry(NamedTuple):
    """Ids differ, so no two entries tie. A key of 0 is padding."""

    key: Value
    id: Value

    def beats(self, other: "_Entry") -> Value:
        return (other.key < self.key) | other.key.equals(self.key) & (self.id < other.id)

    def or_better(self, other: "_Entry") -> "_Entry":
        wins = self.beats(other)
        return _Entry(select(wins, self.key, other.key), select(wins, self.id, other.id))


class _List:
    """Entries in shared memory."""

    def __init__(self, k: Builder, size: int):
        self._keys, self._ids = k.scratch(size), k.scratch(size)

    def load(self, at: Index) -> _Entry:
        return _Entry(self._keys.load(at), self._ids.load(at))

    def store(self, at: Index, entry: _Entry) -> None:
        self._keys.store(at, entry.key)
        self._ids.store(at, entry.id)

    def rank(self, entry: _Entry, length: Index) -> Value:
        """Among the first `length`, and padding up to a multiple of `_AT_ONCE`."""

        def count(step: Index, ahead: list[Value]) -> list[Value]:
            for at in (step * _AT_ONCE + quad for quad in range(0, _AT_ONCE, 4)):
                others = map(_Entry, self._keys.load(at, 4).lanes(), self._ids.load(at, 4).lanes())
                ahead = [sum((select(other.beats(entry), 1, 0) for other in others), ahead[0])]
            return ahead

        return loop(ceil_div(length, _AT_ONCE), count, [as_value(0)])[0]


@dataclass(frozen=True)
class CellMaxima:
    """The keys `[rows, cells]`."""

    top: TopK

    @property
    def cells(self) -> int:
        return ceil_div(self.top.length, _CELL)

    def kernel(self, device: Device) -> Kernel:
        name, width = f"maxima_of_{self.top.length}", ceil_div(self.cells, _CELL_THREADS)
        signature = KernelSignature(("x",), ("maxima",))
        return Kernel(name, signature, self.top.rows, lambda rows: (width, rows), self._emit, _CELL_THREADS)

    def _emit(self, k: Builder) -> None:
        """Threads load neighbouring numbers, and then each takes a cell. The row's last number fills its cell."""
        pitch, first = _CELL + 1, k.group_x * _CELL_THREADS
        shared, steps = k.scratch(_CELL_THREADS * pitch), range(0, _CELL * _CELL_THREADS, _CELL_THREADS)
        keys = [self.top.entry(k, minimum(first * _CELL + k.thread + step, self.top.length - 1))[0] for step in steps]
        own = k.thread // _CELL * pitch + k.thread % _CELL
        for step, key in zip(steps, keys, strict=True):
            shared.store(own + step // _CELL * pitch, key)
        barrier()
        best = functools.reduce(maximum, (shared.load(k.thread * pitch + at) for at in range(_CELL)))
        with when((cell := first + k.thread) < self.cells):
            k.bind("maxima").store(k.group_y * self.cells + cell, best)


@dataclass(frozen=True)
class Sieve:
    """From x and its `CellMaxima` to values and ids."""

    top: TopK

    def suits(self, device: Device) -> bool:
        if device.is_cpu or self.top.groups(device) == 1 or self.top.count > min(_GROUPS // 2, self._cells):
            return False
        threads = self._threads(device)
        words = 2 * self._most_survivors(threads) + 4 * threads
        return self._cells <= _MOST_ENTRIES * threads and 4 * words <= device.shared_bytes

    def kernel(self, device: Device) -> Kernel:
        name, signature = self.top.name, KernelSignature(("x", "maxima"), ("top_keys", "top_ids"))
        return Kernel(name, signature, self.top.rows, lambda rows: (1, rows), self._emit, self._threads(device))

    @property
    def _cells(self) -> int:
        return CellMaxima(self.top).cells

    @staticmethod
    def _threads(device: Device) -> int:
        return min(device.max_threads, _MOST_THREADS)

    def _most_survivors(self, threads: int) -> int:
        """All the entries of k groups, and padding. The groups' own best take that place first."""
        entries = ceil_div(max(self._cells, self.top.count * _CELL), threads) * threads
        return max(self.top.count * entries // _GROUPS + _AT_ONCE, threads)

    def _emit(self, k: Builder) -> None:
        top, cells, maxima = self.top, self._cells, k.bind("maxima")
        selection = _Selection(k, top.count, self._most_survivors(k.threads))

        def cell(at: Value) -> _Entry:
            return _Entry(select(at < cells, maxima.load(k.group_y * cells + minimum(at, cells - 1)), 0), at)

        def number(at: Value) -> _Entry:
            index = best.load(minimum(at // _CELL, top.count - 1)).id * _CELL + at % _CELL
            is_real = (at < top.count * _CELL) & (index < top.length)
            key, _ = top.entry(k, minimum(index, top.length - 1))
            return _Entry(select(is_real, key, 0), select(is_real, index, at + top.length))

        best = selection.best_of([cell(k.thread + first) for first in range(0, cells, k.threads)])
        best = selection.best_of([number(k.thread + first) for first in range(0, top.count * _CELL, k.threads)])
        with when(k.thread < top.count):
            top.write(k, k.thread, *best.load(k.thread), is_last=True)


class _Selection:
    """Threads form groups. The k-th best of the groups' best is a bound, and the few that reach it are ranked."""

    def __init__(self, k: Builder, count: int, capacity: int):
        self._k, self._count = k, count
        self._listed, self._best, self._bound = _List(k, capacity), _List(k, count), _List(k, 1)
        self._counts, self._totals = k.scratch(k.threads), k.scratch(k.threads // _AT_ONCE)

    def best_of(self, own: list[_Entry]) -> _List:
        """Of all threads' entries, in order."""
        thread, listed, bound = self._k.thread, self._listed, self._bound_of(own)
        survives = [bound.beats(entry) ^ 1 for entry in own]
        place, total = self._sum_before(functools.reduce(Value.__add__, (select(each, 1, 0) for each in survives)))
        for entry, condition in zip(own, survives, strict=True):
            with when(condition):
                listed.store(place, entry)
            place += select(condition, 1, 0)
        with when(thread < _AT_ONCE):
            listed.store(total + thread, _Entry(as_value(0), as_value(-1)))
        barrier()

        def place_survivor(step: Index) -> None:
            entry = listed.load(thread + step * self._k.threads)
            with when((rank := listed.rank(entry, total)) < self._count):
                self._best.store(rank, entry)

        repeat(ceil_div(total - thread, self._k.threads), place_survivor)
        barrier()
        return self._best

    def _bound_of(self, own: list[_Entry]) -> _Entry:
        thread, listed = self._k.thread, self._listed
        listed.store(thread, functools.reduce(_Entry.or_better, own))
        barrier()
        if others := range(_GROUPS, self._k.threads, _GROUPS):
            with when(thread < _GROUPS):
                members = (listed.load(thread + other) for other in (0, *others))
                listed.store(thread, functools.reduce(_Entry.or_better, members))
            barrier()
        with when(thread < _GROUPS), when(listed.rank(entry := listed.load(thread), _GROUPS).equals(self._count - 1)):
            self._bound.store(0, entry)
        barrier()
        return self._bound.load(0)

    def _sum_before(self, count: Value) -> tuple[Value, Value]:
        """Of the earlier threads' counts, and of all."""
        thread = self._k.thread

        def sums(numbers: list[Value], own: Value) -> tuple[Value, Value]:
            earlier = (select(own >= at + 1, number, 0) for at, number in enumerate(numbers))
            return functools.reduce(Value.__add__, earlier), functools.reduce(Value.__add__, numbers)

        self._counts.store(thread, count)
        barrier()
        run, own = thread // _AT_ONCE, thread % _AT_ONCE
        quads = (self._counts.load(run * _AT_ONCE + at, 4) for at in range(0, _AT_ONCE, 4))
        in_run, of_run = sums([number for quad in quads for number in quad.lanes()], own)
        with when(own.equals(0)):
            self._totals.store(run, of_run)
        barrier()
        quads = (self._totals.load(at, 4) for at in range(0, self._totals.size, 4))
        before_run, total = sums([number for quad in quads for number in quad.lanes()], run)
        return before_run + in_run, total
