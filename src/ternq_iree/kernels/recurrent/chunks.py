"""Gated DeltaNet in chunks of tokens, for prefill on a GPU's matrix units: the three dispatches, and their buffers.

The recurrence is linear in the memory M from before a chunk. With the chunk's tokens as rows, keys K and queries Q of
unit length, and `fade[i]` the product of the decays up to token i:

    news,    reads  = FromNothing(values, decays)
    erasers, echoes = FromNothing(K, no decays)
    read[i] = reads[i] + fade[i] * (Q - echoes)[i] @ M
    M       = fade[-1] * M + K.T @ (news - fade[-1] * erasers @ M)

| Dispatch | A workgroup takes | And gives |
|---|---|---|
| `chunk_preparation.py` | A chunk of a key head | All that does not depend on M |
| `chunk_scan.py` | Some columns of a value head's M, through all chunks | The products with M, and the new state |
| `Finish` | A chunk of a value head | The reads, normed and gated |

What is rounded to float16 is free of decays and values: its rows are at most of unit length. Decays are only ever
multiplied, so strong ones give zero, and never a difference of large logarithms.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from ternq_iree.core.devices import Device
from ternq_iree.kernels.lang.builder import Builder, Kernel, when
from ternq_iree.kernels.lang.collectives import Collective
from ternq_iree.kernels.lang.signature import KernelSignature
from ternq_iree.kernels.lang.values import F32, Index, Value, ceil_div, constant, fma
from ternq_iree.kernels.recurrent.delta_net import DeltaNet, Head, dot

CHUNK = 16  # the least that matrix units take. The work of `FromNothing` on a token grows with it
PIECE = 8  # float16 numbers that move together
ERASERS, SEEKERS = range(2)  # a value head's tiles. The seekers are `Q - echoes`
_LANES = 4


class FromNothing:
    """The recurrence over a chunk from an empty memory, which it holds as each token's news, faded up to now."""

    def __init__(self, multiply_add: Callable[[Value, Value, Value], Value] = fma):
        self.news, self._multiply_add = list[Value](), multiply_add

    def fade(self, decay: Value) -> None:
        self.news = [earlier * decay for earlier in self.news]

    def step(self, value: Value, share: Value, by_query: Sequence[Value], by_key: Sequence[Value]) -> Value:
        """What the next token reads, from the products of its query, and its negated key, with the chunk's keys."""
        self.news.append(self._added(value, by_key) * share)
        return self._added(constant(0, value.type), by_query)

    def _added(self, total: Value, overlaps: Sequence[Value]) -> Value:
        for news, overlap in zip(self.news, overlaps, strict=False):
            total = self._multiply_add(news, overlap, total)
        return total


@dataclass(frozen=True)
class Records:
    """What the dispatches hand on. Each buffer has a record for each chunk, of one sequence after another.

    | Buffer | A record |
    |---|---|
    | `tiles` | float16 `[CHUNK, size]`: each key head's keys, then each value head's erasers and seekers |
    | `news`, `reads`, `recalled` | `[heads, CHUNK, size]`. The last is `seekers @ M` |
    | `fades` | `[heads, CHUNK]` |

    A record with no real token is never written.
    """

    problem: DeltaNet

    def chunks(self, tokens: Index) -> Index:
        """Of a sequence."""
        return ceil_div(self.problem.shape(tokens)[1], CHUNK)

    def count(self, tokens: Index) -> Index:
        return self.problem.shape(tokens)[0] * self.chunks(tokens)

    def place(self, k: Builder) -> tuple[Index, Value]:
        """The sequence and the first token of a workgroup that takes one record."""
        if self.problem.sequences == 1:
            return 0, k.group_y * CHUNK
        return k.group_y // self.chunks(k.tokens), k.group_y % self.chunks(k.tokens) * CHUNK

    def row(self, record: Index, head: Index, token: Index = 0) -> Index:
        """In `fades`, and of `size` numbers in the other float32 buffers."""
        return (record * self.problem.heads + head) * CHUNK + token

    def keys(self, record: Index, key_head: Index) -> Index:
        """A tile's first word."""
        return (record * (self.problem.key_heads + 2 * self.problem.heads) + key_head) * self.tile_words

    def tile(self, record: Index, head: Index, which: int) -> Index:
        return self.keys(record, head * 2 + (self.problem.key_heads + which))

    @property
    def tile_words(self) -> int:
        return CHUNK * self.problem.size // 2

    def words(self, tokens: Index) -> Index:
        return self.keys(self.count(tokens), 0)

    def rows(self, tokens: Index) -> Index:
        return self.row(self.count(tokens), 0)

    def numbers(self, tokens: Index) -> Index:
        return self.rows(tokens) * self.problem.size

    def pieces(self, k: Builder) -> list[tuple[Value, Value]]:
        """A thread's rows and pieces of a tile. They lie `4 * k.threads` words apart in a record."""
        each = self.problem.size // PIECE
        return [(k.thread // each + first, k.thread % each) for first in range(0, CHUNK, k.threads // each)]


@dataclass(frozen=True)
class Finish:
    """A thread has four features of some tokens."""

    problem: DeltaNet

    @property
    def signature(self) -> KernelSignature:
        return KernelSignature(("reads", "recalled", "fades", "gate", "gain", *self.problem.numbers))

    def kernel(self, device: Device) -> Kernel:
        problem, records = self.problem, Records(self.problem)

        def grid(tokens: Index) -> tuple[Index, Index]:
            return problem.heads, records.count(tokens)

        return Kernel(f"{problem.name}_finish", self.signature, problem.tokens, grid, self._emit, problem.size)

    def _emit(self, k: Builder) -> None:
        size, records, sharers = self.problem.size, Records(self.problem), Collective(k, self.problem.size // _LANES)
        sequence, first = records.place(k)
        head, feature = Head(k, self.problem, _LANES, k.group_x, sequence), k.thread % sharers.size * _LANES
        tokens = [k.thread // sharers.size + turn for turn in range(0, CHUNK, k.threads // sharers.size)]
        reads, is_whole = [], self.problem.length is not None and self.problem.length % CHUNK == 0
        for row in (records.row(k.group_y, k.group_x, token) for token in tokens):
            own, recalled = (k.bind(n, F32, _LANES).load(row * size + feature, _LANES) for n in ("reads", "recalled"))
            reads.append(fma(recalled, k.bind("fades", F32).load(row), own) * size**-0.5)
        for role, (token, read) in enumerate(zip(tokens, reads, strict=True)):
            squares = sharers.all_reduce(role, Value.__add__, dot(read.lanes(), read.lanes()))
            with when(is_whole or first + token < head.length):
                head.store_result(first + token, feature, read, squares)
