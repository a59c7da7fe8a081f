"""Give a function its calling convention: the caller provides the results' buffers, and keeps its own arguments.

Each result gets one more argument, a buffer to be written. A result that updates a donated argument gets none: IREE
then updates in place where that is safe. Naming the donated buffer as the result's storage would not be checked.
With symbolic sizes the function allocates those buffers itself, or IREE might return a view of an argument.
"""

import functools
import math
from typing import Any

from iree.compiler import ir
from iree.compiler.dialects import arith, hal

from ternq_iree.core.options import Options
from ternq_iree.dialect import ops
from ternq_iree.passes.lower.replay import allocate
from ternq_iree.passes.rewriting import VIEWS, dynamic_sizes, memory_of, optimization_barrier, public_functions
from ternq_iree.passes.stablehlo.protect_updates import updated_arguments, updated_operand

UPDATES = "ternq.updates"  # for each result, the donated argument that it updates, or -1


def run(module: Any, options: Options) -> None:
    for function in public_functions(module):
        blocks = function.regions[0].blocks
        entry, exit = blocks[0], next(block for block in blocks if block.operations[-1].name.endswith(".return"))
        results, arguments = list(exit.operations[-1].operands), list(entry.arguments)
        updates = updated_arguments(function, options.donated)
        with ir.InsertionPoint(exit.operations[-1]):
            for position, argument in enumerate(arguments):
                # Without a later use, IREE feels free to overwrite an argument. With one, it copies every view of it.
                if position not in updates and not _is_only_read(argument):
                    optimization_barrier(argument)
        for position in (position for position, updated in enumerate(updates) if updated < 0):
            if options.symbols:
                with ir.InsertionPoint(exit.operations[-1]), function.location:
                    exit.operations[-1].operands[position] = _in_new_buffer(results[position])
                continue
            buffer = entry.add_argument(ir.Type.parse("!hal.buffer"), function.location)
            with function.location:
                _store_in(buffer, exit.operations[-1].operation, position)
        type = ir.FunctionType.get([argument.type for argument in entry.arguments], [result.type for result in results])
        function.attributes["function_type"] = ir.TypeAttr.get(type)
        function.attributes["arg_attrs"] = ir.ArrayAttr.get([ir.DictAttr.get({})] * len(entry.arguments))
        function.attributes[UPDATES] = ir.DenseI64ArrayAttr.get(updates)
        if "res_attrs" in function.attributes:
            del function.attributes["res_attrs"]


def _is_only_read(value: Any) -> bool:
    def only_reads(user: Any, position: int) -> bool:
        if user.name in (*VIEWS, "flow.tensor.slice"):
            return _is_only_read(user.result)
        return user.name.endswith(".return") or (user.name == "flow.dispatch" and updated_operand(user) != position)

    return all(only_reads(use.owner.operation, use.operand_number) for use in value.uses)


def _store_in(buffer: Any, returning: Any, position: int) -> None:
    """IREE has a dispatch write straight into the buffer only if all other readers take the result from there."""
    result = returning.operands[position]
    source, others = memory_of(result, within=returning.block), list(returning.operands)
    del others[position]
    maker = ops.producer(source, "flow.dispatch")
    is_own = maker is not None and maker.block == returning.block and source not in map(memory_of, others)
    if is_own and updated_operand(maker) is None and _is_only_read(source):
        with ir.InsertionPoint.after(maker):
            stored = hal.TensorAliasOp(source, [], buffer).result
        source.replace_all_uses_except(stored, stored.owner.operation)
        return
    # An argument that is handed back, such as a random key, is copied beside a reader, and not after all other work.
    users = [use.owner.operation for use in result.uses] if isinstance(result, ir.BlockArgument) else []
    readers = (user for user in users if user.name == "flow.dispatch" and user.block == returning.block)
    with ir.InsertionPoint(next(readers, returning)):
        returning.operands[position] = hal.TensorAliasOp(result, [], buffer).result


def _in_new_buffer(value: Any) -> Any:
    index, sizes = ir.IndexType.get(), dynamic_sizes(value)
    fixed = math.prod(size for size in value.type.shape if size >= 0) * -(-value.type.element_type.width // 8)
    size = functools.reduce(arith.muli, sizes, arith.constant(index, fixed))
    device = hal.DevicesGetOp(arith.constant(index, 0), results=[ir.Type.parse("!hal.device")]).result
    return hal.TensorAliasOp(value, sizes, allocate(device, size)).result
