"""Finds a model: a path, or a name on Hugging Face such as `owner/model` or `owner/model:part-of-a-file-name`."""

import os
import re
from pathlib import Path

from ternq_iree.errors import TernqError

_NAME = re.compile(r"(\w[\w.-]*/\w[\w.-]*)(?::(.+))?")
_SHARD = re.compile(r"-\d{5}-of-\d{5}")


def locate(source: str | os.PathLike[str]) -> Path:
    if not isinstance(source, str | os.PathLike):
        raise TernqError(f"a model is a path or a Hugging Face name, got {type(source).__name__}")
    path, name = Path(source).expanduser(), _NAME.fullmatch(source) if isinstance(source, str) else None
    if path.exists() or name is None or name[1].lower().endswith((".gguf", ".safetensors", ".ternq")):
        return path
    import huggingface_hub  # slow to import

    repository, wanted = name.groups()
    try:
        try:
            files, folder = huggingface_hub.list_repo_files(repository), None
        except Exception:  # offline, what was downloaded before still serves
            cached = [repo for repo in huggingface_hub.scan_cache_dir().repos if repo.repo_id == repository]
            if not cached or "main" not in cached[0].refs:
                raise
            folder = cached[0].refs["main"].snapshot_path
            files = [file.relative_to(folder).as_posix() for file in folder.rglob("*")]
        chosen = _model_files(files, wanted)
        folder = folder or Path(huggingface_hub.snapshot_download(repository, allow_patterns=chosen))
    except Exception as error:  # the client's errors have no common base
        raise TernqError(f"{source} is no local path, and cannot be had from Hugging Face: {error}") from None
    return folder / chosen[0] if chosen[0].endswith(".gguf") else folder


def _model_files(files: list[str], wanted: str | None) -> list[str]:
    ggufs = sorted(name for name in files if name.endswith(".gguf"))
    if wanted is None and (not ggufs or any(name.endswith(".safetensors") for name in files)):
        return ["*.safetensors", "*.json", "*.jinja"]
    chosen = [wanted] if wanted in ggufs and not _SHARD.search(wanted) else None
    chosen = chosen or [name for name in ggufs if _SHARD.sub("", wanted or "").lower() in _SHARD.sub("", name).lower()]
    if len({_SHARD.sub("", name) for name in chosen}) != 1:
        raise TernqError(f"name one of its files after a colon: {', '.join(ggufs) or 'it has no GGUF file'}")
    return chosen
