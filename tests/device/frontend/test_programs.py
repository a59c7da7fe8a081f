"""Ordinary JAX programs of the kinds that compilers get wrong, against `jax.jit`."""

import pickle
from copy import deepcopy

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from agreement import assert_agrees, assert_same, jitted
from jax import lax
from reference import error, gaussian, random_weights

import ternq_iree as tq
from ternq_iree.runtime.backends import backend_for

X, TALL, KEYS = gaussian(8, 16), gaussian(64, 16), gaussian(3, 1, 1, 64)
GROUPS = {}


def program(group, *arguments):
    return lambda function: GROUPS.setdefault(group, {}).setdefault(function.__name__, (function, arguments))[0]


def clear_row(x, row):
    return lax.dynamic_update_slice(x, jnp.zeros_like(x[:1]), (row, 0))


@program("aliasing in loops", X)
def update_of_a_loop_constant(x):
    doubled = x * 2
    return lax.map(lambda row: clear_row(doubled, row).sum(0), jnp.arange(4))


@program("aliasing in loops", KEYS)
def update_cache_in_a_loop(keys):
    cache = jnp.broadcast_to(keys[0, 0, 0].astype(jnp.float16), (2, 1, 16, 64))
    return lax.map(lambda t: tq.nn.update_cache(cache, t[1], t[1], t[0]), (jnp.arange(3), keys))


@program("aliasing in loops", X)
def start_of_a_loop_used_after_it(x):
    h = x * 2
    return h + lax.fori_loop(0, 4, lambda row, carry: carry.at[row].set(1.0), h)


@program("aliasing in loops", X)
def one_array_in_two_carries(x):
    h = x * 2
    return lax.fori_loop(0, 3, lambda row, c: (c[1], clear_row(c[0], row), c[1]), (h, h, h))


@program("aliasing", X, np.True_, np.int32(2))
def update_of_a_branch_result(x, flag, row):
    h = jnp.tanh(x)
    return clear_row(lax.cond(flag, lambda: h, lambda: h * 2), row), h


@program("aliasing", TALL)
def update_from_its_own_slice(x):
    h = x * 2
    return lax.dynamic_update_slice(h, h[:-1] * 3, (1, 0))


@program("aliasing", TALL)
def shift_rows(x):
    h = x * 2
    return h.at[1:].set(h[:-1])


@program("aliasing", X, np.int32([5, 2, 7, 0, 1, 3, 6, 4]))
def scatter_of_its_own_operand(x, rows):
    h = x + 1
    return h.at[rows].set(h)


@program("aliasing", np.int32([1, 2]))
def two_updates_of_equal_zeros(places):
    return jnp.zeros(40).at[places].add(1.0), jnp.zeros((5, 8)).reshape(40).at[places + 1].add(2.0)


@program("indices", X, np.int32([1, 9, -20, 100000]))
def gather_out_of_range(x, rows):
    return x[rows]


@program("indices", gaussian(6, 16), np.int32([0, 1, -1, 2, -1, 1]))
def segment_sum_with_padding(x, segments):
    return jax.ops.segment_sum(x, segments, 3)


@program("indices", X)
def reversed_stride(x):
    return x[::-2, 1::3]


@program("indices", X)
def add_to_columns(x):
    return x.at[:, 2:5].add(1.0)


@program("indices", X, np.int32(3))
def roll_by_a_traced_amount(x, shift):
    return jnp.roll(x, shift, 0), jnp.roll(x, shift, 1)


@program("indices", X)
def sort_of_more_arrays_than_a_dispatch_binds(x):
    return jnp.stack(lax.sort([jnp.round(x), *(x + step for step in range(1, 18))], 0, num_keys=2))


@program("arithmetic", gaussian(33, 65))
def centre_columns(x):
    return x - x.sum(0)


@program("arithmetic", *(np.random.default_rng(0).integers(0, 256, shape, np.uint8) for shape in ((4, 32), (32, 8))))
def unsigned_dot(a, b):
    return jnp.matmul(a, b, preferred_element_type=jnp.int32)


@program("arithmetic", np.ones((2, 4096), np.float16), np.ones((4096, 8), np.float16))
def float16_dot(a, b):
    return a @ b


@program("arithmetic", np.float32([-2, -1.5, 3, 0]), np.float32([2, 3, 2, 0]))
def power_of_a_negative(a, b):
    return a**b


@program("arithmetic", np.float32([300, -300, 1e20, np.nan]))
def saturating_casts(x):
    return x.astype(jnp.int8), x.astype(jnp.int32)


@program("arithmetic", np.float32([1e3, 3.2e4, 1.3e5]))
def sine_of_a_late_position(x):
    return jnp.sin(x)


@program("arithmetic", np.float32([1e-9, 1e-7, 1e-5]))
def log1p_near_zero(x):
    return jnp.log1p(x) / x


@program("arithmetic", np.float16([1, 2]))
def zeros_of_both_signs(x):
    return x / (x * np.float16(0.0)), x / (x * np.float16(-0.0))


@program("arithmetic", np.float32([1, -2, np.inf, 0]))
def constant_zeros(x):
    return x / 0.0, 1 / (x * -0.0), 0.0 / x, x * 0.0


@program("arithmetic", gaussian(7, 300), gaussian(7, 300, seed=1))
def a_value_that_two_kernels_compute(a, b):
    y = a * b + b * 0.3
    return (y == y.max(1, keepdims=True)).sum(1), lax.reduce(a[:, :9], 5.0, lax.add, (1,))


@program("models", gaussian(4, 256))
def layer_norm(x):
    return (x - x.mean(-1, keepdims=True)) * lax.rsqrt(x.var(-1, keepdims=True) + 1e-5), x.std(0)


@program("models", np.zeros((3, 2, 1, 16, 64), np.float16), KEYS, np.int32([0, 2, 5]))
def batch_of_caches(caches, keys, positions):
    return jax.vmap(tq.nn.update_cache)(caches, keys, keys, positions)


@program("models", gaussian(3, 2, 1, 16, 64).astype(np.float16), gaussian(3, 2, 2, 64), np.int32([0, 2, 14]))
def batch_of_every_other_op(caches, heads, positions):
    def one(cache, x, position):
        queries = tq.nn.rope(tq.nn.rms_norm(x, jnp.arange(64.0) / 64), position)
        updated = lax.dynamic_update_slice(cache[0, 0], cache[1, 0, :2], (position, 0))
        return tq.nn.attention(queries, cache, position), tq.nn.top_k(x, 3), tq.nn.argmax(x), updated

    return jax.vmap(one)(caches, heads, positions)


@program("models", gaussian(4, 1000))
def sample_a_token(logits):
    return jax.random.categorical(jax.random.key(0), logits)


@program("long axes", np.arange(300_001, dtype=np.int32) * 7919 % 1009)
def long_reductions(x):
    rows = x[1:].reshape(-1, 3)
    return x.sum(), x.argmax(), rows.sum(0), rows.T @ rows, jnp.cumsum(x), jnp.bincount(x[:70_000], length=1009)


@program("long axes", gaussian(3, 70, 130), gaussian(3, 130, 200), gaussian(5000))
def tiled_products_and_a_long_sort(a, b, row):
    return a @ b / 8, jnp.einsum("bkm,bkn->bnm", b, b) / 16, jnp.argsort(row)


@pytest.mark.parametrize("group", GROUPS)
def test_programs(target, group):
    cases = GROUPS[group]
    arguments = {name: case[1] for name, case in cases.items()}
    assert_agrees(target, lambda given: {name: case[0](*given[name]) for name, case in cases.items()}, arguments)


def test_a_donated_argument_that_is_also_read_or_returned(target):
    def function(read, returned, looped, row):
        before = read.sum(0)
        looped = lax.fori_loop(0, 3, lambda step, carry: clear_row(carry, step) + looped[0], looped)
        return clear_row(read, row), before, clear_row(returned, row), returned, looped

    compiled = tq.compile(function, target=target, donate_argnums=(0, 1, 2))
    for row in range(4):
        read, *others = compiled.device_put([X, X + 1, X + 2])
        memory = read._buffer
        results = compiled(read, *others, row)
        assert_same(results, jitted(function, X, X + 1, X + 2, row))
        assert results[0]._buffer is memory


def test_a_loop_updates_its_own_carry_in_place():
    def decode(keys):
        def step(cache, t):
            cache = tq.nn.update_cache(cache, heads := keys[t] * 2, heads, t)
            return cache, tq.nn.attention(heads, cache, t)

        return lax.scan(step, jnp.zeros((2, 1, 16, 64), jnp.float16), jnp.arange(3))[1]

    stream = assert_agrees("llvm-cpu", decode, KEYS).ir("stream")
    in_loop = stream[stream.index("cf.cond_br") : stream.rindex("cf.br")]
    assert "stream.cmd.dispatch" in in_loop
    assert "stream.cmd.copy" not in in_loop
    assert "fusion_map_convert" not in in_loop


def test_random_keys_go_in_and_come_out(target):
    def sample(state, logits):
        key, used = jax.random.split(state["key"])
        return {"key": key}, jax.random.categorical(used, logits), jax.random.normal(used, (5,))

    compiled, state = tq.compile(sample, target=target), {"key": jax.random.key(3)}
    for _ in range(2):
        expected_state, *expected = jitted(sample, state, X)
        state, *results = compiled(state, X)
        assert state["key"] == expected_state["key"]
        assert_same(results, expected)


def test_a_random_key_stays_on_the_device_and_is_still_a_key(target, monkeypatch):
    def advance(key):
        return jax.random.split(key)[0]

    compiled, first = tq.compile(advance, target=target), jax.random.key(3)
    key = compiled(compiled.device_put(first))
    with monkeypatch.context() as patch:
        for copy in ("read", "write"):
            patch.setattr(backend_for(target), copy, None)
        key = compiled(compiled(key))
    expected = advance(advance(advance(first)))
    uses = [
        *(lambda key: key, advance, jax.jit(advance), jax.device_put, deepcopy, jax.block_until_ready),
        *(lambda key: pickle.loads(pickle.dumps(key)), lambda key: key.reshape(1)[0], lambda key: key.copy()),
        *(lambda key: jnp.stack([key, key]), lambda key: jax.jit(lambda: advance(key))()),
        lambda key: tq.compile(lambda: advance(key), target=target)(),
    ]
    for use in uses:
        assert jax.random.key_data(use(key)).tolist() == jax.random.key_data(use(expected)).tolist()
    assert (key.dtype, key.shape, key.sharding) == (expected.dtype, expected.shape, expected.sharding)
    other = compiled(jax.random.key(3, impl="rbg"))
    assert other == advance(jax.random.key(3, impl="rbg"))


def test_a_result_that_is_read_again_and_an_arguments_start_are_not_copied(target):
    w, dense = random_weights("q1_0", (32, 128))

    def function(ids):
        rows = tq.take(w, ids[:3])
        return rows, rows.max(1)

    compiled = tq.compile(function, target=target)
    for first in range(4):  # the later calls are replayed
        ids = np.arange(first, first + 5, dtype=np.int32)
        assert_same(compiled(ids), (np.float32(dense[ids[:3]]), np.float32(dense[ids[:3]].max(1))))
    assert len(compiled.explain().dispatches) == 2


def test_results_that_share_their_memory_in_the_function(target):
    def function(x):
        y = x * 2
        return x, y, y.reshape(-1), y.sum(), y.at[0].set(7), x[:1], x, y + 1

    compiled = tq.compile(function, target=target)
    for step in range(4):  # the later calls are replayed
        x = compiled.device_put(given := np.arange(6, dtype=np.float32).reshape(2, 3) + step)
        assert_same([*compiled(x), x], [*jitted(function, given), given])


def test_symbolic_sizes(target):
    w = random_weights("q1_0", (32, 128))[0]

    def function(x, ids):
        scores = jax.nn.softmax(jnp.tril(x @ x.T) / 128)
        y = lax.fori_loop(0, 2, lambda row, y: y.at[row].add(1.0), jax.nn.gelu(scores @ x, approximate=False))
        padded = jnp.pad(y[::-1], ((1, 2), (0, 0)))
        return padded, x[ids], jnp.sort(x[:, :5]), tq.matmul(y, w, precision="exact").var(0) / 64, x.argmax(0)

    examples = jax.ShapeDtypeStruct(jax.export.symbolic_shape("t, 128"), np.float32), np.int32([0, 2, 70])
    compiled = tq.compile(function, *examples, target=target)
    for tokens in (1, 67):
        assert_same(compiled(x := gaussian(tokens, 128), examples[1]), jitted(function, x, examples[1]))


@pytest.mark.parametrize("run", ["jit", "compile"])
def test_small_gradients_pass_the_float16_cache(run):
    def loss(inputs, scale, cached):
        queries, keys, values = inputs
        if cached:
            cache = tq.nn.update_cache(jnp.zeros((2, 2, 8, 64), jnp.float16), keys[:2], values[:2], 0)
            attended = tq.nn.attention(queries, tq.nn.update_cache(cache, keys[2:], values[2:], 2), 0)
        else:
            attended = jax.nn.dot_product_attention(queries, keys, values, is_causal=True)
        return (attended * gaussian(5, 2, 64, seed=9)).sum() * scale

    inputs = [gaussian(5, 2, 64, seed=seed).astype(np.float16).astype(np.float32) for seed in range(3)]
    gradient = jax.grad(lambda inputs: loss(inputs, 1e-9, cached=True))
    actual = jitted(gradient, inputs) if run == "jit" else tq.compile(gradient, target="llvm-cpu")(inputs)
    expected = jitted(jax.grad(lambda inputs: loss(inputs, 1.0, cached=False)), inputs)
    assert all(error(a, np.float64(e) * 1e-9) <= 1e-5 for a, e in zip(actual, expected, strict=True))
