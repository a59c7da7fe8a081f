"""The whole way from StableHLO to an IREE module, top to bottom."""

from collections.abc import Callable, Sequence
from typing import Any

from iree.compiler import ir, passmanager

from ternq_iree.errors import TernqError
from ternq_iree.options import Options
from ternq_iree.passes import (
    await_submissions,
    bind_abi,
    conform_spirv,
    expand_rotations,
    fold_dequantize,
    fuse_gates,
    fuse_residuals,
    isolate_unaligned_slices,
    lower_to_kernels,
    merge_matmuls,
    quantize_activations,
    raise_stablehlo,
    record_transfers_anew,
    replay,
    resolve_sizes,
    select_kernels,
    verify,
    weights_to_parameters,
    widen_reductions,
)
from ternq_iree.passes.rewriting import walk

# A step is one of our passes, or a pipeline of MLIR's own.
STEPS: dict[str, Callable[[Any, Options], None] | str] = {
    "ternq-simplify": "inline,cse,canonicalize",  # while our ops are still pure custom calls
    "ternq-resolve-sizes": resolve_sizes.run,
    "ternq-raise-stablehlo": raise_stablehlo.run,
    "ternq-fold-dequantize": fold_dequantize.run,
    "ternq-fuse-gates": fuse_gates.run,
    "ternq-fuse-residuals": fuse_residuals.run,
    "ternq-expand-rotations": expand_rotations.run,
    "ternq-quantize-activations": quantize_activations.run,
    "ternq-verify": verify.run,
    "ternq-merge-matmuls": merge_matmuls.run,
    "ternq-select-kernels": select_kernels.run,
    "ternq-lower-to-kernels": lower_to_kernels.run,
    "ternq-weights-to-parameters": weights_to_parameters.run,
    "ternq-widen-reductions": widen_reductions.run,
    "ternq-lower-stablehlo": "iree-stablehlo-input-transformation-pipeline",
    "ternq-isolate-unaligned-slices": isolate_unaligned_slices.run,
    "ternq-bind-abi": bind_abi.run,
}
BEFORE_IREE = list(STEPS)
STEPS |= {
    "ternq-conform-spirv": conform_spirv.run,  # after IREE has generated the kernels' code
    "ternq-await-submissions": await_submissions.run,
    "ternq-replay": replay.run,  # after IREE has compiled the rest down to its HAL dialect
    "ternq-record-transfers-anew": record_transfers_anew.run,
}

# A stage is the IR after a step.
STAGES = {
    "stablehlo": "ternq-simplify",
    "ternq": "ternq-verify",
    "tiled": "ternq-select-kernels",
    "kernels": "ternq-lower-to-kernels",
    "parameters": "ternq-weights-to-parameters",
    "input": "ternq-bind-abi",
}


def steps_through(last: str) -> list[str]:
    return BEFORE_IREE[: BEFORE_IREE.index(last) + 1]


def parse(source: str | bytes, name: str = "") -> Any:
    """`name` is the file's, for the locations in messages."""
    try:
        module = ir.Module.parse(source).operation
    except ir.MLIRError as error:
        raise TernqError(f"{name}: {error}" if name else str(error)) from None
    for op in walk(module) if name else ():  # MLIR's parser for modules takes no name
        if isinstance(place := op.location, ir.FileLineColLoc) and place.filename == "-":
            op.location = ir.Location.file(name, place.start_line, place.start_col)
    return module


def run_steps(module: Any, names: Sequence[str], options: Options) -> None:
    manager, errors = passmanager.PassManager(), []
    manager.enable_verifier(False)  # whoever parses the result verifies it, once

    def guarded(step: Callable[[Any, Options], None]) -> Callable[[Any, Any], None]:
        def run(op: Any, running: Any) -> None:
            try:
                step(op, options)
            except BaseException as error:  # unwinding through MLIR would abort the process
                errors.append(error)
                running.signal_pass_failure()

        return run

    for name in names:
        if name not in STEPS:
            raise TernqError(f"unknown pass {name!r}; choose from {', '.join(STEPS)}")
        step = STEPS[name]
        if isinstance(step, str):
            manager.add(step)
        else:
            manager.add(guarded(step), name=name)
    try:
        manager.run(module)
    except ir.MLIRError as error:
        if errors:
            raise errors[0] from None
        raise TernqError(f"IREE cannot compile this function; rewrite the operation that it names.\n{error}") from None
