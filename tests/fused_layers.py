"""The fused parts of a hybrid model's layers, each with its check against float64, for devices and emulators alike."""

import functools
import os
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import reference
from batch_cases import BatchCase
from reference import error, gaussian, product, random_weights, same_bits

import ternq_iree as tq
from ternq_iree.core.rotation import Rotation
from ternq_iree.weights.array import with_rotation

UNROUNDED, ROUNDED = 2e-6, 1e-3  # a few activations near a tie round the other way in float64
# Attention writes this int8 cache itself: in several turns, and across the end of a split's tile.
WRITING = BatchCase(3, 7, 2, 1, 256, 99, "int8", units=2)
full_sweep = pytest.mark.skipif(not os.environ.get("TERNQ_FULL_SWEEP"), reason="set TERNQ_FULL_SWEEP=1")


class Case(NamedTuple):
    function: Callable
    arguments: tuple  # their first axis is the tokens
    check: Callable  # takes the results, and the kernel family of the low-bit matmuls


def rotation(depth, block):
    return Rotation(block, np.int8(np.sign(gaussian(depth, seed=9))).tobytes())


def rotated(x, turn):
    size = np.arange(turn.block)
    hadamard = (-1.0) ** np.bitwise_count(size[:, None] & size) / np.sqrt(turn.block)
    return ((np.float64(x) * turn.sign_vector).reshape(len(x), -1, turn.block) @ hadamard).reshape(x.shape)


def sigmoid(x):
    return 1 / (1 + np.exp(-np.float64(x)))


def delta_net_inputs(tokens, is_rotated):
    """Two large matmuls and two small ones. Where the large are rotated, the small are 16-bit floats and are not."""
    depth, turn, gain = 384, rotation(384, 128), gaussian(384, seed=2)
    names = ["q2_0", "q2_0", *(("bf16", "f16") if is_rotated else ("q2_0", "q2_0"))]
    shapes = [(rows, depth) for rows in (80, 48, 18, 6)]
    weights, dense = zip(*map(random_weights, names, shapes, range(4)), strict=True)
    weights = [with_rotation(w, turn) if is_rotated and w.format == "q2_0" else w for w in weights]
    x = gaussian(tokens, depth) * 3

    def check(results, kernel):
        normed = reference.rms_norm(x, gain, 1e-6)
        for y, name, values in zip(results, names, dense, strict=True):
            if name == "q2_0":
                assert (
                    error(y, product(rotated(normed, turn) if is_rotated else normed, values, kernel, name)) <= ROUNDED
                )
            else:
                assert error(y, product(normed, values)) <= UNROUNDED

    return Case(lambda x: [tq.matmul(tq.nn.rms_norm(x, gain), w) for w in weights], (x,), check)


def rotations(tokens, depth, block, name="pq2_0"):
    """Of x itself, of a GLU, of a norm with a thin matmul, and of a norm before a GLU's two matmuls."""
    weights, dense = zip(*(random_weights(name, (48, depth), seed) for seed in range(2)), strict=True)
    (thin, thin_dense), turn, gain = random_weights("bf16", (6, depth)), rotation(depth, block), gaussian(depth, seed=2)
    x, gate = gaussian(tokens, depth) * 3, gaussian(tokens, depth, seed=3) * 3
    first, second = (functools.partial(tq.matmul, w=with_rotation(w, turn), group_size=64) for w in weights)

    def function(x, gate):
        normed, other = tq.nn.rms_norm(x, gain), tq.nn.rms_norm(gate, gain)
        results = [first(x), first(jax.nn.silu(gate) * x), first(normed), second(normed), tq.matmul(normed, thin)]
        return [*results, tq.nn.rms_norm(jax.nn.silu(first(other)) * second(other), np.ones(48, np.float32))]

    def check(results, kernel):
        def times(given, number=0):
            return product(rotated(given, turn), dense[number], kernel, name, 64)

        normed, other = (reference.rms_norm(each, gain, 1e-6) for each in (x, gate))
        expected = times(x), times(gate * sigmoid(gate) * x), times(normed), times(normed, 1)
        assert all(error(*pair) <= ROUNDED for pair in zip(results[:4], expected, strict=True))
        assert error(results[4], product(normed, thin_dense)) <= UNROUNDED
        gated = times(other) * np.exp(-np.logaddexp(0, -times(other))) * times(other, 1)
        assert error(results[5], reference.rms_norm(gated, 1, 1e-6)) <= 2 * ROUNDED

    return Case(function, (x, gate), check)


def feed_forward(tokens, name="q1_0", precision="int8", group=64, width=768):
    """Where the `width` is no whole blocks, a norm stands in for the down projection."""
    shapes = (width, 512), (width, 512), (40, 768)
    (gate, up, down), dense = zip(*map(random_weights, [name] * 3, shapes, range(3)), strict=True)
    x, gain, has_down = gaussian(tokens, 512) * 3, gaussian(512, seed=2), width == shapes[2][1]
    ones = np.ones(width, np.float32)
    matmul = functools.partial(tq.matmul, precision=precision, group_size=group)

    def function(x):
        normed = tq.nn.rms_norm(x.reshape(len(x), 1, -1), gain)
        gated = jax.nn.silu(matmul(normed, gate)) * matmul(normed, up)
        return [(matmul(gated, down) if has_down else tq.nn.rms_norm(gated, ones))[:, 0]]

    def check(results, kernel):
        gates, ups = (product(reference.rms_norm(x, gain, 1e-6), w, kernel, name, group) for w in dense[:2])
        gated = gates * sigmoid(gates) * ups
        expected = product(gated, dense[2], kernel, name, group) if has_down else reference.rms_norm(gated, 1, 1e-6)
        assert error(results[0], expected) <= (UNROUNDED if "float" in kernel else ROUNDED)

    return Case(function, (x,), check)


def normed_glu(tokens):
    """As in BitNet, a norm is between the GLU and the down projection."""
    shapes = (256, 128), (256, 128), (48, 256)
    (gate, up, down), dense = zip(*map(random_weights, ["q2_0"] * 3, shapes, range(3)), strict=True)
    x, gain = gaussian(tokens, 128), gaussian(256, seed=2)

    def function(x):
        return [tq.matmul(tq.nn.rms_norm(jax.nn.relu(tq.matmul(x, gate)) * tq.matmul(x, up), gain), down)]

    def check(results, kernel):
        gates, ups = (product(x, w, kernel, "q2_0") for w in dense[:2])
        normed = reference.rms_norm(np.maximum(gates, 0) * ups, gain, 1e-6)
        assert error(results[0], product(normed, dense[2], kernel, "q2_0")) <= ROUNDED

    return Case(function, (x,), check)


def gated_attention(tokens):
    """A GPU splits this context, and the rotation mixes the heads."""
    (w, dense), turn, cache = random_weights("q2_0", (40, 256)), rotation(256, 128), np.float16(gaussian(2, 1, 600, 64))
    queries, gate = gaussian(tokens, 4, 64, seed=2), gaussian(tokens, 256, seed=3) * 4
    gate[0, :2] = -200, 200
    w = with_rotation(w, turn)

    def function(queries, gate):
        return [tq.matmul(tq.nn.attention(queries, cache, 500).reshape(gate.shape) * jax.nn.sigmoid(gate), w)]

    def check(results, kernel):
        gated = reference.attention(queries, *cache, 500).reshape(gate.shape) * sigmoid(gate)
        assert error(results[0], product(rotated(gated, turn), dense, kernel, "q2_0")) <= ROUNDED

    return Case(function, (queries, gate), check)


def attention_output(tokens, is_gated):
    """With a residual and an epilogue. On a small GPU the context has few splits, which a mat-vec can join."""
    (w, dense), cache, gain = random_weights("q1_0", (40, 256)), np.float16(gaussian(2, 1, 600, 64)), gaussian(40)
    queries, gate, x = gaussian(tokens, 1, 4, 64, seed=2), gaussian(tokens, 256, seed=3) * 4, gaussian(tokens, 40) / 50

    def function(queries, gate, x):
        attended = tq.nn.attention(queries, cache[None], 500, slots=[0] * len(x)).reshape(gate.shape)
        return [(x + tq.matmul(attended * jax.nn.sigmoid(gate) if is_gated else attended, w)) * gain]

    def check(results, kernel):
        attended = np.stack([reference.attention(each, *cache, 500) for each in queries]).reshape(gate.shape)
        products = product(attended * sigmoid(gate) if is_gated else attended, dense, kernel, "q1_0")
        assert error(results[0], (x + products) * gain) <= ROUNDED

    return Case(function, (queries, gate, x), check)


def embedding(name, depth, block):
    (w, dense), turn, ids = random_weights(name, (20, depth)), rotation(depth, block), np.int32([19, -20, 20])
    w = with_rotation(w, turn)

    def check(results, _):
        assert error(rotated(results[0][:2], turn), np.float64(dense[[19, 0]])) <= UNROUNDED
        assert np.isnan(results[0][2]).all()

    return Case(lambda ids: [tq.take(w, ids)], (ids,), check)


def experts(tokens):
    """It gives every step's result, so that each is checked from the inputs that it really had."""
    depth, width, count, picks = 256, 128, 9, 2
    shapes = [(width, depth), (width, depth), (depth, width)]
    made = [[random_weights("q2_0", shape, 3 * e + i) for e in range(count + 1)] for i, shape in enumerate(shapes)]
    stacks, shared = [tq.stack([w for w, _ in each[:-1]]) for each in made], [each[-1][0] for each in made]
    router, shared_gate, gain = gaussian(count, depth, seed=5) / 8, gaussian(depth, seed=6), gaussian(depth, seed=7)
    x = gaussian(tokens, depth)

    def function(x):
        normed = tq.nn.rms_norm(x, gain)
        logits = normed @ jnp.asarray(router).T
        weights, ids = tq.nn.route(logits, picks)
        routed = [tq.expert_matmul(normed, w, ids) for w in stacks[:2]]
        routed.append(tq.expert_matmul(jax.nn.silu(routed[0]) * routed[1], stacks[2], ids[..., None]))
        plain = [tq.matmul(normed, w) for w in shared[:2]]
        plain.append(tq.matmul(jax.nn.silu(plain[0]) * plain[1], shared[2]))
        share = normed @ shared_gate
        y = (
            x
            + (weights[..., None] * routed[2].reshape(*ids.shape, -1)).sum(1)
            + jax.nn.sigmoid(share)[:, None] * plain[2]
        )
        return y, logits, share, ids, *routed, *plain

    def check(results, kernel):
        total, logits, share, ids, *products = results
        normed = reference.rms_norm(x, gain, 1e-6)
        assert error(logits, product(normed, router)) <= UNROUNDED
        assert error(share, normed @ shared_gate) <= 10 * UNROUNDED  # few sums, of which one may cancel
        weights, expected_ids = reference.route(logits, picks)
        assert same_bits(ids, np.int32(expected_ids))
        routed = np.einsum("tk,tke->te", weights, products[2][:, :, 0])
        assert error(total - x, routed + sigmoid(share)[:, None] * products[5]) <= UNROUNDED
        for token, pick in np.ndindex(tokens, picks + 1):
            expert = ids[token, pick] if pick < picks else count
            own = [y[token, pick] for y in products[:3]] if pick < picks else [y[token] for y in products[3:]]
            gate, up, down = (y.reshape(1, -1) for y in own)
            inputs = normed[token : token + 1], normed[token : token + 1], gate * sigmoid(gate) * up
            for y, given, each in zip((gate, up, down), inputs, made, strict=True):
                assert error(y, product(given, each[expert][1], kernel, "q2_0")) <= ROUNDED

    return Case(function, (x,), check)
