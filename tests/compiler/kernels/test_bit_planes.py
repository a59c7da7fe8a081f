"""`cuda-mma` on bit planes, in the PTX emulator."""

import functools

import jax
import numpy as np
import pytest
from fused_layers import rotation, with_rotation
from generated import generate
from reference import BLOCKS, error, gaussian, product, random_weights, rms_norm, same_bits
from test_cuda_emulated import launcher

import ternq_iree as tq
from ternq_iree.kernels.matmul.cuda.mma import CudaMma
from ternq_iree.passes.lower import fetch_ahead

QUICK = ("q1_0", 64, 1), ("tq2_0", 128, 0)
LONG = ("q1_0", 128, 0), ("q2_0", 64, 1), ("pq2_0", 64, 0), ("i2_s", 128, 1)


@pytest.mark.parametrize(
    ("name", "group", "fused"), [*QUICK, *(pytest.param(*case, marks=pytest.mark.long) for case in LONG)]
)
def test_they_give_the_bits_of_int8(name, group, fused, tmp_path, monkeypatch):
    """The activations' last block has the most set bits, and meets rows with the largest and the smallest codes."""
    depth, results = 3 * BLOCKS[name][0], []
    dense, x = np.sign(np.round(gaussian(37, depth, seed=1)) + 0.5 * (name == "q1_0")), gaussian(1, depth)
    dense[:2], x[0, -BLOCKS[name][0] :] = [[1], [-1]], -1 / 127
    x[0, -1], w = 1, tq.quantize(dense, name)
    for planes in (0, 1):
        schedule = CudaMma(tiles=2, warps=2, octets=1, stages=2, bulk=0, fused=fused, planes=planes)
        monkeypatch.setattr(CudaMma, "default", lambda *_, chosen=schedule: chosen)
        function = functools.partial(tq.matmul, group_size=group)
        code = generate(function, (x, w), "cuda", "sm_90", tmp_path / str(planes), "cuda-mma")
        assert ("and.popc" in code.files(".ptx", "cuda_mma")[0].read_text()) == planes
        results += code.run((x, w), launcher(code))
    assert error(results[1], product(x, np.asarray(w), "cuda-mma", name, group)) <= 1e-5
    assert same_bits(*results)


@pytest.mark.parametrize(
    ("name", "group", "depth", "form"),
    [
        ("q1_0", 64, 2432, "swiglu"),
        *(
            pytest.param(*case, marks=pytest.mark.long)
            for case in [
                ("q2_0", 64, 2368, "swiglu"),
                ("pq2_0", 128, 2176, "geglu"),
                ("tq2_0", 64, 2304, "geglu"),
                ("i2_s", 64, 384, "residual"),
                ("q2_0", 64, 25664, "bfloat16"),
            ]
        ),
    ],
)
def test_a_token_gets_the_bits_that_it_has_among_others(name, group, depth, form, tmp_path):
    """The warps' shares of K are uneven, and the longest is rounded in two turns."""
    rows = BLOCKS[name][0] if form.endswith("glu") else 48
    shapes = (rows, depth), (rows, depth), (16, BLOCKS[name][0])
    weights, dense = zip(*map(random_weights, [name] * 3, shapes, range(3)), strict=True)
    gain, bias = gaussian(depth, seed=1), gaussian(rows, seed=2)
    x = gaussian(2, depth).astype(jax.numpy.bfloat16 if form == "bfloat16" else np.float32)

    def layer(x, multiply, norm):
        if form == "bfloat16":
            return multiply(x, 0)
        normed = norm(x, gain, 1e-6)
        if form == "residual":
            return x[:, :48] + multiply(normed, 0)
        gate, up = multiply(normed, 0), multiply(normed, 1)
        return multiply(jax.nn.silu(gate) * up if form == "swiglu" else jax.nn.gelu(gate + bias) * (up - bias), 2)

    def function(x):
        def multiply(x, number):
            return tq.matmul(x, weights[number], group_size=group, preferred_element_type=np.float32)

        return layer(x, multiply, lambda x, gain, eps: tq.nn.rms_norm(x, gain, eps))

    results = []
    for tokens in (1, 2):
        code = generate(function, (x[:tokens],), "cuda", "sm_90", tmp_path / str(tokens))
        assert all(step.tiling["planes"] == (tokens == 1) for step in code.steps)
        assert any("_glu_cuda" in path.name for path in code.files(".ptx", "cuda_mma")) == (
            tokens == 1 and form.endswith("glu")
        )
        results += code.run((x[:tokens],), launcher(code))
    expected = layer(np.float32(x), lambda x, number: product(x, dense[number], "cuda-mma", name, group), rms_norm)
    assert error(results[1], expected) <= 1e-3
    assert same_bits(results[0], results[1][:1])


@pytest.mark.parametrize("is_rotated", [False, pytest.param(True, marks=pytest.mark.long)])
def test_dispatches_that_fetch_ahead_give_the_same_bits(is_rotated, tmp_path, monkeypatch):
    """The emulator refuses a fetch that is misaligned or leaves its buffer. The second matrix is cut into pieces."""
    shapes = (1024, 1280), (2304, 1024), (40, 2304)
    weights = [random_weights("q1_0", shape, seed)[0] for seed, shape in enumerate(shapes)]
    if is_rotated:
        weights = [with_rotation(w, rotation(w.shape[1], 256)) for w in weights]
    x, results = gaussian(1, 1280), []
    for cache_words in (0, 2**30):
        monkeypatch.setattr(fetch_ahead, "_CACHE_WORDS", cache_words)
        monkeypatch.setattr(fetch_ahead, "_AFTER_MATMUL", 2**16)
        folder = tmp_path / str(cache_words)
        code = generate(
            lambda x, weights: functools.reduce(tq.matmul, weights, x), (x, weights), "cuda", "sm_90", folder
        )
        fetching = ["prefetch" in path.read_text() for path in code.files(".ptx", "ternq")]
        assert sum(fetching) >= 2 if not cache_words else not any(fetching)
        results += code.run((x, weights), launcher(code))
    assert error(results[0], functools.reduce(lambda y, w: y @ np.asarray(w).T, weights, np.float64(x))) <= 0.03
    assert same_bits(*results)
