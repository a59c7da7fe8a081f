"""What the compiler knows of each device, as rows of data. Nothing here looks at the machine: see `runtime.detect`."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from ternq_iree.core.errors import TernqError

TARGETS = CPU, CUDA, VULKAN, METAL, ROCM = "llvm-cpu", "cuda", "vulkan-spirv", "metal-spirv", "rocm"
DRIVERS = {CUDA: "cuda", VULKAN: "vulkan", METAL: "metal", ROCM: "hip"}  # IREE's names
_NVIDIA, _AMD, _INTEL, _QUALCOMM, _ARM, _MESA = 0x10DE, 0x1002, 0x8086, 0x5143, 0x13B5, 0x10005
_PTX_VERSIONS = {90: 84, 100: 86, 120: 87}  # wgmma on int8 needs 8.4; newer chips need the version that names them
_FIRST_CUDA_FOR_PTX = {78: (11, 8), 84: (12, 4), 86: (12, 7), 87: (12, 8)}
_LEAST_SHARED_AFTER_SM_80 = 99 * 1024


@dataclass(frozen=True)
class Device:
    target: str
    arch: str
    summary: str
    measured: bool = False  # only a label: its tilings were timed on such hardware
    dot: str = ""  # the instruction for int8 dot products
    matrix: tuple[str, ...] = ()  # the matrix instructions. All but Metal's take int8

    # CPUs
    machine: str = ""  # the first part of the LLVM triple
    features: tuple[str, ...] = ()  # LLVM's names
    vector_bits: int = 0
    vector_registers: int = 0

    # GPUs
    vendor: int = 0  # as Vulkan reports it; 0 for any
    models: range = range(0)  # the PCI ids that the row is for, if not all the vendor's
    subgroup: int = 0  # 0 where it is not known, and nothing may depend on it
    matrix_shape: tuple[int, ...] = ()  # tokens, rows and depth of a cooperative matrix, WMMA or MFMA
    shared_bytes: int = 0
    max_threads: int = 0
    max_groups: tuple[int, int] = (2**31 - 1, 2**31 - 1)  # along x, and along y or z
    units: int = 0  # multiprocessors of a typical card, for sizing grids
    columns: int = 16  # the most tokens that a mat-vec's thread takes at once
    float_rows: tuple[int, ...] = ()  # for 1, 2, ... tokens: the rows of a 32-thread workgroup in the float mat-vec
    capability: int = 0  # CUDA's compute capability, times ten
    ptx: int = 0  # the version of its PTX, times ten
    buffer_addresses: bool = False  # Vulkan kernels take pointers, which dispatch sooner than descriptors
    # Choices that pay only on some GPUs, and are on where they were timed.
    unrolls: bool = False  # the inner loops of attention and of int8 mat-vecs, which takes far longer to compile
    fuses_norm: bool = False  # `cuda-mma` computes the RMSNorm of up to 8 tokens itself
    fuses_rounding: bool = False  # `gpu-dot` rounds the activations of up to 8 tokens itself
    joins_dispatches: bool = False  # in a resident kernel. No row has it, since it is no faster: see `targets.resolve`

    @property
    def is_cpu(self) -> bool:
        return self.target == CPU

    @property
    def is_spirv(self) -> bool:
        return self.target in (VULKAN, METAL)

    @property
    def is_nvidia(self) -> bool:
        return self.vendor == _NVIDIA

    @property
    def max_bindings(self) -> int:
        """The buffers that IREE's runtime gives one dispatch. A Vulkan device may allow fewer."""
        return 32 if self.target in (CPU, VULKAN) else 16

    @property
    def oldest_cuda(self) -> tuple[int, int]:
        """The oldest version of CUDA whose driver reads its PTX."""
        return _FIRST_CUDA_FOR_PTX[self.ptx]

    @property
    def chip_requirement(self) -> str:
        return f"compute capability {self.capability / 10}{'' if 'wgmma' in self.matrix else ' or later'}"

    @property
    def driver_requirement(self) -> str:
        return "a driver for CUDA {}.{} or later".format(*self.oldest_cuda)

    @property
    def portable(self) -> "Device":
        """The row as default tilings see it. sm_80's code is what later chips get when none is named, so it keeps
        within their shared memory. A measured tiling may take all of the A100's."""
        return replace(self, shared_bytes=_LEAST_SHARED_AFTER_SM_80) if self.capability == 80 else self

    @property
    def requirements(self) -> list[str]:
        """What its code needs of a device, in words."""
        if self.is_cpu:
            return [self.machine, *self.features]
        if self.target == CUDA:
            return [self.chip_requirement, self.driver_requirement]
        if self.target != VULKAN:
            return [self.arch]
        needs = {
            "Vulkan 1.3": True,
            f"{self.shared_bytes} bytes of shared memory": True,
            f"{self.max_threads} threads in a workgroup": True,
            "integer dot products": self.dot,
            "64-bit integers": self.buffer_addresses,
            f"subgroups of {self.subgroup}": self.subgroup,
            f"int8 cooperative matrices of {'x'.join(map(str, self.matrix_shape))}": self.matrix_shape,
            "an NVIDIA GPU": self.is_nvidia,
        }
        return [need for need, applies in needs.items() if applies]

    @property
    def converts_bytes(self) -> bool:
        """Whether turning a byte into a float is as fast as a multiply-add."""
        return not self.is_cpu and not self.is_nvidia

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
        vendor=_NVIDIA,
        subgroup=32,
        shared_bytes=shared_kib * 1024,
        max_threads=1024,
        max_groups=(2**31 - 1, 65535),
        units=units,
        capability=capability,
        ptx=_PTX_VERSIONS.get(capability, 78),
        unrolls=capability == 90,
        fuses_norm=capability == 90,
    )


# Vulkan 1.3's guaranteed limits, and what rows add to them.
_ANY_VULKAN = Device(
    VULKAN, "generic", "any Vulkan 1.3 device", shared_bytes=16384, max_threads=128, max_groups=(65535, 65535), units=16
)
_WITH_DOT = replace(_ANY_VULKAN, dot="OpSDot")
_DESKTOP = replace(_WITH_DOT, shared_bytes=32768, max_threads=1024, units=40)
_GEFORCE = replace(_DESKTOP, vendor=_NVIDIA, subgroup=32, shared_bytes=49152)
_RADEON = replace(_DESKTOP, vendor=_AMD)
_PHONE = replace(_WITH_DOT, shared_bytes=32768, max_threads=256, units=6)
_LAVAPIPE = replace(_DESKTOP, vendor=_MESA, units=1, columns=2)  # wide kernels take it long to compile
# Published for the BC-250. The same tiling gained nothing on an Intel Arc B390, so no other row has it.
_BC_250_ROWS = (8, 8, 8, 8, 16, 8, 8, 8)


def _vulkan(like: Device, arch: str, summary: str, **differences: Any) -> Device:
    matrix = ("cooperative",) if "matrix_shape" in differences else ()
    return replace(like, arch=arch, summary=summary, matrix=matrix, **differences)


def _rocm(arch: str, summary: str, units: int, dot: str = "", matrix: str = "", depth: int = 16) -> Device:
    """A code object runs on its own chip only, so each has a row. RDNA3's WMMA is "wmma", and RDNA4's "wmma12"."""
    return Device(
        ROCM,
        arch,
        summary,
        dot=dot,
        matrix=(matrix,) if matrix else (),
        vendor=_AMD,
        subgroup=64 if arch.startswith("gfx9") else 32,
        matrix_shape=(16, 16, depth) if matrix else (),
        shared_bytes=65536,
        max_threads=1024,
        max_groups=(2**22 - 1, 65535),
        units=units,
        float_rows=_BC_250_ROWS if arch == "gfx1013" else (),
    )


# Within a target and machine, rows go from the most capable to the least: detection takes the first that fits.
DEVICES = (
    _cpu("avx512", "AVX-512 VNNI and VBMI: Ice Lake, Zen 4", "x86_64", (*_AVX512, "avx512vbmi"), "vpdpbusd", 512),
    _cpu("avx512-vnni", "AVX-512 VNNI: Cascade Lake", "x86_64", _AVX512, "vpdpbusd", 512),
    _cpu("avx-vnni", "AVX-VNNI: Alder Lake and later Intel Core", "x86_64", (*_AVX2, "avxvnni"), "vpdpbusd", 256),
    _cpu("avx2", "AVX2 and FMA: Haswell, Zen", "x86_64", _AVX2, "vpmaddubsw", 256),
    _cpu("x86-64", "any x86-64", "x86_64", (), "", 128),
    _cpu("neon-i8mm", "Arm int8 matrices: Graviton 3, Apple M2", "aarch64", ("neon", "dotprod", "i8mm"), "sdot", 128),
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
        _GEFORCE,
        "nvidia",
        "NVIDIA, from Turing on",
        measured=True,
        matrix_shape=(16, 16, 32),
        units=132,
        buffer_addresses=True,
        unrolls=True,
        fuses_rounding=True,
    ),
    _vulkan(_GEFORCE, "nvidia-dot", "NVIDIA without cooperative matrices", units=20),
    _vulkan(_RADEON, "bc-250", "AMD BC-250", models=range(0x13FE, 0x13FF), dot="", units=24, float_rows=_BC_250_ROWS),
    _vulkan(_RADEON, "rdna1", "AMD RDNA1: RX 5000", models=range(0x7310, 0x7380), dot=""),
    _vulkan(_RADEON, "rdna4", "AMD RDNA4", models=range(0x7550, 0x75A0), subgroup=32, matrix_shape=(16, 16, 16)),
    _vulkan(_RADEON, "rdna3", "AMD RDNA3: RX 7000, Ryzen AI", subgroup=32, matrix_shape=(16, 16, 16), units=60),
    _vulkan(_RADEON, "rdna2", "AMD RDNA2, and other AMD GPUs"),
    _vulkan(_DESKTOP, "intel-arc", "Intel Arc, from Xe2 on", vendor=_INTEL, subgroup=16, matrix_shape=(8, 16, 32)),
    _vulkan(_DESKTOP, "intel", "Intel Arc A, and other Intel GPUs", vendor=_INTEL, max_threads=256, units=16),
    _vulkan(_PHONE, "adreno", "Qualcomm Adreno", vendor=_QUALCOMM),
    _vulkan(_PHONE, "mali", "Arm Mali", vendor=_ARM),
    _vulkan(_LAVAPIPE, "lavapipe-matrix", "lavapipe with cooperative matrices", subgroup=8, matrix_shape=(8, 8, 8)),
    _vulkan(_LAVAPIPE, "lavapipe", "Mesa's software device"),
    _vulkan(_WITH_DOT, "generic-dot", "any Vulkan 1.3 device, with integer dot products"),
    _ANY_VULKAN,
    replace(
        _ANY_VULKAN,
        target=METAL,
        arch="apple-m",
        summary="Apple M",
        matrix=("simdgroup",),
        subgroup=32,
        shared_bytes=32768,
        max_threads=256,  # a kernel that needs many registers is allowed fewer than the device's 1024
    ),
    _rocm("gfx950", "CDNA4: MI350", 256, "v_dot4c_i32_i8", "mfma", 32),
    _rocm("gfx942", "CDNA3: MI300", 304, "v_dot4c_i32_i8", "mfma", 32),
    _rocm("gfx90a", "CDNA2: MI200", 104, "v_dot4c_i32_i8", "mfma"),
    _rocm("gfx1201", "RDNA4: RX 9070", 64, "v_dot4_i32_iu8", "wmma12"),
    _rocm("gfx1200", "RDNA4: RX 9060", 32, "v_dot4_i32_iu8", "wmma12"),
    _rocm("gfx1151", "RDNA3.5: Ryzen AI Max", 40, "v_dot4_i32_iu8", "wmma"),
    _rocm("gfx1102", "RDNA3: RX 7600", 32, "v_dot4_i32_iu8", "wmma"),
    _rocm("gfx1101", "RDNA3: RX 7800", 60, "v_dot4_i32_iu8", "wmma"),
    _rocm("gfx1100", "RDNA3: RX 7900", 96, "v_dot4_i32_iu8", "wmma"),
    _rocm("gfx1030", "RDNA2: RX 6800", 72, "v_dot4c_i32_i8"),
    _rocm("gfx1013", "BC-250", 24),
    _rocm("gfx1010", "RDNA1: RX 5700", 40),
)

DEFAULT_ARCH = {CUDA: "sm_80", VULKAN: "generic", METAL: "apple-m", ROCM: "gfx1100"}  # where the device is absent

_ALIASES = {
    "sm_90a": "sm_90",
    **dict.fromkeys(("znver4", "znver5", "icelake-server", "sapphirerapids"), "avx512"),
    "cascadelake": "avx512-vnni",
    **dict.fromkeys(("haswell", "skylake", "alderlake", "znver2", "znver3", "x86-64-v3"), "avx2"),
    **dict.fromkeys(("neoverse-v1", "neoverse-v2", "apple-m2"), "neon-i8mm"),
    **dict.fromkeys(("neoverse-n1", "cortex-a76", "apple-m1"), "neon-dot"),
}


def check_target(target: str) -> None:
    if target not in TARGETS:
        raise TernqError(f"unknown target {target!r}; choose one of {', '.join(TARGETS)}")


def devices_of(target: str) -> list[Device]:
    check_target(target)
    return [device for device in DEVICES if device.target == target]


def rows_to_save(rows: Sequence[Device]) -> list[Device]:
    """IREE's runtime cannot detect AVX-VNNI, so without Python an artifact needs the row after it."""
    also = {"avx-vnni": [device_named(CPU, "avx2")]}
    return list(dict.fromkeys(each for row in rows for each in (row, *also.get(row.arch, ()))))


def device_named(target: str | list[str], arch: str) -> Device:
    """No two targets have an architecture of the same name."""
    targets = target if isinstance(target, list) else [target]
    known = {device.arch: device for each in targets for device in devices_of(each)}
    name = _ALIASES.get(arch.lower(), arch.lower()) if isinstance(arch, str) else None
    if name not in known:
        raise TernqError(f"unknown architecture {arch!r} for {' or '.join(targets)}; choose one of {', '.join(known)}")
    return known[name]
