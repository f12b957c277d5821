"""`depthwise devices`."""

from rich.table import Table

import depthwise as dw
from depthwise import runtimes
from depthwise.cli import terminal


def devices() -> None:
    """List the devices, and say how to get each back end that is missing."""
    table = Table("device", "description", "types", box=None, pad_edge=False)
    for device in dw.devices():
        table.add_row(str(device), device.description, " ".join(device.dtypes))
    console = terminal.console()
    console.print(table)
    for backend, reason in runtimes.missing_backends().items():
        console.print(f"\n{backend} is missing: {reason}", soft_wrap=True)
