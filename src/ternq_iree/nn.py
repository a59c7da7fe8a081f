"""What a decoder needs around its matmuls.

Inside `compile` these have kernels of their own, and fuse with each other and with `matmul`. Elsewhere they are plain
JAX. Sums are float32. Heads are `[tokens, heads, size]`, with a size of 64, 128 or 256.
"""

import functools
import math
from typing import Any

import jax.numpy as jnp
import numpy as np

from ternq_iree.errors import TernqError
from ternq_iree.frontend import nn_primitives
from ternq_iree.frontend.ops import as_array, checked_float
from ternq_iree.limits import HEAD_SIZES, MOST_TOP_K, NORM_MULTIPLE, PAIRS_MULTIPLE
from ternq_iree.runtime.memory import snapshot

__all__ = ["argmax", "attention", "rms_norm", "rope", "top_k", "update_cache"]


def rms_norm(x: Any, gain: Any, eps: float = 1e-6) -> Any:
    """`x / sqrt(mean(x**2) + eps) * gain`, along the last axis, in the dtype of `x`."""
    x, gain = _floats(x, "x"), _floats(gain, "gain")
    if x.ndim == 0 or gain.shape != x.shape[-1:] or not gain.size or gain.size % NORM_MULTIPLE:
        raise TernqError(
            f"rms_norm needs x[..., K] and gain[K], K a multiple of {NORM_MULTIPLE}; got {x.shape} and {gain.shape}"
        )
    if 0 in x.shape:
        return x
    [y] = nn_primitives.rms_norm(x.reshape(-1, gain.size), gain.astype(jnp.float32), eps=_number(eps, "eps"))
    return y.reshape(x.shape).astype(x.dtype)


def rope(x: Any, positions: Any, frequencies: Any = 10000.0, *, scale: float = 1.0, interleaved: bool = False) -> Any:
    """Turns each pair of features by its token's position times the pair's frequency, and multiplies it by `scale`.

    `positions` has one integer for each token, or is the first token's. `frequencies` is the usual base, or a NumPy
    array of radians for each of the first n pairs. Pair j is the features `(j, j + n)`, or `(2j, 2j + 1)` if
    `interleaved`.
    """
    x, positions = _heads(x, "x"), _integers(positions, "positions")
    if positions.shape not in ((), x.shape[:1]):
        raise TernqError(f"rope needs one position, or one for each of {x.shape[0]} tokens, got {positions.shape}")
    try:
        radians = np.asarray(frequencies, np.float64)
    except (TypeError, ValueError) as error:
        raise TernqError(f"rope's frequencies must be known numbers, and not traced: {error}") from None
    size = x.shape[-1]
    if radians.ndim == 0 and radians > 0:
        radians = radians ** (np.arange(0, size, 2) / -size)
    if radians.ndim != 1 or len(radians) not in range(PAIRS_MULTIPLE, size // 2 + 1, PAIRS_MULTIPLE):
        raise TernqError(
            f"rope needs a positive base, or up to {size // 2} frequencies in multiples of {PAIRS_MULTIPLE}; "
            f"got {frequencies!r:.60} of shape {radians.shape}"
        )
    if not np.isfinite(radians).all():
        raise TernqError(f"rope's frequencies must be finite, got {frequencies!r:.60}")
    steps = _steps(tuple(radians), size, bool(interleaved))
    settings = {"pairs": len(radians), "interleaved": bool(interleaved), "scale": _number(scale, "scale")}
    return nn_primitives.rope(x.astype(jnp.float32), positions, steps, **settings)[0].astype(x.dtype)


def update_cache(cache: Any, keys: Any, values: Any, position: Any) -> Any:
    """`cache`, float16 `[2, key heads, context, size]`, with these tokens' keys and values from `position` on.

    Tokens past the end are left out. Donate the cache, and `compile` updates it in place.
    """
    keys, values = _heads(keys, "keys"), _heads(values, "values")
    cache = _cache(cache, keys)
    if keys.shape != values.shape or keys.shape[1] != cache.shape[1]:
        raise TernqError(
            f"a cache of {cache.shape[1]} heads needs keys and values with as many, got {keys.shape} and {values.shape}"
        )
    return nn_primitives.update_cache(keys.astype(jnp.float32), values.astype(jnp.float32), _position(position), cache)[
        0
    ]


def attention(queries: Any, cache: Any, position: Any, *, scale: float | None = None) -> Any:
    """Causal attention: token t sees the cache up to `position + t`. Neighbouring query heads share a key head.

    `scale` multiplies the scores, and is `size ** -0.5` by default. The result has the queries' shape and dtype.
    """
    queries = _heads(queries, "queries")
    cache, (_, heads, size) = _cache(cache, queries), queries.shape
    if heads % cache.shape[1]:
        raise TernqError(f"{heads} query heads cannot share {cache.shape[1]} key heads evenly")
    scale = size**-0.5 if scale is None else _number(scale, "scale")
    [result] = nn_primitives.attention(queries.astype(jnp.float32), cache, _position(position), scale=scale)
    return result.astype(queries.dtype)


def top_k(x: Any, k: int) -> tuple[Any, Any]:
    """The `k` largest along the last axis, in order, and their indices. Ties go to the first; NaN is the largest."""
    x = _floats(x, "x")
    most = min(MOST_TOP_K, x.shape[-1] if x.ndim and 0 not in x.shape else 0)
    if not isinstance(k, int | np.integer) or not 1 <= k <= most:
        raise TernqError(f"top_k takes k from 1 to {most} for x of shape {x.shape}, got {k!r}")
    values, ids = nn_primitives.top_k(x.reshape(-1, x.shape[-1]).astype(jnp.float32), count=int(k))
    return values.reshape(*x.shape[:-1], k).astype(x.dtype), ids.reshape(*x.shape[:-1], k)


def argmax(x: Any) -> Any:
    """As `jnp.argmax(x, -1)`."""
    ids = top_k(x, 1)[1]
    return ids.reshape(ids.shape[:-1])


@functools.lru_cache(64)
def _steps(radians: tuple[float, ...], size: int, interleaved: bool) -> np.ndarray:
    """The same array each time, so that all layers share one parameter."""
    turns = np.rint(np.array(radians) / math.tau % 1 * 2**32).astype(np.int64)
    both = np.stack([-turns, turns], int(interleaved)).reshape(-1)
    return snapshot(np.pad(both, (0, size - len(both))).astype(np.int32))


def _floats(value: Any, role: str) -> Any:
    array = as_array(value, role)
    checked_float(array.dtype, role)
    return array


def _integers(value: Any, role: str) -> Any:
    array = as_array(value, role)
    if not jnp.issubdtype(array.dtype, jnp.integer):
        raise TernqError(f"{role} must be of integers, got {array.dtype}; cast it")
    return array.astype(jnp.int32)


def _position(value: Any) -> Any:
    position = _integers(value, "position")
    if position.ndim or (isinstance(value, int) and value < 0):
        raise TernqError(f"position is the first token's, one integer from 0 on; got {value!r:.60}")
    return position


def _number(value: Any, role: str) -> float:
    if not isinstance(value, int | float | np.number) or not math.isfinite(value):
        raise TernqError(f"{role} must be a finite number, and not traced; got {value!r}")
    return float(value)


def _heads(value: Any, role: str) -> Any:
    x = _floats(value, role)
    if x.ndim != 3 or x.shape[2] not in HEAD_SIZES or 0 in x.shape:
        raise TernqError(f"{role} must be [tokens, heads, size] with a size in {HEAD_SIZES}, got {x.shape}")
    return x


def _cache(value: Any, heads: Any) -> Any:
    cache, size = as_array(value, "cache"), heads.shape[2]
    if cache.dtype != jnp.float16 or cache.ndim != 4 or cache.shape[::3] != (2, size) or 0 in cache.shape:
        raise TernqError(f"a cache is float16 [2, key heads, context, {size}], got {cache.dtype} {list(cache.shape)}")
    return cache
