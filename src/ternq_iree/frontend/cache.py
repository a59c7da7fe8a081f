"""The on-disk cache of compiled modules. Entries are written whole and carry a checksum, so processes need no lock."""

import dataclasses
import functools
import hashlib
import importlib.metadata
import importlib.util
import json
import os
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from ternq_iree.atomic import write_atomically
from ternq_iree.frontend.explanation import Step
from ternq_iree.options import Options

_DIGEST_BYTES = 32


@dataclass(frozen=True)
class Built:
    vmfb: bytes
    updates: tuple[int, ...]  # for each result, the donated argument that it updates, or -1
    steps: tuple[Step, ...]


def cached(program: str, options: Options, build: Callable[[], Built]) -> Built:
    """`program` is the function's IR. Weights are parameters, so their values are no part of the key."""
    folder = _folder()
    if folder is None:
        return build()
    path = folder / hashlib.sha256(repr((_compiler_identity(), options, program)).encode()).hexdigest()
    if built := _read(path):
        return built
    built = build()
    header = json.dumps([built.updates, [dataclasses.astuple(step) for step in built.steps]]).encode()
    content = header + b"\n" + built.vmfb
    try:
        folder.mkdir(parents=True, exist_ok=True)
        write_atomically(path, hashlib.sha256(content).digest() + content)
    except OSError as error:
        warnings.warn(f"cannot write the compile cache: {error}; set TERNQ_CACHE_DIR to move it", stacklevel=2)
    return built


def _folder() -> Path | None:
    chosen = os.environ.get("TERNQ_CACHE_DIR")
    if chosen is None:
        return Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "ternq_iree").expanduser()
    return Path(chosen).expanduser() if chosen else None


def _read(path: Path) -> Built | None:
    try:
        stored = path.read_bytes()
    except OSError:
        return None
    if hashlib.sha256(stored[_DIGEST_BYTES:]).digest() != stored[:_DIGEST_BYTES]:
        return None
    header, vmfb = stored[_DIGEST_BYTES:].split(b"\n", 1)
    updates, steps = json.loads(header)
    return Built(vmfb, tuple(updates), tuple(Step(op, fmt, tuple(shape), *rest) for op, fmt, shape, *rest in steps))


@functools.cache
def _compiler_identity() -> str:
    """IREE's version and our own source: a version number would miss edits between releases."""
    digest = hashlib.sha256(importlib.metadata.version("iree-base-compiler").encode())
    for package in ("", ".dialect", ".frontend", ".kernels", ".passes"):
        spec = importlib.util.find_spec(f"ternq_iree{package}")
        assert spec is not None and spec.origin is not None
        for path in sorted(Path(spec.origin).parent.glob("*.py")):
            digest.update(path.read_bytes())
    return digest.hexdigest()
