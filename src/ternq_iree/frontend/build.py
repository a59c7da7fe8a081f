"""From StableHLO text to a loadable module. Only a miss in the cache imports this, and the compiler with it."""

from typing import Any

from ternq_iree import dialect
from ternq_iree.devices import CUDA, VULKAN, Device
from ternq_iree.dialect import ops
from ternq_iree.dialect.types import WeightType, shape_of, value_of
from ternq_iree.errors import TernqError
from ternq_iree.frontend.cache import Built
from ternq_iree.frontend.explanation import Step
from ternq_iree.frontend.iree_target import attach_target, run_compiler
from ternq_iree.kernels.transposed import transposed_for
from ternq_iree.options import Options
from ternq_iree.passes import bind_abi, pipeline
from ternq_iree.passes.rewriting import bytecode_of, ops_named, public_functions
from ternq_iree.passes.select_kernels import problem_of

IREE_STAGES = ("flow", "stream", "executable-targets", "hal", "vm")
# Where IREE's compiler is stopped for a pass of ours.
_STOPS = {
    CUDA: {"hal": ["ternq-await-submissions", "ternq-replay"]},
    VULKAN: {"executable-targets": ["ternq-conform-spirv"], "hal": ["ternq-replay", "ternq-record-transfers-anew"]},
}


def build(stablehlo: str, options: Options, *flags: str) -> Built:
    """`flags` go to IREE's compiler."""
    with dialect.context():
        module = pipeline.parse(stablehlo)
        early = pipeline.steps_through(pipeline.STAGES["tiled"])
        pipeline.run_steps(module, early, options)
        described = ops_named(module, *ops.PRODUCTS, *ops.DECODERS, ops.TRANSPOSED_MATMUL)
        steps = tuple(_describe(op, options.device) for op in described)
        pipeline.run_steps(module, pipeline.BEFORE_IREE[len(early) :], options)
        updates = tuple(public_functions(module)[0].attributes[bind_abi.UPDATES])
        attach_target(module, options.device)
        lowered = bytecode_of(_to_hal(module, options, *flags))
    return Built(run_compiler(lowered, options.device, "--compile-from=hal"), lowered, updates, steps)


def text_at(stablehlo: str, options: Options, stage: str) -> str:
    """The IR after a stage or a pass."""
    last = pipeline.STAGES.get(stage, stage)
    if last not in pipeline.BEFORE_IREE and stage not in IREE_STAGES:
        raise TernqError(f"unknown stage {stage!r}; choose one of {', '.join([*pipeline.STAGES, *IREE_STAGES])}")
    with dialect.context():
        module = pipeline.parse(stablehlo)
        pipeline.run_steps(
            module, pipeline.BEFORE_IREE if stage in IREE_STAGES else pipeline.steps_through(last), options
        )
        if stage in IREE_STAGES:
            attach_target(module, options.device)
            flags = [f"--compile-to={stage}"]
            if stage in ("hal", "vm"):
                module, flags = _to_hal(module, options), [*flags, "--compile-from=hal"]
            if stage != "hal":
                module = pipeline.parse(run_compiler(bytecode_of(module), options.device, *flags))
        return module.get_asm(large_elements_limit=64)


def _to_hal(module: Any, options: Options, *flags: str) -> Any:
    if options.serial:
        flags = (*flags, "--iree-stream-partitioning-favor=debug")
    resume: list[str] = []
    for stage, steps in _STOPS.get(options.device.target, {"hal": ["ternq-replay"]}).items():
        arguments = *flags, *resume, f"--compile-to={stage}", "--emit-mlir-bytecode"
        module = pipeline.parse(run_compiler(bytecode_of(module), options.device, *arguments))
        pipeline.run_steps(module, steps, options)
        resume = [f"--compile-from={stage}"]
    return module


def _describe(op: Any, device: Device) -> Step:
    weight, name = WeightType.of(op.operands[int(op.name not in ops.DECODERS)]), op.name.removeprefix("ternq.")
    known = name, weight.format.name, weight.shape, shape_of(op.result.type)[0]
    if op.name in ops.DECODERS:
        return Step(*known, "exact", "decode", {}, "the one kernel that decodes rows")
    if op.name == ops.TRANSPOSED_MATMUL:
        plan = transposed_for(problem_of(op), device)
        tiling = {"columns": plan.columns, "splits": plan.splits}
        return Step(*known, plan.problem.precision, plan.family, tiling, plan.summary)
    return Step(*known, *(value_of(op.attributes[key]) for key in ("precision", "kernel", "tiling", "reason")))
