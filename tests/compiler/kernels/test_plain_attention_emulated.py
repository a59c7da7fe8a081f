"""The kernels for attention in plain JAX, in the emulators of CUDA and Metal, and through each target's own checks."""

import plain_attention
import pytest
import test_cuda_emulated
import test_metal
from generated import generate
from plain_attention import EXTREMES, RAISED, SKIPPED_EXTREMES, SPLIT_EXTREMES
from test_device_rows import CHECKS

from ternq_iree.core.devices import device_named

pytestmark = pytest.mark.long


def emulated(case, folder, target="cuda", arch="sm_90"):
    code = generate(case.function, case.arguments(), target, arch, folder)
    launch = (test_cuda_emulated if target == "cuda" else test_metal).launcher(code)
    return code, lambda *arguments: code.run(arguments, launch)


@pytest.mark.parametrize("name", RAISED)
def test_cuda(name, tmp_path):
    code, run = emulated(case := RAISED[name], tmp_path)
    assert code.files(".ptx", f"{'mma' if case.tokens > 8 else 'float'}_softmax_attention")
    case.check(run)


@pytest.mark.parametrize("arch", ["sm_90", "sm_75"])
@pytest.mark.parametrize("case", [EXTREMES, SPLIT_EXTREMES, SKIPPED_EXTREMES], ids=["whole", "split", "skipped"])
def test_extremes(case, arch, tmp_path):
    plain_attention.check_extremes(case, emulated(case, tmp_path, arch=arch)[1])


@pytest.mark.parametrize("name", ["lengths", "split_context"])
def test_metal_source(name, tmp_path):
    RAISED[name].check(emulated(RAISED[name], tmp_path, "metal-spirv", "apple-m")[1])


@pytest.mark.parametrize(
    ("target", "arch"),
    [
        ("cuda", "sm_86"),
        ("vulkan-spirv", "generic"),
        ("vulkan-spirv", "nvidia"),
        ("rocm", "gfx942"),
        ("rocm", "gfx1100"),
    ],
)
def test_other_devices_compile(target, arch, tmp_path):
    code = generate(RAISED["lengths"].function, RAISED["lengths"].arguments(), target, arch, tmp_path)
    assert code.files("", "softmax_attention")
    CHECKS[target](code, device_named(target, arch))
