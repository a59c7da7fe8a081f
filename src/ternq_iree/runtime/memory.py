"""Host memory that kernels can read in place, and that is known never to change."""

import math
import weakref
from collections.abc import Callable, Hashable
from typing import Any, Generic, TypeVar

import numpy as np

ALIGNMENT = 64
_Copy = TypeVar("_Copy")


class _WeightMemory(np.ndarray):
    """The memory behind packed weights. Nobody writes to it once it is filled, so copies of it stay valid."""


def aligned_empty(shape: tuple[int, ...], dtype: Any = np.int32, for_weights: bool = False) -> np.ndarray:
    size = math.prod(shape) * np.dtype(dtype).itemsize
    raw = np.asarray((_WeightMemory if for_weights else np.ndarray)((size + ALIGNMENT,), np.uint8))
    return raw[-raw.ctypes.data % ALIGNMENT :][:size].view(dtype).reshape(shape)


def weights_in(mapped: memoryview) -> np.ndarray:
    """The bytes of a file that is mapped read-only."""
    return np.asarray(_WeightMemory((len(mapped),), np.uint8, mapped))


def identity_of(array: Any) -> Hashable:
    """Equal for two views of the same memory, as long as both live."""
    if not isinstance(array, np.ndarray):
        return id(array)
    return array.ctypes.data, array.shape, array.strides, array.dtype


def immutable_owner(array: Any) -> Any:
    """What keeps `array`'s contents alive and unchanged: packed weights' memory, or a JAX array. Else None."""
    if not isinstance(array, np.ndarray):
        return array if hasattr(array, "addressable_shards") else None
    owner = array if array.flags.c_contiguous else None
    while isinstance(owner, np.ndarray) and not isinstance(owner, _WeightMemory):
        owner = owner.base
    return owner if isinstance(owner, _WeightMemory) else None


class Residents(Generic[_Copy]):
    """The one device copy of each array that cannot change, kept as long as the array is."""

    def __init__(self, place: Callable[[np.ndarray, bool], _Copy]):
        """`place` also learns whether the array is packed weights' memory, which a CPU can read where it is."""
        self._place = place
        self._copies: dict[Hashable, tuple[_Copy, Any]] = {}

    def get(self, array: Any) -> _Copy | None:
        """None for an array that can change."""
        owner = immutable_owner(array)
        if owner is None:
            return None
        key = id(owner), identity_of(array)
        if key not in self._copies:
            copy = self._place(np.asarray(array), owner is not array)
            self._copies[key] = copy, weakref.ref(owner, lambda _: self._copies.pop(key, None))
        return self._copies[key][0]


def snapshot(array: Any) -> Any:
    """`array` itself if it cannot change, else a copy that cannot."""
    if immutable_owner(array) is not None:
        return array
    copy = aligned_empty(array.shape, array.dtype, for_weights=True)
    copy[...] = array
    return copy
