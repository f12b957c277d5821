"""Describes a model's outputs, and saves them."""

import os
import re
import secrets
import sys
import zipfile
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from depthwise.dtypes import HostArray
from depthwise.errors import ArgumentError
from depthwise.graph.formats import files
from depthwise.graph.model import TensorInfo
from depthwise.storage.files import remove

_NUMBERED = re.compile(r"\s*([0-9]{1,9})[\s:]+(.*)")
_LONGEST_NAME = 1000


def read_labels(path: Path) -> dict[int, str]:
    """A line's place is its class, unless every line starts with a number."""
    with files.opened(path, str(path)) as (file, _):
        lines = file.read().decode("utf-8-sig", errors="replace").rstrip().splitlines()
    if not lines:
        raise ArgumentError(f"{path} is empty; give a file with a class's name on each line")
    numbered = [match for line in lines if (match := _NUMBERED.fullmatch(line))]
    pairs = ((int(match[1]), match[2]) for match in numbered) if len(numbered) == len(lines) else enumerate(lines)
    return {index: files.printable(name.strip(), _LONGEST_NAME) for index, name in pairs}


def describe(port: TensorInfo, result: HostArray, labels: dict[int, str], top: int) -> list[str]:
    """The best of each row of scores, the commonest of a map of classes, or else the range."""
    heading = f"{files.printable(port.name)}: {result.dtype} {'×'.join(map(str, result.shape)) or 'scalar'}"
    if not result.size:
        return [heading]

    def line(index: int, figure: str) -> str:
        return f"{index:>6}  {figure:>9}  {labels.get(index, '')}".rstrip()

    if result.dtype.kind != "f" and not port.quantization:
        classes, counts = np.unique(result, return_counts=True)
        return [heading, *(line(int(classes[i]), f"{counts[i] / result.size:.1%}") for i in _best(counts, top))]
    real = result.astype(np.float64) + 0.0  # which has no negative zero
    if port.quantization:
        real = (real - port.quantization.zero_point) * port.quantization.scale
    rows = real.reshape(len(real) if real.ndim > 1 else 1, -1)
    if rows.shape[1] != max(real.shape[1:] or real.shape, default=1):
        return [f"{heading}, from {real.min():.4g} to {real.max():.4g}"]
    if labels and max(labels) + 1 != rows.shape[1]:
        print(f"note: there are {max(labels) + 1} labels for {rows.shape[1]} classes", file=sys.stderr)
    lines = [heading]
    for place, row in enumerate(rows):
        lines += [f"  row {place}"] * (len(rows) > 1) + [line(index, f"{row[index]:.4f}") for index in _best(row, top)]
    return lines


def _best(scores: HostArray, count: int) -> list[int]:
    return list(np.argsort(-scores, kind="stable")[:count].tolist())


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
