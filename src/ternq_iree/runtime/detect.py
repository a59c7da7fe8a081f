"""Which devices this machine has, as rows of the device table."""

import ctypes
import functools
import platform
import re
import sys
from dataclasses import dataclass

import iree.runtime as rt
import numpy as np

from ternq_iree import devices
from ternq_iree.devices import CPU, CUDA, VULKAN, Device
from ternq_iree.errors import TernqError

_MACHINES = {"amd64": "x86_64", "arm64": "aarch64"}
_NUMPY_FEATURE_NAMES = {"fma": "FMA3", "neon": "ASIMD", "dotprod": "ASIMDDP"}
_VULKAN_VENDORS = {0x10DE: "nvidia"}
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
    return {CPU: _probe_cpu, CUDA: _probe_cuda, VULKAN: _probe_vulkan}[target]()


def find(target: str) -> Present | None:
    found = probe(target)
    return found if isinstance(found, Present) else None


def require(target: str) -> Present:
    found = probe(target)
    if isinstance(found, str):
        raise TernqError(f"no {target} device: {found}. `ternq-iree devices` lists the targets that can run here")
    return found


def require_able_to_run(device: Device) -> None:
    """Code for another architecture could crash the process or give wrong numbers, so it is never loaded."""
    present = require(device.target)
    if device.arch not in present.runs:
        raise TernqError(
            f"this function was compiled for {device.arch}, which {present.name} cannot run; "
            f"compile it with arch={present.device.arch!r}, or with no arch"
        )


def resolve_device(target: str | None, arch: str | None) -> Device:
    """What to compile for. With no target, a GPU if there is one, else the CPU."""
    if target is None and arch is not None:
        raise TernqError(f"arch={arch!r} needs its target too: one of {', '.join(devices.TARGETS)}")
    if target is None:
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
    machine = _MACHINES.get(platform.machine().lower(), platform.machine().lower())
    features = np._core._multiarray_umath.__cpu_features__  # type: ignore[attr-defined]
    rows = [
        row
        for row in devices.devices_of(CPU)
        if row.machine == machine and all(features.get(_NUMPY_FEATURE_NAMES.get(f, f.upper())) for f in row.features)
    ]
    return _present(f"this {machine} CPU", rows, False) if rows else f"{machine} is neither x86-64 nor 64-bit Arm"


def _probe_cuda() -> Present | str:
    try:
        cuda = ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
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


def _probe_vulkan() -> Present | str:
    try:
        driver = rt.get_driver("vulkan")
        reports = [driver.dump_device_info(entry["device_id"]) for entry in driver.query_available_devices()]
    except (RuntimeError, ValueError) as error:
        return f"install the Vulkan loader and your GPU's driver, or Mesa's lavapipe ({str(error).splitlines()[0]})"
    usable = [
        (index, report) for index, report in enumerate(reports) if "feature_tier[vulkan-1.3]: supported" in report
    ]
    if not usable:
        return "no installed Vulkan driver has version 1.3"

    def field(report: str, name: str) -> str:
        match = re.search(rf"^{name}: (.*)$", report, re.MULTILINE)
        return match[1] if match else ""

    index, report = min(
        usable, key=lambda item: (field(item[1], "type") == "cpu", "discrete" not in field(item[1], "type"))
    )
    own = (
        "lavapipe" if field(report, "driver") == "llvmpipe" else _VULKAN_VENDORS.get(int(field(report, "vendor_id"), 0))
    )
    has_dot = "shaderIntegerDotProduct=yes" in report
    rows = [row for row in devices.devices_of(VULKAN) if row.arch == own or row.arch.startswith("generic")]
    return _present(
        field(report, "name"), [r for r in rows if has_dot or not r.dot], field(report, "type") != "cpu", index
    )
