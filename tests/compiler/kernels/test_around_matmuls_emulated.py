"""Reductions along rows, top-k, dense matmuls and the epilogues of packed ones, in the emulators of CUDA and Metal."""

import numpy as np
import pytest
import row_cases
import test_cuda_emulated
import test_metal
from epilogue_cases import AFTER, COMMON, Layers
from generated import generate
from reference import error, gaussian

import ternq_iree as tq

GPUS = {"cuda": (test_cuda_emulated.launcher, "sm_90"), "metal-spirv": (test_metal.launcher, "apple-m")}


def emulated(function, given, gpu, folder, kernel=None):
    launcher, arch = GPUS[gpu]
    code = generate(function, given, gpu, arch, folder, kernel)
    return code.run(given, launcher(code)), code.steps


@pytest.mark.long
@pytest.mark.parametrize("gpu", GPUS)
@pytest.mark.parametrize("shape", [(9, 100), (2, 2304)])
def test_row_reductions(gpu, shape, tmp_path):
    functions = [row_cases.ONE_KERNEL[name] for name in row_cases.COMMON]
    function, given = row_cases.together(functions), row_cases.arguments(len(functions), shape)
    row_cases.check(emulated(function, given, gpu, tmp_path)[0], function, given)


@pytest.mark.long
@pytest.mark.parametrize(
    ("gpu", "kernel", "tokens"),
    [("cuda", "cuda-mma", 3), ("cuda", "cuda-wgmma", 35), ("cuda", "cuda-tiled", 35), ("metal-spirv", None, 3)],
)
def test_epilogues(gpu, kernel, tokens, tmp_path):
    layers = Layers([AFTER[name] for name in COMMON], (tokens,), 38)
    results, steps = emulated(layers.function, layers.arguments, gpu, tmp_path, kernel)
    layers.check(results, steps[0].kernel)


@pytest.mark.long
@pytest.mark.parametrize("gpu", GPUS)
def test_a_routers_few_tiles_split_the_depth(gpu, tmp_path):
    x, w = gaussian(250, 403), gaussian(70, 403)  # 16 tiles, with a rest along each axis
    [y], _ = emulated(lambda x, w: x @ w.T, [x, w], gpu, tmp_path)
    assert error(y, np.float64(x) @ w.T) <= 1e-6
    assert all(list(tmp_path.glob(f"*fusion_{kind}_dot_general*")) for kind in ("tiled", "reduction"))


@pytest.mark.long
@pytest.mark.parametrize("gpu", GPUS)
def test_the_best_few_of_a_long_row_take_two_dispatches(gpu, tmp_path):
    x = np.stack([np.round(gaussian(20_001) * 8), np.full(20_001, -np.inf, np.float32)])
    x[0, -1], x[1, [5, 19_999]] = 99, (1, 2)
    (values, ids), _ = emulated(lambda x: tq.nn.top_k(x, 64), [x], gpu, tmp_path)
    assert np.array_equal(ids, np.argsort(-x, kind="stable")[:, :64])
    assert np.array_equal(values, np.take_along_axis(x, ids, 1))
    assert list(tmp_path.glob("*ternq0_maxima_of*")) and not list(tmp_path.glob("*ternq2_*"))
