"""Installs the package as a user would, from a wheel and from a git URL, and runs it away from the checkout.

It needs git and a package index, so `make test-package` runs it, and pytest does not.
"""

import os
import subprocess
import sys
import tempfile
import venv
import zipfile
from pathlib import Path

CHECKOUT = Path(__file__).resolve().parents[2]
_EXTRAS = ("torch", "pyopencl", "cuda", "onnx", "tflite", "onnxruntime", "ai_edge_litert")
_ORIGIN = f"""
import importlib.util, pathlib, sys, depthwise
assert pathlib.Path(depthwise.__file__).resolve().is_relative_to(pathlib.Path(sys.prefix).resolve()), depthwise
assert not (present := list(filter(importlib.util.find_spec, {_EXTRAS}))), present
"""


def run(folder, *command):
    """Nothing of the developer's may stand in for what an installation lacks."""
    variables = {name: value for name, value in os.environ.items() if not name.startswith(("PYTHON", "DEPTHWISE_"))}
    with tempfile.TemporaryDirectory(dir=folder) as cache:
        subprocess.run(command, cwd=folder, env=variables | {"DEPTHWISE_CACHE_DIR": cache}, check=True, timeout=900)


def snapshot(folder):
    """The git URL of the checkout's files as they are now, committed or not."""
    repository = folder / "depthwise.git"
    git = ["git", f"--git-dir={repository}", f"--work-tree={CHECKOUT}"]
    settings = ["-c", "user.name=test", "-c", "user.email=test@example.com", "-c", "commit.gpgsign=false"]
    run(folder, "git", "init", "--quiet", "--bare", "--initial-branch=main", repository)
    run(folder, *git, "add", "--all")
    run(folder, *git, *settings, "commit", "--quiet", "--no-verify", "--message=Snapshot")
    return f"git+{repository.as_uri()}"


def check_contents(wheel):
    assert wheel.name.endswith("-py3-none-any.whl"), f"{wheel.name} is not pure Python"
    with zipfile.ZipFile(wheel) as archive:
        packed = {name for name in archive.namelist() if ".dist-info/" not in name}
    source = CHECKOUT / "src"
    files = (path for path in source.glob("depthwise/**/*") if path.is_file() and "__pycache__" not in path.parts)
    wanted = {path.relative_to(source).as_posix() for path in files}
    assert packed == wanted, f"the wheel lacks {sorted(wanted - packed)}, and should lack {sorted(packed - wanted)}"


def main(folder):
    venv.create(folder / "venv", with_pip=True)
    programs = folder / "venv" / ("Scripts" if sys.platform == "win32" else "bin")
    pip = [programs / "python", "-m", "pip", "--quiet", "--disable-pip-version-check"]
    run(folder, *pip, "wheel", "--no-deps", "--wheel-dir", folder, CHECKOUT)
    (wheel,) = folder.glob("*.whl")
    check_contents(wheel)
    for requirement in (wheel, snapshot(folder)):
        print(f"Installing {requirement}", flush=True)
        run(folder, *pip, "install", requirement)
        run(folder, programs / "python", "-c", _ORIGIN)
        run(folder, programs / "depthwise", "bench", "mobilenet_v2")
        run(folder, *pip, "uninstall", "--yes", "depthwise")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory(prefix="depthwise-package-") as name:
        main(Path(name))
