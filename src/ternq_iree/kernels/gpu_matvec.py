"""The frame of the multi-column mat-vecs. A thread decodes its rows of a block once, and uses them for every column.

A workgroup's threads split K, and meet only through shared memory, so the subgroup size does not matter.
"""

import abc
import dataclasses
import functools
import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import ClassVar, Self

from ternq_iree.devices import Device
from ternq_iree.kernels import gpu_isa
from ternq_iree.kernels.builder import Buffer, Builder, barrier, loop, when
from ternq_iree.kernels.gpu_rows import ThreadRows
from ternq_iree.kernels.operands import ACTIVATIONS, Operands
from ternq_iree.kernels.problem import INVARIANT_TOKENS, Matmul, Schedule
from ternq_iree.kernels.values import F32, Index, Value, ceil_div, constant, fma, from_lanes

_MOST_COLUMNS = 16
_MOST_ROWS_AT_ONCE = 8  # more would spill on RDNA


@dataclass(frozen=True)
class MatVec(Schedule):
    rows: int  # of a thread
    teams: int  # threads side by side, with rows of their own
    splits: int  # threads that share a row
    columns: int
    unroll: int  # 1: a block's digits are unrolled, which takes longer to compile

    ordering_fields: ClassVar = ("splits",)
    switches: ClassVar[tuple[str, ...]] = ("unroll",)

    @property
    def threads(self) -> int:
        return self.teams * self.splits

    @property
    def early_steps(self) -> int:
        """The blocks that a thread loads before it turns to the activations."""
        return 0

    def shared_bytes(self, problem: Matmul) -> int:
        return self.threads * self.columns * self.rows * 4 if self.splits > 1 else 0

    def adapted(self, problem: Matmul) -> Self:
        return dataclasses.replace(self, columns=problem.columns(self.columns))

    def misfit(self, problem: Matmul, device: Device) -> str | None:
        if self.columns > (1 if problem.experts else _MOST_COLUMNS) or self.rows not in (2, 4, 8, 16):
            return f"a thread takes 2, 4, 8 or 16 rows, and at most {_MOST_COLUMNS} columns, or one of an expert"
        return super().misfit(problem, device)

    @classmethod
    def most_columns(cls, device: Device) -> int:
        return device.columns

    @classmethod
    def default(cls, problem: Matmul, device: Device) -> Self:
        columns = problem.columns(cls.most_columns(device))
        passes = ceil_div(problem.batch, INVARIANT_TOKENS)
        # Split K until every multiprocessor has about 512 threads, and then evenly.
        splits = problem.even_split(min(ceil_div(device.units * 128, problem.tiles * passes), 32))
        teams = 4 * min(max(1, 16 // splits), problem.tiles)
        rows = 4 if columns <= 8 else 2  # at most 64 accumulators
        return cls(rows, teams, splits, columns, int(device.measured and problem.rounds_activations))

    @classmethod
    def candidates(cls, problem: Matmul, device: Device) -> Iterator[Self]:
        columns, splits = problem.columns(cls.most_columns(device)), {problem.even_split(most) for most in (5, 10, 20)}
        for rows, height, split in itertools.product((2, 4, 8), (16, 64), sorted(splits)):
            if 4 <= rows * columns <= 64 and 32 <= height // rows * split <= 512:
                yield cls(rows, height // rows, split, columns, int(problem.rounds_activations))

    def grid(self, problem: Matmul, slots: Index) -> tuple[Index, Index]:
        return ceil_div(problem.rows, self.teams * self.rows), ceil_div(slots, self.columns)

    @abc.abstractmethod
    def group_sums(
        self, rows: ThreadRows, activations: Buffer, tokens: list[Index], block: Index, group: int, plane: int
    ) -> list[Value]:
        """For each column and row: one group's products, before the weights' scale."""

    def activations(
        self, k: Builder, problem: Matmul, operands: Operands, first_slot: Value
    ) -> tuple[Buffer, list[Index]]:
        """The staged activations, and where in them each column's token is."""
        return k.bind(ACTIVATIONS, lanes=4), [operands.token(first_slot + column) for column in range(self.columns)]

    def emit(self, k: Builder, problem: Matmul) -> None:
        operands, team, split = Operands(k, problem), k.thread % self.teams, k.thread // self.teams
        first_slot, first_row = k.group_y * self.columns, k.group_x * (self.teams * self.rows)
        own_row, count = first_row + team * self.rows, min(self.rows, _MOST_ROWS_AT_ONCE)
        slices = [ThreadRows(k, problem, operands, own_row + first, count) for first in range(0, self.rows, count)]
        early = [split + step * self.splits for step in range(min(self.early_steps, problem.blocks // self.splits))]
        for block, rows in itertools.product(early, slices):
            rows.hold(block, rows.fetch(block))
        activations, tokens = self.activations(k, problem, operands, first_slot)
        parts = range(len(slices)), range(len(problem.format.planes)), range(problem.groups_per_block)

        def add_block(totals: list[Value], block: Value) -> list[Value]:
            for number, plane, group in itertools.product(*parts):
                if number or plane or group:  # with the block, or its activations would be kept for this next use
                    block, *totals = gpu_isa.settled(k.device, [block, *totals])
                scales = slices[number].scales(block, plane)
                for cell, term in enumerate(self.group_sums(slices[number], activations, tokens, block, group, plane)):
                    at = cell // count * self.rows + number * count + cell % count
                    totals[at] = fma(term, scales[cell % count], totals[at])
            return totals

        done = len(early) * self.splits
        steps: Index = (problem.blocks - done) // self.splits
        if problem.blocks % self.splits:
            steps = (problem.blocks - done + self.splits - 1 - split) // self.splits
        totals = functools.reduce(add_block, early, [constant(0, F32)] * (self.columns * self.rows))
        totals = loop(steps, lambda step, totals: add_block(totals, split + step * self.splits + done), totals)
        lanes = min(self.rows, 4)
        vectors = [(*divmod(i, self.rows), from_lanes(totals[i : i + lanes])) for i in range(0, len(totals), lanes)]
        if self.splits == 1:
            for column, row, vector in vectors:
                operands.store(first_slot + column, own_row + row, vector)
            return

        width = self.teams * self.rows
        shared = k.scratch(self.splits * self.columns * width, F32)
        for column, row, vector in vectors:
            shared.store(split * (self.columns * width) + team * self.rows + (column * width + row), vector)
        barrier()

        def sum_over_splits(step: Index, _: list[Value]) -> None:
            cell = k.thread + step * self.threads
            with when(cell < self.columns * width):
                parts = [shared.load(cell + part * self.columns * width) for part in range(self.splits)]
                total = functools.reduce(Value.__add__, parts)
                operands.store(first_slot + cell // width, first_row + cell % width, total)

        loop(ceil_div(self.columns * width, self.threads), sum_over_splits)
