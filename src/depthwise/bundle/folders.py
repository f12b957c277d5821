"""Writes a bundle's folder whole or not at all, and never over anything but an earlier bundle."""

import json
import keyword
import os
import re
import shutil
import sys
import tempfile
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from depthwise.bundle.runtime.loader import MANIFEST
from depthwise.errors import ArgumentError
from depthwise.runtimes import interrupts

# The manifest's mark of a bundle.
KIND = "depthwise bundle"
# What Python and macOS leave in a folder that they have looked into.
_LITTER = {"__pycache__", ".DS_Store"}


def resolved(output: Path) -> Path:
    """Return the real folder that `--output` names, if a bundle may be written there."""
    folder = Path(os.path.realpath(output))
    if folder.name in sys.stdlib_module_names | {"numpy"}:
        raise ArgumentError(f"--output is {output}, which would hide Python's module {folder.name}; give another name")
    if not os.path.isdir(folder.parent):
        raise ArgumentError(f"{output} cannot be written: there is no folder {folder.parent}")
    if folder == Path.cwd():
        raise ArgumentError(f"--output is {output}, which is the current folder; give the name of a new folder")
    _check_is_replaceable(folder)
    return folder


def is_importable(folder: Path) -> bool:
    return folder.name.isidentifier() and not keyword.iskeyword(folder.name)


def prefix(folder: Path) -> str:
    """Return the name of the library and the header, with which the names in C begin."""
    name = re.sub(r"\W+", "_", folder.name, flags=re.ASCII).strip("_")
    return name if name[:1].isalpha() else f"net_{name}".rstrip("_")


def _files_of_bundle(folder: Path) -> set[str] | None:
    with suppress(OSError, ValueError, KeyError, TypeError):
        if (path := folder / MANIFEST).is_file() and (manifest := json.loads(path.read_bytes()))["kind"] == KIND:
            return {MANIFEST, *manifest["files"]}
    return None


def _check_is_replaceable(folder: Path) -> None:
    try:
        present = set(os.listdir(folder))
    except FileNotFoundError:
        return
    except NotADirectoryError:
        raise ArgumentError(f"{folder} is a file; give --output the name of a new folder") from None
    except OSError as error:
        raise ArgumentError(f"{folder} cannot be written: {error.strerror}") from None
    if not present:
        return
    if (own := _files_of_bundle(folder)) is None:
        raise ArgumentError(f"{folder} is neither empty nor a bundle; give --output the name of a new folder")
    if others := sorted(present - own - _LITTER):
        raise ArgumentError(
            f"{folder} holds {', '.join(others[:3])} beside its bundle, and would be replaced whole; "
            "move that away, or give --output another name"
        )


def write(folder: Path, contents: Mapping[str, bytes | bytearray]) -> None:
    """Make the folder beside its place, and move it there once every file is on the disk."""
    try:
        staging = Path(tempfile.mkdtemp(".part", ".bundle-", folder.parent))
        try:
            (new := staging / "new").mkdir()
            for name, content in contents.items():
                with open(new / name, "wb") as file:
                    file.write(content)
                    file.flush()
                    os.fsync(file.fileno())
            _check_is_replaceable(folder)
            with interrupts.deferred():
                _exchange(new, folder, staging / "old")
        finally:
            shutil.rmtree(staging, ignore_errors=True)
    except OSError as error:
        raise ArgumentError(f"{folder} cannot be written: {error.strerror}") from None


def _exchange(new: Path, folder: Path, aside: Path) -> None:
    if folder.exists():
        folder.rename(aside)
    try:
        new.rename(folder)
    except OSError:
        if aside.exists():
            aside.rename(folder)
        raise
