"""A GPU's kernels for ternq.softmax_attention: an online softmax over tiles of the positions.

It takes queries `[batch, rows, depth]`, keys `[batch, positions, depth]`, values `[batch, positions, features]`, and
the terms `[batch, rows, positions]` that its region reads beside each product. The result has the batch's and the rows'
own axes, in the order of `permutation`, and then the features.

Unlike `tq.nn.attention` it rounds no operand, and skips a masked tile only if its values are finite. So it gives the
infinities and NaNs of the plain code. The sums are averages at every step, so they overflow no sooner either.
"""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from ternq_iree.core.devices import CUDA, Device
from ternq_iree.dialect import ops
from ternq_iree.kernels.fusions import elementwise, functions, scalars
from ternq_iree.kernels.fusions.attention_units import FloatUnit, MmaUnit, Sizes, Unit
from ternq_iree.kernels.fusions.attributes import integers
from ternq_iree.kernels.fusions.elements import FLOAT32, Element, convert, element_of
from ternq_iree.kernels.fusions.fusion import GPU_THREADS, Fusion, FusionKernel, Result, Workgroup
from ternq_iree.kernels.fusions.positions import Position, divided, picked, ravel, unravel
from ternq_iree.kernels.fusions.shapes import Shapes
from ternq_iree.kernels.lang import elementary, floats
from ternq_iree.kernels.lang.builder import barrier, either, loop, repeat, when
from ternq_iree.kernels.lang.collectives import Collective
from ternq_iree.kernels.lang.values import F32, Index, Value, as_value, ceil_div, constant, fma, minimum, select

QUERIES, KEYS, VALUES = range(3)
FLOATS = {"f32", "f16", "bf16"}
_LOWEST = float(np.finfo(np.float32).min)  # the first peak: a score of -inf then weighs 0, and is no NaN
_WIDTHS = range(16, 257)  # of a head
_MANY_SEQUENCES = 4096  # of under 16 positions: most of a workgroup would be idle, in wave after wave
_LOADS_AT_ONCE = 8  # of four numbers each, which a thread then waits for together
_FREE = tuple(f"stablehlo.{name}" for name in ("reshape", "transpose", "broadcast_in_dim", "slice", "convert"))
_MOST_SPLITS = 32  # to fill a GPU
_MOST_TILES = 128  # of a workgroup: see MOST_GPU_STEPS
_VANISHING = 128  # a score this far below the peak has a weight of exactly 0
_KEEP_NAN = tuple(f"stablehlo.{name}" for name in ("add", "subtract", "multiply", "divide", "negate", "tanh"))


class Tiling(NamedTuple):
    unit: type[Unit]
    rows: int
    positions: int
    splits: int  # workgroups that share the positions


def tiling_for(sizes: Sizes, device: Device) -> Tiling | None:
    """None where two plain products are better, or shared memory is too small."""
    if sizes.depth not in _WIDTHS or sizes.features not in _WIDTHS:
        return None
    if sizes.positions < 16 and sizes.batch > _MANY_SEQUENCES:
        return None
    for unit in (MmaUnit, FloatUnit):
        for rows, positions in unit.tiles(sizes, device.portable):
            tiles, workgroups = ceil_div(sizes.positions, positions), sizes.batch * ceil_div(sizes.rows, rows)
            wanted = min(unit.residents * device.units // workgroups, _MOST_SPLITS) if tiles > 2 else 1
            return Tiling(unit, rows, positions, ceil_div(tiles, min(ceil_div(tiles, max(wanted, 1)), _MOST_TILES)))
    return None


def attention_kernels(fusion: Fusion, device: Device) -> list[FusionKernel]:
    first = _Attention(fusion, device)
    return [first] if first.tiling.splits == 1 else [first, _Join(fusion, device)]


def sizes_of(op: Any) -> Sizes:
    (batch, rows, depth), (_, positions, features) = (op.operands[side].type.shape for side in (QUERIES, VALUES))
    return Sizes(batch, rows, positions, depth, features)


def reads_of_operand(op: Any, number: int, device: Device) -> int:
    """Of its elements, in all."""
    tiling = tiling_for(sizes := sizes_of(op), device)
    assert tiling is not None
    bands = ceil_div(sizes.rows, tiling.rows)
    return math.prod(op.operands[number].type.shape) * {QUERIES: tiling.splits, KEYS: bands, VALUES: bands}.get(
        number, 1
    )


def _is_only_loaded(value: Any) -> bool:
    op = ops.producer(value, *_FREE)
    return _is_only_loaded(op.operands[0]) if op is not None else not hasattr(value, "result_number")


def _is_masked(op: Any) -> bool:
    """Whether a select may hide the product, and nothing else: a product of NaN then shows if a score depends on it."""
    block = op.regions[0].blocks[0]
    dependent, selects = {block.arguments[0]}, False
    for inner in [each.operation for each in block.operations][:-1]:
        if dependent.isdisjoint(inner.operands):
            continue
        dependent.update(inner.results)
        if inner.name == "stablehlo.select":
            selects = True
        elif inner.name not in (*_KEEP_NAN, "stablehlo.convert") or element_of(inner.result).name not in FLOATS:
            return False
    return selects


def _exp(device: Device, x: Value) -> Value:
    return elementary.native_exp2(device, x * elementary.LOG2_E) if device.target == CUDA else functions.exp(x)


def _share(total: Value) -> Value:
    """Of a weight of 1. While all scores are -inf there is none."""
    return select(scalars.is_zero(total), 0.0, 1.0 / total)


@dataclass(frozen=True)
class _Kernel(FusionKernel):
    """A split leaves a record for each row: its average of the values, its peak, and its total weight."""

    @functools.cached_property
    def sizes(self) -> Sizes:
        return sizes_of(self.fusion.root)

    @functools.cached_property
    def tiling(self) -> Tiling:
        tiling = tiling_for(self.sizes, self.device)
        assert tiling is not None
        return tiling

    def record(self, row: Index, split: Index) -> Index:
        """Rows count through the batch."""
        return (row * self.tiling.splits + split) * (self.sizes.features + 2)

    def store(self, group: Workgroup, row: Index, feature: Index, average: Value, total: Value) -> None:
        root = self.fusion.root
        order, shape = integers(root, "permutation"), root.result.type.shape[:-1]
        place = unravel(row, [shape[order.index(axis)] for axis in range(len(order))])
        number = select(scalars.is_zero(total), scalars.NAN, average)
        at = ravel(picked(place.axes, order), shape) * self.sizes.features + feature
        group.results[0].store(at, convert(self.device, number, FLOAT32, element_of(root.result)))


class _Attention(_Kernel):
    @property
    def name(self) -> str:  # type: ignore[override]
        return self.tiling.unit.name

    @property
    def grid(self) -> list[int]:
        return [ceil_div(self.sizes.rows, self.tiling.rows), self.sizes.batch, self.tiling.splits]

    def results(self, shapes: Shapes) -> list[Result]:
        if self.tiling.splits == 1:
            return super().results(shapes)
        return [(FLOAT32, [self.record(self.sizes.batch * self.sizes.rows, 0)])]

    def groups(self, shapes: Shapes) -> Index:
        return math.prod(self.grid)

    def emit(self, group: Workgroup) -> None:
        _Workgroup(self, group).run()


class _Workgroup:
    def __init__(self, kernel: _Attention, group: Workgroup):
        self._kernel, self._group, self._device = kernel, group, kernel.device
        self._op, self._sizes, self._tiling = kernel.fusion.root, kernel.sizes, kernel.tiling
        band, self._batch, self._split = unravel(group.number, kernel.grid).axes
        self._first_row = (kernel.grid[0] - 1 - band) * self._tiling.rows  # a causal mask leaves the last the most work
        elements = [element_of(self._op.operands[side]).name for side in (QUERIES, KEYS, VALUES)]
        self._unit = self._tiling.unit(group.k, self._sizes, self._tiling.rows, self._tiling.positions, elements)
        self._rows = [row + self._first_row for row in self._unit.rows]

    def run(self) -> None:
        unit, tiling, count = self._unit, self._tiling, len(self._rows)
        tiles = ceil_div(self._sizes.positions, tiling.positions)
        may_skip = tiling.unit is MmaUnit and tiles > tiling.splits and _is_masked(self._op)
        may_skip = may_skip and _is_only_loaded(self._op.operands[VALUES])

        def visit(step: Index, carried: list[Value]) -> list[Value]:
            first = (step * tiling.splits + self._split) * tiling.positions
            if not may_skip:
                return add_tile(first, carried)
            adds_nothing = self._adds_nothing(first, carried[:count])
            return either(adds_nothing, carried, lambda: carried, lambda: add_tile(first, carried))

        def add_tile(first: Index, carried: list[Value]) -> list[Value]:
            peaks, totals, sums = carried[:count], carried[count : 2 * count], carried[2 * count :]
            barrier()
            self._copy(KEYS, first, tiling.positions, unit.store_keys)
            barrier()
            products = unit.products()
            barrier()
            self._copy(VALUES, first, tiling.positions, unit.store_values)
            states = [
                self._weigh(own, first, *row) for own, row in enumerate(zip(products, peaks, totals, strict=True))
            ]
            new_peaks, new_totals, kept, weights = zip(*states, strict=True)
            return [*new_peaks, *new_totals, *unit.add(sums, kept, weights)]

        self._copy(QUERIES, self._first_row, tiling.rows, unit.store_queries)
        start = [constant(_LOWEST, F32)] * count + [constant(0, F32)] * (count * (1 + len(unit.features)))
        steps = ceil_div(tiles - self._split, tiling.splits) if tiles % tiling.splits else tiles // tiling.splits
        end = loop(steps, visit, start)
        for own, row in enumerate(self._rows):
            with when(row < self._sizes.rows):
                self._store(row, end[own], end[count + own], end[2 * count + own :: count])

    def _adds_nothing(self, first: Index, peaks: list[Value]) -> Value:
        """Whether all of the tile's weights are 0 whatever its keys are, and its values are finite."""
        k, sizes, reader = self._group.k, self._sizes, self._group.reader()
        nan, values = constant(scalars.NAN, F32), self._op.operands[VALUES]

        def holds_for_all(role: str, conditions: list[Value]) -> Value:
            barrier()  # the last tile's answers may still be read
            own = select(functools.reduce(Value.__and__, conditions), 1, 0)
            return Collective(k, GPU_THREADS).all_reduce(role, Value.__and__, own).equals(1)

        def are_finite() -> list[Value]:
            own, count, conditions = self._group.reader(), self._tiling.positions * sizes.features, []
            for number in (k.thread + at for at in range(0, count, GPU_THREADS)):
                position, feature = divided(number, sizes.features)
                held = own.at(values, Position((self._batch, minimum(position + first, sizes.positions - 1), feature)))
                value = convert(self._device, held, element_of(values), FLOAT32)
                conditions.append(scalars.magnitude_bits(value) < floats.INFINITY)
            return [holds_for_all("finite", conditions)]

        vanish = [
            (peak - self._score(reader, nan, minimum(row, sizes.rows - 1), at + first)).above(_VANISHING)
            for row, peak in zip(self._rows, peaks, strict=True)
            for at in self._unit.columns
        ]
        is_hidden = holds_for_all("hidden", vanish)
        return either(is_hidden, [is_hidden], are_finite, lambda: [is_hidden])[0]

    def _copy(self, side: int, first: Index, height: int, store: Callable[[Value, Value, list[Value]], None]) -> None:
        """To shared memory, four features at a time. Past an operand's edges are zeros."""
        operand = self._op.operands[side]
        (_, rows, width), quads = operand.type.shape, self._unit.padded(operand.type.shape[2]) // 4

        turns = ceil_div(self._unit.filled(min(rows, height), height) * quads, GPU_THREADS)
        most = _LOADS_AT_ONCE if _is_only_loaded(operand) else 2
        at_once = max(count for count in range(1, most + 1) if turns % count == 0)

        def read(row: Value, quad: Value) -> list[Value]:
            is_inside = (rows % height == 0 and turns * GPU_THREADS == height * quads) or row + first < rows
            reader, nearest, numbers = self._group.reader(), select(is_inside, row + first, rows - 1), []
            for column in (quad * 4 + own for own in range(4)):
                is_feature = width == 4 * quads or column < width
                held = reader.at(operand, Position((self._batch, nearest, select(is_feature, column, width - 1))))
                number = convert(self._device, held, element_of(operand), FLOAT32)
                numbers.append(select(is_inside, select(is_feature, number, 0.0), 0.0))
            return numbers

        def copy(step: Index) -> None:
            numbers = (self._group.k.thread + (step * at_once + own) * GPU_THREADS for own in range(at_once))
            places = [divided(number, quads) for number in numbers]
            for (row, quad), four in zip(places, [read(*place) for place in places], strict=True):
                with when(turns * GPU_THREADS <= height * quads or row < height):
                    store(row, quad * 4, four)

        repeat(turns // at_once, copy)

    def _score(self, reader: Any, product: Value, row: Value, position: Value) -> Value:
        sizes, region = self._sizes, self._op.regions[0]
        is_inside = sizes.positions % self._tiling.positions == 0 or position < sizes.positions
        nearest = position if is_inside is True else minimum(position, sizes.positions - 1)
        at, block = Position((self._batch, row, nearest)), region.blocks[0]
        terms = [reader.at(term, at) for term in list(self._op.operands)[VALUES + 1 :]]
        rounded = convert(self._device, product, FLOAT32, element_of(block.arguments[0]))
        [score] = elementwise.call(self._device, region, [rounded, *terms])
        score = convert(self._device, score, element_of(block.operations[-1].operands[0]), FLOAT32)
        return select(is_inside, score, -scalars.INFINITY)

    def _weigh(
        self, own: int, first: Index, products: Sequence[Value], peak: Value, total: Value
    ) -> tuple[Value, Value, Value, list[Value]]:
        """One row's new peak and total, the share that its earlier positions keep, and the shares of this tile's.

        A NaN may be lost from the peak, and stays in the total.
        """
        unit, reader, row = self._unit, self._group.reader(), minimum(self._rows[own], self._sizes.rows - 1)
        scores = [self._score(reader, x, row, at + first) for x, at in zip(products, unit.columns, strict=True)]
        new_peak = elementary.larger(unit.along_row(("peak", own), elementary.larger, scores), peak)
        weights = [_exp(self._device, score - new_peak) for score in scores]
        earlier = total * _exp(self._device, peak - new_peak)
        share = _share(new_total := earlier + unit.along_row(("total", own), Value.__add__, weights))
        return new_peak, new_total, earlier * share, [weight * share for weight in weights]

    def _store(self, row: Value, peak: Value, total: Value, averages: list[Value]) -> None:
        kernel, width, records = self._kernel, self._sizes.features, self._group.results[0]
        row, fills_lanes = row + self._batch * self._sizes.rows, self._unit.covers(width) == width
        for feature, average in zip(self._unit.features, averages, strict=True):
            with when(fills_lanes or feature < width):
                if self._tiling.splits == 1:
                    kernel.store(self._group, row, feature, average, total)
                else:
                    records.store(kernel.record(row, self._split) + feature, average)
        if self._tiling.splits > 1:
            with when(self._unit.features[0].equals(0)):
                records.store(kernel.record(row, self._split) + width, peak)
                records.store(kernel.record(row, self._split) + (width + 1), total)


class _Join(_Kernel):
    name = "join"

    @property
    def inputs(self) -> list[Any]:
        return []

    @property
    def previous(self) -> list[Element]:
        return [FLOAT32]

    @property
    def _count(self) -> int:
        return self.sizes.batch * self.sizes.rows * self.sizes.features

    def groups(self, shapes: Shapes) -> Index:
        return ceil_div(self._count, GPU_THREADS)

    def emit(self, group: Workgroup) -> None:
        number, width, splits = group.number * GPU_THREADS + group.k.thread, self.sizes.features, self.tiling.splits
        row, feature = divided(number, width)

        def field(split: Index, at: Index) -> Value:
            return group.previous[0].load(as_value(self.record(row, split)) + at)

        def weight(split: Index) -> Value:
            return field(split, width + 1) * _exp(self.device, field(split, width) - peak)

        with when(number < self._count):
            zero, lowest = constant(0, F32), constant(_LOWEST, F32)
            [peak] = loop(splits, lambda split, most: [elementary.larger(field(split, width), most[0])], [lowest])
            [total] = loop(splits, lambda split, sums: [sums[0] + weight(split)], [zero])
            share = _share(total)
            [mean] = loop(
                splits, lambda split, sums: [fma(weight(split) * share, field(split, feature), sums[0])], [zero]
            )
            self.store(group, row, feature, mean, total)
