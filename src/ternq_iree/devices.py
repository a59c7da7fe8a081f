"""What the compiler knows of each device, as rows of data. Nothing here looks at the machine: see `runtime.detect`."""

import dataclasses
from dataclasses import dataclass

from ternq_iree.errors import TernqError

CPU, CUDA, VULKAN = "llvm-cpu", "cuda", "vulkan-spirv"
TARGETS = (CPU, CUDA, VULKAN)


@dataclass(frozen=True)
class Device:
    target: str
    arch: str
    summary: str
    measured: bool = False  # its tilings were timed on such hardware
    dot: str = ""  # the instruction for int8 dot products
    matrix: tuple[str, ...] = ()  # the int8 matrix instructions

    # CPUs
    machine: str = ""  # the first part of the LLVM triple
    features: tuple[str, ...] = ()  # LLVM's names
    vector_bits: int = 0
    vector_registers: int = 0

    # GPUs
    subgroup: int = 0  # 0 where it is not known, and nothing may depend on it
    shared_bytes: int = 0
    max_threads: int = 0
    max_groups: tuple[int, int] = (2**31 - 1, 2**31 - 1)  # along x, and along y or z
    units: int = 0  # multiprocessors of a typical card, for sizing grids
    columns: int = 8  # the most tokens that a mat-vec's thread takes at once
    capability: int = 0  # CUDA's compute capability, times ten
    buffer_addresses: bool = False  # Vulkan kernels take pointers, which dispatch sooner than descriptors

    @property
    def is_cpu(self) -> bool:
        return self.target == CPU

    @property
    def is_spirv(self) -> bool:
        return self.target == VULKAN

    @property
    def converts_float16(self) -> bool:
        """Whether an instruction converts float16, keeping subnormals. Vulkan allows drivers to flush them."""
        return not self.is_spirv and (self.machine != "x86_64" or "f16c" in self.features)


_AVX2 = ("avx", "avx2", "fma", "f16c")
_AVX512 = (*_AVX2, "avx512f", "avx512bw", "avx512dq", "avx512vl", "avx512vnni")


def _cpu(arch: str, summary: str, machine: str, features: tuple[str, ...], dot: str, bits: int) -> Device:
    registers = 32 if bits == 512 or machine == "aarch64" else 16
    return Device(
        CPU,
        arch,
        summary,
        measured=arch in ("avx512", "avx2"),
        dot=dot,
        machine=machine,
        features=features,
        vector_bits=bits,
        vector_registers=registers,
    )


def _cuda(capability: int, summary: str, shared_kib: int, units: int) -> Device:
    return Device(
        CUDA,
        f"sm_{capability}",
        summary,
        measured=capability == 90,
        dot="dp4a",
        matrix=("mma", "wgmma") if capability == 90 else ("mma",) if capability >= 80 else (),
        subgroup=32,
        shared_bytes=shared_kib * 1024,
        max_threads=1024,
        max_groups=(2**31 - 1, 65535),
        units=units,
        capability=capability,
    )


# Vulkan 1.3's guaranteed limits.
_ANY_VULKAN = Device(
    VULKAN, "generic", "any Vulkan 1.3 device", shared_bytes=16384, max_threads=128, max_groups=(65535, 65535), units=16
)


def _vulkan(arch: str, summary: str, **differences: object) -> Device:
    return dataclasses.replace(_ANY_VULKAN, arch=arch, summary=summary, **differences)  # type: ignore[arg-type]


# Within a target and machine, rows go from the most capable to the least: detection takes the first that fits.
DEVICES = (
    _cpu("avx512", "AVX-512 VNNI and VBMI: Ice Lake, Zen 4", "x86_64", (*_AVX512, "avx512vbmi"), "vpdpbusd", 512),
    _cpu("avx512-vnni", "AVX-512 VNNI: Cascade Lake", "x86_64", _AVX512, "vpdpbusd", 512),
    _cpu("avx2", "AVX2 and FMA: Haswell, Zen", "x86_64", _AVX2, "vpmaddubsw", 256),
    _cpu("x86-64", "any x86-64", "x86_64", (), "", 128),
    _cpu("neon-dot", "Arm dot product: Armv8.2, Apple M", "aarch64", ("neon", "dotprod"), "sdot", 128),
    _cpu("arm64", "any 64-bit Arm", "aarch64", ("neon",), "", 128),
    _cuda(120, "Blackwell: RTX 50", 99, 84),
    _cuda(100, "Blackwell: B200", 227, 148),
    _cuda(90, "Hopper: H100, H200", 227, 132),
    _cuda(89, "Ada: RTX 40, L4", 99, 76),
    _cuda(86, "Ampere: RTX 30, A10", 99, 68),
    _cuda(80, "Ampere: A100", 163, 108),
    _cuda(75, "Turing: RTX 20, T4", 48, 40),
    _cuda(70, "Volta: V100", 48, 80),
    _cuda(61, "Pascal: GTX 10", 48, 20),
    _vulkan(
        "nvidia",
        "NVIDIA",
        measured=True,
        dot="OpSDot",
        subgroup=32,
        shared_bytes=49152,
        max_threads=1024,
        units=132,
        buffer_addresses=True,
    ),
    _vulkan(
        "lavapipe", "Mesa's software device", dot="OpSDot", shared_bytes=32768, max_threads=1024, units=1, columns=2
    ),
    _vulkan("generic-dot", "any Vulkan 1.3 device, with integer dot products", dot="OpSDot"),
    _ANY_VULKAN,
)

DEFAULT_ARCH = {CUDA: "sm_80", VULKAN: "generic"}  # for a target whose device is absent

_ALIASES = {
    "sm_90a": "sm_90",
    **dict.fromkeys(("znver4", "znver5", "icelake-server", "sapphirerapids"), "avx512"),
    "cascadelake": "avx512-vnni",
    **dict.fromkeys(("haswell", "skylake", "alderlake", "znver2", "znver3", "x86-64-v3"), "avx2"),
    **dict.fromkeys(("neoverse-n1", "cortex-a76", "apple-m1"), "neon-dot"),
}


def check_target(target: str) -> None:
    if target not in TARGETS:
        raise TernqError(f"unknown target {target!r}; choose one of {', '.join(TARGETS)}")


def devices_of(target: str) -> list[Device]:
    check_target(target)
    return [device for device in DEVICES if device.target == target]


def device_named(target: str, arch: str) -> Device:
    known = {device.arch: device for device in devices_of(target)}
    name = _ALIASES.get(arch.lower(), arch.lower()) if isinstance(arch, str) else None
    if name not in known:
        raise TernqError(f"unknown architecture {arch!r} for {target}; choose one of {', '.join(known)}")
    return known[name]
