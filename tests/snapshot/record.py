"""Records or checks every schedule's default choice, launch figures and source, while the engine is redesigned.

    python tests/snapshot/record.py --check [FILTER ...]
    python tests/snapshot/record.py --dump FOLDER [--keep-names] [FILTER ...]
    python tests/snapshot/record.py --record [FILTER ...]

A filter is any part of a name such as cpu/rows/avx2/nchw-plain. It only builds and prints, and needs no device.
"source" is a hash of the source without comments and with local names numbered. "used_source" also leaves out the
pointer parameters that the kernel never accesses. Remove this folder when the redesign is done.
"""

import argparse
import hashlib
import json
import sys
from pathlib import Path

from layers import TARGETS
from sources import normalised, without_unused_pointers
from subjects import subjects

RECORDED = Path(__file__).with_name("recorded.json")


def _hash(text):
    return hashlib.sha256(text.encode()).hexdigest()[:12]


def take(is_wanted, folder, keeps_names):
    """Return the figures of each wanted kernel, and write its source under the folder if there is one."""
    snapshot = {}
    for name, make in subjects():
        if not is_wanted(name) or (made := make()) is None:
            continue
        snapshot[name], kernel = made
        if kernel is None:
            continue
        target, language = TARGETS[name.split("/")[2]]
        source, lean = normalised(kernel, language, target), without_unused_pointers(kernel)
        snapshot[name] |= {
            "group_size": kernel.group_size,
            "shared_bytes": kernel.shared_bytes,
            "register_budget": kernel.register_budget,
            "source": _hash(source),
            "used_source": _hash(source if lean is kernel else normalised(lean, language, target)),
        }
        if folder:
            path = folder / f"{name}.{language}"
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(normalised(kernel, language, target, keeps_names=True) if keeps_names else source)
    return snapshot


def differences(old, new, ignored):
    for name in sorted(old.keys() | new.keys()):
        if name not in old or name not in new:
            yield f"{name}: {'new' if name in new else 'gone'}"
        elif changed := [
            f"{key} {old[name].get(key)} -> {new[name].get(key)}"
            for key in old[name] | new[name]
            if key not in ignored and old[name].get(key) != new[name].get(key)
        ]:
            yield f"{name}: {', '.join(changed)}"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("filters", nargs="*", metavar="FILTER")
    parser.add_argument("--check", action="store_true", help="compare with recorded.json")
    parser.add_argument("--ignore-unused", action="store_true", help="let unused pointer parameters come and go")
    parser.add_argument("--record", action="store_true", help="replace the matching entries of recorded.json")
    parser.add_argument("--dump", type=Path, metavar="FOLDER", help="write the sources there")
    parser.add_argument("--keep-names", action="store_true", help="dump sources with their own local names")
    options = parser.parse_intermixed_args()
    if not (options.check or options.record or options.dump):
        parser.error("give --check, --record or --dump")

    def is_wanted(name):
        return not options.filters or any(each in name for each in options.filters)

    recorded = json.loads(RECORDED.read_text()) if RECORDED.exists() else {}
    old = {name: figures for name, figures in recorded.items() if is_wanted(name)}
    new = take(is_wanted, options.dump, options.keep_names)
    if not old and not new:
        parser.error("no name matches the filters")
    found = list(differences(old, new, {"source"} if options.ignore_unused else ())) if options.check else []
    print(*found, f"{len(new)} entries" + f", {len(found)} differ" * options.check, sep="\n")
    if options.record:
        merged = {name: figures for name, figures in recorded.items() if name not in old} | new
        lines = (f"{json.dumps(name)}: {json.dumps(merged[name])}" for name in sorted(merged))
        RECORDED.write_text("{\n" + ",\n".join(lines) + "\n}\n")
    return int(bool(found))


if __name__ == "__main__":
    sys.exit(main())
