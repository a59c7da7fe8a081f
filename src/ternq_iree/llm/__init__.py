"""Whole language models, written on the package's public interface. Nothing else in the package imports this."""

from ternq_iree.llm.model import Model

__all__ = ["Model"]
