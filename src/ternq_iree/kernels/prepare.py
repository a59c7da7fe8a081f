"""The dispatch before a matmul: it normalizes and rotates activations as asked, and stages them for the kernel."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from ternq_iree.errors import TernqError
from ternq_iree.kernels import elementary
from ternq_iree.kernels.builder import Buffer, Builder, Kernel
from ternq_iree.kernels.sources import Source
from ternq_iree.kernels.staging import CHUNK, Staging
from ternq_iree.kernels.values import F32, Index, Value
from ternq_iree.rotation import Rotation


@dataclass(frozen=True)
class Preparation:
    """After the source's bindings come a norm's gain and a rotation's signs, both as float32.

    `inverse` undoes the rotation, for decoded rows of weights: the transform first, then the signs.
    """

    tokens: int | None
    source: Source
    staging: Staging
    rotation: Rotation | None = None
    inverse: bool = False
    norm_eps: float | None = None

    @property
    def bindings(self) -> int:
        return self.source.bindings + (self.norm_eps is not None) + bool(self.rotation)

    def signs(self, k: Builder) -> Buffer:
        return k.bind(self.bindings - 1, F32, lanes=4)

    def normalizer(self, k: Builder, squares: Callable[[], Value]) -> Callable[[Value, Index], Value]:
        """For activations and their position. `squares` sums the squares of the whole token."""
        if self.norm_eps is None:
            return lambda value, _: value
        gain = k.bind(self.source.bindings, F32, lanes=4)
        factor = elementary.norm_factor(squares(), self.depth, self.norm_eps)
        return lambda value, position: value * factor * gain.load(position, value.type.lanes)

    @property
    def depth(self) -> int:
        return self.staging.depth

    @property
    def rotation_block(self) -> int:
        return self.rotation.block if self.rotation else 1

    def unrotated_position(self, position: Any) -> Any:
        """Where the feature at `position` of the rotated order stands in x: its heads may be grouped."""
        repeats, groups, size = self.rotation.head_axes() if self.rotation else (1, 1, 0)
        if min(repeats, groups) == 1:
            return position
        head = position // size
        return (head % repeats * groups + head // repeats) * size + position % size

    def kernel(self, body: Callable[[Builder], None], width: int = 1, threads: int = 1) -> Kernel:
        """With `width` workgroups for each token."""
        repeats, groups, size = self.rotation.head_axes() if self.rotation else (1, 1, 0)
        if min(repeats, groups) > 1 and size % CHUNK:
            raise TernqError(f"grouped heads need a head size in multiples of {CHUNK}, got {size}")
        verb = "unrotate" if self.inverse else "rotate" if self.rotation else "stage"
        name = f"{self.source.name}{'norm_' * (self.norm_eps is not None)}{verb}_{self.staging.name}_{self.depth}"
        return Kernel(name, self.bindings, self.tokens, lambda tokens: (width, tokens), body, threads)
