"""Join the chains of dispatches in a function's recording into dispatches of one resident kernel.

This comes last, when IREE has placed the buffers and the barriers. The function itself keeps its separate dispatches.
"""

import itertools
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from iree.compiler import ir
from iree.compiler.dialects import arith, hal, util

from ternq_iree.core.devices import Device
from ternq_iree.core.options import Options
from ternq_iree.dialect import ops
from ternq_iree.dialect.types import attribute_of
from ternq_iree.kernels.resident import kernel
from ternq_iree.kernels.resident.plan import Launch, Link, Stage, plan
from ternq_iree.kernels.resident.stages import CONTROL_BYTES, THREADS, Code, split_module
from ternq_iree.kernels.schedule import INVARIANT_TOKENS
from ternq_iree.passes.lower import replay
from ternq_iree.passes.rewriting import ops_named, public_functions
from ternq_iree.runtime import resources
from ternq_iree.runtime.program import RECORD_SUFFIX

CHAINS = "ternq.chains"  # on the module, for `explain`: the fields of each `Chain`
_DECODES = "ternq.decodes"
_EXECUTABLE, _LOADED, _VARIANT = "resident", "resident_loaded", "cuda_nvptx_fb"
_LEAST_ADDRESSED = 1  # byte: a binding that only gives its address
_Row = tuple[int, str, str, str]


def mark_decoding(module: Any, options: Options) -> None:
    """While tokens can still be counted. A prefill's dispatches are long, and need more registers than a stage has."""
    counts = [op.result.type.shape[0] for op in ops_named(module, *ops.PRODUCTS)]
    if options.device.joins_dispatches and counts and all(0 < count <= INVARIANT_TOKENS for count in counts):
        module.attributes[_DECODES] = ir.UnitAttr.get()


@dataclass
class _Chain:
    dispatches: list[Any] = field(default_factory=list)
    codes: list[Code] = field(default_factory=list)
    barriers: dict[int, Any] = field(default_factory=dict)  # by the count of dispatches before them
    end: str = "the function ends"
    is_refused: bool = False  # the dispatch after it

    @property
    def is_worth_joining(self) -> bool:
        return any(0 < count < len(self.dispatches) for count in self.barriers)

    @property
    def row(self) -> _Row:
        if not self.is_worth_joining:
            return 0, "", "", self.end
        return len(self.codes), _named(self.codes[0]), _named(self.codes[-1]), self.end

    def links(self) -> Iterator[Link]:
        written = {
            _origin(buffer)
            for op, code in zip(self.dispatches, self.codes, strict=True)
            for buffer in itertools.compress(op.binding_buffers, code.is_written)
        }
        for number, (op, code) in enumerate(zip(self.dispatches, self.codes, strict=True)):
            is_settled = all(_origin(op.binding_buffers[binding]) not in written for binding in code.weights)
            x, y, z = map(_number, (op.workgroup_x, op.workgroup_y, op.workgroup_z))
            launch = Launch(code, (x, y, z), tuple(map(_number, op.constants)), code.weights if is_settled else ())
            yield Link(launch, number in self.barriers)


def run(module: Any, options: Options) -> None:
    if not options.device.joins_dispatches:
        return
    recordings = [f for f in public_functions(module) if f.attributes["sym_name"].value.endswith(RECORD_SUFFIX)]
    if _DECODES not in module.attributes:
        rows = [(0, "", "", f"only a function whose matmuls have up to {INVARIANT_TOKENS} tokens is joined")]
    elif not recordings:
        rows = [(0, "", "", "the function has loops, branches or symbolic sizes")]
    else:
        rows = _join(module, recordings[0], options.device)
    module.attributes[CHAINS] = ir.ArrayAttr.get([ir.ArrayAttr.get(list(map(attribute_of, row))) for row in rows])


def _join(module: Any, recording: Any, device: Device) -> list[_Row]:
    [executable] = ops_named(module, "hal.executable")  # IREE links all kernels into one
    [binary] = ops_named(executable, "hal.executable.binary")
    ptx, exports = resources.cuda_code(bytes(ir.DenseElementsAttr(binary.attributes["data"])))
    preamble, bodies = split_module(ptx)
    codes = {export[0]: Code(bodies[export[0]], *export) for export in exports}
    found = list(_chains(recording, codes, device))
    rows = [chain.row for chain in found if chain.is_worth_joining or chain.is_refused]
    if not (chains := [chain for chain in found if chain.is_worth_joining]):
        return rows or [(0, "", "", "no dispatch waits for another")]
    plans = [plan(list(chain.links()), device) for chain in chains]
    stages = list(itertools.chain(*plans))
    [create] = ops_named(recording, replay.CREATE)
    with ir.InsertionPoint(recording), recording.location:
        _add_executable(kernel.module(preamble, stages, device), kernel.shared_bytes(stages, device))
    with ir.InsertionPoint.after(create), recording.location:
        recorder = _Recorder(create.opview, len(stages), device)
    for chain, own in zip(chains, plans, strict=True):
        with ir.InsertionPoint.after(chain.dispatches[-1]), chain.dispatches[-1].location:
            recorder.add(chain.dispatches, own)
        for op in (*chain.dispatches, *chain.barriers.values()):
            op.operation.erase()
    with ir.InsertionPoint(recording.regions[0].blocks[0].operations[-1]), recording.location:
        recorder.write_addresses()
    for commands in ops_named(recording, replay.CREATE):
        replay.limit_concurrency(commands)
    return rows


def _chains(recording: Any, codes: dict[str, Code], device: Device) -> Iterator[_Chain]:
    chain, stages = _Chain(), 0
    for op in ops_named(recording, *replay.COMMANDS, replay.BARRIER):
        if op.name == replay.BARRIER:
            if chain.dispatches:
                chain.barriers[len(chain.dispatches)] = op
            continue
        if op.name in replay.TRANSFERS:
            chain.end = f"IREE's {op.name.rpartition('.')[2].removesuffix('_buffer')}"
        else:
            code = codes[op.opview.entry_point.owner.attributes["entry_point"].value[-1]]
            if not (refusal := _refusal(code, stages, device)):
                chain.dispatches.append(op.opview)
                chain.codes.append(code)
                stages += 1
                continue
            chain.end, chain.is_refused = f"{_named(code)}: {refusal}", True
        yield chain
        chain = _Chain()
    yield chain


def _refusal(code: Code, earlier_stages: int, device: Device) -> str | None:
    if earlier_stages == kernel.MOST_STAGES:
        return f"a function has at most {kernel.MOST_STAGES} stages"
    return "it takes all shared memory" if code.shared_bytes > device.shared_bytes - CONTROL_BYTES else code.refusal


def _named(code: Code) -> str:
    return re.sub(r"^ternq\d+_", "", code.name)


def _number(value: Any) -> int:
    """In a straight line of device work, sizes and push constants are all known."""
    if value.owner.name == "util.optimization_barrier":
        return _number(value.owner.operands[0])
    return value.owner.attributes["value"].value


def _origin(buffer: Any) -> Any:
    """The argument, or the name of the global, whose memory it is."""
    if isinstance(buffer, ir.BlockArgument):
        return buffer
    maker = buffer.owner
    return maker.attributes["global"].value if maker.name == "util.global.load" else _origin(maker.operands[0])


def _add_executable(ptx: str, shared_bytes: int) -> None:
    """IREE has yet to make a binary of it. The bindings have no builders for its attributes."""

    def export(name: str, ordinal: int, buffers: int, constants: int, threads: int, shared: int) -> str:
        bindings = ", ".join(["#hal.pipeline.binding<storage_buffer>"] * buffers)
        return f"""hal.executable.export public @{name} ordinal({ordinal})
            layout(#hal.pipeline.layout<constants = {constants}, bindings = [{bindings}]>)
            <workgroup_size = [{threads} : index, 1 : index, 1 : index], workgroup_local_memory = {shared}>"""

    data = ir.DenseElementsAttr.get(np.frombuffer(text := ptx.encode(), np.int8), type=_bytes_type(len(text)))
    definitions = ir.Module.parse(f"""
        util.global private @{replay.DEVICE} : !hal.device
        hal.executable private @{_EXECUTABLE} {{
            hal.executable.variant public @{_VARIANT} target(<"cuda", "cuda-nvptx-fb">)
                objects([#hal.executable.object<{{path = "resident.ptx", data = {data}}}>]) {{
                {export(kernel.RESIDENT, 0, 2, 2, THREADS, shared_bytes)}
                {export(kernel.NOTE, 1, kernel.NOTED + 1, 0, 1, 0)}
            }}
        }}
        util.global private @{_LOADED} : !hal.executable
        util.initializer {{
            %anywhere = arith.constant -1 : i64
            %device = util.global.load @{replay.DEVICE} : !hal.device
            %loaded = hal.executable.create device(%device : !hal.device) affinity(%anywhere)
                target(@{_EXECUTABLE}::@{_VARIANT}) : !hal.executable
            util.global.store %loaded, @{_LOADED} : !hal.executable
            util.return
        }}""")
    for op in list(definitions.body.operations)[1:]:  # the module has its device already
        op.operation.clone()


def _bytes_type(count: int) -> Any:
    return ir.VectorType.get([count], ir.IntegerType.get_signless(8))


class _Recorder:
    """Besides the recording, it fills a second command buffer, which runs once and writes the rows of addresses."""

    def __init__(self, create: Any, stages: int, device: Device):
        self._commands, self._units, self._stages = create.result, device.units, 0
        self._queue = create.device, create.queue_affinity
        self._executable = util.GlobalLoadOp(ir.Type.parse("!hal.executable"), _LOADED).result
        self._notes = create.operation.clone().result
        self._rows, self._counters = (
            replay.allocate(create.device, _index(size)) for size in (stages * kernel.ROW_BYTES, kernel.COUNTER_BYTES)
        )

    def add(self, dispatches: Sequence[Any], stages: Sequence[Stage]) -> None:
        for number, op in enumerate(dispatches, self._stages):
            self._note(number, list(zip(op.binding_buffers, op.binding_offsets, strict=True)))
        tasks, start, size = stages[-1].tasks.stop, _index(0), _index(kernel.COUNTER_BYTES)
        hal.CommandBufferFillBufferOp(self._commands, self._counters, start, size, _word(0), 0)
        replay.barrier(self._commands)
        bindings = [(self._counters, start), (self._rows, start)]
        self._dispatch(self._commands, kernel.RESIDENT, min(self._units, tasks), bindings, self._stages, tasks)
        replay.barrier(self._commands)
        self._stages += len(stages)

    def write_addresses(self) -> None:
        hal.CommandBufferFinalizeOp(self._notes)
        now, done = util.NullOp(ir.Type.parse("!hal.fence")).result, hal.FenceCreateOp(self._queue[0], 0).result
        replay.await_after(hal.DeviceQueueExecuteOp(*self._queue, now, done, self._notes, 0).operation)

    def _note(self, stage: int, places: list[tuple[Any, Any]]) -> None:
        for start in range(0, len(places), kernel.NOTED):
            target = self._rows, _index(stage * kernel.ROW_BYTES + 8 * start)
            padded = (places[start : start + kernel.NOTED] + [target] * kernel.NOTED)[: kernel.NOTED]
            self._dispatch(self._notes, kernel.NOTE, 1, [*padded, target])

    def _dispatch(self, commands: Any, name: str, groups: int, places: list[tuple[Any, Any]], *constants: int) -> None:
        function = hal.ExecutableLookupFunctionOp(self._executable, ir.SymbolRefAttr.get([_EXECUTABLE, _VARIANT, name]))
        (buffers, offsets), lengths = zip(*places, strict=True), [_index(_LEAST_ADDRESSED)] * len(places)
        grid, words = map(_index, (groups, 1, 1)), list(map(_word, constants))
        hal.CommandBufferDispatchOp(
            commands, self._executable, function.result, *grid, words, buffers, offsets, lengths, 0
        )


def _index(number: int) -> Any:
    return arith.constant(ir.IndexType.get(), number)


def _word(number: int) -> Any:
    return arith.constant(ir.IntegerType.get_signless(32), number)
