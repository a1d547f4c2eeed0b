"""The file: a tree of plain values and arrays, in a NumPy ``.npz`` that is replaced atomically."""

from __future__ import annotations

import json
import math
import os
import re
import zipfile
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from ...data.values import Tree
from ...messages import CheckpointError

FORMAT = "downhill checkpoint"
VERSION = 2
_ARRAY_KEY = re.compile(r"\$+array")


class Declared(NamedTuple):
    """What the header of an array in the file says."""

    name: str
    shape: tuple[int, ...]
    dtype: np.dtype


def write(path: str, tree: Tree) -> None:
    arrays: dict[str, np.ndarray] = {}
    manifest = json.dumps({**_set_aside(tree, "", arrays), "format": FORMAT, "version": VERSION})
    arrays["manifest"] = np.array(manifest.encode())
    folder, name = os.path.split(path)
    partial = os.path.join(folder, f".{name}.partial")  # one name, so that kills leave no heap
    try:
        os.makedirs(folder, exist_ok=True)
        with open(partial, "wb") as file:
            with zipfile.ZipFile(file, "w") as archive:
                for key, array in arrays.items():
                    with archive.open(f"{key}.npy", "w", force_zip64=True) as member:
                        np.lib.format.write_array(member, array, allow_pickle=False)
            file.flush()
            os.fsync(file.fileno())
        os.replace(partial, path)
    except OSError as error:
        raise OSError(
            error.errno, f"can't write the checkpoint ({error.strerror})", path
        ) from error
    finally:
        with suppress(OSError):
            os.remove(partial)


def read(path: str, choose: Callable[[Tree], Tree]) -> Tree:
    """What `choose` makes of the tree in a file. It sees a `Declared` in place of each array."""
    with open(path, "rb") as file:
        try:
            with zipfile.ZipFile(file) as archive:
                members = _Members(archive, os.fstat(file.fileno()).st_size)
                manifest = members.load(members.declared("manifest")).item()
                outline = json.loads(manifest, object_hook=members.resolve)
                if outline["format"] != FORMAT:
                    raise ValueError(f"its format is {outline['format']!r}")
                if outline["version"] not in range(1, VERSION + 1):
                    raise CheckpointError(
                        f"is a checkpoint of format version {outline['version']}, and "
                        f"this downhill reads up to {VERSION}; upgrade downhill"
                    )
                return members.load(choose(outline))
        except (CheckpointError, MemoryError):
            raise
        except Exception as error:  # zipfile and NumPy have no one error for bad bytes
            raise CheckpointError(
                f"is damaged or isn't a downhill checkpoint ({error}); move it away"
            ) from error


def merged(tree: Tree, changes: Tree) -> Tree:
    """`tree` with the values in `changes`, at any depth."""
    return {
        **tree,
        **{
            key: merged(tree[key], value) if _both_trees(tree.get(key), value) else value
            for key, value in changes.items()
        },
    }


def changes(tree: Tree, wanted: Tree) -> Tree:
    """The least that `merged` needs to give `tree` the values in `wanted`."""
    found = {}
    for key, value in wanted.items():
        if _both_trees(tree.get(key), value):
            if inner := changes(tree[key], value):
                found[key] = inner
        elif key not in tree or not _same(tree[key], value):
            found[key] = value
    return found


def _both_trees(a: Any, b: Any) -> bool:
    return isinstance(a, dict) and isinstance(b, dict)


def _same(a: Any, b: Any) -> bool:
    if isinstance(a, np.ndarray) and isinstance(b, np.ndarray):
        return (a.shape, a.dtype, a.tobytes()) == (b.shape, b.dtype, b.tobytes())
    return type(a) is type(b) and isinstance(a, (str, int, float, type(None))) and a == b


def _set_aside(value: Any, name: str, arrays: dict[str, np.ndarray]) -> Any:
    """`value` for JSON: each array goes to `arrays`, named by its place in the tree."""
    if isinstance(value, np.ndarray):
        # Zip files change a backslash on Windows, and end a name at a NUL.
        name = re.sub(r"[\\\x00-\x1f\ud800-\udfff]", "_", name.lstrip("/")[:1000])
        while name in arrays:  # a key may itself hold a slash
            name += "'"
        arrays[name] = value
        return {"$array": name}
    if isinstance(value, dict):
        return {
            f"${key}" if _ARRAY_KEY.fullmatch(str(key)) else key: _set_aside(
                x, f"{name}/{key}", arrays
            )
            for key, x in value.items()
        }
    if isinstance(value, (list, tuple)):
        return [_set_aside(x, f"{name}/{i}", arrays) for i, x in enumerate(value)]
    return value.item() if isinstance(value, np.generic) else value


class _Members:
    def __init__(self, archive: zipfile.ZipFile, size: int) -> None:
        self._archive, self._unclaimed = archive, size

    def resolve(self, node: Tree) -> Any:
        if "$array" in node:
            return self.declared(node["$array"])
        return {key[1:] if _ARRAY_KEY.fullmatch(key) else key: x for key, x in node.items()}

    def declared(self, name: str) -> Declared:
        """Arrays aren't compressed, so together they can't need more memory than the file."""
        info = self._archive.getinfo(f"{name}.npy")
        with self._archive.open(info) as member:
            if np.lib.format.read_magic(member) != (1, 0):
                raise ValueError(f"{name} has an unknown header")
            shape, _, dtype = np.lib.format.read_array_header_1_0(member)
            size = member.tell() + math.prod(shape) * dtype.itemsize
        self._unclaimed -= size
        if size != info.file_size or self._unclaimed < 0:
            raise ValueError(f"{name} declares the shape {shape}, which the file doesn't hold")
        return Declared(name, shape, dtype)

    def load(self, value: Any) -> Any:
        if isinstance(value, Declared):
            with self._archive.open(f"{value.name}.npy") as member:  # which checks the CRC
                return np.lib.format.read_array(member, allow_pickle=False)
        if isinstance(value, dict):
            return {key: self.load(x) for key, x in value.items()}
        return [self.load(x) for x in value] if isinstance(value, list) else value
