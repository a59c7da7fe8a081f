"""Trains a LoRA adapter on frozen 1-bit weights, inside an Equinox module. Needs `pip install equinox`."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

import ternq_iree as tq

WIDTH, RANK = 256, 8


class Adapted(eqx.Module):
    frozen: tq.QuantizedArray  # its leaves are integers, so Equinox's filters leave it out of the gradient
    down: jax.Array
    up: jax.Array

    def __init__(self, frozen, key):
        self.frozen = jax.device_put(frozen)  # once, and not at each step
        self.down = jax.random.normal(key, (frozen.shape[1], RANK)) / frozen.shape[1] ** 0.5
        self.up = jnp.zeros((RANK, frozen.shape[0]))

    def __call__(self, x):
        return tq.matmul(x, self.frozen) + x @ self.down @ self.up


def loss(layers, x, wanted):
    """The first adapter's gradient passes through the second layer's packed weights."""
    return jnp.mean((layers[1](jnp.tanh(layers[0](x))) - wanted) ** 2)


@eqx.filter_jit
def step(layers, x, wanted):
    value, gradients = eqx.filter_value_and_grad(loss)(layers, x, wanted)
    return value, eqx.apply_updates(layers, jax.tree.map(lambda gradient: -2 * gradient, gradients))


rng = np.random.default_rng(0)
dense = np.sign(rng.standard_normal((2, WIDTH, WIDTH), np.float32)) / WIDTH**0.5
layers = [Adapted(tq.quantize(matrix, "q1_0"), jax.random.key(seed)) for seed, matrix in enumerate(dense)]
x = rng.standard_normal((16, WIDTH), np.float32)
wanted = np.tanh(x @ dense[0].T + 0.5) @ dense[1].T  # a task that the frozen model gets wrong
for number in range(101):
    value, layers = step(layers, x, wanted)
    if number % 50 == 0:
        print(f"step {number}: loss {value:.4f}")
