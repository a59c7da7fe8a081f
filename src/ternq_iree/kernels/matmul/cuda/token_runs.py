"""One token's activations, as `one_token.py` multiplies them: rounded, and in bit planes in shared memory."""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

from ternq_iree.kernels.isa import cuda_isa, gpu_isa
from ternq_iree.kernels.lang import floats
from ternq_iree.kernels.lang.builder import Buffer, Builder, when
from ternq_iree.kernels.lang.fragment import Fragment
from ternq_iree.kernels.lang.values import (
    F32,
    I32,
    I64,
    Index,
    Value,
    as_value,
    ceil_div,
    constant,
    fma,
    from_lanes,
    maximum,
    minimum,
    select,
)
from ternq_iree.kernels.matmul.cuda.activations import TOKEN_SHARES
from ternq_iree.kernels.matmul.cuda.bit_planes import transposed
from ternq_iree.kernels.matmul.cuda.fragments import WARP, encoding_of
from ternq_iree.kernels.matmul.problem import Matmul
from ternq_iree.kernels.prologue.sources import Glu
from ternq_iree.kernels.prologue.staging import CHUNK, Fragments
from ternq_iree.kernels.tiles.unpack import EACH_BYTE

RUN = 4 * WARP  # activations that a warp takes at once, a quad to a lane
_RUNS_AT_ONCE = 10  # whose floats are in registers together
# A run in shared memory: each lane's bits, each group's scale and seed, and for a norm each lane's squares.
_FACTS, _SQUARES, _RUN_WORDS = WARP, WARP + 4, 2 * WARP + 4


class InTurn(Buffer):
    """Words from an address on, whose loads start in the order of the code. A constant in an index stays one there."""

    def __init__(self, start: Value, is_read_once: bool = False):
        self._start, self._is_read_once = start, is_read_once

    def address(self, at: Index = 0) -> Value:
        at = as_value(at)
        return self._start + at.base.to(I64, signed=False) * 4 + 4 * at.addend

    def load(self, at: Index, lanes: int = 0) -> Value:
        words = cuda_isa.load_in_turn(self.address(at), max(lanes, 1), self._is_read_once)
        return from_lanes(words) if lanes else words[0]


class Group(NamedTuple):
    step: int  # along the share's blocks
    number: int  # in its block


class Share:
    """A part of K: every so many blocks. Those past the end repeat the last, and are left out of the sums."""

    def __init__(self, problem: Matmul, part: Value, parts: int):
        self._problem, self.part, self._parts = problem, part, parts
        self.steps, count = ceil_div(problem.blocks, parts), RUN // problem.group
        groups = [Group(step, number) for step in range(self.steps) for number in range(problem.groups_per_block)]
        self.runs = [groups[first : first + count] for first in range(0, len(groups), count)]

    def block(self, step: int, further: Value | None = None) -> Value:
        """`further` is 0 or 1, and takes a lane to the next step."""
        block = self.part + step * self._parts + (0 if further is None else further * self._parts)
        return block if self.has(step + (further is not None)) is True else minimum(block, self._problem.blocks - 1)

    def has(self, step: int) -> Value | bool:
        left = self._problem.blocks - step * self._parts
        return left >= self._parts or self.part < max(left, 0)


def shared_words(problem: Matmul, parts: int) -> int:
    return parts * ceil_div(ceil_div(problem.blocks, parts) * problem.format.block, RUN) * _RUN_WORDS


class TokenRuns:
    """Those of a warp's share. It prepares them all while its first weights are on their way."""

    def __init__(self, k: Builder, problem: Matmul, share: Share, shared: Buffer):
        self._k, self._problem, self._share, self._lane = k, problem, share, k.thread % WARP
        self._shared, self._start = shared, share.part * (len(share.runs) * _RUN_WORDS)
        self._lanes = problem.group // 4  # that hold a group
        self._side: Index = self._lane // self._lanes if self._lanes < WARP else 0  # the lane's group in a run

    def prepare(self, token: Index, is_fused: bool, when_loading: Callable[[], None]) -> None:
        """It calls back once its first loads have started."""
        for first in range(0, len(self._share.runs), _RUNS_AT_ONCE):
            runs = range(first, min(first + _RUNS_AT_ONCE, len(self._share.runs)))
            loaded = [(self._load_floats if is_fused else self._load_rounded)(token, run) for run in runs]
            if not first:
                when_loading()
            for run, (quad, scale) in zip(runs, self._rounded(runs, loaded) if is_fused else loaded, strict=True):
                self._store(run, quad, scale.bitcast(F32))

    def read(self, run: int) -> tuple[Value, list[Value], list[Value]]:
        """The lane's bits as `transposed` gives them, and for each group its sums' factor and what they start from."""
        at = self._at(run)
        facts = self._shared.load(at + _FACTS, 4).lanes()
        return self._shared.load(at + self._lane), [scale.bitcast(F32) for scale in facts[::2]], facts[1::2]

    def squares(self) -> Value:
        """Of the share, for a norm, in the order of `RawActivations`."""
        total = constant(0, F32)
        for number, run in enumerate(self._share.runs):
            for side, group in enumerate(run):
                at = self._at(number) + self._lane % 4 + (_SQUARES + side * self._lanes)
                total = select(self._share.has(group.step), total + self._shared.load(at).bitcast(F32), total)
        return Fragment(TOKEN_SHARES, [total]).reduce_rows(self._k.device, Value.__add__)[0]

    def _at(self, run: int) -> Value:
        return self._start + run * _RUN_WORDS

    def _group(self, run: int) -> Value:
        """The lane's, along K."""
        groups, per_block = self._share.runs[run], self._problem.groups_per_block
        if per_block > 1 or self._lanes == WARP:
            return self._share.block(groups[0].step) * per_block + groups[0].number + self._side
        return self._share.block(groups[0].step, as_value(self._side))

    def _input(self, name: str) -> InTurn:
        return InTurn(self._k.bind(name).address())

    def _load_rounded(self, token: Index, run: int) -> Sequence[Value]:
        """The lane's quad, and its scale."""
        staging, x = Fragments(self._problem.depth, self._problem.group), self._input("x")
        column = token % Fragments.TOKENS
        record = staging.record(self._k.tokens, token, self._group(run))
        quad = x.load(record + self._lane % self._lanes // 4 * WARP + column * 4 + self._lane % 4)
        return quad, x.load(record + staging.scale_offset + column)

    def _load_floats(self, token: Index, run: int) -> Sequence[Value]:
        """The words of the lane's quad, and of any gain's or gate's."""
        problem, quad = self._problem, self._group(run) * self._lanes + self._lane % self._lanes
        words = 4 if problem.has_prologue or problem.input == "f32" else 2
        names = ("up", "gate") if problem.gating else ("x",) if problem.norm_eps is None else ("x", "gain")
        starts = (0 if name == "gain" else token * (problem.depth // 4) for name in names)
        return [
            self._input(name).load((quad + start) * words, words) for name, start in zip(names, starts, strict=True)
        ]

    def _floats(self, run: int, loaded: Sequence[Value]) -> list[Value]:
        device, problem = self._k.device, self._problem
        if loaded[0].type.lanes == 2:
            return [
                floats.widen(device, word >> shift, problem.input) for word in loaded[0].lanes() for shift in (0, 16)
            ]
        quad, *other = (words.bitcast(F32).lanes() for words in loaded)
        if problem.gating:
            return list(map(functools.partial(Glu(problem.gating).apply, device), other[0], quad))
        if problem.norm_eps is None:
            return quad
        total = functools.reduce(lambda total, v: fma(v, v, total), quad, constant(0, F32))
        for level in range((problem.group // CHUNK).bit_length() - 1):
            total += gpu_isa.from_other_lane(device, total, 4 << level)
        self._shared.store(self._at(run) + self._lane + _SQUARES, total.bitcast(I32))
        return list(map(Value.__mul__, quad, other[0]))

    def _rounded(self, runs: range, loaded: Sequence[Sequence[Value]]) -> list[Sequence[Value]]:
        """As `RawActivations` rounds, to the bit. Each lane divides for another group, so there is one division."""
        device, within = self._k.device, self._lane % self._lanes
        quads, peaks = list(map(self._floats, runs, loaded)), constant(0, I32)
        for number, quad in enumerate(quads):
            peak = functools.reduce(cuda_isa.larger_magnitude, quad).bitcast(I32)
            for level in range(self._lanes.bit_length() - 1):
                peak = maximum(peak, gpu_isa.from_other_lane(device, peak, 1 << level))
            peaks = select(within.equals(number), peak, peaks)
        scaling, rounded = floats.int8_scaling(device, peaks), list[Sequence[Value]]()
        for number, quad in enumerate(quads):
            factor, scale = (cuda_isa.from_lane(each.bitcast(I32), self._lane - within + number) for each in scaling)
            codes = [floats.round_to_bytes(device, value * factor.bitcast(F32)) for value in quad]
            rounded.append((gpu_isa.pack_bytes(device, codes), scale))
        return rounded

    def _store(self, run: int, quad: Value, scale: Value) -> None:
        """Sums start at MAGIC_BITS, so that they read as floats, less the zero's share. Half a word holds that."""
        device, gain, bias = self._k.device, encoding_of(self._problem.format, centred=False).gain, 0x8000
        lowered = gpu_isa.dot4(device, quad, constant(0xFF * EACH_BYTE, I32), constant(bias // self._lanes, I32))
        seed = (cuda_isa.warp_sum(lowered << self._side * 16) >> self._side * 16 & 0xFFFF) + (floats.MAGIC_BITS - bias)
        self._shared.store(self._at(run) + self._lane, transposed(device, self._lane, quad))
        with when((self._lane % self._lanes).equals(0)):
            facts = from_lanes([(scale * (1 / gain)).bitcast(I32), seed])
            self._shared.store(self._at(run) + self._side * 2 + _FACTS, facts)
