"""The PTX instructions of the tensor-core kernels, each behind one small function."""

from collections.abc import Sequence

import numpy as np
from iree.compiler.dialects import llvm

from ternq_iree.kernels.builder import Buffer
from ternq_iree.kernels.values import F32, I32, I64, Index, Type, Value, as_value, constant, intrinsic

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
    return _mma("m16n8k32.row.col.s32.s8.s8.s32", a, b, sums)


def _mma(variant: str, a: Sequence[Value], b: Sequence[Value], sums: Sequence[Value]) -> list[Value]:
    lists = ", ".join(_registers(*span) for span in ((0, 4), (4, 4), (8, 2), (10, 4)))
    return _ptx(f"mma.sync.aligned.{variant} {lists};", [total.type for total in sums], [*a, *b, *sums], pure=True)


def mma_steps(a: Sequence[Value], b: Sequence[Value], sums: Sequence[Value]) -> list[Value]:
    """`mma` along as many columns as `a` and `b` hold."""
    for step in range(len(b) // 2):
        sums = mma(a[4 * step : 4 * step + 4], b[2 * step : 2 * step + 2], sums)
    return list(sums)


def mma_bfloat16(a: Sequence[Value], b: Sequence[Value], sums: Sequence[Value]) -> list[Value]:
    """`mma` for 16 columns of bfloat16, with pairs in place of quads, and float32 sums."""
    return _mma("m16n8k16.row.col.f32.bf16.bf16.f32", a, b, sums)


def fma_bfloat16_pair(pair: Value, factor: float, addend: float) -> Value:
    """Both constants must be exact in bfloat16."""
    constants = [constant((int(np.float32(n).view(np.uint32)) >> 16) * 0x10001, I32) for n in (factor, addend)]
    return _ptx("fma.rn.bf16x2 $0, $1, $2, $3;", [I32], [pair, *constants], pure=True)[0]


def to_bfloat16_pair(low: Value, high: Value) -> Value:
    return _ptx("cvt.rn.bf16x2.f32 $0, $1, $2;", [I32], [high, low], pure=True)[0]


def wgmma(a: Sequence[Value], address: Value, chunk_bytes: int, octet_bytes: int, tokens: int) -> list[Value]:
    """`a[64, 32 * steps] @ b[tokens, 32 * steps].T` across four warps.

    Each warp holds 16 rows of `a`, and their sums for 8 tokens at a time, as in `mma`. `b` is at a shared `address`, in
    unswizzled matrices of 8 tokens by 16 bytes, with the given strides between them.
    """
    count, steps = tokens // 2, len(a) // 4
    lines = ["{ .reg .b32 low; .reg .b64 b;", "wgmma.fence.sync.aligned;"]
    for step in range(steps):
        lines += [
            f"add.u32 low, ${count + len(a)}, {chunk_bytes >> 4 << 16 | step * chunk_bytes >> 3};",
            f"mov.b64 b, {{low, {octet_bytes >> 4}}};",
            f"wgmma.mma_async.sync.aligned.m64n{tokens}k32.s32.s8.s8 {_registers(0, count)}, "
            f"{_registers(count + 4 * step, 4)}, b, {int(step > 0)};",
        ]
    lines += ["wgmma.commit_group.sync.aligned;", "wgmma.wait_group.sync.aligned 0; }"]
    return _ptx("\n".join(lines), [I32] * count, [*a, address >> 4])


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


def await_copies(pending: int) -> None:
    """Wait until at most `pending` of this thread's committed groups of copies are unfinished."""
    _ptx(f"cp.async.wait_group {pending};", [], [])


class Gate:
    """An `mbarrier` at a shared address. It opens, round after round, when its arrivals and awaited bytes are in."""

    WORDS = 2

    def __init__(self, address: Value):
        self._address = address

    def create(self, arrivals: int) -> None:
        _ptx(f"mbarrier.init.shared::cta.b64 [$0], {arrivals};", [], [self._address])

    @staticmethod
    def publish() -> None:
        """After `create`, and before the barrier that lets other threads use the gates."""
        _ptx("fence.mbarrier_init.release.cluster;", [], [])

    def arrive(self) -> None:
        _ptx("mbarrier.arrive.shared::cta.b64 _, [$0];", [], [self._address])

    def arrive_awaiting(self, size: Index) -> None:
        _ptx("mbarrier.arrive.expect_tx.shared::cta.b64 _, [$0], $1;", [], [self._address, as_value(size)])

    def copy(self, target: Value, source: Value, size: Index) -> None:
        """Start copying `size` bytes from global to shared memory. They count towards this gate."""
        text = "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [$0], [$1], $2, [$3];"
        _ptx(text, [], [target, source, as_value(size), self._address])

    def wait(self, round: Index) -> None:
        """Only the lowest bit of `round` counts, so nobody may fall two rounds behind."""
        attempt = "mbarrier.try_wait.parity.shared::cta.b64 open, [$0], $1;"
        _ptx(f"{{ .reg .pred open; again: {attempt} @!open bra again; }}", [], [self._address, as_value(round & 1)])


def sync_warp() -> None:
    """Orders the lanes' accesses to shared memory."""
    _ptx("bar.warp.sync -1;", [], [])


def larger_magnitude(peak: Value, value: Value) -> Value:
    """max(|peak|, |value|), or NaN if either is."""
    return _ptx(
        "{ .reg .f32 a, b; abs.f32 a, $1; abs.f32 b, $2; max.NaN.f32 $0, a, b; }", [F32], [peak, value], pure=True
    )[0]


def warp_maximum(value: Value) -> Value:
    """Unsigned. Needs sm_80."""
    return _ptx("redux.sync.max.u32 $0, $1, -1;", [I32], [value], pure=True)[0]


def mask_and_flip(value: Value, mask: int, flip: int) -> Value:
    """`value & mask ^ flip` in one instruction. With two constants, `ptxas` would make it two."""
    return _ptx("lop3.b32 $0, $1, $2, $3, 0x6A;", [I32], [value, constant(mask, I32), constant(flip, I32)], pure=True)[
        0
    ]


def add_unfused(a: Value, b: Value) -> Value:
    """With a rounding mode spelled out, `ptxas` does not merge the addition with a product."""
    return _ptx("add.rn.f32 $0, $1, $2;", [F32], [a, b], pure=True)[0]


def elected() -> Value:
    """True in one lane of a warp. Unlike after a test of the lane's number, `ptxas` knows that it is only one."""
    return _ptx("{ .reg .pred one; elect.sync _|one, -1; selp.u32 $0, 1, 0, one; }", [I32], [])[0].equals(1)


def warp_of(thread: Value) -> Value:
    """Through a shuffle, so that `ptxas` knows it is the same in all lanes, and uses its uniform registers."""
    return from_lane(thread // 32, constant(0, I32))


def from_lane(value: Value, lane: Value) -> Value:
    return intrinsic("nvvm.shfl.sync.idx.i32", I32, constant(-1, I32), value, lane, constant(31, I32))
