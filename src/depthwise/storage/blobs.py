"""Compiled code on disk, by key: checksummed, private and bounded. It may be thrown away at any time."""

import hashlib
import os
import pickle
import zlib
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from depthwise.errors import ArgumentError
from depthwise.storage import files

LIMIT_VARIABLE = "DEPTHWISE_CACHE_MB"
_DEFAULT_MEGABYTES = 512
# Each subfolder keeps to its share of the limit, so that a write looks at few files.
_SHARDS = 32
_CHECKSUM_BYTES = 32


def folder() -> Path | None:
    return files.folder("kernels")


def limit() -> int:
    """In bytes."""
    text = os.environ.get(LIMIT_VARIABLE, "").strip()
    if text and not text.isdecimal():
        raise ArgumentError(f"{LIMIT_VARIABLE} is {text!r}; set it to a whole number of megabytes, or unset it")
    return int(text or _DEFAULT_MEGABYTES) << 20


def _path(key: Sequence[str]) -> Path | None:
    digest = hashlib.sha256("\0".join(key).encode()).digest()
    base = folder() if limit() else None
    return base / f"{digest[0] % _SHARDS:02}" / f"{digest.hex()}.bin" if base else None


def _checksum(path: Path, data: bytes) -> bytes:
    """It covers the name too, so that no entry passes for another."""
    return hashlib.sha256(path.name.encode() + data).digest()


def get(key: Sequence[str]) -> bytes | None:
    path = _path(key)
    # What is read here will be run.
    stored = files.read(path, must_be_private=True) if path else None
    if not (path and stored) or stored[:_CHECKSUM_BYTES] != _checksum(path, stored[_CHECKSUM_BYTES:]):
        return None
    with suppress(OSError):
        os.utime(path)
    return stored[_CHECKSUM_BYTES:]


def put(key: Sequence[str], data: bytes) -> None:
    path, room = _path(key), limit() // _SHARDS
    if path and len(data) + _CHECKSUM_BYTES <= room and files.write(path, _checksum(path, data) + data):
        _trim(path.parent, room)


def get_object(key: Sequence[str]) -> Any:
    """What `put_object` stored, or None."""
    return pickle.loads(zlib.decompress(stored)) if (stored := get(key)) else None


def put_object(key: Sequence[str], value: object) -> None:
    put(key, zlib.compress(pickle.dumps(value), 1))


def _trim(shard: Path, room: int) -> None:
    """Keep the most recently used."""
    files.sweep(shard)
    for path, status in sorted(files.listed(shard, "*.bin").items(), key=lambda item: -item[1].st_mtime_ns):
        room -= status.st_size
        if room < 0:
            files.remove(path)


def sizes() -> list[int]:
    return [status.st_size for status in files.listed(folder(), "[0-9][0-9]/*.bin").values()]


def clear() -> int:
    """How many files were removed."""
    return sum(
        files.remove(path) for kind in ("bin", "part") for path in files.listed(folder(), f"[0-9][0-9]/*.{kind}")
    )
