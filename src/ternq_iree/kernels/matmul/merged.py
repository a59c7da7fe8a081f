"""Matmuls of the same activations as one dispatch, whose workgroups are dealt out among them. No weights are copied."""

import dataclasses
import itertools
from dataclasses import dataclass

from ternq_iree.core.devices import Device
from ternq_iree.kernels.lang.builder import Builder, Kernel, when
from ternq_iree.kernels.lang.signature import KernelSignature, present
from ternq_iree.kernels.lang.values import Index
from ternq_iree.kernels.matmul.cpu.spacing import spaced_out
from ternq_iree.kernels.matmul.cuda.mma import CudaMma
from ternq_iree.kernels.matmul.cuda.one_token import Gate
from ternq_iree.kernels.matmul.problem import Matmul, MatmulSchedule
from ternq_iree.kernels.prologue.sources import Glu


@dataclass(frozen=True)
class Products:
    """Each matmul has its own weights and result. They share the activations, and any "gain" or "ids"."""

    problems: tuple[Matmul, ...]
    schedule: MatmulSchedule

    def own_names(self, number: int) -> dict[str, str]:
        """From a lone matmul's names for its own buffers, to this dispatch's for those of one matmul."""
        names = "codes", "scales", *self.problems[number].term_names, "result"
        return {name: f"{name}_{number}" if number else name for name in names}

    def kernel(self, device: Device) -> Kernel:
        kernel = self._side_by_side(device)
        return spaced_out(kernel) if device.is_cpu else kernel

    def _side_by_side(self, device: Device) -> Kernel:
        first = self.schedule.kernel(self.problems[0], device)
        if len(self.problems) == 1:
            return first
        name = f"{first.name}_and_{'_'.join(f'{problem.rows}{problem.suffix}' for problem in self.problems[1:])}"
        own = [self.own_names(number) for number in range(len(self.problems))]
        weights = [name for names in own for part, name in names.items() if part != "result"]
        optional = present(ids=self.problems[0].has_ids, gain=self.schedule.normalizes(self.problems[0]))
        inputs = *self.schedule.activation_names(self.problems[0]), *weights, *optional
        signature = KernelSignature(inputs, tuple(names["result"] for names in own))
        return dataclasses.replace(first, name=name, signature=signature, grid=self._grid, body=self._emit)

    def _starts(self) -> list[int]:
        """Each matmul's first workgroup along the rows, and the end."""
        widths = (self.schedule.grid(problem, 1)[self.schedule.row_axis] for problem in self.problems)
        return list(itertools.accumulate(widths, initial=0))  # type: ignore[arg-type]

    def _grid(self, tokens: Index) -> tuple[Index, Index]:
        x, y = self.schedule.grid(self.problems[0], tokens * self.problems[0].picks)
        return (x, self._starts()[-1]) if self.schedule.row_axis else (self._starts()[-1], y)

    def _emit(self, k: Builder) -> None:
        axis, starts = self.schedule.row_axis, self._starts()
        for number, problem in enumerate(self.problems):
            groups = [k.group_x, k.group_y]
            groups[axis] -= starts[number]
            is_own = groups[axis] < starts[number + 1] - starts[number]
            if problem.is_shared_expert:  # it has a slot for each token, and the grid one for each pick
                is_own &= k.group_y < k.tokens
            with when(is_own):
                self.schedule.emit(k.part(self.own_names(number), *groups), problem)


@dataclass(frozen=True)
class GatedProducts(Products):
    """A GLU's up projection and its gate, for one token on CUDA. Each workgroup has rows of both, and gates them."""

    schedule: CudaMma
    glu: Glu

    def kernel(self, device: Device) -> Kernel:
        (up, gate), merged = self.problems, super().kernel(device)
        as_one = self.schedule.kernel(dataclasses.replace(up, rows=2 * up.rows), device)

        def body(k: Builder) -> None:
            self.schedule.emit(k, up, Gate(self.glu, gate, k.part(self.own_names(1), k.group_x, k.group_y)))

        signature = KernelSignature(merged.signature.inputs)
        return dataclasses.replace(as_one, name=f"{merged.name}_glu", signature=signature, body=body)
