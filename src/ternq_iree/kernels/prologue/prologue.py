"""The dispatch before a matmul: it normalizes and rotates activations as asked, and stages them for the kernel."""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from ternq_iree.core.devices import Device
from ternq_iree.core.errors import TernqError
from ternq_iree.core.rotation import Rotation
from ternq_iree.kernels.lang import elementary
from ternq_iree.kernels.lang.builder import Buffer, Builder, Kernel, when
from ternq_iree.kernels.lang.signature import KernelSignature, numbered, present
from ternq_iree.kernels.lang.values import F32, I32, Index, Value
from ternq_iree.kernels.prologue import thin
from ternq_iree.kernels.prologue.sources import Source
from ternq_iree.kernels.prologue.staging import CHUNK, Staging


@dataclass(frozen=True)
class Prologue:
    """A norm's "gain" is float32.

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
    def inputs(self) -> tuple[str, ...]:
        return self.source.inputs + present(gain=self.norm_eps is not None, signs=self.rotation)

    def signs(self, k: Builder) -> Buffer:
        return k.bind("signs", F32 if k.device.is_cpu else I32)

    def stored_signs(self, device: Device) -> np.ndarray:
        """float32 for a CPU. A GPU has a set bit for each minus, from a word's highest bit down."""
        assert self.rotation is not None
        if device.is_cpu:
            return self.rotation.sign_vector
        minus = np.pad(self.rotation.sign_vector < 0, (0, -self.depth % 32))
        return np.packbits(minus).view(">i4").astype(np.int32)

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
        kernel = Kernel(name, KernelSignature(self.inputs), self.tokens, lambda tokens: (width, tokens), body, threads)
        return self._with_thin_matmuls(kernel)

    def _with_thin_matmuls(self, kernel: Kernel) -> Kernel:
        """In workgroups before the kernel's own. Their results come first too."""
        if not (matmuls := self.thin_matmuls):
            return kernel
        count, signature = sum(matmul.workgroups for matmul in matmuls), kernel.signature

        def body(k: Builder) -> None:
            assert self.norm_eps is not None
            with when(k.group_x >= count):
                kernel.body(k.part({}, k.group_x - count, k.group_y))
            thin.emit(k, matmuls, self.source, self.norm_eps)

        weights, products = (numbered(name, len(matmuls)) for name in ("weights", "product"))
        return dataclasses.replace(
            kernel,
            name=f"{kernel.name}_and_{'_'.join(str(matmul.rows) for matmul in matmuls)}",
            signature=KernelSignature(signature.inputs + weights, products + signature.results),
            grid=lambda tokens: (kernel.grid(tokens)[0] + count, tokens),
            body=body,
        )
