import os
import shutil
import tempfile
from pathlib import Path

import pytest
from simulator import SimulatedRuntime

import depthwise as dw
from depthwise import runtimes
from depthwise.engine import compile, copies, specialize
from depthwise.selection import results

pytest.register_assert_rewrite("cases", "quantized_cases", "sweeps", "trials", "views")
# JAX would take three quarters of the GPU's memory in each worker.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

SIMULATED = "cuda:999"
# CI has no GPU, so only these must be present there.
REQUIRED_IN_CI = ("cpu", "opencl", "gles")


def pytest_addoption(parser):
    parser.addoption("--full", action="store_true", help="run every case rather than a seeded sample")


def pytest_configure(config):
    # The user's own cache is neither read nor written, by this process or its children.
    cache = tempfile.TemporaryDirectory(prefix="depthwise-tests-", ignore_cleanup_errors=True)
    os.environ["DEPTHWISE_CACHE_DIR"] = cache.name
    config.add_cleanup(cache.cleanup)
    config.addinivalue_line("markers", "full: outside the seeded sample, so run only with --full")


def pytest_collection_modifyitems(config, items):
    if not config.getoption("--full"):
        items[:] = [item for item in items if not item.get_closest_marker("full")]


def require(backend):
    """The back end's name, if it has a device here."""
    reason = runtimes.missing_backends().get(backend)
    if reason and os.environ.get("CI") and backend in REQUIRED_IN_CI:
        pytest.fail(f"CI must have the {backend} back end: {reason}")
    if reason:
        pytest.skip(reason)
    return backend


@pytest.fixture(autouse=True)
def default_thread_count():
    """The count belongs to the process, so one test's would otherwise reach the next."""
    yield
    dw.set_num_threads(None)


@pytest.fixture(autouse=True)
def no_sizes_met():
    """Otherwise earlier tests' sizes would decide whether this one's kernels are size-generic."""
    specialize.forget_sizes()


@pytest.fixture
def own_cache(tmp_path, monkeypatch):
    """An empty cache folder, and a process that remembers no kernels."""
    monkeypatch.setenv("DEPTHWISE_CACHE_DIR", str(tmp_path / "cache"))
    results.clear()
    compile.program.cache_clear()
    yield tmp_path / "cache"
    monkeypatch.setenv("DEPTHWISE_CACHE_DIR", str(tmp_path / "cache"))
    results.clear()


@pytest.fixture(params=runtimes.BACKENDS)
def device(request):
    """Each back end in turn. A test that parametrises it indirectly may also ask for "simulated"."""
    return request.getfixturevalue("simulated") if request.param == "simulated" else require(request.param)


@pytest.fixture
def opencl():
    return require("opencl")


@pytest.fixture
def gles():
    return require("gles")


@pytest.fixture
def cuda():
    return require("cuda")


@pytest.fixture(scope="session")
def simulated():
    """The name of a GPU with tensor cores that is simulated in NumPy."""
    runtimes._by_name[SIMULATED] = SimulatedRuntime()
    return SIMULATED


@pytest.fixture
def no_copies(monkeypatch):
    """Fails the test if a convolution moves or rearranges an array. `dw.to_device` cannot be used under it."""
    for name in ("copy", "upload"):
        monkeypatch.setattr(copies, name, lambda *arguments: pytest.fail("an array was copied"))


@pytest.fixture
def data():
    folder = os.environ.get("DEPTHWISE_TEST_DATA")
    if not folder:
        pytest.skip("DEPTHWISE_TEST_DATA does not name the folder of public test data")
    return Path(folder)


@pytest.fixture
def tool():
    """Finds a program. CI must have it, and elsewhere its absence skips the test."""

    def find(name):
        path = shutil.which(name)
        if not path:
            (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{name} is not installed")
        return path

    return find
