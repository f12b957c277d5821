"""The wheels that each platform's pip accepts, and a check that users there need no compiler."""

import json
import subprocess
import sys
import tempfile
import tomllib
from typing import NamedTuple

from packaging.requirements import Requirement


class Platform(NamedTuple):
    system: str
    machine: str
    tags: list[str]
    newest_python: str = "3.14"

    def options(self, python):
        """Make pip choose as it would for that Python there."""
        return [f"--python-version={python}", *(f"--platform={tag}" for tag in self.tags)]


def _linux(machine):
    """These tags are what glibc 2.28 accepts. pip does not derive the older ones from a newer one."""
    glibcs = [*(f"_2_{minor}" for minor in range(28, 4, -1)), "2014", "2010", "1"]
    return Platform("linux", machine, [f"manylinux{glibc}_{machine}" for glibc in glibcs])


PLATFORMS = {
    "Linux on x86-64": _linux("x86_64"),
    "Linux on Arm": _linux("aarch64"),
    "macOS on Arm": Platform("darwin", "arm64", ["macosx_14_0_arm64"]),
    "macOS on Intel": Platform("darwin", "x86_64", ["macosx_14_0_x86_64"], "3.13"),
    "Windows on x86-64": Platform("win32", "AMD64", ["win_amd64"]),
}


def _requirements(project, platform):
    """pip would judge their markers by this machine, whichever platform it is told of."""
    extras = [each for extra in ("opencl", "models", "export") for each in project["optional-dependencies"][extra]]
    there = {"sys_platform": platform.system, "platform_machine": platform.machine}
    return [
        f"{each.name}{each.specifier}"
        for each in map(Requirement, project["dependencies"] + extras)
        if each.name != project["name"] and (not each.marker or each.marker.evaluate(there))
    ]


def _chosen(*arguments):
    with tempfile.TemporaryDirectory() as unused:
        pip = [sys.executable, "-m", "pip", "install", "--quiet", "--dry-run", "--report=-", f"--target={unused}"]
        return [
            each["download_info"]["url"] for each in json.loads(subprocess.check_output([*pip, *arguments]))["install"]
        ]


def check(pyproject):
    project = tomllib.loads(pyproject.read_text("utf-8"))["project"]
    for name, platform in PLATFORMS.items():
        requirements = _requirements(project, platform)
        for python in ("3.11", platform.newest_python):
            # A user's pip prefers a newer source archive to an older wheel. For another platform, pip is left that
            # choice only if it follows no dependencies, so those are resolved apart.
            for mode in ("--no-deps", "--only-binary=:all:"):
                sources = [url for url in _chosen(mode, *platform.options(python), *requirements) if ".whl" not in url]
                assert not sources, f"{name} with Python {python} would build {sources}"
            print(f"  {name}, Python {python}: wheels only", flush=True)
