"""Where a staging kernel gets its activations. Computing them on the way saves a dispatch and a trip through memory."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar

from ternq_iree.kernels import elementary, floats
from ternq_iree.kernels.builder import Builder
from ternq_iree.kernels.values import F32, Index, Value, fma, select

# From a token, a position and a count of lanes to those neighbouring activations. A GPU reads four at a time.
Reader = Callable[[Index, Index, int], Value]
ACTIVATIONS = "silu", "relu", "relu_squared"


@dataclass(frozen=True)
class Plain:
    """x itself. A source's bindings are the kernel's first."""

    dtype: str
    name: ClassVar = ""
    bindings: ClassVar = 1

    def reader(self, k: Builder, depth: int) -> Reader:
        x = floats.FloatInput(k, 0, self.dtype)
        return lambda token, position, lanes: x.load(token * depth + position, lanes)


@dataclass(frozen=True)
class Gated:
    """`activation(gate) * up`, of float32."""

    activation: str
    name: ClassVar = "gate_"
    bindings: ClassVar = 2

    def reader(self, k: Builder, depth: int) -> Reader:
        gates, ups = k.bind(0, F32, lanes=4), k.bind(1, F32, lanes=4)

        def read(token: Index, position: Index, lanes: int) -> Value:
            gate, up = (buffer.load(token * depth + position, lanes) for buffer in (gates, ups))
            if self.activation == "silu":
                return gate / (elementary.exp2(k.device, gate * -elementary.LOG2_E) + 1.0) * up
            positive = select((0.0 - gate).above(0.0), 0.0, gate)
            return (positive if self.activation == "relu" else positive * positive) * up

        return read


@dataclass(frozen=True)
class Joined:
    """Attention over parts of the context: `[token, head, split, record]`.

    A record is a head's weighted values, then the binary logarithm that was taken out of its weights, and their sum.
    """

    head_size: int
    splits: int
    name: ClassVar = "join_"
    bindings: ClassVar = 1

    @property
    def record_words(self) -> int:
        return self.head_size + 4

    def reader(self, k: Builder, depth: int) -> Reader:
        parts = k.bind(0, F32, lanes=4)

        def read(token: Index, position: Index, lanes: int) -> Value:
            head = token * (depth // self.head_size) + position // self.head_size
            records = [head * (self.splits * self.record_words) + i * self.record_words for i in range(self.splits)]
            summaries = [parts.load(record + self.head_size, 4) for record in records]
            peak = functools.reduce(elementary.larger, (summary[0] for summary in summaries))
            shares = [elementary.exp2(k.device, summary[0] - peak) for summary in summaries]
            total = functools.reduce(
                Value.__add__, (s * summary[1] for s, summary in zip(shares, summaries, strict=True))
            )
            values = [parts.load(record + position % self.head_size, lanes) for record in records]
            joined = functools.reduce(
                lambda a, i: fma(values[i], shares[i], a), range(1, self.splits), values[0] * shares[0]
            )
            return joined * (1.0 / total)

        return read


Source = Plain | Gated | Joined
