"""Prints the geometric means of `gpu_report.py`'s lines, or of `depthwise bench --json`, as a Markdown table."""

import json
import sys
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


def main():
    print("| layers | setting | vs fastest peer | 3×3 alone | worst layer | of floor, up to 7×7 |")
    print("|---" * 6 + "|")
    for run in (run for path in sys.argv[1:] for run in read(path)):
        settings, layers = run["settings"], run["layers"]
        compared = [layer for layer in layers if layer["speedup_over_fastest"]]
        worst = min(compared, key=lambda layer: layer["speedup_over_fastest"], default=None)
        threads = f", threads {settings['threads']}" if settings["device"] == "cpu" else ""
        cells = [
            run["network"] + ("" if all(layer["correct"] for layer in layers) else " (WRONG RESULTS)"),
            f"{settings['device']} {settings['dtype']} {settings['layout']}, batch {settings['batch']}{threads}",
            mean(layers, "speedup_over_fastest", "{:.2f}×"),
            mean([each for each in layers if each["filter"] == [3, 3]], "speedup_over_fastest", "{:.2f}×"),
            f"{worst['speedup_over_fastest']:.2f}× {worst['name']}" if worst else "-",
            mean([each for each in layers if max(each["filter"]) <= 7], "floor_share", "{:.1%}"),
        ]
        print(f"| {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
