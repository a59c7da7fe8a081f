"""Whole language models, written on the package's public interface. Nothing else in the package imports this."""

from ternq_iree.llm.model import ContextLimitWarning, Model

__all__ = ["ContextLimitWarning", "Model"]
