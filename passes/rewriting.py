"""What the passes share: pattern drivers that carry Python errors out of MLIR, and walks."""

import io
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from iree.compiler import ir, rewrite
from iree.compiler.dialects import arith, flow, tensor

from ternq_iree.dialect.verify import source_line
from ternq_iree.errors import TernqError

# Builds what replaces an op's result or list of results, at the insertion point, or returns None to decline.
Pattern = Callable[[Any], Any]
# Ops that our patterns look through, and that would keep ours alive.
_ARITHMETIC = "multiply", "divide", "add", "negate", "exponential", "logistic", "maximum"
_LOOKED_THROUGH = "chlo.square", *(f"stablehlo.{name}" for name in ("transpose", "reshape", *_ARITHMETIC))


def apply_patterns(module: Any, patterns: Mapping[str, Pattern]) -> None:
    """Offer each op, once and in order, to the pattern for its name."""
    errors: list[BaseException] = []

    def guarded(op: Any, rewriter: Any) -> bool:
        """True means no match. An exception that unwound through MLIR would abort the process."""
        if errors:
            return True
        try:
            with rewriter.ip, op.location:
                replacement = at_source_line(op.operation, patterns[op.name])
            if replacement is not None:
                rewriter.replace_op(op, replacement if isinstance(replacement, list) else [replacement])
            return replacement is None
        except BaseException as error:
            errors.append(error)
            return True

    pattern_set = rewrite.RewritePatternSet()
    for name in patterns:
        pattern_set.add(name, guarded)
    rewrite.walk_and_apply_patterns(module, pattern_set.freeze())
    if errors:
        raise errors[0]
    erase_unused(module)


def at_source_line(op: Any, action: Callable[[Any], Any]) -> Any:
    try:
        return action(op)
    except TernqError as error:
        raise TernqError(f"{source_line(op)}: {op.name}: {error}") from None


def walk(parent: Any) -> Iterator[Any]:
    """Every op inside `parent`, in order. Kernels are left out."""
    for region in parent.regions:
        for block in region.blocks:
            for op in list(block.operations):
                yield op
                if not op.operation.name.startswith("hal.executable"):
                    yield from walk(op)


def ops_named(parent: Any, *names: str) -> list[Any]:
    return [op.operation for op in walk(parent) if op.operation.name in names]


def erase_unused(module: Any) -> None:
    """MLIR takes unregistered ops to have side effects, so it would keep ours and whatever feeds them."""
    for op in reversed([op.operation for op in walk(module)]):
        if op.name.startswith(("ternq.", *_LOOKED_THROUGH)) and not any(True for r in op.results for _ in r.uses):
            op.erase()


def after_definition(value: Any) -> Any:
    """An insertion point that dominates every use of `value`."""
    if isinstance(value, ir.BlockArgument):
        return ir.InsertionPoint.at_block_begin(value.owner)
    return ir.InsertionPoint.after(value.owner)


def reshaped(value: Any, shape: list[int]) -> Any:
    if value.type.shape == shape:
        return value
    return ir.Operation.create(
        "stablehlo.reshape", [ir.RankedTensorType.get(shape, value.type.element_type)], [value]
    ).result


def optimization_barrier(value: Any) -> Any:
    """The same value, which IREE's optimizations cannot see through."""
    hidden = ir.Operation.create("util.optimization_barrier", [value.type], [value]).result
    sizes = dynamic_sizes(value)
    return flow.TensorTieShapeOp(hidden, sizes).result if sizes else hidden


def dynamic_sizes(value: Any) -> list[Any]:
    axes = [axis for axis in range(value.type.rank) if value.type.is_dynamic_dim(axis)]
    return [tensor.dim(value, arith.constant(ir.IndexType.get(), axis)) for axis in axes]


def custom_call_fields(op: Any, prefix: str) -> tuple[str, Any] | None:
    """The target and the attributes of a `stablehlo.custom_call` whose target starts with `prefix`."""
    target = op.attributes["call_target_name"].value
    return (target, op.attributes["mhlo.backend_config"]) if target.startswith(prefix) else None


def bytecode_of(module: Any) -> bytes:
    module.write_bytecode(stream := io.BytesIO())
    return stream.getvalue()


def module_start(module: Any) -> Any:
    return ir.InsertionPoint.at_block_begin(module.regions[0].blocks[0])


def public_functions(module: Any) -> list[Any]:
    functions = ops_named(module, "func.func", "util.func")
    return [
        f for f in functions if "sym_visibility" not in f.attributes or f.attributes["sym_visibility"].value == "public"
    ]
