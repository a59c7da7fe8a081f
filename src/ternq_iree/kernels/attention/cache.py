"""How kernels read and write the rows of the cache, in either layout of `core.kv_cache`."""

import functools

from ternq_iree.core import kv_cache
from ternq_iree.core.devices import CUDA, Device
from ternq_iree.core.kv_cache import GROUP, CacheLayout
from ternq_iree.kernels.isa import cuda_isa, gpu_isa
from ternq_iree.kernels.lang import floats
from ternq_iree.kernels.lang.builder import Buffer, Builder, when
from ternq_iree.kernels.lang.collectives import Collective
from ternq_iree.kernels.lang.values import F32, I8, I16, I32, Index, Value, constant, from_lanes, maximum, select

KEYS, VALUES = SIDES = 0, 1
PIECE = 8  # features that a GPU's thread moves at a time: four words of float16


def row_number(layout: CacheLayout, side: int, head: Index, position: Index) -> Value:
    number = (head + side * layout.key_heads) * layout.context + position
    assert isinstance(number, Value)
    return number


class CpuCache:
    def __init__(self, k: Builder, layout: CacheLayout):
        self._device, self._layout = k.device, layout
        self._buffer = k.bind("cache", I8 if layout.is_int8 else I16)

    def load(self, row: Value, feature: Index, lanes: int) -> Value:
        """float32. `lanes` is a power of two, and `feature` a multiple of it."""
        start = row * self._layout.shape[3]
        stored = self._buffer.load(start + feature, lanes)
        if not self._layout.is_int8:
            return floats.widen(self._device, stored.to(I32, signed=False), "f16")
        scale_bytes = self._buffer.load(start + feature // GROUP + self._layout.size, max(lanes // GROUP, 1))
        scales = _scale_of(self._device, scale_bytes.to(I32, signed=False))
        return stored.to(I32).to(F32) * scales.shuffle([lane // GROUP for lane in range(lanes)])

    def store(self, row: Value, vectors: list[Value]) -> None:
        """A whole head, in vectors of 16 features."""
        start, scale_bytes = row * self._layout.shape[3], []
        for number, vector in enumerate(vectors):
            if self._layout.is_int8:
                scale_bytes.append(_scale_byte(self._device, floats.magnitude_bits(vector).reduce("MAXUI")))
                stored = _codes(self._device, [vector], scale_bytes[-1])[0].to(I8)
            else:
                stored = floats.narrow(self._device, vector, "f16")
            self._buffer.store(start + number * GROUP, stored)
        if scale_bytes:
            unused = [constant(0, I32)] * (kv_cache.SCALE_BYTES - len(scale_bytes))
            self._buffer.store(start + self._layout.size, from_lanes(scale_bytes + unused).to(I8))


class GpuCache:
    """A thread reads a piece in two steps, so that the load can stay in flight.

    With `reads_back` it stores all that its own `fetch` reads, and so needs no fence to see a new row.
    """

    def __init__(self, k: Builder, layout: CacheLayout, reads_back: bool = False):
        self._reads_back = reads_back
        self._k, self._layout, self.row_words = k, layout, layout.row_bytes // 4
        self.buffer = k.bind("cache", lanes=2 if layout.is_int8 else 4)

    def fetch(self, rows: Buffer, start: Value, piece: Value) -> Value:
        """Four words of the row at word `start` of `rows`, which is the cache or a copy of some of it."""
        if not self._layout.is_int8:
            return rows.load(start + piece * 4, 4)
        scales = rows.load(start + piece // 16 * 2 + self._layout.size // 4, 2)
        return from_lanes(rows.load(start + piece * 2, 2).lanes() + scales.lanes())

    def halves(self, fetched: Value, piece: Value) -> Value:
        """The piece in float16."""
        if not self._layout.is_int8:
            return fetched
        device, group = self._k.device, piece // (GROUP // PIECE)
        scale_byte = select(group % 8 < 4, fetched[2], fetched[3]) >> group % 4 * 8 & 0xFF
        if device.target == CUDA:
            # Under the byte 0x64, an unsigned byte is the float16 1024 + itself.
            scales, high = scale_byte * (0x10001 << kv_cache.SCALE_SHIFT), constant(0x64646464, I32)
            pairs = [gpu_isa.permute_bytes(fetched[i] ^ 0x80808080, high, s) for i in (0, 1) for s in (0x4140, 0x4342)]
            return from_lanes([cuda_isa.subtract_and_scale_halves(pair, 1024 + 128, scales) for pair in pairs])
        scale = _scale_of(device, scale_byte)
        numbers = [(fetched[i] << shift).signed_shift(24).to(F32) * scale for i in (0, 1) for shift in (24, 16, 8, 0)]
        return from_lanes(floats.pack_halves(device, numbers))

    def encode(self, piece: Value, vectors: list[Value]) -> list[Value]:
        """A piece's words, and for int8 then the row's scales. Neighbouring threads hold a head, and all call."""
        k, device = self._k, self._k.device
        numbers = [lane for vector in vectors for lane in vector.lanes()]
        if not self._layout.is_int8:
            halves = [floats.narrow(device, number, "f16").to(I32, signed=False) for number in numbers]
            return [low | high << 16 for low, high in zip(halves[::2], halves[1::2], strict=True)]
        pieces, group = self._layout.size // PIECE, piece // (GROUP // PIECE)
        peak = functools.reduce(maximum, map(floats.magnitude_bits, numbers))
        scale_byte = _scale_byte(device, Collective(k, GROUP // PIECE).all_reduce("peak", maximum, peak))
        codes = _codes(device, numbers, scale_byte)
        own = [select((group // 4).equals(word), scale_byte << group % 4 * 8, 0) for word in range(pieces // 8)]
        scales = [Collective(k, pieces).all_reduce("scales", Value.__or__, word) for word in own]
        unused = [constant(0, I32)] * (4 - len(scales))
        return [gpu_isa.pack_bytes(device, codes[first:]) for first in (0, 4)] + scales + unused

    def store(self, rows: Buffer, start: Value, piece: Value, encoded: list[Value]) -> None:
        """The inverse of `fetch`."""
        if not self._layout.is_int8:
            return rows.store(start + piece * 4, from_lanes(encoded))
        rows.store(start + piece * 2, from_lanes(encoded[:2]))
        with when(self._reads_back or piece.equals(0)):
            for first in (0, 2):
                rows.store(start + (self._layout.size // 4 + first), from_lanes(encoded[2 + first : 4 + first]))


def _scale_byte(device: Device, peak_bits: Value) -> Value:
    """Of the smallest scale that brings a group's largest magnitude within 127."""
    half = floats.narrow(device, peak_bits.bitcast(F32) * (1 / 127), "f16").to(I32, signed=False)
    rounded_up = maximum(half + ((1 << kv_cache.SCALE_SHIFT) - 1) >> kv_cache.SCALE_SHIFT, 1)
    return select(rounded_up < kv_cache.LARGEST_SCALE + 1, rounded_up, kv_cache.NAN_SCALE)


def _scale_of(device: Device, scale_byte: Value) -> Value:
    return floats.widen(device, scale_byte << kv_cache.SCALE_SHIFT, "f16")


def _codes(device: Device, numbers: list[Value], scale_byte: Value) -> list[Value]:
    """In the low bytes of int32."""
    inverse, _ = floats.int8_scaling(device, (_scale_of(device, scale_byte) * 127.0).bitcast(I32))
    is_finite = scale_byte < kv_cache.NAN_SCALE
    return [select(is_finite, floats.round_to_bytes(device, number * inverse), 0) for number in numbers]
