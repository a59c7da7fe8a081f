"""The dispatch before a matmul: it normalizes and rotates activations as asked, and stages them for the kernel."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from ternq_iree.core.errors import TernqError
from ternq_iree.core.rotation import Rotation
from ternq_iree.kernels.lang import elementary
from ternq_iree.kernels.lang.builder import Buffer, Builder, Kernel, when
from ternq_iree.kernels.lang.signature import KernelSignature, numbered, present
from ternq_iree.kernels.lang.values import F32, Index, Value
from ternq_iree.kernels.prologue import thin
from ternq_iree.kernels.prologue.sources import Source
from ternq_iree.kernels.prologue.staging import CHUNK, Staging


@dataclass(frozen=True)
class Prologue:
    """A norm's "gain" and a rotation's "signs" are float32.

    `inverse` undoes the rotation, for unpacked rows of weights: the transform first, then the signs.
    """

    tokens: int | None
    source: Source
    staging: Staging
    rotation: Rotation | None = None
    inverse: bool = False
    norm_eps: float | None = None
    thin_matmuls: tuple[thin.ThinMatmul, ...] = ()  # of the norm's result, before any rotation

    @property
    def signature(self) -> KernelSignature:
        inputs = self.source.inputs + present(gain=self.norm_eps is not None, signs=self.rotation)
        weights, products = (numbered(name, len(self.thin_matmuls)) for name in ("weights", "product"))
        return KernelSignature(inputs + weights, (*products, "result"))

    def signs(self, k: Builder) -> Buffer:
        return k.bind("signs", F32, lanes=4)

    def gain(self, k: Builder) -> Buffer:
        return k.bind("gain", F32, lanes=4)

    def normalizer(self, k: Builder, squares: Callable[[], Value]) -> Callable[[Value, Index], Value]:
        """For activations and their position. `squares` sums the squares of the whole token."""
        if self.norm_eps is None:
            return lambda value, _: value
        gain = self.gain(k)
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
        if self.thin_matmuls:
            name += f"_and_{'_'.join(str(matmul.rows) for matmul in self.thin_matmuls)}"
            body = functools.partial(self._with_thin_matmuls, body, width)
            width += sum(matmul.workgroups for matmul in self.thin_matmuls)
        return Kernel(name, self.signature, self.tokens, lambda tokens: (width, tokens), body, threads)

    def _with_thin_matmuls(self, body: Callable[[Builder], None], width: int, k: Builder) -> None:
        assert self.norm_eps is not None
        with when(k.group_x < width):
            body(k)
        thin.emit(k, self.thin_matmuls, width, self.source, self.norm_eps)
