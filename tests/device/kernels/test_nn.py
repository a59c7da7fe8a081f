"""`tq.nn` against NumPy, with our kernels on every device present and as plain JAX, alone and fused."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import reference
from reference import error, gaussian, product, random_weights, same_bits
from support import need

import ternq_iree as tq
from ternq_iree.core.devices import TARGETS
from ternq_iree.core.rotation import Rotation
from ternq_iree.weights.array import with_rotation


@pytest.fixture(params=[*TARGETS, "llvm-cpu x86-64", "jit"])
def compiler(request):
    if request.param == "jit":
        return jax.jit
    target, arch, *_ = *request.param.split(), None
    need(target, arch)
    return lambda function, **options: tq.compile(function, target=target, arch=arch, **options)


def dispatches(function):
    return re.findall(r"flow\.dispatch @ternq\d+_(\w+)::", function.ir("kernels"))


def test_rms_norm(compiler):
    xs = [gaussian(3, 5, 48) * 100, gaussian(2, 5120) / 1000, gaussian(4, 1024).astype(jnp.bfloat16), np.zeros(16, "f")]
    gains = [gaussian(x.shape[-1], seed=2) for x in xs]
    *results, zeros = compiler(lambda xs: [tq.nn.rms_norm(*pair, 1e-5) for pair in zip(xs, gains, strict=True)])(xs)
    for x, gain, y, bound in zip(xs, gains, results, (1e-6, 1e-6, 3e-3), strict=False):
        assert y.dtype == x.dtype
        assert error(y, reference.rms_norm(x, gain, 1e-5)) <= bound
    assert not np.asarray(zeros).any()


def test_rope(compiler):
    few, positions = np.geomspace(1, 1e-4, 32), np.int32([0, 7, 65535])
    x, y, z = (gaussian(3, 5, size) for size in (128, 64, 256))

    def turned(x, y, z, start, positions):
        return (
            tq.nn.rope(x, start, 1e6),
            tq.nn.rope(y, positions, few, interleaved=True, scale=1.25),
            tq.nn.rope(z, start, few, scale=0.5),
        )

    expected = [
        reference.rope(x, np.arange(40, 43), 1e6 ** (-np.arange(64) / 64)),
        reference.rope(y, positions, few, 1.25, interleaved=True),
        reference.rope(z, np.arange(40, 43), few, 0.5),
    ]
    for actual, wanted, bound in zip(
        compiler(turned)(x, y, z, 40, positions), expected, (1e-6, 3e-5, 1e-6), strict=True
    ):
        assert error(actual, wanted) <= bound


@pytest.mark.parametrize(
    ("tokens", "heads", "key_heads", "size", "context"),
    [(1, 8, 2, 128, 700), (8, 6, 2, 64, 300), (45, 4, 1, 128, 150), (3, 2, 2, 256, 70)],
)
def test_attention_with_a_cache(compiler, tokens, heads, key_heads, size, context):
    gains, frequencies = gaussian(2, size) / 4 + 1, 1e4 ** (-np.arange(0, size, 2) / size)

    def step(cache, q, k, v, position):
        q, k = (tq.nn.rope(tq.nn.rms_norm(x, gain), position) for x, gain in zip((q, k), gains, strict=True))
        cache = tq.nn.update_cache(cache, k, v, position)
        return tq.nn.attention(q, cache, position), cache

    function = compiler(step, donate_argnums=0)
    q, k, v = (gaussian(tokens, count, size, seed=seed) for seed, count in enumerate((heads, key_heads, key_heads)))
    for position in (0, 31, context - tokens):
        before = gaussian(2, key_heads, context, size, seed=5).astype(np.float16)
        before[:, :, position:] = np.nan
        y, after = map(np.asarray, function(before.copy(), q, k, v, position))
        places = np.arange(position, position + tokens)
        turned = [
            reference.rope(reference.rms_norm(x, g, 1e-6), places, frequencies)
            for x, g in zip((q, k), gains, strict=True)
        ]
        assert error(after[0][:, places], turned[1].swapaxes(0, 1)) <= 3e-4
        assert same_bits(after[1][:, places], v.swapaxes(0, 1).astype(np.float16))
        assert same_bits(np.delete(after, places, 2), np.delete(before, places, 2))
        assert error(y, reference.attention(turned[0], *after, position)) <= 1e-5


@pytest.mark.parametrize(("tokens", "heads", "key_heads", "size"), [(2, 8, 1, 128), (11, 3, 3, 64), (1, 2, 1, 256)])
def test_an_int8_cache(compiler, tokens, heads, key_heads, size):
    def step(cache, q, k, v):
        cache = tq.nn.update_cache(cache, k, v, 40)
        return tq.nn.attention(q, cache, 40), cache

    function, q = compiler(step), gaussian(tokens, heads, size)
    written = gaussian(2, key_heads, 40 + tokens, size, seed=3)
    written[1, :, 40:, :48] *= np.float32([0, 1e-5, 1e4]).repeat(16)
    before = np.full((2, key_heads, 60, size + 16), -1, np.int8)  # all NaN
    before[:, :, :40] = reference.int8_rows(written[:, :, :40])
    k, v = written[:, :, 40:].swapaxes(1, 2)
    y, after = map(np.asarray, function(before, q, k, v))
    assert same_bits(after[:, :, : 40 + tokens], reference.int8_rows(written))
    assert same_bits(after[:, :, 40 + tokens :], before[:, :, 40 + tokens :])
    stored = reference.cached_heads(after)
    assert error(stored[0, :, : 40 + tokens], np.float64(written[0])) <= 6e-3
    assert error(y, reference.attention(q, *stored, 40)) <= 1e-5
    for unfit in (np.nan, -np.inf, 65_400):
        k[-1, 0, 17] = unfit
        stored = reference.cached_heads(np.asarray(function(before, q, k, v)[1]))
        assert np.flatnonzero(np.isnan(stored[0, 0, 39 + tokens])).tolist() == list(range(16, 32))


def test_only_the_queries_get_a_gradient_past_an_int8_cache():
    def loss(q, x):
        return tq.nn.attention(q, tq.nn.update_cache(np.zeros((2, 2, 4, 80), np.int8), x, x, 0), 0).sum()

    x, direction = gaussian(3, 2, 64), gaussian(3, 2, 64, seed=4)
    stored = reference.cached_heads(reference.int8_rows(x.swapaxes(0, 1)))
    ahead, behind = (reference.attention(x + np.float64(direction) * d, stored, stored, 0).sum() for d in (1e-6, -1e-6))
    assert (jax.grad(loss)(x, x) * direction).sum() == pytest.approx((ahead - behind) / 2e-6, 1e-4)
    with pytest.raises(tq.TernqError, match="no gradient passes through an int8 cache"):
        jax.grad(loss, 1)(x, x)


def test_tokens_past_the_end_of_the_cache_are_left_out(compiler):
    cache, x = np.zeros((2, 2, 5, 64), np.float16), gaussian(4, 2, 64)
    after = np.asarray(compiler(tq.nn.update_cache)(cache, x, x, 3))
    assert same_bits(after[:, :, 3:], np.float16([x[:2].swapaxes(0, 1)] * 2))
    assert not after[:, :, :3].any()
    assert not cache.any()


def test_attention_gives_a_token_the_same_bits_alone_and_ignores_later_ones(target):
    cache, q = gaussian(2, 2, 200, 128).astype(np.float16) * 3, gaussian(8, 8, 128, seed=2)
    cache[:, :, 131] = np.nan
    function = tq.compile(lambda q, cache, position: tq.nn.attention(q, cache, position, scale=0.3), target=target)
    together = np.asarray(function(q, cache, 124))
    assert error(together[:7], reference.attention(q[:7], *cache, 124, 0.3)) <= 1e-5
    assert np.isnan(together[7]).all()
    assert all(same_bits(function(q[t : t + 1], cache, 124 + t)[0], together[t]) for t in range(7))


def test_top_k_and_argmax(compiler):
    long, short = (
        np.round(gaussian(2, 20_001) * 8),
        np.float32([[-0.0, 0, -np.inf, -1, np.inf], [1, -np.nan, 3, 3, np.nan]]),
    )
    function = compiler(lambda a, b: (tq.nn.top_k(a, 200), tq.nn.top_k(b, 5), tq.nn.argmax(a[1]), tq.nn.argmax(b)))
    (values, ids), (few, order), best, bests = function(long, short)
    assert same_bits(ids, np.int32(np.argsort(-long, kind="stable")[:, :200]))
    assert same_bits(values, np.sort(long)[:, :-201:-1])
    assert np.asarray(order).tolist() == [[4, 0, 1, 3, 2], [1, 4, 2, 3, 0]]
    np.testing.assert_array_equal(few, np.take_along_axis(short, np.asarray(order), 1))
    assert (int(best), np.asarray(bests).tolist()) == (long[1].argmax(), [4, 1])


@pytest.mark.long
@pytest.mark.parametrize(
    ("length", "count"),
    [(1, 1), (3, 3), (1025, 40), (2017, 64), (5000, 256), (70_000, 3), (90_001, 64), (151_669, 64), (262_144, 64)],
)
def test_top_k_of_ties_and_of_rows_in_order(compiler, length, count):
    rising = np.arange(length, dtype=np.float32)
    crowded = gaussian(length) - rising // 32 % 128 * 16  # the most cells pass the sieve's bound
    x = np.stack([rising, -rising, np.zeros_like(rising), np.round(gaussian(length) * 3), gaussian(length), crowded])
    values, ids = compiler(lambda x: tq.nn.top_k(x, count))(x)
    assert same_bits(ids, np.int32(np.argsort(-x, kind="stable")[:, :count]))
    assert np.array_equal(values, np.take_along_axis(x, np.asarray(ids), 1))


ACTIVATIONS = {
    "silu": (jax.nn.silu, lambda x: x / (1 + np.exp(-x))),
    "relu2": (lambda x: jnp.square(jax.nn.relu(x)), lambda x: np.maximum(x, 0) ** 2),
}


@pytest.mark.parametrize(
    ("tokens", "activation", "rotated"), [(1, "silu", False), (7, "relu2", True), (70, "silu", False)]
)
def test_a_feed_forward_block_is_at_most_four_dispatches_on_a_gpu(target, tokens, activation, rotated):
    shapes = [(384, 256), (384, 256), (256, 384)]
    weights = [random_weights("pq2_0", shape, seed)[0] for seed, shape in enumerate(shapes)]
    if rotated:
        weights = [with_rotation(w, Rotation(128, np.int8(np.sign(gaussian(w.shape[1]))).tobytes())) for w in weights]
    gains, x = (gaussian(256) / 16, gaussian(384)), gaussian(1, tokens, 256, seed=3)

    def block(x, matmul, norm, activate, weights):
        h = norm(x, gains[0], 1e-6)
        inner = activate(matmul(h, weights[0])) * matmul(h, weights[1])
        return x * 8 + matmul(norm(inner, gains[1], 1e-6) if rotated else inner, weights[2])

    ours, theirs = ACTIVATIONS[activation]
    expected = block(x, lambda x, w: x @ w.T, reference.rms_norm, theirs, list(map(np.float64, weights)))
    for precision, bound in (("exact", 1e-5), ("int8", 3e-2)):  # three roundings
        matmul = jax.tree_util.Partial(tq.matmul, precision=precision)
        function = tq.compile(lambda x, matmul=matmul: block(x, matmul, tq.nn.rms_norm, ours, weights), target=target)
        assert error(function(x), expected) <= bound
        takes_norm = any(step.tiling.get("fused") for step in function.explain())
        takes_glu = tokens == 1 and (target != "cuda" or function.explain()[0].tiling.get("planes", 0))
        assert len(dispatches(function)) == (4 + (tokens > 8) if target == "llvm-cpu" else 4 - takes_norm - takes_glu)
    assert "stablehlo.add" not in function.ir("kernels")


@pytest.mark.parametrize("tokens", [2, 130])
def test_merged_matmuls_and_residuals_round_as_they_do_alone(target, tokens):
    weights, dense = zip(*(random_weights("q1_0", (rows, 256), rows) for rows in (300, 37, 64, 21)), strict=True)
    x, residual = gaussian(tokens, 256), gaussian(tokens, 21)
    function = tq.compile(
        lambda x, r: [*(tq.matmul(x, w) for w in weights[:3]), r + tq.matmul(x, weights[3])], target=target
    )
    for y, values, step, added in zip(
        function(x, residual), dense, function.explain(), (0, 0, 0, residual), strict=True
    ):
        assert error(y, product(x, values, step.kernel, "q1_0") + added) <= 1e-5
    is_merged = any(name.endswith("300x256_and_37_64") for name in dispatches(function))
    assert is_merged == (target != "llvm-cpu" or tokens <= 8)


@pytest.mark.parametrize(("name", "group"), [("q1_0", 64), ("q2_0", 128), ("dt3", 128)])
def test_a_norm_before_a_matmul_keeps_its_rounding_and_its_batch_invariance(target, name, group):
    """x is whole numbers and the gain is powers of two, with a peak of 127 in each group: no value is near a tie."""
    (w, dense), rng, residual = random_weights(name, (150, 5120)), np.random.default_rng(0), gaussian(8, 150)
    gain, wanted = np.float32(2.0 ** rng.integers(-2, 3, 5120)), rng.integers(-126, 127, (8, 5120)) + 0.25
    wanted[:, ::64] = 127
    x = np.float32(wanted / gain * 2.0 ** np.arange(8)[:, None])
    function = tq.compile(lambda x, r: tq.matmul(tq.nn.rms_norm(x, gain), w, group_size=group) + r, target=target)
    y, kernel = np.asarray(function(x, residual)), function.explain()[0].kernel
    expected = product(reference.rms_norm(x, gain, 1e-6), dense, kernel, name, group) + residual
    assert error(y, expected) <= (1e-3 if kernel == "cpu-lut" else 1e-5)  # its sums do meet ties
    assert same_bits(function(x[5:6], residual[5:6]), y[5:6])


def test_a_symbolic_count_of_tokens(target):
    gain, cache = gaussian(64), np.zeros((2, 1, 40, 64), np.float16)

    def step(x, cache):
        x = tq.nn.rope(tq.nn.rms_norm(x, gain), 2)
        y = tq.nn.attention(x, tq.nn.update_cache(cache, x[:, :1], x[:, 1:], 2), 2)
        return y, tq.nn.top_k(y, 3)[0]

    function = tq.compile(
        step, jax.ShapeDtypeStruct(jax.export.symbolic_shape("t, 2, 64"), np.float32), cache, target=target
    )
    for x in (gaussian(1, 2, 64), gaussian(35, 2, 64)):
        for actual, expected in zip(function(x, cache), step(x, cache), strict=True):
            assert error(actual, np.float64(expected)) <= 1e-3


def test_gradients_and_vmap_outside_compile():
    x, gain, direction = gaussian(2, 3, 2, 64), gaussian(64), gaussian(2, 3, 2, 64, seed=4)

    def loss(x):
        q = tq.nn.rope(tq.nn.rms_norm(x, gain), 0)
        return tq.nn.attention(q, gaussian(2, 1, 3, 64).astype(np.float16), 0).sum()

    def expected_loss(x):
        q = reference.rope(reference.rms_norm(x, gain, 1e-6), np.arange(3), 1e4 ** (-np.arange(32) / 32))
        return reference.attention(q, *gaussian(2, 1, 3, 64).astype(np.float16), 0).sum()

    slopes = [
        (expected_loss(a + 1e-6 * d) - expected_loss(a - 1e-6 * d)) / 2e-6
        for a, d in zip(np.float64(x), direction, strict=True)
    ]
    assert error((jax.jit(jax.vmap(jax.grad(loss)))(x) * direction).sum((1, 2, 3)), np.array(slopes)) <= 1e-4


HEADS, CACHE = gaussian(1, 3, 64), np.zeros((2, 2, 8, 64), np.float16)


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda: tq.nn.rms_norm(gaussian(2, 24), gaussian(24)), "multiple of 16"),
        (lambda: tq.nn.rms_norm(HEADS, gaussian(32)), r"gain\[K\]"),
        (lambda: tq.nn.rope(gaussian(1, 1, 96), 0), "a size in"),
        (lambda: tq.nn.rope(HEADS, 0.5), "integers"),
        (lambda: tq.nn.rope(HEADS, [0, 1]), "each of 1 tokens"),
        (lambda: tq.nn.rope(HEADS, 0, -1), "positive base"),
        (lambda: jax.jit(lambda base: tq.nn.rope(HEADS, 0, base))(1e4), "not traced"),
        (lambda: tq.nn.attention(HEADS, CACHE, 0), "3 query heads cannot share 2"),
        (lambda: tq.nn.attention(HEADS, np.float32(CACHE), 0), "a cache is float16"),
        (lambda: tq.nn.attention(HEADS, np.int8(CACHE), 0), r"or int8 \[2, key heads, context, 80\]"),
        (lambda: tq.nn.attention(HEADS[:, :2], CACHE, 0, precision="int8"), '"exact" or "float16"'),
        (lambda: tq.nn.update_cache(CACHE, HEADS, HEADS, 0), "a cache of 2 heads"),
        (lambda: tq.nn.update_cache(CACHE, HEADS[:, :2], HEADS[:, :2], -1), "from 0 on"),
        (lambda: tq.nn.top_k(HEADS, 65), "from 1 to 64"),
    ],
)
def test_bad_input(call, cause):
    with pytest.raises(tq.TernqError, match=cause):
        call()
