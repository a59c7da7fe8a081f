"""Where a staging kernel gets its activations. Computing them on the way saves a dispatch and a trip through memory."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar

from ternq_iree.core.devices import CUDA, Device
from ternq_iree.kernels.lang import elementary, floats
from ternq_iree.kernels.lang.builder import Buffer, Builder, barrier, loop, when
from ternq_iree.kernels.lang.values import F32, Index, Value, as_value, ceil_div, fma, select
from ternq_iree.kernels.prologue.staging import CHUNK
from ternq_iree.kernels.tiles.take import Take

# From a token, a position and a count of lanes to those neighbouring activations. A GPU reads four at a time.
Reader = Callable[[Index, Index, int], Value]


@dataclass(frozen=True)
class Plain:
    """x itself."""

    dtype: str
    name: ClassVar = ""
    inputs: ClassVar[tuple[str, ...]] = ("x",)

    def reader(self, k: Builder, depth: int) -> Reader:
        return _in_memory(k, "x", self.dtype, depth)


@dataclass(frozen=True)
class Joined:
    """Attention over parts of the context: `[token, head, split, record]`.

    A record is a head's weighted values, then the binary logarithm that was taken out of its weights, and their sum.
    """

    head_size: int
    splits: int
    name: ClassVar = "join_"
    inputs: ClassVar[tuple[str, ...]] = ("parts",)

    @property
    def record_words(self) -> int:
        return self.head_size + 4

    def reader(self, k: Builder, depth: int) -> Reader:
        parts = k.bind("parts", F32, lanes=4)

        def read(token: Index, position: Index, lanes: int) -> Value:
            head = token * (depth // self.head_size) + position // self.head_size
            records = [head * (self.splits * self.record_words) + i * self.record_words for i in range(self.splits)]
            summaries = [parts.load(record + self.head_size, 4) for record in records]
            peak = functools.reduce(elementary.larger, (summary[0] for summary in summaries))
            shares = [elementary.exp2(k.device, summary[0] - peak) for summary in summaries]
            total = functools.reduce(
                lambda a, i: fma(summaries[i][1], shares[i], a), range(1, self.splits), summaries[0][1] * shares[0]
            )
            values = [parts.load(record + position % self.head_size, lanes) for record in records]
            joined = functools.reduce(
                lambda a, i: fma(values[i], shares[i], a), range(1, self.splits), values[0] * shares[0]
            )
            return joined * (1.0 / total)

        return read


@dataclass(frozen=True)
class Glu:
    """A gated linear unit, such as SwiGLU: `activation(gate) * up`, of float32. `up` may be attention's parts."""

    activation: str
    joined: Joined | None = None

    @property
    def name(self) -> str:
        return f"{self.joined.name if self.joined else ''}glu_"

    @property
    def inputs(self) -> tuple[str, ...]:
        return "gate", *(self.joined.inputs if self.joined else ("up",))

    def reader(self, k: Builder, depth: int) -> Reader:
        gates = _in_memory(k, "gate", "f32", depth)
        ups = self.joined.reader(k, depth) if self.joined else _in_memory(k, "up", "f32", depth)
        return lambda *place: self.apply(k.device, gates(*place), ups(*place))

    def apply(self, device: Device, gate: Value, up: Value) -> Value:
        if self.activation == "identity":
            return gate * up
        if self.activation in ("silu", "sigmoid"):
            if device.target == CUDA:
                share = elementary.quick_sigmoid(device, gate)
                return (gate * share if self.activation == "silu" else share) * up
            divisor = elementary.exp2(device, gate * -elementary.LOG2_E) + 1.0
            return gate / divisor * up if self.activation == "silu" else up / divisor
        positive = select((0.0 - gate).above(0.0), 0.0, gate)
        return (positive if self.activation == "relu" else positive * positive) * up


@dataclass(frozen=True)
class Taken:
    """The rows of weights that ids name. They are unpacked in whole blocks, so a workgroup takes its span at once."""

    take: Take
    name: ClassVar = "take_"
    inputs: ClassVar[tuple[str, ...]] = ("codes", "scales", "ids")

    def unpack(self, k: Builder, values: Buffer, first: Index) -> None:
        """Fills `values` with the token's features from `first` on, as far as there are any."""
        size = self.take.format.block
        unpack_block = self.take.unpacker(k)

        def take_turn(turn: Index, _: list[Value]) -> None:
            own = as_value(turn) if k.device.is_cpu else k.thread + turn * k.threads
            block = own + first // size
            with when((own < values.size // size) & (block < self.take.depth // size)):
                unpack_block(block, lambda at, bits: values.store(own * size + at, bits.bitcast(F32)))

        loop(ceil_div(values.size // size, k.threads), take_turn)

    def reader(self, k: Builder, depth: int) -> Reader:
        """For a GPU's workgroup, whose threads each read their own chunk."""
        values, first = k.scratch(k.threads * CHUNK, F32), k.group_x * (k.threads * CHUNK)
        self.unpack(k, values, first)
        barrier()
        return lambda _, position, lanes: values.load(position - first, lanes)


def _in_memory(k: Builder, name: str, dtype: str, depth: int) -> Reader:
    x = floats.FloatInput(k, name, dtype)
    return lambda token, position, lanes: x.load(token * depth + position, lanes)


Source = Plain | Glu | Joined | Taken
