"""Decoded rows of weights, bit for bit, on any device. A GPU thread takes one block of a row; a CPU takes the row."""

from dataclasses import dataclass

from ternq_iree.devices import Device
from ternq_iree.formats import Format, Scale
from ternq_iree.kernels import decode, floats
from ternq_iree.kernels.builder import Builder, Kernel, loop, when
from ternq_iree.kernels.operands import checked_id
from ternq_iree.kernels.values import F32, I32, Index, Value, ceil_div, from_lanes, select
from ternq_iree.layout import HALF_WORDS, TILE_ROWS, layout_of

CODES, SCALES, IDS = range(3)
_THREADS = 32
_SIGN = 1 << 31


@dataclass(frozen=True)
class Take:
    """float32 `[count, depth]`: the rows that the ids name or, without ids, every row of a stack in order."""

    format: Format
    rows: int
    depth: int
    count: int | None
    has_ids: bool

    def kernel(self, device: Device) -> Kernel:
        width = 1 if device.is_cpu else ceil_div(self.depth // self.format.block, _THREADS)
        name = f"{'take' if self.has_ids else 'dequantize'}_{self.format.name}_{self.rows}x{self.depth}"
        return Kernel(name, 2 + self.has_ids, self.count, lambda count: (width, count), self._emit, _THREADS)

    def _emit(self, k: Builder) -> None:
        blocks, valid = self.depth // self.format.block, None
        if self.has_ids:
            row, valid = checked_id(k.bind(IDS).load(k.group_y), self.rows)
        else:
            row = k.group_y // self.rows * (ceil_div(self.rows, TILE_ROWS) * TILE_ROWS) + k.group_y % self.rows
        if k.device.is_cpu:
            loop(blocks, lambda block, _: self._decode_block(k, row, block, valid))
        else:
            block = k.group_x * _THREADS + k.thread
            with when(block < blocks):
                self._decode_block(k, row, block, valid)

    def _decode_block(self, k: Builder, row: Value, block: Index, valid: Value | None) -> None:
        fmt, layout = self.format, layout_of(self.format)
        codes, scales, result = k.bind(CODES), k.bind(SCALES), k.bind(-1, I32, lanes=4)
        tile, lane = row // TILE_ROWS, row % TILE_ROWS
        cell = tile * (self.depth // fmt.block) + block

        def word_of(plane: int, word: int) -> Value:
            at = cell * layout.cell_words + plane * layout.plane_words + word * TILE_ROWS
            if word < layout.words:
                return codes.load(at + lane)
            return decode.odd_bytes_as_word(codes.load(at + lane // 2) >> lane % 2 * 16)

        def scale_of(plane: int) -> Value:
            if not layout.scale_words:
                return scales.load(cell)
            pair = scales.load(cell * layout.scale_words + plane * HALF_WORDS + lane // 2)
            return floats.widen(k.device, pair >> lane % 2 * 16, "f16", finite=True).bitcast(I32)

        planes = [(plane, scale_of(plane)) for plane in range(len(fmt.planes))]
        size = decode.group_size(fmt)
        for run in (run for group in range(fmt.block // size) for run in decode.runs_of(fmt, group, size)):
            words = [[word_of(plane, word) for word in run.words] for plane, _ in planes]

            def write(digit: Index, first: Index, _: list[Value], words: list[list[Value]] = words) -> list[Value]:
                levels = [[v for word in row for v in decode.levels(k.device, fmt, word, digit)] for row in words]
                for quad in range(0, len(levels[0]), 4):
                    terms = [self._scaled(from_lanes(levels[p][quad : quad + 4]), scale) for p, scale in planes]
                    bits = terms[0] if len(terms) == 1 else _add_planes(*terms)
                    if valid is not None:
                        bits = select(valid, bits, floats.INFINITY | 1 << 22)
                    result.store(k.group_y * self.depth + block * fmt.block + first + quad, bits)
                return []

            decode.loop_over_digits(fmt, run, write, [])

    def _scaled(self, levels: Value, scale: Value) -> Value:
        """The bits of `levels * scale`. Devices may flush subnormals and drop a zero's sign, so those are set here."""
        bits = levels.bitcast(I32)
        if self.format.scale is Scale.NONE:
            return bits
        magnitude = (levels * scale.bitcast(F32)).bitcast(I32) & floats.MAGNITUDE
        if self.format.scale is Scale.TENSOR:  # a subnormal scale is an integer count of the smallest step
            exact = (levels.to(I32) * (scale & floats.MAGNITUDE) ^ bits.signed_shift(31)) - bits.signed_shift(31)
            magnitude = select((scale & floats.INFINITY).equals(0), exact, magnitude)
        return magnitude | (bits ^ scale) & _SIGN


def _add_planes(first: Value, second: Value) -> Value:
    total = (first.bitcast(F32) + second.bitcast(F32)).bitcast(I32)
    return select((total & floats.MAGNITUDE).equals(0), first & second & _SIGN, total)
