"""Part of ternq-lower-to-kernels: the dispatch that brings activations into the form that a kernel reads.

It takes in the ops before it, in this order: a gate or the join of attention's splits, an RMSNorm, and a rotation.
"""

import math
from dataclasses import dataclass
from typing import Any

from iree.compiler import ir
from iree.compiler.dialects import arith

from ternq_iree.devices import Device
from ternq_iree.dialect import ops
from ternq_iree.dialect.types import rotation_of
from ternq_iree.kernels import cpu_prepare, gpu_prepare
from ternq_iree.kernels.builder import Kernel
from ternq_iree.kernels.prepare import Preparation
from ternq_iree.kernels.sources import Gated, Joined, Plain, Source
from ternq_iree.kernels.staging import CHUNK, Floats, Staging
from ternq_iree.kernels.values import I32
from ternq_iree.passes.dispatching import Dispatcher, Result

JOIN = "ternq.join"  # of attention's splits. It exists only within this pass


@dataclass(frozen=True)
class _Prepare:
    preparation: Preparation

    def kernel(self, device: Device) -> Kernel:
        return (cpu_prepare if device.is_cpu else gpu_prepare).kernel(self.preparation, device)


class ActivationLowering:
    def __init__(self, dispatch: Dispatcher):
        self._dispatch = dispatch
        self._staged: dict[tuple[Any, Staging, Any], Any] = {}

    def staged(self, x: Any, staging: Staging) -> Any:
        """Matmuls that want the same form of the same activations share it."""
        key = x, staging, ir.InsertionPoint.current.block  # ops come in order, so the first user dominates the rest
        if key not in self._staged:
            self._staged[key] = self._prepare(x, staging, (I32, staging.words))
        return self._staged[key]

    def alone(self, op: Any) -> Any:
        """For an op that no matmul took in."""
        return self._prepare(op.result, Floats(op.result.type.shape[-1], CHUNK), op.result.type)

    def _prepare(self, x: Any, staging: Staging, result: Result) -> Any:
        tokens = math.prod(x.type.shape) // staging.depth if x.type.has_static_shape else None
        trailing: list[Any] = []
        rotation, inverse, eps = None, False, None
        rotate = _maker(x, staging.depth, ops.ROTATE)
        if rotate is not None and (isinstance(staging, Floats) or not rotate.attributes["inverse"].value):
            x, rotation, inverse = rotate.operands[0], rotation_of(rotate), rotate.attributes["inverse"].value
            assert rotation is not None
            signs = ir.DenseElementsAttr.get(rotation.sign_vector)
            trailing.append(arith.ConstantOp(signs.type, signs).result)
        if (norm := _maker(x, staging.depth, ops.RMS_NORM)) is not None:
            x, eps = norm.operands[0], norm.attributes["eps"].value
            trailing.insert(0, norm.operands[1])
        source, operands = _source(x)
        preparation = Preparation(tokens, source, staging, rotation, inverse, eps)
        return self._dispatch(_Prepare(preparation), [*operands, *trailing], result, x, tokens)


def _maker(x: Any, depth: int, name: str) -> Any:
    """The op of that name that makes the rows of x."""
    op = ops.producer(ops.before_reshapes(x), name)
    return op if op is not None and op.result.type.shape[-1] == depth else None


def _source(x: Any) -> tuple[Source, list[Any]]:
    op = ops.producer(ops.before_reshapes(x), ops.GATE, JOIN)
    if op is not None and op.name == ops.GATE:
        return Gated(op.attributes["activation"].value), list(op.operands)
    if op is not None and x.type.shape[-1] % op.attributes["head_size"].value == 0:
        return Joined(op.attributes["head_size"].value, op.attributes["splits"].value), list(op.operands)
    return Plain(str(x.type.element_type)), [x]
