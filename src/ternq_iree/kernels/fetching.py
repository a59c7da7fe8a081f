"""A kernel that also starts fetching later kernels' weights into the L2, so that memory works between two launches."""

import dataclasses
from dataclasses import dataclass
from typing import Any

from ternq_iree.core.devices import Device
from ternq_iree.kernels.isa import cuda_isa
from ternq_iree.kernels.lang.builder import Builder, Kernel, when
from ternq_iree.kernels.lang.signature import numbered
from ternq_iree.kernels.lang.values import minimum

ALIGNMENT = 128  # in words, of a workgroup's share
_NAMES = "ahead", "ahead_start", "ahead_end", "ahead_share"


def names(count: int) -> list[tuple[str, ...]]:
    """For each piece: its buffer, its start and end there in words, and the words that a workgroup fetches."""
    return list(zip(*(numbered(name, count) for name in _NAMES), strict=True))


def fetch_ahead(k: Builder) -> None:
    """Nothing, unless the kernel is `Fetching`. The workgroups along x share the work."""
    if pieces := names(sum(name.startswith(_NAMES[1]) for name in k.constants)):
        with when(k.thread.equals(k.threads - 1) & k.group_y.equals(0)):
            for buffer, *constants in pieces:
                start, end, share = (k.constants[name] for name in constants)
                first = start + k.whole.group_x * share
                with when(first < end):
                    cuda_isa.prefetch_bulk(k.bind(buffer).address(first), minimum(end - first, share) * 4)


@dataclass(frozen=True)
class Fetching:
    generator: Any
    pieces: int
    when: str

    def kernel(self, device: Device) -> Kernel:
        kernel, pieces = self.generator.kernel(device), names(self.pieces)
        signature = dataclasses.replace(
            kernel.signature,
            inputs=(*kernel.signature.inputs, *(piece[0] for piece in pieces)),
            constants=(*kernel.signature.constants, *(name for piece in pieces for name in piece[1:])),
        )

        def body(k: Builder) -> None:
            if self.when == "start":
                fetch_ahead(k)
            kernel.body(k)
            if self.when == "end":
                fetch_ahead(k)

        return dataclasses.replace(kernel, signature=signature, body=body)
