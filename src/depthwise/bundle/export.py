"""Compiles a model file for one machine and one set of shapes, links it, and writes the bundle."""

import hashlib
import json
import re
import shlex
import tempfile
import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from depthwise import __version__
from depthwise.bundle import c_sources, cross, folders, processors, shapes, zig
from depthwise.bundle.layout import Layout, Port
from depthwise.bundle.processors import SYSTEMS, Processor
from depthwise.bundle.runtime import loader
from depthwise.errors import ArgumentError, ModelError
from depthwise.graph import formats
from depthwise.graph.compiled import Compiled, Options
from depthwise.graph.form import Graph
from depthwise.graph.formats import files

_LONGEST_NAME = 1000


class Exported(NamedTuple):
    folder: Path
    processor: Processor
    layout: Layout
    nbytes: int


def export(
    model: Path,
    output: Path,
    target: str | None = None,
    input_shapes: Sequence[str] = (),
    dtype: str | None = None,
    outputs: Sequence[str] = (),
) -> Exported:
    """Write a model's bundle. The arguments are the options of `depthwise export`."""
    if dtype not in (None, "float32", "float16"):
        raise ArgumentError(f"--dtype is {dtype!r}; give float32 or float16. 8 bits are the model's own choice")
    zig.check_is_installed()
    folder, processor = folders.resolved(output), processors.parse(target)
    graph = _read(model, outputs)
    fixed = shapes.fix(graph, input_shapes)
    runtime = cross.CrossRuntime(processor, is_this_machine=target is None)
    with files.naming(model):
        compiled = Compiled(graph, fixed, runtime, Options(dtype))
    layout = Layout(compiled, [each.name for each in graph.inputs], graph.output_names)
    contents = _contents(folders.prefix(folder), runtime.compiler, layout)
    folders.write(folder, contents)
    return Exported(folder, processor, layout, sum(map(len, contents.values())))


def _read(model: Path, outputs: Sequence[str]) -> Graph:
    """Commas separate the names in `outputs`, unless a backslash comes before them."""
    names = [name.replace("\\,", ",") for option in outputs for name in re.split(r"(?<!\\),", option)]
    try:
        return formats.read(model, names or None)
    except formats.MissingOperatorsError as error:
        cut = ",".join(files.printable(name, _LONGEST_NAME).replace(",", "\\,") for name in error.outputs)
        advice = (
            f"keep what lies before them with --outputs {shlex.quote(cut)}" if cut else "no layer comes before them"
        )
        raise ModelError(
            f"{model} has operators that only its own runtime can run, and a bundle cannot: {error.operators}; {advice}"
        ) from None


def _contents(prefix: str, compiler: cross.CrossCompiler, layout: Layout) -> dict[str, bytes | bytearray]:
    processor, library = compiler.processor, SYSTEMS[compiler.processor.system].library.format(prefix)
    sources = c_sources.library(prefix) | {"tables.h": c_sources.tables(processor, layout)}
    # The tables hold a hash of every kernel, and the weights' checksum.
    identity = hashlib.sha256(repr(sources).encode()).hexdigest()[:16]
    header = sources["interface.h"] = c_sources.header(prefix, processor, layout, identity)
    kernels = {cross.symbol(each.source, each.kernel): each for each in layout.programs}.values()
    linked = _link(library, processor, sources, [compiler.runner_object(), *map(compiler.object_of, kernels)])
    contents: dict[str, bytes | bytearray] = {
        **linked,
        c_sources.WEIGHT_FILE: layout.weights,
        f"{prefix}.h": header.encode(),
        "__init__.py": Path(loader.__file__).read_bytes(),
    }
    manifest = {
        "kind": folders.KIND,
        "format": loader.FORMAT,
        "written_by": f"depthwise {__version__}",
        "identity": identity,
        "target": str(processor),
        "features": processor.features,
        "prefix": prefix,
        "library": library,
        "library_crc32": zlib.crc32(linked[library]),
        "files": list(contents),
        "is_streaming": bool(layout.states),
        "inputs": list(map(_described, layout.inputs)),
        "outputs": list(map(_described, layout.outputs)),
    }
    return contents | {loader.MANIFEST: (json.dumps(manifest, indent=2) + "\n").encode()}


def _described(port: Port) -> dict[str, Any]:
    scales = port.value.quantization
    stored_as = scales and (scales.scale, scales.zero_point)
    return {"name": port.name, "shape": port.value.shape, "dtype": port.value.dtype, "quantization": stored_as}


def _link(library: str, processor: Processor, sources: Mapping[str, str], objects: Sequence[bytes]) -> dict[str, bytes]:
    """Return the shared library by its name, and on Windows the import library that programs link with."""
    options = {
        "linux": [f"-Wl,-soname,{library},-Bsymbolic,-z,nodelete,-z,noexecstack", "-lm", "-lpthread"],
        "macos": [f"-Wl,-install_name,@rpath/{library}"],
        "windows": [f"-Wl,--out-implib,{library.removesuffix('dll')}lib"],
    }[processor.system]
    with tempfile.TemporaryDirectory(prefix="depthwise-export-") as name:
        folder, names = Path(name), [f"{index}.o" for index in range(len(objects))]
        inputs = {name: text.encode() for name, text in sources.items()} | dict(zip(names, objects, strict=True))
        for each, content in inputs.items():
            (folder / each).write_bytes(content)
        flags = [processor.zig_target, "-mcpu=baseline", "-O2", "-s", "-shared", "-fvisibility=hidden"]
        zig.cc(*flags, "library.c", *names, *options, "-o", library, folder=folder)
        return {path.name: path.read_bytes() for path in (folder / library, *folder.glob("*.lib"))}
