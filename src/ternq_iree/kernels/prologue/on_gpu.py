"""Rotation and staging of activations on a GPU. Each thread takes a share of neighbouring activations."""

import functools
from collections.abc import Callable

from ternq_iree.core.devices import Device
from ternq_iree.core.errors import TernqError
from ternq_iree.kernels.isa import gpu_isa
from ternq_iree.kernels.lang import elementary, floats
from ternq_iree.kernels.lang.builder import Buffer, Builder, Kernel, loop, when
from ternq_iree.kernels.lang.collectives import Collective
from ternq_iree.kernels.lang.values import (
    F32,
    I32,
    Index,
    Value,
    ceil_div,
    constant,
    fma,
    from_lanes,
    maximum,
    minimum,
    select,
)
from ternq_iree.kernels.prologue.hadamard import hadamard
from ternq_iree.kernels.prologue.prologue import Prologue
from ternq_iree.kernels.prologue.sources import Plain
from ternq_iree.kernels.prologue.staging import CHUNK, BitPlanes, Columns, Fragments, Staging
from ternq_iree.kernels.resident import stages as resident
from ternq_iree.kernels.tiles.unpack import EACH_BYTE

_FEW_TOKENS = 32  # up to here a prologue's time is that of one thread
_THREADS = 256  # with a norm
_MOST_UNROLLED = 8  # shares of a thread, whose loads are then in flight together


def kernel(prologue: Prologue, device: Device) -> Kernel:
    # A norm's workgroups each read the whole token, so they are large.
    share, has_norm = _share(prologue), prologue.norm_eps is not None
    shares = prologue.depth // share
    wanted = min(1 << (shares - 1).bit_length(), _THREADS, device.max_threads) if has_norm else 0
    threads = max(64, wanted, prologue.rotation_block // share)
    if threads > device.max_threads:
        raise TernqError(
            f"{device.arch} rotates blocks of at most {device.max_threads * CHUNK}, got {prologue.rotation_block}; "
            "name your device with arch="
        )
    width, turns = ceil_div(shares, threads), 1
    if has_norm and share == 4 and (prologue.tokens or 0) > _FEW_TOKENS and width <= _MOST_UNROLLED:
        width, turns = 1, width
    return prologue.kernel(lambda k: _emit(k, prologue, turns), width, threads)


def _share(prologue: Prologue) -> int:
    """For tensor cores a quad, which gives more threads and contiguous loads, unless the work is light and plenty."""
    is_light = isinstance(prologue.source, Plain) and prologue.norm_eps is None
    is_plenty = is_light and (prologue.tokens or 0) > _FEW_TOKENS
    fits = prologue.rotation_block <= 4 * resident.THREADS
    return 4 if isinstance(prologue.staging, Fragments) and fits and not is_plenty else CHUNK


def _emit(k: Builder, prologue: Prologue, turns: int) -> None:
    numbers = [k.thread + (k.group_x * turns + turn) * k.threads for turn in range(turns)]
    shares = Shares(k, prologue, k.group_y, numbers)
    for turn, values in enumerate(shares.normed()):
        if prologue.inverse:
            values = shares.signed(turn, hadamard(k, prologue.rotation_block, values))
        elif prologue.rotation:
            values = hadamard(k, prologue.rotation_block, shares.signed(turn, values))
        _store(k, prologue.staging, numbers[turn], shares.targets[turn], values)


class Shares:
    """A thread's shares of a token. All their loads start here, since gains and signs are far away, in DRAM."""

    def __init__(self, k: Builder, prologue: Prologue, token: Index, numbers: list[Value]):
        self._k, self._prologue, self._numbers = k, prologue, numbers
        self._share, self._x = _share(prologue), functools.partial(prologue.source.reader(k, prologue.depth), token)
        self._count = prologue.depth // self._share
        positions = list(map(self._position, numbers))
        unrotated: list[Value] = list(map(prologue.unrotated_position, positions))
        sources, self.targets = (positions, unrotated) if prologue.inverse else (unrotated, positions)
        self._signs = [(prologue.signs(k).load(at // 32), at % 32) for at in positions if prologue.rotation]
        self._values = [self._loaded(self._x, at) for at in sources]
        self._gains = [self._loaded(prologue.gain(k).load, at) for at in sources if prologue.norm_eps is not None]

    def normed(self) -> list[list[Value]]:
        prologue, given = self._prologue, self._values
        if prologue.norm_eps is None:
            return given

        def add_other(step: Index, sums: list[Value]) -> list[Value]:
            number = self._k.thread + step * self._k.threads
            return [self._with_squares(sums[0], number, self._loaded(self._x, self._position(number)))]

        steps, squares = ceil_div(self._count, self._k.threads), constant(0, F32)
        if steps > len(given):
            [squares] = loop(steps, add_other, [squares], unroll=steps <= _MOST_UNROLLED)
        else:
            for number, values in zip(self._numbers, given, strict=True):
                squares = self._with_squares(squares, number, values)
        squares = Collective(self._k, self._k.threads).all_reduce("squares", Value.__add__, squares)
        factor = elementary.norm_factor(squares, prologue.depth, prologue.norm_eps)
        return [[v * factor * g for v, g in zip(*pair, strict=True)] for pair in zip(given, self._gains, strict=True)]

    def signed(self, turn: int, values: list[Value], late: gpu_isa.Delay = gpu_isa.at_once) -> list[Value]:
        """With the signs of the thread's share of that turn."""
        word, first = self._signs[turn]
        minus = late(word) << first
        return [(value.bitcast(I32) ^ minus << n & 1 << 31).bitcast(F32) for n, value in enumerate(values)]

    def _position(self, number: Value) -> Value:
        return minimum(number, self._count - 1) * self._share

    def _loaded(self, load: Callable[[Index, int], Value], first: Index) -> list[Value]:
        return [lane for quad in range(0, self._share, 4) for lane in load(first + quad, 4).lanes()]

    def _with_squares(self, total: Value, number: Value, values: list[Value]) -> Value:
        """Fused throughout, so that no compiler has a choice that could differ between two counts of tokens."""
        own = functools.reduce(lambda own, value: fma(value, value, own), values, constant(0, F32))
        return select(number < self._count, total + own, total)


def _store(k: Builder, staging: Staging, number: Value, position: Value, values: list[Value]) -> None:
    """The token's share of that number, if it has one."""
    token, share, result = k.group_y, len(values), k.bind("result", lanes=4)
    is_wanted = number < staging.depth // share
    if not isinstance(staging, Columns | Fragments):
        with when(is_wanted):
            for quad in range(0, share, 4):
                result.store(token * staging.depth + position + quad, from_lanes(values[quad : quad + 4]).bitcast(I32))
        return

    rounder, group_shares = Rounder(k, staging, share), staging.group // share
    if isinstance(staging, Columns):
        return rounder.store_columns(result, token, number, values, is_wanted)
    codes, scale = rounder.round(values)
    record, column = staging.record(k.tokens, token, number // group_shares), token % staging.TOKENS
    within = number % group_shares * share
    with when(is_wanted):
        result.store(record + within // CHUNK * 32 + column * 4 + within % CHUNK // 4, _packed(k, codes))
        with when(within.equals(0)):
            k.bind("result", F32).store(record + staging.scale_offset + column, scale)


class Rounder:
    """Rounds activations, a share to a thread. A group's shares are in neighbouring threads, and all threads call."""

    def __init__(self, k: Builder, staging: Staging, share: int = CHUNK):
        self._k, self._staging = k, staging
        self._group = Collective(k, staging.group // share)

    def round(self, values: list[Value]) -> tuple[list[Value], Value]:
        """The codes, in the low bytes of words, and the group's scale."""
        own_peak = functools.reduce(maximum, map(floats.magnitude_bits, values))
        peak = self._group.all_reduce("peaks", maximum, own_peak)
        factor, scale = floats.int8_scaling(self._k.device, peak)
        return [floats.round_to_bytes(self._k.device, value * factor) for value in values], scale

    def store_columns(self, result: Buffer, token: Index, chunk: Value, values: list[Value], wanted: Value) -> None:
        staging, (codes, scale) = self._staging, self.round(values)
        assert isinstance(staging, Columns)
        own_sum = (functools.reduce(Value.__add__, codes) << 16).signed_shift(16)  # without MAGIC's bits
        total = self._group.all_reduce("sums", Value.__add__, own_sum)
        group, within = chunk // staging.chunks, chunk % staging.chunks
        packed = _packed(self._k, codes)
        if isinstance(staging, BitPlanes):
            packed = self._bit_plane(packed, within)
        with when(wanted):
            result.store(staging.chunk(token, group, within), packed)
            with when(within.equals(0)):
                summary = from_lanes([scale.bitcast(I32), total, total, total])
                result.store(staging.summary(token, group), summary)

    def _bit_plane(self, packed: Value, bit: Value) -> Value:
        """One bit of each of the group's codes: chunk p goes to digit p of each byte, as in the weights' layout."""
        chunks = self._group.all_gather("codes", packed)
        return functools.reduce(Value.__or__, ((chunk >> bit & EACH_BYTE) << p for p, chunk in enumerate(chunks)))


def _packed(k: Builder, codes: list[Value]) -> Value:
    words = [gpu_isa.pack_bytes(k.device, codes[quad : quad + 4]) for quad in range(0, len(codes), 4)]
    return from_lanes(words) if len(words) > 1 else words[0]
