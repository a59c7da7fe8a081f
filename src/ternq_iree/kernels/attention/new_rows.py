"""The cache's update within attention's dispatch.

A workgroup writes the new rows that it will read, so none waits for another. Those that read the same row all write
the same bytes to it.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import TYPE_CHECKING

from ternq_iree.kernels.attention.heads import AlsoStore, warp_of
from ternq_iree.kernels.lang.builder import Builder, Kernel, barrier, repeat, when
from ternq_iree.kernels.lang.collectives import Collective
from ternq_iree.kernels.lang.signature import KernelSignature, present
from ternq_iree.kernels.lang.values import BOOL, Index, Value, as_value, ceil_div, constant, minimum, select

if TYPE_CHECKING:
    from ternq_iree.kernels.attention.causal import Attention

KEY_NAMES = {name: f"key_{name}" for name in ("x", "gain", "positions", "turns")}  # a writer's, beside the queries'


def with_writer(attending: Kernel, problem: "Attention", first: Callable[[Builder], None]) -> Kernel:
    """With the buffers of any writer, and `first` before its body."""
    if (writer := problem.writer) is None:
        return attending

    def body(k: Builder) -> None:
        first(k)
        attending.body(k)

    written = *(KEY_NAMES[name] for name in writer.heads.inputs), "values", *present(count=writer.has_count)
    inputs = *(name for name in attending.signature.inputs if name != "cache"), *written
    signature = KernelSignature(inputs, ("cache", "result"), in_place=True)
    return dataclasses.replace(attending, name=f"cache_{attending.name}", signature=signature, body=body)


class NewRows:
    """For a workgroup that takes every `splits`-th tile of `positions`, and is one of `height` along a sequence's y."""

    def __init__(self, k: Builder, problem: "Attention", positions: int, splits: int, height: Index):
        assert problem.writer is not None
        assert problem.tokens is not None
        self._k, self._problem, self._writer, self._length = k.whole, problem, problem.writer, problem.tokens
        self._positions, self._splits, self._pieces = positions, splits, problem.queries.pieces
        self._own: Index = self._k.group_y // height if problem.sequences > 1 else 0
        self._at_once = k.threads // self._pieces
        self._may_share_slots = problem.sequences > 1 and problem.slots is not None and problem.slots.are_named

    def write_all(self, is_fenced: bool = False) -> None:
        """A thread writes the pieces that it fetches, if threads take a tile's pieces in turn. That needs no fence."""
        self._write_sequences(self._has_own_slot, is_fenced)

    def write_others(self) -> None:
        """Those that `write_own` leaves: of other sequences in the same slot, or of one that is not attended to."""
        k, slots = self._k, self._problem.slots
        if not (self._may_share_slots or (slots is not None and self._length > 1)):
            return
        is_attended = k.bind("start").load(self._own).signed_above(-1)

        def is_left(sequence: Index) -> Value:
            is_own = as_value(self._own).equals(sequence)
            return self._has_own_slot(sequence) & (is_own & is_attended).equals(0)

        if self._may_share_slots:  # a warp's lanes look at a few each
            count = self._problem.sequences
            lanes = Collective(k, min(1 << (count - 1).bit_length(), k.device.subgroup))
            sequences = [minimum(k.thread % lanes.size + first, count - 1) for first in range(0, count, lanes.size)]
            own = select(functools.reduce(Value.__or__, map(is_left, sequences)), 1, 0)
            has_any = lanes.all_reduce("others", Value.__or__, own).equals(1)
        else:
            has_any = is_left(self._own)
        with when(has_any):
            self._write_sequences(is_left, is_fenced=True)

    def write_own(self, also: AlsoStore) -> None:
        """On CUDA, by the last warps, so that the first ones can take the queries meanwhile."""
        start, last = self._k.bind("start").load(self._own), self._at_once - 1

        def write_rows(turn: Index) -> None:
            self._write(self._own, start, lambda team: last - team + turn * self._at_once, also)

        with when(self._reaches_split(start)):
            repeat(ceil_div(self._length, self._at_once), write_rows)

    def _write_sequences(self, is_wanted: Callable[[Index], Value], is_fenced: bool) -> None:
        def write_sequence(sequence: Index) -> None:
            start = self._k.bind("start").load(sequence)

            def write_rows(turn: Index) -> None:
                self._write(sequence, start, lambda team: (team - start) % self._at_once + turn * self._at_once)
                if is_fenced or not self._k.device.is_nvidia:  # there, before the reductions' memory is used again
                    barrier()

            with when(self._reaches_split(start) & is_wanted(sequence)):
                repeat(ceil_div(self._length, self._at_once), write_rows)

        if self._may_share_slots:
            repeat(self._problem.sequences, write_sequence)
        else:
            write_sequence(self._own)

    def _write(
        self, sequence: Index, start: Value, number_of: Callable[[Value], Value], also: AlsoStore | None = None
    ) -> None:
        """Each team of a head's threads takes the token with its `number_of`. Shuffles need only the warps with one."""
        k, length, number = self._k, self._length, number_of(self._k.thread // self._pieces)
        has_work: Value | bool = True
        if k.device.is_nvidia:
            teams, warp = k.device.subgroup // self._pieces, warp_of(k)
            has_work = functools.reduce(Value.__or__, (number_of(warp * teams + n) < length for n in range(teams)))
        with when(has_work):
            of_token = k.part(KEY_NAMES, k.group_x, minimum(number, length - 1) + sequence * length)
            is_new = (number < length) & self._is_in_split(start + number)
            self._writer.write(of_token, k.group_x % self._problem.key_heads, is_new, also)

    def _has_own_slot(self, sequence: Index) -> Value:
        if not self._may_share_slots:
            return constant(1, BOOL)
        assert self._problem.slots is not None
        slot, is_real = self._problem.slots.find(self._k, self._own)
        return is_real & self._k.bind("slots").load(sequence).equals(slot)

    def _reaches_split(self, start: Value) -> Value:
        return self._is_in_split(start) | self._is_in_split(start + (self._length - 1))

    def _is_in_split(self, position: Value) -> Value:
        return (position // self._positions % self._splits).equals(self._k.group_x // self._problem.key_heads)
