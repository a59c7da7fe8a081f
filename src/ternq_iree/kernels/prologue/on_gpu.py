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
_PLENTY_QUADS = True


def kernel(prologue: Prologue, device: Device) -> Kernel:
    # A norm's workgroups each read the whole token, so they are large. With many tokens one takes all of it.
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
    is_plenty = (is_light or not _PLENTY_QUADS) and (prologue.tokens or 0) > _FEW_TOKENS
    fits = prologue.rotation_block <= 4 * resident.THREADS
    return 4 if isinstance(prologue.staging, Fragments) and fits and not is_plenty else CHUNK


def _emit(k: Builder, prologue: Prologue, turns: int) -> None:
    """A thread takes `turns` shares. All their loads come first, since gains and signs are far away, in DRAM."""
    share, x = _share(prologue), prologue.source.reader(k, prologue.depth)
    shares = prologue.depth // share
    steps = ceil_div(shares, k.threads)

    def quads(load: Callable[[Index, int], Value], first: Index) -> list[Value]:
        return [load(first + quad, 4) for quad in range(0, share, 4)]

    def squares_of(vectors: list[Value], number: Value) -> Value:
        return select(number < shares, functools.reduce(Value.__add__, (v * v for v in vectors)).reduce("ADD"), 0.0)

    def add_squares(step: Index, sums: list[Value]) -> list[Value]:
        other = k.thread + step * k.threads
        return [sums[0] + squares_of(quads(of_token, minimum(other, shares - 1) * share), other)]

    of_token = functools.partial(x, k.group_y)
    numbers = [k.thread + (k.group_x * turns + turn) * k.threads for turn in range(turns)]
    positions = [minimum(number, shares - 1) * share for number in numbers]
    unrotated = list(map(prologue.unrotated_position, positions))
    sources, targets = (positions, unrotated) if prologue.inverse else (unrotated, positions)
    signs = [_lanes(quads(prologue.signs(k).load, position)) if prologue.rotation else [] for position in positions]
    given = [quads(of_token, source) for source in sources]
    if prologue.norm_eps is not None:
        gains = [quads(prologue.gain(k).load, source) for source in sources]
        if steps == turns:
            squares = functools.reduce(Value.__add__, map(squares_of, given, numbers))
        else:
            [squares] = loop(steps, add_squares, [constant(0, F32)], unroll=steps <= _MOST_UNROLLED)
        squares = Collective(k, k.threads).all_reduce("squares", Value.__add__, squares)
        factor = elementary.norm_factor(squares, prologue.depth, prologue.norm_eps)
        given = [[v * factor * g for v, g in zip(*pair, strict=True)] for pair in zip(given, gains, strict=True)]

    for number, target, values, own_signs in zip(numbers, targets, map(_lanes, given), signs, strict=True):
        if prologue.inverse:
            values = list(map(Value.__mul__, hadamard(k, prologue.rotation_block, values), own_signs))
        elif prologue.rotation:
            values = hadamard(k, prologue.rotation_block, list(map(Value.__mul__, values, own_signs)))
        _store(k, prologue.staging, number, target, values)


def _lanes(vectors: list[Value]) -> list[Value]:
    return [lane for vector in vectors for lane in vector.lanes()]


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
