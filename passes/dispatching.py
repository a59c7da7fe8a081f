"""Emits each distinct kernel once, and dispatches it."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol

from iree.compiler import ir
from iree.compiler.dialects import arith, flow, tensor

from ternq_iree.devices import Device
from ternq_iree.dialect.types import tensor_type
from ternq_iree.kernels.builder import Kernel, emit_executable
from ternq_iree.kernels.values import I32, Index, Type, Value
from ternq_iree.passes.rewriting import module_start


class Generator(Protocol):
    """Hashable. Equal ones give the same kernel."""

    def kernel(self, device: Device) -> Kernel: ...


# A tensor type whose first axis is the tokens, or flat memory: its element, and its length for a count of tokens.
Result = Any | tuple[Type, Callable[[Index], Index]]


class Dispatcher:
    def __init__(self, module: Any, device: Device):
        self._module, self.device = module, device
        self._symbols: dict[Generator, str] = {}

    def __call__(self, generator: Generator, operands: Sequence[Any], result: Result, batch: Any = None) -> Any:
        """`batch` is a value whose first axis is the tokens."""
        return self.many(generator, operands, [result], batch)[0]

    def many(
        self, generator: Generator, operands: Sequence[Any], results: Sequence[Result], batch: Any = None
    ) -> list[Any]:
        tokens: Index = 0 if batch is None else batch.type.shape[0]
        workload, constants = [], []
        if batch is not None and batch.type.is_dynamic_dim(0):
            workload = [first_size(batch)]
            tokens = Value(arith.index_castui(I32.mlir, workload[0]), I32)
            constants = [tokens.mlir]
        types, result_sizes = [], []
        for result in results:
            length = result[1](tokens) if isinstance(result, tuple) else None
            if length is None:
                types.append(result)
                result_sizes += workload
            else:
                types.append(tensor_type((None if isinstance(length, Value) else length,), result[0].mlir))
                result_sizes += (
                    [arith.index_castui(ir.IndexType.get(), length.mlir)] if isinstance(length, Value) else []
                )
        sizes = [first_size(operand) for operand in operands if operand.type.is_dynamic_dim(0)]
        symbol = self._symbol(generator)
        return list(flow.DispatchOp(types, workload, symbol, [*constants, *operands], sizes, result_sizes).results)

    def _symbol(self, generator: Generator) -> Any:
        if generator not in self._symbols:
            kernel = generator.kernel(self.device)
            self._symbols[generator] = f"ternq{len(self._symbols)}_{kernel.name}"
            with module_start(self._module), ir.Location.name(kernel.name):
                emit_executable(kernel, self.device, self._symbols[generator])
        return ir.ArrayAttr.get([ir.SymbolRefAttr.get([self._symbols[generator]] * 2)])


def first_size(value: Any) -> Any:
    return tensor.dim(value, arith.constant(ir.IndexType.get(), 0))
