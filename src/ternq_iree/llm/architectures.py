"""The architectures that `decoder` runs, and a model file's settings and tensors in its terms."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

import ternq_iree as tq
from ternq_iree.errors import TernqError
from ternq_iree.llm import frequencies
from ternq_iree.llm.settings import Settings


@dataclass(frozen=True)
class _Architecture:
    activation: str
    norms: tuple[str, ...] = ()  # besides the two that every layer has
    interleaved: bool = False  # in GGUF, whose converter reorders the rows of q and k


_ARCHITECTURES = {
    "qwen3": _Architecture("silu", ("attn_q_norm", "attn_k_norm")),
    "llama": _Architecture("silu", interleaved=True),
    "bitnet-b1.58": _Architecture("relu2", ("attn_sub_norm", "ffn_sub_norm")),
}
# Hugging Face's names for GGUF's.
_SAFETENSORS_NAMES = {
    "token_embd": "model.embed_tokens",
    "output_norm": "model.norm",
    "output": "lm_head",
    "attn_norm": "input_layernorm",
    "ffn_norm": "post_attention_layernorm",
    "attn_output": "self_attn.o_proj",
    "attn_sub_norm": "self_attn.attn_sub_norm",
    "ffn_sub_norm": "mlp.ffn_sub_norm",
    **{f"attn_{name}": f"self_attn.{name}_proj" for name in "qkv"},
    **{f"attn_{name}_norm": f"self_attn.{name}_norm" for name in "qk"},
    **{f"ffn_{name}": f"mlp.{name}_proj" for name in ("gate", "up", "down")},
}
_FREQUENCY_FACTORS = "rope_freqs.weight"


@dataclass(frozen=True)
class Config:
    key_heads: int
    head_size: int
    eps: float
    activation: str
    frequencies: tuple[float, ...]
    rope_scale: float
    interleaved: bool
    trained_context: int
    precision: str


@dataclass(frozen=True)
class Weights:
    embedding: Any
    layers: list[dict[str, Any]]
    norm: np.ndarray
    head: Any


def read(file: Any, precision: str) -> tuple[Config, Weights]:
    """From what `tq.load` gives. A tensor that the architecture has no use for is refused, and not ignored."""
    settings = Settings(file.metadata)
    if settings.architecture not in _ARCHITECTURES:
        raise TernqError(
            f"the architecture {settings.architecture!r} is not supported; Model runs {', '.join(_ARCHITECTURES)}. "
            "tq.load still reads its weights, for a model of your own"
        )
    architecture = _ARCHITECTURES[settings.architecture]
    if settings.activation not in (None, architecture.activation):
        raise TernqError(f"{settings.architecture} has {architecture.activation}, got {settings.activation!r}")
    radians, scale = frequencies.of(settings, file.get(_FREQUENCY_FACTORS))
    config = Config(
        settings.key_heads,
        settings.head_size,
        settings.eps,
        architecture.activation,
        tuple(radians),
        scale,
        architecture.interleaved and settings.is_gguf,
        settings.context,
        precision,
    )
    return config, _weights(file, settings, architecture)


def _weights(file: Mapping[str, Any], settings: Settings, architecture: _Architecture) -> Weights:
    def stored(name: str, layer: int | None = None) -> str:
        prefix = "" if layer is None else f"blk.{layer}." if settings.is_gguf else f"model.layers.{layer}."
        return f"{prefix}{name if settings.is_gguf else _SAFETENSORS_NAMES[name]}.weight"

    in_layer, hidden = _layer_shapes(settings, architecture), settings.hidden
    head = stored("output" if stored("output") in file else "token_embd")
    shapes = {stored("token_embd"): (None, hidden), head: (None, hidden), stored("output_norm"): (hidden,)}
    if settings.layers * len(in_layer) > len(file):
        raise TernqError(f"{settings.layers} layers of {settings.architecture} need more than its {len(file)} tensors")
    shapes |= {stored(name, layer): shape for layer in range(settings.layers) for name, shape in in_layer.items()}
    if unused := [
        name for name in file if name not in shapes and name != _FREQUENCY_FACTORS and "inv_freq" not in name
    ]:
        raise TernqError(f"{settings.architecture} has no tensor {unused[0]!r}, so this variant is not supported")
    tensors = {name: _tensor(file, name, shape) for name, shape in shapes.items()}
    if len(tensors[head]) != len(embedding := tensors[stored("token_embd")]):
        raise TernqError(f"the head has {len(tensors[head])} rows and the embedding {len(embedding)}")
    layers = [{name: tensors[stored(name, layer)] for name in in_layer} for layer in range(settings.layers)]
    return Weights(embedding, layers, tensors[stored("output_norm")], tensors[head])


def _layer_shapes(settings: Settings, architecture: _Architecture) -> dict[str, tuple[int, ...]]:
    hidden, inner, size = settings.hidden, settings.inner, settings.head_size
    queries, keys = settings.heads * size, settings.key_heads * size
    optional = {"attn_q_norm": size, "attn_k_norm": size, "attn_sub_norm": queries, "ffn_sub_norm": inner}
    return {
        **dict.fromkeys(("attn_norm", "ffn_norm"), (hidden,)),
        **{name: (optional[name],) for name in architecture.norms},
        "attn_q": (queries, hidden),
        **dict.fromkeys(("attn_k", "attn_v"), (keys, hidden)),
        "attn_output": (hidden, queries),
        **dict.fromkeys(("ffn_gate", "ffn_up"), (inner, hidden)),
        "ffn_down": (hidden, inner),
    }


def _tensor(file: Mapping[str, Any], name: str, shape: tuple[int | None, ...]) -> Any:
    tensor = file[name]
    if len(tensor.shape) != len(shape) or any(n not in (None, m) for n, m in zip(shape, tensor.shape, strict=True)):
        raise TernqError(f"{name} is {list(tensor.shape)}, and the model's settings make it {list(shape)}")
    if len(shape) == 1:
        return np.asarray(tensor, np.float32)
    if isinstance(tensor, tq.QuantizedArray):
        return tensor
    # Float32, or a type such as Q6_K that llama.cpp gives to heads. It has no kernel of its own.
    return tq.from_bytes(np.ascontiguousarray(tensor, np.float16).view(np.uint8), "f16", tensor.shape)
