"""What a matmul kernel is asked to do, and what every kernel family has to answer."""

import abc
import dataclasses
from collections.abc import Iterator
from dataclasses import dataclass
from typing import ClassVar, Self

from ternq_iree.devices import Device
from ternq_iree.formats import Format
from ternq_iree.kernels.builder import Builder, Kernel
from ternq_iree.kernels.decode import group_size
from ternq_iree.kernels.staging import Staging
from ternq_iree.kernels.values import Index, ceil_div
from ternq_iree.layout import TILE_ROWS, Layout, Quad, layout_of
from ternq_iree.limits import DEFAULT_GROUP

INVARIANT_TOKENS = 8  # up to here a token's bits must not depend on its batch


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
    prepared: bool = False  # x is rotated, normalized or gated by the dispatch that stages it, which gives float32
    experts: int = 0
    picks: int = 1
    token_hint: int = 0  # the count to tile for, where `tokens` is None
    residual: bool = False  # float32 of the result's shape is added to it
    largest_group: int = DEFAULT_GROUP
    norm_eps: float | None = None  # where an RMSNorm of float32 is all that prepares x, so that a kernel may take it in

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
        """The tokens that share one matrix."""
        return 1 if self.experts else self.tokens or self.token_hint

    @property
    def rounds_activations(self) -> bool:
        return self.precision == "int8" and not self.format.is_float

    def columns(self, most: int) -> int:
        """The tokens in a pass: at most `most`, and spread evenly over the passes."""
        return -(-self.batch // -(-self.batch // most))

    def even_split(self, most: int) -> int:
        """The fewest parts of K that are no longer than `most` parts would be."""
        return -(-self.blocks // -(-self.blocks // most))

    def even_tiles(self, device: Device, most: int) -> int:
        """The row tiles of a workgroup: at most `most`, such that workgroups come in whole waves over a GPU."""
        return ceil_div(self.tiles, device.units * ceil_div(self.tiles, device.units * most))

    def quads(self, group: int) -> tuple[Quad, ...]:
        return self.layout.quads[group * self.group // 4 : (group + 1) * self.group // 4]

    def fills(self, device: Device, results: int) -> bool:
        """Whether this is a prefill that keeps a GPU busy without splitting K, at that many results to a thread."""
        return self.batch > 32 and self.rows * self.batch // results >= 128 * device.units


@dataclass(frozen=True)
class Schedule(abc.ABC):
    """A kernel family. Its fields are the tiling."""

    family: ClassVar[str]
    summary: ClassVar[str]
    # The fields that set the order of a token's float sums, and so may not vary up to INVARIANT_TOKENS.
    ordering_fields: ClassVar[tuple[str, ...]] = ()
    switches: ClassVar[tuple[str, ...]] = ()  # the fields that may be 0
    row_axis: ClassVar[int] = 0  # of the grid

    @classmethod
    @abc.abstractmethod
    def refusal(cls, problem: Matmul, device: Device) -> str | None:
        """Why the family cannot run this, if it cannot."""

    @classmethod
    def suits(cls, problem: Matmul, device: Device) -> bool:
        """Whether to take the family unasked. Up to INVARIANT_TOKENS, this must not depend on the batch."""
        return True

    @classmethod
    @abc.abstractmethod
    def default(cls, problem: Matmul, device: Device) -> Self:
        """A good tiling, without measuring."""

    @classmethod
    @abc.abstractmethod
    def candidates(cls, problem: Matmul, device: Device) -> Iterator[Self]:
        """The tilings worth measuring. They need not fit."""

    @abc.abstractmethod
    def staging(self, problem: Matmul) -> Staging | None:
        """How the kernel wants its activations; None if it reads them as they are."""

    @abc.abstractmethod
    def grid(self, problem: Matmul, slots: Index) -> tuple[Index, Index]:
        """The workgroups for `slots` rows of results."""

    @abc.abstractmethod
    def emit(self, k: Builder, problem: Matmul) -> None: ...

    @property
    def threads(self) -> int:
        return 1

    def kernel_subgroup(self, device: Device) -> int:
        """The subgroup size that the driver must give the kernel; 0 if it has no choice, or any will do."""
        return 0

    def shared_bytes(self, problem: Matmul) -> int:
        return 0

    def misfit(self, problem: Matmul, device: Device) -> str | None:
        """Why this tiling cannot run, if it cannot."""
        if not device.is_cpu and self.threads > device.max_threads:
            return f"it takes {self.threads} threads and {device.arch} has {device.max_threads}"
        if self.shared_bytes(problem) > device.shared_bytes:
            return f"it takes {self.shared_bytes(problem)} bytes of shared memory of {device.shared_bytes}"
        return None

    def adapted(self, problem: Matmul) -> Self:
        """This tiling, measured for a neighbouring problem, cut to this one. `ordering_fields` stay."""
        return self

    def refitted(self, problem: Matmul, device: Device) -> Self:
        """This tiling for a problem with smaller groups or a norm, which tuning does not tell apart. They take more
        shared memory. `ordering_fields` stay."""
        return self

    def normalizes(self, problem: Matmul) -> bool:
        """Whether the kernel computes the problem's RMSNorm itself, from x before it and the gain as its last input."""
        return problem.norm_eps is not None and self.staging(problem) is None

    @classmethod
    def field_names(cls) -> list[str]:
        return [field.name for field in dataclasses.fields(cls)]

    @property
    def ordering(self) -> tuple[object, ...]:
        """Schedules that agree on this give a token the same bits."""
        return self.family, *(getattr(self, name) for name in self.ordering_fields)

    @property
    def tiling(self) -> dict[str, int]:
        return dataclasses.asdict(self)

    def kernel(self, problem: Matmul, device: Device) -> Kernel:
        return Kernel(
            f"{self.family.replace('-', '_')}_{problem.format.name}_{problem.rows}x{problem.depth}",
            inputs=3 + bool(problem.experts or problem.residual) + self.normalizes(problem),
            tokens=problem.tokens,
            grid=lambda tokens: self.grid(problem, tokens * problem.picks),
            body=lambda k: self.emit(k, problem),
            threads=self.threads,
            subgroup=self.kernel_subgroup(device),
        )
