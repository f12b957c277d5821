"""Runs the cases of `depthwise check` on a device, and prints a line of JSON for each: its faults and its time."""

import json
import re
import sys
import time

import numpy as np

import depthwise as dw
from depthwise import runtimes
from depthwise.cli import conformance
from depthwise.cli.check import _failure

if __name__ == "__main__":
    device = runtimes.get(sys.argv[1]).device
    # A driver loads its own library of functions at its first build.
    dw.conv1d(np.ones((1, 1, 1), np.float32), np.ones((1, 1), np.float32), device=device)
    for case in conformance.sample(str(device), device.dtypes):
        if re.search("|".join(sys.argv[2:]), str(case)):
            # Drivers build in this process, and some only at the first launch. CPU time does not count other programs.
            start = time.process_time()
            facts = {"case": str(case), "failure": _failure(case), "seconds": round(time.process_time() - start, 1)}
            print(json.dumps(facts | {"device": device.description}), flush=True)
