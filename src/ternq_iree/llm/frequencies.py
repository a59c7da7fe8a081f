"""RoPE's frequencies, with the scalings that stretch a model's context."""

import math

import numpy as np

from ternq_iree.errors import TernqError
from ternq_iree.llm.settings import Settings, positive

_KNOWN = {"rope_type", "rope_theta", "factor", "original_max_position_embeddings", "finetuned"}
_KNOWN |= {"low_freq_factor", "high_freq_factor"}
_FAST_TURNS, _SLOW_TURNS = 32, 1  # YaRN leaves pairs that turn more often in the first context, and stretches slower


def of(settings: Settings, factors: np.ndarray | None) -> tuple[np.ndarray, float]:
    """Radians for each pair, and what multiplies the sines and cosines. GGUF holds Llama 3's scaling as `factors`."""
    rope, size = settings.rope, settings.rotated_features
    if unknown := rope.keys() - _KNOWN:
        raise TernqError(f"RoPE's setting {min(unknown)!r} is not supported")

    def number(name: str) -> float:
        return positive(f"RoPE {name}", rope.get(name))

    kind, base, pairs = rope.get("rope_type", "default"), number("rope_theta"), np.arange(size // 2)
    radians = base ** (-2 * pairs / size)
    if factors is not None:
        if factors.shape != radians.shape:
            raise TernqError(f"{len(radians)} pairs need as many frequency factors, got {list(factors.shape)}")
        radians = radians / np.asarray(factors, np.float64)
    if kind in ("default", "none"):
        return radians, 1.0
    if kind == "linear":
        return radians / number("factor"), 1.0
    if kind not in ("yarn", "llama3"):
        raise TernqError(f"RoPE's scaling {kind!r} is not supported; it may be linear, yarn or llama3")
    rope.setdefault("original_max_position_embeddings", settings.context)
    factor, length, scale = number("factor"), number("original_max_position_embeddings"), 1.0
    if kind == "llama3":
        slow, fast = number("low_freq_factor"), number("high_freq_factor")
        stretched = np.clip((fast - radians * length / math.tau) / (fast - slow), 0, 1)
    else:
        fast, slow = (size * math.log(length / math.tau / turns, base) / 2 for turns in (_FAST_TURNS, _SLOW_TURNS))
        first, last = max(0, math.floor(fast)), min(size - 1, math.ceil(slow))
        stretched, scale = np.clip((pairs - first) / max(last - first, 1e-3), 0, 1), 1 + 0.1 * math.log(factor)
    return radians * (1 - stretched + stretched / factor), scale
