"""The store of tuning results. Each key and effort has a file of its own, so that writers need no lock."""

import hashlib
import json
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from depthwise.errors import ArgumentError, ArgumentTypeError
from depthwise.problem.layer import Problem
from depthwise.runtimes import Device, Runtime, forks
from depthwise.selection import entries, heuristics
from depthwise.selection.entries import Json, Winner
from depthwise.storage import files

_MOST_UNSAVED = 4096
_PATTERN = "[0-9a-f]" * 32 + "-*.json"

# Called when the results change, to forget kernels that were chosen before.
listeners: list[Callable[[], None]] = []
# Documents that could not be written, by their files' names. They serve this process all the same.
_unsaved: dict[str, Json] = {}


def folder() -> Path | None:
    return files.folder("tuning")


def _digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True, separators=(",", ":")).encode()).hexdigest()[:32]


def _name(entry: Any) -> str:
    if entries.is_understood(entry):
        return f"{_digest(entries.key_of(entry))}-{entry['effort']}.json"
    return f"{_digest(entry)}-other.json"


def _on_disk(name: str) -> Json | None:
    """Return a file's entries, or None if a later version wrote it. An absent or damaged file has no entries."""
    data = files.read(base / name) if (base := folder()) else None
    try:
        return entries.parse(data, name) if data else entries.document([])
    except entries.NewerFormatError:
        return None
    except ArgumentError:
        return entries.document([])


def _readable(name: str) -> Json:
    return _unsaved.get(name) or _on_disk(name) or entries.document([])


def _changed() -> None:
    files.sweep(folder())
    for listener in listeners:
        listener()


def matches(problem: Problem, runtime: Runtime) -> Iterator[Winner]:
    """Yield the stored results whose schedules are legal for the problem, from the greatest effort down.

    A small batch that has none of its own takes those for any batch.
    """
    has_own = False
    for result in _under_key(problem, runtime):
        has_own = True
        yield result
    if problem.is_lone and not has_own:
        yield from _under_key(problem.for_any_batch, runtime)


def _under_key(problem: Problem, runtime: Runtime) -> Iterator[Winner]:
    key = entries.key(problem, runtime.device)
    digest = _digest(key)
    for effort in reversed(entries.EFFORTS):
        for entry in _readable(f"{digest}-{effort}.json")["entries"]:
            if entries.is_understood(entry) and entries.key_of(entry) == key:
                result = entries.winner_of(entry)
                try:
                    with forks.guard:
                        heuristics.choose(problem, runtime.target, result.schedule)
                except (ValueError, ArithmeticError, LookupError, AssertionError):
                    continue
                yield result


def find(problem: Problem, runtime: Runtime) -> Winner | None:
    """Return the result to use. A great effort that was cut short yields to a lesser one that had more time."""
    return max(matches(problem, runtime), key=lambda result: result.candidates, default=None)


def _put(entry: Any, outer: Json, may_lessen: bool) -> bool:
    """Store an entry, and say whether the disk now holds it or a better one. Whatever is not understood is kept."""
    name = _name(entry)
    old, base = _readable(name), folder() if _on_disk(name) else None
    # A later release's schedule neither replaces one that works here, nor is replaced by it.
    is_known = entries.has_known_schedule(entry)
    rivals = [each for each in old["entries"] if _name(each) == name and entries.has_known_schedule(each) == is_known]
    if rivals and entries.is_understood(entry):
        is_lesser = not may_lessen and entry["budget"] < rivals[0]["budget"]
        entry = entry | rivals[0] if is_lesser else rivals[0] | entry
    new = old | outer | {"entries": [entry, *(each for each in old["entries"] if each not in rivals)]}
    if base and files.write(base / name, entries.dump(new), is_precious=True):
        _unsaved.pop(name, None)
        return True
    if len(_unsaved) >= _MOST_UNSAVED:
        _unsaved.clear()
    _unsaved[name] = new
    return False


def store(problem: Problem, device: Device, winner: Winner) -> None:
    _put(entries.entry(problem, device, winner), {}, may_lessen=True)
    _changed()


def everything() -> Json:
    """Return one document with every entry."""
    names = {path.name for path in files.listed(folder(), _PATTERN)} | set(_unsaved)
    whole, found = entries.document([]), []
    for name in sorted(names):
        whole |= _readable(name)
        found += whole["entries"]
    return whole | {"entries": found}


def _check_path(path: object) -> None:
    if not isinstance(path, str | os.PathLike):
        raise ArgumentTypeError(f"path is {path!r}; give a file's name")


def _overwrite(path: Path, data: bytes) -> None:
    """Write a file so that its old text outlives a failure.

    Pipes and files in read-only folders are written in place.
    """
    real = Path(os.path.realpath(path))
    if real.is_file() and os.access(real, os.W_OK) and os.access(real.parent, os.W_OK):
        files.replace(real, data, is_precious=True, mode=real.stat().st_mode & 0o777)
    else:
        path.write_bytes(data)


def export_tuning(path: str | os.PathLike[str]) -> int:
    """Write every stored tuning result to one JSON file, and return their number."""
    _check_path(path)
    whole = everything()
    try:
        _overwrite(Path(path), entries.dump(whole))
    except OSError as error:
        raise ArgumentError(f"{path} cannot be written: {error.strerror}") from error
    return len(whole["entries"])


def read(path: str | os.PathLike[str]) -> Json:
    """Return an exported file's document."""
    _check_path(path)
    try:
        return entries.parse(Path(path).read_bytes(), str(path))
    except OSError as error:
        raise ArgumentError(f"{path} cannot be read: {error.strerror}") from error


def merge(document: Json) -> int:
    saved = sum(_put(entry, document, may_lessen=False) for entry in document["entries"])
    _changed()
    return saved


def import_tuning(path: str | os.PathLike[str]) -> int:
    """Merge an exported file into the store, and return how many of its entries the store on disk now holds.

    Those that could not be written, as in a read-only folder, still serve this process.
    """
    return merge(read(path))


def clear() -> int:
    """Remove the stored results, and return how many files that was."""
    _unsaved.clear()
    removed = sum(files.remove(path) for kind in (_PATTERN, "*.part") for path in files.listed(folder(), kind))
    _changed()
    return removed


def has_unsaved() -> bool:
    return bool(_unsaved)
