"""Mat-vecs on rounded activations, for any GPU: through packed dot products, or through bit planes."""

import dataclasses
import functools
import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import ClassVar, Self

from ternq_iree.devices import METAL, Device
from ternq_iree.kernels import decode, floats, gpu_isa
from ternq_iree.kernels.builder import Buffer, Builder, barrier
from ternq_iree.kernels.gpu_matvec import MatVec
from ternq_iree.kernels.gpu_prepare import Rounder
from ternq_iree.kernels.gpu_rows import ThreadRows
from ternq_iree.kernels.operands import ACTIVATIONS, Operands
from ternq_iree.kernels.problem import INVARIANT_TOKENS, Matmul
from ternq_iree.kernels.staging import CHUNK, BitPlanes, Columns
from ternq_iree.kernels.values import F32, I32, Index, Value, constant


def _scaled(rows: ThreadRows, sums: list[Value], summaries: list[Value]) -> list[Value]:
    """From sums over raw codes, and each column's scale and sum, to sums over levels."""
    fmt, each_cell = rows.problem.format, [summary for summary in summaries for _ in range(rows.count)]
    return [
        (total * fmt.slope - summary[1] * fmt.zero).to(F32) * summary[0].bitcast(F32)
        for total, summary in zip(sums, each_cell, strict=True)
    ]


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
        """On a large Vulkan device a dispatch costs more than rounding a few tokens once on each multiprocessor."""
        schedule = super().default(problem, device)
        if not (device.is_spirv and device.measured and problem.batch <= INVARIANT_TOKENS):
            return schedule
        fused = dataclasses.replace(schedule._fused(problem, device), ahead=1)
        return schedule if fused.misfit(problem, device) else fused

    def _fused(self, problem: Matmul, device: Device) -> Self:
        """With workgroups so large that they come in few, whole waves over the multiprocessors."""
        per_tile = 16 // self.rows
        tiles = problem.even_tiles(device, max(1, 768 // (self.splits * per_tile)))
        return dataclasses.replace(self, teams=tiles * per_tile, columns=problem.columns(4), fused=1)

    @classmethod
    def candidates(cls, problem: Matmul, device: Device) -> Iterator[Self]:
        for schedule in super().candidates(problem, device):
            yield schedule
            if problem.batch <= INVARIANT_TOKENS and schedule.rows == 4:
                yield from (dataclasses.replace(schedule._fused(problem, device), ahead=ahead) for ahead in (0, 1))

    def adapted(self, problem: Matmul) -> Self:
        return dataclasses.replace(super().adapted(problem), fused=int(self.fused and not problem.prepared))

    def refitted(self, problem: Matmul, device: Device) -> Self:
        return dataclasses.replace(self, fused=0) if self.misfit(problem, device) else self

    def misfit(self, problem: Matmul, device: Device) -> str | None:
        if self.fused and (problem.prepared or self.threads % (problem.group // CHUNK)):
            return "rounding in the kernel needs whole groups of threads, and no rotation, norm or gate"
        if self.fused and self.columns * problem.depth > 6 * CHUNK * self.threads:
            return "a thread would round more activations than its registers hold"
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
        shared, rounder = k.scratch(staging.words(self.columns), lanes=4), Rounder(k, staging)
        x = floats.FloatInput(k, ACTIVATIONS, problem.input)
        tasks = [k.thread + first for first in range(0, self.columns * chunks, self.threads)]
        firsts = [operands.token(first_slot + task // chunks) * problem.depth + task % chunks * CHUNK for task in tasks]
        loaded = [[value for quad in range(0, CHUNK, 4) for value in x.load(first + quad).lanes()] for first in firsts]
        for task, values in zip(tasks, loaded, strict=True):
            rounder.store_columns(shared, task // chunks, task % chunks, values, task < self.columns * chunks)
        barrier()
        return shared, list(range(self.columns))

    def group_sums(
        self, rows: ThreadRows, activations: Buffer, tokens: list[Index], block: Index, group: int, plane: int
    ) -> list[Value]:
        problem, fmt, staging = rows.problem, rows.problem.format, Columns(rows.problem.depth, rows.problem.group)
        index, quads = block * problem.groups_per_block + group, problem.quads(group)
        words = {word: rows.words(block, plane, word) for word in sorted({quad.word for quad in quads})}

        def add_chunk(chunk: Index, sources: list[tuple[int, Index]], sums: list[Value]) -> list[Value]:
            codes = [[decode.quad_codes(rows.device, fmt, row, digit) for row in words[w]] for w, digit in sources]
            for column, token in enumerate(tokens):
                bytes_ = activations.load(staging.chunk(token, index, chunk), 4).lanes()
                for quad, row in itertools.product(range(4), range(rows.count)):
                    cell = column * rows.count + row
                    sums[cell] = gpu_isa.dot4(rows.device, codes[quad][row], bytes_[quad], sums[cell])
            return gpu_isa.settled(rows.device, sums)

        sums, done = [constant(0, I32)] * (len(tokens) * rows.count), 0
        for run in (
            ()
            if self.unroll
            else itertools.takewhile(lambda r: len(r.words) % 4 == 0, decode.runs_of(fmt, group, problem.group))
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
        return _scaled(rows, sums, [activations.load(staging.summary(token, index), 4) for token in tokens])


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

    def group_sums(
        self, rows: ThreadRows, activations: Buffer, tokens: list[Index], block: Index, group: int, plane: int
    ) -> list[Value]:
        staging, sums = self.staging(rows.problem), []
        words = list(zip(*(rows.words(block, plane, word) for word in range(4)), strict=True))
        for token in tokens:
            planes = [activations.load(staging.chunk(token, block, bit), 4).lanes() for bit in range(8)]
            for row in words:
                counts = [[gpu_isa.popcount(w & mask) for w, mask in zip(row, bits, strict=True)] for bits in planes]
                # By Horner's rule, from the top bit, which counts as -128.
                total = 0 - functools.reduce(Value.__add__, counts[7])
                for bit in reversed(range(7)):
                    total = functools.reduce(Value.__add__, counts[bit], total << 1)
                sums.append(total)
        return _scaled(rows, sums, [activations.load(staging.summary(token, block), 4) for token in tokens])
