"""The PTX instructions of the tensor-core kernels, each behind one small function."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from iree.compiler.dialects import llvm

from ternq_iree.core.devices import Device
from ternq_iree.kernels.lang.builder import Buffer
from ternq_iree.kernels.lang.fragment import Fragment
from ternq_iree.kernels.lang.values import F32, F64, I32, I64, Index, Type, Value, as_value, constant, intrinsic

INPUTS_MARK = "// needs its inputs, after weights"
_CONSTRAINTS = {I32: "r", I64: "l", F32: "f", F64: "d"}


def _ptx(
    text: str, results: Sequence[Type], operands: Sequence[Value], *, pure: bool = False, updated: Sequence[Value] = ()
) -> list[Value]:
    """Inline assembly. `$0` and on are the results, then the operands. The results start as `updated`, if given."""
    constraints = [f"={_CONSTRAINTS[type]}" for type in results] + [_CONSTRAINTS[value.type] for value in operands]
    constraints += map(str, range(len(updated)))
    types = [type.mlir for type in results]
    op = llvm.InlineAsmOp(
        llvm.StructType.get_literal(types) if len(types) > 1 else next(iter(types), None),
        [value.mlir for value in (*operands, *updated)],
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


def mma(a: Sequence[Value], b: Sequence[Value], sums: Fragment) -> Fragment:
    """`sums[16, 8] + a[16, 32] @ b[8, 32].T` in signed bytes, across a warp.

    With g = lane // 4 and t = lane % 4, a lane holds quad t of the first and second 16 columns: of rows g and g + 8 in
    `a` (first g, first g + 8, second g, second g + 8), and of row g in `b`. It has sums (g, 2t), (g, 2t + 1) and the
    same of row g + 8. The layout of `sums` says which of the caller's rows those are.
    """
    return _mma("m16n8k32.row.col.s32.s8.s8.s32", a, b, sums)


def _mma(variant: str, a: Sequence[Value], b: Sequence[Value], sums: Fragment) -> Fragment:
    lists = ", ".join(
        _registers(*span) for span in ((0, 4), (4, len(a)), (4 + len(a), len(b)), (4 + len(a) + len(b), 4))
    )
    types, operands = [total.type for total in sums.registers], [*a, *b, *sums.registers]
    return Fragment(sums.layout, _ptx(f"mma.sync.aligned.{variant} {lists};", types, operands, pure=True))


def mma_steps(a: Sequence[Value], b: Sequence[Value], sums: Fragment) -> Fragment:
    """`mma` along as many columns as `a` and `b` hold."""
    for step in range(len(b) // 2):
        sums = mma(a[4 * step : 4 * step + 4], b[2 * step : 2 * step + 2], sums)
    return sums


def mma_bits(a: Sequence[Value], b: Sequence[Value], sums: Fragment) -> Fragment:
    """`mma` with 32 bits in place of each quad: it counts those that are set in both."""
    return _mma(f"m16n8k{128 * len(b)}.row.col.s32.b1.b1.s32.and.popc", a, b, sums)


def mma_counts(a: Sequence[Value], b: Value, sums: Fragment) -> Fragment:
    """`mma` for 16 columns, and unsigned bytes in `a`."""
    return _mma("m16n8k16.row.col.s32.u8.s8.s32", a, [b], sums)


def mma_bfloat16(a: Sequence[Value], b: Sequence[Value], sums: Fragment) -> Fragment:
    """`mma` for 16 columns of bfloat16, with pairs in place of quads, and float32 sums."""
    return _mma("m16n8k16.row.col.f32.bf16.bf16.f32", a, b, sums)


def mma_float16(device: Device, a: Sequence[Value], b: Sequence[Value], sums: Fragment) -> Fragment:
    """Likewise for float16. sm_75 takes 8 columns at a time."""
    if device.capability >= 80:
        return _mma("m16n8k16.row.col.f32.f16.f16.f32", a, b, sums)
    for half in (0, 1):
        sums = _mma("m16n8k8.row.col.f32.f16.f16.f32", a[2 * half : 2 * half + 2], [b[half]], sums)
    return sums


def fma_bfloat16_pair(pair: Value, factor: float, addend: float) -> Value:
    """Both constants must be exact in bfloat16."""
    constants = [constant((int(np.float32(n).view(np.uint32)) >> 16) * 0x10001, I32) for n in (factor, addend)]
    return _ptx("fma.rn.bf16x2 $0, $1, $2, $3;", [I32], [pair, *constants], pure=True)[0]


def subtract_and_scale_halves(pair: Value, subtrahend: float, scales: Value) -> Value:
    """`(pair - subtrahend) * scales` in pairs of float16."""
    subtrahends = constant(int(np.float16(subtrahend).view(np.uint16)) * 0x10001, I32)
    text = "{ .reg .b32 rest; sub.rn.f16x2 rest, $1, $2; mul.rn.f16x2 $0, rest, $3; }"
    return _ptx(text, [I32], [pair, subtrahends, scales], pure=True)[0]


def to_bfloat16_pair(low: Value, high: Value) -> Value:
    return _ptx("cvt.rn.bf16x2.f32 $0, $1, $2;", [I32], [high, low], pure=True)[0]


def start_wgmma(
    lefts: Sequence[Sequence[Value]], addresses: Sequence[Value], chunk_bytes: int, octet_bytes: int, tokens: int
) -> list[Value]:
    """Start `a[64, 32 * steps] @ b[tokens, 32 * steps].T` across four warps, for each `a` of `lefts` and its `b`.

    Each warp holds 16 rows of `a`, and their sums for 8 tokens at a time, as in `mma`. `b` is at a shared address, in
    unswizzled matrices of 8 tokens by 16 bytes, with the given strides between them. Only `await_wgmma` may read the
    sums, which are those of each product in turn.
    """
    count, steps, products = tokens // 2, len(lefts[0]) // 4, len(lefts)
    lines = ["{ .reg .b32 low; .reg .b64 b;", "wgmma.fence.sync.aligned;"]
    for product, step in itertools.product(range(products), range(steps)):
        a, address = products * count + 4 * (product * steps + step), products * (count + 4 * steps) + product
        lines += [
            f"add.u32 low, ${address}, {chunk_bytes >> 4 << 16 | step * chunk_bytes >> 3};",
            f"mov.b64 b, {{low, {octet_bytes >> 4}}};",
            f"wgmma.mma_async.sync.aligned.m64n{tokens}k32.s32.s8.s8 {_registers(product * count, count)}, "
            f"{_registers(a, 4)}, b, {int(step > 0)};",
        ]
    lines.append("wgmma.commit_group.sync.aligned; }")
    operands = [*itertools.chain(*lefts), *(address >> 4 for address in addresses)]
    return _ptx("\n".join(lines), [I32] * (products * count), operands)


def await_wgmma(sums: Sequence[Value], later: int = 0) -> list[Value]:
    """What `start_wgmma` gave, once it is done. `later` is how many were started since. `ptxas` drops the moves."""
    moves = [f"mov.b32 ${number}, ${len(sums) + number};" for number in range(len(sums))]
    return _ptx("\n".join([f"wgmma.wait_group.sync.aligned {later};", *moves]), [total.type for total in sums], sums)


def publish_to_wgmma() -> None:
    """Between a thread's writes to shared memory, other than bulk copies, and the barrier before `wgmma` reads them."""
    _ptx("fence.proxy.async.shared::cta;", [], [])


class SharedMatrix(NamedTuple):
    """An operand of `wgmma_float16`: blocks of rows of 128 bytes, swizzled, from a multiple of 1024 bytes on."""

    address: Value
    step_bytes: Sequence[int]  # from there to each 16 of the depth
    block_bytes: int

    def descriptor(self, name: str, operand: int, step: int) -> str:
        swizzle_and_octet_stride = 1 << 30 | 1024 >> 4
        low = f"add.u32 low, ${operand}, {self.block_bytes >> 4 << 16 | self.step_bytes[step] >> 4};"
        return f"{low} mov.b64 {name}, {{low, {swizzle_and_octet_stride}}};"


def wgmma_float16(
    a: SharedMatrix | Sequence[Value],
    b: SharedMatrix,
    columns: int,
    sums: Sequence[Value] = (),
    is_transposed: bool = False,
) -> list[Value]:
    """`sums + a[64, depth] @ b[columns, depth].T` across four warps, in float32. Registers lie as for `mma`.

    The rows of a transposed `b` run along the columns.
    """
    count, is_shared = columns // 2, isinstance(a, SharedMatrix)
    lines = ["{ .reg .b32 low; .reg .b64 a, b;", "wgmma.fence.sync.aligned;"]
    for step in range(len(b.step_bytes)):
        lines += [
            b.descriptor("b", count, step),
            a.descriptor("a", count + 1, step) if isinstance(a, SharedMatrix) else "",
        ]
        left, adds = "a" if is_shared else _registers(count + 1 + 4 * step, 4), bool(step or sums)
        lines.append(
            f"wgmma.mma_async.sync.aligned.m64n{columns}k16.f32.f16.f16 {_registers(0, count)}, {left}, b, "
            f"{adds:d}, 1, 1, {'0, ' * is_shared}{is_transposed:d};"
        )
    lines += ["wgmma.commit_group.sync.aligned;", "wgmma.wait_group.sync.aligned 0; }"]
    operands = [b.address >> 4, *([a.address >> 4] if isinstance(a, SharedMatrix) else a)]
    return _ptx("\n".join(lines), [F32] * count, operands, updated=sums)


def shared_address(buffer: Buffer, at: Index = 0) -> Value:
    return buffer.address().to(I32) + at * 4


def load_matrices(address: Value, count: int, transposed: bool = False) -> list[Value]:
    """`count` matrices of 8 rows by 16 bytes, as `mma` operands. Lane i gives the address of row i."""
    name = f"ldmatrix.sync.aligned.m8n8.x{count}{'.trans' * transposed}.shared.b16"
    return _ptx(f"{name} {_registers(0, count)}, [${count}];", [I32] * count, [address])


def copy_async(target: Value, source: Value, size: Value | None = None) -> None:
    """Start copying 16 bytes from global to shared memory: `size` of them, and then zeros."""
    sizes = [] if size is None else [size]
    _ptx(f"cp.async.cg.shared.global [$0], [$1], 16{', $2' * len(sizes)};", [], [target, source, *sizes])


def load_in_turn(address: Value, count: int, is_read_once: bool) -> list[Value]:
    """So many words. `ptxas` keeps such loads in order, where it would move a plain one down to its use."""
    target, vector = (_registers(0, count), f".v{count}") if count > 1 else ("$0", "")
    text = f"ld.global.relaxed.cta{'.L1::no_allocate' * is_read_once}{vector}.b32 {target}, [${count}];"
    return _ptx(text, [I32] * count, [address])


def end_block(number: int) -> None:
    """`ptxas` starts the loads before it ahead of any work after. Each in a kernel needs its own `number`.

    It is a loop that only a workgroup deep in a grid of three axes would enter.
    """
    test = f".reg .pred is; .reg .b32 z; mov.u32 z, %ctaid.z; setp.eq.u32 is, z, {2**15 + number};"
    _ptx(f"{{ {test} again: bar.warp.sync -1; @is bra.uni again; }}", [], [])


def prefetch_bulk(address: Value, size: Value) -> None:
    """Start fetching so many bytes into the L2, which may be none. Both are multiples of 16. Needs sm_90."""
    _ptx(
        "{ .reg .pred any; setp.ne.u32 any, $1, 0; @any cp.async.bulk.prefetch.L2.global [$0], $1; }",
        [],
        [address, size],
    )


def mark_inputs_needed(weights: Sequence[int]) -> None:
    """As a stage of the resident kernel, all threads wait here for earlier stages. Before, they read only `weights`."""
    _ptx(" ".join(map(str, [INPUTS_MARK, *weights])), [], [])


def commit_copies() -> None:
    _ptx("cp.async.commit_group;", [], [])


def await_copies(pending: int) -> None:
    """Wait until at most `pending` of this thread's committed groups of copies are unfinished."""
    _ptx(f"cp.async.wait_group {pending};", [], [])


class MBarrier:
    """At a shared address. It opens, round after round, when its arrivals and awaited bytes are in."""

    WORDS = 2

    def __init__(self, address: Value):
        self._address = address

    def create(self, arrivals: int) -> None:
        _ptx(f"mbarrier.init.shared::cta.b64 [$0], {arrivals};", [], [self._address])

    @staticmethod
    def publish() -> None:
        """After `create`, and before the barrier that lets other threads use it."""
        _ptx("fence.mbarrier_init.release.cluster;", [], [])

    def arrive(self) -> None:
        _ptx("mbarrier.arrive.shared::cta.b64 _, [$0];", [], [self._address])

    def arrive_awaiting(self, size: Index) -> None:
        _ptx("mbarrier.arrive.expect_tx.shared::cta.b64 _, [$0], $1;", [], [self._address, as_value(size)])

    def copy(self, target: Value, source: Value, size: Index) -> None:
        """Start copying `size` bytes from global to shared memory. They count towards this mbarrier."""
        text = "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [$0], [$1], $2, [$3];"
        _ptx(text, [], [target, source, as_value(size), self._address])

    def wait(self, round: Index) -> None:
        """Only the lowest bit of `round` counts, so nobody may fall two rounds behind."""
        attempt = "mbarrier.try_wait.parity.shared::cta.b64 open, [$0], $1;"
        _ptx(f"{{ .reg .pred open; again: {attempt} @!open bra again; }}", [], [self._address, as_value(round & 1)])


def give_signal(threads: int) -> None:
    """To the warps in `wait_for_signal`. `threads` counts both sides."""
    _ptx(f"bar.arrive 1, {threads};", [], [])


def wait_for_signal(threads: int) -> None:
    _ptx(f"bar.sync 1, {threads};", [], [])


def prefetch(address: Value) -> None:
    """Start fetching what is there into the L2."""
    _ptx("prefetch.global.L2 [$0];", [], [address])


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


def warp_sum(value: Value) -> Value:
    """Of integers. Needs sm_80."""
    return _ptx("redux.sync.add.u32 $0, $1, -1;", [I32], [value], pure=True)[0]


def rotate_left(word: Value, bits: Value) -> Value:
    return _ptx("shf.l.wrap.b32 $0, $1, $1, $2;", [I32], [word, bits], pure=True)[0]


def mask_and_flip(value: Value, mask: int, flip: int) -> Value:
    """`value & mask ^ flip` in one instruction. With two constants, `ptxas` would make it two."""
    operands = [value, constant(mask, I32), constant(flip, I32)]
    return _ptx("lop3.b32 $0, $1, $2, $3, 0x6A;", [I32], operands, pure=True)[0]


def add_unfused(a: Value, b: Value) -> Value:
    """With a rounding mode spelled out, `ptxas` does not merge the addition with a product."""
    return _ptx("add.rn.f32 $0, $1, $2;", [F32], [a, b], pure=True)[0]


def multiply_unfused(a: Value, b: Value) -> Value:
    """Of float32 or float64, and likewise never merged with an addition."""
    return _ptx(f"mul.rn.f{a.type.bits} $0, $1, $2;", [a.type], [a, b], pure=True)[0]


def elected() -> Value:
    """True in one lane of a warp. Unlike after a test of the lane's number, `ptxas` knows that it is only one."""
    return _ptx("{ .reg .pred one; elect.sync _|one, -1; selp.u32 $0, 1, 0, one; }", [I32], [])[0].equals(1)


def warp_of(thread: Value) -> Value:
    """Through a shuffle, so that `ptxas` knows it is the same in all lanes, and uses its uniform registers."""
    return from_lane(thread // 32, constant(0, I32))


def from_lane(value: Value, lane: Value) -> Value:
    return intrinsic("nvvm.shfl.sync.idx.i32", I32, constant(-1, I32), value, lane, constant(31, I32))
