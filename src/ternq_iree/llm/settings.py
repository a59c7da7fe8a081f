"""A model's sizes, from GGUF's keys or from a Hugging Face `config.json`."""

import math
from collections.abc import Mapping
from typing import Any

from ternq_iree.errors import TernqError

_GGUF_ALIASES = {"bitnet-25": "bitnet-b1.58"}  # GGUF's plain "bitnet" is another model
_CONFIG_ALIASES = {"bitnet": "bitnet-b1.58"}
_GGUF_SCALING = {"type": "rope_type", "original_context_length": "original_max_position_embeddings"}


class Settings:
    """Each is read when it is asked for, so that an unknown architecture is refused by name first."""

    def __init__(self, metadata: Mapping[str, Any]):
        self._metadata, self.is_gguf = metadata, "general.architecture" in metadata
        self._name = str(metadata.get("general.architecture") or metadata.get("model_type") or "")
        if not self._name:
            raise TernqError("the model names no architecture; it needs general.architecture, or its config.json")
        self.architecture = (_GGUF_ALIASES if self.is_gguf else _CONFIG_ALIASES).get(self._name, self._name)
        self.activation = None if self.is_gguf else metadata.get("hidden_act")

    @property
    def layers(self) -> int:
        return self._positive("block_count", "num_hidden_layers")

    @property
    def hidden(self) -> int:
        return self._positive("embedding_length", "hidden_size")

    @property
    def inner(self) -> int:
        return self._positive("feed_forward_length", "intermediate_size")

    @property
    def heads(self) -> int:
        return self._positive("attention.head_count", "num_attention_heads")

    @property
    def key_heads(self) -> int:
        return self._positive("attention.head_count_kv", "num_key_value_heads", self.heads)

    @property
    def head_size(self) -> int:
        return self._positive("attention.key_length", "head_dim", self.hidden // self.heads)

    @property
    def context(self) -> int:
        """As far as the model was trained, and as far as it attends in full."""
        trained = self._positive("context_length", "max_position_embeddings")
        if not self.is_gguf and not self._metadata.get("use_sliding_window"):
            return trained
        if (window := self._positive("attention.sliding_window", "sliding_window", trained)) < trained:
            raise TernqError(f"attention within a sliding window ({window}) is not supported")
        return trained

    @property
    def eps(self) -> float:
        return self._positive("attention.layer_norm_rms_epsilon", "rms_norm_eps", kind=float)

    @property
    def rotated_features(self) -> int:
        if self.is_gguf:
            return self._positive("rope.dimension_count", "", self.head_size)
        return int(self.head_size * self._positive("", "partial_rotary_factor", 1, float))

    @property
    def rope(self) -> dict[str, Any]:
        """In the words of Hugging Face's `rope_parameters`."""
        found = {"rope_theta": self._positive("rope.freq_base", "rope_theta", 10000, float)}
        if self.is_gguf:
            prefix = f"{self._name}.rope.scaling."
            given = {key.removeprefix(prefix): value for key, value in self._metadata.items() if key.startswith(prefix)}
            given = {"type": "linear"} | given if given.get("factor") else {}
        else:
            given = self._metadata.get("rope_parameters") or self._metadata.get("rope_scaling") or {}
        if not isinstance(given, dict):
            raise TernqError(f"RoPE's scaling must be a JSON object, got {given!r:.60}")
        return found | {_GGUF_SCALING.get(key, key): value for key, value in given.items() if value is not None}

    def _positive(self, gguf_key: str, config_key: str, default: float | None = None, kind: Any = int) -> Any:
        key = f"{self._name}.{gguf_key}" if self.is_gguf else config_key
        return positive(key, self._metadata.get(key) or default, kind)


def positive(name: str, value: Any, kind: Any = float) -> Any:
    if type(value) not in (int, kind) or not 0 < value < math.inf:
        raise TernqError(f"the model's {name} must be one positive {kind.__name__}, got {value!r:.60}")
    return kind(value)
