"""Times a new process up to its first result: a bundle, LiteRT, and `dw.load` with an empty and a full cache.

python benchmarks/cold_start.py MODEL.tflite [--threads 2] [--rounds 5] [--baseline OTHER_CHECKOUT/src]

It needs Linux. Times include the interpreter's start, and memory is the peak resident size of the process itself.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

START = "import sys, time, numpy as np\npath, threads = sys.argv[1], int(sys.argv[2])\nstart = time.perf_counter()\n"
# ru_maxrss would count the parent's memory too.
END = """
peak = next(line for line in open("/proc/self/status") if line.startswith("VmHWM")).split()[1]
print(time.monotonic(), loaded - start, peak)
"""
CALL = """
loaded = time.perf_counter()
model(*(np.zeros([size or 1 for size in each.shape], each.dtype) for each in model.inputs))
"""
BUNDLE = "import net\nmodel = net.load(threads)" + CALL
LOAD = "import depthwise as dw\ndw.set_num_threads(threads)\nstart = time.perf_counter()\nmodel = dw.load(path)" + CALL
LITERT = """
from ai_edge_litert.interpreter import Interpreter
model = Interpreter(path, num_threads=threads)
model.allocate_tensors()
loaded = time.perf_counter()
for each in model.get_input_details():
    model.set_tensor(each["index"], np.zeros(each["shape"], each["dtype"]))
model.invoke()
[model.get_tensor(each["index"]) for each in model.get_output_details()]
"""


def measure(code, options, folder, variables):
    """Seconds to the first result, seconds in loading alone, and megabytes."""
    command = [sys.executable, "-c", START + code + END, options.model.resolve(), str(options.threads)]
    start = time.monotonic()
    done = subprocess.run(command, cwd=folder, env=variables, check=False, capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stderr)
    end, loading, kilobytes = map(float, done.stdout.split())
    return end - start, loading, kilobytes / 1024


def main(options, folder):
    # An installed package has its bytecode, so a first round that is not counted writes it.
    variables = os.environ | {"PYTHONDONTWRITEBYTECODE": "", "PYTHONPYCACHEPREFIX": str(folder / "bytecode")}
    variables["DEPTHWISE_CACHE_DIR"] = str(folder / "cache")
    export = [sys.executable, "-m", "depthwise", "export", options.model, "--output", folder / "net"]
    subprocess.run(export, env=variables, check=True, stdout=subprocess.DEVNULL)
    rows = {}
    for _ in range(1 + options.rounds):
        cold = {"DEPTHWISE_CACHE_DIR": tempfile.mkdtemp(dir=folder)}
        contenders = {
            "bundle": (BUNDLE, {}),
            "LiteRT": (LITERT, {}),
            "dw.load, first": (LOAD, cold),
            "dw.load, later": (LOAD, cold),
        }
        if options.baseline:
            own = {"DEPTHWISE_CACHE_DIR": tempfile.mkdtemp(dir=folder), "PYTHONPATH": str(options.baseline.resolve())}
            contenders["baseline, first"] = (LOAD, own)
        for name, (code, changes) in contenders.items():
            rows.setdefault(name, []).append(measure(code, options, folder, variables | changes))
    medians = {name: [*map(statistics.median, zip(*runs[1:], strict=True))] for name, runs in rows.items()}
    print(f"{'':16}{'first result, s':>16}{'loading, s':>12}{'MiB':>7}")
    for name, (total, loading, megabytes) in medians.items():
        print(f"{name:16}{total:16.3f}{loading:12.3f}{megabytes:7.1f}")
    if options.baseline:
        print(
            f"a first load takes {medians['dw.load, first'][1] / medians['baseline, first'][1]:.2f} of the baseline's"
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument(
        "--baseline", type=Path, help="the src folder of another version, whose first load is timed too"
    )
    with tempfile.TemporaryDirectory() as name:
        main(parser.parse_args(), Path(name))
