"""A GPU's scalar int8 instructions, each behind one small function."""

from collections.abc import Sequence

from ternq_iree.devices import CUDA, Device
from ternq_iree.kernels.values import I32, Value, constant, intrinsic, operation


def dot4(device: Device, a: Value, b: Value, total: Value) -> Value:
    """`total` plus the products of four pairs of signed bytes."""
    if device.dot == "dp4a":
        return intrinsic("nvvm.idp4a.s.s", I32, a, b, total)
    return total + operation("spirv.SDot", I32, a, b, format="#spirv.packed_vector_format<PackedVectorFormat4x8Bit>")


def pack_bytes(device: Device, words: Sequence[Value]) -> Value:
    """The low bytes of four words, as one word."""
    if device.target == CUDA:
        low, high = (permute_bytes(words[i], words[i + 1], 0x0040) for i in (0, 2))
        return permute_bytes(low, high, 0x5410)
    return words[0] & 0xFF | (words[1] & 0xFF) << 8 | (words[2] & 0xFF) << 16 | words[3] << 24


def permute_bytes(low: Value, high: Value, selector: int) -> Value:
    """CUDA's `prmt`: each nibble of `selector` picks one of the eight bytes."""
    return intrinsic("nvvm.prmt", I32, low, high, constant(selector, I32))
