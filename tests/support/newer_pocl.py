"""Gives this environment an OpenCL driver that works, where the PoCL wheel is older than the CPU. `make test` runs it.

The wheel is PoCL 3.0, which compiles nothing for a CPU that it cannot name, such as AMD's Zen 5. PoCL 7 has no wheel,
so it comes from conda-forge, through a client that pip can install.
"""

import asyncio
import importlib
import platform
import shutil
import subprocess
import sys
from pathlib import Path

import pyopencl

from depthwise import runtimes


async def install(prefix):
    rattler = importlib.import_module("rattler")
    records = await rattler.solve(["conda-forge"], ["pocl-cpu=7.1"], virtual_packages=rattler.VirtualPackage.detect())
    await rattler.install(records, target_prefix=prefix, show_progress=False)


def main():
    print("OpenCL has no device that works here, so PoCL 7 is being fetched from conda-forge.", flush=True)
    subprocess.run([sys.executable, "-m", "pip", "install", "--quiet", "py-rattler>=0.20"], check=True)
    importlib.invalidate_caches()
    prefix = Path(sys.prefix, "pocl")
    asyncio.run(install(prefix))
    # PyOpenCL's own loader looks in this folder, so no variable need be set.
    shutil.copy(prefix / "etc/OpenCL/vendors/pocl.icd", Path(pyopencl.__file__).with_name(".libs") / "pocl-7.icd")


if __name__ == "__main__" and (sys.platform, platform.machine()) == ("linux", "x86_64"):
    if "opencl" in runtimes.missing_backends():
        main()
