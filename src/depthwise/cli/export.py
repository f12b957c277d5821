"""`depthwise export`."""

from pathlib import Path
from typing import Annotated

import typer

from depthwise.cli import options
from depthwise.graph.formats import files


def export(
    model: options.ModelFile,
    output: Annotated[Path, typer.Option(metavar="FOLDER", help="The bundle. Its name is the Python module's.")],
    target: Annotated[
        str | None, typer.Option(help="Such as aarch64-linux:cortex-a76. By default, this machine's processor.")
    ] = None,
    shape: Annotated[
        list[str] | None,
        typer.Option(metavar="[NAME=]SIZES", help="An input's shape, such as 1,3,320,320, if the file leaves it open."),
    ] = None,
    outputs: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME,...", help="Cut the model at these tensors, which become its outputs."),
    ] = None,
    dtype: options.StoredAs = None,
) -> None:
    """Compile a network into a folder that runs at once on a CPU, from C or from Python with NumPy alone."""
    # The other commands need not wait for LLVM to load.
    from depthwise.bundle import export, folders

    folder, processor, layout, nbytes = export.export(model, output, target, shape or (), dtype, outputs or ())
    needs = f", which needs {', '.join(processor.features)}" if processor.features else ""
    print(f"wrote {output}: {nbytes / 1e6:.1f} MB for {processor}{needs}")
    for kind, ports in (("input", layout.inputs), ("output", layout.outputs)):
        for name, value, _ in ports:
            print(f"  {kind} {files.printable(name)}: {value.dtype} {'×'.join(map(str, value.shape)) or 'scalar'}")
    name, is_plain = folder.name, folders.is_importable(folder)
    module = f"import {name}; model = {name}" if is_plain else f"model = importlib.import_module({name!r})"
    print(f"Python: {module}.load()")
    print(f'C: #include "{folders.prefix(folder)}.h", and link with -l{folders.prefix(folder)}')
