"""RMSNorm in plain JAX before a matmul, and code that only looks like it."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from reference import error, random_weights

import ternq_iree as tq

SIZE = 128
_rng = np.random.default_rng(0)
X, GAIN = (_rng.standard_normal(shape, np.float32) + 1 for shape in ((SIZE, SIZE), SIZE))


def mean_square(x, axis=-1):
    return (x * x).mean(axis, keepdims=True) + 0.5


def in_flax(x):
    norm = nnx.RMSNorm(SIZE, epsilon=0.5, scale_init=lambda *_: GAIN, rngs=nnx.Rngs(0))
    return norm(x.reshape(2, -1, SIZE)).reshape(x.shape)


def in_equinox(x):
    return jax.vmap(eqx.tree_at(lambda norm: norm.weight, eqx.nn.RMSNorm(SIZE, 0.5, use_bias=False), GAIN))(x)


RAISED = [
    in_flax,
    in_equinox,
    lambda x: x * jax.lax.rsqrt(mean_square(x)) * GAIN,
    lambda x: (1 + GAIN) * (x / jnp.sqrt((x**2).mean(-1)[:, None] + 0.5)),
]
NEAR_MISSES = [
    lambda x: x * jax.lax.rsqrt(mean_square(x, 0)) * GAIN,
    lambda x: x * jax.lax.rsqrt(mean_square(x).T) * GAIN,
    lambda x: x.T * jax.lax.rsqrt(mean_square(x)) * GAIN,
    lambda x: x * jax.lax.rsqrt(mean_square(x)) * GAIN[:, None],
    lambda x: x * jnp.sqrt(mean_square(x)) * GAIN,
    lambda x: (x - 1) * jax.lax.rsqrt(mean_square(x)) * GAIN,
    lambda x: x * jax.lax.rsqrt((x * x).sum(-1, keepdims=True) / (SIZE - 1) + 0.5) * GAIN,
    lambda x: x * jax.lax.rsqrt((x * x).max(-1, keepdims=True, initial=0) / SIZE + 0.5) * GAIN,
]


@pytest.mark.parametrize(("norms", "are_raised"), [(RAISED, True), (NEAR_MISSES, False)], ids=["raised", "near misses"])
def test_norms_before_matmuls(norms, are_raised):
    w, dense = random_weights("q1_0", (32, SIZE))

    def function(xs):
        return [tq.matmul(norm(x), w, precision="exact") for norm, x in zip(norms, xs, strict=True)]

    compiled = tq.compile(function, target="llvm-cpu")
    for norm, result in zip(norms, compiled([X] * len(norms)), strict=True):
        assert error(result, np.float64(norm(jnp.asarray(X))) @ np.float64(dense).T) <= 1e-5
    assert compiled.ir().count('"ternq.rms_norm"') == are_raised * len(norms)
