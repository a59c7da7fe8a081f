"""The largest of each row."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ternq_iree.core.definitions import Tensor, require, require_matrix, require_tensor
from ternq_iree.core.errors import TernqError
from ternq_iree.core.limits import MOST_TOP_K
from ternq_iree.jax_ops.nn import arguments
from ternq_iree.jax_ops.nn.definition import Region, define


def top_k(x: Any, k: int) -> tuple[Any, Any]:
    """The `k` largest along the last axis, in order, and their indices. Ties go to the first; NaN is the largest."""
    x = arguments.floats(x, "x")
    most = min(MOST_TOP_K, x.shape[-1] if x.ndim and 0 not in x.shape else 0)
    if not isinstance(k, int | np.integer) or not 1 <= k <= most:
        raise TernqError(f"top_k takes k from 1 to {most} for x of shape {x.shape}, got {k!r}")
    values, ids = _op(x.reshape(-1, x.shape[-1]).astype(jnp.float32), count=int(k))
    return values.reshape(*x.shape[:-1], k).astype(x.dtype), ids.reshape(*x.shape[:-1], k)


def argmax(x: Any) -> Any:
    """As `jnp.argmax(x, -1)`."""
    ids = top_k(x, 1)[1]
    return ids.reshape(ids.shape[:-1])


def _rule(x: Tensor, *, count: int) -> dict[str, Tensor]:
    rows, length = require_matrix(x)
    require_tensor(x, "x", x.shape, "f32")
    require(1 <= count <= min(length, MOST_TOP_K), f"the count must be from 1 to {min(length, MOST_TOP_K)}", count)
    return {"the values": Tensor((rows, count), "f32"), "the ids": Tensor((rows, count), "i32")}


def _kernel(region: Region) -> list[Any]:
    """With the attribute `total_order` it is `lax.top_k`."""
    from ternq_iree.dialect.types import tensor_type
    from ternq_iree.kernels.lang.values import I32
    from ternq_iree.kernels.sieve import CellMaxima, Sieve
    from ternq_iree.kernels.top_k import TopK

    x, total_order = region.outside(region.root.operands[0]), "total_order" in region.root.attributes
    current, operands = TopK(region.tokens, x.type.shape[1], region.setting("count"), True, total_order), {"x": x}
    if (sieve := Sieve(current)).suits(region.device):
        first = CellMaxima(current)
        [maxima] = region.dispatch(first, operands, [tensor_type((current.rows, first.cells), I32.mlir)])
        return region.dispatch(sieve, operands | {"maxima": maxima})
    while (following := current.next_round(region.device)) is not None:
        keys, ids = region.dispatch(current, operands, [tensor_type((current.rows, following.length), I32.mlir)] * 2)
        current, operands = following, {"keys": keys, "ids": ids}
    return region.dispatch(current, operands)


@define("top_k", _rule, _kernel)
def _op(x: Any, *, count: int) -> list[Any]:
    return list(jax.lax.top_k(jnp.where(jnp.isnan(x), jnp.nan, jnp.where(x == 0, 0, x)), count))
