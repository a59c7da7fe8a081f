"""Reductions over any axes, and products with a thin side.

Several lanes share each result: they take its summands in turn, and then combine their totals in a tree. A GPU's lanes
are threads, and a CPU's are slots on the stack, so that LLVM vectorizes any reducer without reordering anything. A
long reduction is split among workgroups, and a second dispatch combines their totals.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from ternq_iree.kernels.fusions.elements import Element, Slots, convert, element_of
from ternq_iree.kernels.fusions.fusion import GPU_THREADS, FusionKernel, Result, Workgroup, assumed_shape
from ternq_iree.kernels.fusions.lanes import across_lanes
from ternq_iree.kernels.fusions.positions import Position, Shape, divided, groups_of, product, unravel
from ternq_iree.kernels.fusions.scalars import from_words, in_words
from ternq_iree.kernels.fusions.shapes import Shapes
from ternq_iree.kernels.fusions.summands import Products, Reduced, Summands
from ternq_iree.kernels.fusions.sweeps import Rows, Sweep
from ternq_iree.kernels.lang.builder import loop, repeat, when
from ternq_iree.kernels.lang.values import Index, Value, as_value, ceil_div, minimum

_MOST_STEPS = 1024  # of one lane, which also bounds a float sum's error
_BUSY_THREADS = 32768  # enough to fill a GPU
_SYMBOLIC_SPLITS = 64
_CPU_COLUMNS = 256
_CPU_SUMMANDS = 16384  # of a workgroup


def power_of_two_below(number: int) -> int:
    return 1 << max(number, 1).bit_length() - 1


def total_of_lane(steps: Index, add: Callable[[list[Value], Index], list[Value]], start: list[Value]) -> list[Value]:
    def add_next(step: Index, words: list[Value]) -> list[Value]:
        return in_words(add(from_words(words, start), step))

    return from_words(loop(steps, add_next, in_words(start)), start)


@dataclass(frozen=True)
class Reduction(FusionKernel):
    partial_totals: int = 0  # for the second dispatch: how many the first left for each result

    name = "reduction"

    @functools.cached_property
    def _summands(self) -> Summands:
        op = self.fusion.root
        return Reduced(self.device, op) if op.name == "stablehlo.reduce" else Products(self.device, op)

    @property
    def _is_along_rows(self) -> bool:
        return self._summands.is_along_rows and not self.partial_totals

    def _count(self, shape_of: Any) -> Any:
        """Of one result's summands."""
        return self.partial_totals or product(self._summands.sizes(shape_of))

    def _kept(self, shape_of: Any) -> Shape:
        return shape_of(self.fusion.root.results[0])

    @functools.cached_property
    def _lanes(self) -> int:
        count, results = self._count(assumed_shape), product(self._kept(assumed_shape))
        if self.device.is_cpu:
            return 1 if not self._is_along_rows or count < 32 else 16 if count < 512 else 64
        if self._is_along_rows:
            return min(power_of_two_below(count // 4), GPU_THREADS)
        neighbours = min(power_of_two_below(2 * results - 1), 32)  # results that a subgroup reads together
        return 1 if results >= _BUSY_THREADS else min(power_of_two_below(count // 4), GPU_THREADS // neighbours)

    @functools.cached_property
    def splits(self) -> int:
        if self.partial_totals:
            return 1
        if min(self._summands.sizes(lambda value: value.type.shape), default=0) < 0:
            return 1 if self.device.is_cpu else _SYMBOLIC_SPLITS
        steps = ceil_div(self._count(assumed_shape), self._lanes)
        threads = product(self._kept(assumed_shape)) * self._lanes
        to_fill = 1 if self.device.is_cpu or steps <= 64 else min(steps // 16, _BUSY_THREADS // threads)
        return max(1, to_fill, ceil_div(steps, _MOST_STEPS))

    @property
    def previous(self) -> list[Element]:
        return self._summands.elements if self.partial_totals else []

    def results(self, shapes: Shapes) -> list[Result]:
        if self.splits == 1:
            return super().results(shapes)
        return [(element, [self.splits, *self._kept(shapes)]) for element in self._summands.elements]

    def groups(self, shapes: Shapes) -> Index:
        kept = self._kept(shapes)
        if not self.device.is_cpu:
            return groups_of(product(kept), GPU_THREADS // self._lanes) * self.splits
        if self._lanes > 1:
            return self._cpu_sweep(kept).groups * self.splits
        rows = Rows(kept, _CPU_COLUMNS)
        return rows.count * rows.runs * self.splits

    def _cpu_sweep(self, kept: Shape) -> Sweep:
        return Sweep(self.device, kept, max(1, _CPU_SUMMANDS // self._count(assumed_shape)))

    def emit(self, group: Workgroup) -> None:
        number, split = divided(group.number, self.splits)
        count = self._count(group.shapes)
        share = count if self.splits == 1 else groups_of(count, self.splits * self._lanes) * self._lanes
        first = 0 if self.splits == 1 else minimum(split * share, count)
        length = count if self.splits == 1 else minimum(count - first, share)
        results = product(self._kept(group.shapes))

        def add(totals: list[Value], result: Position, step: Index) -> list[Value]:
            if self.partial_totals:
                summands = [tensor.load(step * results + result.known_flat) for tensor in group.previous]
            else:
                summands = self._summands.read(group.reader(), result, first + step)
            return self._summands.combine(totals, summands)

        def store(result: Position, totals: list[Value]) -> None:
            for tensor, total, element, own in zip(
                group.results, totals, self._summands.elements, self.fusion.root.results, strict=True
            ):
                finished = convert(self.device, total, element, element_of(own)) if self.splits == 1 else total
                tensor.store(split * results + result.known_flat, finished)

        emit = self._on_gpu if not self.device.is_cpu else self._along_rows if self._lanes > 1 else self._down_columns
        emit(group, number, length, add, store)

    def _on_gpu(self, group: Workgroup, number: Value, length: Index, add: Callable, store: Callable) -> None:
        lanes, thread, kept = self._lanes, group.k.thread, self._kept(group.shapes)
        width = GPU_THREADS // lanes
        slot, lane = divided(thread, lanes) if self._is_along_rows else divided(thread, width)[::-1]
        flat = number * width + slot
        result = unravel(minimum(flat, product(kept) - 1), kept)  # spare threads must reach the barriers too
        is_even = isinstance(length, int) and length % lanes == 0  # a known count lets the loads overlap
        steps = length // lanes if is_even else groups_of(as_value(length) - lane, lanes)
        start = self._summands.start(group.reader())
        totals = total_of_lane(steps, lambda totals, step: add(totals, result, step * lanes + lane), start)
        totals = across_lanes(group.k, [self._summands], [totals], lanes, 1 if self._is_along_rows else width)
        with when((flat < product(kept)) & as_value(lane).equals(0)):
            store(result, totals)

    def _along_rows(self, group: Workgroup, number: Value, length: Index, add: Callable, store: Callable) -> None:
        lanes = self._lanes
        slots, start = Slots(group.k, lanes, self._summands.elements), self._summands.start(group.reader())
        whole, rest = divided(length, lanes)

        def reduce(result: Position, _: Index) -> None:
            def add_some(step: Index, count: Index) -> None:
                repeat(count, lambda lane: slots.store(lane, add(slots.load(lane), result, step * lanes + lane)))

            def halve(level: Index) -> None:
                half = as_value(lanes // 2) >> level
                repeat(half, lambda at: slots.store(at, self._summands.combine(slots.load(at), slots.load(at + half))))

            repeat(lanes, lambda lane: slots.store(lane, start))
            repeat(whole, lambda step: add_some(step, lanes))
            add_some(whole, rest)
            repeat(lanes.bit_length() - 1, halve)
            store(result, slots.load(0))

        self._cpu_sweep(self._kept(group.shapes)).run(group.k, number, reduce)

    def _down_columns(self, group: Workgroup, number: Value, length: Index, add: Callable, store: Callable) -> None:
        rows = Rows(self._kept(group.shapes), _CPU_COLUMNS)
        slots, start = Slots(group.k, rows.run, self._summands.elements), self._summands.start(group.reader())
        columns, result_at = rows.along(*divided(number, rows.runs))
        repeat(columns, lambda at: slots.store(at, start))
        repeat(
            length, lambda step: repeat(columns, lambda at: slots.store(at, add(slots.load(at), result_at(at), step)))
        )
        repeat(columns, lambda at: store(result_at(at), slots.load(at)))
