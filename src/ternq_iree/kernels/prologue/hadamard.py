"""The Hadamard transform across a GPU's workgroup. Its levels go from the lowest up."""

from ternq_iree.kernels.isa import gpu_isa
from ternq_iree.kernels.lang.builder import Builder, barrier
from ternq_iree.kernels.lang.values import F32, Index, Value, constant, fma, from_lanes, select
from ternq_iree.kernels.prologue.staging import CHUNK


def hadamard(k: Builder, block: int, values: list[Value]) -> list[Value]:
    """Neighbouring threads have neighbouring values: a chunk each or, on NVIDIA, a quad. All threads call."""
    levels = block.bit_length() - 1
    transform = _of_chunks if len(values) == CHUNK else _of_quads
    return [value * block**-0.5 for value in transform(k, levels, values)]


def _of_quads(k: Builder, levels: int, values: list[Value]) -> list[Value]:
    """Two levels in registers, and five by shuffles. For the rest a thread reads its like in each warp of the block."""
    signs = [select((k.thread & 1 << bit).equals(0), constant(1, F32), -1.0) for bit in range(levels - 2)]
    values = butterflies(values, range(min(levels, 2)))
    for bit, sign in enumerate(signs[:5]):
        values = [fma(value, sign, gpu_isa.from_other_lane(k.device, value, 1 << bit)) for value in values]
    if len(signs) <= 5:
        return values
    shared, sharers = k.scratch(k.threads * 4, F32), 1 << len(signs)
    shared.store(k.thread * 4, from_lanes(values))
    barrier()
    first = k.thread // sharers * sharers + k.thread % 32
    quads = [shared.load((first + warp) * 4, 4) for warp in range(0, sharers, 32)]
    for sign in signs[5:]:
        quads = [fma(high, sign, low) for low, high in zip(quads[::2], quads[1::2], strict=True)]
    return quads[0].lanes()


def _of_chunks(k: Builder, levels: int, values: list[Value]) -> list[Value]:
    """Four levels of butterflies at a time in registers; between them, shared memory deals the values out anew."""
    values = butterflies(values, range(min(levels, 4)))
    if levels <= 4:
        return values
    shared = k.scratch(k.threads * (CHUNK + 1), F32)

    def places(low_bit: int) -> list[Index]:
        """The 16 positions that differ in the four bits from `low_bit` on, padded to spread over the banks."""
        first = (k.thread >> low_bit << low_bit + 4) + (k.thread & (1 << low_bit) - 1)
        return [first + (first >> 4) + ((i << low_bit) + (i << low_bit >> 4)) for i in range(CHUNK)]

    held = 0
    for done in [*range(4, levels, 4), levels]:
        low_bit = min(done, levels - 4) if done < levels else 0
        for place, value in zip(places(held), values, strict=True):
            shared.store(place, value)
        barrier()
        values, held = [shared.load(place) for place in places(low_bit)], low_bit
        values = butterflies(values, range(done - low_bit, 4) if done < levels else range(0))
    return values


def butterflies(values: list[Value], bits: range) -> list[Value]:
    for bit in bits:
        values = [values[i ^ 1 << bit] - v if i >> bit & 1 else v + values[i ^ 1 << bit] for i, v in enumerate(values)]
    return values
