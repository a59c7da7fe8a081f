"""The fused parts of a hybrid model's layers, in the emulators of CUDA, Metal and ROCm."""

import fused_layers
import pytest
import test_cuda_emulated
import test_metal
import test_rocm_emulated
from fused_layers import full_sweep
from generated import generate
from reference import same_bits

CASES = {
    "experts": lambda: fused_layers.experts(2),
    "rotated": lambda: fused_layers.delta_net_inputs(1, is_rotated=True),
    "unrotated": lambda: fused_layers.delta_net_inputs(2, is_rotated=False),
    "attention": lambda: fused_layers.gated_attention(1),
    "embedding": lambda: fused_layers.embedding("ptq1_0", 1280, 256),
}


def emulated(case, launcher, target, arch, folder):
    code = generate(case.function, case.arguments, target, arch, folder)
    results = code.run(case.arguments, launcher(code))
    case.check(results, next(step.kernel for step in code.steps if "f16" not in step.format))
    return results


@full_sweep
@pytest.mark.parametrize("name", list(CASES)[1:])
def test_on_cuda(name, tmp_path):
    emulated(CASES[name](), test_cuda_emulated.launcher, "cuda", "sm_90", tmp_path)


@pytest.mark.parametrize("layer", [fused_layers.experts, fused_layers.normed_glu])
def test_layers_on_cuda_give_a_token_the_same_bits_alone(layer, tmp_path):
    alone, together = (
        emulated(layer(tokens), test_cuda_emulated.launcher, "cuda", "sm_90", tmp_path / str(tokens))
        for tokens in (1, 2)
    )
    assert all(same_bits(one, both[:1]) for one, both in zip(alone, together, strict=True))


@pytest.mark.parametrize(
    ("depth", "block"),
    [
        (1024, 1024),
        *(
            pytest.param(*case, marks=pytest.mark.long)
            for case in [(384, 2), (1280, 256), (2048, 32), (6144, 1024), (4096, 4096)]
        ),
    ],
)
def test_rotations_on_cuda_give_a_token_the_same_bits_alone(depth, block, tmp_path):
    alone, together = (
        emulated(
            fused_layers.rotations(n, depth, block), test_cuda_emulated.launcher, "cuda", "sm_90", tmp_path / str(n)
        )
        for n in (1, 2)
    )
    assert all(same_bits(one, both[:1]) for one, both in zip(alone, together, strict=True))


@pytest.mark.long
def test_a_prefills_rotations_on_cuda(tmp_path):
    """One workgroup takes a whole token, and its last turn is short."""
    emulated(fused_layers.rotations(33, 2560, 512), test_cuda_emulated.launcher, "cuda", "sm_90", tmp_path)


@full_sweep
@pytest.mark.parametrize("name", CASES)
def test_on_metal(name, tmp_path):
    emulated(CASES[name](), test_metal.launcher, "metal-spirv", "apple-m", tmp_path)


@pytest.fixture
def amd_emulator(monkeypatch):
    yield from test_rocm_emulated.emulator.__wrapped__(monkeypatch)


@full_sweep
@pytest.mark.usefixtures("amd_emulator")
@pytest.mark.parametrize("name", CASES)
def test_on_rocm(name, tmp_path):
    emulated(CASES[name](), test_rocm_emulated.launcher, "rocm", "gfx1100", tmp_path)


def check_feed_forward(launcher, target, arch, folder, **settings):
    alone, together = (
        emulated(fused_layers.feed_forward(tokens, **settings), launcher, target, arch, folder / str(tokens))
        for tokens in (1, 5)
    )
    assert same_bits(alone[0], together[0][:1])


@pytest.mark.long
@pytest.mark.parametrize("group", [64, 128])  # `gpu-float`, and `gpu-popcount`
def test_a_feed_forward_block_on_metal_gives_a_token_the_same_bits_alone(group, tmp_path):
    check_feed_forward(test_metal.launcher, "metal-spirv", "apple-m", tmp_path, group=group)


@pytest.mark.usefixtures("amd_emulator")
@pytest.mark.parametrize("precision", ["int8", "exact"])
def test_a_feed_forward_block_on_rocm_gives_a_token_the_same_bits_alone(precision, tmp_path):
    check_feed_forward(test_rocm_emulated.launcher, "rocm", "gfx1100", tmp_path, precision=precision)
