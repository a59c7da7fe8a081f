"""Host memory that kernels can read in place, and that is known never to change."""

import math
from typing import Any

import numpy as np

ALIGNMENT = 64


class _WeightMemory(np.ndarray):
    """The memory behind packed weights. Nobody writes to it once it is filled, so copies of it stay valid."""


def aligned_empty(shape: tuple[int, ...], dtype: Any = np.int32, for_weights: bool = False) -> np.ndarray:
    size = math.prod(shape) * np.dtype(dtype).itemsize
    raw = np.asarray((_WeightMemory if for_weights else np.ndarray)((size + ALIGNMENT,), np.uint8))
    return raw[-raw.ctypes.data % ALIGNMENT :][:size].view(dtype).reshape(shape)


def immutable_owner(array: Any) -> Any:
    """What keeps `array`'s contents alive and unchanged: packed weights' memory, or a JAX array. Else None."""
    if not isinstance(array, np.ndarray):
        return array if hasattr(array, "addressable_shards") else None
    owner = array if array.flags.c_contiguous else None
    while isinstance(owner, np.ndarray) and not isinstance(owner, _WeightMemory):
        owner = owner.base
    return owner if isinstance(owner, _WeightMemory) else None


def snapshot(array: Any) -> Any:
    """`array` itself if it cannot change, else a copy that cannot."""
    if immutable_owner(array) is not None:
        return array
    copy = aligned_empty(array.shape, array.dtype, for_weights=True)
    copy[...] = array
    return copy
