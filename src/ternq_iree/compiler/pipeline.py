"""The whole way from StableHLO to an IREE module, top to bottom."""

import re
from collections.abc import Callable, Sequence
from typing import Any

from iree.compiler import ir, passmanager

from ternq_iree.core.errors import TernqError
from ternq_iree.core.options import Options
from ternq_iree.passes.graph import (
    expand_rotations,
    find_thin_matmuls,
    fold_dequantize,
    form_dispatches,
    fuse_epilogues,
    fuse_gates,
    fuse_residuals,
    merge_matmuls,
    quantize_activations,
    raise_stablehlo,
    select_kernels,
    unroll_pick_sums,
    verify,
)
from ternq_iree.passes.input import legalize_stablehlo
from ternq_iree.passes.iree_workarounds import (
    await_submissions,
    call_simdgroup_matrices,
    conform_spirv,
    copy_address_tables,
    flatten_regions,
    guard_bindings,
    hand_over_memory,
    hide_parameters,
    isolate_unaligned_slices,
    record_transfers_anew,
    untangle_branches,
)
from ternq_iree.passes.lower import (
    bind_abi,
    join_dispatches,
    lower_fusions,
    lower_to_kernels,
    replay,
    weights_to_parameters,
)
from ternq_iree.passes.rewriting import walk
from ternq_iree.passes.stablehlo import (
    check_stablehlo,
    close_regions,
    expand_stablehlo,
    expand_windows,
    form_fusions,
    lower_control_flow,
    protect_updates,
    raise_attention,
    raise_norms,
    resolve_sizes,
    strip_annotations,
    view_slices,
    widen_reductions,
)

_LONGEST_MESSAGE = 600  # one may quote a whole constant

# A step is one of our passes, or a pipeline of MLIR's own.
STEPS: dict[str, Callable[[Any, Options], None] | str] = {
    "ternq-simplify": "inline,cse,canonicalize",  # while our ops are still pure custom calls
    "ternq-strip-annotations": strip_annotations.run,
    "ternq-legalize-stablehlo": legalize_stablehlo.run,
    "ternq-resolve-sizes": resolve_sizes.run,
    "ternq-raise-stablehlo": raise_stablehlo.run,
    "ternq-fold-dequantize": fold_dequantize.run,
    "ternq-raise-norms": raise_norms.run,
    "ternq-fuse-gates": fuse_gates.run,
    "ternq-fuse-residuals": fuse_residuals.run,
    "ternq-unroll-pick-sums": unroll_pick_sums.run,
    "ternq-expand-rotations": expand_rotations.run,
    "ternq-quantize-activations": quantize_activations.run,
    "ternq-check-stablehlo": check_stablehlo.run,
    "ternq-verify": verify.run,
    "ternq-find-thin-matmuls": find_thin_matmuls.run,
    "ternq-fuse-epilogues": fuse_epilogues.run,
    "ternq-merge-matmuls": merge_matmuls.run,
    "ternq-select-kernels": select_kernels.run,
    "ternq-mark-decoding": join_dispatches.mark_decoding,
    "ternq-form-dispatches": form_dispatches.run,
    "ternq-lower-to-kernels": lower_to_kernels.run,
    "ternq-weights-to-parameters": weights_to_parameters.run,
    "ternq-expand-stablehlo": expand_stablehlo.run,
    "ternq-expand-chlo": "func.func(chlo-legalize-to-stablehlo)",
    "ternq-resolve-new-sizes": resolve_sizes.run,
    "ternq-simplify-sizes": "func.func(canonicalize,cse)",
    "ternq-close-regions": close_regions.run,
    "ternq-widen-reductions": widen_reductions.run,
    "ternq-expand-windows": expand_windows.run,
    "ternq-lower-control-flow": lower_control_flow.run,
    "ternq-raise-attention": raise_attention.run,
    "ternq-form-fusions": form_fusions.run,
    "ternq-protect-updates": protect_updates.run,
    "ternq-view-slices": view_slices.run,
    "ternq-lower-fusions": lower_fusions.run,
    "ternq-isolate-unaligned-slices": isolate_unaligned_slices.run,
    "ternq-bind-abi": bind_abi.run,
    "ternq-flatten-regions": flatten_regions.run,
    "ternq-hand-over-memory": hand_over_memory.run,
}
BEFORE_IREE = list(STEPS)
STEPS |= {
    "ternq-hide-parameters": hide_parameters.hide,  # only on the way to IREE's HAL dialect
    "ternq-conform-spirv": conform_spirv.run,  # after IREE has generated the kernels' code
    "ternq-read-address-tables": copy_address_tables.in_kernels,
    "ternq-restore-parameters": hide_parameters.restore,
    "ternq-await-submissions": await_submissions.run,
    "ternq-replay": replay.run,  # after IREE has compiled the rest down to its HAL dialect
    "ternq-join-dispatches": join_dispatches.run,
    "ternq-record-transfers-anew": record_transfers_anew.run,
    "ternq-bind-address-tables": copy_address_tables.in_recordings,
    "ternq-call-simdgroup-matrices": call_simdgroup_matrices.run,
    "ternq-guard-bindings": guard_bindings.run,
    "ternq-untangle-branches": untangle_branches.run,  # in its VM dialect
}

TIDYING = BEFORE_IREE[: BEFORE_IREE.index("ternq-resolve-sizes")]  # these keep a function's arguments
_ON_STABLEHLO = slice(BEFORE_IREE.index("ternq-expand-stablehlo"), BEFORE_IREE.index("ternq-lower-fusions") + 1)
GROUPS = {"ternq-lower-stablehlo": BEFORE_IREE[_ON_STABLEHLO]}  # names for several steps

# A stage is the IR after a step.
STAGES = {
    "stablehlo": "ternq-simplify",
    "ternq": "ternq-verify",
    "tiled": "ternq-select-kernels",
    "dispatches": "ternq-form-dispatches",
    "kernels": "ternq-lower-to-kernels",
    "parameters": "ternq-weights-to-parameters",
    "fusions": "ternq-protect-updates",
    "input": "ternq-hand-over-memory",
}


def steps_through(last: str) -> list[str]:
    return BEFORE_IREE[: BEFORE_IREE.index(last) + 1]


def parse(source: str | bytes, name: str = "") -> Any:
    """`name` is the file's, for the locations in messages."""
    try:
        module = ir.Module.parse(source).operation
    except ir.MLIRError as error:
        raise TernqError("\n".join(_at_line(each, name) for each in error.error_diagnostics) or str(error)) from None
    for op in walk(module) if name else ():  # MLIR's parser for modules takes no name
        if isinstance(place := op.location, ir.FileLineColLoc) and place.filename == "-":
            op.location = ir.Location.file(name, place.start_line, place.start_col)
    return module


def _at_line(diagnostic: Any, name: str) -> str:
    if found := re.fullmatch(r'loc\("-"(:\d+:\d+)\)', str(diagnostic.location)):
        where = (name or "-") + found[1].removesuffix(":0:0")  # bytecode has no lines
    else:
        where = f"{name}: {diagnostic.location}".removeprefix(": ")
    return f"{where}: {diagnostic.message[:_LONGEST_MESSAGE]}"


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

    for name in (step for given in names for step in GROUPS.get(given, [given])):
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
