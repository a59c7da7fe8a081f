"""Starts a kernel's loads together. Left behind a barrier, each would cost a trip to memory of its own."""

import contextlib
from collections.abc import Iterator
from typing import Any

from iree.compiler import ir

_PURE = "arith.", "gpu.thread_id"


@contextlib.contextmanager
def loads_first() -> Iterator[None]:
    """Of the ops built inside, the unconditional loads of inputs come first, unless an address needs another op."""
    block = ir.InsertionPoint.current.block
    last = block.operations[len(block.operations) - 1].operation
    yield
    ops = [op.operation for op in block.operations]
    ops = ops[ops.index(last) + 1 :]
    late: set[Any] = set()
    for op in ops:
        if not (op.name.startswith(_PURE) or _loads_input(op)) or not late.isdisjoint(op.operands):
            late.update(op.results)
    needed: set[Any] = set()
    for op in reversed(ops):
        if late.isdisjoint(op.results) and (_loads_input(op) or not needed.isdisjoint(op.results)):
            needed.update(op.operands, op.results)
    first = next(op for op in ops if needed.isdisjoint(op.results))
    for op in ops[ops.index(first) :]:
        if not needed.isdisjoint(op.results):
            op.move_before(first)


def _loads_input(op: Any) -> bool:
    return op.name == "memref.load" and op.operands[0].owner.name == "hal.interface.binding.subspan"
