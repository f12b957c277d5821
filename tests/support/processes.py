"""Runs code in a fresh interpreter, for what depends on the state of a whole process."""

import os
import subprocess
import sys
import textwrap
from pathlib import Path

# Tests that were started in the background would pass on their deafness to it.
_HEEDS_CTRL_C = "import signal; signal.signal(signal.SIGINT, signal.default_int_handler)\n"


def _environment(variables):
    paths = [str(Path(__file__).parent), *filter(None, [os.environ.get("PYTHONPATH")])]
    return os.environ | {"PYTHONPATH": os.pathsep.join(paths), "DEPTHWISE_NUM_THREADS": "", **variables}


def run_python(code, **variables):
    """What the code prints. It can import the tests' helpers."""
    command = [sys.executable, "-c", textwrap.dedent(code)]
    done = subprocess.run(command, env=_environment(variables), capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()


def run_script(folder, code, seconds=300, **variables):
    """The status, output and errors of a file, run in a process group of its own as a terminal would."""
    script = folder / "script.py"
    script.write_text(_HEEDS_CTRL_C + textwrap.dedent(code))
    options = {"capture_output": True, "text": True, "timeout": seconds, "start_new_session": True}
    done = subprocess.run([sys.executable, script], env=_environment(variables), **options)
    return done.returncode, done.stdout.strip(), done.stderr.strip()
