"""The largest of each row, in order. Ties go to the lower index, and NaN is the largest of all.

Floats become unsigned keys that order in the same way. A CPU scans a row. On a GPU each workgroup merges the sorted
runs of a span in pairs and keeps their best, and further dispatches do the same to what is left. `sieve` is faster
where it fits.
"""

import dataclasses
import functools
from collections.abc import Callable
from dataclasses import dataclass

from ternq_iree.core.devices import Device
from ternq_iree.core.limits import MOST_TOP_K
from ternq_iree.kernels.lang import floats
from ternq_iree.kernels.lang.builder import Buffer, Builder, Kernel, barrier, loop, loop_while, repeat, when
from ternq_iree.kernels.lang.signature import KernelSignature
from ternq_iree.kernels.lang.values import Index, Value, as_value, ceil_div, maximum, minimum, select

_SPAN = 4 * MOST_TOP_K
_GLANCE = 32  # entries that a CPU passes over at once, if none is among the best so far
_SIGN = 1 << 31
_NO_ID = 0x7FFFFFFF


def ordered_key(bits: Value) -> Value:
    """Of a float32. It is never 0."""
    magnitude = bits & floats.MAGNITUDE
    key = select(bits >= _SIGN, _SIGN - magnitude, magnitude | _SIGN)
    return select(magnitude >= floats.INFINITY + 1, -1, key)


@dataclass(frozen=True)
class TopK:
    """From float32 `[rows, length]`, or from an earlier round's keys and ids, to values or keys, and ids."""

    rows: int | None
    length: int
    count: int
    is_first: bool = True
    total_order: bool = False  # IEEE's, as in `lax.top_k`: -0 is below 0, and a NaN with a sign below all

    @property
    def name(self) -> str:
        return f"top_{self.count}_of_{self.length}"

    def groups(self, device: Device) -> int:
        return 1 if device.is_cpu else ceil_div(self.length, self._span)

    def next_round(self, device: Device) -> "TopK | None":
        left = self.groups(device) * self.count
        return dataclasses.replace(self, length=left, is_first=False) if left > self.count else None

    def kernel(self, device: Device) -> Kernel:
        return Kernel(
            self.name,
            KernelSignature(("x",) if self.is_first else ("keys", "ids"), ("top_keys", "top_ids")),
            self.rows,
            lambda rows: (self.groups(device), rows),
            self._scan if device.is_cpu else self._merge,
            1 if device.is_cpu else min(device.max_threads, ceil_div(self._span, 64) * 32),
        )

    @property
    def _run(self) -> int:
        """So many entries in a row are sorted already."""
        return 1 if self.is_first else self.count

    @property
    def _span(self) -> int:
        """A power of two of runs."""
        levels = min((_SPAN // self._run).bit_length() - 1, (self.length // self._run - 1).bit_length())
        return self._run << levels

    def entry(self, k: Builder, index: Index, lanes: int = 0) -> tuple[Value, Value]:
        source = k.bind("x" if self.is_first else "keys")
        at = k.group_y * self.length + index
        bits = source.load(at, lanes)
        if not self.is_first:
            return bits, k.bind("ids").load(at)
        if self.total_order:  # a key of 0 would mean no element
            return maximum(select(bits >= _SIGN, bits ^ -1, bits | _SIGN), 1), as_value(index)
        return ordered_key(bits), as_value(index)

    def write(self, k: Builder, rank: Index, key: Value, id: Value, is_last: bool = False) -> None:
        groups = 1 if is_last else self.groups(k.device)
        at = (k.group_y * groups + k.group_x) * self.count + rank
        if groups == 1:
            key = select(key >= _SIGN, key ^ _SIGN, key ^ -1 if self.total_order else _SIGN - key | _SIGN)
        k.bind("top_keys").store(at, key)
        k.bind("top_ids").store(at, id)

    def _scan(self, k: Builder) -> None:
        keys, ids = k.scratch(self.count + 1), k.scratch(self.count + 1)  # from 1 on, under a key that none passes
        loop(self.count + 1, lambda rank, _: keys.store(rank, select(as_value(rank).equals(0), -1, 0)))

        def make_room(place: list[Value]) -> list[Value]:
            for buffer in (keys, ids):
                buffer.store(place[0], buffer.load(place[0] - 1))
            return [place[0] - 1]

        def consider(index: Index) -> None:
            key, id = self.entry(k, index)
            with when(keys.load(self.count) < key):
                [place] = loop_while(lambda at: keys.load(at[0] - 1) < key, make_room, [as_value(self.count)])
                keys.store(place, key)
                ids.store(place, id)

        def glance(number: Index) -> None:
            with when(keys.load(self.count) < self.entry(k, number * _GLANCE, _GLANCE)[0].reduce("MAXUI")):
                repeat(_GLANCE, lambda step: consider(number * _GLANCE + step))

        repeat(self.length // _GLANCE, glance)
        repeat(self.length % _GLANCE, lambda step: consider(self.length // _GLANCE * _GLANCE + step))
        loop(self.count, lambda rank, _: self.write(k, rank, keys.load(rank + 1), ids.load(rank + 1)))

    def _merge(self, k: Builder) -> None:
        """An entry's new place is its own rank plus its rank in the other run, so a level takes one barrier."""
        given, merged = ((k.scratch(self._span), k.scratch(self._span)) for _ in range(2))

        def fetch(place: Value) -> None:
            index = k.group_x * self._span + place
            key, id = self.entry(k, minimum(index, self.length - 1))
            given[0].store(place, select(index < self.length, key, 0))
            given[1].store(place, select(index < self.length, id, _NO_ID))

        _each(k, self._span, fetch)
        run, runs = self._run, self._span // self._run
        while runs > 1:
            barrier()
            longer = min(2 * run, self.count)
            _each(k, runs * run, functools.partial(_place_entry, given, merged, run, longer))
            given, merged, run, runs = merged, given, longer, runs // 2
        barrier()
        _each(k, self.count, lambda rank: self.write(k, rank, given[0].load(rank), given[1].load(rank)))


def _each(k: Builder, count: int, action: Callable[[Value], None]) -> None:
    def step(number: Index, _: list[Value]) -> None:
        place = k.thread + number * k.threads
        with when(place < count if count % k.threads else True):
            action(place)

    loop(ceil_div(count, k.threads), step, unroll=count <= 2 * k.threads)


def _place_entry(
    given: tuple[Buffer, Buffer], merged: tuple[Buffer, Buffer], run: int, longer: int, place: Value
) -> None:
    """Of equal keys the first run's come first, and it has the lower ids."""
    (keys, ids), number = given, place // run
    key, other_run, is_second, ahead = keys.load(place), (number ^ 1) * run, (number & 1).equals(1), as_value(0)
    for bit in reversed(range(run.bit_length())):
        probe = minimum(ahead + (1 << bit), run)
        other = keys.load(other_run + probe - 1)
        ahead = select((key < other) | is_second & key.equals(other), probe, ahead)
    with when((rank := place % run + ahead) < longer):
        for buffer, value in zip(merged, (key, ids.load(place)), strict=True):
            buffer.store((number >> 1) * longer + rank, value)
