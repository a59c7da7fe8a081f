"""A model's vocabulary, special tokens and chat template, in the terms of the `tokenizers` library."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ternq_iree.errors import TernqError

_NORMAL, _UNKNOWN, _CONTROL, _USER_DEFINED = 1, 2, 3, 4  # GGUF's token types
_SPACE = "▁"  # SentencePiece's
# Instruction-tuned models end a turn with these, whether or not the file says so.
_TURN_ENDS = ("<|im_end|>", "<|eot_id|>", "<|eom_id|>", "<|end_of_text|>", "<|endoftext|>")

# How each family of byte-level tokenizers cuts text into words, from its own tokenizer.json.
_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_GPT4 = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|DIGITS| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_LLAMA3 = ("llama-bpe", "llama3", "llama-v3", "falcon3")  # these take a whole word if it is a token, and begin with one
_SPLITS = {
    **{name: [_GPT4.replace("DIGITS", r"\p{N}{1,3}")] for name in _LLAMA3},
    **{name: [_GPT4.replace("DIGITS", r"\p{N}")] for name in ("qwen2", "deepseek-r1-qwen")},
    **{name: [_GPT2] for name in ("gpt-2", "olmo", "mpt")},
    **{name: [r"\p{N}", _GPT2] for name in ("smollm", "starcoder")},
}


@dataclass(frozen=True)
class Vocabulary:
    """An artifact stores these fields."""

    definition: str  # a tokenizer.json
    first_ids: list[int]  # before plain text, besides those that the definition adds
    stop_ids: list[int]
    template: str | None
    special: dict[str, str]  # bos_token and eos_token, for the template


def from_gguf(metadata: Mapping[str, Any]) -> Vocabulary:
    def setting(name: str, default: Any = None) -> Any:
        return metadata.get(f"tokenizer.ggml.{name}", default)

    kind, tokens = setting("model"), setting("tokens", [])
    if kind not in ("gpt2", "llama") or not tokens:
        raise TernqError(f"the model's tokenizer is {kind!r}, and gpt2 and llama are supported")
    types, ids = setting("token_type", [_NORMAL] * len(tokens)), {token: id for id, token in enumerate(tokens)}
    if kind == "llama":
        words, parts = "", _sentence_piece(tokens, types, setting("scores"), setting("add_space_prefix", True))
    else:
        # BitNet b1.58 has Llama 3's tokenizer, and its published file does not say so.
        words = setting("pre", "llama3" if metadata["general.architecture"].startswith("bitnet") else None)
        parts = _byte_level(words, setting("merges", []))
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    added = [
        {"id": id, "content": token, "special": type != _USER_DEFINED, **flags}
        for id, (token, type) in enumerate(zip(tokens, types, strict=False))
        if type in (_UNKNOWN, _CONTROL, _USER_DEFINED) and token
    ]
    parts["model"] |= {"type": "BPE", "vocab": ids}
    defaults = {"bos": 1, "eos": 2} if kind == "llama" else {}
    named = {name: setting(f"{name}_token_id", defaults.get(name)) for name in ("bos", "eos", "eot", "eom")}
    named = {name: id for name, id in named.items() if id in range(len(tokens))}
    begins = "bos" in named and setting("add_bos_token", kind == "llama" or words in _LLAMA3)
    stops = [id for name, id in named.items() if name != "bos"] + [ids[token] for token in _TURN_ENDS if token in ids]
    return Vocabulary(
        json.dumps({"version": "1.0", "added_tokens": added, **parts}),
        [named["bos"]] if begins else [],
        stops,
        metadata.get("tokenizer.chat_template"),
        {f"{name}_token": tokens[id] for name, id in named.items()},
    )


def from_folder(folder: Path, config: Mapping[str, Any]) -> Vocabulary:
    def text_of(name: str) -> str | None:
        return (folder / name).read_text("utf-8-sig") if (folder / name).exists() else None

    try:
        if (definition := text_of("tokenizer.json")) is None:
            raise TernqError(f"{folder} has no tokenizer.json; put the model's beside its weights")
        settings, generation = (
            json.loads(text_of(f"{name}_config.json") or "{}") for name in ("tokenizer", "generation")
        )
        template = text_of("chat_template.jinja") or settings.get("chat_template")
        ids = {token["content"]: token["id"] for token in json.loads(definition).get("added_tokens", [])}
    except (OSError, ValueError) as error:
        raise TernqError(f"cannot read the tokenizer's files in {folder}: {error}") from None
    if isinstance(template, list):
        template = next((entry["template"] for entry in template if entry["name"] == "default"), None)
    special = {name: settings[name] for name in ("bos_token", "eos_token") if settings.get(name)}
    special = {name: token["content"] if isinstance(token, dict) else token for name, token in special.items()}
    stops = [ids[token] for token in (special.get("eos_token"), *_TURN_ENDS) if token in ids]
    for given in (source.get("eos_token_id") for source in (generation, config)):
        stops += [given] if isinstance(given, int) else given or []
    return Vocabulary(definition, [], stops, template, special)


def _byte_level(words: Any, merges: list[str]) -> dict[str, Any]:
    if words not in _SPLITS:
        raise TernqError(
            f"the model's tokenizer.ggml.pre is {words!r}, and the supported ones are {', '.join(_SPLITS)}"
        )
    splits = [
        {"type": "Split", "pattern": {"Regex": r}, "behavior": "Isolated", "invert": False} for r in _SPLITS[words]
    ]
    as_bytes = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": False}
    return {
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": [*splits, as_bytes]},
        "decoder": as_bytes,
        "model": {"merges": [merge.split(" ", 1) for merge in merges], "ignore_merges": words in _LLAMA3},
    }


def _sentence_piece(tokens: list[str], types: list[int], scores: Any, has_prefix: bool) -> dict[str, Any]:
    """It joins the neighbours whose union scores best, which is BPE with the merges in that order."""
    pieces = {token: id for id, (token, type) in enumerate(zip(tokens, types, strict=False)) if type == _NORMAL}
    merges = [
        [piece[:cut], piece[cut:]]
        for piece in sorted(pieces, key=lambda piece: -scores[pieces[piece]] if scores else 0)
        for cut in range(1, len(piece))
        if piece[:cut] in pieces and piece[cut:] in pieces
    ]

    def replace(old: str, new: str) -> dict[str, Any]:
        return {"type": "Replace", "pattern": {"String": old}, "content": new}

    prefix = [{"type": "Prepend", "prepend": _SPACE}] if has_prefix else []
    return {
        "normalizer": {"type": "Sequence", "normalizers": [*prefix, replace(" ", _SPACE)]},
        "decoder": {"type": "Sequence", "decoders": [replace(_SPACE, " "), {"type": "ByteFallback"}, {"type": "Fuse"}]},
        "model": {"merges": merges, "byte_fallback": True},
    }
