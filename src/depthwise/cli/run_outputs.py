"""Decides which files a run reads and writes, and saves a model's outputs."""

import os
import re
import secrets
import zipfile
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np

from depthwise.cli import run_inputs
from depthwise.dtypes import HostArray
from depthwise.errors import ArgumentError
from depthwise.graph.formats import files
from depthwise.graph.model import TensorInfo
from depthwise.storage.files import remove

_LONGEST_NAME = 1000


class Job(NamedTuple):
    """One call of the model. Only those for a folder's images have titles."""

    inputs: Sequence[Path]
    output: Path | None
    picture: Path | None
    title: str = ""


def plan(inputs: Sequence[Path], output: Path | None, picture: Path | None) -> list[Job]:
    """Return one job, or one for each image if an input is a folder."""
    folders = [place for place, path in enumerate(inputs) if os.path.isdir(path)]
    if len(folders) > 1:
        raise ArgumentError(f"{len(folders)} inputs are folders; give a folder of images for one at most")
    if picture and os.path.exists(picture) and any(os.path.exists(each) and picture.samefile(each) for each in inputs):
        raise ArgumentError(f"--picture is {picture}, which is an input; give another name")
    if folders:
        return _for_each_image(inputs, folders[0], output, picture)
    if output:
        if output.suffix.lower() != ".npz":
            raise ArgumentError(f"--output is {output}; give a name that ends in .npz")
        check_folder(output)
    if picture:
        run_inputs.check_pillow()
        from depthwise.cli import pictures

        pictures.check_destination(picture)
    return [Job(inputs, output, picture)]


def _for_each_image(inputs: Sequence[Path], place: int, output: Path | None, picture: Path | None) -> list[Job]:
    run_inputs.check_pillow()
    from depthwise.cli import images

    paths = images.listed(inputs[place])
    for option, folder in (("--output", output), ("--picture", picture)):
        if folder and not os.path.isdir(folder):
            if folder.suffix.lower() in (".npz", *images.SUFFIXES):
                raise ArgumentError(f"{option} is {folder}, and the input is a folder; give the name of a folder")
            try:
                folder.mkdir()
            except OSError as error:
                raise ArgumentError(f"{folder} cannot be made: {error.strerror}") from None
    # Whole names keep cat.jpg and cat.png apart.
    has_twins = max(Counter(path.stem.casefold() for path in paths).values()) > 1
    return [
        Job(
            [*inputs[:place], path, *inputs[place + 1 :]],
            output and output / f"{path.name if has_twins else path.stem}.npz",
            picture and picture / f"{path.name if has_twins else path.stem}.png",
            files.printable(path.name, _LONGEST_NAME),
        )
        for path in paths
    ]


def check_folder(path: Path) -> None:
    if not os.path.isdir(path.parent):
        raise ArgumentError(f"{path} cannot be written: there is no folder {path.parent}")


def _keys(ports: Sequence[TensorInfo]) -> list[str]:
    """They are also the archive's paths, so none may lead out of a folder that it is unpacked in."""
    names: list[str] = [port.name for port in ports]
    parts = {part for name in names for part in re.split(r"[/\\]", name)}
    is_plain = all(name.isprintable() and len(name) <= _LONGEST_NAME for name in names) and not parts & {"", ".."}
    return names if is_plain and len(set(names)) == len(names) else [f"output{place}" for place in range(len(names))]


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """Yield a file to write, and leave either the old one or the whole new one."""
    partial = path.with_name(f".{secrets.token_hex(8)}.part")
    try:
        with partial.open("xb") as file:
            yield file
        partial.replace(path)
    except OSError as error:
        raise ArgumentError(f"{path} cannot be written: {error.strerror or error}") from None
    finally:
        remove(partial)


def save(path: Path, ports: Sequence[TensorInfo], results: Sequence[HostArray]) -> None:
    with replacing(path) as file, zipfile.ZipFile(file, "w") as archive:
        for key, result in zip(_keys(ports), results, strict=True):
            with archive.open(f"{key}.npy", "w", force_zip64=True) as member:
                np.lib.format.write_array(member, result, allow_pickle=False)
