"""The limit on CPU time that Linux's control groups put on this process, as in a container."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path, PurePosixPath


def cores(root: Path = Path("/")) -> int | None:
    """Return the tightest quota of the process's groups and their ancestors, rounded up to whole cores."""
    try:
        groups = [line.split(":", 2) for line in _lines(root / "proc/self/cgroup")]
        mounts = _mounts(root)
    except OSError:
        return None
    quotas = []
    for _, controllers, group in groups:
        # Version 2 has a single hierarchy, which names no controllers.
        if not controllers or "cpu" in controllers.split(","):
            files = ("cpu.cfs_quota_us", "cpu.cfs_period_us") if controllers else ("cpu.max",)
            quotas += [_quota(folder, files) for folder in _folders(PurePosixPath(group), mounts)]
    return min(filter(None, quotas), default=None)


def _lines(file: Path) -> list[str]:
    return file.read_text(errors="surrogateescape").splitlines()


def _mounts(root: Path) -> dict[Path, str]:
    """Return the folders where hierarchies are mounted, each with the group that is at its top."""
    mounts = {root / "sys/fs/cgroup": "/", root / "sys/fs/cgroup/cpu": "/"}
    for line in _lines(root / "proc/self/mountinfo"):
        if " - cgroup" in line:
            top, folder = (field.replace("\\040", " ").replace("\\134", "\\") for field in line.split(" ")[3:5])
            mounts[root / folder.lstrip("/")] = top
    return mounts


def _folders(group: PurePosixPath, mounts: dict[Path, str]) -> Iterator[Path]:
    for mount, top in mounts.items():
        if group.is_relative_to(top) and ".." not in group.parts:
            below = group.relative_to(top)
            yield from (mount / each for each in (below, *below.parents))


def _quota(folder: Path, files: tuple[str, ...]) -> int | None:
    # A group without a limit lacks the files, or has "max" or -1 in them.
    with suppress(OSError, ValueError):
        allowed, period = (int(word) for file in files for word in (folder / file).read_text().split())
        if allowed > 0 and period > 0:
            return -(-allowed // period)
    return None
