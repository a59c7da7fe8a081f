"""Causal attention over a float16 cache `[2, key heads, context, size]`, with a running softmax in float32.

The bindings are the queries' own, the cache, and the first token's position. A token's sums never depend on the tokens
beside it, and it never reads a later position, whatever that holds.
"""

import dataclasses
import functools
import itertools
from collections.abc import Callable
from dataclasses import dataclass

from ternq_iree.devices import Device
from ternq_iree.errors import TernqError
from ternq_iree.kernels import elementary, floats
from ternq_iree.kernels.builder import Builder, Kernel, barrier, loop, when
from ternq_iree.kernels.gpu_teams import Teams
from ternq_iree.kernels.heads import TEAM, HeadReader, Heads
from ternq_iree.kernels.problem import INVARIANT_TOKENS
from ternq_iree.kernels.sources import Joined
from ternq_iree.kernels.values import F32, I16, I32, Index, Value, ceil_div, constant, fma, from_lanes, minimum, select

_NO_SCORE = -1e30  # finite, so that a part with nothing to see gives no NaN
_CPU_BLOCK = 64  # positions
_MOST_SPLITS = 32
_TEAMS = 4  # more were no faster on the H100


@dataclass(frozen=True)
class Attention:
    tokens: int | None
    queries: Heads
    key_heads: int
    context: int
    scale: float
    together: int = 1  # query heads of one token that share each load of the cache
    teams: int = 1  # GPU: such sets of heads in a workgroup
    splits: int = 1  # GPU: workgroups that share a context. Above 1 the result is `Joined`'s records

    def fitted(self, device: Device) -> "Attention":
        group, few = self.queries.count // self.key_heads, (self.tokens or INVARIANT_TOKENS + 1) <= INVARIANT_TOKENS
        sizes = [size for size in range(4 if device.is_cpu else 8, 0, -1) if group % size == 0]
        if device.is_cpu:
            return dataclasses.replace(self, together=sizes[0])
        splits = min(ceil_div(2 * device.units, self.key_heads), ceil_div(self.context, TEAM), _MOST_SPLITS)
        if not few:
            groups = self.key_heads * ceil_div(self.tokens or 1, _TEAMS)
            splits = min(splits, max(1, 2 * device.units // groups)) if self.tokens else 1
        for together in sizes if (self.tokens or _TEAMS) >= _TEAMS else [1]:
            plan = dataclasses.replace(self, together=together, teams=_TEAMS, splits=splits)
            if plan._shared_bytes <= device.shared_bytes:
                return plan
        raise TernqError(f"{device.arch} lacks the shared memory for heads of {self.queries.size}; name your arch=")

    @property
    def joined(self) -> Joined:
        return Joined(self.queries.size, self.splits)

    @property
    def _sets(self) -> int:
        """Of heads, for one token and one key head."""
        return self.queries.count // self.key_heads // self.together

    @property
    def _pitch(self) -> int:
        """Words between two positions in shared memory: padded, so that threads' rows fall in different banks."""
        return self.queries.size // 2 + 4

    @property
    def _shared_bytes(self) -> int:
        return 4 * (TEAM * self._pitch + self.teams * self.together * (self.queries.size + 4 * TEAM))

    def kernel(self, device: Device) -> Kernel:
        return Kernel(
            f"{self.queries.name}attention_{self.queries.count}x{self.queries.size}",
            self.queries.bindings + 2,
            self.tokens,
            lambda tokens: (self.key_heads * self.splits, ceil_div(tokens * self._sets, self.teams)),
            self._emit_for_cpu if device.is_cpu else self._emit_for_gpu,
            self.teams * TEAM,
        )

    def _place(self, k: Builder, number: Index) -> tuple[Value, Value, Value]:
        """For a set of heads: its token, its first head, and how many positions it sees."""
        number = minimum(number, k.tokens * self._sets - 1)
        token, key_head = number // self._sets, k.group_x % self.key_heads
        last = minimum(k.bind(self.queries.bindings + 1).load(0) + token, self.context - 1)
        return token, (key_head * self._sets + number % self._sets) * self.together, last + 1

    def _row(self, k: Builder, side: int, position: Index) -> Value:
        """Of the keys (side 0) or the values, in rows of one head."""
        return (k.group_x % self.key_heads + side * self.key_heads) * self.context + position

    def _emit_for_cpu(self, k: Builder) -> None:
        size, heads, reader = self.queries.size, range(self.together), HeadReader(k, self.queries)
        (token, first_head, visible), cache = self._place(k, k.group_y), k.bind(self.queries.bindings, I16)
        queries, sums, weights = (k.scratch(self.together * count, F32) for count in (size, size, _CPU_BLOCK))
        strip = 64 if k.device.vector_bits == 512 else 32 // ceil_div(self.together, 2)

        def cached(side: int, position: Index, at: Index, lanes: int) -> Value:
            halves = cache.load(self._row(k, side, position) * size + at, lanes)
            return floats.widen(k.device, halves.to(I32, signed=False), "f16")

        def start_head(head: Index, _: list[Value]) -> None:
            for at, vector in zip(reader.features, reader.read(token, first_head + head), strict=True):
                queries.store(head * size + at, vector * (self.scale * elementary.LOG2_E))
                sums.store(head * size + at, constant(0, vector.type))

        def add_block(block: Index, carried: list[Value]) -> list[Value]:
            first, peaks, totals, fades = block * _CPU_BLOCK, carried[: self.together], carried[self.together :], []
            count = minimum(visible - first, _CPU_BLOCK)

            def score(position: Index, peaks: list[Value]) -> list[Value]:
                dots = [constant(0, F32 * 16)] * self.together
                for at in range(0, size, 16):
                    key = cached(0, first + position, at, 16)
                    dots = [fma(key, queries.load(head * size + at, 16), dots[head]) for head in heads]
                scores = [dot.reduce("ADD") for dot in dots]
                for head in heads:
                    weights.store(position + head * _CPU_BLOCK, scores[head])
                return list(map(elementary.larger, scores, peaks))

            higher = loop(count, score, peaks)
            for head in heads:
                seen = constant(list(range(_CPU_BLOCK)), I32 * _CPU_BLOCK) < count
                shares = elementary.exp2(k.device, weights.load(head * _CPU_BLOCK, _CPU_BLOCK) - higher[head])
                weights.store(head * _CPU_BLOCK, shares := select(seen, shares, 0.0))
                fades.append(elementary.exp2(k.device, peaks[head] - higher[head]))
                totals[head] = fma(totals[head], fades[head], shares.reduce("ADD"))

            def add_strip(number: Index, _: list[Value]) -> None:
                def add_value(position: Index, parts: list[Value]) -> list[Value]:
                    value = cached(1, first + position, number * strip, strip)
                    return [fma(value, weights.load(position + head * _CPU_BLOCK), parts[head]) for head in heads]

                faded = [sums.load(number * strip + head * size, strip) * fades[head] for head in heads]
                for head, part in enumerate(loop(count, add_value, faded)):
                    sums.store(number * strip + head * size, part)

            loop(size // strip, add_strip)
            return higher + totals

        loop(self.together, start_head)
        start = [constant(number, F32) for number in (_NO_SCORE, 0) for _ in heads]
        for head, total in enumerate(loop(ceil_div(visible, _CPU_BLOCK), add_block, start)[self.together :]):
            row = (token * self.queries.count + first_head + head) * size
            k.bind(-1, F32).store(row, sums.load(head * size, size) * (1.0 / total))

    def _emit_for_gpu(self, k: Builder) -> None:
        """Tiles of 32 positions pass through shared memory. A team's thread scores one position, and then sums a few
        features of the values. A split takes every `splits`-th tile."""
        size, heads, pitch, own_words = self.queries.size, range(self.together), self._pitch, self.queries.size // 64
        lane, team, split, teams = k.thread % TEAM, k.thread // TEAM, k.group_x // self.key_heads, Teams(k, TEAM)
        token, first_head, visible = self._place(k, k.group_y * self.teams + team)
        needed = self._place(k, k.group_y * self.teams + (self.teams - 1))[2]
        own_lanes, cache = own_words if own_words > 1 else 0, k.bind(self.queries.bindings, lanes=4)
        tile = k.scratch(TEAM * pitch, lanes=own_lanes)
        queries, weights = (
            k.scratch(self.teams * self.together * count, F32, lanes) for count, lanes in ((size, 4), (TEAM, 0))
        )
        pieces = [k.thread + first for first in range(0, TEAM * size // 8, k.threads)]

        def fetch(step: Index) -> list[Value]:
            positions = [minimum((step * self.splits + split) * TEAM + p // (size // 8), needed - 1) for p in pieces]
            places = list(zip(positions, pieces, strict=True))
            return [
                cache.load(self._row(k, side, at) * (size // 2) + p % (size // 8) * 4, 4)
                for side in (0, 1)
                for at, p in places
            ]

        def share(vectors: list[Value]) -> None:
            barrier()
            for piece, vector in zip(pieces, vectors, strict=True):
                tile.store(piece // (size // 8) * pitch + piece % (size // 8) * 4, vector)

        def score_eight(number: Index, dots: list[Value]) -> list[Value]:
            key = floats.unpack_halves(k.device, tile.load(lane * pitch + number * 4, 4).lanes())
            for head, half in itertools.product(heads, (0, 1)):
                query = queries.load(team * (self.together * size) + number * 8 + (head * size + 4 * half), 4)
                for a, b in zip(query.lanes(), key[4 * half :], strict=False):
                    dots[2 * head + half] = fma(a, b, dots[2 * head + half])
            return dots

        def add_tile(step: Index, carried: list[Value]) -> list[Value]:
            values = iter(carried)
            peaks, totals, sums, keys, held = (list(itertools.islice(values, count)) for count in counts)
            first = (step * self.splits + split) * TEAM
            share(keys)
            fetched = fetch(step + 1)
            barrier()
            dots = _unrolled(k, size // 8, score_eight, [constant(0, F32)] * (2 * self.together))
            share(held)
            for head in heads:
                score = select(first + lane < visible, dots[2 * head] + dots[2 * head + 1], _NO_SCORE)
                peak = elementary.larger(teams.combined(("peak", head), elementary.larger, score), peaks[head])
                weight = select(first + lane < visible, elementary.exp2(k.device, score - peak), 0.0)
                fade = select(peak.above(peaks[head]), elementary.exp2(k.device, peaks[head] - peak), 1.0)
                weights.store(team * (self.together * TEAM) + lane + head * TEAM, weight)
                peaks[head], totals[head] = peak, fma(totals[head], fade, weight)
                sums[head :: self.together] = [total * fade for total in sums[head :: self.together]]
            barrier()

            def add_four(number: Index, sums: list[Value]) -> list[Value]:
                shares = [weights.load(team * (self.together * TEAM) + number * 4 + head * TEAM, 4) for head in heads]
                for i in range(4):
                    words = tile.load(lane * own_words + (number * 4 + i) * pitch, own_lanes).lanes()
                    words = [select(first + (number * 4 + i) < visible, word, 0) for word in words]
                    terms = itertools.product(floats.unpack_halves(k.device, words), shares)
                    sums = [fma(value, four[i], total) for (value, four), total in zip(terms, sums, strict=True)]
                return sums

            return [*peaks, *totals, *_unrolled(k, TEAM // 4, add_four, sums), *fetched]

        fetched, reader = fetch(0), HeadReader(k, self.queries)
        for head in heads:
            for at, vector in zip(reader.features, reader.read(token, first_head + head), strict=True):
                queries.store((team * self.together + head) * size + at, vector * (self.scale * elementary.LOG2_E))
        counts = self.together, self.together, self.together * 2 * own_words, len(pieces), len(pieces)
        start = [constant(_NO_SCORE, F32)] * self.together + [constant(0, F32)] * (counts[1] + counts[2])
        ended = loop((ceil_div(needed, TEAM) + (self.splits - 1) - split) // self.splits, add_tile, start + fetched)
        for head in heads:
            total = teams.combined(("total", head), Value.__add__, ended[self.together + head])
            sums = from_lanes(ended[2 * self.together :][head : counts[2] : self.together])
            self._store(k, token * self.queries.count + first_head + head, sums, ended[head], total)

    def _store(self, k: Builder, head: Value, sums: Value, peak: Value, total: Value) -> None:
        result, lane, size = k.bind(-1, F32, lanes=2), k.thread % TEAM, self.queries.size
        if self.splits == 1:
            return result.store(head * size + lane * sums.type.lanes, sums * (1.0 / total))
        record = (head * self.splits + k.group_x // self.key_heads) * self.joined.record_words
        for first in range(0, sums.type.lanes, 4):
            result.store(record + lane * sums.type.lanes + first, from_lanes(sums.lanes()[first : first + 4]))
        with when(lane.equals(0)):
            result.store(record + size, from_lanes([peak, total, total, total]))


def _unrolled(k: Builder, count: int, body: Callable[..., list[Value]], carried: list[Value]) -> list[Value]:
    """Only where it was measured to pay, since it takes far longer to compile."""
    if k.device.measured:
        return functools.reduce(lambda values, step: body(step, values), range(count), carried)
    return loop(count, body, carried)
