"""The fused parts of a hybrid model's layers, on every device present: numbers, dispatches and batch invariance."""

import dataclasses

import fused_layers
import jax
import numpy as np
import pytest
from reference import error, gaussian, product, rms_norm, same_bits
from support import need

import ternq_iree as tq
from ternq_iree.core.options import Options
from ternq_iree.frontend.compiled import Compiled
from ternq_iree.kernels.matmul.portable import integer
from ternq_iree.runtime import detect


def checked(case, device, is_invariant=False):
    """Gives the ops of each dispatch."""
    function = Compiled(case.function, Options(device))
    results = list(map(np.asarray, function(*case.arguments)))
    explanation = function.explain()
    case.check(results, next(step.kernel for step in explanation if "f16" not in step.format))
    if is_invariant:
        for alone, together in zip(function(*(each[-1:] for each in case.arguments)), results, strict=True):
            assert same_bits(alone, together[-1:])
    return [" ".join(dispatch.ops) for dispatch in explanation.dispatches]


@pytest.fixture
def device(target):
    return detect.require(target).device


@pytest.mark.parametrize("tokens", [1, pytest.param(8, marks=fused_layers.full_sweep)])
def test_small_matmuls_join_the_rotation_of_the_large_ones(device, tokens):
    ops = checked(fused_layers.delta_net_inputs(tokens, is_rotated=True), device, is_invariant=tokens > 1)
    assert sum("rotate" in each for each in ops) == 1
    assert device.is_cpu or ops == ["rms_norm rotate thin_matmul thin_matmul stage", "matmul matmul"]


def test_a_sigmoid_gate_joins_attentions_parts_and_the_rotation(device):
    ops = checked(fused_layers.gated_attention(2), device)
    assert ops[-3:] == ["attention", "join gate rotate stage", "matmul"]


@pytest.mark.parametrize(
    ("name", "depth", "block"), [("tq2_0", 1280, 32), pytest.param("q1_0", 2048, 2048, marks=fused_layers.full_sweep)]
)
def test_rows_are_taken_and_rotated_back_in_one_dispatch(device, name, depth, block):
    assert checked(fused_layers.embedding(name, depth, block), device) == ["take rotate"]


def test_an_experts_layer(device):
    ops = checked(fused_layers.experts(8), device, is_invariant=True)
    assert ops[:2] == ["rms_norm thin_matmul thin_matmul stage", "route"]
    assert sum("add" in each for each in ops) == 1
    assert ops[2] == "expert_matmul expert_matmul matmul matmul"


@pytest.fixture
def fusing_device():
    """As NVIDIA's Vulkan row, whose mat-vecs round their own activations."""
    need("vulkan-spirv")
    return dataclasses.replace(detect.require("vulkan-spirv").device, fuses_rounding=True)


def test_a_norm_inside_four_merged_vulkan_matmuls(fusing_device):
    ops = checked(fused_layers.delta_net_inputs(3, is_rotated=False), fusing_device, is_invariant=True)
    assert ops == ["rms_norm quantize matmul matmul matmul matmul"]


@pytest.mark.parametrize("is_gated", [pytest.param(False, marks=pytest.mark.long), True])
def test_attentions_join_inside_a_vulkan_matmul(is_gated, monkeypatch):
    """Here two tokens are too many for that, so they have a prologue, and yet the same bits."""
    need("vulkan-spirv")
    device = dataclasses.replace(detect.require("vulkan-spirv").device, units=1)
    device = dataclasses.replace(device, units=8) if device.is_nvidia else device  # for two splits
    monkeypatch.setenv("TERNQ_CACHE_DIR", "")
    monkeypatch.setattr(integer, "MOST_JOINED_FLOATS", 2 * 256)
    prologue = "join gate" if is_gated else "join"
    assert checked(fused_layers.attention_output(1, is_gated), device)[-1].startswith(f"{prologue} quantize matmul")
    assert checked(fused_layers.attention_output(2, is_gated), device, is_invariant=True)[-2] == f"{prologue} stage"


def test_gating_inside_a_vulkan_matmul(fusing_device):
    ops = checked(fused_layers.experts(3), fusing_device)
    assert ops[3:5] == ["gate quantize expert_matmul", "gate quantize matmul"]


@pytest.mark.parametrize(
    ("tokens", "name", "precision", "width"),
    [
        (3, "q1_0", "int8", 768),
        *(
            pytest.param(*case, marks=pytest.mark.long)
            for case in [
                (8, "tq1_0", "int8", 768),
                (7, "q2_0", "exact", 768),
                (2, "dt3", "int8", 80),
                (5, "i2_s", "exact", 48),
            ]
        ),
    ],
)
@pytest.mark.parametrize("units", [1, pytest.param(40, marks=pytest.mark.long)])  # with more, threads share a row
def test_a_norm_and_a_glu_inside_vulkan_matmuls(tokens, name, precision, width, units):
    need("vulkan-spirv")
    device = dataclasses.replace(detect.require("vulkan-spirv").device, units=units)
    ops = checked(fused_layers.feed_forward(tokens, name, precision, width=width), device, is_invariant=True)
    assert f"rms_norm {'quantize ' * (precision == 'int8')}matmul matmul gate" in ops


@fused_layers.full_sweep
def test_thin_matmuls_without_a_packed_one(target):
    """The norm is of a GLU and is also a result, K is no multiple of the threads, and only four join it."""
    gain, matrices = gaussian(1040), [gaussian(rows, 1040, seed=rows) for rows in (7, 6, 5, 4, 3)]
    a, b = gaussian(2, 1, 3, 1040)

    def function(a, b, matrices):
        normed = tq.nn.rms_norm(jax.nn.relu(a) * b, gain)
        return normed, [jax.numpy.einsum("btk,nk->btn", normed, w) for w in matrices]

    compiled, expected = tq.compile(function, target=target), rms_norm(np.maximum(a, 0) * b, gain, 1e-6)
    normed, results = compiled(a, b, matrices)
    assert error(normed, expected) <= fused_layers.UNROUNDED
    for y, w in zip(results, matrices, strict=True):
        assert error(y, product(expected, w)) <= fused_layers.UNROUNDED
    assert sum(each.ops.count("thin_matmul") for each in compiled.explain().dispatches) == 4


@pytest.mark.long
@pytest.mark.parametrize("tokens", [3, 40])
def test_rotations_of_the_largest_models_blocks(device, tokens):
    checked(fused_layers.rotations(tokens, 5120, 1024), device, is_invariant=tokens <= 8)
