"""Attention as people write it in plain JAX, and code that only looks like it."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import linen, nnx
from reference import error

_BOUNDS = {"float32": 1e-5, "float16": 2e-3, "bfloat16": 1.5e-2}


class Case(NamedTuple):
    """A function of q, k and v, which are `[batch, tokens or positions, heads, size]`."""

    function: Callable
    tokens: int = 19
    positions: int = 19
    heads: tuple[int, int] = (2, 2)  # of the queries, and of the keys
    sizes: tuple[int, int] = (32, 32)  # of a key, and of a value
    dtype: type = np.float32
    batch: int = 2

    def arguments(self):
        rng, (depth, width) = np.random.default_rng(0), self.sizes
        keys = self.positions, self.heads[1]
        shapes = (self.tokens, self.heads[0], depth), (*keys, depth), (*keys, width)
        return [rng.standard_normal((self.batch, *shape)).astype(self.dtype) for shape in shapes]

    def check(self, run, arguments=None):
        """Each row of each result against `jax.jit`, with the same infinities and NaNs."""
        arguments = arguments or self.arguments()
        with jax.default_device(jax.devices("cpu")[0]):
            wanted = jax.tree.leaves(jax.jit(self.function)(*arguments))
        for actual, expected in zip(jax.tree.leaves(run(*arguments)), wanted, strict=True):
            assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
            actual, expected = (np.float64(np.asarray(x)).reshape(-1, x.shape[-1]) for x in (actual, expected))
            is_finite = np.isfinite(expected)
            np.testing.assert_array_equal(actual[~is_finite], expected[~is_finite])
            for got, row in zip(np.where(is_finite, actual, 0), np.where(is_finite, expected, 0), strict=True):
                assert error(got, row) <= _BOUNDS[np.dtype(self.dtype).name] if row.any() else not got.any()


def scores_of(q, k):
    return jnp.einsum("bthd,bphd->bhtp", q, k) / np.sqrt(q.shape[-1]).item()


def weighted(weights, v):
    return jnp.einsum("bhtp,bphd->bthd", weights, v)


def by_hand(change=lambda scores: scores, softmax=jax.nn.softmax):
    return lambda q, k, v: weighted(softmax(change(scores_of(q, k))), v)


def causal(fill, offset=0):
    """With an offset below zero, the first rows see nothing."""
    return lambda scores: jnp.where(jnp.tri(*scores.shape[-2:], offset, dtype=bool), scores, fill)


def _with_lengths(q, k, v):
    lengths = 3 + (q[:, 0, 0, 0] > 0) * 9
    return jax.nn.dot_product_attention(
        q, k, v, is_causal=True, query_seq_lengths=lengths, key_value_seq_lengths=lengths
    )


def _one_head(q, k, v):
    q, k, v = (x[0, :, 0] for x in (q, k, v))
    scores = (q @ k.T) * 0.2 + jnp.triu(jnp.full((len(q), len(k)), -jnp.inf), 1)
    powers = jnp.exp(scores - scores.max(-1, keepdims=True))
    return (powers / powers.sum(-1, keepdims=True)) @ v


def _capped_with_bias(q, k, v):
    distances = jnp.arange(q.shape[1])[:, None] - jnp.arange(k.shape[1])
    slopes = 0.5 ** jnp.arange(1, q.shape[2] + 1)[:, None, None]
    return by_hand(lambda scores: 3 * jnp.tanh(scores / 3) - slopes * abs(distances))(q, k, v)


def _over_a_grid(q, k, v):
    """The positions are two axes, and one key head serves all."""
    k, v = (x[:, :, 0].reshape(len(x), 4, -1, x.shape[-1]) for x in (k, v))
    weights = jax.nn.softmax(jnp.einsum("bthd,bxyd->bxtyh", q / 4, k), (1, 3))
    return jnp.einsum("bxtyh,bxyd->bdth", weights, v)


def _heads_first(q, k, v):
    q, k, v = (x.swapaxes(1, 2) for x in (q, k, v))
    return jax.nn.softmax(q @ k.swapaxes(-1, -2) * 0.2) @ v


def _module(q, k, v):
    attention = nnx.MultiHeadAttention(2, q.shape[-1], qkv_features=64, decode=False, rngs=nnx.Rngs(0))
    return attention(q[:, :, 0], k[:, :, 0], v[:, :, 0], mask=nnx.make_causal_mask(q[:, :, 0, 0]))


def _mixed(q, k, v):
    scores = jnp.einsum("bthd,bphd->bhtp", q, k, preferred_element_type=jnp.float32) / 8
    return weighted(jax.nn.softmax(causal(-1e30)(scores)).astype(v.dtype), v)


def _over_a_narrow_cache(q, k, v):
    """The weights stay float32."""
    weights = jax.nn.softmax(scores_of(q, k.astype(jnp.bfloat16)))
    return jax.lax.dot_general(
        weights, v.astype(jnp.bfloat16), (((3,), (1,)), ((0, 1), (0, 2))), preferred_element_type=jnp.float32
    )


def _masked_by(library):
    return lambda q, k, v: library.dot_product_attention(q, k, v, mask=library.make_causal_mask(q[:, :, 0, 0]))


RAISED = {
    "lengths": Case(_with_lengths, 37, 37, heads=(4, 2), sizes=(64, 64)),
    "nnx": Case(_masked_by(nnx), sizes=(128, 128)),
    "linen": Case(_masked_by(linen), 70, 70),
    "module": Case(_module),
    "one_head": Case(_one_head, 40, 40),
    "one_token": Case(_masked_by(nnx), 1, 1),
    "split_context": Case(by_hand(), 1, 300, heads=(1, 1), batch=1),
    "split_rows": Case(by_hand(causal(-jnp.inf)), 17, 200, heads=(1, 1), batch=1),
    "odd_sizes": Case(by_hand(), 5, 33, sizes=(17, 75)),
    "odd_sizes_of_many_rows": Case(by_hand(), 65, 33, sizes=(50, 21)),
    "wide": Case(by_hand(), sizes=(32, 160)),
    "capped_with_bias": Case(_capped_with_bias),
    "grid": Case(_over_a_grid, 9, 20, heads=(3, 1)),
    "heads_first": Case(_heads_first),
    "vmap": Case(jax.vmap(jax.nn.dot_product_attention), heads=(4, 1)),
    "window": Case(lambda *given: jax.nn.dot_product_attention(*given, local_window_size=(3, 1)), 50, 50),
    "bfloat16": Case(_masked_by(nnx), dtype=jnp.bfloat16),
    "bfloat16_softmax": Case(by_hand(causal(-jnp.inf)), dtype=jnp.bfloat16),
    "narrow_cache": Case(_over_a_narrow_cache),
    "float16": Case(_mixed, 70, 70, dtype=np.float16),
}


def _without_maximum(scores):
    return jnp.exp(scores) / jnp.exp(scores).sum(-1, keepdims=True)


def _normalized(total):
    def softmax(scores):
        powers = jnp.exp(scores - scores.max(-1, keepdims=True))
        return powers / total(powers)

    return softmax


def _less(peak):
    return lambda scores: (powers := jnp.exp(scores - peak(scores))) / powers.sum(-1, keepdims=True)


def _with_weights(q, k, v):
    weights = jax.nn.softmax(scores_of(q, k))
    return weighted(weights, v), weights


NEAR_MISSES = {
    "over_queries": Case(by_hand(softmax=lambda scores: jax.nn.softmax(scores, -2))),
    "transposed_totals": Case(by_hand(softmax=_normalized(lambda powers: powers.sum(-1)[..., None, :]))),
    "weights_as_result": Case(_with_weights),
    "over_heads_too": Case(by_hand(softmax=lambda scores: jax.nn.softmax(scores, (1, 3)))),
    "without_maximum": Case(by_hand(softmax=_without_maximum)),
    "minimum": Case(by_hand(softmax=_less(lambda scores: scores.min(-1, keepdims=True)))),
    "floor_under_maximum": Case(by_hand(softmax=_less(lambda scores: scores.max(-1, keepdims=True, initial=0)))),
    "plus_one": Case(by_hand(softmax=_normalized(lambda powers: 1 + powers.sum(-1, keepdims=True)))),
    "sum_from_one": Case(by_hand(softmax=_normalized(lambda x: jax.lax.reduce(x, 1.0, jax.lax.add, [3])[..., None]))),
    "other_powers": Case(by_hand(softmax=_normalized(lambda powers: (powers * powers).sum(-1, keepdims=True)))),
    "dropout": Case(by_hand(softmax=lambda scores: jax.nn.softmax(scores) * (jnp.arange(19) % 3 > 0))),
    "softmax_where": Case(by_hand(softmax=lambda x: jax.nn.softmax(x, where=jnp.tri(19, k=-2, dtype=bool)))),
    "symmetric": Case(by_hand(lambda scores: scores + scores.swapaxes(-1, -2))),
    "transposed_weights": Case(by_hand(softmax=lambda scores: jax.nn.softmax(scores).swapaxes(-1, -2))),
    "shared_scores": Case(by_hand(lambda scores: jnp.broadcast_to(scores[:, :1], scores.shape))),
    "too_wide": Case(by_hand(), sizes=(260, 32)),
}


def _spoiled(q, k, v):
    """Each sequence has one fault."""
    v[0, 30, 0, 3], v[1, 0, 0, 5], v[1, 1, 1, 6] = np.nan, np.inf, -np.inf  # the first is hidden from most tokens
    k[2, 20, 0, 1], k[3, 9, 1, 2], q[4, 7, 0, 0], q[4, 8, 1, 0] = np.nan, np.inf, np.nan, -np.inf
    v[5], v[6] = abs(v[5]) * 1e37 + 2e38, v[6] * 1e-25
    q[7], k[7], q[8], k[8] = q[7] * 1e30, k[7] * 1e-30, q[8] * 1e18, k[8] * 1e18
    k[9, 39] *= 1e30
    v[3, -1, 0, 2], k[4, -1, 1, 0] = np.inf, np.nan  # hidden from all tokens
    return [q, k, v]


def check_extremes(case, run):
    case.check(run, _spoiled(*case.arguments()))


def _with_each_fill(q, k, v):
    """The first two rows see nothing: they are NaN after -inf, and else the mean of all values."""
    return by_hand(causal(-jnp.inf, -2))(q, k, v), by_hand(causal(np.finfo("f").min, -2))(q / 2, k, v[..., :16])


EXTREMES = Case(_with_each_fill, 40, 40, batch=10)
SPLIT_EXTREMES = EXTREMES._replace(positions=200)
SKIPPED_EXTREMES = EXTREMES._replace(positions=100)  # two tiles in one workgroup, of which the second is hidden
