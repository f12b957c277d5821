"""Runs code in a fresh interpreter, for what depends on the state of a whole process."""

import os
import subprocess
import sys
import textwrap
from pathlib import Path


def run_python(code, **variables):
    """What the code prints. It can import the tests' helpers."""
    paths = [str(Path(__file__).parent), *filter(None, [os.environ.get("PYTHONPATH")])]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(paths), "DEPTHWISE_NUM_THREADS": "", **variables}
    command = [sys.executable, "-c", textwrap.dedent(code)]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()
