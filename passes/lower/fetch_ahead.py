"""Which of the coming weights each dispatch of a step for one token starts to fetch into the L2.

Memory would idle from the end of one matmul's loads until the next one's start. The sizes are what fits that time on an
H100: a kernel does not end before its fetches are under way, and they delay any load that misses the L2.
"""

import collections
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

from iree.compiler import ir
from iree.compiler.dialects import arith

from ternq_iree.core.devices import Device
from ternq_iree.dialect import ops
from ternq_iree.dialect.types import attribute_of, value_of
from ternq_iree.kernels.fetching import ALIGNMENT, Fetching, PieceNames
from ternq_iree.kernels.lang.values import I32, ceil_div
from ternq_iree.passes.graph.form_dispatches import TOKENS
from ternq_iree.passes.lower.dispatching import Generator
from ternq_iree.passes.rewriting import custom_call_fields, ops_named

_AFTER_MATMUL, _BESIDE_PROLOGUE = 3 << 18, 9 << 17  # words: 3 and 4.5 MB
_MOST_IN_GROUP, _LEAST_SPARE = 1 << 15, 32
_CACHE_WORDS = 50 << 18  # a function's weights up to the L2's size stay there from call to call
_REACH = 2  # dispatches from the one that fetches to the one that reads
_MOST_PIECES, _MOST_BINDINGS = 4, 16
_NUMBER = "number"


class _Piece(NamedTuple):
    """In words."""

    reader: int
    weights: Any
    start: int
    end: int


class Fetcher:
    """For a module's ternq.dispatch ops, which must be lowered in order."""

    def __init__(self, module: Any, device: Device):
        regions = ops_named(module, ops.DISPATCH) if device.capability == 90 and not device.joins_dispatches else []
        self._device, self._blocks = device, [region.block for region in regions]
        self._coming = collections.deque(
            _Piece(number, weights, 0, math.prod(weights.type.shape) & -ALIGNMENT)
            for number, region in enumerate(regions)
            for weights in _weights_of(region)
        )
        if sum({piece.weights: piece.end for piece in self._coming}.values()) <= _CACHE_WORDS:
            self._coming.clear()
        # These read a cache or a state from memory, and would wait behind what is fetched.
        self._has_state = [_body(region)[-1].name in (ops.ATTENTION, ops.GATED_DELTA_NET) for region in regions]
        for number, region in enumerate(regions):
            region.attributes[_NUMBER] = attribute_of(number)

    def added_to(
        self, region: Any, generator: Generator, operands: Mapping[str, Any]
    ) -> tuple[Generator, Mapping[str, Any]]:
        """The dispatch's generator and operands, with its share of the fetching if it has one."""
        if not self._coming or not _has_one_token(region):
            return generator, operands
        kernel, number, body = generator.kernel(self._device), region.attributes[_NUMBER].value, _body(region)
        (groups, rows), names, words, spare = kernel.grid(1), {op.name for op in body}, 0, 0
        assert isinstance(groups, int)
        if any(op.name == ops.MATMUL and value_of(op.attributes["tiling"]).get("planes") for op in body):
            # Where its own weights were all fetched, memory is still at work on what came after them.
            is_from_memory = any(piece.reader == number for piece in self._coming)
            words = _AFTER_MATMUL * (is_from_memory and not any(self._has_state[number + 1 : number + 2]))
        elif body[-1].name == ops.STAGE and ops.THIN_MATMUL not in names:
            groups = spare = self._device.units - groups
            words = _BESIDE_PROLOGUE * (spare >= _LEAST_SPARE)
        count = min(_MOST_PIECES, _MOST_BINDINGS - len(kernel.signature.inputs) - len(kernel.signature.results))
        if rows != 1 or not (pieces := self._next_pieces(number, min(words, groups * _MOST_IN_GROUP), count)):
            return generator, operands
        added = dict(operands)
        # Empty pieces make up the count, so that all layers have one kernel.
        for place, piece in enumerate(pieces + [pieces[0]._replace(end=pieces[0].start)] * (count - len(pieces))):
            _move_before(piece.weights, region)
            share = ceil_div(piece.end - piece.start, groups * ALIGNMENT) * ALIGNMENT
            constants = (arith.constant(I32.mlir, each) for each in (piece.start, piece.end, share))
            added |= dict(zip(PieceNames.numbered(place), (piece.weights, *constants), strict=True))
        return Fetching(generator, count, spare), added

    def _next_pieces(self, number: int, words: int, count: int) -> list[_Piece]:
        coming, pieces = self._coming, list[_Piece]()
        while coming and (coming[0].reader <= number or not coming[0].end):
            coming.popleft()
        while coming and words > 0 and len(pieces) < count:
            if coming[0].reader > number + _REACH or self._blocks[coming[0].reader] != self._blocks[number]:
                break
            piece = coming.popleft()
            if piece.end - piece.start > words:
                coming.appendleft(piece._replace(start=piece.start + words))
            pieces.append(piece._replace(end=min(piece.end, piece.start + words)))
            words -= piece.end - piece.start
        return pieces


def _body(region: Any) -> list[Any]:
    return [op.operation for op in region.regions[0].blocks[0].operations]


def _has_one_token(region: Any) -> bool:
    return TOKENS in region.attributes and region.attributes[TOKENS].value == 1


def _weights_of(region: Any) -> list[Any]:
    """The scales and the codes of its matmuls for one token, unless an op computes them."""
    outside = dict(zip(region.regions[0].blocks[0].arguments, region.operands, strict=True))
    binds = [op.operands[1].owner for op in _body(region) if op.name == ops.MATMUL and _has_one_token(region)]
    return list(filter(_is_given, (outside[bind.operands[part]] for bind in binds for part in (1, 0))))


def _is_given(value: Any) -> bool:
    call = ops.producer(value, "stablehlo.custom_call")
    return isinstance(value, ir.BlockArgument) or (
        call is not None and bool(custom_call_fields(call, "ternq.parameter"))
    )


def _move_before(weights: Any, region: Any) -> None:
    """A parameter may first be named just before its reader."""
    if not isinstance(weights, ir.BlockArgument):
        maker = weights.owner.operation
        if maker.block == region.block and not maker.is_before_in_block(region):
            maker.move_before(region)
