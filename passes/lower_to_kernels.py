"""Replace ternq ops by dispatches of generated kernels.

`ternq.rotate` and `ternq.quantize` before a matmul become one dispatch, which stages the activations in the form that
the matmul's kernel reads. Matmuls that want the same form of the same activations share it.
"""

from collections.abc import Callable, Hashable
from typing import Any

from iree.compiler import ir
from iree.compiler.dialects import arith, flow, tensor

from ternq_iree.dialect import ops
from ternq_iree.dialect.types import WeightType, rotation_of, shape_of, tensor_type, value_of
from ternq_iree.errors import TernqError
from ternq_iree.kernels import choice, cpu_prepare, gpu_prepare
from ternq_iree.kernels.builder import Kernel, emit_executable
from ternq_iree.kernels.prepare import Preparation
from ternq_iree.kernels.staging import Floats, Staging
from ternq_iree.kernels.take import Take
from ternq_iree.kernels.values import I32, Index, Value
from ternq_iree.options import Options
from ternq_iree.passes.rewriting import apply_patterns, module_start
from ternq_iree.passes.select_kernels import problem_of, unrounded
from ternq_iree.rotation import Rotation


def run(module: Any, options: Options) -> None:
    lowering = _Lowering(module, options)
    apply_patterns(module, dict.fromkeys(ops.PRODUCTS, lowering.product) | dict.fromkeys(ops.DECODERS, lowering.decode))
    apply_patterns(module, {ops.ROTATE: lowering.rotate})  # those that no matmul took in


class _Lowering:
    def __init__(self, module: Any, options: Options):
        self._module, self._device = module, options.device
        self._symbols: dict[Hashable, str] = {}
        self._staged: dict[tuple[Any, Staging, Any], Any] = {}

    def product(self, op: Any) -> Any:
        if "kernel" not in op.attributes:
            raise TernqError("it has no kernel yet; run ternq-select-kernels first")
        problem = problem_of(op)
        schedule = choice.schedule_of(op.attributes["kernel"].value, value_of(op.attributes["tiling"]))
        choice.check(schedule, problem, self._device)
        x, weight, *ids = unrounded(op.operands[0]), *list(op.operands)[1:]
        staging = schedule.staging(problem)
        as_it_is = staging is None or (isinstance(staging, Floats) and problem.input == "f32" and not problem.rotated)
        activations = x if staging is None or as_it_is else self._stage(x, staging)
        operands = [activations, *weight.owner.operands, *ids]
        return self._dispatch(
            (problem, schedule), lambda: schedule.kernel(problem, self._device), operands, op.result.type, x
        )

    def decode(self, op: Any) -> Any:
        weight, *ids = op.operands
        type = WeightType.of(weight)
        take = Take(type.format, type.shape[-2], type.shape[-1], count=shape_of(op.result.type)[0], has_ids=bool(ids))
        operands = [*weight.owner.operands, *ids]
        return self._dispatch(take, lambda: take.kernel(self._device), operands, op.result.type, *ids)

    def rotate(self, op: Any) -> Any:
        x = op.operands[0]
        staging = Floats(x.type.shape[1], 32)
        return self._prepare(x, staging, rotation_of(op), op.attributes["inverse"].value, lambda _: op.result.type)

    def _stage(self, x: Any, staging: Staging) -> Any:
        key = x, staging, ir.InsertionPoint.current.block  # ops come in order, so the first user dominates the rest
        if key not in self._staged:
            rotate, rotation = ops.producer(x, ops.ROTATE), None
            if rotate is not None and not rotate.attributes["inverse"].value:
                x, rotation = rotate.operands[0], rotation_of(rotate)
            self._staged[key] = self._prepare(x, staging, rotation, False, staging.words)
        return self._staged[key]

    def _prepare(
        self, x: Any, staging: Staging, rotation: Rotation | None, inverse: bool, result: Callable[[Index], Any]
    ) -> Any:
        preparation = Preparation(shape_of(x.type)[0], str(x.type.element_type), staging, rotation, inverse)
        family = cpu_prepare if self._device.is_cpu else gpu_prepare
        operands = [x]
        if rotation:
            signs = ir.DenseElementsAttr.get(rotation.sign_vector)
            operands.append(arith.ConstantOp(signs.type, signs).result)
        return self._dispatch(preparation, lambda: family.kernel(preparation, self._device), operands, result, x)

    def _dispatch(
        self, key: Hashable, kernel: Callable[[], Kernel], operands: list[Any], result: Any, batch: Any = None
    ) -> Any:
        """`result` is a tensor type, or gives a type or a size in words for the tokens on `batch`'s first axis."""
        if key not in self._symbols:
            built = kernel()
            self._symbols[key] = f"ternq{len(self._symbols)}_{built.name}"
            with module_start(self._module), ir.Location.name(built.name):
                emit_executable(built, self._device, self._symbols[key])
        tokens: Index = 0 if batch is None else batch.type.shape[0]
        workload, constants = [], []
        if batch is not None and batch.type.is_dynamic_dim(0):
            workload = [_first_size(batch)]
            tokens = Value(arith.index_castui(I32.mlir, workload[0]), I32)
            constants = [tokens.mlir]
        result, result_sizes = result(tokens) if callable(result) else result, workload
        if isinstance(result, Value):
            result, result_sizes = tensor_type((None,), I32.mlir), [arith.index_castui(ir.IndexType.get(), result.mlir)]
        elif isinstance(result, int):
            result = tensor_type((result,), I32.mlir)
        symbol = ir.ArrayAttr.get([ir.SymbolRefAttr.get([self._symbols[key]] * 2)])
        sizes = [_first_size(operand) for operand in operands if operand.type.is_dynamic_dim(0)]
        return flow.DispatchOp([result], workload, symbol, constants + operands, sizes, result_sizes).results[0]


def _first_size(value: Any) -> Any:
    return tensor.dim(value, arith.constant(ir.IndexType.get(), 0))
