"""Mat-vecs on rounded activations, for any GPU: through packed dot products, or through bit planes."""

import dataclasses
import functools
import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import ClassVar, Self

from ternq_iree.core.devices import CUDA, METAL, Device
from ternq_iree.kernels.isa import gpu_isa
from ternq_iree.kernels.lang import elementary
from ternq_iree.kernels.lang.builder import Builder, Kernel, barrier, when
from ternq_iree.kernels.lang.collectives import Collective
from ternq_iree.kernels.lang.values import F32, I32, Index, Value, constant, fma
from ternq_iree.kernels.matmul.operands import Operands
from ternq_iree.kernels.matmul.portable.matvec import Activations, MatVec
from ternq_iree.kernels.matmul.problem import Matmul
from ternq_iree.kernels.prologue.on_gpu import Rounder
from ternq_iree.kernels.prologue.sources import Glu, Plain, Source
from ternq_iree.kernels.prologue.staging import CHUNK, BitPlanes, Columns
from ternq_iree.kernels.schedule import INVARIANT_TOKENS
from ternq_iree.kernels.tiles import unpack
from ternq_iree.kernels.tiles.gpu_rows import ThreadRows

MOST_JOINED_FLOATS = 32768  # of attention's splits. On the H100 so many take a mat-vec a fraction of a barrier's time


def _scaled(rows: ThreadRows, sums: list[Value], summaries: list[Value]) -> list[Value]:
    """From sums over raw codes, and each column's scale and sum, to sums over levels."""
    fmt, each_cell = rows.problem.format, [summary for summary in summaries for _ in range(rows.count)]
    return [
        (total * fmt.slope - summary[1] * fmt.zero).to(F32) * summary[0].bitcast(F32)
        for total, summary in zip(sums, each_cell, strict=True)
    ]


class _Norm:
    """An RMSNorm inside a mat-vec. Its squares are summed by groups, in an order that no tiling changes."""

    def __init__(self, k: Builder, problem: Matmul, columns: int):
        self._device, self._problem, self._groups = k.device, problem, problem.depth // problem.group
        self._gain, self._squares = k.bind("gain", F32, lanes=4), k.scratch(columns * self._groups, F32)
        self._group = Collective(k, problem.group // CHUNK)

    def gained(self, column: Value, chunk: Value, values: list[Value], wanted: Value) -> list[Value]:
        """A chunk times its gains. All threads call it."""
        gains = [gain for quad in range(0, CHUNK, 4) for gain in self._gain.load(chunk * CHUNK + quad, 4).lanes()]
        own = functools.reduce(lambda total, value: fma(value, value, total), values, constant(0, F32))
        squares = self._group.all_reduce("squares", Value.__add__, own)
        with when(wanted & (chunk % self._group.size).equals(0)):
            self._squares.store(column * self._groups + chunk // self._group.size, squares)
        return list(map(Value.__mul__, values, gains))

    def factors(self) -> list[Value]:
        """Each column's, after a barrier."""
        problem, factors = self._problem, []
        for first in range(0, self._squares.size, self._groups):
            terms = (self._squares.load(first + group) for group in range(self._groups))
            [squares] = gpu_isa.settled(self._device, [functools.reduce(Value.__add__, terms)])
            factors.append(elementary.norm_factor(squares, problem.depth, problem.norm_eps))
        return factors


@dataclass(frozen=True)
class GpuDot(MatVec):
    family = "gpu-dot"
    summary = "packed int8 dot products"
    switches: ClassVar = ("unroll", "ahead", "fused")

    fused: int = 0  # 1: each workgroup rounds the activations itself, to the same bits, which saves a dispatch

    @classmethod
    def refusal(cls, problem: Matmul, device: Device) -> str | None:
        if device.is_cpu or not device.dot or not problem.rounds_activations:
            return "it needs a GPU with integer dot products, and int8 activations"
        return None

    @classmethod
    def default(cls, problem: Matmul, device: Device) -> Self:
        """Except on CUDA, a dispatch costs more than rounding one token once on each multiprocessor."""
        schedule = super().default(problem, device)
        most_tokens = INVARIANT_TOKENS if device.fuses_rounding else int(device.target != CUDA and not problem.experts)
        if problem.has_prologue or problem.batch > most_tokens:
            return schedule
        fused = schedule._fused(problem, device)
        return schedule if fused.misfit(problem, device) else fused

    def _fused(self, problem: Matmul, device: Device) -> Self:
        """With workgroups so large that they come in few, whole waves over the multiprocessors."""
        per_tile, columns = 16 // self.rows, problem.columns(min(4, device.columns))
        tiles = problem.even_tiles(device, max(1, min(768, device.max_threads) // (self.splits * per_tile)))
        if tiles * per_tile * self.splits % (problem.group // CHUNK):  # neighbouring threads round a group together
            tiles += 1
        ahead = int(device.fuses_rounding)
        return dataclasses.replace(self, teams=tiles * per_tile, columns=columns, ahead=ahead, fused=1)

    @classmethod
    def candidates(cls, problem: Matmul, device: Device) -> Iterator[Self]:
        for schedule in super().candidates(problem, device):
            yield schedule
            if problem.batch <= INVARIANT_TOKENS and schedule.rows == 4:
                yield from (dataclasses.replace(schedule._fused(problem, device), ahead=ahead) for ahead in (0, 1))

    def adapted(self, problem: Matmul) -> Self:
        return dataclasses.replace(super().adapted(problem), fused=int(self.fused and not problem.has_prologue))

    def refitted(self, problem: Matmul, device: Device) -> Self:
        """Taking in a norm or a GLU changes the last bits. So it happens if one column fits, whatever the batch."""
        if self.takes_in_norm(problem, device) or (device.fuses_rounding and problem.may_take_in_gating):
            fused = dataclasses.replace(self, rows=4)._fused(problem, device)
            for most in range(fused.columns, 0, -1):
                if not (narrowed := dataclasses.replace(fused, columns=problem.columns(most))).misfit(problem, device):
                    return narrowed
        return dataclasses.replace(self, fused=0) if self.misfit(problem, device) else self

    def misfit(self, problem: Matmul, device: Device) -> str | None:
        needs_dispatch = problem.has_prologue and problem.norm_eps is None and not problem.may_take_in_gating
        if self.fused and (needs_dispatch or self.threads % (problem.group // CHUNK)):
            return "rounding in the kernel needs whole groups of threads, and no rotation or long GLU"
        if self.fused and self.columns * problem.depth > 6 * CHUNK * self.threads:
            return "a thread would round more activations than its registers hold"
        return super().misfit(problem, device)

    def shared_bytes(self, problem: Matmul) -> int:
        rounded = Columns(problem.depth, problem.group).words(self.columns) + 2 * self.threads
        squares = self.normalizes(problem) * (self.columns * problem.depth // problem.group + self.threads)
        return super().shared_bytes(problem) + 4 * self.fused * (rounded + squares)

    def staging(self, problem: Matmul) -> Columns | None:
        return None if self.fused else Columns(problem.depth, problem.group)

    def _source(self, problem: Matmul) -> Source:
        return Glu(problem.gating) if problem.gating else Plain(problem.input)

    def joining(self, problem: Matmul, splits: int, device: Device) -> Self | None:
        """This tiling for a `JoiningDot`, where that pays: each workgroup reads all of attention's splits."""
        is_small = problem.batch <= INVARIANT_TOKENS and problem.batch * splits * problem.depth <= MOST_JOINED_FLOATS
        if device.target == CUDA or not is_small:
            return None
        fused = self._fused(problem, device)
        return None if fused.misfit(dataclasses.replace(problem, has_prologue=False), device) else fused

    def activations(self, k: Builder, problem: Matmul, operands: Operands, first_slot: Value) -> Activations:
        if not self.fused:
            return super().activations(k, problem, operands, first_slot)
        staging, chunks = Columns(problem.depth, problem.group), problem.depth // CHUNK
        shared, rounder = k.scratch(staging.words(self.columns), lanes=4), Rounder(k, staging)
        x = self._source(problem).reader(k, problem.depth)
        tasks = [k.thread + first for first in range(0, self.columns * chunks, self.threads)]
        places = [(operands.token(first_slot + task // chunks), task % chunks * CHUNK) for task in tasks]
        loaded = [[v for quad in range(0, CHUNK, 4) for v in x(token, at + quad, 4).lanes()] for token, at in places]
        norm = None if problem.norm_eps is None else _Norm(k, problem, self.columns)
        for task, values in zip(tasks, loaded, strict=True):
            column, chunk, wanted = task // chunks, task % chunks, task < self.columns * chunks
            may_skip = k.device.is_nvidia and task.addend + self.threads > self.columns * chunks  # it has no barrier
            with when(not may_skip or task - k.thread % k.device.subgroup < self.columns * chunks):
                gained = norm.gained(column, chunk, values, wanted) if norm else values
                rounder.store_columns(shared, column, chunk, gained, wanted)
        barrier()
        return Activations(shared, list(range(self.columns)), norm.factors() if norm else None)

    def group_sums(self, rows: ThreadRows, x: Activations, block: Index, group: int, plane: int) -> list[Value]:
        problem, fmt, staging = rows.problem, rows.problem.format, Columns(rows.problem.depth, rows.problem.group)
        index, quads = block * problem.groups_per_block + group, problem.quads(group)
        words = {word: rows.words(block, plane, word) for word in sorted({quad.word for quad in quads})}

        def add_chunk(chunk: Index, sources: list[tuple[int, Index]], sums: list[Value]) -> list[Value]:
            codes = [[unpack.quad_codes(rows.device, fmt, row, digit) for row in words[w]] for w, digit in sources]
            for column, token in enumerate(x.tokens):
                bytes_ = x.staged.load(staging.chunk(token, index, chunk), 4).lanes()
                for quad, row in itertools.product(range(4), range(rows.count)):
                    cell = column * rows.count + row
                    sums[cell] = gpu_isa.dot4(rows.device, codes[quad][row], bytes_[quad], sums[cell])
            return gpu_isa.settled(rows.device, sums)

        sums, done = [constant(0, I32)] * (len(x.tokens) * rows.count), 0
        runs = [] if self.unroll else unpack.runs_of(fmt, group, problem.group)
        for run in itertools.takewhile(lambda run: len(run.words) % 4 == 0, runs):

            def add_digit(digit: Index, first: Index, sums: list[Value], run: unpack.Run = run) -> list[Value]:
                for i in range(0, len(run.words), 4):
                    chunk = first % problem.group // CHUNK + i // 4
                    sums = add_chunk(chunk, [(word, digit) for word in run.words[i : i + 4]], sums)
                return sums

            sums = unpack.loop_over_digits(fmt, run, add_digit, sums)
            done += len(run.words) * len(run.digits) // 4
        for chunk in range(done, staging.chunks):
            sums = add_chunk(chunk, [(quad.word, quad.digit) for quad in quads[4 * chunk : 4 * chunk + 4]], sums)
        return _scaled(rows, sums, [x.staged.load(staging.summary(token, index), 4) for token in x.tokens])


@dataclass(frozen=True)
class JoiningDot(GpuDot):
    """It joins attention's splits, and computes any GLU of them, to the same bits as a prologue."""

    source: Source = dataclasses.field(kw_only=True)

    def _source(self, problem: Matmul) -> Source:
        return self.source

    def activation_names(self, problem: Matmul) -> tuple[str, ...]:
        return self.source.inputs

    def kernel(self, problem: Matmul, device: Device) -> Kernel:
        kernel = super().kernel(problem, device)
        return dataclasses.replace(kernel, name=self.source.name + kernel.name)


@dataclass(frozen=True)
class GpuPopcount(MatVec):
    family = "gpu-popcount"
    summary = "AND and popcount on the 8 bit planes of the activations"

    @classmethod
    def refusal(cls, problem: Matmul, device: Device) -> str | None:
        if device.is_cpu or problem.format.radix != 2 or not problem.rounds_activations or problem.groups_per_block > 1:
            return "it needs a GPU, 1-bit weights and int8 activations in groups of 128"
        return None

    @classmethod
    def suits(cls, problem: Matmul, device: Device) -> bool:
        return device.target == METAL and problem.batch <= 32

    @classmethod
    def most_columns(cls, device: Device) -> int:
        return 2  # published for an Apple M5 Pro, where four spill registers

    def staging(self, problem: Matmul) -> BitPlanes:
        return BitPlanes(problem.depth, problem.group)

    def group_sums(self, rows: ThreadRows, x: Activations, block: Index, group: int, plane: int) -> list[Value]:
        staging, sums = self.staging(rows.problem), []
        words = list(zip(*(rows.words(block, plane, word) for word in range(4)), strict=True))
        for token in x.tokens:
            planes = [x.staged.load(staging.chunk(token, block, bit), 4).lanes() for bit in range(8)]
            for row in words:
                counts = [[gpu_isa.popcount(w & mask) for w, mask in zip(row, bits, strict=True)] for bits in planes]
                # By Horner's rule, from the top bit, which counts as -128.
                total = 0 - functools.reduce(Value.__add__, counts[7])
                for bit in reversed(range(7)):
                    total = functools.reduce(Value.__add__, counts[bit], total << 1)
                sums.append(total)
        return _scaled(rows, sums, [x.staged.load(staging.summary(token, block), 4) for token in x.tokens])
