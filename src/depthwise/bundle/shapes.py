"""Fixes the sizes that a model's file leaves open, from `--shape`."""

import re
import shlex
from collections.abc import Sequence

from depthwise.errors import ArgumentError
from depthwise.graph import limits
from depthwise.graph.form import Graph
from depthwise.graph.formats import files
from depthwise.problem.arguments import Shape


def fix(graph: Graph, options: Sequence[str]) -> list[Shape]:
    """Return each input's shape. An option is `NAME=SIZES`, or `SIZES` alone for the input in the same position."""
    names, given = [each.name for each in graph.inputs], dict[str, Shape]()
    for position, option in enumerate(options):
        name, equals, sizes = option.rpartition("=")
        if not re.fullmatch(r"[1-9][0-9]{0,9}([,x×][1-9][0-9]{0,9})*", sizes):
            raise ArgumentError(f"--shape is {option!r}; give positive sizes as in 1,3,320,320 or NAME=1,3,320,320")
        name = names[position] if not equals and position < len(names) else name
        if name not in names or name in given:
            listed = ", ".join(map(files.quoted, names[:8]))
            raise ArgumentError(f"--shape is {option!r}; give at most one shape for each of the inputs, {listed}")
        given[name] = tuple(map(int, re.split("[,x×]", sizes)))
    return [_fixed(name, shape, given.get(name)) for name, shape in zip(names, graph.input_shapes, strict=True)]


def _fixed(name: str, declared: Sequence[object], given: Shape | None) -> Shape:
    known = [size if isinstance(size, int) else None for size in declared]
    described = f"input {files.quoted(name)} has shape {','.join(str(size or '?') for size in known)}"
    if given is None:
        if None in known[1:]:
            sizes = ",".join(str(size or (256 if axis else 1)) for axis, size in enumerate(known))
            example = shlex.quote(f"{files.printable(name)}={sizes}")
            raise ArgumentError(f"{described}, and a bundle's sizes are fixed; give them as in --shape {example}")
        given = tuple(size or 1 for size in known)
    if len(given) != len(known) or any(size not in (None, each) for size, each in zip(known, given, strict=True)):
        raise ArgumentError(f"--shape is {','.join(map(str, given))}, and {described}")
    limits.check_shape(f"input {files.quoted(name)}", given)
    return given
