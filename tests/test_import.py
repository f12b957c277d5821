"""What importing the package does, and what happens without its extras."""

import re
from pathlib import Path

import pytest
from processes import run_python

import depthwise as dw
from depthwise import runtimes


def test_import_opens_no_device_and_the_cpu_needs_no_extra():
    code = """
        import sys
        import depthwise as dw
        def loaded():
            heavy = {"llvmlite", "pyopencl", "cuda", "torch", "onnx", "cupy", "jax", "ml_dtypes", "depthwise.graph"}
            return sorted(heavy & sys.modules.keys())
        print(loaded())
        dw.conv1d([[1.0]], [[1.0]])
        print(loaded())
    """
    assert run_python(code).splitlines() == ["[]", "['llvmlite']"]


@pytest.mark.parametrize(
    "start",
    [
        'plan = dw.plan((4, 2), [[1.0, 2.0]], layout="NLC", dtype="bfloat16", padding=1)',
        'import ml_dtypes, numpy; plan = dw.plan((4, 2), numpy.ones((1, 2), ml_dtypes.bfloat16), layout="NLC")',
    ],
)
def test_bfloat16_is_found_when_it_is_first_needed(start):
    assert run_python(f"import depthwise as dw; {start}; print(plan.dtype)") == "bfloat16"


@pytest.mark.parametrize(("extra", "module"), [("opencl", "pyopencl"), ("cuda", "cuda")])
def test_missing_extra_is_an_error_and_no_fallback(extra, module):
    code = f"""
        import sys
        sys.modules[{module!r}] = None
        import depthwise as dw
        assert {extra!r} not in [device.backend for device in dw.devices()]
        try:
            dw.conv1d([[1.0]], [[1.0]], device={extra!r})
        except dw.DeviceError as error:
            print(error)
    """
    assert f"pip install {module}" in run_python(code)


def test_missing_pytorch_says_how_to_get_it():
    code = """
        import sys
        sys.modules["torch"] = None
        try:
            import depthwise.torch
        except ImportError as error:
            print(error)
    """
    assert "pip install torch" in run_python(code)


def test_no_hint_installs_this_package_by_name():
    """It is on no index, so that would fetch nothing, or a stranger's package."""
    root = Path(__file__).parents[1]
    patterns = ("*.md", "docs/**/*.md", "src/**/*.py", "examples/**/*.py", "benchmarks/**/*.py")
    by_name = re.compile(r"""\binstall\s+(-\S+\s+)*["']?depthwise\b|\bdepthwise\[""")
    paths = [path for pattern in patterns for path in root.glob(pattern)]
    assert paths and not [path for path in paths if by_name.search(path.read_text("utf-8"))]


def test_each_device_is_found_by_its_name_and_by_itself():
    assert str(dw.devices()[0]) == "cpu"
    for device in dw.devices():
        assert runtimes.get(str(device)).device == runtimes.get(device).device == device
