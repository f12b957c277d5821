"""Read the depthwise layers of a model file, with their trained weights."""

from collections import Counter
from pathlib import Path

from depthwise.bench.layer import Layer, Network
from depthwise.errors import ArgumentError
from depthwise.graph.formats import files

# Imported on demand, since each needs the `models` extra.
READERS = {".tflite": "depthwise.bench.models.tflite_file", ".onnx": "depthwise.bench.models.onnx_file"}


def read(path: Path) -> Network:
    """Layers are named by their place among the file's depthwise layers, and by their shape."""
    reader, content = files.open_model(path, READERS)
    with files.naming(path):
        found: list[Layer | str] = reader.depthwise_layers(content, path.parent)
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
