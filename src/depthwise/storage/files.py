"""The cache's folder, and writes that leave either the old file or the new."""

import os
import tempfile
import time
from contextlib import suppress
from pathlib import Path

FOLDER_VARIABLE = "DEPTHWISE_CACHE_DIR"
_ABANDONED_SECONDS = 3600


def root() -> Path | None:
    """None if the user has no home."""
    if named := os.environ.get(FOLDER_VARIABLE):
        return Path(os.path.expanduser(named))
    import platformdirs

    try:
        path = platformdirs.user_cache_path("depthwise", appauthor=False)
    except (KeyError, RuntimeError, OSError):
        return None
    return path if path.is_absolute() else None


def folder(name: str) -> Path | None:
    return base / name if (base := root()) else None


def read(path: Path, must_be_private: bool = False) -> bytes | None:
    """A private file is the user's own, and nobody else may write it."""
    try:
        with open(path, "rb") as file:
            if must_be_private and hasattr(os, "geteuid"):
                status = os.fstat(file.fileno())
                if status.st_uid != os.geteuid() or status.st_mode & 0o022:
                    return None
            return file.read()
    except OSError:
        return None


def replace(path: Path, data: bytes, is_precious: bool, mode: int | None = None) -> None:
    """A precious file reaches the disk before it replaces the old one. With no mode, it is private."""
    handle, temporary = tempfile.mkstemp(".part", dir=path.parent)
    try:
        with open(handle, "wb") as file:
            file.write(data)
            if is_precious:
                file.flush()
                os.fsync(handle)
        if mode is not None:
            os.chmod(temporary, mode)
        os.replace(temporary, path)
    except BaseException:
        remove(Path(temporary))
        raise


def write(path: Path, data: bytes, is_precious: bool = False) -> bool:
    """Whether it could be written."""
    try:
        for parent in reversed(path.parents):
            if not parent.is_dir():
                parent.mkdir(0o700, exist_ok=True)
        replace(path, data, is_precious)
    except OSError:
        return False
    return True


def sweep(parent: Path | None) -> None:
    """Remove what writers that were killed have left."""
    for path, status in listed(parent, "*.part").items():
        if status.st_mtime < time.time() - _ABANDONED_SECONDS:
            remove(path)


def remove(path: Path) -> bool:
    with suppress(OSError):
        path.unlink()
        return True
    return False


def listed(parent: Path | None, pattern: str) -> dict[Path, os.stat_result]:
    """The files that match, less any that another process removes meanwhile."""
    found = {}
    with suppress(OSError):
        for path in sorted(parent.glob(pattern)) if parent else ():
            with suppress(OSError):
                found[path] = path.stat()
    return found
