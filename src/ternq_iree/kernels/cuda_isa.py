"""The PTX instructions of the tensor-core kernels, each behind one small function."""

from collections.abc import Sequence

from iree.compiler.dialects import llvm

from ternq_iree.kernels.builder import Buffer
from ternq_iree.kernels.values import F32, I32, I64, Index, Type, Value, constant, intrinsic

_CONSTRAINTS = {I32: "r", I64: "l", F32: "f"}


def _ptx(text: str, results: Sequence[Type], operands: Sequence[Value], *, pure: bool = False) -> list[Value]:
    """Inline assembly. `$0` and on are the results, then the operands."""
    constraints = [f"={_CONSTRAINTS[type]}" for type in results] + [_CONSTRAINTS[value.type] for value in operands]
    types = [type.mlir for type in results]
    op = llvm.InlineAsmOp(
        llvm.StructType.get_literal(types) if len(types) > 1 else next(iter(types), None),
        [value.mlir for value in operands],
        text,
        ",".join(constraints if pure else [*constraints, "~{memory}"]),
        has_side_effects=not pure,
        convergent=True,
    )
    if len(types) <= 1:
        return [Value(op.result, type) for type in results]
    return [Value(llvm.extractvalue(type.mlir, op.result, [i]), type) for i, type in enumerate(results)]


def _registers(first: int, count: int) -> str:
    return "{" + ", ".join(f"${i}" for i in range(first, first + count)) + "}"


def mma(a: Sequence[Value], b: Sequence[Value], sums: Sequence[Value]) -> list[Value]:
    """`sums[16, 8] + a[16, 32] @ b[8, 32].T` in signed bytes, across a warp.

    With g = lane // 4 and t = lane % 4, a lane holds quad t of the first and second 16 columns: of rows g and g + 8 in
    `a` (first g, first g + 8, second g, second g + 8), and of row g in `b`. It has sums (g, 2t), (g, 2t + 1) and the
    same of row g + 8.
    """
    lists = ", ".join(_registers(*span) for span in ((0, 4), (4, 4), (8, 2), (10, 4)))
    return _ptx(f"mma.sync.aligned.m16n8k32.row.col.s32.s8.s8.s32 {lists};", [I32] * 4, [*a, *b, *sums], pure=True)


def mma_steps(a: Sequence[Value], b: Sequence[Value], sums: Sequence[Value]) -> list[Value]:
    """`mma` along as many columns as `a` and `b` hold."""
    for step in range(len(b) // 2):
        sums = mma(a[4 * step : 4 * step + 4], b[2 * step : 2 * step + 2], sums)
    return list(sums)


def wgmma(a: Sequence[Value], descriptors: Sequence[Value], tokens: int) -> list[Value]:
    """`a[64, 32 * steps] @ b[tokens, 32 * steps].T` across four warps, with one descriptor of b for each step.

    Each warp holds 16 rows of `a`, and their sums for 8 tokens at a time, as in `mma`.
    """
    count, steps = tokens // 2, len(descriptors)
    products = [
        f"wgmma.mma_async.sync.aligned.m64n{tokens}k32.s32.s8.s8 {_registers(0, count)}, "
        f"{_registers(count + 4 * step, 4)}, ${count + 4 * steps + step}, {int(step > 0)};"
        for step in range(steps)
    ]
    lines = [
        "wgmma.fence.sync.aligned;",
        *products,
        "wgmma.commit_group.sync.aligned;",
        "wgmma.wait_group.sync.aligned 0;",
    ]
    return _ptx("\n".join(lines), [I32] * count, [*a, *descriptors])


def matrix_descriptor(address: Value, chunk_bytes: int, token_tile_bytes: int) -> Value:
    """For `wgmma`: unswizzled matrices of 8 tokens by 16 bytes in shared memory, and the strides between them."""
    return (address >> 4 | chunk_bytes >> 4 << 16).to(I64, signed=False) | token_tile_bytes >> 4 << 32


def shared_address(buffer: Buffer, at: Index = 0) -> Value:
    return buffer.address().to(I32) + at * 4


def load_matrices(address: Value, count: int) -> list[Value]:
    """`count` matrices of 8 rows by 16 bytes, as `mma` operands. Lane i gives the address of row i."""
    return _ptx(
        f"ldmatrix.sync.aligned.m8n8.x{count}.shared.b16 {_registers(0, count)}, [${count}];", [I32] * count, [address]
    )


def copy_async(target: Value, source: Value) -> None:
    """Start copying 16 bytes from global to shared memory."""
    _ptx("cp.async.cg.shared.global [$0], [$1], 16;", [], [target, source])


def commit_copies() -> None:
    _ptx("cp.async.commit_group;", [], [])


def await_copies(pending: int, for_wgmma: bool = False) -> None:
    """Wait until at most `pending` of this thread's committed groups of copies are unfinished."""
    _ptx(f"cp.async.wait_group {pending};" + " fence.proxy.async.shared::cta;" * for_wgmma, [], [])


def sync_warp() -> None:
    """Orders the lanes' accesses to shared memory."""
    _ptx("bar.warp.sync -1;", [], [])


def larger_magnitude(peak: Value, value: Value) -> Value:
    """max(|peak|, |value|), or NaN if either is."""
    return _ptx(
        "{ .reg .f32 a, b; abs.f32 a, $1; abs.f32 b, $2; max.NaN.f32 $0, a, b; }", [F32], [peak, value], pure=True
    )[0]


def mask_and_flip(value: Value, mask: int, flip: int) -> Value:
    """`value & mask ^ flip` in one instruction. With two constants, `ptxas` would make it two."""
    return _ptx("lop3.b32 $0, $1, $2, $3, 0x6A;", [I32], [value, constant(mask, I32), constant(flip, I32)], pure=True)[
        0
    ]


def add_unfused(a: Value, b: Value) -> Value:
    """With a rounding mode spelled out, `ptxas` does not merge the addition with a product."""
    return _ptx("add.rn.f32 $0, $1, $2;", [F32], [a, b], pure=True)[0]


def from_lane(value: Value, lane: Value) -> Value:
    return intrinsic("nvvm.shfl.sync.idx.i32", I32, constant(-1, I32), value, lane, constant(31, I32))
