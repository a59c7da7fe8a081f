"""Which devices this machine has, as rows of the device table."""

import ctypes
import functools
import platform
import re
import sys
from collections.abc import Sequence
from dataclasses import dataclass

import iree.runtime as rt
import numpy as np

from ternq_iree import devices
from ternq_iree.devices import CPU, CUDA, DRIVERS, METAL, ROCM, VULKAN, Device
from ternq_iree.errors import TernqError
from ternq_iree.runtime import vulkan_probe

MACHINES = {"amd64": "x86_64", "arm64": "aarch64"}
_NUMPY_FEATURE_NAMES = {"fma": "FMA3", "neon": "ASIMD", "dotprod": "ASIMDDP"}
# What to do if IREE's runtime lacks a target's driver, and if the driver does not start.
_WAYS_OUT = {
    CUDA: ("the Linux and Windows wheels have it", "check NVIDIA's driver"),
    VULKAN: ("the Linux and Windows wheels have it", "install the Vulkan loader and your GPU's driver, or lavapipe"),
    METAL: ("only the macOS wheel has it", "Metal did not start"),
    ROCM: ("the Linux wheel has it", "install ROCm, with libamdhip64 on the library path"),
}
_CUDA_MAJOR, _CUDA_MINOR = 75, 76  # CUdevice_attribute


@dataclass(frozen=True)
class Present:
    name: str
    device: Device  # the best row for it
    runs: frozenset[str]  # every architecture whose code it runs
    is_accelerator: bool = True
    index: int = 0  # among its driver's devices


@functools.cache
def probe(target: str) -> Present | str:
    """The target's device, or why there is none."""
    if target != CPU and DRIVERS[target] not in rt.query_available_drivers():
        return f"this build of iree-base-runtime has no {DRIVERS[target]} driver; {_WAYS_OUT[target][0]}"
    probes = {CPU: _probe_cpu, CUDA: _probe_cuda, VULKAN: _probe_vulkan, METAL: _probe_metal, ROCM: _probe_rocm}
    try:
        return probes[target]()
    except (OSError, RuntimeError, ValueError) as error:
        return f"{_WAYS_OUT[target][1]} ({str(error).splitlines()[0]})"


def find(target: str) -> Present | None:
    found = probe(target)
    return found if isinstance(found, Present) else None


def require(target: str) -> Present:
    found = probe(target)
    if isinstance(found, str):
        raise TernqError(_absent(target, found))
    return found


def why_unable(device: Device) -> str | None:
    """Code for another architecture could crash the process or give wrong numbers, so it is never loaded."""
    present = probe(device.target)
    if isinstance(present, str):
        return _absent(device.target, present)
    if device.arch in present.runs:
        return None
    lacking = [need for need in device.requirements if need not in present.device.requirements]
    return (
        f"this function was compiled for {device.arch}, which {present.name} cannot run: it needs "
        f"{', '.join(lacking)}; compile it with arch={present.device.arch!r}, or with no arch"
    )


def require_able_to_run(device: Device) -> None:
    if reason := why_unable(device):
        raise TernqError(reason)


def first_able(candidates: Sequence[Device]) -> Device | None:
    """The first that can run here. A GPU that the CPU emulates comes last."""
    able = [device for device in candidates if why_unable(device) is None]
    return min(able, key=lambda device: not (device.is_cpu or require(device.target).is_accelerator), default=None)


def _absent(target: str, reason: str) -> str:
    return f"no {target} device: {reason}. `ternq-iree devices` lists the targets that can run here"


def resolve_device(target: str | None, arch: str | None) -> Device:
    """What to compile for. With no target, a GPU if there is one, else the CPU."""
    if target is None and arch is not None:
        raise TernqError(f"arch={arch!r} needs its target too: one of {', '.join(devices.TARGETS)}")
    if target is None:
        # Metal and ROCm have never run on hardware, so they have to be asked for.
        target = next((gpu for gpu in (CUDA, VULKAN) if (found := find(gpu)) and found.is_accelerator), CPU)
    devices.check_target(target)
    if arch is not None:
        return devices.device_named(target, arch)
    if target == CPU or find(target):
        return require(target).device
    return devices.device_named(target, devices.DEFAULT_ARCH[target])


def _present(name: str, rows: list[Device], is_accelerator: bool = True, index: int = 0) -> Present:
    return Present(name, rows[0], frozenset(row.arch for row in rows), is_accelerator, index)


def _probe_cpu() -> Present | str:
    machine = MACHINES.get(platform.machine().lower(), platform.machine().lower())
    features = np._core._multiarray_umath.__cpu_features__  # type: ignore[attr-defined]
    rows = [
        row
        for row in devices.devices_of(CPU)
        if row.machine == machine and all(features.get(_NUMPY_FEATURE_NAMES.get(f, f.upper())) for f in row.features)
    ]
    return _present(f"this {machine} CPU", rows, False) if rows else f"{machine} is neither x86-64 nor 64-bit Arm"


def cuda_library() -> ctypes.CDLL:
    return ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")


def _probe_cuda() -> Present | str:
    try:
        cuda = cuda_library()
    except OSError:
        return "NVIDIA's driver is not installed"
    name, major, minor = ctypes.create_string_buffer(256), ctypes.c_int(), ctypes.c_int()
    if status := (
        cuda.cuInit(0)
        or cuda.cuDeviceGetName(name, len(name), 0)
        or cuda.cuDeviceGetAttribute(ctypes.byref(major), _CUDA_MAJOR, 0)
        or cuda.cuDeviceGetAttribute(ctypes.byref(minor), _CUDA_MINOR, 0)
    ):
        return f"NVIDIA's driver found no usable GPU (CUDA error {status})"
    capability = 10 * major.value + minor.value
    older = [row for row in devices.devices_of(CUDA) if row.capability <= capability]
    if not older:
        return f"{name.value.decode()} is sm_{capability}, and the oldest supported is sm_61"
    # PTX runs on newer chips too, except for Hopper's own instructions.
    return _present(name.value.decode(), [r for r in older if "wgmma" not in r.matrix or r.capability == capability])


def _reports(target: str) -> list[tuple[str, str]]:
    """The name of each device of an IREE driver, and IREE's report on it."""
    driver = rt.get_driver(DRIVERS[target])
    return [(entry["name"], driver.dump_device_info(entry["device_id"])) for entry in driver.query_available_devices()]


def _probe_vulkan() -> Present | str:
    usable = [
        (index, vulkan_probe.describe(report))
        for index, (_, report) in enumerate(_reports(VULKAN))
        if "feature_tier[vulkan-1.3]: supported" in report
    ]
    if not usable:
        return "no installed Vulkan driver has version 1.3"
    index, best = min(usable, key=lambda item: (item[1].kind == "cpu", "discrete" not in item[1].kind))
    rows = [row for row in devices.devices_of(VULKAN) if best.can_run(row)]
    return _present(best.name, sorted(rows, key=lambda row: not best.is_described_by(row)), best.kind != "cpu", index)


def _probe_metal() -> Present | str:
    found = [(index, name) for index, (name, report) in enumerate(_reports(METAL)) if "gpu-family: apple" in report]
    return _present(found[0][1], devices.devices_of(METAL), index=found[0][0]) if found else "there is no Apple GPU"


def _probe_rocm() -> Present | str:
    reports = _reports(ROCM)
    for row in devices.devices_of(ROCM):
        for index, (name, report) in enumerate(reports):
            if re.search(rf"gpu-arch-name: {row.arch}\b", report):
                return _present(name, [row], index=index)
    chips = [chip for _, report in reports for chip in re.findall(r"gpu-arch-name: (\w+)", report)]
    return f"{', '.join(chips)} is not in the device table; use {VULKAN}" if chips else "ROCm found no GPU"
