"""Multi-column mat-vecs for any GPU. A thread decodes four rows of a block once, and uses them for every column.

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
from ternq_iree.kernels import decode, floats, gpu_isa
from ternq_iree.kernels.builder import Buffer, Builder, barrier, loop, when
from ternq_iree.kernels.gpu_prepare import Rounder
from ternq_iree.kernels.operands import ACTIVATIONS, CODES, SCALES, Operands
from ternq_iree.kernels.problem import INVARIANT_TOKENS, Matmul, Schedule
from ternq_iree.kernels.staging import CHUNK, Columns, Floats
from ternq_iree.kernels.values import F32, I32, Index, Value, ceil_div, constant, fma, from_lanes, pick
from ternq_iree.layout import TILE_ROWS

_ROWS = 4  # of a thread: one 16-byte load holds a word of each
_TEAM = TILE_ROWS // _ROWS


class _Rows:
    """The weights of one thread."""

    def __init__(self, k: Builder, problem: Matmul, operands: Operands, tile: Index, part: Value):
        self.device, self.problem = k.device, problem
        self._operands, self._tile, self._part = operands, operands.tile(tile), part
        self._codes = k.bind(CODES, lanes=4)
        self._scales = k.bind(SCALES, lanes=2 if problem.layout.scale_words else 0)

    def words(self, block: Index, plane: int, word: int) -> list[Value]:
        at = self._operands.codes_at(self._tile, block, plane) + word * TILE_ROWS
        if word < self.problem.layout.words:
            return self._codes.load(at + self._part * _ROWS, 4).lanes()
        pairs = self._codes.load(at + self._part // 2 * 4, 4).lanes()
        mine = [pick(self._part % 2, pairs[i::2]) for i in (0, 1)]
        return [decode.odd_bytes_as_word(pair >> shift) for pair in mine for shift in (0, 16)]

    def scales(self, block: Index, plane: int) -> list[Value]:
        at = self._operands.scales_at(self._tile, block, plane)
        if not self.problem.layout.scale_words:
            return [self._scales.load(at).bitcast(F32)] * _ROWS
        pairs = self._scales.load(at + self._part * 2, 2).lanes()
        return [floats.widen(self.device, pair >> shift, "f16", finite=True) for pair in pairs for shift in (0, 16)]


@dataclass(frozen=True)
class _MatVec(Schedule):
    tiles: int  # row tiles in a workgroup
    splits: int  # threads that share a row
    columns: int
    unroll: int  # 1: a block's digits are unrolled, which takes longer to compile

    ordering_fields: ClassVar = ("splits",)
    switches: ClassVar[tuple[str, ...]] = ("unroll",)

    @property
    def threads(self) -> int:
        return self.tiles * self.splits * _TEAM

    def shared_bytes(self, problem: Matmul) -> int:
        return self.threads * self.columns * _ROWS * 4 if self.splits > 1 else 0

    def adapted(self, problem: Matmul) -> Self:
        return dataclasses.replace(self, columns=problem.columns(self.columns))

    def misfit(self, problem: Matmul, device: Device) -> str | None:
        if self.columns > (1 if problem.experts else 16):
            return "it has too many columns"
        return super().misfit(problem, device)

    @classmethod
    def default(cls, problem: Matmul, device: Device) -> Self:
        columns = problem.columns(device.columns)
        passes = ceil_div(problem.batch, INVARIANT_TOKENS)
        # Split K until every multiprocessor has about 512 threads, and then evenly.
        wanted = min(ceil_div(device.units * 512, problem.tiles * passes * _TEAM), 32, problem.blocks)
        splits = ceil_div(problem.blocks, ceil_div(problem.blocks, wanted))
        return cls(
            min(max(1, 16 // splits), problem.tiles),
            splits,
            columns,
            int(device.measured and problem.rounds_activations),
        )

    @classmethod
    def candidates(cls, problem: Matmul, device: Device) -> Iterator[Self]:
        even_splits = {ceil_div(problem.blocks, ceil_div(problem.blocks, most)) for most in (1, 4, 8, 16, 24, 48)}
        for tiles, splits, most in itertools.product((1, 2, 4, 8), sorted(even_splits), (4, 8, 16)):
            if 32 <= tiles * splits * _TEAM <= 512:
                yield cls(tiles, splits, problem.columns(most), int(problem.rounds_activations))

    def grid(self, problem: Matmul, slots: Index) -> tuple[Index, Index]:
        return ceil_div(problem.tiles, self.tiles), ceil_div(slots, self.columns)

    @abc.abstractmethod
    def group_sums(
        self, k: Builder, rows: _Rows, activations: Buffer, tokens: list[Index], block: Index, group: int, plane: int
    ) -> list[Value]:
        """For each column and row: one group's products, before the weights' scale."""

    def activations(
        self, k: Builder, problem: Matmul, operands: Operands, first_slot: Value
    ) -> tuple[Buffer, list[Index]]:
        """The staged activations, and where in them each column's token is."""
        return k.bind(ACTIVATIONS, lanes=4), [operands.token(first_slot + column) for column in range(self.columns)]

    def emit(self, k: Builder, problem: Matmul) -> None:
        operands, teams = Operands(k, problem), self.tiles * _TEAM
        team, split = k.thread % teams, k.thread // teams
        rows = _Rows(k, problem, operands, k.group_x * self.tiles + team // _TEAM, team % _TEAM)
        first_slot, first_row = k.group_y * self.columns, k.group_x * (self.tiles * TILE_ROWS)
        activations, tokens = self.activations(k, problem, operands, first_slot)

        def add_block(step: Index, totals: list[Value]) -> list[Value]:
            block = split + step * self.splits
            for plane in range(len(problem.format.planes)):
                scales = rows.scales(block, plane)
                for group in range(problem.groups_per_block):
                    sums = self.group_sums(k, rows, activations, tokens, block, group, plane)
                    totals = [fma(sums[i], scales[i % _ROWS], total) for i, total in enumerate(totals)]
            return totals

        steps: Index = problem.blocks // self.splits
        if problem.blocks % self.splits:
            steps = (problem.blocks + self.splits - 1 - split) // self.splits
        totals = loop(steps, add_block, [constant(0, F32)] * (self.columns * _ROWS))
        vectors = [from_lanes(totals[i : i + _ROWS]) for i in range(0, len(totals), _ROWS)]
        if self.splits == 1:
            for column, vector in enumerate(vectors):
                operands.store(first_slot + column, first_row + team * _ROWS, vector)
            return

        width = teams * _ROWS
        shared = k.scratch(self.splits * self.columns * width, F32)
        for column, vector in enumerate(vectors):
            shared.store(split * (self.columns * width) + team * _ROWS + column * width, vector)
        barrier()

        def sum_over_splits(step: Index, _: list[Value]) -> None:
            cell = k.thread + step * self.threads
            with when(cell < self.columns * width):
                parts = [shared.load(cell + part * self.columns * width) for part in range(self.splits)]
                total = functools.reduce(Value.__add__, parts)
                operands.store(first_slot + cell // width, first_row + cell % width, total)

        loop(ceil_div(self.columns * width, self.threads), sum_over_splits)


@dataclass(frozen=True)
class GpuDot(_MatVec):
    family = "gpu-dot"
    summary = "packed int8 dot products"
    switches: ClassVar = ("unroll", "fused")

    fused: int = 0  # 1: each workgroup rounds the activations itself, to the same bits, which saves a dispatch

    @classmethod
    def refusal(cls, problem: Matmul, device: Device) -> str | None:
        if device.is_cpu or not device.dot or not problem.rounds_activations:
            return "it needs a GPU with integer dot products, and int8 activations"
        return None

    @classmethod
    def default(cls, problem: Matmul, device: Device) -> Self:
        """On a large Vulkan device a dispatch costs more than rounding a few tokens once on each multiprocessor."""
        schedule = super().default(problem, device)
        if not (device.is_spirv and device.measured and problem.batch <= 2):
            return schedule
        most = 768 // (schedule.splits * _TEAM)
        tiles = ceil_div(problem.tiles, device.units * ceil_div(problem.tiles, device.units * most))
        fused = dataclasses.replace(schedule, tiles=tiles, fused=1)
        return schedule if fused.misfit(problem, device) else fused

    @classmethod
    def candidates(cls, problem: Matmul, device: Device) -> Iterator[Self]:
        for schedule in super().candidates(problem, device):
            yield schedule
            if problem.batch <= INVARIANT_TOKENS and schedule.threads >= 256:
                yield dataclasses.replace(schedule, fused=1)

    def adapted(self, problem: Matmul) -> Self:
        return dataclasses.replace(super().adapted(problem), fused=int(self.fused and not problem.rotated))

    def misfit(self, problem: Matmul, device: Device) -> str | None:
        if self.fused and (problem.rotated or self.threads % (problem.group // CHUNK)):
            return "rounding in the kernel needs whole groups of threads, and no rotation"
        return super().misfit(problem, device)

    def shared_bytes(self, problem: Matmul) -> int:
        rounded = Columns(problem.depth, problem.group).words(self.columns) + 2 * self.threads
        return super().shared_bytes(problem) + 4 * self.fused * rounded

    def staging(self, problem: Matmul) -> Columns | None:
        return None if self.fused else Columns(problem.depth, problem.group)

    def activations(
        self, k: Builder, problem: Matmul, operands: Operands, first_slot: Value
    ) -> tuple[Buffer, list[Index]]:
        if not self.fused:
            return super().activations(k, problem, operands, first_slot)
        staging, chunks = Columns(problem.depth, problem.group), problem.depth // CHUNK
        shared, rounder = k.scratch(staging.words(self.columns), lanes=4), Rounder(k, staging, self.threads)
        x = floats.FloatInput(k, ACTIVATIONS, problem.input)

        def round_chunks(step: Index, _: list[Value]) -> None:
            task = k.thread + step * self.threads
            column, chunk = task // chunks, task % chunks
            first = operands.token(first_slot + column) * problem.depth + chunk * CHUNK
            values = [value for quad in range(0, CHUNK, 4) for value in x.load(first + quad).lanes()]
            rounder.store_columns(shared, column, chunk, values, column < self.columns)

        loop(ceil_div(self.columns * chunks, self.threads), round_chunks)
        barrier()
        return shared, list(range(self.columns))

    def group_sums(
        self, k: Builder, rows: _Rows, activations: Buffer, tokens: list[Index], block: Index, group: int, plane: int
    ) -> list[Value]:
        problem, fmt, staging = rows.problem, rows.problem.format, Columns(rows.problem.depth, rows.problem.group)
        index = block * problem.groups_per_block + group
        first_quad = group * problem.group // 4
        quads = problem.layout.quads[first_quad : first_quad + problem.group // 4]
        words = {word: rows.words(block, plane, word) for word in sorted({quad.word for quad in quads})}

        def add_chunk(chunk: Index, sources: list[tuple[int, Index]], sums: list[Value]) -> list[Value]:
            codes = [[decode.quad_codes(k.device, fmt, row, digit) for row in words[word]] for word, digit in sources]
            for column, token in enumerate(tokens):
                bytes_ = activations.load(staging.chunk(token, index, chunk), 4).lanes()
                for quad, row in itertools.product(range(4), range(_ROWS)):
                    cell = column * _ROWS + row
                    sums[cell] = gpu_isa.dot4(k.device, codes[quad][row], bytes_[quad], sums[cell])
            return sums

        sums, done = [constant(0, I32)] * (len(tokens) * _ROWS), 0
        for run in (
            () if self.unroll else itertools.takewhile(lambda r: len(r.words) % 4 == 0, decode.runs_of(fmt, group))
        ):

            def add_digit(digit: Index, first: Index, sums: list[Value], run: decode.Run = run) -> list[Value]:
                for i in range(0, len(run.words), 4):
                    chunk = first % problem.group // CHUNK + i // 4
                    sums = add_chunk(chunk, [(word, digit) for word in run.words[i : i + 4]], sums)
                return sums

            sums = decode.loop_over_digits(fmt, run, add_digit, sums)
            done += len(run.words) * len(run.digits) // 4
        for chunk in range(done, staging.chunks):
            sums = add_chunk(chunk, [(quad.word, quad.digit) for quad in quads[4 * chunk : 4 * chunk + 4]], sums)
        summaries = [activations.load(staging.chunk(token, index, staging.chunks), 4) for token in tokens]
        return [
            (total * fmt.slope - summaries[i // _ROWS][1] * fmt.zero).to(F32) * summaries[i // _ROWS][0].bitcast(F32)
            for i, total in enumerate(sums)
        ]


@dataclass(frozen=True)
class GpuFloat(_MatVec):
    family = "gpu-float"
    summary = "float32 multiply-adds on unrounded activations"

    @classmethod
    def refusal(cls, problem: Matmul, device: Device) -> str | None:
        return "it needs a GPU" if device.is_cpu else None

    def staging(self, problem: Matmul) -> Floats:
        return Floats(problem.depth, problem.group)

    def group_sums(
        self, k: Builder, rows: _Rows, activations: Buffer, tokens: list[Index], block: Index, group: int, plane: int
    ) -> list[Value]:
        problem, fmt = rows.problem, rows.problem.format
        starts = [token * problem.depth + block * fmt.block for token in tokens]
        sums = [constant(0, F32)] * (len(tokens) * _ROWS)
        for run in decode.runs_of(fmt, group):
            words = list(zip(*(rows.words(block, plane, word) for word in run.words), strict=True))

            def add_digit(digit: Index, first: Index, sums: list[Value], words: list = words) -> list[Value]:
                levels = [[v for word in row for v in decode.levels(k.device, fmt, word, digit)] for row in words]
                for quad, (column, start) in itertools.product(range(0, len(levels[0]), 4), enumerate(starts)):
                    xs = activations.load(start + first + quad, 4).bitcast(F32).lanes()
                    for i, row in itertools.product(range(4), range(_ROWS)):
                        sums[column * _ROWS + row] = fma(levels[row][quad + i], xs[i], sums[column * _ROWS + row])
                return sums

            sums = decode.loop_over_digits(fmt, run, add_digit, sums, bool(self.unroll))
        return sums
