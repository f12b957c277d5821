"""Saves a model's outputs."""

import os
import re
import secrets
import zipfile
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from depthwise.dtypes import HostArray
from depthwise.errors import ArgumentError
from depthwise.graph.model import TensorInfo
from depthwise.storage.files import remove

_LONGEST_NAME = 1000


def check_destination(path: Path) -> None:
    if path.suffix.lower() != ".npz":
        raise ArgumentError(f"--output is {path}; give a name that ends in .npz")
    if not os.path.isdir(path.parent):
        raise ArgumentError(f"{path} cannot be written: there is no folder {path.parent}")


def _keys(ports: Sequence[TensorInfo]) -> list[str]:
    """They are also the archive's paths, so none may lead out of a folder that it is unpacked in."""
    names: list[str] = [port.name for port in ports]
    parts = {part for name in names for part in re.split(r"[/\\]", name)}
    is_plain = all(name.isprintable() and len(name) <= _LONGEST_NAME for name in names) and not parts & {"", ".."}
    return names if is_plain and len(set(names)) == len(names) else [f"output{place}" for place in range(len(names))]


def save(path: Path, ports: Sequence[TensorInfo], results: Sequence[HostArray]) -> None:
    """Leaves either the old file or the whole new one."""
    partial = path.with_name(f".{secrets.token_hex(8)}.part")
    try:
        with zipfile.ZipFile(partial, "x") as archive:
            for key, result in zip(_keys(ports), results, strict=True):
                with archive.open(f"{key}.npy", "w", force_zip64=True) as member:
                    np.lib.format.write_array(member, result, allow_pickle=False)
        partial.replace(path)
    except OSError as error:
        raise ArgumentError(f"{path} cannot be written: {error.strerror}") from None
    finally:
        remove(partial)
