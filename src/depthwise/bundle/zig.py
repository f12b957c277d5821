"""Runs the C compiler and linker of the `ziglang` package, which builds for every system on any other."""

import importlib.util
import subprocess
import sys
from pathlib import Path

from depthwise.errors import Error


class CompilerError(Error):
    """The compiler or the linker failed."""


def check_is_installed() -> None:
    if importlib.util.find_spec("ziglang") is None:
        raise Error("exporting needs a linker: pip install ziglang")


def cc(*arguments: str, folder: Path | None = None) -> str:
    """Return what `zig cc` prints, with nothing on its standard input."""
    command = [sys.executable, "-P", "-m", "ziglang", "cc", *arguments]
    done = subprocess.run(command, cwd=folder, input="", capture_output=True, encoding="utf-8", errors="replace")
    if done.returncode:
        raise CompilerError(f"zig cc failed: {done.stderr[-1000:] or done.returncode}")
    return done.stdout
