"""Replace ternq ops by dispatches of generated kernels.

`ternq.rotate` and `ternq.quantize` before a matmul become one dispatch, which stages the activations in the form that
the matmul's kernel reads. Matmuls that want the same form of the same activations share it.
"""

from dataclasses import dataclass
from typing import Any

from iree.compiler import ir
from iree.compiler.dialects import arith

from ternq_iree.devices import Device
from ternq_iree.dialect import ops
from ternq_iree.dialect.types import WeightType, rotation_of, shape_of, value_of
from ternq_iree.errors import TernqError
from ternq_iree.kernels import choice, cpu_prepare, gpu_prepare
from ternq_iree.kernels.builder import Kernel
from ternq_iree.kernels.prepare import Preparation
from ternq_iree.kernels.problem import Matmul, Schedule
from ternq_iree.kernels.staging import Floats, Staging
from ternq_iree.kernels.take import Take
from ternq_iree.kernels.transposed import SumOfSplits, transposed_for
from ternq_iree.kernels.values import F32, I32
from ternq_iree.options import Options
from ternq_iree.passes.dispatching import Dispatcher, Result
from ternq_iree.passes.rewriting import apply_patterns
from ternq_iree.passes.select_kernels import problem_of, unrounded
from ternq_iree.rotation import Rotation


def run(module: Any, options: Options) -> None:
    lowering = _Lowering(Dispatcher(module, options.device))
    patterns = dict.fromkeys(ops.PRODUCTS, lowering.product) | dict.fromkeys(ops.DECODERS, lowering.decode)
    apply_patterns(module, patterns | {ops.TRANSPOSED_MATMUL: lowering.transposed})
    apply_patterns(module, {ops.ROTATE: lowering.rotate})  # those that no matmul took in


@dataclass(frozen=True)
class _Product:
    problem: Matmul
    schedule: Schedule

    def kernel(self, device: Device) -> Kernel:
        return self.schedule.kernel(self.problem, device)


@dataclass(frozen=True)
class _Prepare:
    preparation: Preparation

    def kernel(self, device: Device) -> Kernel:
        return (cpu_prepare if device.is_cpu else gpu_prepare).kernel(self.preparation, device)


class _Lowering:
    def __init__(self, dispatch: Dispatcher):
        self._dispatch = dispatch
        self._staged: dict[tuple[Any, Staging, Any], Any] = {}

    def product(self, op: Any) -> Any:
        if "kernel" not in op.attributes:
            raise TernqError("it has no kernel yet; run ternq-select-kernels first")
        problem = problem_of(op)
        schedule = choice.schedule_of(op.attributes["kernel"].value, value_of(op.attributes["tiling"]))
        choice.check(schedule, problem, self._dispatch.device)
        x, weight, *ids = unrounded(op.operands[0]), *list(op.operands)[1:]
        staging = schedule.staging(problem)
        as_it_is = staging is None or (isinstance(staging, Floats) and problem.input == "f32" and not problem.rotated)
        activations = x if staging is None or as_it_is else self._stage(x, staging)
        operands = [activations, *weight.owner.operands, *ids]
        return self._dispatch(_Product(problem, schedule), operands, op.result.type, x)

    def transposed(self, op: Any) -> Any:
        (dy, weight, *ids), problem = op.operands, problem_of(op)
        choice.check_size(problem)
        plan, operands = transposed_for(problem, self._dispatch.device), [dy, *weight.owner.operands, *ids]
        if plan.splits == 1:
            return self._dispatch(plan, operands, op.result.type, dy)
        parts = self._dispatch(plan, operands, (F32, lambda tokens: tokens * (plan.splits * problem.depth)), dy)
        return self._dispatch(SumOfSplits(plan.splits, problem.tokens, problem.depth), [parts], op.result.type, dy)

    def decode(self, op: Any) -> Any:
        weight, *ids = op.operands
        type = WeightType.of(weight)
        take = Take(type.format, type.shape[-2], type.shape[-1], count=shape_of(op.result.type)[0], has_ids=bool(ids))
        return self._dispatch(take, [*weight.owner.operands, *ids], op.result.type, *ids)

    def rotate(self, op: Any) -> Any:
        x = op.operands[0]
        staging = Floats(x.type.shape[1], 32)
        return self._prepare(x, staging, rotation_of(op), op.attributes["inverse"].value, op.result.type)

    def _stage(self, x: Any, staging: Staging) -> Any:
        key = x, staging, ir.InsertionPoint.current.block  # ops come in order, so the first user dominates the rest
        if key not in self._staged:
            rotate, rotation = ops.producer(x, ops.ROTATE), None
            if rotate is not None and not rotate.attributes["inverse"].value:
                x, rotation = rotate.operands[0], rotation_of(rotate)
            self._staged[key] = self._prepare(x, staging, rotation, False, (I32, staging.words))
        return self._staged[key]

    def _prepare(self, x: Any, staging: Staging, rotation: Rotation | None, inverse: bool, result: Result) -> Any:
        preparation = Preparation(shape_of(x.type)[0], str(x.type.element_type), staging, rotation, inverse)
        operands = [x]
        if rotation:
            signs = ir.DenseElementsAttr.get(rotation.sign_vector)
            operands.append(arith.ConstantOp(signs.type, signs).result)
        return self._dispatch(_Prepare(preparation), operands, result, x)
