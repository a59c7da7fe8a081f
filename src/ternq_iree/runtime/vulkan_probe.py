"""What a Vulkan device can do. IREE's report lacks its limits and matrix shapes, so those are asked of the loader."""

import ctypes
import re
import struct
import sys
from dataclasses import dataclass
from typing import Any

from ternq_iree.devices import Device

_VERSION_1_3 = 1 << 22 | 3 << 12
_INSTANCE_INFO, _MATRIX_PROPERTIES = 1, 1000506001  # VkStructureType
_FLOAT32, _SINT8, _SINT32, _SUBGROUP_SCOPE = 1, 3, 5, 3
_COMPUTE_STAGE = 0x20
_MATRIX = struct.Struct("IP9I0P")  # VkCooperativeMatrixPropertiesKHR
_PROPERTIES = struct.Struct("8x2I496xI12xI")  # of VkPhysicalDeviceProperties: the ids, shared memory and threads


@dataclass(frozen=True)
class VulkanDevice:
    name: str
    kind: str
    vendor: int
    model: int
    subgroups: tuple[int, ...]  # the sizes that a kernel can count on getting
    shared_bytes: int
    max_threads: int
    has_dot: bool
    matrix_shapes: tuple[tuple[int, ...], ...]  # of int8 products whose sums can become float32

    def can_run(self, row: Device) -> bool:
        return (
            row.shared_bytes <= self.shared_bytes
            and row.max_threads <= self.max_threads
            and (self.has_dot or not row.dot)
            and (not row.subgroup or row.subgroup in self.subgroups)
            and (not row.matrix_shape or row.matrix_shape in self.matrix_shapes)
            and (not row.is_nvidia or row.vendor == self.vendor)  # its shuffles do not ask for their subgroup size
        )

    def is_described_by(self, row: Device) -> bool:
        return row.vendor in (0, self.vendor) and (not row.models or self.model in row.models)


def describe(report: str) -> VulkanDevice:
    """From IREE's report on a device."""

    def field(name: str) -> str:
        match = re.search(rf"^{name}: (.*)$", report, re.MULTILINE)
        return match[1] if match else ""

    ids = int(field("vendor_id"), 0), int(field("device_id"), 0)
    sizes = {name: int(number, 0) for name, number in re.findall(r"(\w+)=(\d\w*)", field("subgroup"))}
    low, high = (sizes.get(f"{end}SubgroupSize", 0) for end in ("min", "max"))
    fixable = low == high or sizes.get("requiredSubgroupSizeStages", 0) & _COMPUTE_STAGE
    subgroups = tuple(1 << bit for bit in range(8) if fixable and low <= 1 << bit <= high)
    shared_bytes, threads, shapes = _ask_loader(ids, "cooperativeMatrix=yes" in report)
    has_dot = "shaderIntegerDotProduct=yes" in report
    return VulkanDevice(field("name"), field("type"), *ids, subgroups, shared_bytes, threads, has_dot, shapes)


def _ask_loader(ids: tuple[int, int], has_matrices: bool) -> tuple[int, int, tuple[tuple[int, ...], ...]]:
    """Shared memory, threads and matrix shapes. Vulkan's guarantees, if the loader does not list the device."""
    vulkan = ctypes.CDLL("vulkan-1.dll" if sys.platform == "win32" else "libvulkan.so.1")
    application = ctypes.create_string_buffer(struct.pack("IPPIPII", 0, 0, 0, 0, 0, 0, _VERSION_1_3))
    request = struct.pack("IPIPIPIP", _INSTANCE_INFO, 0, 0, ctypes.addressof(application), 0, 0, 0, 0)
    instance, handles, count = ctypes.c_void_p(), (ctypes.c_void_p * 64)(), ctypes.c_uint32(64)
    if vulkan.vkCreateInstance(request, None, ctypes.byref(instance)) == 0:
        try:
            vulkan.vkEnumeratePhysicalDevices(instance, ctypes.byref(count), handles)
            for handle in map(ctypes.c_void_p, handles[: count.value]):
                vulkan.vkGetPhysicalDeviceProperties(handle, properties := ctypes.create_string_buffer(1024))
                vendor, model, shared_bytes, threads = _PROPERTIES.unpack_from(properties)
                if (vendor, model) == ids:
                    return shared_bytes, threads, _matrix_shapes(vulkan, instance, handle) if has_matrices else ()
        finally:
            vulkan.vkDestroyInstance(instance, None)
    return 16384, 128, ()


def _matrix_shapes(vulkan: Any, instance: Any, handle: Any) -> tuple[tuple[int, ...], ...]:
    vulkan.vkGetInstanceProcAddr.restype = ctypes.CFUNCTYPE(ctypes.c_int, *[ctypes.c_void_p] * 3)
    query = vulkan.vkGetInstanceProcAddr(instance, b"vkGetPhysicalDeviceCooperativeMatrixPropertiesKHR")
    count = ctypes.c_uint32(256)
    table = ctypes.create_string_buffer(_MATRIX.pack(_MATRIX_PROPERTIES, *[0] * 10) * count.value)
    query(handle, ctypes.byref(count), table)
    rows = [
        row[2:-1] for row in _MATRIX.iter_unpack(table.raw[: count.value * _MATRIX.size]) if row[-1] == _SUBGROUP_SCOPE
    ]
    floats = {row[:2] for row in rows if row[6] == _FLOAT32}
    return tuple(row[:3] for row in rows if row[3:] == (_SINT8, _SINT8, _SINT32, _SINT32, 0) and row[:2] in floats)
