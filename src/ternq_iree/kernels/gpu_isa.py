"""A GPU's integer instructions, each behind one small function."""

from collections.abc import Sequence

from iree.compiler.dialects import gpu, llvm, math

from ternq_iree.devices import CUDA, ROCM, Device
from ternq_iree.kernels.values import BOOL, I32, I64, Value, constant, intrinsic, operation


def dot4(device: Device, a: Value, b: Value, total: Value) -> Value:
    """`total` plus the products of four pairs of signed bytes."""
    if device.dot == "dp4a":
        return intrinsic("nvvm.idp4a.s.s", I32, a, b, total)
    if device.target == ROCM:
        signed, clamp = constant(1, BOOL), constant(0, BOOL)
        if device.dot == "v_dot4_i32_iu8":
            return intrinsic("amdgcn.sudot4", I32, signed, a, signed, b, total, clamp)
        return intrinsic("amdgcn.sdot4", I32, a, b, total, clamp)
    return total + operation("spirv.SDot", I32, a, b, format="#spirv.packed_vector_format<PackedVectorFormat4x8Bit>")


def amd_matrix_product(device: Device, a: Value, b: Value, sums: Value) -> Value:
    """`sums[16, 16] + a[16, depth] @ b[16, depth].T` in signed bytes, across a wave."""
    if "mfma" not in device.matrix:
        signed, clamp = constant(1, BOOL), constant(0, BOOL)
        return intrinsic("amdgcn.wmma.i32.16x16x16.iu8", sums.type, signed, a, signed, b, sums, clamp)
    name = {16: "16x16x16i8", 32: "16x16x32.i8"}[device.matrix_shape[2]]
    a, b = (operand[0] if operand.type.lanes == 1 else operand.bitcast(I64)[0] for operand in (a, b))
    return intrinsic(f"amdgcn.mfma.i32.{name}", sums.type, a, b, sums, *[constant(0, I32)] * 3)


def settled(device: Device, values: list[Value]) -> list[Value]:
    """`values`, finished before any later load starts. LLVM would start a block's loads at once, and spill on AMD."""
    if device.target != ROCM:
        return values

    def pinned(value: Value) -> Value:
        op = llvm.InlineAsmOp(value.type.mlir, [value.mlir], "", "=v,0,~{memory}", has_side_effects=True)
        return Value(op.result, value.type)

    values = list(map(pinned, values))
    llvm.CallIntrinsicOp(None, "llvm.amdgcn.sched.barrier", [constant(0, I32).mlir], [], [])
    return values


def from_other_lane(device: Device, value: Value, flip: int) -> Value:
    """The value in lane `own ^ flip` of the subgroup."""
    shuffled = gpu.ShuffleOp(
        value.mlir, constant(flip, I32).mlir, constant(device.subgroup, I32).mlir, gpu.ShuffleMode.XOR
    )
    return Value(shuffled.shuffleResult, value.type)


def popcount(word: Value) -> Value:
    return Value(math.ctpop(word.mlir), word.type)


def pack_bytes(device: Device, words: Sequence[Value]) -> Value:
    """The low bytes of four words, as one word."""
    if device.target == CUDA:
        low, high = (permute_bytes(words[i], words[i + 1], 0x0040) for i in (0, 2))
        return permute_bytes(low, high, 0x5410)
    return words[0] & 0xFF | (words[1] & 0xFF) << 8 | (words[2] & 0xFF) << 16 | words[3] << 24


def permute_bytes(low: Value, high: Value, selector: int) -> Value:
    """CUDA's `prmt`: each nibble of `selector` picks one of the eight bytes."""
    return intrinsic("nvvm.prmt", I32, low, high, constant(selector, I32))
