"""The frame of the multi-column mat-vecs. A thread unpacks its rows of a block once, and uses them for every column.

A workgroup's threads split K, and meet only through shared memory, so the subgroup size does not matter.
"""

import abc
import dataclasses
import functools
import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import ClassVar, NamedTuple, Self

from ternq_iree.core.devices import CUDA, Device
from ternq_iree.kernels.isa import gpu_isa
from ternq_iree.kernels.lang.builder import Buffer, Builder, Kernel, barrier, loop, when
from ternq_iree.kernels.lang.signature import KernelSignature
from ternq_iree.kernels.lang.values import F32, Index, Value, ceil_div, constant, fma, from_lanes, minimum
from ternq_iree.kernels.matmul.operands import Operands, operands_of
from ternq_iree.kernels.matmul.portable.paired_rows import GATE_NAMES, PairedRows
from ternq_iree.kernels.matmul.problem import Matmul, MatmulSchedule
from ternq_iree.kernels.prologue.sources import Glu
from ternq_iree.kernels.schedule import INVARIANT_TOKENS
from ternq_iree.kernels.tiles.gpu_rows import ThreadRows

_MOST_COLUMNS = 16
_MOST_ROWS_AT_ONCE = 8  # more would spill on RDNA


class Activations(NamedTuple):
    staged: Buffer
    tokens: list[Index]  # where in it each column's token is
    norm_factors: list[Value] | None = None  # each column's, which its results still lack
    gain: Buffer | None = None  # of that norm, where the activations still lack it


@dataclass(frozen=True)
class MatVec(MatmulSchedule):
    rows: int  # of a thread
    teams: int  # threads side by side, with rows of their own. Tuning files store this name
    splits: int  # threads that share a row
    columns: int
    unroll: int  # 1: a block's digits are unrolled, which takes longer to compile
    ahead: int  # 1: a thread loads its next block before it works on this one

    ordering_fields: ClassVar = ("splits",)
    switches: ClassVar[tuple[str, ...]] = ("unroll", "ahead")

    @property
    def threads(self) -> int:
        return self.teams * self.splits

    def shared_bytes(self, problem: Matmul) -> int:
        return self.threads * self.rows * self._summed_columns * 4 if self.splits > 1 else 0

    @property
    def most_sums_bytes(self) -> int:
        return 16384

    @property
    def _summed_columns(self) -> int:
        """The columns whose partial sums are in shared memory at once."""
        return min(max(1, self.most_sums_bytes // (self.threads * self.rows * 4)), self.columns)

    def adapted(self, problem: Matmul) -> Self:
        return dataclasses.replace(self, columns=problem.columns(self.columns))

    def misfit(self, problem: Matmul, device: Device) -> str | None:
        if self.columns > (1 if problem.takes_slots_singly else _MOST_COLUMNS) or self.rows not in (2, 4, 8, 16):
            return f"a thread takes 2, 4, 8 or 16 rows, and at most {_MOST_COLUMNS} columns, or one of an expert"
        return super().misfit(problem, device)

    @staticmethod
    def takes_in_norm(problem: Matmul, device: Device) -> bool:
        """Where it fits. CUDA's dispatches are cheap, and the BC-250's workgroups too small to each read a token."""
        is_worth_it = device.target != CUDA and not device.float_rows
        return is_worth_it and problem.norm_eps is not None and problem.batch <= INVARIANT_TOKENS

    @classmethod
    def most_columns(cls, device: Device) -> int:
        return device.columns

    @classmethod
    def default(cls, problem: Matmul, device: Device) -> Self:
        columns = problem.columns(cls.most_columns(device))
        passes = problem.matrices * ceil_div(problem.batch, INVARIANT_TOKENS)
        # Split K until every multiprocessor has about 512 threads, and then evenly.
        splits = problem.even_split(min(ceil_div(device.units * 128, problem.tiles * passes), 32))
        teams = 4 * min(max(1, 16 // splits), problem.tiles)
        rows = 4 if columns <= 8 else 2  # at most 64 accumulators
        return cls(rows, teams, splits, columns, int(device.unrolls and problem.rounds_activations), 0)

    @classmethod
    def candidates(cls, problem: Matmul, device: Device) -> Iterator[Self]:
        columns = problem.columns(cls.most_columns(device))
        splits = sorted({problem.even_split(most) for most in (10, 16, 20)})
        for rows, split, unroll in itertools.product((2, 4), splits, range(1 + problem.rounds_activations)):
            if 4 <= rows * columns <= 32:
                yield cls(rows, 16 // rows * max(1, 10 // split), split, columns, unroll, 0)

    def width(self, problem: Matmul) -> int:
        return self.columns

    def grid(self, problem: Matmul, slots: Index) -> tuple[Index, Index]:
        return ceil_div(problem.rows, self.teams * self.rows), ceil_div(slots, self.columns)

    @abc.abstractmethod
    def group_sums(self, rows: ThreadRows, x: Activations, block: Index, group: int, plane: int) -> list[Value]:
        """For each column and row: one group's products, before the weights' scale."""

    def activations(self, k: Builder, problem: Matmul, operands: Operands, first_slot: Value) -> Activations:
        return Activations(k.bind("x", lanes=4), [operands.token(first_slot + n) for n in range(self.columns)])

    def emit(self, k: Builder, problem: Matmul, glu: Glu | None = None) -> None:
        """With `glu`, a thread's rows are in turn a gate's and the matmul's own, and each pair gives one result."""
        operands, row_thread, split = operands_of(k, problem, self), k.thread % self.teams, k.thread // self.teams
        own_row, count = (k.group_x * self.teams + row_thread) * self.rows, min(self.rows, _MOST_ROWS_AT_ONCE)
        first_slot, cells = k.group_y * self.columns, self.columns * self.rows
        kind = PairedRows if glu else ThreadRows
        slices = [kind(k, problem, operands, own_row + first, count) for first in range(0, self.rows, count)]

        def fetch(block: Value) -> list[Value]:
            block = minimum(block, problem.blocks - 1)
            return [value for rows in slices for value in rows.fetch(block)] if self.ahead else []

        first_fetched = fetch(split)
        x = self.activations(k, problem, operands, first_slot)
        parts = range(len(slices)), range(len(problem.format.planes)), range(problem.groups_per_block)

        def add_block(step: Index, carried: list[Value]) -> list[Value]:
            block, totals, fetched = split + step * self.splits, carried[:cells], carried[cells:]
            for number, rows in enumerate(slices if fetched else ()):
                rows.hold(block, fetched[number * len(fetched) // len(slices) :][: len(fetched) // len(slices)])
            fetched = fetch(block + self.splits)
            for number, plane, group in itertools.product(*parts):
                if number or plane or group:  # with the block, or its activations would be kept for this next use
                    block, *totals = gpu_isa.settled(k.device, [block, *totals])
                scales = slices[number].scales(block, plane)
                for cell, term in enumerate(self.group_sums(slices[number], x, block, group, plane)):
                    at = cell // count * self.rows + number * count + cell % count
                    totals[at] = fma(term, scales[cell % count], totals[at])
            return totals + fetched

        steps: Index = problem.blocks // self.splits
        if problem.blocks % self.splits:
            steps = (problem.blocks + self.splits - 1 - split) // self.splits
        totals = loop(steps, add_block, [constant(0, F32)] * cells + first_fetched)
        if x.norm_factors:
            totals = [total * x.norm_factors[cell // self.rows] for cell, total in enumerate(totals[:cells])]
        self._store(k, operands, [totals[first : first + self.rows] for first in range(0, cells, self.rows)], glu)

    def _store(self, k: Builder, operands: Operands, columns: list[list[Value]], glu: Glu | None) -> None:
        """Add up the threads that share a row, always in the same order."""
        width, lanes, row_thread = self.teams * self.rows, min(self.rows, 4), k.thread % self.teams
        first_slot, first_row, at_once = k.group_y * self.columns, k.group_x * width, self._summed_columns

        def vectors(columns: list[list[Value]]) -> Iterator[tuple[int, Value, Value]]:
            for (column, totals), row in itertools.product(enumerate(columns), range(0, self.rows, lanes)):
                yield column, row_thread * self.rows + row, from_lanes(totals[row : row + lanes])

        def finish(slot: Value, row: Value, totals: list[Value]) -> None:
            if glu is None:
                return operands.store(slot, row, totals[0])
            operands.store(slot, row // 2, glu.apply(k.device, *totals))

        taken = 2 if glu else 1  # rows for a result
        if self.splits == 1:
            for column, row, vector in vectors(columns):
                pieces = vector.lanes() if glu else [vector]
                for first in range(0, len(pieces), taken):
                    finish(first_slot + column, first_row + row + first, pieces[first : first + taken])
            return
        shared = k.scratch(self.splits * at_once * width, F32)

        def sum_at(cell: Value) -> Value:
            parts = [shared.load(cell + part * at_once * width) for part in range(self.splits)]
            return functools.reduce(Value.__add__, parts)

        for first in range(0, self.columns, at_once):

            def add_up(step: Index, _: list[Value], first: int = first) -> None:
                cell = (k.thread + step * self.threads) * taken
                with when(cell < min(at_once, self.columns - first) * width):
                    totals = [sum_at(cell + row) for row in range(taken)]
                    finish(first_slot + cell // width + first, first_row + cell % width, totals)

            if first:
                barrier()
            for column, row, vector in vectors(columns[first : first + at_once]):
                shared.store(k.thread // self.teams * (at_once * width) + row + column * width, vector)
            barrier()
            loop(ceil_div(at_once * width, taken * self.threads), add_up)


@dataclass(frozen=True)
class GatedMatVec:
    """`activation(x @ gate.T) * (x @ up.T)` as one dispatch, with the tiling of both matrices' rows together."""

    problem: Matmul  # of either
    schedule: MatVec
    glu: Glu

    def kernel(self, device: Device) -> Kernel:
        up = self.schedule.kernel(self.problem, device)
        both = dataclasses.replace(self.problem, rows=2 * self.problem.rows)
        return dataclasses.replace(
            up,
            name=f"{up.name}_glu",
            signature=KernelSignature((*up.signature.inputs, *GATE_NAMES.values())),
            grid=lambda tokens: self.schedule.grid(both, tokens),
            body=lambda k: self.schedule.emit(k, self.problem, self.glu),
        )
