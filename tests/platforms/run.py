"""Installs the package for other processors and Pythons, and runs `smoke.py` on each. `make test-platforms` runs this.

It needs x86-64 Debian with qemu-user, micromamba for the other Pythons, and wine for Windows.
"""

import argparse
import compileall
import functools
import os
import re
import shutil
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

CHECKOUT = Path(__file__).resolve().parents[2]
sys.path.insert(0, str(CHECKOUT / "tests/support"))

import bundles  # noqa: E402
import debian  # noqa: E402
import numpy as np  # noqa: E402
import wheels  # noqa: E402

import depthwise as dw  # noqa: E402
from depthwise.bundle.export import export  # noqa: E402

PIP = [sys.executable, "-m", "pip", "--quiet", "--disable-pip-version-check"]
# Settings for the developer's own Python and processor would hide a fault, or cause one.
VARIABLES = {name: value for name, value in os.environ.items() if not re.match("PYTHON|DEPTHWISE_|OPENBLAS_", name)}

ONLY_IF_ASKED = ("windows",)


def tool(name):
    return shutil.which(name) or sys.exit(f"{name} is not installed; name other parts, as in PARTS='a53 a76'")


class Platforms:
    """Each public method is a part. What several parts need is made once."""

    def __init__(self, folder):
        self.folder = folder

    def a53(self):
        self._on_arm("cortex-a53", 0xD03, "fp asimd aes pmull sha1 sha2 crc32")

    def a76(self):
        features = "fp asimd aes pmull sha1 sha2 crc32 atomics fphp asimdhp asimdrdm lrcpc dcpop asimddp"
        self._on_arm("cortex-a76", 0xD0B, features, "--sdot")

    def no_avx(self):
        python = [tool("qemu-x86_64"), "-cpu", "Nehalem", sys.executable]
        site = self._install("x86", "{}.{}".format(*sys.version_info), wheels.PLATFORMS["Linux on x86-64"])
        self._smoke(python, site, "x86_64-linux:x86-64-v2", "--processor=nehalem, 128-bit")

    def newest(self):
        self._on_python("python")

    def free_threaded(self):
        self._on_python("python-freethreading")

    def wheels(self):
        wheels.check(CHECKOUT / "pyproject.toml")

    def windows(self):
        wine, server, version = tool("wine"), tool("wineserver"), "3.12"
        prefix = self._conda("windows", f"python={version}", "--platform=win-64", CONDA_OVERRIDE_WIN="10")
        # `platform` would ask this module, whose query Wine 8 does not survive. Without it, it asks the environment.
        (prefix / "DLLs/_wmi.pyd").unlink()
        site = self.folder / "windows-site"
        self._pip_install(site, *wheels.PLATFORMS["Windows on x86-64"].options(version))
        settings = {"WINEPREFIX": str(self.folder / "wine"), "WINEDEBUG": "-all"}
        settings["WINEPATH"] = _in_wine(prefix / "Library/bin")
        # Wine's own C library lacks functions that NumPy calls. The rest would open dialogues.
        settings["WINEDLLOVERRIDES"] = "ucrtbase=n,b;mscoree=;mshtml=;winedbg.exe="
        try:
            self._smoke([wine, prefix / "python.exe"], site, "x86_64-windows", spell=_in_wine, **settings)
        finally:
            # This prefix's server would otherwise write to the folder while it is being removed.
            subprocess.run([server, "--kill"], env=VARIABLES | settings, check=False)
            subprocess.run([server, "--wait"], env=VARIABLES | settings, check=False)

    def _on_arm(self, processor, part_number, features, *options):
        qemu, (root, site) = tool("qemu-aarch64"), self._arm
        # LLVM reads the processor's name from this file, and QEMU would show it the host's.
        (root / "proc").mkdir(exist_ok=True)
        fields = {"processor": 0, "Features": features, "CPU implementer": "0x41", "CPU part": hex(part_number)}
        (root / "proc/cpuinfo").write_text("".join(f"{name}\t: {value}\n" for name, value in fields.items()))
        python = [qemu, "-L", root, "-cpu", processor, root / "usr/bin/python3"]
        self._smoke(python, site, f"aarch64-linux:{processor}", f"--processor={processor}", *options)

    @functools.cached_property
    def _arm(self):
        root = self.folder / "arm-root"
        with ThreadPoolExecutor() as beside:
            unpacked = beside.submit(debian.unpack, root, ["python3", "libstdc++6"], "arm64")
            _ = self._wheel, self._models
            unpacked.result()
        version = (root / "usr/bin/python3").readlink().name.removeprefix("python")
        _precompile(root / f"usr/lib/python{version}")
        return root, self._install("arm", version, wheels.PLATFORMS["Linux on Arm"])

    def _on_python(self, package):
        python, site = self._conda(package, package, "pip") / "bin/python", self.folder / f"{package}-site"
        subprocess.run([python, "-VV"], check=True)
        self._pip_install(site, python=python)
        self._smoke([python], site, "x86_64-linux", "--forks")

    def _conda(self, name, *arguments, **settings):
        prefix = self.folder / name
        create = [tool("micromamba"), "create", "--quiet", "--yes", "--prefix", prefix, "--channel", "conda-forge"]
        subprocess.run([*create, *arguments], env=VARIABLES | settings, check=True)
        return prefix

    @functools.cached_property
    def _wheel(self):
        subprocess.run([*PIP, "wheel", "--no-deps", "--wheel-dir", self.folder, CHECKOUT], check=True)
        return next(self.folder.glob("*.whl"))

    @functools.cached_property
    def _models(self):
        """Two model files, with inputs and this machine's results."""
        folder = self.folder / "models"
        folder.mkdir()
        for name, net in (("float.onnx", bundles.float_net()), ("quantized.tflite", bundles.quantized_net())):
            model = dw.load(Path(net.save(folder)).rename(folder / name))
            inputs = bundles.inputs_for(model.inputs)
            np.savez(folder / f"{name}.inputs.npz", *inputs)
            np.savez(folder / f"{name}.outputs.npz", *model(*inputs))
        return folder

    def _install(self, name, version, platform):
        site = self.folder / f"{name}-site"
        self._pip_install(site, *platform.options(version))
        for package in ("depthwise", "numpy", "llvmlite"):
            _precompile(site / package)
        return site

    def _pip_install(self, site, *options, python=sys.executable):
        command = [python, *PIP[1:], "install", "--no-compile", "--only-binary=:all:", "--target", site, *options]
        subprocess.run([*command, "--root-user-action=ignore", f"{self._wheel}[models]"], env=VARIABLES, check=True)

    def _smoke(self, python, site, target, *options, spell=str, **settings):
        """`spell` writes a path as that Python takes it, and `settings` are added to its environment."""
        own = Path(tempfile.mkdtemp(dir=self.folder))
        for model in (self._models / "float.onnx", self._models / "quantized.tflite"):
            export(model, own / model.stem, target)
        # With -S, the interpreter's own packages cannot stand in for what the installation lacks.
        command = [*python, "-S", "-Xfaulthandler", spell(CHECKOUT / "tests/platforms/smoke.py"), *options]
        command += ["--site", spell(site), "--models", spell(self._models), "--bundles", spell(own)]
        settings |= {"PYTHONPATH": spell(site), "DEPTHWISE_CACHE_DIR": spell(own / "cache")}
        # Under Wine, Python cannot start if its output is a file, so it goes through a pipe.
        streams = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        done = subprocess.run(command, cwd=own, env=VARIABLES | settings, timeout=1200, **streams)
        print(done.stdout.decode(errors="replace"), end="", flush=True)
        done.check_returncode()


def _in_wine(path):
    return "Z:" + str(path).replace("/", "\\")


def _precompile(folder):
    """An emulated Python would take ten times as long over this."""
    compileall.compile_dir(folder, quiet=2, rx=re.compile(r"/(tests?|f2py|lib2to3|pydoc_data|encodings)/"), workers=0)


def main():
    parts = [name.replace("_", "-") for name in vars(Platforms) if not name.startswith("_")]
    parser = argparse.ArgumentParser(description=__doc__)
    usual = [part for part in parts if part not in ONLY_IF_ASKED]
    parser.add_argument("parts", nargs="*", help=f"any of {', '.join(parts)}; by default, {', '.join(usual)}")
    asked = parser.parse_args().parts or usual
    if unknown := [part for part in asked if part not in parts]:
        parser.error(f"there is no part {unknown[0]!r}; give any of {', '.join(parts)}")
    with tempfile.TemporaryDirectory(prefix="depthwise-platforms-") as name:
        os.environ["DEPTHWISE_CACHE_DIR"] = f"{name}/cache"
        platforms = Platforms(Path(name))
        for part in asked:
            print(f"{part}:", flush=True)
            start = time.monotonic()
            getattr(platforms, part.replace("-", "_"))()
            print(f"{part} passed in {time.monotonic() - start:.0f} s", flush=True)


if __name__ == "__main__":
    main()
