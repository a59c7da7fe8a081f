"""Kernels on single heads: a head's RMSNorm and RoPE on the way to a result, to the cache, or into attention."""

import functools
from collections.abc import Callable
from dataclasses import dataclass

from ternq_iree.core.devices import CUDA, Device
from ternq_iree.core.kv_cache import CacheLayout
from ternq_iree.kernels.attention.batch import Batch, Slots
from ternq_iree.kernels.attention.cache import PIECE, SIDES, CpuCache, GpuCache, row_number
from ternq_iree.kernels.isa import cuda_isa
from ternq_iree.kernels.lang import elementary
from ternq_iree.kernels.lang.builder import Builder, Kernel, Origin, loop, when
from ternq_iree.kernels.lang.collectives import Collective
from ternq_iree.kernels.lang.signature import KernelSignature, present
from ternq_iree.kernels.lang.values import BOOL, F32, Index, Value, ceil_div, constant, from_lanes, minimum, select

_THREADS = 128
_CPU_LANES = 16

# Takes a row's position, the thread's encoded piece of each side, and whether the cache got them or keeps its row.
AlsoStore = Callable[[Value, list[list[Value]], Value], None]


@dataclass(frozen=True)
class Rope:
    """Reads "positions", and "turns": each feature's turn for one position, in the units of `sine_of_turns`."""

    pairs: int
    interleaved: bool
    scale: float
    each_position: bool  # else only the first token's is given
    batch: Batch | None = None  # or that of each of these sequences


@dataclass(frozen=True)
class Heads:
    """float32 `[tokens, count, size]` in "x", as a kernel reads it: after any RMSNorm, and any RoPE."""

    count: int
    size: int
    norm_eps: float | None = None
    rope: Rope | None = None

    @property
    def inputs(self) -> tuple[str, ...]:
        return "x", *present(gain=self.norm_eps is not None, positions=self.rope, turns=self.rope)

    @property
    def pieces(self) -> int:
        return self.size // PIECE

    @property
    def name(self) -> str:
        return "".join(present(norm_=self.norm_eps is not None, rope_=self.rope))


def warp_of(k: Builder) -> Value:
    """On NVIDIA's GPUs."""
    return cuda_isa.warp_of(k.thread) if k.device.target == CUDA else k.thread // k.device.subgroup


class HeadReader:
    """On a GPU neighbouring threads share a head, with a piece each, and all threads must call."""

    def __init__(self, k: Builder, heads: Heads):
        self._k, self._heads, self._calls = k, heads, 0
        self.lanes = _CPU_LANES if k.device.is_cpu else 4
        self.features: list[Index] = list(range(0, heads.size, self.lanes))
        if not k.device.is_cpu:
            self.sharers, self.piece = Collective(k, heads.pieces), k.thread % heads.pieces
            self.features = [self.piece * PIECE + first for first in range(0, PIECE, self.lanes)]

    def read(self, token: Index, head: Index) -> list[Value]:
        """The vectors at `features`."""
        k, heads = self._k, self._heads
        x, row, rope = k.bind("x", F32, lanes=4), (token * heads.count + head) * heads.size, heads.rope
        places = list(self.features)
        if rope is not None and not rope.interleaved:
            places += [(at + rope.pairs) % (2 * rope.pairs) for at in self.features]
        # All loads come before the norm's reduction, which they could not pass.
        vectors = [x.load(row + at, self.lanes) for at in places]
        phases = self._phases(rope, token) if rope else []
        if heads.norm_eps is not None:
            gains = [k.bind("gain", F32, lanes=4).load(at, self.lanes) for at in places]
            factor = self._norm_factor(vectors[: len(self.features)])
            vectors = [vector * factor * gain for vector, gain in zip(vectors, gains, strict=True)]
        if rope is None:
            return vectors
        partners, turned = vectors[len(self.features) :], []
        if rope.interleaved:
            partners = [from_lanes([value[lane ^ 1] for lane in range(self.lanes)]) for value in vectors]
        for at, value, partner, phase in zip(self.features, vectors, partners, phases, strict=False):
            mixed = value * elementary.sine_of_turns(phase + (1 << 30)) + partner * elementary.sine_of_turns(phase)
            turned.append(select(at < 2 * rope.pairs, mixed * rope.scale, value))
        return turned

    def _phases(self, rope: Rope, token: Index) -> list[Value]:
        positions, steps = self._k.bind("positions"), self._k.bind("turns", lanes=4)
        sequence, number = rope.batch.place(self._k.tokens, token) if rope.batch else (0, token)
        position = positions.load(token) if rope.each_position else positions.load(sequence) + number
        return [steps.load(at, self.lanes) * position for at in self.features]

    def _norm_factor(self, vectors: list[Value]) -> Value:
        total = functools.reduce(Value.__add__, (vector * vector for vector in vectors)).reduce("ADD")
        if not self._k.device.is_cpu:
            self._calls += 1
            total = self.sharers.all_reduce(("norm", self._calls), Value.__add__, total)
        return elementary.norm_factor(total, self._heads.size, self._heads.norm_eps)


@dataclass(frozen=True)
class HeadWriter:
    """Writes heads as they are read. With a `cache` they are keys, and go there beside their values.

    "start" then holds each sequence's first position, and any "count" how many of its tokens are written.
    """

    tokens: int | None
    heads: Heads
    cache: CacheLayout | None = None
    slots: Slots | None = None
    has_count: bool = False
    reads_back: bool = False  # the kernel goes on to read the cache

    def kernel(self, device: Device) -> Kernel:
        width = 1 if device.is_cpu else ceil_div(self.heads.count * self.heads.pieces, _THREADS)
        name = f"{self.heads.name}{'cache' if self.cache else 'heads'}_{self.heads.count}x{self.heads.size}"
        signature = KernelSignature(self.heads.inputs)
        if self.cache:
            inputs = (*self.heads.inputs, "values", "start")
            if self.slots:
                self.slots.check(self.cache, device)
                inputs += self.slots.inputs + present(count=self.has_count)
            signature = KernelSignature(inputs, ("cache",), in_place=True)
        return Kernel(name, signature, self.tokens, lambda tokens: (width, tokens), self._emit, _THREADS)

    def _emit(self, k: Builder) -> None:
        count = self.heads.count
        if k.device.is_cpu:
            loop(count, lambda head, _: self.write(k, head, constant(1, BOOL)))
            return
        # Spare threads must reach the norm's barrier, so they read the last head.
        head = (k.group_x * _THREADS + k.thread) // self.heads.pieces
        self.write(k, minimum(head, count - 1), head < count)

    def write(self, k: Builder, head: Index, is_wanted: Value, also: AlsoStore | None = None) -> None:
        """Of the token `k.group_y`."""
        heads, token, reader = self.heads, k.group_y, HeadReader(k, self.heads)
        start = (token * heads.count + head) * heads.size
        if self.cache is None:
            vectors = reader.read(token, head)
            with when(is_wanted):
                for feature, vector in zip(reader.features, vectors, strict=True):
                    k.bind("result", F32, lanes=4).store(start + feature, vector)
            return
        sequence, number = self.slots.batch.place(k.tokens, token) if self.slots else (0, token)
        position = k.bind("start").load(sequence) + number
        values = [k.bind("values", F32, lanes=4).load(start + feature, reader.lanes) for feature in reader.features]
        is_written = is_wanted = is_wanted & (position < self.cache.context)
        if self.slots:
            slot, is_real = self.slots.find(k, sequence)
            k, is_written = k.shifted({"cache": Origin(slot, self.cache.bytes)}), is_written & is_real
        if self.has_count:
            is_written &= k.bind("count").load(sequence).signed_above(number)
        vectors = reader.read(token, head)
        rows = [row_number(self.cache, side, head, position) for side in SIDES]
        if k.device.is_cpu:
            with when(is_written):
                for row, written in zip(rows, (vectors, values), strict=True):
                    CpuCache(k, self.cache).store(row, written)
            return
        cache, encoded = GpuCache(k, self.cache, self.reads_back), []
        for row, written in zip(rows, (vectors, values), strict=True):
            encoded.append(cache.encode(reader.piece, written))
            with when(is_written):
                cache.store(cache.buffer, row * cache.row_words, reader.piece, encoded[-1])
        if also is not None:
            with when(is_wanted):
                also(position, encoded, is_written)
