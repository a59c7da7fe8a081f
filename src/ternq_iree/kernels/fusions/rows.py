"""A GPU's kernel for a fusion that holds reductions along its rows, such as a layer norm or a softmax.

Some neighbouring threads share a row. They pass over it once for each reduction, whose total all of them then know,
and once more for the result. A short row is loaded only once, and stays in registers. How many the threads are depends
on the rows' width alone, so a row's bits do not depend on how many rows there are.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

from ternq_iree.kernels.fusions import elementwise
from ternq_iree.kernels.fusions.fusion import GPU_THREADS, Fusion, FusionKernel, Workgroup
from ternq_iree.kernels.fusions.hoisting import loads_first
from ternq_iree.kernels.fusions.lanes import across_lanes
from ternq_iree.kernels.fusions.positions import Position, Shape, divided, groups_of, product, unravel
from ternq_iree.kernels.fusions.reading import Reader, is_read_by_element
from ternq_iree.kernels.fusions.reductions import power_of_two_below, total_of_lane
from ternq_iree.kernels.fusions.shapes import Shapes
from ternq_iree.kernels.fusions.summands import Reduced
from ternq_iree.kernels.lang.builder import when
from ternq_iree.kernels.lang.values import Index, Value, as_value, minimum

REDUCE = "stablehlo.reduce"
_MOST_LANES = 512  # more would leave each thread under 128 registers
# Longer rows are better split among workgroups, at the price of more dispatches, unless they are enough to fill a GPU.
_LONGEST_ROW, _MANY_ROWS, _LONGEST_OF_MANY = 2**15, 64, 2**18
_RUN = 4
_MOST_HELD, _MOST_WRITTEN_OUT = 64, 800  # loaded numbers of a thread, and ops of a pass

_Visit = Callable[[list[Value], list[Index]], list[Value]]  # from totals and some places in the row, to new totals


def suits_a_workgroup(rows: int, width: int) -> bool:
    return rows > 0 and 0 < width <= (_LONGEST_OF_MANY if rows >= _MANY_ROWS else _LONGEST_ROW)


def reductions_in(fusion: Fusion) -> list[Any]:
    return [op.operation for op in fusion.body.operations if op.name == REDUCE and not is_read_by_element(op.operation)]


class RowFusion(FusionKernel):
    name = "rows"

    @functools.cached_property
    def _reductions(self) -> dict[Any, Reduced]:
        return {op: Reduced(self.device, op) for op in reductions_in(self.fusion)}

    @functools.cached_property
    def _lanes(self) -> int:
        width = max(product(each.sizes(lambda value: value.type.shape)) for each in self._reductions.values())
        return min(power_of_two_below(width // 4), _MOST_LANES, self.device.max_threads)

    @property
    def threads(self) -> int:
        return max(self._lanes, GPU_THREADS)

    def _rows(self, shapes: Shapes) -> Any:
        return product(shapes(next(iter(self._reductions)).results[0]))

    def groups(self, shapes: Shapes) -> Index:
        return groups_of(self._rows(shapes), self.threads // self._lanes)

    @functools.cached_property
    def _rounds(self) -> list[list[Any]]:
        """The reductions that need only the totals of earlier rounds."""
        after: dict[Any, int] = {}  # a value's count of rounds
        rounds: dict[int, list[Any]] = {}
        for op in (op.operation for op in self.fusion.body.operations):
            count = max((after.get(operand, 0) for operand in op.operands), default=0)
            if op in self._reductions:
                rounds.setdefault(count, []).append(op)
            after |= dict.fromkeys(op.results, count + (op in self._reductions))
        return [rounds[count] for count in sorted(rounds)]

    def emit(self, group: Workgroup) -> None:
        lanes, rows, root = self._lanes, self._rows(group.shapes), self.fusion.root
        slot, lane = divided(group.k.thread, lanes)
        own_row = group.number * (self.threads // lanes) + slot
        is_full = lanes == self.threads or (isinstance(rows, int) and rows % (self.threads // lanes) == 0)
        row = own_row if is_full else minimum(own_row, rows - 1)  # spare threads must reach the barriers too
        totals: dict[Any, Value] = {}
        reader = functools.partial(group.reader, totals=totals)
        shape = group.shapes(root.results[0])
        width = divided(product(shape), rows)[0]

        def write(_: list[Value], numbers: list[Index]) -> list[Value]:
            places, own = [_in_row(shape, row, width, number) for number in numbers], reader()
            for tensor, result in zip(group.results, root.results, strict=True):
                values = [own.at(result, at) for at in places]
                with when(is_full or own_row < rows):
                    for at, value in zip(places, values, strict=True):
                        tensor.store(at.flat(shape), value)
            return []

        with loads_first():
            for ops in self._rounds:
                own = [self._total_of_lane(reader, op, row, lane) for op in ops]
                combined = across_lanes(group.k, [self._reductions[op] for op in ops], own, lanes)
                totals.update(zip((result for op in ops for result in op.results), combined, strict=True))
            self._pass_over(width, lane, write, [])

    def _pass_over(self, width: Any, lane: Index, visit: _Visit, start: list[Value]) -> list[Value]:
        """A lane takes runs of neighbours, for wide loads. A short pass is written out, so that its loads overlap."""
        lanes = self._lanes
        if not isinstance(width, int) or width % lanes:
            steps = groups_of(as_value(width) - lane, lanes)
            return total_of_lane(steps, lambda totals, step: visit(totals, [step * lanes + lane]), start)
        count = width // lanes
        run = math.gcd(count, _RUN)

        def step(totals: list[Value], number: Index) -> list[Value]:
            return visit(totals, [(lane + number * lanes) * run + own for own in range(run)])

        size = sum(op.name in elementwise.NAMES for op in self.fusion.body.operations)
        if count * len(self.inputs) <= _MOST_HELD and count * size <= _MOST_WRITTEN_OUT:
            return functools.reduce(step, range(count // run), start)
        return total_of_lane(count // run, step, start)

    def _total_of_lane(self, reader: Callable[[], Reader], op: Any, row: Value, lane: Index) -> list[Value]:
        summands, shapes = self._reductions[op], reader().shapes
        result = unravel(row, shapes(op.results[0]))

        def add(totals: list[Value], numbers: list[Index]) -> list[Value]:
            own = reader()
            return functools.reduce(summands.combine, (summands.read(own, result, at) for at in numbers), totals)

        return self._pass_over(product(summands.sizes(shapes)), lane, add, summands.start(reader()))


def _in_row(shape: Shape, row: Value, width: Index, number: Index) -> Position:
    """Where sizes are known, the row stays out of the last axes' indices, so that neighbours are seen to be such."""
    flat = row * width + number
    if not isinstance(width, int):
        return unravel(flat, shape)
    end = next(end for end in range(len(shape) + 1) if product(shape[end:]) == width)
    return Position((*unravel(row, shape[:end]).axes, *unravel(number, shape[end:]).axes), flat)
