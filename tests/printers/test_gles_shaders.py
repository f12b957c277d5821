"""Shaders against Khronos's reference compiler, which is stricter than Mesa's. No device is needed."""

import os
import random
import re
import shutil
import subprocess
from dataclasses import replace

import pytest
import trials
from cases import Case
from graph_cases import GraphCase, named
from isolated_runs import kernels_of

from depthwise import activation
from depthwise.kernels.common import partial_sums, probes
from depthwise.kernels.gpu import strided_copy
from depthwise.printers import print_kernel
from depthwise.problem.fused import chain_of
from depthwise.problem.layer import Scaling
from depthwise.selection import heuristics

TARGET = trials.TARGETS["gles"]


@pytest.fixture
def validate(tmp_path):
    if not shutil.which("glslangValidator"):
        (pytest.fail if os.environ.get("CI") else pytest.skip)("glslangValidator is not installed")

    def run(kernels):
        paths = []
        for number, kernel in enumerate(kernels):
            source = print_kernel(kernel, "glsl", TARGET)
            assert source.startswith("#version 310 es\n") and source.isascii() and "#extension" not in source
            assert len(re.findall(r"binding = \d", source)) <= 4
            assert kernel.group_size <= 128 and kernel.shared_bytes <= 16384
            paths.append(tmp_path / f"{number}.comp")
            paths[-1].write_text(source)
        done = subprocess.run(["glslangValidator", *paths], capture_output=True, text=True)
        assert paths and done.returncode == 0 and "WARNING" not in done.stdout, done.stdout

    return run


@pytest.mark.parametrize("job", trials.JOBS)
@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.full) for seed in range(1, 8))])
def test_every_schedule(validate, job, seed):
    rng, kernels = random.Random(f"{job} {seed}"), []
    for name in trials.schedules(TARGET, job):
        cases = trials.cases_for(name, "plain", TARGET, rng, job, has_float64=False)
        for _, case in zip(range(3), cases, strict=False):
            kernels.append(rng.choice(trials.offered(trials.layer_of(case, job).problem, TARGET, name)).build())
    validate(kernels)


def test_every_activation(validate):
    problem = trials.layer_of(Case((1, 1), 1)).problem
    needed = {"bounded_relu": {"upper": 2.5}, "clamp": {"lower": -1.0}}
    each = [activation.Activation(name, **needed.get(name, {})) for name in activation.PARAMETERS]
    validate(heuristics.choose(replace(problem, epilogue=chain_of(one)), TARGET).build() for one in each)


@pytest.mark.parametrize("layout", ["NHWC", "NCHW", "NCL"])
def test_every_requantization(validate, layout):
    kernels = []
    for method, dtype, channels in (("float", "int8", 8), ("narrow", "uint8", 6), ("wide", "int8", 3)):
        problem = trials.layer_of(Case((4, 8), channels, layout=layout)).problem
        scaling = Scaling(3, 5, 0, 100, method, has_large_ratio=method == "wide", has_lookup=method == "narrow")
        problem = replace(problem, dtype=dtype, weight_dtype="int8", bias_dtype="int32", scaling=scaling)
        kernels.append(heuristics.choose(problem, TARGET).build())
    validate(kernels)


def test_kernels_that_are_not_convolutions(validate):
    copies = [strided_copy.StridedCopy(TARGET, itemsize).build() for itemsize in (1, 2, 4)]
    sums = [partial_sums.PartialSums(TARGET, dtype, dtype).build() for dtype in ("float32", "float16", "bfloat16")]
    validate([*copies, *sums, probes.CopyProbe(TARGET).build(), probes.MultiplyAddProbe(TARGET, "float32").build()])


def test_network_operators(validate):
    graphs = [GraphCase(*entry).graph for entry in named(1).values()]
    validate([kernel for graph in graphs for kernel in kernels_of(graph, graph.input_shapes, TARGET)])
