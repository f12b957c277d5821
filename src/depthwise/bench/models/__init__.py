"""Read the depthwise layers of a model file, with their trained weights."""

import importlib
from collections import Counter
from pathlib import Path

from depthwise.bench.layer import Layer, Network
from depthwise.errors import ArgumentError, Error

# Imported on demand, since each needs the `models` extra.
READERS = {".tflite": "depthwise.bench.models.tflite_file", ".onnx": "depthwise.bench.models.onnx_file"}
_LFS_POINTER = b"version https://git-lfs"


def read(path: Path) -> Network:
    """Layers are named by their place among the file's depthwise layers, and by their shape."""
    suffix = path.suffix.lower()
    if suffix not in READERS:
        raise ArgumentError(f"{path} is not a model file; give a {' or '.join(READERS)} file")
    _check_start(path)
    try:
        reader = importlib.import_module(READERS[suffix])
    except ImportError as error:
        raise Error(f"reading {suffix} files needs an extra: pip install 'depthwise[models]' ({error})") from None

    found: list[Layer | str] = reader.depthwise_layers(path)
    layers = tuple(
        layer.named_by_shape(f"dw{place:02}") for place, layer in enumerate(found) if isinstance(layer, Layer)
    )
    left_out = tuple(reason for reason in found if isinstance(reason, str))
    if not found:
        raise ArgumentError(f"{path} has no depthwise layers")
    if not layers:
        raise ArgumentError(f"{path} has no depthwise layer that can be run: {count_reasons(left_out)}")
    return Network(layers, left_out)


def count_reasons(reasons: tuple[str, ...]) -> str:
    return "; ".join(f"{count} {reason}" for reason, count in Counter(reasons).items())


def _check_start(path: Path) -> None:
    try:
        with path.open("rb") as file:
            start = file.read(len(_LFS_POINTER))
    except OSError as error:
        raise ArgumentError(f"{path} cannot be read: {error.strerror}") from None
    if not start:
        raise ArgumentError(f"{path} is empty")
    if start == _LFS_POINTER:
        raise ArgumentError(f"{path} is a Git LFS pointer, not the model; fetch that with `git lfs pull`")
