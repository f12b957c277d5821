import os
from pathlib import Path

import pytest
from simulator import SimulatedRuntime

from depthwise import runtimes

SIMULATED = "cuda:999"
# CI has no GPU, so only these must be present there.
REQUIRED_IN_CI = ("cpu", "opencl")


def pytest_addoption(parser):
    parser.addoption("--full", action="store_true", help="run every case rather than a seeded sample")


def require(backend):
    """The back end's name, if it has a device here."""
    reason = runtimes.missing_backends().get(backend)
    if reason and os.environ.get("CI") and backend in REQUIRED_IN_CI:
        pytest.fail(f"CI must have the {backend} back end: {reason}")
    if reason:
        pytest.skip(reason)
    return backend


@pytest.fixture(params=runtimes.BACKENDS)
def device(request):
    return require(request.param)


@pytest.fixture
def opencl():
    return require("opencl")


@pytest.fixture
def cuda():
    return require("cuda")


@pytest.fixture(scope="session")
def simulated():
    """The name of a GPU with tensor cores that is simulated in NumPy."""
    runtimes._by_name[SIMULATED] = SimulatedRuntime()
    return SIMULATED


@pytest.fixture
def data():
    folder = os.environ.get("DEPTHWISE_TEST_DATA")
    if not folder:
        pytest.skip("DEPTHWISE_TEST_DATA does not name the folder of public test data")
    return Path(folder)
