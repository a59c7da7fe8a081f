"""Fast ternary and 1-bit matmuls, compiled with MLIR and IREE.

Names are imported on first use, so that `ternq_iree.runtime` works without JAX or the compiler.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ternq_iree import nn
    from ternq_iree.array import QuantizedArray, from_bytes, stack
    from ternq_iree.artifacts.saving import save
    from ternq_iree.errors import TernqError
    from ternq_iree.files import load
    from ternq_iree.frontend.compiled import compile
    from ternq_iree.frontend.ops import expert_matmul, matmul, take
    from ternq_iree.quantizers import quantize

__all__ = [
    "QuantizedArray",
    "TernqError",
    "compile",
    "expert_matmul",
    "from_bytes",
    "load",
    "matmul",
    "nn",
    "quantize",
    "save",
    "stack",
    "take",
]

_HOMES = {
    "QuantizedArray": "array",
    "TernqError": "errors",
    "compile": "frontend.compiled",
    "expert_matmul": "frontend.ops",
    "from_bytes": "array",
    "load": "files",
    "matmul": "frontend.ops",
    "quantize": "quantizers",
    "save": "artifacts.saving",
    "stack": "array",
    "take": "frontend.ops",
}


def __getattr__(name: str) -> Any:
    if name == "nn":
        return importlib.import_module(f"{__name__}.nn")
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    globals()[name] = value = getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
    return value


def __dir__() -> list[str]:
    return __all__
