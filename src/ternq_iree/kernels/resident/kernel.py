"""The resident kernel's PTX, around its stages.

Workgroups draw tasks from a counter, and run them in that order. A task waits until all those before its barrier are
counted as done. These were drawn by workgroups that are running, so no wait depends on how many fit the GPU at once.

Its buffers are the counters, which start at 0, and for each stage a row of its buffers' addresses.
"""

import math
from collections.abc import Iterable, Sequence

from ternq_iree.core.devices import Device
from ternq_iree.kernels.resident.plan import Launch, Stage
from ternq_iree.kernels.resident.stages import CONSTANTS_AT, CONTROL_BYTES, DRAWN_AT, SHARED, THREADS, WARP

RESIDENT, NOTE = "ternq_resident", "ternq_note_addresses"
NOTED = 8  # addresses, by one dispatch
_ROW = 16  # addresses, which are as many as a dispatch can have
ROW_BYTES = 8 * _ROW
COUNTER_BYTES = 256
_DONE = 128  # its counter is polled, so it has a cache line of its own
_MOST_POLLS = 2**25  # several seconds, where a wait is some microseconds
MOST_STAGES = 2**16 // 20  # a module has 64 KB of constants


def shared_bytes(stages: Iterable[Stage], device: Device) -> int:
    return CONTROL_BYTES + max(stage.launch.teams(device) * stage.launch.team_bytes for stage in stages)


def module(preamble: str, stages: Sequence[Stage], device: Device) -> str:
    """For the stages of all chains in a row. A dispatch names its chain's first stage, and counts its tasks."""
    launches = list(dict.fromkeys(stage.launch for stage in stages))
    facts = [(stage.tasks.start, stage.awaited, launches.index(stage.launch), 0) for stage in stages]
    declaration = "" if SHARED in preamble else f".extern .shared .align 16 .b8 {SHARED}[];"
    return f"""{preamble}
{declaration}
{_array("const", "ternq_ends", [[stage.tasks.stop] for stage in stages])}
{_array("const", "ternq_facts", facts)}
{_note()}
.visible .entry {RESIDENT}(.param .u64 counters, .param .u64 rows, .param .u32 first_stage, .param .u32 tasks)
.maxntid {THREADS}, 1, 1
.minnctapersm 1
{{
{_loop(_switch(launches, 0, device))}
}}
"""


def _array(space: str, name: str, rows: Iterable[Iterable[int]]) -> str:
    words = [str(word) for row in rows for word in row]
    return f".{space} .align 16 .u32 {name}[{len(words)}] = {{{', '.join(words)}}};"


def _note() -> str:
    """IREE tells no buffer's address, and gives a dispatch 16 buffers. So this kernel writes those that it is given."""
    parameters = ", ".join(f".param .u64 buffer{number}" for number in range(NOTED + 1))
    stores = "\n".join(f"ld.param.b64 %at, [buffer{n}]; st.global.b64 [%row+{8 * n}], %at;" for n in range(NOTED))
    return f""".visible .entry {NOTE}({parameters})
{{
.reg .b64 %row, %at;
ld.param.b64 %row, [buffer{NOTED}];
{stores}
ret;
}}"""


def _loop(switch: str) -> str:
    """Drawing and counting fall to different warps, so that their round trips to memory overlap.

    Only the stage's number outlives a task, since the stages need all other registers.
    """
    return f"""
    .reg .b32 %thread, %stage, %task, %awaited, %kind, %word, %lane, %unused;
    .reg .b64 %at, %address;
    .reg .pred %is;
    ld.param.u32 %stage, [first_stage];
start:
    mov.u32 %thread, %tid.x;
    setp.eq.u32 %is, %thread, 0;
    ld.param.b64 %at, [counters];
    mov.u32 %task, 0;
    @%is atom.relaxed.gpu.global.add.u32 %task, [%at], 1;
    @%is st.shared.u32 [{SHARED}+{DRAWN_AT}], %task;
    bar.sync 0;
    ld.shared.u32 %task, [{SHARED}+{DRAWN_AT}];
    ld.param.u32 %word, [tasks];
    setp.ge.u32 %is, %task, %word;
    @%is ret;
find_stage:
    mov.u64 %at, ternq_ends;
    mad.wide.u32 %at, %stage, 4, %at;
    ld.const.u32 %word, [%at];
    setp.ge.u32 %is, %task, %word;
    @%is add.u32 %stage, %stage, 1;
    @%is bra.uni find_stage;

    and.b32 %lane, %thread, {_ROW - 1};
    mad.lo.u32 %word, %stage, {_ROW}, %lane;
    ld.param.b64 %at, [rows];
    mad.wide.u32 %at, %word, 8, %at;
    ld.global.nc.b64 %address, [%at];
    mov.u64 %at, ternq_facts;
    mad.wide.u32 %at, %stage, 16, %at;
    ld.const.v4.u32 {{%word, %awaited, %kind, %unused}}, [%at];
    sub.u32 %task, %task, %word;

    mov.u32 %word, {SHARED};  // every warp writes the same addresses, and so needs no other
    mad.lo.u32 %word, %lane, 8, %word;
    st.shared.b64 [%word], %address;
    bar.warp.sync -1;
{switch}
finish:
    cp.async.wait_all;
    mov.u32 %thread, %tid.x;
    {_first_warp_polls("%thread")}  // a task that found nothing to do must not be counted early
    bar.sync 0;
    setp.eq.u32 %is, %thread, {THREADS - 1};
    ld.param.b64 %at, [counters];
    @%is red.release.gpu.global.add.u32 [%at+{_DONE}], 1;
    bra.uni start;"""


def _first_warp_polls(thread: str) -> str:
    """Unless the task has nothing left to wait for. The votes tell ptxas that lanes branch alike."""
    return f"""{{
    .reg .b32 %polls, %done;
    setp.ge.u32 %is, {thread}, {WARP};
    setp.eq.or.u32 %is, %awaited, 0, %is;
    vote.sync.any.pred %is, %is, -1;
    @%is bra.uni polled;
    ld.param.b64 %at, [counters];
    mov.u32 %polls, {_MOST_POLLS};
poll:
    sub.u32 %polls, %polls, 1;
    setp.eq.u32 %is, %polls, 0;
    @%is trap;
    ld.acquire.gpu.global.u32 %done, [%at+{_DONE}];
    setp.lt.u32 %is, %done, %awaited;
    vote.sync.any.pred %is, %is, -1;
    @%is bra.uni poll;
polled:
    mov.u32 %awaited, 0;
    }}"""


def _switch(launches: Sequence[Launch], first: int, device: Device) -> str:
    if len(launches) == 1:
        return _stage(launches[0], device)
    half = len(launches) // 2
    lower, upper = _switch(launches[:half], first, device), _switch(launches[half:], first + half, device)
    label = f"from_kind{first + half}"
    return f"setp.ge.u32 %is, %kind, {first + half}; @%is bra.uni {label};\n{lower}\n{label}:\n{upper}"


def _stage(launch: Launch, device: Device) -> str:
    """A team of threads stands for each of the task's workgroups, with a barrier and shared memory of its own."""
    code, teams, (width, height, depth) = launch.code, launch.teams(device), launch.grid
    barrier = f"{'%barrier' if teams > 1 else 1}, {code.threads}"
    wait = f"{_first_warp_polls('%member')}\nbar.sync {barrier};"
    names = {"%tid.x": "%member", "%ctaid.x": "%x", "%ctaid.y": "%y", "%ctaid.z": "%z", SHARED: "%shared"}
    sizes = {"%nctaid.x": width, "%nctaid.y": height, "%nctaid.z": depth, "%ntid.x": code.threads}
    names |= {name: str(size) for name, size in sizes.items()}
    constants = (f"st.shared.b32 [{SHARED}+{CONSTANTS_AT + 4 * i}], {word};" for i, word in enumerate(launch.constants))
    return f"""{{  // {code.name}
    .reg .b32 %team, %member, %barrier, %x, %y, %z; .reg .b64 %shared;
    shfl.sync.idx.b32 %team, %thread, 0, 31, -1;  // the same in all lanes
    div.u32 %team, %team, {code.threads};
    setp.ge.u32 %is, %team, {teams};
    {"" if teams > 1 else "mov.u32 %team, 0;"}
    mad.lo.u32 %x, %task, {teams}, %team;
    setp.ge.or.u32 %is, %x, {math.prod(launch.grid)}, %is;
    @%is bra.uni finish;
    div.u32 %y, %x, {width}; rem.u32 %x, %x, {width};
    div.u32 %z, %y, {height}; rem.u32 %y, %y, {height};
    mad.lo.s32 %member, %team, -{code.threads}, %thread;
    add.u32 %barrier, %team, 1;
    mov.u64 %shared, {SHARED};
    mad.wide.u32 %shared, %team, {launch.team_bytes}, %shared;
    add.u64 %shared, %shared, {CONTROL_BYTES};
    {" ".join(constants)}
    {"" if launch.weights else wait}
    {{ {code.inlined(names, barrier, wait if launch.weights else "")} }}
    }}"""
