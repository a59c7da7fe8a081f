"""The dispatches that each kind of block takes when it decodes, at the shapes of the 27B and the expert models."""

import dataclasses
import os

import jax
import numpy as np
import pytest
from fused_layers import rotation

import ternq_iree as tq
from ternq_iree.compiler import build
from ternq_iree.core.devices import CPU, CUDA, DEVICES, device_named
from ternq_iree.core.formats import format_named
from ternq_iree.core.layout import layout_of
from ternq_iree.core.options import Options
from ternq_iree.frontend import tracing
from ternq_iree.llm.blocks.attention import Attention
from ternq_iree.llm.blocks.batch import Batch
from ternq_iree.llm.blocks.block import Config
from ternq_iree.llm.blocks.delta_net import DeltaNet
from ternq_iree.llm.blocks.experts import Experts
from ternq_iree.llm.blocks.feed_forward import FeedForward

CONFIG = Config(4, 256, 1e-6, "silu", (0.5,) * 32, 1.0, False, 4096, "int8", experts_used=8)


def expert_matrices(count, width):
    return {f"ffn_{n}_exps": (count, width, 2048) for n in ("gate", "up")} | {"ffn_down_exps": (count, 2048, width)}


# Each block, with the shapes of its packed weights and of its float32 ones. The first of those is its norm.
BLOCKS = {
    "delta_net": (
        DeltaNet,
        {"attn_qkv": (10240, 5120), "attn_gate": (6144, 5120), "ssm_out": (5120, 6144)}
        | {"ssm_alpha": (48, 5120), "ssm_beta": (48, 5120)},
        {"attn_norm": (5120,), "ssm_conv1d": (4, 10240), "ssm_a": (48,), "ssm_dt": (48,), "ssm_norm": (128,)},
    ),
    "attention": (
        Attention,
        {"attn_q": (6144, 5120), "attn_gate": (6144, 5120), "attn_output": (5120, 6144)}
        | {"attn_k": (1024, 5120), "attn_v": (1024, 5120)},
        {"attn_norm": (5120,), "attn_q_norm": (256,), "attn_k_norm": (256,)},
    ),
    "feed_forward": (
        FeedForward,
        {"ffn_gate": (17408, 5120), "ffn_up": (17408, 5120), "ffn_down": (5120, 17408)},
        {"ffn_norm": (5120,)},
    ),
    "experts": (Experts, expert_matrices(128, 768), {"ffn_norm": (2048,), "ffn_gate_inp": (128, 2048)}),
    "shared_expert": (
        Experts,
        expert_matrices(256, 512)
        | {"ffn_gate_shexp": (512, 2048), "ffn_up_shexp": (512, 2048), "ffn_down_shexp": (2048, 512)},
        {"ffn_norm": (2048,), "ffn_gate_inp": (256, 2048), "ffn_gate_inp_shexp": (1, 2048)},
    ),
}
# Unrotated and rotated.
COUNTS = {"delta_net": (3, 5), "attention": (4, 5), "feed_forward": (2, 4), "experts": (5, 6), "shared_expert": (6, 8)}
PORTABLE_COUNTS = COUNTS | {"attention": (3, 5)}
GPUS = [("cuda", "sm_90"), ("vulkan-spirv", "nvidia")]
# Bonsai 8B's.
LAYER = [
    (
        Attention,
        {"attn_q": (4096, 4096), "attn_k": (1024, 4096), "attn_v": (1024, 4096), "attn_output": (4096, 4096)},
        {"attn_norm": (4096,), "attn_q_norm": (128,), "attn_k_norm": (128,)},
    ),
    (
        FeedForward,
        {"ffn_gate": (12288, 4096), "ffn_up": (12288, 4096), "ffn_down": (4096, 12288)},
        {"ffn_norm": (4096,)},
    ),
]
LAYER_CONFIG = dataclasses.replace(CONFIG, key_heads=8, head_size=128, frequencies=(0.5,) * 64)


def packed(name, shape, is_rotated):
    """As in Bonsai 27B, or in Bonsai 2, whose two small matrices are unrotated floats."""
    is_small, (*leading, rows, depth) = name in ("ssm_alpha", "ssm_beta"), shape
    fmt = ("bf16" if is_small else "pq2_0") if is_rotated else "q1_0"
    leaves = (jax.ShapeDtypeStruct((*leading, *s), "i4") for s in layout_of(format_named(fmt)).shapes(rows, depth))
    turn = rotation(depth, min(depth & -depth, 1024)) if is_rotated and not is_small else None
    return tq.QuantizedArray(*leaves, fmt, None, turn)


def decoding(block, is_rotated, config=CONFIG, tokens=1):
    """A function, and its arguments' shapes."""
    kind, matrices, floats = block
    weights = {part: packed(part, shape, is_rotated) for part, shape in matrices.items()}
    weights |= {part: jax.ShapeDtypeStruct(shape, "f4") for part, shape in floats.items()}
    x = jax.ShapeDtypeStruct((tokens, *next(iter(floats.values()))), "f4")
    state, each = kind(config, weights).state_shapes(8, 4096), jax.ShapeDtypeStruct((tokens,), np.int32)
    leaves, tree = jax.tree.flatten([weights, x, Batch(jax.ShapeDtypeStruct((tokens, 1), np.int32), each, each), state])

    def advance(*leaves):
        weights, *arguments = tree.unflatten(leaves)
        return kind(config, weights).advance(*arguments)

    return advance, leaves


def each_case(test):
    """By default each GPU takes a block either rotated or not."""
    cases = [
        (name, is_rotated, *gpu)
        for number, name in enumerate(BLOCKS)
        for is_rotated in (False, True)
        for place, gpu in enumerate(GPUS)
        if os.environ.get("TERNQ_FULL_SWEEP") or (number + is_rotated + place) % 2
    ]
    return pytest.mark.parametrize(("name", "is_rotated", "target", "arch"), cases)(test)


def count(advance, leaves, target, arch):
    options = Options(device_named(target, arch), donated=(len(leaves) - 1,))  # the state, if it has one
    text = build.text_at(tracing.trace(advance, leaves).located, options, "fusions")
    return text.count("flow.dispatch") + text.count('"ternq.fusion"')


@each_case
def test_a_block(name, is_rotated, target, arch):
    expected = COUNTS if target == "cuda" else PORTABLE_COUNTS
    assert count(*decoding(BLOCKS[name], is_rotated), target, arch) == expected[name][is_rotated]


@pytest.mark.parametrize(
    "row",
    [
        pytest.param(row, id=row.arch, marks=() if row.arch in ("nvidia", "apple-m") else pytest.mark.long)
        for row in DEVICES
        if row.target not in (CPU, CUDA)
    ],
)
def test_a_layer_of_the_8b_shape(row):
    """The BC-250 keeps its norms apart, and 16 KiB of shared memory cannot hold the down projection's activations.

    Where attention has few splits, an int8 mat-vec joins them.
    """
    expected = 8 if row.float_rows else 7 if row.arch == "generic-dot" else 6
    expected -= row.arch in ("nvidia", "intel", "generic-dot", "gfx1102", "gfx1200")
    assert sum(count(*decoding(block, False, LAYER_CONFIG), row.target, row.arch) for block in LAYER) == expected
