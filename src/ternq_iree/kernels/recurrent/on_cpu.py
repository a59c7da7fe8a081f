"""Gated DeltaNet on a CPU. A head's memory stays in the core's cache from token to token."""

from collections.abc import Callable
from dataclasses import dataclass

from ternq_iree.core.devices import Device
from ternq_iree.kernels.lang.builder import Buffer, Builder, Kernel, loop, when
from ternq_iree.kernels.lang.values import F32, Index, Value, constant, multiply_add
from ternq_iree.kernels.recurrent.delta_net import KEY, QUERY, SIDES, VALUE, DeltaNet, Factors, Head, dot

LANES = 16


@dataclass(frozen=True)
class CpuDeltaNet:
    problem: DeltaNet

    def kernel(self, device: Device) -> Kernel:
        return self.problem.kernel(self._emit)

    def _emit(self, k: Builder) -> None:
        size, head = self.problem.size, Head(k, self.problem, LANES)
        sides = [k.scratch(size, F32) for _ in SIDES]  # what is read takes the value's place
        strip = min(size, k.device.vector_registers // 4 * k.device.vector_bits // 32)  # its two sums fill half of them

        def whole(side: int) -> list[Value]:
            return [sides[side].load(feature, LANES) for feature in range(0, size, LANES)]

        def convolve(token: Index, number: Index) -> None:
            for side in SIDES:
                sides[side].store(number * LANES, head.convolved(token, side, number * LANES))

        def advance_strip(factors: Factors, first: Index) -> None:
            def read_row(row: Index, sums: list[Value]) -> list[Value]:
                memory = head.state.load(head.memory + row * size + first, strip)
                pairs = zip((KEY, QUERY), sums, strict=True)
                return [multiply_add(k.device, memory, sides[side].load(row), total) for side, total in pairs]

            def write_row(row: Index, _: list[Value]) -> None:
                at = head.memory + row * size + first
                faded = head.state.load(at, strip) * factors.decay
                head.state.store(at, multiply_add(k.device, news, sides[KEY].load(row), faded))

            products = loop(size, read_row, [constant(0, F32 * strip)] * 2)
            news, read = factors.step(sides[VALUE].load(first, strip), *products)
            loop(size, write_row)
            sides[VALUE].store(first, read)

        def take(token: Index, _: list[Value]) -> None:
            with when(head.count >= token + 1):
                loop(size // LANES, lambda number, _: convolve(token, number))
                query, key = whole(QUERY), whole(KEY)
                sums = (dot(*pair).reduce("ADD") for pair in ((query, query), (key, key), (query, key)))
                factors = Factors(*head.gates(token), *head.lengths(*sums))
                loop(size // strip, lambda number, _: advance_strip(factors, number * strip))
            store_token(head, token, sides[VALUE], 0, size)

        sides[VALUE].store(0, constant(0, F32 * size))
        over_tokens(head, size, head.length, take)


def over_tokens(head: Head, size: int, steps: Index, take: Callable[[Index, list[Value]], None]) -> None:
    """The steps, after a new sequence's memory is cleared and before the history advances."""
    if head.position is not None:
        with when(head.position.equals(0) & head.advances):
            loop(size, lambda row, _: head.state.store(head.memory + row * size, constant(0, F32 * size)))
    loop(steps, take)
    with when(head.advances):
        loop(size // LANES, lambda number, _: head.advance_history(number * LANES))


def store_token(head: Head, token: Index, reads: Buffer, start: Index, size: int) -> None:
    whole = [reads.load(start + feature, LANES) for feature in range(0, size, LANES)]
    squares = dot(whole, whole).reduce("ADD")

    def store(number: Index, _: list[Value]) -> None:
        head.store_result(token, number * LANES, reads.load(start + number * LANES, LANES), squares)

    loop(size // LANES, store)
