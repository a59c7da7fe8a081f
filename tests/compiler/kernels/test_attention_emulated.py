"""Attention on the matrix units of CUDA and Metal, in their emulators."""

import numpy as np
import pytest
import test_cuda_emulated
import test_metal
from attention_cases import EXACT, ROUNDED
from batch_cases import DECODING, ENCODERS, PREFILL, BatchCase
from fused_layers import WRITING
from generated import check_attention, generate
from reference import error, same_bits

from ternq_iree.compiler import build
from ternq_iree.passes.iree_workarounds.call_simdgroup_matrices import with_products


@pytest.mark.parametrize(
    ("arch", "family", "case"),
    [
        *(("sm_90", "wgmma-attention", case) for case in ROUNDED),
        *(("sm_90", "mma-attention-exact", case) for case in EXACT),
        ("sm_86", "mma-attention", ROUNDED[0]),
        ("sm_80", "mma-attention", ROUNDED[1]),
        ("sm_75", "mma-attention", ROUNDED[2]),
        ("sm_75", "mma-attention-exact", EXACT[1]),
    ],
    ids=str,
)
def test_tensor_cores(arch, family, case, tmp_path):
    check_attention(test_cuda_emulated.launcher, "cuda", arch, family, case, tmp_path)


@pytest.mark.parametrize("case", ROUNDED, ids=str)
def test_simdgroups(case, tmp_path):
    check_attention(test_metal.launcher, "metal-spirv", "apple-m", "simdgroup-attention", case, tmp_path)


def test_the_metal_executable_calls_its_matrices(tmp_path):
    """The emulator reads IREE's source, which has the stand-in."""
    code = generate(ROUNDED[1].function, ROUNDED[1].arguments(), "metal-spirv", "apple-m", tmp_path)
    module = build.build(code.stablehlo, code.options).vmfb
    assert with_products(code.files(".metal", "attention")[0].read_bytes()) + b"\0" in module
    assert b"simdgroup_multiply_accumulate" in module
    assert b"smoothstep" not in module


@pytest.mark.parametrize(
    ("arch", "family", "case"),
    [
        *(("sm_90", "mma-attention-exact", case) for case in (*DECODING, PREFILL[1])),
        ("sm_90", "wgmma-attention", PREFILL[0]),
        ("sm_86", "mma-attention", PREFILL[2]),
        ("sm_90", "mma-attention-exact", WRITING),
        ("sm_75", "mma-attention-exact", DECODING[0]),
        *(("sm_70", "team-attention", case) for case in (DECODING[0], DECODING[2], WRITING)),
        ("sm_70", "gpu-attention", DECODING[1]),
        ("apple-m", "gpu-attention", DECODING[0]),
        pytest.param("apple-m", "gpu-attention", WRITING, marks=pytest.mark.long),
        ("apple-m", "simdgroup-attention", PREFILL[2]),
    ],
    ids=str,
)
def test_a_batch(arch, family, case, tmp_path):
    run, code = emulated(case, arch, tmp_path)
    assert f'kernel = "{family}"' in build.text_at(code.stablehlo, code.options, "dispatches")
    case.check(run)


@pytest.mark.long
@pytest.mark.parametrize(("arch", "padding"), [("sm_90", 0), ("sm_90", 32), ("sm_70", 2)])
def test_sequences_of_one_slot_see_each_others_new_rows(arch, padding, tmp_path):
    """They lie on both sides of a tile's end, and the first one starts before the cache does."""
    case = BatchCase(padding + 3, 2, 4, 2, 128, 300, units=8, spare_slots=-padding)
    run, _ = emulated(case, arch, tmp_path)
    places = [0] * padding + [-1, 127, 125], [-1] * padding + [1] * 3, [2] * case.sequences
    cache, q, k, v, position, slots, count = case.arguments(*places)
    cache[1, :, :, 0] = cache[1, :, :, 125:] = np.nan
    y, after = run(cache, q, k, v, position, slots, count)
    assert same_bits(after[1, 1, :, [0, 127, 128, 125, 126]], np.float16(v.reshape(-1, 2, 128)[-5:]))
    assert not y[:-2].any()
    for b in (-2, -1):
        assert error(y[b], case.alone.expected(q[b], after[1], position[b])) <= case.alone.bound


@pytest.mark.long
@pytest.mark.parametrize("case", ENCODERS, ids=str)
@pytest.mark.parametrize("arch", ["sm_90", "apple-m"])
def test_an_encoder(arch, case, tmp_path):
    run, _ = emulated(case, arch, tmp_path)
    case.check(lambda *arguments: run(*arguments)[0])


def emulated(case, arch, folder):
    target, emulator = ("metal-spirv", test_metal) if arch == "apple-m" else ("cuda", test_cuda_emulated)
    code = generate(case.function, case.arguments(), target, arch, folder, adapted=case.on)
    launch = emulator.launcher(code)
    return lambda *arguments: code.run(arguments, launch), code
