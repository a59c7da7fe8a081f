"""`save`: compiled functions as a folder."""

import importlib.metadata
import os
import re
from collections.abc import Hashable, Mapping
from pathlib import Path
from typing import Any

import iree.runtime as rt
import jax
import numpy as np

from ternq_iree.artifacts import folder
from ternq_iree.artifacts.linking import Part, link
from ternq_iree.atomic import replacing_folder
from ternq_iree.errors import TernqError
from ternq_iree.frontend.compiled import Compiled
from ternq_iree.runtime.backends import flat_bytes
from ternq_iree.runtime.memory import identity_of


def save(path: str | os.PathLike[str], functions: Mapping[str, Compiled] | Compiled) -> None:
    """Write compiled functions, by name, as one artifact. Weights that they share are stored once.

    Each is saved for the shapes that it was last compiled or called with. An artifact at `path` is replaced.
    """
    save_with(path, {"main": functions} if isinstance(functions, Compiled) else functions, {})


def save_with(path: str | os.PathLike[str], functions: Mapping[str, Compiled], extras: Mapping[str, bytes]) -> None:
    """`extras` are more files, which the manifest covers too."""
    root = _checked_destination(path)
    _check_functions(functions)
    arrays: dict[Hashable, tuple[str, Any]] = {}
    parts: dict[str, list[Part]] = {}
    described = {}
    for number, (name, function) in enumerate(functions.items()):
        latest = function._described("save")
        renamed = {
            own: arrays.setdefault(identity_of(array), (f"weight{len(arrays)}", array))[0]
            for own, array in latest.traced.parameters.items()
        }
        parts[name] = [
            Part(f"__{number}_{index}_", device, *latest.built_for(device), renamed)
            for index, device in enumerate(function._devices)
        ]
        described[name] = _describe(parts[name], latest.traced.result_tree) | {"single_thread": latest.traced.is_small}
    files = {folder.MODULE: link(parts), **extras}
    try:
        with replacing_folder(root) as fresh:
            for name, content in files.items():
                (fresh / name).write_bytes(content)
            manifest = {
                "iree": importlib.metadata.version("iree-base-compiler"),
                "functions": described,
                "weights": _write_weights(fresh / folder.WEIGHTS, dict(arrays.values())),
                "files": {name: folder.describe(fresh / name) for name in (*files, folder.WEIGHTS)},
            }
            folder.write_manifest(fresh, manifest)
    except (OSError, RuntimeError) as error:
        raise TernqError(f"cannot write {root}: {error}") from None


def _checked_destination(path: Any) -> Path:
    """Only an earlier artifact may be replaced, and only if nothing else has been put in it."""
    if not isinstance(path, str | os.PathLike):
        raise TernqError(f"save takes a path first, got {type(path).__name__}")
    root = Path(path).expanduser().resolve()
    if root.exists() and not root.is_dir():
        raise TernqError(f"{root} is a file, and an artifact is a folder; choose another path")
    present = {entry.name for entry in root.iterdir()} if root.exists() else set()
    try:
        others = present - {folder.MANIFEST, *folder.read_manifest(root)["files"]}
    except TernqError:
        others = present - {folder.MANIFEST, folder.MODULE, folder.WEIGHTS} if folder.WEIGHTS in present else present
    if others := others - {".DS_Store"}:
        raise TernqError(f"{root} holds {min(others)!r}, which saving would delete; choose another folder")
    return root


def _check_functions(functions: Any) -> None:
    if not isinstance(functions, Mapping) or not functions:
        raise TernqError(f"save takes a dict of names and compiled functions, got {functions!r}")
    for name, function in functions.items():
        if not isinstance(name, str) or not re.fullmatch(r"[A-Za-z](_?[A-Za-z0-9])*", name):
            raise TernqError(f"a function's name is ASCII letters and digits, with single underscores, got {name!r}")
        if not isinstance(function, Compiled):
            raise TernqError(f"{name} must come from tq.compile, got {type(function).__name__}")


def _describe(parts: list[Part], result_tree: Any) -> dict[str, Any]:
    signature = parts[0].signature
    arrays = {
        role: [{"shape": list(spec.shape), "dtype": spec.dtype.name} for spec in specs]
        for role, specs in (("arguments", signature.arguments), ("results", signature.results))
    }
    variants = [
        {
            "target": part.device.target,
            "arch": part.device.arch,
            "requires": part.device.requirements,
            "entry": part.entry,
            "donated": list(part.signature.donated),
            "updates": list(part.signature.updates),
            "weights": list(part.renamed_weights.values()),
        }
        for part in parts
    ]
    return arrays | {"result_tree": _plain(result_tree.unflatten(range(len(signature.results)))), "variants": variants}


def _plain(tree: Any) -> Any:
    """Containers that only JAX knows become tuples of their leaves."""
    if tree is None or isinstance(tree, int):
        return tree
    if isinstance(tree, dict) and all(isinstance(key, str) for key in tree):
        return {"dict": {key: _plain(child) for key, child in tree.items()}}
    children = tree if isinstance(tree, tuple | list) else jax.tree.leaves(tree)
    return {"list" if isinstance(tree, list) else "tuple": list(map(_plain, children))}


def _write_weights(path: Path, arrays: dict[str, Any]) -> dict[str, Any]:
    index = rt.ParameterIndex()
    for name, array in arrays.items():
        index.add_buffer(name, flat_bytes(np.asarray(array)))
    written = index.create_archive_file(str(path))
    return {name: {"offset": entry.file_storage[1], "bytes": entry.length} for name, entry in written.items()}
