"""A kernel's finished PTX as a stage of the resident kernel. So the two compute the same, and LLVM runs only once."""

import functools
import itertools
import re
from collections.abc import Mapping
from dataclasses import dataclass

from ternq_iree.kernels.isa.cuda_isa import INPUTS_MARK

THREADS, WARP = 512, 32  # of the resident kernel, which leaves a thread 128 registers
# Its shared memory starts with a stage's 16 addresses, the task that was drawn, and 64 push constants.
DRAWN_AT, CONSTANTS_AT, CONTROL_BYTES = 128, 256, 512
ALIGNMENT = 128  # of a team's shared memory
SHARED = "__dynamic_shared_memory__"

_ENTRY = re.compile(r"^\.visible \.entry (\w+)\(.*?^\{$(.*?)^\}$", re.DOTALL | re.MULTILINE)
_MARK = re.compile(rf"{INPUTS_MARK}([ \d]*)")
_PARAMETER = re.compile(r"\[\w+_param_(\d+)(\+\d+)?\]")
_ITS_ADDRESS = re.compile(r"mov\.b64\s+(%\w+), \w+_param_(\d+);")
_LABEL, _BRANCH = re.compile(r"([$\w]+):$"), re.compile(r"(@\S+\s+)?bra\S*\s+([$\w]+);")
_UNSUITED = {
    "it has barriers of its own": r"mbarrier|wgmma|bar\.arrive|bar\.sync\s+[1-9]",
    "it calls a function": r"\bcall\b",
}


def split_module(ptx: str) -> tuple[str, dict[str, str]]:
    """What the kernels share, and each one's body by its name."""
    return _ENTRY.sub("", ptx), dict(_ENTRY.findall(ptx))


@dataclass(frozen=True)
class Code:
    body: str
    name: str
    threads: int
    shared_bytes: int
    is_written: tuple[bool, ...]  # for each buffer

    @functools.cached_property
    def refusal(self) -> str | None:
        """Why it cannot be a stage, if it cannot."""
        if not self.name.startswith("ternq"):
            return "IREE generated it"
        if self.threads > THREADS or self.threads % WARP:
            return f"it has {self.threads} threads, and a stage has whole warps up to {THREADS}"
        return next((reason for reason, sign in _UNSUITED.items() if re.search(sign, self.body)), None)

    @functools.cached_property
    def weights(self) -> tuple[int, ...]:
        """The buffers that it reads whole, and starts on before it needs its inputs."""
        marked = sorted({int(number) for numbers in _MARK.findall(self.body) for number in numbers.split()})
        return tuple(marked) if marked and not self._touches_memory_before_marks() else ()

    def _touches_memory_before_marks(self) -> bool:
        """LLVM takes inputs to be constant, and may move a load of one above the mark. Only weights bypass the L1."""
        lines = [line.strip() for line in self.body.splitlines()]
        labels = {found[1]: number for number, line in enumerate(lines) if (found := _LABEL.match(line))}
        starts, seen = [0], set[int]()
        while starts:
            for number in itertools.takewhile(lambda n: n not in seen, range(starts.pop(), len(lines))):
                seen.add(number)
                if re.match(r"(ld|st|atom|red)\.(?!param|shared|local|.*L1::no_allocate)", lines[number]):
                    return True
                if branch := _BRANCH.match(lines[number]):
                    starts.append(labels[branch[2]])
                if (branch and not branch[1]) or lines[number].startswith((INPUTS_MARK, "ret;")):
                    break
        return False

    def inlined(self, names: Mapping[str, str], barrier: str, at_marks: str) -> str:
        """`names` stand in for special registers and for the shared memory. Parameters are in the control bytes."""

        def place(number: str) -> int:
            constant = int(number) - len(self.is_written)
            return 8 * int(number) if constant < 0 else CONSTANTS_AT + 4 * constant

        body = re.sub(rf"%n?(?:cta|t)id\.[xyz]|{SHARED}", lambda name: names[name[0]], self.body)
        body = _PARAMETER.sub(lambda at: f"[{SHARED}+{place(at[1]) + int(at[2] or 0)}]", body)
        body = _ITS_ADDRESS.sub(
            lambda at: f"mov.b64 {at[1]}, {SHARED}; add.s64 {at[1]}, {at[1]}, {place(at[2])};", body
        )
        body = re.sub(r"ld\.param(::entry)?", "ld.shared", body)
        body = re.sub(r"\bbar\.sync\s+0;", f"bar.sync {barrier};", body)
        body = body.replace("ld.global.nc", "ld.global")  # that cache is only for what no part of a kernel writes
        return _MARK.sub(lambda _: at_marks, re.sub(r"\bret;", "bra finish;", body))
