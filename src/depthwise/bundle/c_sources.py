"""Writes the C of one bundle: its header, and the tables that `runtime/library.c` includes."""

import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from depthwise.bundle import cross
from depthwise.bundle.layout import Layout, Port
from depthwise.bundle.processors import FEATURES, Processor
from depthwise.bundle.runtime.loader import FORMAT
from depthwise.runtimes.cpu import runtime, threads
from depthwise.runtimes.native import pool, runner

WEIGHT_FILE = "weights.bin"
_SOURCES = Path(__file__).with_name("runtime")
_C_TYPES = {"float32": "float", "float64": "double", "float16": "uint16_t", "bool": "uint8_t"}


def _renamed(text: str, prefix: str) -> str:
    return re.sub(r"\b(net|NET)_", lambda found: f"{prefix if found[1] == 'net' else prefix.upper()}_", text)


def _string(text: str) -> str:
    """A file's names are not trusted, so all but the plainest characters become escapes."""
    spelt = (
        chr(byte) if re.fullmatch(rb"[\w :.-]", bytes([byte])) else f"\\{byte:03o}"
        for byte in text.encode(errors="replace")
    )
    return f'"{"".join(spelt)}"'


def _record(*fields: object) -> str:
    return f"{{{', '.join(map(str, fields))}}}"


def _array(declaration: str, records: Iterable[str], is_terminated: bool = False) -> str:
    lines = [*records, *["{0}"] * is_terminated]
    return "".join([f"static const {declaration}[] = {{\n", *(f"    {line},\n" for line in lines), "};"])


def header(prefix: str, processor: Processor, layout: Layout, identity: str) -> str:
    macro = prefix.upper()
    lines = [f"#define {macro}_FORMAT {FORMAT}", f'#define {macro}_IDENTITY "{identity}"']
    for kind, ports in (("input", layout.inputs), ("output", layout.outputs)):
        lines += ["", f"#define {macro}_{kind.upper()}S {len(ports)}"]
        for index, (name, value, _) in enumerate(ports):
            lines += [
                f"/* {_string(name[:200])}: {value.dtype} {value.shape} */",
                f"#define {macro}_{kind.upper()}{index}_ELEMENTS {value.size}",
                f"typedef {_C_TYPES.get(value.dtype, f'{value.dtype}_t')} {prefix}_{kind}{index}_element;",
            ]
    text = _renamed((_SOURCES / "net.h").read_text(), prefix)
    title = f"A model that `depthwise export` compiled for {processor}."
    return text.replace("@TITLE@", title).replace("@DEFINITIONS@", "\n".join(lines))


def library(prefix: str) -> dict[str, str]:
    """Return the files that are the same for every model, apart from the prefix."""
    return {name: _renamed((_SOURCES / name).read_text(), prefix) for name in ("library.c", "processor.h", "system.h")}


def _port(port: Port) -> str:
    value, scales = port.value, port.value.quantization
    shape = len(value.shape), _record(*value.shape or [0])
    stored_as = (scales.scale.hex(), scales.zero_point) if scales else (0, 0)
    return _record(_record(_string(port.name), _string(value.dtype), *shape, value.nbytes, *stored_as), *port.at)


def _launches(layout: Layout, symbols: Sequence[str]) -> Iterable[str]:
    """Yield the rows of the table of `table.ll`. The linker fills in the addresses."""
    yield f"(int64_t)&pool, {len(layout.launches)}"
    for launch in layout.launches:
        words = runner.launch_words(launch, *runtime.sharing(launch, len(layout.launches)), launch.arrays)
        yield ", ".join([f"(int64_t){symbols[launch.program]}", *(str(int(word)) for word in words)])


def tables(processor: Processor, layout: Layout) -> str:
    symbols = [cross.symbol(each.source, each.kernel) for each in layout.programs]
    known, (total, total_of_totals) = FEATURES[processor.architecture], layout.checksum()
    constants = {
        "TARGET": _string(str(processor)),
        "PLAINEST_TARGET": _string(processor.machine),
        "WEIGHT_FILE": _string(WEIGHT_FILE),
        "WEIGHT_BYTES": f"((size_t){len(layout.weights)})",
        "WEIGHT_SUM": f"{total}ULL",
        "WEIGHT_SUM_OF_SUMS": f"{total_of_totals}ULL",
        "WORKSPACE_BYTES": f"((size_t){layout.workspace_bytes})",
        "MOST_THREADS": threads.MAX_THREADS,
        "SPINS": pool.SPINS,
    }
    features = (
        _record(*(_string(field) if isinstance(field, str) else field for field in (name, *known[name])))
        for name in processor.features
    )
    parts = [
        *(f"#define {name} {value}" for name, value in constants.items()),
        f"static _Alignas({pool.ALIGNMENT}) union {{ Pool header; char bytes[{pool.BYTES}]; }} pool;",
        *(f"void {symbol}(int64_t, int64_t, void *);" for symbol in dict.fromkeys(symbols)),
        _array("Feature features", features, is_terminated=True),
        _array("Port sources", map(_port, layout.inputs), is_terminated=True),
        _array("Port results", map(_port, layout.outputs), is_terminated=True),
        _array("State states", (_record(*each) for each in layout.states if each.nbytes), is_terminated=True),
        _array("int64_t launches", _launches(layout, symbols)),
    ]
    return "\n".join([*parts, ""])
