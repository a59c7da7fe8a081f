"""A Flax transformer block of width 4096: packed, through `compile`, against dense bfloat16 under `jax.jit`.

`python benchmarks/flax_block.py 1 8 512` prints microseconds for a call at those counts of tokens. The block is that of
tests/device/frontend/test_frameworks.py, with random weights: an embedding, layer norms, RoPE and Flax's own attention,
SwiGLU, and a sampled token. `jax.jit` runs on JAX's default device, so compare only with the same device as `--target`.
`--dispatches` lists what `compile` makes of it, and needs no device.
"""

import argparse
import os

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # IREE needs some of the GPU's memory too

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

import ternq_iree as tq
from ternq_iree.bench.timing import median_seconds
from ternq_iree.bench.workload import random_weights, relative_error
from ternq_iree.core.formats import FORMATS

HEAD_SIZE, GROUP, ROPE_BASE, VOCABULARY = 128, 4, 100_000, 512
BUDGET_SECONDS = 2
BOUND = 3e-2  # for int8 activations, and for bfloat16, through seven matmuls


class Linear(nnx.Module):
    def __init__(self, weight):
        self.weight = nnx.data(weight)
        self.is_packed = isinstance(weight, tq.QuantizedArray)

    def __call__(self, x):
        return tq.matmul(x, self.weight) if self.is_packed else x @ self.weight.T

    def take(self, ids):
        return tq.take(self.weight, ids) if self.is_packed else jnp.take(self.weight, ids, axis=0)


def rotate(heads):
    frequencies = ROPE_BASE ** -(jnp.arange(0, HEAD_SIZE, 2) / HEAD_SIZE)
    angles = jnp.arange(heads.shape[-3])[:, None, None] * frequencies
    cos, sin, (first, second) = jnp.cos(angles), jnp.sin(angles), jnp.split(heads, 2, axis=-1)
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], axis=-1).astype(heads.dtype)


def flax_attention(q, k, v, lengths):
    valid = jnp.arange(q.shape[1]) < lengths[:, None]
    mask = nnx.combine_masks(nnx.make_causal_mask(valid), valid[:, None, None], dtype=bool)
    k, v = (jnp.repeat(heads, GROUP, axis=2) for heads in (rotate(k), v))
    return nnx.dot_product_attention(rotate(q), k, v, mask=mask)


def ternq_attention(q, k, v, lengths):
    """No token within a length sees one beyond it, so the mask is only causal."""
    cache = jnp.stack([rotate(k), v], 1).swapaxes(2, 3).astype(jnp.float16)
    return tq.nn.attention(tq.nn.rope(q, 0, ROPE_BASE), cache, 0, precision="float16")


class Block(nnx.Module):
    def __init__(self, weights, dtype, attention):
        self.rngs, self.attention = nnx.Rngs(sample=1), attention
        for name, weight in weights.items():
            setattr(self, name, Linear(weight))
        for name in ("attention_norm", "mlp_norm", "norm"):
            norm = nnx.LayerNorm(weights["output"].shape[0], dtype=dtype, param_dtype=dtype, rngs=nnx.Rngs(0))
            setattr(self, name, norm)

    def __call__(self, tokens, lengths):
        x = self.embedding.take(tokens)
        normed = self.attention_norm(x)
        q, k, v = (layer(normed).reshape(*tokens.shape, -1, HEAD_SIZE) for layer in (self.query, self.key, self.value))
        x += self.output(self.attention(q, k, v, lengths).reshape(x.shape))
        normed = self.mlp_norm(x)
        x += self.down(nnx.silu(self.gate(normed)) * self.up(normed))
        logits = self.embedding(self.norm(x[jnp.arange(len(x)), lengths - 1]))
        return x, jax.random.categorical(self.rngs.sample(), logits)


def as_function(weights, dtype, attention=flax_attention):
    """The function, and its first two arguments: the weights, and the random state, which it also gives back."""
    graph, random, state = nnx.split(Block(weights, dtype, attention), nnx.RngState, ...)

    def step(state, random, tokens, lengths):
        block = nnx.merge(graph, random, state, copy=True)
        return *block(tokens, lengths), nnx.state(block, nnx.RngState)

    return step, state, random


def packed_weights(name, width):
    inner, narrow = -(-width * 8 // 3 // 256) * 256, width // GROUP
    rows = {"embedding": VOCABULARY, "query": width, "key": narrow, "value": narrow, "output": width}
    shapes = {layer: (count, width) for layer, count in rows.items()}
    shapes |= {"gate": (inner, width), "up": (inner, width), "down": (width, inner)}
    return {layer: random_weights(FORMATS[name], *shape, seed) for seed, (layer, shape) in enumerate(shapes.items())}


def dense_function(matrices, dtype):
    """As `as_function`, with the same numbers in dense matrices, under `jax.jit`."""
    step, *arguments = as_function({name: jnp.asarray(w, dtype) for name, w in matrices.items()}, dtype)
    return jax.jit(step), *arguments


def microseconds(function, *arguments):
    """With the hidden states."""
    latest = [function(*arguments)]

    def submit():
        latest[0] = function(*arguments)

    seconds = median_seconds(submit, lambda: latest[0][0].block_until_ready(), BUDGET_SECONDS)
    return seconds * 1e6, np.asarray(latest[0][0], np.float32)


def described(dispatch):
    return f"{dispatch.kernel}: {', '.join(dict.fromkeys(dispatch.ops))}"


def at_load(compiled):
    """The dispatches that depend on no argument, and so run only once."""
    return compiled.ir("stream").partition("util.func public @main")[0].count("stream.cmd.dispatch")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("tokens", type=int, nargs="+")
    parser.add_argument("--format", default="q2_0", choices=FORMATS)
    parser.add_argument("--width", type=int, default=4096, help="a multiple of 512")
    parser.add_argument("--target")
    parser.add_argument("--arch")
    parser.add_argument("--attention", default="flax", choices=("flax", "ternq"), help="for the packed block")
    parser.add_argument("--dispatches", action="store_true")
    options = parser.parse_args()
    weights = packed_weights(options.format, options.width)
    attention = {"flax": flax_attention, "ternq": ternq_attention}[options.attention]
    step, state, random = as_function(weights, jnp.float32, attention)
    matrices = {} if options.dispatches else {name: np.asarray(w) for name, w in weights.items()}
    for count in options.tokens:
        inputs = np.random.default_rng(0).integers(0, VOCABULARY, (1, count), np.int32), np.int32([count])
        compiled = tq.compile(
            lambda *given: step(state, *given), random, *inputs, target=options.target, arch=options.arch
        )
        dispatches = compiled.explain().dispatches
        if options.dispatches:
            title = f"{count} tokens: {len(dispatches)} dispatches, of which {at_load(compiled)} run only at load"
            print(title, *map(described, dispatches), sep="\n  ")
            continue
        ours, hidden = microseconds(compiled, *compiled.device_put((random, *inputs)))
        theirs, their_hidden = microseconds(*dense_function(matrices, jnp.bfloat16), *jax.device_put(inputs))
        with jax.default_device(jax.devices("cpu")[0]):  # a GPU would tune its float32 kernels for minutes
            dense, *arguments = dense_function(matrices, jnp.float32)
            expected = np.float64(dense(*arguments, *inputs)[0])
        errors = [relative_error(each, expected) for each in (hidden, their_hidden)]
        assert max(errors) <= BOUND, errors
        print(
            f"{count} tokens: compile {ours:.1f} ({len(dispatches)} dispatches, error {errors[0]:.1e}); "
            f"jax.jit on {jax.default_backend()} {theirs:.1f} (error {errors[1]:.1e}); {theirs / ours:.2f}x",
            flush=True,
        )


if __name__ == "__main__":
    main()
