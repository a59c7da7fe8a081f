"""Which row a device gets, from reports like those that drivers give."""

import dataclasses

import pytest

import ternq_iree as tq
from ternq_iree.runtime import detect, vulkan_probe

NVIDIA, AMD, INTEL = 0x10DE, 0x1002, 0x8086
WIDE, SQUARE = (16, 16, 32), (16, 16, 16)


def vulkan_device(monkeypatch, vendor, model, sizes, shapes=(), stages=0x20, limits=(49152, 1024)):
    report = (
        f"name: a GPU\ntype: discrete_gpu\nvendor_id: {vendor:#x}\ndevice_id: {model:#x}\n"
        "feature_tier[vulkan-1.3]: supported\nfeatures: shaderIntegerDotProduct=yes\n"
        f"subgroup: size={sizes[1]} minSubgroupSize={sizes[0]} maxSubgroupSize={sizes[1]} "
        f"requiredSubgroupSizeStages={stages:#010x}\n"
    )
    monkeypatch.setattr(detect, "_reports", lambda target: [("a GPU", report)])
    monkeypatch.setattr(vulkan_probe, "_ask_loader", lambda *_: (*limits, shapes))
    return detect.probe.__wrapped__("vulkan-spirv")


@pytest.mark.parametrize(
    ("arch", "facts"),
    [
        ("nvidia", (NVIDIA, 0x2330, (32, 32), [WIDE])),
        ("nvidia-dot", (NVIDIA, 0x1B80, (32, 32))),
        ("bc-250", (AMD, 0x13FE, (32, 64))),
        ("rdna1", (AMD, 0x731F, (32, 64))),
        ("rdna2", (AMD, 0x73BF, (32, 64))),
        ("rdna3", (AMD, 0x744C, (32, 64), [SQUARE])),
        ("rdna4", (AMD, 0x7550, (32, 64), [SQUARE])),
        ("intel-arc", (INTEL, 0xE20B, (16, 32), [(8, 16, 32)])),
        ("intel", (INTEL, 0x56A0, (8, 32), [(8, 8, 32)])),
        ("adreno", (0x5143, 1, (64, 128))),
        ("mali", (0x13B5, 1, (16, 16))),
        ("generic-dot", (0x1234, 1, (32, 32), [WIDE])),
        ("generic-dot", (0x13B5, 1, (16, 16), (), 0, (16384, 512))),  # too little shared memory for its vendor's row
    ],
)
def test_vulkan_rows(arch, facts, monkeypatch):
    assert vulkan_device(monkeypatch, *facts).device.arch == arch


@pytest.mark.parametrize(("sizes", "stages"), [((64, 64), 0x20), ((32, 64), 0)], ids=["too wide", "cannot be fixed"])
def test_matrices_are_refused_without_their_subgroup_size(sizes, stages, monkeypatch):
    present = vulkan_device(monkeypatch, AMD, 0x744C, sizes, [SQUARE], stages)
    assert present.device.arch == "rdna2"
    monkeypatch.setattr(detect, "probe", lambda target: present)
    with pytest.raises(tq.TernqError, match="compiled for rdna3, which a GPU cannot run"):
        tq.compile(abs, target="vulkan-spirv", arch="rdna3")(1.0)


def test_a_rocm_chip_runs_its_own_code_only(monkeypatch):
    reports = [("built in", "- gpu-arch-name: gfx1036\n"), ("MI300X", "- gpu-arch-name: gfx942:sramecc+:xnack-\n")]
    monkeypatch.setattr(detect, "_reports", lambda target: reports)
    assert dataclasses.astuple(detect._probe_rocm())[2:] == ({"gfx942"}, True, 1)
    del reports[1]
    assert detect._probe_rocm() == "gfx1036 is not in the device table; use vulkan-spirv"


def test_a_runtime_without_the_driver_says_so(monkeypatch):
    monkeypatch.setattr(detect.rt, "query_available_drivers", lambda: ["local-sync"])
    monkeypatch.setattr(detect, "probe", detect.probe.__wrapped__)
    with pytest.raises(tq.TernqError, match="iree-base-runtime has no metal driver; only the macOS wheel has it"):
        tq.compile(abs, target="metal-spirv")(1.0)
