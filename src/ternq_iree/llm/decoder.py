"""A decoder in plain JAX. To write a model of your own, copy this file."""

import functools
from typing import Any

import jax
import jax.numpy as jnp

import ternq_iree as tq
from ternq_iree.llm.architectures import Config, Weights

_ACTIVATIONS = {"silu": jax.nn.silu, "relu2": lambda x: jnp.square(jax.nn.relu(x))}


def forward(config: Config, weights: Weights, tokens: Any, position: Any, caches: list[Any]) -> tuple[Any, list[Any]]:
    """The logits of `tokens`, which start at `position`, and each layer's cache with those tokens in it."""
    x, updated = tq.take(weights.embedding, tokens), []
    for layer, cache in zip(weights.layers, caches, strict=True):
        x, cache = _layer(config, layer, x, position, cache)
        updated.append(cache)
    return _matmul(config, tq.nn.rms_norm(x, weights.norm, config.eps), weights.head), updated


def _matmul(config: Config, x: Any, w: Any) -> Any:
    """A trained model's activations have outliers, each of which coarsens the rounding of its whole group."""
    return tq.matmul(x, w, precision=config.precision, group_size=64)


@functools.partial(jax.jit, static_argnums=0)  # so that all layers are traced as one
def _layer(config: Config, layer: dict[str, Any], x: Any, position: Any, cache: Any) -> tuple[Any, Any]:
    def linear(x: Any, name: str) -> Any:
        return _matmul(config, x, layer[name])

    def norm(x: Any, name: str) -> Any:
        """Architectures differ in which norms they have."""
        return tq.nn.rms_norm(x, layer[name], config.eps) if name in layer else x

    def rope(x: Any) -> Any:
        return tq.nn.rope(x, position, config.frequencies, scale=config.rope_scale, interleaved=config.interleaved)

    h = norm(x, "attn_norm")
    q, k, v = (linear(h, name).reshape(len(x), -1, config.head_size) for name in ("attn_q", "attn_k", "attn_v"))
    cache = tq.nn.update_cache(cache, rope(norm(k, "attn_k_norm")), v, position)
    attended = tq.nn.attention(rope(norm(q, "attn_q_norm")), cache, position)
    x += linear(norm(attended.reshape(len(x), -1), "attn_sub_norm"), "attn_output")

    h = norm(x, "ffn_norm")
    gated = _ACTIVATIONS[config.activation](linear(h, "ffn_gate")) * linear(h, "ffn_up")
    return x + linear(norm(gated, "ffn_sub_norm"), "ffn_down"), cache
