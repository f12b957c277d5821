"""8-bit sums and ramps that are computed by one fitted line give LiteRT's bytes, for every input."""

import numpy as np
import pytest
import tflite_cases
from model_checks import assert_agree
from sampling import on_devices

import depthwise as dw

_CASES = {
    f"{name}-{dtype}-{seed}": (name, dtype, seed)
    for name in ("ADD", "SUB", "MUL", "PRELU")
    for dtype in ("int8", "uint8")
    for seed in range(12)
}


@on_devices("case", _CASES, cpu=14, opencl=1, gles=3, simulated=2, cuda=12)
def test_every_pair_of_operands(device, case):
    name, dtype, seed = case
    c, values = tflite_cases.Case(dtype, seed, has_ties=seed % 2), np.arange(256).astype(dtype)
    a = c.x((256, 256), c.scaled(0.04 * 3 ** (seed % 3 - 1)))
    if name == "PRELU":
        c.y(name, [a, c.constant(values, c.scaled(0.01))])
    else:
        c.y(name, [a, c.x((256, 256))], name.title(), fusedActivationFunction=seed % 4)
    inputs = [np.ascontiguousarray(each) for each in np.meshgrid(values, values, indexing="ij")][: len(c.values)]
    assert_agree(dw.load(c.content(), device)(*inputs), c.reference(inputs))


@pytest.mark.parametrize("name", ["Add-same", "LEAKY_RELU", "PRELU"])
def test_usual_scales_have_a_line(name):
    full = next(each for each in tflite_cases.NAMES if each.startswith(name) and each.endswith(":int8"))
    [compiled] = dw.load(tflite_cases.build(full).content())._compiled.entries.values()
    assert "multipliers" in compiled.executable.programs[0].source
