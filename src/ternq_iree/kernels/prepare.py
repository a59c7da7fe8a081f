"""The dispatch before a matmul: it rotates activations if the weights ask for it, and stages them for the kernel."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from ternq_iree.errors import TernqError
from ternq_iree.kernels.builder import Builder, Kernel
from ternq_iree.kernels.staging import CHUNK, Staging
from ternq_iree.rotation import Rotation

ACTIVATIONS, SIGNS = range(2)


@dataclass(frozen=True)
class Preparation:
    """With a rotation, the second binding holds its signs as float32.

    `inverse` undoes the rotation, for decoded rows of weights: the transform first, then the signs.
    """

    tokens: int | None
    input: str
    staging: Staging
    rotation: Rotation | None = None
    inverse: bool = False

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
        name = f"{verb}_{self.staging.name}_{self.depth}"
        return Kernel(name, 2 if self.rotation else 1, self.tokens, lambda tokens: (width, tokens), body, threads)
