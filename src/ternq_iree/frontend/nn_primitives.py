"""The primitives behind `tq.nn`. Each is defined by plain JAX, which XLA compiles well and can differentiate.

Only for IREE do they lower to custom calls, which become ternq ops with kernels of their own.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir


def _op(definition: Callable[..., Any]) -> Callable[..., Any]:
    """`definition` takes arrays, then settings by keyword, and gives a list of arrays."""
    primitive = Primitive(f"ternq_{definition.__name__}")
    primitive.multiple_results = True

    def lower(context: Any, *operands: Any, **settings: Any) -> Any:
        fields = {name: np.float32(value) if type(value) is float else value for name, value in settings.items()}
        return jax.ffi.ffi_lowering(f"ternq.{definition.__name__}")(context, *operands, **fields)

    def with_tangents(primals: Sequence[Any], tangents: Sequence[Any], **settings: Any) -> Any:
        return jax.jvp(
            functools.partial(definition, **settings), list(primals), list(map(ad.instantiate_zeros, tangents))
        )

    def batch(operands: Sequence[Any], axes: Sequence[int | None], **settings: Any) -> Any:
        results = jax.vmap(functools.partial(definition, **settings), tuple(axes))(*operands)
        return results, [0] * len(results)

    @primitive.def_abstract_eval
    def abstract(*operands: Any, **settings: Any) -> Any:
        return jax.make_jaxpr(functools.partial(definition, **settings))(*operands).out_avals

    primitive.def_impl(definition)
    mlir.register_lowering(primitive, lower)
    for platform in ("cpu", "cuda", "rocm", "tpu"):
        mlir.register_lowering(primitive, mlir.lower_fun(definition), platform)
    ad.primitive_jvps[primitive] = with_tangents
    batching.primitive_batchers[primitive] = batch
    return primitive.bind


@_op
def rms_norm(x: Any, gain: Any, *, eps: float) -> list[Any]:
    x = x.astype(jnp.float32)
    return [x * jax.lax.rsqrt((x * x).mean(-1, keepdims=True) + eps) * gain]


@_op
def rope(x: Any, positions: Any, steps: Any, *, pairs: int, interleaved: bool, scale: float) -> list[Any]:
    """`steps` is each feature's angle for one position, where 2**32 is a turn, so that products wrap exactly."""
    positions = positions if positions.ndim else positions + jnp.arange(x.shape[0], dtype=jnp.int32)
    angles = (positions[:, None, None] * steps).astype(jnp.float32) * np.float32(math.tau / 2**32)
    features = np.arange(x.shape[-1])
    partners = features ^ 1 if interleaved else (features + pairs) % (2 * pairs)
    return [jnp.where(features < 2 * pairs, (x * jnp.cos(angles) + x[..., partners] * jnp.sin(angles)) * scale, x)]


@_op
def update_cache(keys: Any, values: Any, position: Any, cache: Any) -> list[Any]:
    rows = jnp.stack([keys, values]).swapaxes(1, 2).astype(cache.dtype)
    places = position + jnp.arange(keys.shape[0], dtype=jnp.int32)
    return [jnp.asarray(cache).at[:, :, places].set(rows, mode="drop", wrap_negative_indices=False)]


@_op
def attention(queries: Any, cache: Any, position: Any, *, scale: float) -> list[Any]:
    (tokens, _, size), (_, key_heads, context, _) = queries.shape, cache.shape
    visible = jnp.arange(context) <= position + jnp.arange(tokens)[:, None]
    keys, values = jnp.where(visible[-1][:, None], cache, 0).astype(jnp.float32)
    scores = jnp.einsum("thgd,hpd->hgtp", queries.reshape(tokens, key_heads, -1, size), keys, precision="highest")
    weights = jax.nn.softmax(jnp.where(visible, scores * scale, -jnp.inf))
    return [jnp.einsum("hgtp,hpd->thgd", weights, values, precision="highest").reshape(queries.shape)]


@_op
def top_k(x: Any, *, count: int) -> list[Any]:
    return list(jax.lax.top_k(jnp.where(jnp.isnan(x), jnp.nan, jnp.where(x == 0, 0, x)), count))
