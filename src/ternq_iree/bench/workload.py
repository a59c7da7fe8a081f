"""Random operands for timing one matmul, in enough copies that no cache holds the weights."""

import functools
import os
import platform
from dataclasses import dataclass

import jax
import numpy as np
from numpy.typing import ArrayLike

from ternq_iree import codec
from ternq_iree.array import QuantizedArray, from_bytes
from ternq_iree.formats import Format, Scale
from ternq_iree.runtime.memory import aligned_empty

_LEAST_ROTATION_BYTES = 160_000_000  # three times an H100's L2
_SC_LEVEL3_CACHE_SIZE = 194  # glibc's
_MOST_COPIES = 96
_CHECKED_ROWS = 1024


def random_weights(fmt: Format, rows: int, depth: int) -> QuantizedArray:
    """Codes as a packer emits them, with scales near 0.02."""
    rng, count = np.random.default_rng(0), rows * depth // fmt.block
    distinct = min(count, 1 << 16)  # packing is slow, and drawing from this many blocks is as good for timing
    if fmt.is_float:
        blocks = (rng.standard_normal((distinct, fmt.block)) / 50).astype(codec.FLOAT_DTYPES[fmt.name]).view(np.uint8)
    else:
        codes = rng.integers(0, 3 if fmt.radix == 4 else fmt.radix, (distinct, len(fmt.planes), fmt.block), np.uint8)
        scales = rng.uniform(0.01, 0.03, codes.shape[:2]) if fmt.scale is Scale.BLOCK else None
        blocks = codec.pack_blocks(fmt, codes, scales)
    trailer = np.array([0.02, *[0] * 7], np.float32).view(np.uint8)[: fmt.trailer_bytes]
    return from_bytes(np.append(blocks[rng.integers(0, distinct, count)], trailer), fmt.name, (rows, depth))


def relative_error(actual: ArrayLike, expected: np.ndarray) -> float:
    return float(np.linalg.norm(np.asarray(actual) - expected) / np.linalg.norm(expected))


@dataclass(frozen=True, eq=False)
class Workload:
    weights: QuantizedArray
    on_gpu: bool

    @property
    def _rotation_bytes(self) -> int:
        asks_system = not self.on_gpu and platform.libc_ver()[0] == "glibc"
        return max(_LEAST_ROTATION_BYTES, 2 * os.sysconf(_SC_LEVEL3_CACHE_SIZE) if asks_system else 0)

    @functools.cached_property
    def copy_count(self) -> int:
        return min(max(2, -(-self._rotation_bytes // self.weights.nbytes)), _MOST_COPIES)

    @property
    def fits_in_cache(self) -> bool:
        return self.copy_count * self.weights.nbytes < self._rotation_bytes

    @functools.cached_property
    def copies(self) -> list[QuantizedArray]:
        def copy(leaf: np.ndarray) -> np.ndarray:
            fresh = aligned_empty(leaf.shape, for_weights=True)
            fresh[...] = leaf
            return fresh

        return [jax.tree.map(copy, self.weights) for _ in range(self.copy_count)]

    def chain_length(self, tokens: int) -> int:
        """The matmuls in one timed call. A GPU needs dozens of short ones to hide the cost of the call."""
        if tokens > 64:  # bound by arithmetic, and too slow to go through a server's L3 twice
            return min(self.copy_count, max(2, -(-_LEAST_ROTATION_BYTES // self.weights.nbytes)))
        return self.copy_count * (-(-48 // self.copy_count) if self.on_gpu else 1)

    def activations(self, tokens: int) -> np.ndarray:
        return np.random.default_rng(1).standard_normal((tokens, self.weights.shape[1]), np.float32)

    def error(self, y: np.ndarray) -> float:
        """Relative to a float64 product of the unrounded activations, over rows spread through the matrix."""
        rows, dense = self._checked
        expected = self.activations(len(y)).astype(np.float64) @ dense.T
        return relative_error(y[:, rows], expected)

    @functools.cached_property
    def _checked(self) -> tuple[np.ndarray, np.ndarray]:
        rows = np.unique(np.linspace(0, self.weights.shape[0] - 1, _CHECKED_ROWS).astype(int))
        return rows, np.asarray(self.weights)[rows].astype(np.float64)
