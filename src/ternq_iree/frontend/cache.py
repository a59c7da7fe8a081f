"""The on-disk cache of compiled modules. Entries are written whole and carry a checksum, so processes need no lock."""

import dataclasses
import functools
import hashlib
import importlib.metadata
import importlib.util
import io
import json
import os
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ternq_iree.atomic import write_atomically
from ternq_iree.frontend.explanation import Step
from ternq_iree.options import Options

_DIGEST_BYTES = 32

Entry = tuple[Any, list[bytes]]  # facts that JSON can hold, and binaries


@dataclass(frozen=True)
class Built:
    vmfb: bytes
    hal: bytes  # the same in IREE's HAL dialect, from which artifacts are linked
    updates: tuple[int, ...]  # for each result, the donated argument that it updates, or -1
    steps: tuple[Step, ...]


def built(program: str, located: str, options: Options) -> Built:
    """`program` is a function's IR, and `located` the same with source lines. Weights' values are in neither."""

    def make() -> Entry:
        from ternq_iree.frontend import build  # loading the compiler takes longer than a hit in the cache

        fresh = build.build(located, options)
        return [fresh.updates, list(map(dataclasses.astuple, fresh.steps))], [fresh.vmfb, fresh.hal]

    (updates, steps), (vmfb, hal) = entry((options, program), make)
    return Built(
        vmfb, hal, tuple(updates), tuple(Step(op, fmt, tuple(shape), *rest) for op, fmt, shape, *rest in steps)
    )


def entry(key: object, make: Callable[[], Entry]) -> Entry:
    """`key`'s repr must cover everything that the entry depends on, besides the compiler."""
    folder = _folder()
    if folder is None:
        return make()
    path = folder / hashlib.sha256(repr((_compiler_identity(), key)).encode()).hexdigest()
    if found := _read(path):
        return found
    facts, binaries = make()
    content = b"".join([json.dumps([facts, list(map(len, binaries))]).encode(), b"\n", *binaries])
    try:
        folder.mkdir(parents=True, exist_ok=True)
        write_atomically(path, hashlib.sha256(content).digest() + content)
    except OSError as error:
        warnings.warn(f"cannot write the compile cache: {error}; set TERNQ_CACHE_DIR to move it", stacklevel=2)
    return facts, binaries


def _folder() -> Path | None:
    chosen = os.environ.get("TERNQ_CACHE_DIR")
    if chosen is None:
        return Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "ternq_iree").expanduser()
    return Path(chosen).expanduser() if chosen else None


def _read(path: Path) -> Entry | None:
    try:
        stored = path.read_bytes()
    except OSError:
        return None
    if hashlib.sha256(stored[_DIGEST_BYTES:]).digest() != stored[:_DIGEST_BYTES]:
        return None
    content = io.BytesIO(stored[_DIGEST_BYTES:])
    facts, sizes = json.loads(content.readline())
    return facts, list(map(content.read, sizes))


@functools.cache
def _compiler_identity() -> str:
    """IREE's version and our own source: a version number would miss edits between releases."""
    digest = hashlib.sha256(importlib.metadata.version("iree-base-compiler").encode())
    for package in ("", ".dialect", ".frontend", ".kernels", ".passes", ".xla"):
        spec = importlib.util.find_spec(f"ternq_iree{package}")
        assert spec is not None and spec.origin is not None
        for path in sorted(Path(spec.origin).parent.glob("*.py")):
            digest.update(path.read_bytes())
    return digest.hexdigest()
