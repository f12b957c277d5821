"""Unpacks Debian's packages into a folder. It needs no root, and leaves the system's own packages alone."""

import subprocess
import tempfile
from pathlib import Path


def unpack(root, packages, architecture=None):
    """Without an architecture they are for this machine, and what it has installed already is left out."""
    with tempfile.TemporaryDirectory(prefix="depthwise-apt-") as name:
        state = Path(name)
        for folder in ("lists/partial", "archives/partial"):
            (state / folder).mkdir(parents=True)
        settings = {"Dir::State::Lists": state / "lists", "Dir::Cache": state, "Debug::NoLocking": "true"}
        settings |= {"Acquire::Languages": "none", "APT::Sandbox::User": "root"}
        if architecture:
            settings |= {"APT::Architecture": architecture, "APT::Architectures": architecture}
            settings["Dir::State::status"] = "/dev/null"
        apt = ["apt-get", "-qq", *(f"-o{setting}={value}" for setting, value in settings.items())]
        subprocess.run([*apt, "update"], check=True)
        subprocess.run([*apt, "install", "--yes", "--download-only", "--no-install-recommends", *packages], check=True)
        root.mkdir(parents=True, exist_ok=True)
        for archive in state.glob("archives/*.deb"):
            subprocess.run(["dpkg-deb", "--extract", archive, root], check=True)
