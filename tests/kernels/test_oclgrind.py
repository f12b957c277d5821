"""OpenCL kernels under Oclgrind, which reports accesses out of bounds, races and uses of uninitialised values."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

FAULTY = """
import pyopencl as cl
device = next(p for p in cl.get_platforms() if "Oclgrind" in p.name).get_devices()[0]
context = cl.Context([device])
queue, source = cl.CommandQueue(context), "__kernel void k(__global int* a) {{ {} }}"
cl.Program(context, source).build().k(queue, (2,), (2,), cl.Buffer(context, cl.mem_flags.READ_WRITE, 8)).wait()
"""


@pytest.fixture
def grind(tool, tmp_path):
    """Runs Python with Oclgrind as an OpenCL driver, and gives its output and Oclgrind's complaints."""
    pytest.importorskip("pyopencl")
    # PyOpenCL's wheel has an ICD loader of its own, which the `oclgrind` wrapper's preloading would not reach.
    driver = next((Path(tool("oclgrind")).resolve().parent.parent / "lib").glob("**/liboclgrind-rt-icd.so"))
    (tmp_path / "oclgrind.icd").write_text(f"{driver}\n")
    log = tmp_path / "complaints"
    environment = os.environ | {
        "OCL_ICD_VENDORS": str(tmp_path),
        "PYOPENCL_NO_CACHE": "1",
        "OCLGRIND_LOG": str(log),
        "OCLGRIND_NUM_THREADS": "1",
        "OCLGRIND_DATA_RACES": "1",
        # The optimiser would remove uninitialised reads, and Oclgrind 21.10 misreads some of its output.
        "OCLGRIND_BUILD_OPTIONS": "-cl-opt-disable",
    }

    def run(*arguments, uninitialised=True):
        checks = environment | {"OCLGRIND_UNINITIALIZED": str(int(uninitialised))}
        done = subprocess.run([sys.executable, *arguments], env=checks, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr[-4000:]
        return done.stdout, log.read_text()

    return run


def _count(grind, *arguments, **checks):
    """How many kernels ran, all of them clean."""
    output, complaints = grind(
        Path(__file__).parents[1] / "support" / "oclgrind_sample.py", *map(str, arguments), **checks
    )
    assert not complaints, complaints[:4000]
    print(output)  # which -rP shows
    return int(output.split()[0])


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.full) for seed in range(1, 10))])
def test_every_schedule_is_clean(grind, seed):
    assert _count(grind, "schedules", seed) >= 10


@pytest.mark.full
@pytest.mark.parametrize("seed", range(10))
def test_every_schedule_of_volumes_is_clean(grind, seed):
    assert _count(grind, "volumes", seed) >= 7


@pytest.mark.full
@pytest.mark.parametrize("seed", range(30))
def test_every_candidate_is_clean(grind, seed):
    assert _count(grind, "layer", seed) > 1


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.full) for seed in range(1, 12))])
def test_a_networks_operators_are_clean(grind, seed):
    assert _count(grind, "network", seed) >= 18


def test_image_kernels_are_clean(grind):
    """Oclgrind takes every texel that was copied from a buffer for uninitialised, so that check is off."""
    assert _count(grind, "images", uninitialised=False) == 2


@pytest.mark.full
@pytest.mark.parametrize("seed", range(5))
def test_every_candidate_with_images_is_clean(grind, seed):
    assert _count(grind, "images", seed, uninitialised=False) > 0


@pytest.mark.parametrize(
    ("body", "complaint"),
    [
        ("a[get_global_id(0) + 1] = 1;", "Invalid write"),
        ("a[0] = get_global_id(0);", "data race"),
        ("__local int b[2]; a[get_global_id(0)] = b[get_global_id(0)];", "Uninitialized"),
    ],
)
def test_faults_would_be_seen(grind, body, complaint):
    assert complaint in grind("-c", FAULTY.format(body))[1]
