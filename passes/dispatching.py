"""Emits each distinct kernel once, and dispatches it."""

import math
from collections.abc import Callable, Sequence
from typing import Any, Protocol

from iree.compiler import ir
from iree.compiler.dialects import arith, flow, util

from ternq_iree.devices import Device
from ternq_iree.dialect.types import tensor_type
from ternq_iree.kernels.builder import Kernel, emit_executable
from ternq_iree.kernels.values import I32, Index, Type, Value
from ternq_iree.passes.rewriting import dynamic_sizes, module_start

_MOST_ELEMENTS = 2**30 - 2**20
_OUT_OF_RANGE = 11  # IREE's status


class Generator(Protocol):
    """Hashable. Equal ones give the same kernel."""

    def kernel(self, device: Device) -> Kernel: ...


# A tensor type whose first axis is the tokens, or flat memory: its element, and its length for a count of tokens.
Result = Any | tuple[Type, Callable[[Index], Index]]


class Dispatcher:
    def __init__(self, module: Any, device: Device):
        self._module, self.device = module, device
        self._symbols: dict[Generator, str] = {}

    def __call__(
        self, generator: Generator, operands: Sequence[Any], result: Result, batch: Any = None, count: int | None = None
    ) -> Any:
        """The tokens are `count`, or else the first axis of the value `batch`."""
        return self.many(generator, operands, [result], batch, count)[0]

    def many(
        self,
        generator: Generator,
        operands: Sequence[Any],
        results: Sequence[Result],
        batch: Any = None,
        count: int | None = None,
        in_place: bool = False,
    ) -> list[Any]:
        """With `in_place` the result is the last operand, updated."""
        tokens: Index = count or (0 if batch is None else batch.type.shape[0])
        workload, constants = [], []
        if batch is not None and batch.type.is_dynamic_dim(0):
            workload = dynamic_sizes(batch)
            tokens = Value(arith.index_castui(I32.mlir, workload[0]), I32)
            constants = [tokens.mlir]
            _check_count(workload[0], [*(operand.type for operand in operands), *results])
        types, result_sizes = [], []
        for result in results:
            length = result[1](tokens) if isinstance(result, tuple) else None
            if length is None:
                types.append(result)
                result_sizes += [] if result.has_static_shape else workload  # type: ignore[union-attr]
            else:
                types.append(tensor_type((None if isinstance(length, Value) else length,), result[0].mlir))
                result_sizes += (
                    [arith.index_castui(ir.IndexType.get(), length.mlir)] if isinstance(length, Value) else []
                )
        sizes = [size for operand in operands for size in dynamic_sizes(operand)]
        arguments, tied = [*constants, *operands], None
        if in_place:
            tied = ir.ArrayAttr.get([ir.IntegerAttr.get(ir.IndexType.get(), len(arguments) - 1)])
        symbol = self._symbol(generator)
        return list(
            flow.DispatchOp(types, workload, symbol, arguments, sizes, result_sizes, tied_operands=tied).results
        )

    def _symbol(self, generator: Generator) -> Any:
        if generator not in self._symbols:
            kernel = generator.kernel(self.device)
            self._symbols[generator] = f"ternq{len(self._symbols)}_{kernel.name}"
            with module_start(self._module), ir.Location.name(kernel.name):
                emit_executable(kernel, self.device, self._symbols[generator])
        return ir.ArrayAttr.get([ir.SymbolRefAttr.get([self._symbols[generator]] * 2)])


def _check_count(tokens: Any, tensors: list[Result]) -> None:
    widths = [
        t[1](1024) // 1024 if isinstance(t, tuple) else (not t.has_static_shape) * math.prod(t.shape[1:])
        for t in tensors
    ]
    most = arith.constant(ir.IndexType.get(), _MOST_ELEMENTS // max(widths))
    too_many = arith.cmpi(arith.CmpIPredicate.ugt, tokens, most)
    status = arith.select(too_many, *(arith.constant(I32.mlir, code) for code in (_OUT_OF_RANGE, 0)))
    util.StatusCheckOkOp(status, message=f"32-bit indices allow {_MOST_ELEMENTS // max(widths)} tokens; split them up")
