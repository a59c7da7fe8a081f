"""On CUDA, wait for each submission before the next one is made.

When a submission waits for a semaphore that the host also waits for, IREE's CUDA queue takes the host's entry for one
of its own, and now and then crashes on it.
"""

from typing import Any

from ternq_iree.options import Options
from ternq_iree.passes.replay import await_after
from ternq_iree.passes.rewriting import ops_named

_SUBMISSIONS = [f"hal.device.queue.{name}" for name in ("execute", "execute.indirect", "copy", "fill", "update")]


def run(module: Any, options: Options) -> None:
    for op in ops_named(module, *_SUBMISSIONS):
        await_after(op)
