"""`depthwise check`."""

import math

import typer

from depthwise import runtimes
from depthwise.cli import conformance, options, terminal
from depthwise.dtypes import QUANTIZED
from depthwise.errors import DeviceError


def check(device: options.Device = "cpu") -> None:
    """Compare a sample of layers on a device with the reference."""
    found = runtimes.get(device).device
    cases = conformance.sample(str(found), found.dtypes)
    with terminal.progress(cases, str) as pending:
        failures = [f"{case}: {failure}" for case in pending if (failure := _failure(case))]
    console = terminal.console()
    for failure in failures:
        console.print(f"FAILED {failure}", style="red", soft_wrap=True)
    passed = len(cases) - len(failures)
    console.print(f"{found} ({found.description}): {passed} of {len(cases)} cases match the reference")
    if failures:
        raise typer.Exit(1)


def _failure(case: conformance.Case) -> str | None:
    try:
        ratio = conformance.error_ratio(case)
    except DeviceError as error:
        return str(error)
    if case.settings.dtype in QUANTIZED:
        return "some outputs differ from the reference's" if ratio else None
    if math.isinf(ratio):
        return "some outputs were not written, or are not finite"
    return None if ratio <= 1 else f"the error is {ratio:.3g} times what rounding explains"
