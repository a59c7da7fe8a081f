"""Buffers, control flow and the `hal.executable.source` around a kernel's body."""

import contextlib
import copy
import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from iree.compiler import ir
from iree.compiler.dialects import arith, builtin, func, gpu, hal, memref, scf, vector

from ternq_iree.core.devices import CUDA, ROCM, Device
from ternq_iree.core.errors import TernqError
from ternq_iree.kernels.lang.signature import TOKENS, KernelSignature
from ternq_iree.kernels.lang.values import I32, I64, Index, Type, Value, as_value, from_lanes, minimum, pooled_constants

_UNBOUNDED = 2**31 - 1  # the size declared for every binding: kernels bound their own accesses
_THREADS_WITH_ALL_REGISTERS = 256  # on one multiprocessor of CUDA


@dataclass(frozen=True)
class Kernel:
    """One dispatch. `tokens` is None where the count is known only at run time, and then arrives as a constant."""

    name: str
    signature: KernelSignature
    tokens: int | None
    grid: Callable[[Index], tuple[Index, Index]]  # from the token count
    body: Callable[["Builder"], None]
    threads: int = 1
    subgroup: int = 0  # the size that it needs, if it needs one
    per_unit: int = 0  # on CUDA, the workgroups that must find registers on one multiprocessor, if it says

    @property
    def full_signature(self) -> KernelSignature:
        """With the token count, where that is a push constant."""
        if self.tokens is not None:
            return self.signature
        return dataclasses.replace(self.signature, constants=(TOKENS, *self.signature.constants))


class Origin(NamedTuple):
    """A place in a buffer, after so many rows. It may lie past 4 GB, except in SPIR-V."""

    rows: Index
    row_bytes: int


class Buffer:
    """Memory addressed in elements. `width` is the lanes of every access, where the target has to know it."""

    def __init__(self, mlir: Any, element: Type, width: int = 0):
        self.mlir, self.element, self.width = mlir, element, width
        self.origin: Any = None  # an index, from which accesses count

    @property
    def size(self) -> int:
        """Of scratch memory, in elements."""
        return self.mlir.type.shape[0] * max(self.width, 1)

    def load(self, at: Index, lanes: int = 0) -> Value:
        """`lanes` elements from `at`. On a GPU, `at` is a multiple of `lanes`."""
        type = self.element * lanes
        if lanes == self.width:
            return Value(memref.load(self.mlir, [self.index(at)]), type)
        if not self.width:
            return self._load_vector(at, type)
        return from_lanes([lane for first in self._pieces(lanes) for lane in self.load(at + first, self.width).lanes()])

    def store(self, at: Index, value: Value) -> None:
        if value.type.lanes == self.width:
            memref.store(value.mlir, self.mlir, [self.index(at)])
        elif not self.width:
            self._store_vector(at, value)
        else:
            for first in self._pieces(value.type.lanes):
                self.store(at + first, from_lanes(value.lanes()[first : first + self.width]))

    def _pieces(self, lanes: int) -> range:
        if not lanes or lanes % self.width:
            raise TypeError(f"a buffer bound for {self.width} lanes was accessed for {lanes}")
        return range(0, lanes, self.width)

    def _load_vector(self, at: Index, type: Type) -> Value:
        return Value(vector.load(type.mlir, self.mlir, [self.index(at)], alignment=self._alignment(type)), type)

    def _store_vector(self, at: Index, value: Value) -> None:
        vector.store(value.mlir, self.mlir, [self.index(at)], alignment=self._alignment(value.type))

    def _alignment(self, type: Type) -> int:
        return type.total_bits // 8

    def address(self, at: Index = 0) -> Value:
        """The byte address of an element, for inline assembly."""
        start = Value(arith.index_castui(I64.mlir, memref.extract_aligned_pointer_as_index(self.mlir)), I64)
        if self.origin is not None:
            start += Value(arith.index_castui(I64.mlir, self.origin), I64) * (self.element.bits // 8)
        return start + as_value(at).to(I64, signed=False) * (self.element.bits // 8)

    def index(self, at: Index) -> Any:
        """As MLIR's ops on the buffer take it."""
        return self._offset(at) if self.origin is None else arith.addi(self.origin, self._offset(at))

    def _offset(self, at: Index) -> Any:
        index = ir.IndexType.get()
        if isinstance(at, int):
            return arith.constant(index, at // max(self.width, 1))
        if at.addend % max(self.width, 1):
            return arith.index_castui(index, (at // self.width).mlir)
        base = at.base // self.width if self.width else at.base
        return arith.addi(arith.index_castui(index, base.mlir), arith.constant(index, at.addend // max(self.width, 1)))


class _CpuBuffer(Buffer):
    def _alignment(self, type: Type) -> int:
        return type.bits // 8


class _ScalarBuffer(Buffer):
    """SPIR-V memory bound without a width: a vector is accessed a lane at a time."""

    def _load_vector(self, at: Index, type: Type) -> Value:
        return from_lanes([self.load(at + lane) for lane in range(type.lanes)])

    def _store_vector(self, at: Index, value: Value) -> None:
        for lane, scalar in enumerate(value.lanes()):
            self.store(at + lane, scalar)


class Builder:
    """What a kernel's body sees of its dispatch."""

    def __init__(self, kernel: Kernel, device: Device, layout: Any):
        self.device, self._kernel, self._layout = device, kernel, layout
        self._aliases: Mapping[str, str] = {}
        self._origins: Mapping[str, Origin] = {}
        self._entry, self._allocations, self._allocated = ir.InsertionPoint.current.block, dict[Any, Any](), 0
        self.constants = {
            name: Value(hal.InterfaceConstantLoadOp(I32.mlir, layout, _index_attribute(number)).result, I32)
            for number, name in enumerate(kernel.full_signature.constants)
        }
        self.tokens: Index = kernel.tokens or self.constants[TOKENS]
        x, y, z = (_from_index(hal.InterfaceWorkgroupIDOp(_index_attribute(axis)).result) for axis in range(3))
        rows = kernel.grid(self.tokens)[1]
        # Long grids continue along z, whose last layer may not be full. A CPU's y holds any grid.
        self._is_in_grid: Value | bool = True
        if not (device.is_cpu or (isinstance(rows, int) and rows <= device.max_groups[1])):
            y = z * device.max_groups[1] + y
            self._is_in_grid = y < rows
        self.group_x, self.group_y = x, y
        self.whole = self  # also in a `part`, or when `shifted`

    def emit_body(self) -> None:
        """A surplus workgroup skips it with all its threads, so none waits at a barrier."""
        with when(self._is_in_grid):
            self._kernel.body(self)

    def part(self, aliases: Mapping[str, str], group_x: Value, group_y: Value) -> "Builder":
        """For a body that runs in some of the workgroups, and has its own names for some of the kernel's buffers.

        Parts share their scratch memory.
        """
        part = copy.copy(self)
        part._aliases, part.group_x, part.group_y = aliases, group_x, group_y
        return part

    def shifted(self, origins: Mapping[str, Origin]) -> "Builder":
        """For a body to which these buffers start at those places."""
        shifted = copy.copy(self)
        shifted._origins = origins
        return shifted

    @property
    def thread(self) -> Value:
        return thread_number()

    @property
    def threads(self) -> int:
        return self._kernel.threads

    @property
    def subgroup(self) -> Value:
        """Its number in the workgroup. Vulkan does not promise that it follows from the thread's."""
        return _from_index(gpu.SubgroupIdOp().result)

    def binding(self, name: str) -> int:
        return self._kernel.signature.binding(self._aliases.get(name, name))

    def bind(self, name: str, element: Type = I32, lanes: int = 0) -> Buffer:
        """A view of one of the signature's buffers. SPIR-V gets wide accesses only if all of them have `lanes`."""
        signature, name = self._kernel.signature, self._aliases.get(name, name)
        width = lanes if self.device.is_spirv else 0
        space = ir.Attribute.parse("#gpu.address_space<global>") if self.device.target in (CUDA, ROCM) else None
        type = ir.MemRefType.get([ir.ShapedType.get_dynamic_size()], (element * width).mlir, memory_space=space)
        size = arith.constant(ir.IndexType.get(), _UNBOUNDED // max(width, 1))
        subspan = hal.InterfaceBindingSubspanOp(
            type,
            self._layout,
            _index_attribute(signature.binding(name)),
            [size],
            alignment=_index_attribute(4 if self.device.is_cpu else 16),
            descriptor_flags=hal.DescriptorFlags.ReadOnly if name in signature.inputs else None,
        )
        buffer, index = self._buffer(subspan.result, element, width), ir.IndexType.get()
        if (origin := self._origins.get(name)) is not None:
            stride = arith.constant(index, origin.row_bytes * 8 // (element * width).total_bits)
            buffer.origin = arith.muli(arith.index_castui(index, as_value(origin.rows).mlir), stride)
        return buffer

    def scratch(self, count: int, element: Type = I32, lanes: int = 0) -> Buffer:
        """Memory of one workgroup: shared memory on a GPU, the stack on a CPU."""
        width = lanes if self.device.is_spirv else 0
        space = None if self.device.is_cpu else ir.Attribute.parse("#gpu.address_space<workgroup>")
        allocate, alignment = (memref.alloca, 64) if self.device.is_cpu else (memref.alloc, 16)
        type = ir.MemRefType.get([count // max(width, 1)], (element * width).mlir, memory_space=space)
        self._allocated += 1
        if (key := (self._allocated, type)) not in self._allocations:
            with ir.InsertionPoint.at_block_begin(self._entry):
                self._allocations[key] = allocate(type, [], [], alignment=alignment)
        return self._buffer(self._allocations[key], element, width)

    def _buffer(self, mlir: Any, element: Type, width: int) -> Buffer:
        kind = _CpuBuffer if self.device.is_cpu else _ScalarBuffer if self.device.is_spirv and not width else Buffer
        return kind(mlir, element, width)


def thread_number() -> Value:
    return _from_index(gpu.ThreadIdOp(gpu.Dimension.x).result)


def barrier() -> None:
    """Orders shared memory only, so loads from global memory stay in flight."""
    gpu.BarrierOp(address_spaces=ir.Attribute.parse("[#gpu.address_space<workgroup>]"))


def prefetch(buffer: Buffer, at: Index) -> None:
    """Start a CPU's load of a cache line into L2. Addresses past the buffer are harmless."""
    memref.prefetch(buffer.mlir, [buffer.index(at)], False, 2, True)


def loop(
    count: Index, body: Callable[[Any, list[Value]], Any], carried: Sequence[Value] = (), unroll: bool = False
) -> list[Value]:
    """Run `carried = body(step, carried)` for each step below `count`. A single step is always unrolled."""
    if isinstance(count, int) and (unroll or count <= 1):
        return functools.reduce(lambda values, step: list(body(step, values) or ()), range(count), list(carried))
    start, stop, step = (as_value(bound).mlir for bound in (0, count, 1))
    op = scf.ForOp(start, stop, step, [value.mlir for value in carried])
    with ir.InsertionPoint(op.body):
        results = body(Value(op.induction_variable, I32), _typed(op.inner_iter_args, carried))
        scf.YieldOp([value.mlir for value in results or ()])
    return _typed(op.results, carried)


def repeat(count: Index, body: Callable[[Any], object]) -> None:
    def step(number: Any, _: list[Value]) -> None:
        body(number)

    loop(count, step)


def loop_while(
    goes_on: Callable[[list[Value]], Value], body: Callable[[list[Value]], Sequence[Value]], carried: Sequence[Value]
) -> list[Value]:
    """Run `carried = body(carried)` for as long as `goes_on(carried)`."""
    types = [value.type.mlir for value in carried]
    op = scf.WhileOp(types, [value.mlir for value in carried])
    with ir.InsertionPoint(test := op.before.blocks.append(*types)):
        scf.ConditionOp(goes_on(_typed(test.arguments, carried)).mlir, list(test.arguments))
    with ir.InsertionPoint(step := op.after.blocks.append(*types)):
        scf.YieldOp([value.mlir for value in body(_typed(step.arguments, carried))])
    return _typed(op.results, carried)


def _typed(values: Sequence[Any], likes: Sequence[Value]) -> list[Value]:
    return [Value(mlir, like.type) for mlir, like in zip(values, likes, strict=True)]


@contextlib.contextmanager
def when(condition: Value | bool) -> Iterator[None]:
    if condition is True:
        yield
        return
    op = scf.IfOp(as_value(condition, Type(False, 1)).mlir)
    with ir.InsertionPoint(op.then_block):
        yield
        scf.YieldOp([])


def either(
    condition: Value, likes: Sequence[Value], chosen: Callable[[], list[Value]], other: Callable[[], list[Value]]
) -> list[Value]:
    """The values of the side that the condition picks, with the types of `likes`. Only that side runs."""
    op = scf.IfOp(condition.mlir, [like.type.mlir for like in likes], has_else=True)
    for block, side in ((op.then_block, chosen), (op.else_block, other)):
        with ir.InsertionPoint(block):
            scf.YieldOp([value.mlir for value in side()])
    return _typed(op.results, likes)


def emit_executable(kernel: Kernel, device: Device, symbol: str) -> None:
    """Build the kernel at the insertion point. `flow.dispatch` calls it as `@symbol::@symbol`."""
    signature = kernel.full_signature
    # Indirect bindings let IREE record the command buffer once, when the module is loaded.
    bindings = ['#hal.pipeline.binding<storage_buffer, "ReadOnly|Indirect">'] * len(signature.inputs)
    bindings += ["#hal.pipeline.binding<storage_buffer, Indirect>"] * len(signature.results)
    layout = ir.Attribute.parse(
        f"#hal.pipeline.layout<constants = {len(signature.constants)}, "
        f"bindings = [{', '.join(bindings)}], flags = Indirect>"
    )
    source = hal.ExecutableSourceOp(symbol, sym_visibility="private")
    with ir.InsertionPoint(source.regions[0].blocks.append()):
        export = hal.ExecutableExportOp(symbol, layout, ordinal=_index_attribute(0))
        _emit_grid(kernel, device, export.regions[0])
        with ir.InsertionPoint(builtin.ModuleOp().body):
            function = func.FuncOp(symbol, ([], []))
            size = "" if device.is_cpu else f" workgroup_size = [{kernel.threads}, 1, 1]"
            if kernel.subgroup:
                size += f" subgroup_size = {kernel.subgroup}"
            function.attributes["translation_info"] = ir.Attribute.parse(
                f"#iree_codegen.translation_info<pipeline = #iree_codegen.no_pipeline{size}>"
            )
            if device.target == CUDA and (kernel.per_unit or _has_registers_to_spare(kernel, device)):
                function.attributes["nvvm.minctasm"] = ir.IntegerAttr.get(I32.mlir, kernel.per_unit or 1)
            with ir.InsertionPoint(entry := function.add_entry_block()), pooled_constants(entry):
                Builder(kernel, device, layout).emit_body()
                func.ReturnOp([])
        hal.ExecutableSourceEndOp()


def _has_registers_to_spare(kernel: Kernel, device: Device) -> bool:
    """Whether all its workgroups run at once, however many they take. Unless `ptxas` is told so, it saves registers
    by starting each load just before its use, and a small kernel then waits for one load after another."""
    if kernel.tokens is None:
        return False
    x, y = kernel.grid(kernel.tokens)
    residents = max(1, _THREADS_WITH_ALL_REGISTERS // kernel.threads)
    return isinstance(x, int) and isinstance(y, int) and x * y <= residents * device.units


def _emit_grid(kernel: Kernel, device: Device, region: Any) -> None:
    workload = [ir.IndexType.get()] * (kernel.tokens is None)
    block = region.blocks.append(ir.Type.parse("!hal.device"), *workload)
    with ir.InsertionPoint(block):
        x, y = kernel.grid(kernel.tokens or _from_index(block.arguments[1]))
        if isinstance(x, int) and x > device.max_groups[0]:
            raise TernqError(
                f"{kernel.name} needs {x} workgroups along one axis and {device.arch} allows {device.max_groups[0]}; "
                "split the weights by rows"
            )
        counts = x, minimum(y, device.max_groups[1]), (y - 1) // device.max_groups[1] + 1
        hal.ReturnOp([arith.index_castui(ir.IndexType.get(), as_value(count).mlir) for count in counts])


def _from_index(value: Any) -> Value:
    return Value(arith.index_castui(I32.mlir, value), I32)


def _index_attribute(number: int) -> Any:
    return ir.IntegerAttr.get(ir.IndexType.get(), number)
