"""ONNX's protobuf classes, without the rest of its package, whose `ml_dtypes` can take a second to import."""

import importlib
import importlib.util
import sys
from pathlib import Path
from typing import Any

_MODULE = "onnx.onnx_ml_pb2"


def _load() -> Any:
    package = None if "onnx" in sys.modules else importlib.util.find_spec("onnx")
    source = Path(package.origin).with_name("onnx_ml_pb2.py") if package and package.origin else None
    spec = importlib.util.spec_from_file_location(_MODULE, source) if source and source.is_file() else None
    if not spec or not spec.loader:
        return importlib.import_module(_MODULE)
    # Protobuf keeps one class for each message, so these are the ones that a later `import onnx` gets.
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


_schema = _load()
ModelProto, TensorProto, AttributeProto = _schema.ModelProto, _schema.TensorProto, _schema.AttributeProto
