"""What a matmul kernel is asked to do, and what its families have to answer."""

import abc
import dataclasses
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import ClassVar, Self

from ternq_iree.core.devices import Device
from ternq_iree.core.formats import Format
from ternq_iree.core.layout import TILE_ROWS, Layout, Quad, layout_of
from ternq_iree.core.limits import DEFAULT_GROUP, group_size
from ternq_iree.kernels.lang.builder import Builder, Kernel, when
from ternq_iree.kernels.lang.signature import KernelSignature, present
from ternq_iree.kernels.lang.values import Value, ceil_div
from ternq_iree.kernels.matmul.epilogue import EPILOGUE_SUFFIX, Epilogue
from ternq_iree.kernels.matmul.routes import Routes, run_at
from ternq_iree.kernels.prologue.staging import Staging
from ternq_iree.kernels.schedule import INVARIANT_TOKENS, Schedule


@dataclass(frozen=True)
class Matmul:
    """`x[tokens, depth] @ W[rows, depth].T`. With `experts`, each token meets `picks` matrices of a stack."""

    format: Format
    rows: int
    depth: int
    tokens: int | None  # None where it is known only at run time
    precision: str = "int8"
    input: str = "f32"
    output: str = "f32"
    has_prologue: bool = False  # a GLU, a norm or a rotation makes x, as float32, in the dispatch that stages it
    experts: int = 0
    picks: int = 1
    token_hint: int = 0  # the count to tile for, where `tokens` is None
    residual: bool = False  # float32 of the result's shape is added to it
    largest_group: int = DEFAULT_GROUP
    norm_eps: float | None = None  # where an RMSNorm of float32 is the whole prologue, so that a kernel may take it in
    sorted_by_expert: bool = False  # the kernel reads `Routes` in place of the ids
    gating: str | None = (
        None  # the activation, where a short GLU is the whole prologue, so that a kernel may take it in
    )
    is_shared_expert: bool = False  # a plain matmul among expert matmuls: a stack of one, without ids
    epilogue: Epilogue | None = None  # it comes after any residual, and gives the `output`
    merged_rows: tuple[int, ...] = ()  # of each matrix, where `rows` stands for several while a tiling is chosen

    @property
    def layout(self) -> Layout:
        return layout_of(self.format)

    @property
    def tiles(self) -> int:
        return -(-self.rows // TILE_ROWS)

    @property
    def blocks(self) -> int:
        return self.depth // self.format.block

    @property
    def group(self) -> int:
        return group_size(self.format, self.largest_group)

    @property
    def groups_per_block(self) -> int:
        return self.format.block // self.group

    @property
    def batch(self) -> int:
        """The tokens that share one matrix. For an expert, the mean and a standard deviation of random picks."""
        if self.sorted_by_expert:
            return math.ceil(self.slots_per_expert + math.sqrt(self.slots_per_expert))
        return 1 if self.experts else self.tokens or self.token_hint

    @property
    def slots_per_expert(self) -> float:
        return (self.tokens or self.token_hint) * self.picks / self.experts

    @property
    def takes_slots_singly(self) -> bool:
        """Whether a workgroup has one token, with one of its experts."""
        return bool(self.experts) and not self.sorted_by_expert

    @property
    def term_names(self) -> tuple[str, ...]:
        return self.epilogue.names if self.epilogue else ()

    @property
    def suffix(self) -> str:
        """Of its kernel's name, after the rows."""
        return EPILOGUE_SUFFIX if self.epilogue else ""

    @property
    def has_ids(self) -> bool:
        return bool(self.experts) and not self.is_shared_expert

    @property
    def may_take_in_gating(self) -> bool:
        return self.gating is not None and not self.sorted_by_expert and self.batch <= INVARIANT_TOKENS

    def may_take_in_norm(self, device: Device) -> bool:
        """Not where more than two waves of workgroups would each compute it."""
        return self.norm_eps is not None and self.batch <= INVARIANT_TOKENS and self.tiles <= 18 * device.units

    def is_stage(self, device: Device) -> bool:
        """Whether its kernel may become a part of the resident one."""
        return device.joins_dispatches and self.tokens is not None and self.tokens <= INVARIANT_TOKENS

    @property
    def matrices(self) -> int:
        """How many meet a `batch` each, for judging how busy a device is."""
        return self.experts if self.sorted_by_expert else 1

    @property
    def rounds_activations(self) -> bool:
        return self.precision == "int8" and not self.format.is_float

    def columns(self, most: int) -> int:
        """The tokens in a pass: at most `most`, and spread evenly over the passes."""
        return -(-self.batch // -(-self.batch // most))

    def row_groups(self, tiles: int) -> int:
        """The workgroups along the rows, with so many tiles each. None has rows of two matrices."""
        return sum(ceil_div(rows, tiles * TILE_ROWS) for rows in self.merged_rows or (self.rows,))

    def even_split(self, most: int) -> int:
        """The fewest parts of K that are no longer than `most` parts would be."""
        return -(-self.blocks // -(-self.blocks // most))

    def even_tiles(self, device: Device, most: int) -> int:
        """The row tiles of a workgroup: at most `most`, such that workgroups come in whole waves over a GPU."""
        units = ceil_div(device.units, self.matrices)
        return ceil_div(self.tiles, units * ceil_div(self.tiles, units * most))

    def quads(self, group: int) -> tuple[Quad, ...]:
        return self.layout.quads[group * self.group // 4 : (group + 1) * self.group // 4]

    def fills(self, device: Device, results: int) -> bool:
        """Whether this is a prefill that keeps a GPU busy without splitting K, at that many results to a thread."""
        return self.batch > 32 and self.matrices * self.rows * self.batch // results >= 128 * device.units


@dataclass(frozen=True)
class MatmulSchedule(Schedule[Matmul]):
    op = "matmul"
    way_out = "choose another kernel or tune again"

    # The fields that set the order of a token's float sums, and so may not vary up to INVARIANT_TOKENS.
    ordering_fields: ClassVar[tuple[str, ...]] = ()
    switches: ClassVar[tuple[str, ...]] = ()  # the fields that may be 0
    row_axis: ClassVar[int] = 0  # of the grid

    @classmethod
    @abc.abstractmethod
    def candidates(cls, problem: Matmul, device: Device) -> Iterator[Self]:
        """The tilings worth measuring. They need not fit."""

    @abc.abstractmethod
    def staging(self, problem: Matmul) -> Staging | None:
        """How the kernel wants its activations; None if it reads them as they are."""

    @abc.abstractmethod
    def width(self, problem: Matmul) -> int:
        """The slots of a workgroup."""

    def slot_group(self, k: Builder) -> Value:
        """The workgroup's place along the slots."""
        return k.group_x if self.row_axis else k.group_y

    def routes(self, problem: Matmul) -> Routes:
        return Routes(problem.tokens, problem.picks, problem.experts, self.width(problem))

    def kernel_subgroup(self, device: Device) -> int:
        """The subgroup size that the driver must give the kernel; 0 if it has no choice, or any will do."""
        return 0

    def adapted(self, problem: Matmul) -> Self:
        """This tiling, measured for a neighbouring problem, cut to this one. `ordering_fields` stay."""
        return self

    def refitted(self, problem: Matmul, device: Device) -> Self:
        """This tiling for a problem with smaller groups, a norm or a GLU, which tuning does not tell apart. They take
        more shared memory. `ordering_fields` stay."""
        return self

    def alone(self, problem: Matmul, device: Device) -> Self:
        """Where the problem has one token and a kernel of its own for that, its tiling, with the bits of this one."""
        return self

    def with_glu(self, problems: Sequence[Matmul]) -> Self | None:
        """This tiling of a gate's and an up projection's rows, for a kernel that also applies their GLU, if one can."""
        return None

    def as_stage(self, problem: Matmul, device: Device) -> Self:
        """This tiling within the resident kernel, with the same bits."""
        return self

    def normalizes(self, problem: Matmul) -> bool:
        """Whether the kernel computes the problem's RMSNorm itself, from x before it and the "gain"."""
        return problem.norm_eps is not None and self.staging(problem) is None

    def gates(self, problem: Matmul) -> bool:
        """Whether the kernel computes the problem's GLU itself."""
        return problem.gating is not None and self.staging(problem) is None

    def activation_names(self, problem: Matmul) -> tuple[str, ...]:
        return ("gate", "up") if self.gates(problem) else ("x",)

    @classmethod
    def field_names(cls) -> list[str]:
        return [field.name for field in dataclasses.fields(cls)]

    @property
    def ordering(self) -> tuple[object, ...]:
        """Schedules that agree on this give a token the same bits."""
        return self.family, *(getattr(self, name) for name in self.ordering_fields)

    def kernel(self, problem: Matmul, device: Device) -> Kernel:
        optional = present(ids=problem.has_ids, residual=problem.residual, gain=self.normalizes(problem))
        kernel = Kernel(
            f"{self.family.replace('-', '_')}_{problem.format.name}_{problem.rows}x{problem.depth}{problem.suffix}",
            signature=KernelSignature(
                (*self.activation_names(problem), "codes", "scales", *optional, *problem.term_names)
            ),
            tokens=problem.tokens,
            grid=lambda tokens: self.grid(problem, tokens * problem.picks),
            body=lambda k: self.emit(k, problem),
            threads=self.threads,
            subgroup=self.kernel_subgroup(device),
        )
        return self._over_runs(kernel, problem) if problem.sorted_by_expert else kernel

    def _over_runs(self, kernel: Kernel, problem: Matmul) -> Kernel:
        routes = self.routes(problem)

        def body(k: Builder) -> None:
            with when(run_at(k.bind("ids"), self.slot_group(k)).length >= 1):
                self.emit(k, problem)

        return dataclasses.replace(
            kernel,
            name=f"sorted_{kernel.name}",
            grid=lambda tokens: self.grid(problem, routes.runs(tokens) * routes.width),
            body=body,
        )
