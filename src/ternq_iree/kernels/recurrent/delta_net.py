"""Gated DeltaNet in its recurrent form, and what its kernels share. A workgroup takes one value head of a sequence.

A head's state is its memory `[key feature, value feature]`, and then the convolution's last inputs, as rows
`[token, side]`. Each head has its own copy of those for its query and key, so no workgroup reads what another writes.

With the memory M from before a token, whose key and query have unit length, the token does this:

    news = share * (value - decay * key @ M)
    read = decay * query @ M + (query . key) * news
    M    = decay * M + outer(key, news)

So both products with M are taken in one pass. A token's bits depend on nothing but the tokens before it.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from ternq_iree.kernels.isa.gpu_isa import Delay, at_once
from ternq_iree.kernels.lang import elementary
from ternq_iree.kernels.lang.builder import Buffer, Builder, Kernel
from ternq_iree.kernels.lang.signature import KernelSignature
from ternq_iree.kernels.lang.values import (
    F32,
    Index,
    Value,
    as_value,
    constant,
    fma,
    minimum,
    operation,
    pick,
    select,
)

INPUTS = "qkv", "gate", "beta", "alpha", "conv", "rate", "dt_bias", "gain"
QUERY, KEY, VALUE = SIDES = range(3)


@dataclass(frozen=True)
class DeltaNet:
    sequences: int | None  # None where that is known only at run time, as one of these two may be
    length: int | None  # of each
    slots: int  # of the state
    key_heads: int
    heads: int
    size: int
    taps: int  # of the convolution
    eps: float
    tiled: bool  # value head n has key head `n % key_heads`. Else neighbours share one
    reorders: bool  # the result's heads are in the other order
    numbers: tuple[str, ...]  # which of "count", "slots" and "position" are given

    @property
    def tokens(self) -> int | None:
        return self.sequences and self.length and self.sequences * self.length

    def shape(self, tokens: Index) -> tuple[Index, Index]:
        """The sequences, and their length."""
        return self.sequences or tokens // (self.length or 1), self.length or tokens // (self.sequences or 1)

    @property
    def channels(self) -> int:
        return (2 * self.key_heads + self.heads) * self.size

    @property
    def name(self) -> str:
        return f"gated_delta_net_{self.heads}x{self.size}"

    def value_head(self, key_head: Index, within: Index) -> Index:
        return key_head + within * self.key_heads if self.tiled else key_head * (self.heads // self.key_heads) + within

    def kernel(self, body: Callable[[Builder], None], threads: int = 1, form: str = "") -> Kernel:
        signature = KernelSignature(INPUTS + self.numbers, ("state", "result"), in_place=True)
        return Kernel(
            self.name + form, signature, self.tokens, lambda tokens: (self.heads, self.shape(tokens)[0]), body, threads
        )


class Factors(NamedTuple):
    """What a token's step takes besides its query, key and value, which are not yet of unit length."""

    decay: Value
    share: Value
    key: Value  # brings the key to unit length
    query: Value  # brings the query to the length size ** -0.5
    overlap: Value  # query . key

    def step(self, value: Value, by_key: Value, by_query: Value) -> tuple[Value, Value]:
        """From `key @ M` and `query @ M`: what to add to the faded memory times the key, and what is read."""
        news = fma(by_key, 0.0 - self.decay * self.key, value) * (self.share * self.key)
        return news, fma(news, self.overlap, by_query * self.decay) * self.query


class Window(NamedTuple):
    """What the convolution takes for a run of tokens."""

    first: Index
    inputs: list[Value]  # as they are stored, even for a new sequence
    weights: list[Value]


class Head:
    """A value head of a sequence in the buffers, by default the workgroup's. It moves `lanes` features at a time."""

    def __init__(
        self, k: Builder, problem: DeltaNet, lanes: int, head: Index | None = None, sequence: Index | None = None
    ):
        self._k, self._device, self._problem, self._lanes, self._size = k, k.device, problem, lanes, problem.size
        self._head, each = k.group_x if head is None else head, problem.heads // problem.key_heads
        if problem.tiled:
            key_head, within = self._head % problem.key_heads, self._head // problem.key_heads
            other_place = key_head * each + within
        else:
            key_head, within = self._head // each, self._head % each
            other_place = within * problem.key_heads + key_head
        self.key_head, self._place = key_head, other_place if problem.reorders else self._head
        self._channels = [n * self._size for n in (key_head, key_head + problem.key_heads)]
        self._channels.append((self._head + 2 * problem.key_heads) * self._size)
        if sequence is None:
            sequence = 0 if problem.sequences == 1 else k.group_y
        self.length = problem.shape(k.tokens)[1]
        self._first_token = sequence * self.length
        given = {name: k.bind(name).load(sequence) for name in problem.numbers}
        count, slot = as_value(given.get("count", self.length)), given.get("slots", sequence)
        self.count = minimum(select(count.signed_above(0), count, 0), self.length)
        if isinstance(slot, Value):  # padding reads some slot, and uses nothing of it
            self.count, slot = select(slot < problem.slots, self.count, 0), minimum(slot, problem.slots - 1)
        self.advances = self.count >= 1
        self.position = given.get("position")
        rows = self._size + len(SIDES) * (problem.taps - 1)
        self.memory = (self._head + slot * problem.heads) * (rows * self._size)

    @property
    def state(self) -> Buffer:
        return self._k.bind("state", F32)

    def remembered(self, at: Index, lanes: int = 0) -> Value:
        return self.unless_new(self.state.load(at, lanes))

    def unless_new(self, stored: Value, late: Delay = at_once) -> Value:
        """The state is zeros to a new sequence."""
        return stored if self.position is None else select(late(self.position).equals(0), 0.0, stored)

    def convolved(self, token: Index, side: int, feature: Index) -> Value:
        """After the SiLU."""
        return self.convolved_run(token, 1, side, feature)[0]

    def convolved_run(self, first: Index, count: int, side: int, feature: Index) -> list[Value]:
        return list(map(self.silu, self.mixed(self.window(first, count, side, feature))))

    def window(self, first: Index, count: int, side: Index, feature: Index) -> Window:
        """For so many tokens, whose inputs are read once. Those past the end repeat the last input."""
        taps, at = self._problem.taps, pick(side, self._channels) + feature
        weights = [self._load("conv", at + tap * self._problem.channels) for tap in range(taps)]
        inputs = [self._input(as_value(first) + row, side, feature) for row in range(taps - 1)]
        inputs += [self._token(as_value(first) + token, side, feature) for token in range(count)]
        return Window(first, inputs, weights)

    def mixed(self, window: Window, late: Delay = at_once) -> list[Value]:
        """Each token's convolution."""
        taps, weights = self._problem.taps, list(map(late, window.weights))
        inputs = self._cleared(window.first, window.inputs[: taps - 1], late) + window.inputs[taps - 1 :]
        return [dot(inputs[token : token + taps], weights) for token in range(len(inputs) - taps + 1)]

    def gates(self, token: Index) -> tuple[Value, Value]:
        """The decay and the share."""
        return self.gates_of(*self.gate_inputs(token))

    def gate_inputs(self, token: Index) -> list[Value]:
        at = self._head + (token + self._first_token) * self._problem.heads
        places = {"beta": at, "alpha": at, "rate": self._head, "dt_bias": self._head}
        return [self._k.bind(name, F32).load(place) for name, place in places.items()]

    def gates_of(self, beta: Value, alpha: Value, rate: Value, dt_bias: Value) -> tuple[Value, Value]:
        # A decay near 1 acts for thousands of tokens, and so would the bias of a GPU's own exponential.
        step = elementary.softplus(self._device, alpha + dt_bias)
        decay = elementary.exp2_by_series(rate * elementary.LOG2_E * step)
        if not self._device.is_cpu:
            return decay, elementary.quick_sigmoid(self._device, beta)
        return decay, 1.0 / (elementary.exp2(self._device, beta * -elementary.LOG2_E) + 1.0)

    def unit_factor(self, squares: Value) -> Value:
        return operation("math.rsqrt", F32, squares + self._problem.eps)

    def lengths(self, query_squares: Value, key_squares: Value, overlap: Value) -> tuple[Value, Value, Value]:
        """The factors after the gates."""
        return self.unit_factor(key_squares), self.unit_factor(query_squares) * self._size**-0.5, overlap

    def gate(self, token: Index, feature: Index) -> Value:
        """Before the SiLU."""
        return self._load("gate", feature + self._row(token) + self._head * self._size)

    def gain(self, feature: Index) -> Value:
        return self._load("gain", feature)

    def store_result(self, token: Index, feature: Index, read: Value, squares: Value) -> None:
        """`squares` is the sum over the whole head."""
        self.store_gated(token, feature, read, squares, self.silu(self.gate(token, feature)) * self.gain(feature))

    def store_gated(self, token: Index, feature: Index, read: Value, squares: Value, gate_and_gain: Value) -> None:
        result = read * elementary.norm_factor(squares, self._size, self._problem.eps) * gate_and_gain
        at = feature + self._row(token) + self._place * self._size
        self._k.bind("result", F32, lanes=4).store(at, select(as_value(token) < self.count, result, 0.0))

    def advance_history(self, feature: Index) -> None:
        """When no thread needs the old one any more."""
        for side, rows in enumerate([self.next_history(side, feature) for side in SIDES]):
            self.store_history(side, feature, rows)

    def next_history(self, side: Index, feature: Index) -> list[Value]:
        """If the state advances. A single token's loads are then those of its window."""
        count = as_value(1) if self._problem.length == 1 else self.count
        return self._cleared(count, [self._input(count + row, side, feature) for row in range(self._problem.taps - 1)])

    def store_history(self, side: Index, feature: Index, rows: list[Value]) -> None:
        for row, vector in enumerate(rows):
            self.state.store(self._history(row, side) + feature, vector)

    def silu(self, x: Value) -> Value:
        if not self._device.is_cpu:
            return x * elementary.quick_sigmoid(self._device, x)
        return x / (elementary.exp2(self._device, x * -elementary.LOG2_E) + 1.0)

    def _row(self, token: Index) -> Index:
        """In the gate and the result."""
        return (token + self._first_token) * (self._problem.heads * self._size)

    def _history(self, row: Index, side: Index) -> Index:
        return self.memory + (row * len(SIDES) + side + self._size) * self._size

    def _cleared(self, first: Index, inputs: list[Value], late: Delay = at_once) -> list[Value]:
        """The inputs from that row on, without the history of an earlier sequence."""
        kept = self._problem.taps - 1
        return [select(first + row < kept, self.unless_new(x, late), x) for row, x in enumerate(inputs)]

    def _input(self, row: Value, side: Index, feature: Index) -> Value:
        """Of the history followed by the tokens."""
        kept = self._problem.taps - 1
        earlier = self.state.load(self._history(minimum(row, kept - 1), side) + feature, self._lanes)
        return select(row < kept, earlier, self._token(select(row < kept, 0, row - kept), side, feature))

    def _token(self, token: Value, side: Index, feature: Index) -> Value:
        row = minimum(token, self.length - 1) + self._first_token
        return self._load("qkv", row * self._problem.channels + pick(side, self._channels) + feature)

    def _load(self, name: str, at: Index) -> Value:
        return self._k.bind(name, F32, lanes=min(self._lanes, 4)).load(at, self._lanes)


def dot(a: list[Value], b: list[Value]) -> Value:
    """Fused throughout, so that no compiler has a choice that could differ between two counts of tokens."""
    pairs = zip(a, b, strict=True)
    return functools.reduce(lambda total, pair: fma(pair[0], pair[1], total), pairs, constant(0, a[0].type))
