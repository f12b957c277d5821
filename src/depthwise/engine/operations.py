"""Compiles the kernels of a network's operators, through the same cache as the schedules' kernels."""

import functools
from dataclasses import replace
from typing import Any

from depthwise.engine import building
from depthwise.kernels.network.base import Operation
from depthwise.printers import print_kernel
from depthwise.runtimes import Runtime, forks
from depthwise.runtimes.base import Program
from depthwise.storage import blobs
from depthwise.storage.fingerprint import FINGERPRINT

_CACHED_KERNELS = 1024


@functools.lru_cache(maxsize=_CACHED_KERNELS)
def program(operation: Operation[Any], runtime: Runtime) -> Program:
    key = ("operation", FINGERPRINT, runtime.language, repr(operation)) if runtime.compiler and FINGERPRINT else None
    if key and (stored := blobs.get_object(key)):
        source, kernel = stored
        return building.program(source, kernel, runtime)
    with forks.guard:
        kernel = operation.build()
    source = print_kernel(kernel, runtime.language, runtime.target)
    if key:
        blobs.put_object(key, (source, replace(kernel, body=[])))
    return building.program(source, kernel, runtime)
