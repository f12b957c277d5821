"""Tells one version of the library's code from any other, released or not."""

import hashlib
from pathlib import Path

_FRONT_ENDS = ("bench", "cli", "jax", "torch")


def _fingerprint() -> str | None:
    package, digest = Path(__file__).parents[1], hashlib.sha256()
    folders = [each for each in package.glob("[a-z]*") if each.is_dir() and each.name not in _FRONT_ENDS]
    paths = sorted([*package.glob("*.py"), *(path for folder in folders for path in folder.rglob("*.py"))])
    try:
        for path in paths:
            digest.update(path.name.encode() + b"\0" + path.read_bytes())
    except OSError:
        return None
    return digest.hexdigest() if paths else None


# Taken on import, since an upgrade may replace the files under a running process. None if there is no source.
FINGERPRINT = _fingerprint()
