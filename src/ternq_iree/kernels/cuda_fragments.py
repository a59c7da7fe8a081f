"""Weights as tensor-core operands. Lane 4g + t holds rows 2g and 2g + 1 of a tile, and every fourth quad from t on."""

from collections.abc import Callable
from dataclasses import dataclass

from ternq_iree.devices import Device
from ternq_iree.formats import Format
from ternq_iree.kernels import decode, floats
from ternq_iree.kernels.builder import Buffer
from ternq_iree.kernels.cuda_isa import mask_and_flip
from ternq_iree.kernels.decode import EACH_BYTE
from ternq_iree.kernels.values import F32, Index, Value, pick
from ternq_iree.layout import TILE_ROWS, layout_of


@dataclass(frozen=True)
class Encoding:
    """An operand's signed byte is `gain * (level + zero)`."""

    gain: int
    zero: int


def encoding_of(fmt: Format, centred: bool) -> Encoding:
    """Base-3 digits are cheapest as they are. `centred` asks for a zero of 0 all the same."""
    if fmt.radix == 256:
        return Encoding(1, 0)
    return Encoding(1, 1) if fmt.radix == 3 and not centred else Encoding(-64, 0)


class WeightFragments:
    """One plane of one cell, loaded now and decoded on demand."""

    def __init__(self, device: Device, fmt: Format, lane: Value, codes: Buffer, at: Index):
        self._device, self._format, self._quarter = device, fmt, lane % 4
        layout, pair = layout_of(fmt), lane // 4
        loaded: dict[tuple[int, ...], list[Value]] = {}

        def load(words: tuple[int, ...]) -> list[Value]:
            """For the lane's two rows: `words[t]`."""
            if words in loaded:
                return loaded[words]
            if words == tuple(range(words[0], words[0] + 4)):
                rows = codes.load(at + self._quarter * TILE_ROWS + pair * 2 + words[0] * TILE_ROWS, 2).lanes()
            elif len(set(words)) > 1:
                rows = [pick(self._quarter, [load((word,) * 4)[row] for word in words]) for row in (0, 1)]
            elif words[0] < layout.words:
                rows = codes.load(at + pair * 2 + words[0] * TILE_ROWS, 2).lanes()
            else:
                odd = codes.load(at + pair + words[0] * TILE_ROWS)
                rows = [decode.odd_bytes_as_word(odd >> shift) for shift in (0, 16)]
            return loaded.setdefault(words, rows)

        chunks = [layout.quads[first : first + 4] for first in range(0, len(layout.quads), 4)]
        self._chunks = [(load(tuple(q.word for q in chunk)), [q.digit for q in chunk]) for chunk in chunks]

    def operands(self, group: int, encoding: Encoding) -> list[Value]:
        """The `a` registers of one activation group, four for each `mma`."""
        count = decode.group_size(self._format) // 16
        return [
            self._encode(word, pick(self._quarter, digits), encoding)
            for words, digits in self._chunks[group * count : (group + 1) * count]
            for word in words
        ]

    def _encode(self, word: Value, digit: Index, encoding: Encoding) -> Value:
        fmt = self._format
        if fmt.radix in (3, 256):
            codes = decode.quad_codes(self._device, fmt, word, digit)
            return codes if encoding.gain == 1 else codes << 6 ^ 0x40 * EACH_BYTE
        # At the top of a byte, with bit 6 flipped, a code c reads as 64 * (1 - slope * c). That takes a left shift,
        # which the multiplier can do, and one three-input logic instruction.
        top = (0xFF00 >> fmt.code_bits & 0xFF) * EACH_BYTE
        return mask_and_flip(word << 8 - fmt.code_bits * (digit + 1), top, 0x40 * EACH_BYTE)


def load_scales(device: Device, fmt: Format, lane: Value, scales: Buffer, at: Index) -> Callable[[], list[Value]]:
    """Load the scales of the lane's two rows now; the result converts them."""
    if not layout_of(fmt).scale_words:
        scale = scales.load(at).bitcast(F32)
        return lambda: [scale, scale]
    pair = scales.load(at + lane // 4)
    return lambda: [floats.widen(device, pair >> shift, "f16") for shift in (0, 16)]
