"""Which of the coming weights each dispatch of a decoding step starts to fetch."""

import collections
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

from iree.compiler import ir
from iree.compiler.dialects import arith

from ternq_iree.core.devices import Device
from ternq_iree.dialect import ops
from ternq_iree.dialect.types import attribute_of
from ternq_iree.kernels import fetching
from ternq_iree.kernels.lang.values import I32, ceil_div
from ternq_iree.kernels.schedule import INVARIANT_TOKENS
from ternq_iree.passes.graph.form_dispatches import TOKENS
from ternq_iree.passes.lower.dispatching import Generator
from ternq_iree.passes.rewriting import custom_call_fields, ops_named

MATMUL_BYTES, SMALL_BYTES, SMALL_WHEN, MOST_AHEAD, GROUP_BYTES, PIECES = 0, 0, "end", 24 << 20, 64 << 10, 4
_MOST_BINDINGS = 16
_NUMBER = "number"


class _Piece(NamedTuple):
    """In words."""

    owner: int  # the dispatch that reads it
    weights: Any
    start: int
    end: int


class Fetcher:
    """For a module's ternq.dispatch ops, which must be lowered in order."""

    def __init__(self, module: Any, device: Device):
        self._device, self._fetched = device, list[_Piece]()
        regions = ops_named(module, ops.DISPATCH) if device.capability == 90 else []
        for number, region in enumerate(regions):
            region.attributes[_NUMBER] = attribute_of(number)
        self._blocks = [region.block for region in regions]
        self._coming = collections.deque(
            _Piece(number, weights, 0, math.prod(weights.type.shape) & -fetching.ALIGNMENT)
            for number, region in enumerate(regions)
            for weights in _weights_of(region)
        )

    def added_to(
        self, region: Any, generator: Generator, operands: Mapping[str, Any]
    ) -> tuple[Generator, Mapping[str, Any]]:
        """The dispatch's generator and operands, with its share of the fetching if it has one."""
        if not self._coming or not _is_decoding(region) or (kernel := generator.kernel(self._device)).tokens is None:
            return generator, operands
        groups, is_matmul = kernel.grid(kernel.tokens)[0], "codes" in operands and "ids" not in operands
        assert isinstance(groups, int)
        count = min(PIECES, _MOST_BINDINGS - len(kernel.signature.inputs) - len(kernel.signature.results))
        size = min(MATMUL_BYTES if is_matmul else SMALL_BYTES, groups * GROUP_BYTES)
        if not (pieces := self._next_pieces(region.attributes[_NUMBER].value, size // 4, count)):
            return generator, operands
        padded, added = pieces + [pieces[0]._replace(end=pieces[0].start)] * (count - len(pieces)), dict[str, Any]()
        for (buffer, *constants), piece in zip(fetching.names(count), padded, strict=True):
            if not isinstance(piece.weights, ir.BlockArgument):
                maker = piece.weights.owner.operation
                if maker.block == region.block and not maker.is_before_in_block(region):
                    maker.move_before(region.block.operations[0])
            share = ceil_div(piece.end - piece.start, groups * fetching.ALIGNMENT) * fetching.ALIGNMENT
            numbers = (arith.constant(I32.mlir, number) for number in (piece.start, piece.end, share))
            added |= {buffer: piece.weights, **dict(zip(constants, numbers, strict=True))}
        when = "itself" if getattr(getattr(generator, "schedule", None), "planes", 0) else SMALL_WHEN
        return fetching.Fetching(generator, count, when), {**operands, **added}

    def _next_pieces(self, number: int, words: int, count: int) -> list[_Piece]:
        coming, pieces = self._coming, list[_Piece]()
        while coming and coming[0].owner <= number:
            coming.popleft()
        self._fetched = [piece for piece in self._fetched if piece.owner > number]
        room = min(words, MOST_AHEAD // 4 - sum(piece.end - piece.start for piece in self._fetched))
        while coming and room > 0 and len(pieces) < count and self._blocks[coming[0].owner] == self._blocks[number]:
            piece = coming.popleft()
            if piece.end - piece.start > room:
                coming.appendleft(piece._replace(start=piece.start + room))
            pieces.append(piece := piece._replace(end=min(piece.end, piece.start + room)))
            room -= piece.end - piece.start
        self._fetched += pieces
        return pieces


def _is_decoding(region: Any) -> bool:
    return TOKENS in region.attributes and region.attributes[TOKENS].value <= INVARIANT_TOKENS


def _weights_of(region: Any) -> list[Any]:
    """The scales and the codes of its matmuls for a few tokens, if no op computes them."""
    block = region.regions[0].blocks[0]
    binds = [op.operands[1].owner for op in block.operations if op.operation.name == ops.MATMUL]
    outside = dict(zip(block.arguments, region.operands, strict=True))
    given = [outside[bind.operands[part]] for bind in binds for part in (1, 0)] if _is_decoding(region) else []
    return [
        w for w in given if isinstance(w, ir.BlockArgument) or custom_call_fields(w.owner.operation, "ternq.parameter")
    ]
