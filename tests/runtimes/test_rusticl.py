"""Mesa's rusticl, which many boards use, as a second OpenCL driver. Debian has it in mesa-opencl-icd."""

import ctypes.util
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.full
def test_all_of_check_passes_and_no_build_is_slow(tmp_path):
    if not (library := ctypes.util.find_library("RusticlOpenCL")):
        pytest.skip("rusticl is not installed")
    # The loader takes this driver alone, and the driver has no device unless it is asked for one.
    variables = {"OCL_ICD_VENDORS": library, "RUSTICL_ENABLE": "llvmpipe", "LP_CL": "1"}
    variables |= {name: str(tmp_path / name) for name in ("DEPTHWISE_CACHE_DIR", "MESA_SHADER_CACHE_DIR")}
    command = [sys.executable, Path(__file__).parents[1] / "support/timed_check.py", "opencl"]
    printed = subprocess.check_output(command, env=os.environ | variables, text=True, timeout=1800)
    print(printed)
    cases = [json.loads(line) for line in printed.splitlines()]
    assert len(cases) >= 50 and all("rusticl" in each["device"] for each in cases)
    assert not [each for each in cases if each["failure"] or each["seconds"] > 10]
