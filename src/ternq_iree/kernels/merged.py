"""Matmuls of the same activations as one dispatch, whose workgroups are dealt out among them. No weights are copied."""

import itertools
from dataclasses import dataclass

from ternq_iree.devices import Device
from ternq_iree.kernels.builder import Builder, Kernel, when
from ternq_iree.kernels.problem import Matmul, Schedule
from ternq_iree.kernels.values import Index


@dataclass(frozen=True)
class Products:
    """The bindings are the activations, each matmul's codes and scales, any gain, and then each one's result."""

    problems: tuple[Matmul, ...]
    schedule: Schedule

    def kernel(self, device: Device) -> Kernel:
        first = self.schedule.kernel(self.problems[0], device)
        if len(self.problems) == 1:
            return first
        name = f"{first.name}_and_{'_'.join(str(problem.rows) for problem in self.problems[1:])}"
        count = len(self.problems)
        return Kernel(
            name,
            first.inputs + 2 * (count - 1),
            first.tokens,
            self._grid,
            self._emit,
            first.threads,
            first.subgroup,
            count,
        )

    def _starts(self) -> list[int]:
        """Each matmul's first workgroup along the rows, and the end."""
        widths = (self.schedule.grid(problem, 1)[self.schedule.row_axis] for problem in self.problems)
        return list(itertools.accumulate(widths, initial=0))  # type: ignore[arg-type]

    def _grid(self, tokens: Index) -> tuple[Index, Index]:
        x, y = self.schedule.grid(self.problems[0], tokens)
        return (x, self._starts()[-1]) if self.schedule.row_axis else (self._starts()[-1], y)

    def _emit(self, k: Builder) -> None:
        axis, starts = self.schedule.row_axis, self._starts()
        for number, problem in enumerate(self.problems):
            groups = [k.group_x, k.group_y]
            groups[axis] -= starts[number]
            with when(groups[axis] < starts[number + 1] - starts[number]):
                gain = [1 + 2 * len(self.problems)] * self.schedule.normalizes(problem)
                bindings = 0, 1 + 2 * number, 2 + 2 * number, *gain, number - len(self.problems)
                self.schedule.emit(k.part(bindings, *groups), problem)
