"""Runs a sample of every OpenCL schedule on Oclgrind's simulated device. Usage: oclgrind_sample.py SEEDS|images"""

import random
import sys
from dataclasses import replace
from itertools import product

import numpy as np
import trials
from cases import Case

import depthwise as dw
from depthwise import reference, runtimes
from depthwise.runtimes import opencl

# The simulator runs about a million instructions a second.
trials._MOST_PRODUCTS = 6000


def schedules(device, seeds):
    runtime, count = runtimes.get(device), 0
    runtime.target = replace(runtime.target, largest_image=None)
    for job in ("forward", "input_gradient", "weight_gradient"):
        for name, seed in product(trials.schedules(runtime.target, job), range(seeds)):
            twist = random.Random(f"{job} {name} {seed}").choice(["plain", "unaligned", "other_weight_order"])
            trials.run(device, name, twist, seed, job)
            count += 1
    rng, quant = np.random.default_rng(0), dw.Quant((0.5, 130), (0.002, 99), (0.5, 100))
    x, w = (rng.integers(0, 256, shape, np.uint8) for shape in ((1, 6, 6, 6), (3, 3, 6)))
    for layout in ("NHWC", "NCHW"):
        result = dw.conv2d(x, w, layout=layout, weight_layout="HWC", quant=quant, device=device)
        np.testing.assert_array_equal(result, reference.quantized_conv2d(x, w, None, quant, layout=layout))
    return count + 2


def images(device):
    case, both = Case((5, 6), batch=1), dw.Schedule("registers", weight_image=1, input_image=1)
    runs = ((case, {"schedule": both}), (replace(case, dtype="float16"), {"plan_as": "Mali-G78"}))
    for each, options in runs:
        operands = each.operands()
        each.check(each.plan(*operands, device=device, **options)(operands[0]), each.expected(*operands))
    return len(runs)


if __name__ == "__main__":
    # Oclgrind keeps a freed buffer's record of what was written, and gives it to the next one, whatever its size.
    kept, plain_init = [], opencl._Buffer.__init__
    opencl._Buffer.__init__ = lambda self, buffer: (kept.append(buffer), plain_init(self, buffer))[1]
    simulator = next(str(each) for each in dw.devices() if "Oclgrind" in each.description)
    print(images(simulator) if sys.argv[1] == "images" else schedules(simulator, int(sys.argv[1])), "kernels ran")
