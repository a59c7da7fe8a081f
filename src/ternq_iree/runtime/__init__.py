"""Running compiled modules. Nothing here imports JAX or the compiler."""

from ternq_iree.errors import TernqError

__all__ = ["TernqError"]
