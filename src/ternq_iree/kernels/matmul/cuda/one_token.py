"""`cuda-mma` for one token: weights go straight to registers, and meet its bit planes there.

Such a kernel is as short as a few trips to memory, so it asks for all that it reads before it waits for any. Its float
sums are in the order of the kernel for 8 tokens.
"""

import functools
import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from ternq_iree.core.layout import TILE_ROWS
from ternq_iree.kernels.fetching import fetch_ahead
from ternq_iree.kernels.isa import cuda_isa, gpu_isa
from ternq_iree.kernels.lang import elementary, floats
from ternq_iree.kernels.lang.builder import Buffer, Builder, barrier, when
from ternq_iree.kernels.lang.fragment import Fragment
from ternq_iree.kernels.lang.values import (
    F32,
    I32,
    I64,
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
from ternq_iree.kernels.matmul.cuda.activations import TOKEN_SHARES
from ternq_iree.kernels.matmul.cuda.bit_planes import QUARTET, BitPlanes, transposed
from ternq_iree.kernels.matmul.cuda.fragments import SUMS, WARP, Cell, encoding_of
from ternq_iree.kernels.matmul.epilogue import BoundEpilogue
from ternq_iree.kernels.matmul.operands import Operands
from ternq_iree.kernels.matmul.problem import Matmul
from ternq_iree.kernels.prologue.sources import Glu
from ternq_iree.kernels.prologue.staging import CHUNK, Fragments
from ternq_iree.kernels.tiles.unpack import EACH_BYTE

FENCE = cuda_isa.end_block
RUN = 4 * WARP  # activations that a warp takes at once, a quad to a lane
_RUNS_AT_ONCE = 10  # whose floats are in registers together


class _Group(NamedTuple):
    step: int  # along the warp's own blocks
    number: int  # in its block


class _Rounded(NamedTuple):
    """A run."""

    quad: Value
    scales: list[Value]  # of its groups


def shared_words(tiles: int, warps: int) -> int:
    """Each warp's sums, and its squares."""
    return warps * (ceil_div(tiles, QUARTET) * QUARTET * TILE_ROWS + 2)


class _Share:
    """A warp's share of K: every so many blocks. Those past the end repeat the last, and are left out of the sums."""

    def __init__(self, problem: Matmul, warp: Value, warps: int):
        self._problem, self._warp, self._warps = problem, warp, warps
        self.steps, count = ceil_div(problem.blocks, warps), RUN // problem.group
        groups = list(itertools.starmap(_Group, itertools.product(range(self.steps), range(problem.groups_per_block))))
        self.runs = [groups[first : first + count] for first in range(0, len(groups), count)]

    def block(self, step: int) -> Value:
        block = self._warp + step * self._warps
        return block if self.has(step) is True else minimum(block, self._problem.blocks - 1)

    def has(self, step: int) -> Value | bool:
        left = self._problem.blocks - step * self._warps
        return left >= self._warps or self._warp < left

    def index(self, group: _Group) -> Value:
        return self.block(group.step) * self._problem.groups_per_block + group.number


class _Streamed(Buffer):
    """Words of weights from an address on, as `Cell` reads a buffer. A constant in an index stays one in the load."""

    def __init__(self, start: Value):
        self._start = start

    def address(self, at: Index = 0) -> Value:
        at = as_value(at)
        return self._start + at.base.to(I64, signed=False) * 4 + 4 * at.addend

    def load(self, at: Index, lanes: int = 0) -> Value:
        return from_lanes(cuda_isa.load_once(self.address(at), lanes))


def _read(k: Builder, name: str, at: Index, count: int = 1) -> list[Value]:
    """Words of an input, in their turn among the weights' loads."""
    return cuda_isa.load_once(_Streamed(k.bind(name).address()).address(as_value(at)), count, "relaxed.cta")


def _with_epilogue(k: Builder, problem: Matmul, total: Value, row: Value) -> Value:
    return BoundEpilogue(k, problem.epilogue, problem.rows).apply(total, row, row) if problem.epilogue else total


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
    def _normalizes(self) -> bool:
        return self.is_fused and self.problem.norm_eps is not None

    @property
    def _own_tiles(self) -> int:
        """Of the result."""
        return self.tiles // 2 if self.gate else self.tiles

    def emit(self, k: Builder) -> None:
        problem, lane, warp = self.problem, k.thread % WARP, cuda_isa.warp_of(k.thread)
        operands, share = Operands(k, problem), _Share(problem, warp, self.warps)
        views = [k, self.gate.view] if self.gate else [k]
        loaded_steps: list[list[list[Cell]]] = []
        batches = [share.runs[first : first + _RUNS_AT_ONCE] for first in range(0, len(share.runs), _RUNS_AT_ONCE)]

        def load_before(end: int) -> None:
            for step in range(len(loaded_steps), min(end, share.steps)):
                loaded_steps.append(self._cells(k, views, operands, share, step))
                if step == share.steps - 1:
                    fetch_ahead(k)
                if step == min(end, share.steps) - 1:
                    FENCE(step)

        if problem.is_stage(k.device) and not problem.experts:
            load_before(self.ahead)
            cuda_isa.mark_inputs_needed([view.binding(name) for view in views for name in ("codes", "scales")])
        totals = [[constant(0, F32)] * 2 for _ in range(0, self.tiles, QUARTET)]
        squares = [constant(0, F32)] * self._normalizes
        for runs in batches:
            loaded = [self._load_run(k, share, operands.token(k.group_y), run) for run in runs]
            if runs is batches[0]:
                rows = [k.group_y * problem.rows + minimum(row, problem.rows - 1) for _, row in self._results(k)]
                residuals = [_read(k, "residual", row)[0].bitcast(F32) if problem.residual else None for row in rows]
            load_before(self.ahead)
            rounded = self._round(k, share, runs, loaded, squares) if self.is_fused else loaded
            for run, (quad, scales) in zip(runs, rounded, strict=True):
                load_before(run[-1].step + 1)
                cells = [loaded_steps[group.step] for group in run]
                self._add_run(k, share, run, _Rounded(quad, scales), cells, totals)
                if run[-1].number == problem.groups_per_block - 1:
                    load_before(run[-1].step + 1 + self.ahead)
        shared, pitch = k.scratch(shared_words(self.tiles, self.warps), F32), shared_words(self.tiles, 1)
        for first, pair in zip(range(0, self.tiles, QUARTET), totals, strict=True):
            shared.store(warp * pitch + (lane % QUARTET + first) * TILE_ROWS + SUMS.rows.index(lane), from_lanes(pair))
        if squares:
            [of_warp] = Fragment(TOKEN_SHARES, squares).reduce_rows(k.device, Value.__add__)
            shared.store(warp * pitch + (pitch - 1), of_warp)
        barrier()

        def over_warps(at: Index) -> Value:
            return functools.reduce(Value.__add__, (shared.load(at + other * pitch) for other in range(self.warps)))

        width = self._own_tiles * TILE_ROWS
        for (place, row), residual in zip(self._results(k), residuals, strict=True):
            with when(place < width):
                sums = [over_warps(place + side * width) for side in range(len(views))]
                if squares:
                    factor = elementary.norm_factor(over_warps(pitch - 1), problem.depth, problem.norm_eps)
                    sums = [total * factor for total in sums]
                if self.gate is None:
                    operands.store(k.group_y, row, sums[0], residual)
                    continue
                with when(row < problem.rows):
                    up, gate = map(_with_epilogue, views, (problem, self.gate.problem), sums, (row, row))
                    k.bind("result", F32).store(row, self.gate.glu.apply(k.device, gate, up))

    def _results(self, k: Builder) -> list[tuple[Value, Value]]:
        """Those that the thread may write: their places in the workgroup, and their rows."""
        width = self._own_tiles * TILE_ROWS
        return [(place := k.thread + first, k.group_x * width + place) for first in range(0, width, k.threads)]

    def _cells(
        self, k: Builder, views: Sequence[Builder], operands: Operands, share: _Share, step: int
    ) -> list[list[Cell]]:
        """Starts their loads. In each quartet, all cells have the scales of the lane's own."""
        problem, lane, block, first = self.problem, k.thread % WARP, share.block(step), k.group_x * self._own_tiles
        is_whole = problem.tiles % self._own_tiles == 0
        tiles = [
            operands.tile(first) + own if is_whole else operands.tile(first + own) for own in range(self._own_tiles)
        ]
        places, quartets = list(itertools.product(views, tiles)), []
        for quartet in (places[start : start + QUARTET] for start in range(0, self.tiles, QUARTET)):
            starts = [_Streamed(v.bind("scales").address()).address(operands.scales_at(t, 0)) for v, t in quartet]
            along = as_value(operands.scales_at(0, block)) + (lane // 4 if problem.layout.scale_words else 0)
            scales = _Streamed(pick(lane % QUARTET, starts)).load(along, 1)[0]
            cells = [
                (_Streamed(view.bind("codes").address()), operands.codes_at(tile, block)) for view, tile in quartet
            ]
            quartets.append([Cell(k.device, problem, lane, codes, at, scales) for codes, at in cells])
        return quartets

    def _side(self, k: Builder) -> Index:
        """The lane's group within a run."""
        return k.thread % WARP // (self.problem.group // 4) if self.problem.group < RUN else 0

    def _load_run(self, k: Builder, share: _Share, token: Index, run: Sequence[_Group]) -> Any:
        """As the prologue rounded it, or else the lane's floats, and those of any gain or gate."""
        problem, lane, first = self.problem, k.thread % WARP, share.index(run[0])
        if run[0].step == run[-1].step:
            index = first + minimum(self._side(k), len(run) - 1)
        elif share.has(run[-1].step) is True:
            index = first + self._side(k) * self.warps
        else:
            index = pick(self._side(k), [first, share.index(run[-1])])
        within = lane % (problem.group // 4)
        if not self.is_fused:
            staging = Fragments(problem.depth, problem.group)
            record, column = functools.partial(staging.record, k.tokens, token), token % Fragments.TOKENS
            [quad] = _read(k, "x", record(index) + within // 4 * WARP + column * 4 + lane % 4)
            scales = [_read(k, "x", record(share.index(group)) + staging.scale_offset + column)[0] for group in run]
            return _Rounded(quad, [scale.bitcast(F32) for scale in scales])
        quad, dtype = index * (problem.group // 4) + within, "f32" if problem.has_prologue else problem.input

        def floats_of(name: str) -> list[Value]:
            at = quad if name == "gain" else quad + token * (problem.depth // 4)
            if dtype == "f32":
                return [word.bitcast(F32) for word in _read(k, name, at * 4, 4)]
            return [floats.widen(k.device, word >> s, dtype) for word in _read(k, name, at * 2, 2) for s in (0, 16)]

        return list(map(floats_of, ("up", "gate") if problem.gating else ("x", "gain")[: 1 + self._normalizes]))

    def _round(
        self, k: Builder, share: _Share, runs: Sequence[Sequence[_Group]], loaded: Sequence[Any], squares: list[Value]
    ) -> list[_Rounded]:
        """As `RawActivations` does, to the bit. Each lane divides for one group, so there is one division."""
        problem, lane, side, count = self.problem, k.thread % WARP, self._side(k), RUN // self.problem.group
        quads, peaks = [], constant(0, I32)
        for number, (run, (quad, *other)) in enumerate(zip(runs, loaded, strict=True)):
            if squares:
                total = functools.reduce(lambda total, v: fma(v, v, total), quad, constant(0, F32))
                for level in range((problem.group // CHUNK).bit_length() - 1):
                    total += gpu_isa.from_other_lane(k.device, total, 4 << level)
                for own, group in enumerate(run):
                    part = cuda_isa.from_lane(total.bitcast(I32), lane % 4 + own * WARP // 2).bitcast(F32)
                    squares[0] = select(share.has(group.step), squares[0] + part, squares[0])
                quad = list(map(Value.__mul__, quad, other[0]))
            elif problem.gating:
                quad = list(map(functools.partial(Glu(problem.gating).apply, k.device), other[0], quad))
            quads.append(quad)
            peak = functools.reduce(cuda_isa.larger_magnitude, quad).bitcast(I32)
            for own in range(len(run)):
                largest = cuda_isa.warp_maximum(peak if count == 1 else select(as_value(side).equals(own), peak, 0))
                peaks = select(lane.equals(number * count + own), largest, peaks)
        factors, scales = (each.bitcast(I32) for each in floats.int8_scaling(k.device, peaks))
        rounded = []
        for number, (run, quad) in enumerate(zip(runs, quads, strict=True)):
            factor = cuda_isa.from_lane(factors, as_value(side + number * count)).bitcast(F32)
            packed = gpu_isa.pack_bytes(k.device, [floats.round_to_bytes(k.device, v * factor) for v in quad])
            own_scales = [cuda_isa.from_lane(scales, as_value(number * count + own)) for own in range(len(run))]
            rounded.append(_Rounded(packed, [scale.bitcast(F32) for scale in own_scales]))
        return rounded

    def _add_run(
        self,
        k: Builder,
        share: _Share,
        run: Sequence[_Group],
        rounded: _Rounded,
        cells: Sequence[list[list[Cell]]],
        totals: list[list[Value]],
    ) -> None:
        """`cells` are by group and quartet, and `totals` by quartet and row."""
        problem, lane, gain = self.problem, k.thread % WARP, encoding_of(self.problem.format, centred=False).gain
        bits = transposed(k.device, lane, rounded.quad)
        planes = [BitPlanes(problem, lane, bits, 4 * side, group.number) for side, group in enumerate(run)]
        # Sums start at MAGIC_BITS, so that they read as floats, less the zero's share. One sum takes both groups'.
        lowered = gpu_isa.dot4(k.device, rounded.quad, constant(0xFF * EACH_BYTE, I32), constant(0, I32))
        both = cuda_isa.warp_sum(lowered << self._side(k) * 16) + 0x8000
        seeds = SUMS.by_column(
            [(both & 0xFFFF) + (floats.MAGIC_BITS - 0x8000), both.signed_shift(16) + floats.MAGIC_BITS]
        )
        for quartet, pair in enumerate(totals):
            sums = seeds
            for side in range(len(run)):
                sums = planes[side].add_products(cells[side][quartet], side, sums)
            for side, group in enumerate(run):
                terms, factor = (
                    cells[side][quartet][0].scaled(sums, gain).column(side),
                    rounded.scales[side] * (1 / gain),
                )
                pair[:] = [
                    select(share.has(group.step), fma(term, factor, total), total)
                    for term, total in zip(terms, pair, strict=True)
                ]
