"""`depthwise cache`."""

import json
from collections import Counter
from pathlib import Path
from typing import Annotated

import typer

from depthwise.cli import options
from depthwise.errors import ArgumentError
from depthwise.selection import entries, results
from depthwise.storage import blobs, files

app = typer.Typer(help="Show, clear, export and import the compiled kernels and tuning results.")


@app.callback(invoke_without_command=True)
def show(context: typer.Context, as_json: options.AsJson = False) -> None:
    if context.invoked_subcommand:
        return
    root, sizes = files.root(), blobs.sizes()
    devices = Counter(
        f"{entry['device']['backend']} ({entry['device']['name']})"
        if entries.is_understood(entry)
        else "not understood"
        for entry in results.everything()["entries"]
    )
    if as_json:
        kernels = {"files": len(sizes), "bytes": sum(sizes), "limit": blobs.limit()}
        print(json.dumps({"folder": root and str(root), "kernels": kernels, "tuning": devices}, indent=2))
        return
    print(f"folder: {root or f'none; set {files.FOLDER_VARIABLE}'}")
    print(f"compiled kernels: {len(sizes)} files, {sum(sizes) / 2**20:.1f} of {blobs.limit() >> 20} MiB")
    print(f"tuning results: {devices.total()}")
    for device, count in devices.items():
        print(f"  {device}: {count}")


@app.command()
def clear(
    tuning: Annotated[bool, typer.Option("--tuning", help="Remove the tuning results instead.")] = False,
    everything: Annotated[bool, typer.Option("--all", help="Remove both.")] = False,
) -> None:
    """Remove the compiled kernels."""
    if everything or not tuning:
        print(f"removed {blobs.clear()} files of compiled kernels")
    if everything or tuning:
        print(f"removed {results.clear()} files of tuning results")


@app.command()
def export(file: Annotated[Path, typer.Argument(help="The file to write.")]) -> None:
    """Write every tuning result to one JSON file."""
    print(f"exported {results.export_tuning(file)} tuning results to {file}")


@app.command("import")
def merge(file: Annotated[list[Path], typer.Argument(help="Files that `depthwise cache export` wrote.")]) -> None:
    """Merge exported files into the stored tuning results."""
    for path in file:
        document = results.read(path)
        count = results.merge(document)
        if results.has_unsaved():
            raise ArgumentError(
                f"only {count} of {path}'s results could be stored in {results.folder() or 'a cache folder'}; "
                f"set {files.FOLDER_VARIABLE} to a folder that can be written"
            )
        unknown = sum(not entries.has_known_schedule(entry) for entry in document["entries"])
        aside = f", of which {unknown} are kept but cannot be used by this release" if unknown else ""
        print(f"imported {count} tuning results from {path}{aside}")
