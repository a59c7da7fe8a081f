"""Kernels on single heads: a head's RMSNorm and RoPE on the way to a result, to the cache, or into attention."""

import functools
from dataclasses import dataclass

from ternq_iree.devices import Device
from ternq_iree.kernels import elementary, floats
from ternq_iree.kernels.builder import Builder, Kernel, loop, when
from ternq_iree.kernels.gpu_teams import Teams
from ternq_iree.kernels.values import F32, I16, I32, Index, Value, ceil_div, from_lanes, minimum, select

TEAM = 32  # the GPU threads that share a head
_THREADS = 128
_CPU_LANES = 16


@dataclass(frozen=True)
class Rope:
    """Its bindings are the positions, and each feature's turn for one position, in the units of `sine_of_turns`."""

    pairs: int
    interleaved: bool
    scale: float
    each_position: bool  # else only the first token's is given


@dataclass(frozen=True)
class Heads:
    """float32 `[tokens, count, size]`, as a kernel reads it. Its bindings are x, any gain, and those of any RoPE."""

    count: int
    size: int
    norm_eps: float | None = None
    rope: Rope | None = None

    @property
    def bindings(self) -> int:
        return 1 + (self.norm_eps is not None) + 2 * bool(self.rope)

    @property
    def name(self) -> str:
        return "norm_" * (self.norm_eps is not None) + "rope_" * bool(self.rope)


class HeadReader:
    """For `Heads` at a kernel's first bindings. On a GPU a team shares each head, and all threads must call."""

    def __init__(self, k: Builder, heads: Heads):
        self._k, self._heads, self._teams = k, heads, Teams(k, TEAM)
        self.lanes, self._calls = _CPU_LANES if k.device.is_cpu else 4, 0
        if k.device.is_cpu:
            self._own: list[Index] = list(range(0, heads.size, self.lanes))
        else:
            self._own = [k.thread % TEAM * 4 + first for first in range(0, heads.size, 4 * TEAM)]
        # Threads past a small head repeat its last features.
        self.features = [minimum(first, heads.size - self.lanes) for first in self._own]

    def read(self, token: Index, head: Index) -> list[Value]:
        """The vectors at `features`."""
        k, heads = self._k, self._heads
        x, row = k.bind(0, F32, lanes=4), (token * heads.count + head) * heads.size
        factor = (
            None
            if heads.norm_eps is None
            else self._norm_factor([x.load(row + at, self.lanes) for at in self.features])
        )

        def normed(at: Index) -> Value:
            value = x.load(row + at, self.lanes)
            return value if factor is None else value * factor * k.bind(1, F32, lanes=4).load(at, self.lanes)

        if (rope := heads.rope) is None:
            return list(map(normed, self.features))
        positions, steps, turned = k.bind(heads.bindings - 2), k.bind(heads.bindings - 1, lanes=4), []
        position = positions.load(token) if rope.each_position else positions.load(0) + token
        for at in self.features:
            value, phase = normed(at), steps.load(at, self.lanes) * position
            if rope.interleaved:
                partner = from_lanes([value[lane ^ 1] for lane in range(self.lanes)])
            else:
                partner = normed((at + rope.pairs) % (2 * rope.pairs))
            mixed = value * elementary.sine_of_turns(phase + (1 << 30)) + partner * elementary.sine_of_turns(phase)
            turned.append(select(at < 2 * rope.pairs, mixed * rope.scale, value))
        return turned

    def _norm_factor(self, vectors: list[Value]) -> Value:
        squares = [select(own < self._heads.size, v * v, 0.0) for own, v in zip(self._own, vectors, strict=True)]
        total = functools.reduce(Value.__add__, squares).reduce("ADD")
        if not self._k.device.is_cpu:
            self._calls += 1
            total = self._teams.combined(self._calls, Value.__add__, total)
        return elementary.norm_factor(total, self._heads.size, self._heads.norm_eps)


@dataclass(frozen=True)
class HeadWriter:
    """Writes heads as they are read. With a `context` they are keys, and go to a float16 cache beside their values.

    The values and the first token's position are then two more bindings, and the cache is the result.
    """

    tokens: int | None
    heads: Heads
    context: int = 0

    def kernel(self, device: Device) -> Kernel:
        width = 1 if device.is_cpu else ceil_div(self.heads.count, _THREADS // TEAM)
        name = f"{self.heads.name}{'cache' if self.context else 'heads'}_{self.heads.count}x{self.heads.size}"
        inputs = self.heads.bindings + 2 * bool(self.context)
        return Kernel(name, inputs, self.tokens, lambda tokens: (width, tokens), self._emit, _THREADS)

    def _emit(self, k: Builder) -> None:
        if k.device.is_cpu:
            loop(self.heads.count, lambda head, _: self._write(k, head))
        else:  # spare teams repeat the last head
            self._write(k, minimum((k.group_x * _THREADS + k.thread) // TEAM, self.heads.count - 1))

    def _write(self, k: Builder, head: Index) -> None:
        heads, token, reader = self.heads, k.group_y, HeadReader(k, self.heads)
        row, vectors = (token * heads.count + head) * heads.size, reader.read(token, head)
        if not self.context:
            for at, vector in zip(reader.features, vectors, strict=True):
                k.bind(-1, F32, lanes=4).store(row + at, vector)
            return
        position = k.bind(heads.bindings + 1).load(0) + token
        values = [k.bind(heads.bindings, F32, lanes=4).load(row + at, reader.lanes) for at in reader.features]
        with when(position < self.context):
            for side, written in enumerate((vectors, values)):
                start = ((head + side * heads.count) * self.context + position) * heads.size
                for at, vector in zip(reader.features, written, strict=True):
                    _store_halves(k, start + at, vector)


def _store_halves(k: Builder, at: Value, vector: Value) -> None:
    if k.device.is_cpu:
        return k.bind(-1, I16).store(at, floats.narrow(k.device, vector, "f16"))
    halves = [floats.narrow(k.device, lane, "f16").to(I32, signed=False) for lane in vector.lanes()]
    k.bind(-1, lanes=2).store(at // 2, from_lanes([halves[i] | halves[i + 1] << 16 for i in (0, 2)]))
