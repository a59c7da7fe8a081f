"""All of a chunk that does not depend on the memory, in float32. A thread has one feature of each of its tokens."""

from dataclasses import dataclass

from ternq_iree.core.devices import Device
from ternq_iree.kernels.isa import gpu_isa
from ternq_iree.kernels.lang import floats
from ternq_iree.kernels.lang.builder import Builder, Kernel, barrier, loop, when
from ternq_iree.kernels.lang.signature import KernelSignature
from ternq_iree.kernels.lang.values import F32, Index, Value, constant, fma, from_lanes, minimum, select
from ternq_iree.kernels.recurrent.chunks import CHUNK, ERASERS, PIECE, SEEKERS, FromNothing, Records
from ternq_iree.kernels.recurrent.delta_net import KEY, QUERY, VALUE, DeltaNet, Head

_LANES = 4
_PER_UNIT = 4  # so 512 tokens of the 27B shape are one wave on the H100
_ROWS = 2 * CHUNK  # in shared memory: the queries and the keys, and later the erasers and the seekers


@dataclass(frozen=True)
class Preparation:
    problem: DeltaNet

    @property
    def signature(self) -> KernelSignature:
        inputs = "qkv", "beta", "alpha", "conv", "rate", "dt_bias", "state", *self.problem.numbers
        return KernelSignature(inputs, ("tiles", "news", "reads", "fades"))

    def kernel(self, device: Device) -> Kernel:
        problem = self.problem

        def grid(tokens: Index) -> tuple[Index, Index]:
            return problem.key_heads, Records(problem).count(tokens)

        def body(k: Builder) -> None:
            _Workgroup(k, problem).emit()

        return Kernel(
            f"{problem.name}_prepare", self.signature, problem.tokens, grid, body, problem.size, per_unit=_PER_UNIT
        )


class _Workgroup:
    def __init__(self, k: Builder, problem: DeltaNet):
        self._k, self._problem, self._records = k, problem, Records(problem)
        self._sequence, self._first = self._records.place(k)
        self._pitch = problem.size + _LANES  # so that neighbouring rows start in different banks
        self._rows, self._factors = k.scratch(_ROWS * self._pitch, F32), k.scratch(_ROWS, F32)
        self._overlaps, self._gates = k.scratch(_ROWS * CHUNK, F32, _LANES), k.scratch(2 * CHUNK, F32)

    def emit(self) -> None:
        k, problem = self._k, self._problem
        head = Head(k, problem, 0, problem.value_head(k.group_x, 0), self._sequence)
        with when(self._first < head.count):
            columns = self._column(head, QUERY) + self._column(head, KEY)
            self._store_column(0, columns)
            barrier()
            self._store_overlaps(head)
            columns = [number * self._factors.load(row) for row, number in enumerate(columns)]
            queries, keys = columns[:CHUNK], columns[CHUNK:]
            self._store_column(0, keys)
            barrier()
            self._store_tile(0, self._records.keys(k.group_y, k.group_x))
            loop(problem.heads // problem.key_heads, lambda within, _: self._take_head(within, queries, keys))

    def _column(self, head: Head, side: int) -> list[Value]:
        numbers = head.convolved_run(self._first, CHUNK, side, self._k.thread)
        return [select(self._first + token < head.count, number, 0.0) for token, number in enumerate(numbers)]

    def _store_column(self, first_row: int, numbers: list[Value]) -> None:
        for row, number in enumerate(numbers, first_row):
            self._rows.store(self._k.thread + row * self._pitch, number)

    def _store_overlaps(self, head: Head) -> None:
        """And the factors that bring the rows to unit length. A thread multiplies one row by fours of keys."""
        k, row = self._k, self._k.thread % _ROWS
        fours = [k.thread // _ROWS * _LANES + first for first in range(0, CHUNK, k.threads // _ROWS * _LANES)]
        keys = [four + (KEY * CHUNK + lane) for four in fours for lane in range(_LANES)]

        def add(step: Index, sums: list[Value]) -> list[Value]:
            own, *others = (self._rows.load(each * self._pitch + step * _LANES, _LANES) for each in (row, *keys))
            pairs = zip((own, *others), sums, strict=True)
            return gpu_isa.settled(k.device, [fma(own, other, total) for other, total in pairs])

        sums = loop(self._problem.size // _LANES, add, [constant(0, F32 * _LANES)] * (1 + len(keys)))
        squares, *products = (total.reduce("ADD") for total in sums)
        factor = select(self._first + row % CHUNK < head.count, head.unit_factor(squares), 0.0)
        with when(k.thread < _ROWS):
            self._factors.store(row, factor)
        barrier()
        signed = select(row < KEY * CHUNK, factor, 0.0 - factor)
        overlaps = [product * signed * self._factors.load(key) for product, key in zip(products, keys, strict=True)]
        for number, four in enumerate(fours):
            self._overlaps.store(row * CHUNK + four, from_lanes(overlaps[number * _LANES :][:_LANES]))

    def _overlaps_of(self, token: int) -> tuple[list[Value], list[Value]]:
        def of(side: int) -> list[Value]:
            fours = range((side * CHUNK + token) * CHUNK, (side * CHUNK + token) * CHUNK + token + 1, _LANES)
            return [lane for four in fours for lane in self._overlaps.load(four, _LANES).lanes()]

        return of(QUERY), of(KEY)

    def _take_head(self, within: Index, queries: list[Value], keys: list[Value]) -> None:
        k, records, number = self._k, self._records, self._problem.value_head(self._k.group_x, within)
        head = Head(k, self._problem, 0, number, self._sequence)
        values, first_row = self._column(head, VALUE), records.row(k.group_y, number)
        with when(k.thread < CHUNK):
            place = self._first + k.thread
            decay, share = head.gates(minimum(place, head.length - 1))
            self._gates.store(k.thread, select(place < head.count, decay, 1.0))
            self._gates.store(k.thread + CHUNK, select(place < head.count, share, 0.0))
        barrier()
        of_values, of_keys, fade = FromNothing(), FromNothing(), constant(1, F32)
        own = first_row * self._problem.size + k.thread
        for token, (query, key, value) in enumerate(zip(queries, keys, values, strict=True)):
            decay, share, overlaps = self._gates.load(token), self._gates.load(CHUNK + token), self._overlaps_of(token)
            of_values.fade(decay)
            k.bind("reads", F32).store(own + token * self._problem.size, of_values.step(value, share, *overlaps))
            self._store_column(SEEKERS * CHUNK + token, [query - of_keys.step(key, share, *overlaps)])
            fade = select(k.thread >= token, fade * decay, fade)
            for recurrence in (of_values, of_keys):
                recurrence.news = gpu_isa.settled(k.device, recurrence.news)
        for token, news in enumerate(of_values.news):
            k.bind("news", F32).store(own + token * self._problem.size, news)
        with when(k.thread < CHUNK):
            k.bind("fades", F32).store(first_row + k.thread, fade)
        self._store_column(ERASERS * CHUNK, of_keys.news)
        barrier()
        for which in (ERASERS, SEEKERS):
            self._store_tile(which * CHUNK, records.tile(k.group_y, number, which))

    def _store_tile(self, first_row: int, first_word: Index) -> None:
        k = self._k
        for turn, (row, piece) in enumerate(self._records.pieces(k)):
            at = (row + first_row) * self._pitch + piece * PIECE
            numbers = [lane for four in range(0, PIECE, _LANES) for lane in self._rows.load(at + four, _LANES).lanes()]
            words = from_lanes(floats.pack_halves(k.device, numbers))
            k.bind("tiles", lanes=4).store(first_word + (k.thread + turn * k.threads) * 4, words)
