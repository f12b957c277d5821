"""Read TFLite and ONNX files into the graph form. Files are untrusted, and whatever is wrong is a `ModelError`."""

from collections.abc import Sequence
from pathlib import Path

from depthwise.graph.form import Graph
from depthwise.graph.formats import files
from depthwise.graph.formats.files import MissingOperatorsError
from depthwise.graph.formats.partition import Partition

__all__ = ["MissingOperatorsError", "open_file", "read"]

# Imported on demand, since each needs the package that has its suffix for a name.
_READERS = {".tflite": "depthwise.graph.formats.tflite_graph", ".onnx": "depthwise.graph.formats.onnx_graph"}


def open_file(model: Path | bytes, outputs: Sequence[str] | None = None) -> Partition:
    reader, content = files.open_model(model, _READERS)
    with files.naming(model):
        return Partition(reader.File(content, model.parent if isinstance(model, Path) else None), outputs)


def read(model: Path | bytes, outputs: Sequence[str] | None = None) -> Graph:
    """Return the graph of a model all of whose operators have kernels."""
    partition = open_file(model, outputs)
    with files.naming(model):
        graph = partition.plan(hands_over=False)
    assert isinstance(graph, Graph)
    return graph
