"""A GPU's own instructions, each behind one small function."""

from collections.abc import Callable, Sequence

from iree.compiler.dialects import gpu, llvm, math

from ternq_iree.core.devices import CUDA, ROCM, Device
from ternq_iree.kernels.isa import cuda_isa
from ternq_iree.kernels.lang.builder import Builder, thread_number
from ternq_iree.kernels.lang.values import BOOL, F16, I32, I64, Value, constant, intrinsic, operation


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


def amd_float16_product(device: Device, a: Value, b: Value, sums: Value) -> Value:
    """`amd_matrix_product` for words of float16, with a depth of 16 and float32 sums."""
    a, b = a.bitcast(F16), b.bitcast(F16)
    if "mfma" not in device.matrix:
        return intrinsic("amdgcn.wmma.f32.16x16x16.f16", sums.type, a, b, sums)
    return intrinsic("amdgcn.mfma.f32.16x16x16f16", sums.type, a, b, sums, *[constant(0, I32)] * 3)


def simdgroup_product(a: Value, b: Value, sums: Value) -> Value:
    """`sums + a @ b` for Metal's matrices of 8 x 8. This op stands in, until ternq-call-simdgroup-matrices."""
    return operation("spirv.GL.SmoothStep", sums.type, a, b, sums)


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


Delay = Callable[[Value], Value]


def at_once(value: Value) -> Value:
    return value


def after_loads(k: Builder) -> Delay:
    """Gives a value unchanged, but so that work on it waits until all earlier loads have started.

    `ptxas` would put those off whose results are needed later. It moves arithmetic across a barrier, but no load.
    """
    if k.device.target != CUDA:
        return at_once
    shared = k.scratch(k.threads)
    shared.store(k.thread, constant(0, I32))
    cuda_isa.sync_warp()
    zero = shared.load(k.thread)
    return lambda value: (value.bitcast(I32) ^ zero).bitcast(value.type)


def opaque(value: Value) -> Value:
    """On AMD, the same value, which LLVM merges with nothing. Its own fence breaks on one that all lanes share."""
    return Value(llvm.InlineAsmOp(value.type.mlir, [value.mlir], "", "=v,0").result, value.type)


def from_other_lane(device: Device, value: Value, flip: int) -> Value:
    """The value in lane `own ^ flip` of the subgroup."""
    if device.target == ROCM:  # opaque, or LLVM would choose forms that the tests' emulator lacks
        source = (thread_number() % device.subgroup ^ flip) * 4
        return intrinsic("amdgcn.ds.bpermute", I32, opaque(source), value.bitcast(I32)).bitcast(value.type)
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
