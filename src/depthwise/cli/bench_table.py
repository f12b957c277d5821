"""The benchmark's records as a table, with notes beneath it."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence

from rich import box
from rich.table import Table

import depthwise as dw
from depthwise.bench import Record, Settings, by_filter_size, geometric_means, models, peers, worst_layer
from depthwise.bench.records import SMALL_FILTER_TAPS
from depthwise.cli import terminal
from depthwise.dtypes import QUANTIZED

_GROUPS = {"small_filters": f"  up to {SMALL_FILTER_TAPS} taps, multiplier 1", "other_layers": "  the other layers"}


def show(
    what: str, device: dw.Device, settings: Settings, records: Sequence[Record], left_out: tuple[str, ...]
) -> None:
    console = terminal.console()
    is_3d = all(record.layer.is_3d for record in records)
    layout = settings.layout.replace("HW", "DHW") if is_3d else settings.layout
    how = f"{settings.dtype}, {layout}, batch {settings.batch}"
    if device.backend == "cpu":
        how += ", 1 thread" if settings.threads == 1 else f", {settings.threads} threads"
        how += ", unaligned inputs" * settings.unaligned
    if settings.backward:
        how += ", backward"
    console.print(f"{what} on {device} ({device.description})\n{how}\n", style="bold", soft_wrap=True)
    console.print(_backward_table(records) if settings.backward else _table(records, settings))
    console.print()
    for note in _notes(records, settings, left_out):
        console.print(note, style="dim", soft_wrap=True)


def _empty_table(headings: Iterable[str]) -> Table:
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True, padding=(0, 0, 0, 1))
    table.add_column("layer", overflow="fold")
    for heading in headings:
        # One word a line keeps the table narrow.
        table.add_column(heading.replace(" ", "\n"), justify="right", no_wrap=True)
    return table


def _table(records: Sequence[Record], settings: Settings) -> Table:
    means = geometric_means(records)
    compared = [name for name in peers.NAMES if name in means["speedup"]]
    headings = ["µs", "GB/s", "of floor", *(f"vs {name}" for name in compared)]
    if len(compared) > 1:
        headings.append("vs fastest")
    table = _empty_table(headings)

    def cells(figures: Mapping[str, float | None], speedups: Mapping[str, float]) -> list[str]:
        values = [
            _cell(figures["time_us"], "{:,.1f}"),
            _cell(figures["gb_per_s"], "{:,.1f}"),
            _cell(figures["floor_share"], "{:.0%}"),
            *(_cell(speedups.get(name), "{:.2f}×") for name in compared),
            _cell(figures["speedup_over_fastest"], "{:.2f}×"),
        ]
        return values[: len(headings)]

    for record in records:
        if record.measurement.correct:
            speedups = {name: peer.speedup for name, peer in record.measurement.peers.items()}
            table.add_row(record.layer.name, *cells(record.figures, speedups))
        else:
            table.add_row(record.layer.name, "WRONG", style="red")
    table.add_row("geometric mean", *cells(means, means["speedup"]), style="bold")
    if settings.dtype in QUANTIZED and len(groups := by_filter_size(records)) > 1:
        for name, group in groups.items():
            means = geometric_means(group)
            table.add_row(_GROUPS[name], *cells(means, means["speedup"]), style="bold")
    return table


def _backward_table(records: Sequence[Record]) -> Table:
    means = geometric_means(records)
    columns = [
        ("input µs", "input_gradient_us", "{:,.1f}"),
        ("weight µs", "weight_gradient_us", "{:,.1f}"),
        ("both µs", "time_us", "{:,.1f}"),
        ("of floor", "floor_share", "{:.0%}"),
        (f"vs {peers.PYTORCH}", "speedup_over_fastest", "{:.2f}×"),
        ("with forward µs", "forward_backward_us", "{:,.1f}"),
        (f"vs {peers.PYTORCH}", "forward_backward_speedup", "{:.2f}×"),
    ]
    columns = [column for column in columns if means["speedup"] or "speedup" not in column[1]]
    table = _empty_table(heading for heading, _, _ in columns)

    def cells(figures: Mapping[str, float | None]) -> list[str]:
        return [_cell(figures[name], pattern) for _, name, pattern in columns]

    for record in records:
        if record.measurement.correct:
            table.add_row(record.layer.name, *cells(record.figures))
        else:
            table.add_row(record.layer.name, "WRONG", style="red")
    table.add_row("geometric mean", *cells(means), style="bold")
    return table


def _cell(value: float | None, pattern: str) -> str:
    return "–" if value is None else pattern.format(value)


def _notes(records: Sequence[Record], settings: Settings, left_out: tuple[str, ...]) -> Iterator[str]:
    correct = sum(record.measurement.correct for record in records)
    yield f"{correct} of {len(records)} layers match the reference{' exactly' * (settings.dtype in QUANTIZED)}."
    yield "The floor is the least time that this device's copy and multiply-add rates allow."
    if settings.backward:
        for what, figure in (("backward", "speedup_over_fastest"), ("with forward", "forward_backward_speedup")):
            if worst := worst_layer(records, figure):
                yield f"The worst layer, {what}: {worst[0]}, at {worst[1]:.2f}×."
    if left_out:
        yield f"Layers left out: {models.count_reasons(left_out)}."
    has_onnx_runtime = any(peers.ONNX_RUNTIME in record.measurement.peers for record in records)
    if has_onnx_runtime and settings.layout == "NHWC" and settings.dtype not in QUANTIZED:
        yield f"{peers.ONNX_RUNTIME} was given NCHW data, its own layout."
    absences = Counter(absence for record in records for absence in record.measurement.absent.items())
    for (name, reason), count in absences.items():
        where = "" if count == len(records) else f" on {count} of {len(records)} layers"
        yield f"{name} is absent{where}: {reason}"
