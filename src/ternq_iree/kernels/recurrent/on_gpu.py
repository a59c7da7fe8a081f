"""Gated DeltaNet on any GPU. A head's memory stays in the workgroup's registers from the first token to the last.

A few tokens at a time take seats in shared memory. A thread has another share in each phase:

| Phase | A thread has |
|---|---|
| The convolution and the gate | One feature of some sides, in all seats |
| The sums over a token, before the steps and after | Four features of one seat |
| The steps | A part of four columns of the memory |

For one token the time is that of the trips to memory. So all loads start before any is used, the small ones first: the
work on those is then done while the memory arrives.
"""

import dataclasses
import functools
from collections.abc import Callable, Hashable
from dataclasses import dataclass

from ternq_iree.core.devices import METAL, Device
from ternq_iree.kernels.isa import gpu_isa
from ternq_iree.kernels.lang.builder import Builder, Kernel, barrier, loop, when
from ternq_iree.kernels.lang.collectives import Collective
from ternq_iree.kernels.lang.values import F32, Index, Value, ceil_div, fma, from_lanes, minimum, select
from ternq_iree.kernels.recurrent.delta_net import KEY, QUERY, SIDES, VALUE, DeltaNet, Factors, Head, dot

_LANES = 4
_GATE = len(SIDES)  # in shared memory it is a fourth side, and includes the gain
_PARTS = 8  # of a column. They order its sums, so they do not depend on the tokens. 16 were slower on the H100
_SEATS = 8
_PER_UNIT = 2  # workgroups of a batch, so that one loads while another stores


@dataclass(frozen=True)
class GpuDeltaNet:
    problem: DeltaNet

    def kernel(self, device: Device) -> Kernel:
        threads = min(_PARTS * self.problem.size // _LANES, device.max_threads)
        kernel = self.problem.kernel(lambda k: _Workgroup(k, self.problem).emit(), threads)
        return dataclasses.replace(kernel, per_unit=0 if self.problem.sequences == 1 else _PER_UNIT)


class _Columns:
    """How threads share the memory. On NVIDIA a warp has whole columns, and elsewhere neighbours have a whole row."""

    def __init__(self, k: Builder, size: int):
        self._k, self._size, self.parts = k, size, k.threads // (size // _LANES)
        self._across = k.device.subgroup // self.parts if k.device.is_nvidia else size // _LANES
        self.part, strip = k.thread // self._across % self.parts, k.thread // (self._across * self.parts)
        self.first = (strip * self._across + k.thread % self._across) * _LANES
        # The parts take turns at fours of rows, so that their reads of a key are neighbours.
        self.fours = [self.part * _LANES + first for first in range(0, size, self.parts * _LANES)]
        self._shared = None if k.device.is_nvidia else k.scratch(2 * self.parts * size, F32, _LANES)

    def places(self, start: Index) -> list[Value]:
        return [start + self.first + (four + row) * self._size for four in self.fours for row in range(_LANES)]

    def totals(self, sums: list[Value]) -> list[Value]:
        """Of two sums over the parts, with the same bits in each."""
        if (shared := self._shared) is None:
            for bit in range(self.parts.bit_length() - 1):
                other = functools.partial(gpu_isa.from_other_lane, self._k.device, flip=self._across << bit)
                sums = [own + from_lanes(list(map(other, own.lanes()))) for own in sums]
            return sums
        firsts = [self.first + number * self.parts * self._size for number in range(len(sums))]
        for first, own in zip(firsts, sums, strict=True):
            shared.store(first + self.part * self._size, own)
        barrier()
        parts = [[shared.load(first + n * self._size, _LANES) for n in range(self.parts)] for first in firsts]
        barrier()
        return [functools.reduce(Value.__add__, each) for each in parts]


class _Workgroup:
    def __init__(self, k: Builder, problem: DeltaNet):
        self._k, self._size, self._head = k, problem.size, Head(k, problem, 0)
        self._columns, self._token_sharers = _Columns(k, self._size), Collective(k, self._size // _LANES)
        self._seats = min(problem.length or _SEATS, _SEATS, self._columns.parts)
        self._seat, self._quad = k.thread // self._token_sharers.size, k.thread % self._token_sharers.size * _LANES
        self._feature, groups = k.thread % self._size, k.threads // self._size
        self._own_sides = [k.thread // self._size + first for first in range(0, _GATE + 1, groups)]
        self._sides = k.scratch((_GATE + 1) * self._seats * self._size, F32)
        self._factors = k.scratch(self._seats * len(Factors._fields), F32)
        # Shuffles let warps without a seat pass by.
        seated = ceil_div(self._seats * self._token_sharers.size, 32) * 32
        self._sums_tokens = k.thread < seated if k.device.is_nvidia and seated < k.threads else True

    def emit(self) -> None:
        head, places = self._head, self._columns.places(self._head.memory)
        state = self._k.bind("state", F32, 0 if self._k.device.target == METAL else _LANES)  # Metal takes one width

        def take_turn(turn: Index, memory: list[Value]) -> list[Value]:
            self._fetch(turn * self._seats)(gpu_isa.at_once)
            memory = self._take_steps(turn * self._seats, memory)
            self._store_results(turn * self._seats)
            barrier()
            return memory

        turns = ceil_div(head.length, self._seats)
        seat_tokens = self._fetch(0) if isinstance(turns, int) and turns == 1 else None
        stored = [state.load(at, _LANES) for at in places]
        histories = [head.next_history(minimum(side, VALUE), self._feature) for side in self._own_sides]
        late = gpu_isa.after_loads(self._k)
        if seat_tokens:
            seat_tokens(late)
        memory = [head.unless_new(numbers, late) for numbers in stored]
        memory = self._take_steps(0, memory) if seat_tokens else loop(turns, take_turn, memory)
        with when(head.advances):
            for at, numbers in zip(places, memory, strict=True):
                state.store(at, numbers)
            for side, history in zip(self._own_sides, histories, strict=True):
                with when(side < _GATE):
                    head.store_history(side, self._feature, history)
        if seat_tokens:  # last, so that no warp waits for the others before it stores its memory
            self._store_results(0)

    def _at(self, side: Index, seat: Index) -> Index:
        return (side * self._seats + seat) * self._size

    def _fetch(self, first: Index) -> Callable[[gpu_isa.Delay], None]:
        """Starts the loads for the tokens from `first` on, and gives what seats them. Spare seats repeat the last."""
        head, feature, seat = self._head, self._feature, minimum(self._seat, self._seats - 1)
        gain, for_gates = head.gain(feature), head.gate_inputs(minimum(seat + first, head.length - 1))
        runs = [head.window(first, self._seats, minimum(side, VALUE), feature) for side in self._own_sides]
        gates = [head.gate(minimum(first + n, head.length - 1), feature) for n in range(self._seats)]

        def seat_tokens(late: gpu_isa.Delay) -> None:
            for side, run in zip(self._own_sides, runs, strict=True):
                is_gate = side is self._own_sides[-1] and side.equals(_GATE)
                for number, (mixed, gate) in enumerate(zip(head.mixed(run, late), gates, strict=True)):
                    activated = head.silu(select(is_gate, gate, mixed))
                    activated = select(is_gate, activated * late(gain), activated)
                    self._sides.store(self._at(side, number) + feature, activated)
            # By all threads, since the loads would follow into a branch. Using the count here keeps `ptxas` from
            # awaiting it together with the memory, before the next barrier.
            for number, factor in enumerate(head.gates_of(*map(late, for_gates))):
                self._factors.store(seat * len(Factors._fields) + number, select(late(head.count) >= 1, factor, 0.0))
            barrier()
            with when(self._sums_tokens):
                query, key = (self._sides.load(self._at(side, seat) + self._quad, _LANES) for side in (QUERY, KEY))
                pairs = (query, query), (key, key), (query, key)
                sums = [self._over_token(role, *pair) for role, pair in enumerate(pairs)]
                with when((self._seat < self._seats) & self._quad.equals(0)):
                    for number, factor in enumerate(head.lengths(*sums), 2):
                        self._factors.store(seat * len(Factors._fields) + number, factor)
            barrier()

        return seat_tokens

    def _take_steps(self, first: Index, memory: list[Value]) -> list[Value]:
        """A single token's step is taken even for padding, whose memory is not stored."""
        steps = select(self._head.count < first, 0, minimum(self._head.count - first, self._seats))
        return loop(1 if self._seats == 1 else steps, self._step, memory)

    def _store_results(self, first: Index) -> None:
        head, seat = self._head, minimum(self._seat, self._seats - 1)
        barrier()
        with when(self._sums_tokens):
            read, gate = (self._sides.load(self._at(side, seat) + self._quad, _LANES) for side in (VALUE, _GATE))
            squares = self._over_token("reads", read, read)
            with when((self._seat < self._seats) & (self._seat + first < head.length)):
                head.store_gated(seat + first, self._quad, read, squares, gate)

    def _over_token(self, role: Hashable, a: Value, b: Value) -> Value:
        return self._token_sharers.all_reduce(role, Value.__add__, dot(a.lanes(), b.lanes()))

    def _step(self, seat: Index, memory: list[Value]) -> list[Value]:
        """What is read takes the value's place."""
        count, columns = len(Factors._fields), self._columns
        value = self._sides.load(own := columns.first + self._at(VALUE, seat), _LANES)
        key, query = (
            [x for four in columns.fours for x in self._sides.load(four + self._at(side, seat), _LANES).lanes()]
            for side in (KEY, QUERY)
        )
        products = columns.totals([dot(memory, key), dot(memory, query)])
        factors = Factors(*(self._factors.load(seat * count + number) for number in range(count)))
        news, read = factors.step(value, *products)
        with when(columns.part.equals(0)):
            self._sides.store(own, read)
        return [fma(news, feature, row * factors.decay) for feature, row in zip(key, memory, strict=True)]
