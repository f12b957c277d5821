"""Prints the geometric means of `gpu_report.py`'s lines, or of `depthwise bench --json`, as a Markdown table.

With --backward it takes the runs that timed gradients, and first prints each layer's microseconds.
"""

import argparse
import json
from statistics import geometric_mean


def read(path):
    with open(path) as file:
        text = file.read().strip()
    while text:
        run, end = json.JSONDecoder().raw_decode(text)
        text = text[end:].lstrip()
        yield run


def mean(layers, figure, form):
    values = [layer[figure] for layer in layers if layer[figure]]
    return form.format(geometric_mean(values)) if values else "-"


def worst(layers, figure):
    layer = min((layer for layer in layers if layer[figure]), key=lambda layer: layer[figure], default=None)
    return f"{layer[figure]:.2f}× {layer['name']}" if layer else "-"


def titles(run):
    settings = run["settings"]
    threads = f", threads {settings['threads']}" if settings["device"] == "cpu" else ""
    threads += ", unaligned" * settings.get("unaligned", False)
    return [
        run["network"] + ("" if all(layer["correct"] for layer in run["layers"]) else " (WRONG RESULTS)"),
        f"{settings['device']} {settings['dtype']} {settings['layout']}, batch {settings['batch']}{threads}",
    ]


def print_row(cells):
    print(f"| {' | '.join(cells)} |", flush=True)


def print_headings(*headings):
    print_row(headings)
    print("|---" * len(headings) + "|")


def print_backward_layers(run):
    print(f"\n{': '.join(titles(run))}\n")
    ours = ("input µs", "weight µs", "forward µs")
    print_headings("layer", *ours, "PyTorch: input", "weight", "forward", "backward", "speed-up", "of floor")
    times = ("input_gradient_us", "weight_gradient_us", "forward_us")
    for layer in run["layers"]:
        peer = layer["peers"].get("PyTorch", {})
        values = [*(layer[name] for name in times), *(peer.get(name) for name in (*times, "time_us"))]
        remark = "".join(f" (no {name}: {why})" for name, why in layer["absent"].items())
        cells = [
            f"{layer['name'] + (remark if layer['correct'] else ' (WRONG)'):28}",
            *(f"{value:8.1f}" if value else f"{'-':>8}" for value in values),
            mean([layer], "speedup_over_fastest", "{:6.2f}×"),
            mean([layer], "floor_share", "{:4.0%}"),
        ]
        print_row(cells)


def print_means(runs, is_backward):
    more = ("forward and backward", "worst layer") if is_backward else ()
    print_headings("layers", "setting", "vs fastest peer", "3×3 alone", "worst layer", "of floor, up to 7×7", *more)
    for run in runs:
        layers = run["layers"]
        cells = [
            *titles(run),
            mean(layers, "speedup_over_fastest", "{:.2f}×"),
            mean([each for each in layers if each["filter"] == [3, 3]], "speedup_over_fastest", "{:.2f}×"),
            worst(layers, "speedup_over_fastest"),
            mean([each for each in layers if max(each["filter"]) <= 7], "floor_share", "{:.1%}"),
        ]
        if is_backward:
            cells += [mean(layers, "forward_backward_speedup", "{:.2f}×"), worst(layers, "forward_backward_speedup")]
        print_row(cells)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("reports", nargs="+")
    parser.add_argument("--backward", action="store_true")
    parser.add_argument("--means-only", action="store_true")
    options = parser.parse_args()
    runs = [run for path in options.reports for run in read(path)]
    runs = [run for run in runs if run["settings"].get("backward", False) == options.backward]
    if not runs:
        parser.error(f"these reports have no {'backward' if options.backward else 'forward'} runs")
    if options.backward and not options.means_only:
        for run in runs:
            print_backward_layers(run)
        print()
    print_means(runs, options.backward)


if __name__ == "__main__":
    main()
