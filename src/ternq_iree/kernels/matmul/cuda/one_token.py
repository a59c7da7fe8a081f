"""`cuda-mma` for one token: weights go straight to registers, and meet the token's bit planes there.

Such a kernel lasts only a few trips to memory, so it asks for weights before it waits for its input, and its warps meet
only to add up their sums. They split K as in the kernel for 8 tokens, so a token's float sums are in one order.
"""

import functools
import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ternq_iree.core.layout import TILE_ROWS
from ternq_iree.kernels.fetching import fetch_ahead
from ternq_iree.kernels.isa import cuda_isa
from ternq_iree.kernels.lang import elementary
from ternq_iree.kernels.lang.builder import Buffer, Builder, barrier, when
from ternq_iree.kernels.lang.values import (
    F32,
    I32,
    Index,
    Value,
    as_value,
    ceil_div,
    constant,
    fma,
    from_lanes,
    minimum,
    pick,
    select,
)
from ternq_iree.kernels.matmul.cuda import token_runs
from ternq_iree.kernels.matmul.cuda.bit_planes import QUARTET, BitPlanes
from ternq_iree.kernels.matmul.cuda.fragments import SUMS, WARP, Cell, encoding_of
from ternq_iree.kernels.matmul.cuda.token_runs import InTurn, Share, TokenRuns
from ternq_iree.kernels.matmul.epilogue import BoundEpilogue
from ternq_iree.kernels.matmul.operands import Operands
from ternq_iree.kernels.matmul.problem import Matmul
from ternq_iree.kernels.prologue.sources import Glu


class Gate(NamedTuple):
    """The other matmul of a GLU, with the view of the kernel that has its weights."""

    glu: Glu
    problem: Matmul
    view: Builder


@dataclass(frozen=True)
class OneToken:
    """With a `gate`, the problem is a GLU's up projection, and half of the tiles are the gate's."""

    problem: Matmul
    tiles: int
    warps: int
    ahead: int  # steps whose weights are on their way
    is_fused: bool
    gate: Gate | None = None

    @property
    def shared_words(self) -> int:
        return self._first_sum + self.warps * self._pitch

    @property
    def _first_sum(self) -> int:
        return token_runs.shared_words(self.problem, self.warps)

    @property
    def _pitch(self) -> int:
        """A warp's sums, and last its squares."""
        return ceil_div(self.tiles, QUARTET) * QUARTET * TILE_ROWS + 2

    @property
    def _normalizes(self) -> bool:
        return self.is_fused and self.problem.norm_eps is not None

    @property
    def _width(self) -> int:
        """A workgroup's rows of the result."""
        return self.tiles * TILE_ROWS // (2 if self.gate else 1)

    def emit(self, k: Builder) -> None:
        problem, lane, warp = self.problem, k.thread % WARP, cuda_isa.warp_of(k.thread)
        operands, share, shared = Operands(k, problem), Share(problem, warp, self.warps), k.scratch(self.shared_words)
        views, runs = [k, self.gate.view] if self.gate else [k], TokenRuns(k, problem, share, shared)
        first_row = k.group_x * self._width
        places = [k.thread + first for first in range(0, self._width, k.threads)]  # whose results it writes
        steps, residuals = list[list[list[Cell]]](), list[Value | None]()

        def load_before(end: int) -> None:
            if len(steps) < (end := min(end, share.steps)):
                steps.extend(self._cells(views, operands, first_row, share.block(n)) for n in range(len(steps), end))
                cuda_isa.end_block(end)

        def start_loads() -> None:
            for place in places:
                at = k.group_y * problem.rows + minimum(first_row + place, problem.rows - 1)
                residuals.append(
                    InTurn(k.bind("residual").address()).load(at).bitcast(F32) if problem.residual else None
                )
            load_before(self.ahead)

        if problem.is_stage(k.device) and not problem.experts:
            load_before(self.ahead)
            cuda_isa.mark_inputs_needed([view.binding(name) for view in views for name in ("codes", "scales")])
        runs.prepare(operands.token(k.group_y), self.is_fused, start_loads)
        cuda_isa.sync_warp()
        totals = [[constant(0, F32)] * 2 for _ in range(0, self.tiles, QUARTET)]
        for number, run in enumerate(share.runs):
            load_before(run[-1].step + 1)
            self._add_run(lane, share, runs, number, [steps[group.step] for group in run], totals)
            if run[-1].number == problem.groups_per_block - 1:
                load_before(run[-1].step + 1 + self.ahead)
        own = warp * self._pitch + self._first_sum
        for first, pair in zip(range(0, self.tiles, QUARTET), totals, strict=True):
            row = (lane % QUARTET + first) * TILE_ROWS + SUMS.rows.index(lane)
            shared.store(own + row, from_lanes(pair).bitcast(I32))
        if self._normalizes:
            shared.store(own + (self._pitch - 1), runs.squares().bitcast(I32))
        barrier()
        fetch_ahead(k)
        for place, residual in zip(places, residuals, strict=True):
            with when((place < self._width) & ((row := first_row + place) < problem.rows)):
                total, *others = self._sums(shared, place, len(views))
                if self.gate is None:
                    operands.store(k.group_y, row, total, residual)
                    continue
                up, gate = (
                    _with_epilogue(k, problem, total, row),
                    _with_epilogue(views[1], self.gate.problem, others[0], row),
                )
                k.bind("result", F32).store(row, self.gate.glu.apply(k.device, gate, up))

    def _cells(self, views: Sequence[Builder], operands: Operands, first_row: Value, block: Value) -> list[list[Cell]]:
        """Starts their loads. In each quartet, all cells have the scales of the lane's own."""
        problem, device, lane = self.problem, views[0].device, views[0].thread % WARP
        count, first = self._width // TILE_ROWS, first_row // TILE_ROWS
        is_ragged = problem.tiles % count  # else the tiles' distances are constants in the loads
        tiles = [operands.tile(first + own) if is_ragged else operands.tile(first) + own for own in range(count)]
        places, quartets = list(itertools.product(views, tiles)), []
        for quartet in (places[start : start + QUARTET] for start in range(0, self.tiles, QUARTET)):
            starts = [InTurn(view.bind("scales").address()).address(operands.scales_at(at, 0)) for view, at in quartet]
            along = as_value(operands.scales_at(0, block)) + (lane // 4 if problem.layout.scale_words else 0)
            scales, cells = InTurn(pick(lane % QUARTET, starts), is_read_once=True).load(along), []
            for view, tile in quartet:
                codes = InTurn(view.bind("codes").address(), is_read_once=True)
                cells.append(Cell(device, problem, lane, codes, operands.codes_at(tile, block), scales))
            quartets.append(cells)
        return quartets

    def _add_run(
        self,
        lane: Value,
        share: Share,
        runs: TokenRuns,
        number: int,
        cells: Sequence[list[list[Cell]]],
        totals: list[list[Value]],
    ) -> None:
        """`cells` are by group and quartet, and `totals` by quartet and row."""
        run, (bits, factors, seeds) = share.runs[number], runs.read(number)
        planes = [BitPlanes(self.problem, lane, bits, 4 * side, group.number) for side, group in enumerate(run)]
        gain = encoding_of(self.problem.format, centred=False).gain
        for quartet, pair in enumerate(totals):
            sums = SUMS.by_column(seeds)
            for side in range(len(run)):
                sums = planes[side].add_products(cells[side][quartet], side, sums)
            for side, group in enumerate(run):
                terms = cells[side][quartet][0].scaled(sums, gain).column(side)
                pair[:] = [
                    select(share.has(group.step), fma(term, factors[side], total), total)
                    for term, total in zip(terms, pair, strict=True)
                ]

    def _sums(self, shared: Buffer, place: Value, matrices: int) -> list[Value]:
        """Of each matrix's row at that place in the workgroup."""

        def over_warps(at: Index) -> Value:
            parts = (shared.load(at + (self._first_sum + warp * self._pitch)) for warp in range(self.warps))
            return functools.reduce(Value.__add__, (part.bitcast(F32) for part in parts))

        sums = [over_warps(place + number * self._width) for number in range(matrices)]
        if not self._normalizes:
            return sums
        factor = elementary.norm_factor(over_warps(self._pitch - 1), self.problem.depth, self.problem.norm_eps)
        return [total * factor for total in sums]


def _with_epilogue(k: Builder, problem: Matmul, total: Value, row: Value) -> Value:
    return BoundEpilogue(k, problem.epilogue, problem.rows).apply(total, row, row) if problem.epilogue else total
