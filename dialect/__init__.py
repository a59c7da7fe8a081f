"""The `ternq` dialect: its IRDL definition, typed builders and verifiers.

IREE's Python bindings cannot load IRDL, so in this process the ops are unregistered and the types opaque.
"""

import contextlib
from collections.abc import Iterator

from iree.compiler import ir


@contextlib.contextmanager
def context() -> Iterator[None]:
    """A fresh MLIR context in which ternq IR can be parsed and built."""
    with ir.Context() as fresh, ir.Location.unknown():
        fresh.enable_multithreading(False)  # passes are Python, and a thread pool would not survive a fork
        fresh.allow_unregistered_dialects = True
        fresh.load_all_available_dialects()
        yield
