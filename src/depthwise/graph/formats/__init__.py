"""Read TFLite and ONNX files into the graph form. Files are untrusted, and whatever is wrong is a `ModelError`."""

from pathlib import Path

from depthwise.graph.form import Graph, check_operators
from depthwise.graph.formats import files

# Imported on demand, since each needs the package that has its suffix for a name.
_READERS = {".tflite": "depthwise.graph.formats.tflite_graph", ".onnx": "depthwise.graph.formats.onnx_graph"}


def read(path: Path) -> Graph:
    reader, content = files.open_model(path, _READERS)
    with files.naming(path):
        graph: Graph = reader.translate(content, path.parent)
        check_operators(graph)
    return graph
