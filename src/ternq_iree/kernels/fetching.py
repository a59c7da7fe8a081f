"""A kernel that also starts fetching later kernels' weights into the L2, so that memory works between two launches."""

import dataclasses
from dataclasses import dataclass
from typing import Any, NamedTuple

from ternq_iree.core.devices import Device
from ternq_iree.kernels.isa import cuda_isa
from ternq_iree.kernels.lang.builder import Builder, Kernel, when
from ternq_iree.kernels.lang.values import Index, Value, minimum

ALIGNMENT = 128  # in words, of a piece and of a workgroup's share of it
_WARP = 32


class PieceNames(NamedTuple):
    """Of a buffer, and of three constants in words."""

    buffer: str
    start: str
    end: str
    share: str  # that a workgroup fetches

    @classmethod
    def numbered(cls, number: int) -> "PieceNames":
        return cls(*(f"ahead_{field}{number}" for field in cls._fields))


def fetch_ahead(k: Builder) -> None:
    """For a body to call once it has all its own weights. It does nothing unless the kernel is `Fetching`."""
    _fetch(k, k.whole.group_x)


def _fetch(k: Builder, share_number: Value) -> None:
    """By the last warp, which has the least left to do."""
    if not (
        pieces := [piece for piece in map(PieceNames.numbered, range(len(k.constants))) if piece.end in k.constants]
    ):
        return
    with when(cuda_isa.warp_of(k.thread) >= (k.threads - 1) // _WARP), when(cuda_isa.elected()):
        for buffer, *names in pieces:
            start, end, share = (k.constants[name] for name in names)
            first = start + share_number * share
            cuda_isa.prefetch_bulk(k.bind(buffer).address(first), minimum(end - minimum(first, end), share) * 4)


@dataclass(frozen=True)
class Fetching:
    """Around a generator whose grid is one row."""

    generator: Any
    pieces: int
    spare: int  # workgroups that are added to do nothing else. With none, the body calls `fetch_ahead`

    def kernel(self, device: Device) -> Kernel:
        kernel, pieces = self.generator.kernel(device), list(map(PieceNames.numbered, range(self.pieces)))
        signature = dataclasses.replace(
            kernel.signature,
            inputs=(*kernel.signature.inputs, *(piece.buffer for piece in pieces)),
            constants=(*kernel.signature.constants, *(name for piece in pieces for name in piece[1:])),
        )
        if not self.spare:
            return dataclasses.replace(kernel, signature=signature)
        own = kernel.grid(kernel.tokens)[0]

        def grid(_: Index) -> tuple[Index, Index]:
            return own + self.spare, 1

        def body(k: Builder) -> None:
            with when(k.group_x < own):
                kernel.body(k)
            with when(k.group_x >= own):
                _fetch(k, k.group_x - own)

        return dataclasses.replace(kernel, signature=signature, grid=grid, body=body)
