"""Reads the names of classes from text, JSON, YAML and CSV files, and from TensorFlow's label maps."""

import ast
import csv
import io
import json
import re
import reprlib
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from depthwise.cli.labels import INDEX, Labels, Lines, Listed, Numbered
from depthwise.errors import ArgumentError, Error
from depthwise.graph.formats import files

# Where a larger document keeps its labels, as Hugging Face's configurations, YOLO's and COCO's data sets do.
_SECTIONS = ("id2label", "names", "labels", "classes", "class_names", "label_names", "categories", "label2id")
# The headings of a table's columns, without case or punctuation. The first that is present gives the names.
_NAME_HEADINGS = ("displayname", "name", "classname", "labelname", "names", "label", "labels", "class", "category")
_INDEX_HEADING = re.compile(r"(class|label|category|train)?(index|idx|id|number|no)?")
# A lone "#" is a name, as in an alphabet.
_COMMENT = re.compile(r"^[ \t]*#[ \t]*\S.*(\n[ \t]*$)*\n?", re.MULTILINE)


def read(path: Path) -> Labels:
    with files.opened(path, str(path)) as (file, _):
        content = file.read()
    # Some are named like "label_map.pbtxt.txt".
    suffix = Path(path.name.lower().removesuffix(".txt")).suffix
    try:
        text = content.decode(json.detect_encoding(content))
    except UnicodeDecodeError:
        raise ArgumentError(f"{path} is not text in UTF-8 or UTF-16; save it with the encoding UTF-8") from None
    try:
        if not _lines(text):
            raise ArgumentError("it is empty; give a file with a class's name on each line")
        return _READERS.get(suffix, _text)(text)
    except ImportError as error:
        package = "pyyaml" if error.name == "yaml" else "protobuf"
        raise Error(f"reading {path} needs a package: pip install {package} ({error})") from None
    except ArgumentError as error:
        raise ArgumentError(f"{path}: {files.printable(' '.join(str(error).split()), 400)}") from None
    except (ValueError, csv.Error, RecursionError) as error:
        reason = files.printable(" ".join(str(error).split()), 400)
        raise ArgumentError(f"{path} is not valid {suffix[1:].upper()}: {reason}") from None


def _lines(text: str) -> list[str]:
    """The lines, without comments, and without blank lines after a comment or at the end."""
    lines = _COMMENT.sub("", io.StringIO(text, newline=None).read()).split("\n")
    while lines and not lines[-1].strip():
        lines.pop()
    return lines


def _text(text: str) -> Labels:
    lines = [line.strip() for line in _lines(text)]
    literal = None
    # ImageNet's names often come as a Python dictionary, which has exactly a line for each class.
    with suppress(ValueError, TypeError, SyntaxError, MemoryError, RecursionError):
        literal = ast.literal_eval("\n".join(lines))
    return _document(literal) if isinstance(literal, list | dict) else Lines(lines)


def _json(text: str) -> Labels:
    return _document(json.loads(text))


def _json_lines(text: str) -> Labels:
    return _document([json.loads(line) for line in _lines(text) if line.strip()])


def _yaml(text: str) -> Labels:
    import yaml

    try:
        # This loader builds only strings, lists and dictionaries, so the keywords "yes" and "off" stay words.
        return _document(yaml.load(text, yaml.BaseLoader))
    except yaml.YAMLError as error:
        raise ValueError(error) from None


def _label_map(text: str) -> Labels:
    from google.protobuf import descriptor_pb2, message_factory, text_format

    field = descriptor_pb2.FieldDescriptorProto
    schema = descriptor_pb2.FileDescriptorProto(name="label_map.proto")
    item = schema.message_type.add(name="Item")
    # Caffe's label maps say "label" for TensorFlow's "id".
    for number, name in enumerate(("id", "label", "name", "display_name"), 1):
        item.field.add(name=name, number=number, type=field.TYPE_STRING if "name" in name else field.TYPE_INT32)
    schema.message_type.add(name="Map").field.add(name="item", number=1, type_name="Item", label=field.LABEL_REPEATED)
    try:
        parsed = text_format.Parse(text, message_factory.GetMessages([schema])["Map"](), allow_unknown_field=True)
    except text_format.ParseError as error:
        raise ValueError(error) from None
    if not parsed.item:
        raise ValueError("it has no items")
    return Numbered([(each.id or each.label, each.display_name or each.name) for each in parsed.item])


def _csv(text: str) -> Labels:
    first, *others = (line for line in _lines(text) if line.strip())
    delimiter = next((each for each in "\t;" if each in first), ",")
    table = csv.reader([f"{line}\n" for line in (first, *others)], delimiter=delimiter, skipinitialspace=True)
    rows = [[cell.strip() for cell in row] for row in table if "".join(row).strip()]
    for row in rows:
        if len(row) != len(rows[0]):
            raise ArgumentError(
                f"the row {reprlib.repr(row)} has {len(row)} columns, and the first has {len(rows[0])}; "
                f"start a CSV file with its header, and put quotes around names that contain {delimiter!r}"
            )
    columns = [column for column in zip(*rows, strict=True) if any(column)]
    if len(rows) <= 1:
        return _document([name for (name,) in columns])
    has_header = any(
        _heading(top) in _NAME_HEADINGS or (len(columns) > 1 and not _are_indices([top]) and _are_indices(rest))
        for top, *rest in columns
    )
    return _table([(column[0], column[1:]) if has_header else ("", column) for column in columns])


def _document(document: Any) -> Labels:
    """The labels in what a JSON, YAML or Python file holds."""
    section = None
    if isinstance(document, dict):
        section = next((key for key in _SECTIONS if isinstance(document.get(key), list | dict)), None)
        document = document[section] if section else document
    if document and isinstance(document, list):
        if not all(isinstance(each, dict) for each in document):
            return Listed(list(map(_name, document)))
        keys = [key for key in document[0] if all(isinstance(each.get(key), str | int) for each in document)]
        return _table([(key, [each[key] for each in document]) for key in keys])
    if document and isinstance(document, dict):
        return _mapping(document, is_by_index=section in ("id2label", "names"))
    raise ArgumentError("it holds no labels; give a list of names, or a mapping from each class's number to its name")


def _mapping(mapping: Mapping[Any, Any], is_by_index: bool) -> Labels:
    keys, values = list(mapping), list(mapping.values())
    readings = [
        sorted((int(index), _name(name)) for index, name in zip(indices, names, strict=True))
        for indices, names in [(keys, values), (values, keys)]
        if _are_indices(indices)
    ]
    if not readings:
        raise ArgumentError(
            f"its keys {reprlib.repr(keys)} are not the numbers of classes, nor are their values; "
            f"give a list of names or a mapping from numbers to names, alone or under {', '.join(_SECTIONS[:3])}"
        )
    if len(readings) > 1 and not is_by_index:
        readings = [pairs for pairs in readings if [index for index, _ in pairs] == list(range(len(pairs)))]
        if not readings or readings[0] != readings[-1]:
            raise ArgumentError("it maps numbers to numbers, and either could be the names; list the names in order")
    return Numbered(readings[0])


def _table(columns: Sequence[tuple[str, Sequence[Any]]]) -> Labels:
    """The labels in a table, given each column's heading and cells."""
    numbers = [cells for heading, cells in columns if len(columns) > 1 and _holds_classes(heading, cells)]
    others = [(_heading(heading), cells) for heading, cells in columns if not any(cells is each for each in numbers)]
    known = [cells for wanted in _NAME_HEADINGS for heading, cells in others if heading == wanted]
    names = known[:1] or [cells for _, cells in others if not _are_indices(cells)]
    if len(columns) == 1:
        names = [columns[0][1]]
    if len(names) != 1 or not any(map(str, names[0])) or len({tuple(map(int, cells)) for cells in numbers}) > 1:
        raise ArgumentError(
            "it is unclear which columns hold the classes' numbers and names; "
            "keep one of each, under the header 'index' and 'name'"
        )
    listed = list(map(_name, names[0]))
    return Numbered(list(zip(map(int, numbers[0]), listed, strict=True))) if numbers else Listed(listed)


def _holds_classes(heading: str, cells: Sequence[Any]) -> bool:
    """Whether a column gives the classes' numbers, rather than names or, say, counts of images."""
    is_so_headed = bool(_INDEX_HEADING.fullmatch(_heading(heading)))
    if _are_indices(cells):
        return is_so_headed or sorted(map(int, cells)) in ([*range(len(cells))], [*range(1, len(cells) + 1)])
    odd = [cell for cell in cells if not _are_indices([cell])]
    numeric = sum(_are_indices([str(cell).removesuffix(".0")]) for cell in cells)
    if is_so_headed and _heading(heading) not in _NAME_HEADINGS and 2 * numeric > len(cells):
        raise ArgumentError(f"{reprlib.repr(odd[0])} is in the column of classes, and is not a whole number from 0 up")
    return False


def _heading(text: Any) -> str:
    return re.sub(r"[\W_]", "", str(text).lower())


def _are_indices(values: Sequence[Any]) -> bool:
    return all(isinstance(value, str | int) and INDEX.fullmatch(str(value)) for value in values)


def _name(value: Any) -> str:
    # Keras gives each class as its WordNet identifier and its name.
    if isinstance(value, list) and len(value) == 2 and not any(_are_indices([each]) for each in value):
        value = value[1]
    if not isinstance(value, str | int | float | None):
        raise ArgumentError(f"a label is {reprlib.repr(value)}; give one name for each class")
    return "" if value is None else str(value).strip()


_READERS: dict[str, Callable[[str], Labels]] = {
    ".json": _json,
    ".jsonl": _json_lines,
    ".yaml": _yaml,
    ".yml": _yaml,
    ".csv": _csv,
    ".tsv": _csv,
    ".pbtxt": _label_map,
    ".prototxt": _label_map,
}
