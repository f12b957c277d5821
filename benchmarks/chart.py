"""Draws each suite layer's speed-up over PyTorch at batch 64 from `gpu_report.py`'s lines. It needs Matplotlib.

python benchmarks/chart.py report.jsonl docs/h100.svg
"""

import sys

import matplotlib.pyplot as plt
from summary import read

MARKS = {
    ("float32", "NHWC"): ("o", "#1f5fa8"),
    ("float32", "NCHW"): ("s", "#74add1"),
    ("bfloat16", "NHWC"): ("o", "#c2491d"),
    ("bfloat16", "NCHW"): ("s", "#f4a259"),
}


def main():
    plt.rcParams.update({"font.size": 9, "svg.fonttype": "none", "svg.hashsalt": "depthwise"})
    figure, (speed, floor) = plt.subplots(1, 2, sharey=True, figsize=(9, 5.2), layout="constrained")
    for run in read(sys.argv[1]):
        settings, layers = run["settings"], run["layers"]
        if settings.get("backward"):
            continue
        key = settings["dtype"], settings["layout"]
        if (run["network"], settings["device"][:4], settings["batch"]) == ("suite", "cuda", 64) and key in MARKS:
            names, style = [layer["name"] for layer in layers], {"marker": MARKS[key][0], "color": MARKS[key][1]}
            speed.scatter([layer["speedup_over_fastest"] for layer in layers], names, 22, label=" ".join(key), **style)
            floor.scatter([100 * layer["floor_share"] for layer in layers], names, 22, **style)
    speed.set_xscale("log")
    speed.set_xticks([1, 2, 5, 10, 20, 50, 100], ["1×", "2×", "5×", "10×", "20×", "50×", "100×"])
    speed.axvline(1, color="gray", linewidth=1)
    speed.set_xlabel("speed-up over PyTorch")
    speed.invert_yaxis()
    speed.legend(loc="upper right")
    floor.set(xlabel="share of the floor, %", xlim=(0, 105))
    for axes in (speed, floor):
        axes.grid(color="#e4e4e4")
        axes.set_axisbelow(True)
    figure.suptitle("The suite on an H100, batch 64")
    figure.savefig(sys.argv[2], metadata={"Date": None, "Creator": None} if sys.argv[2].endswith("svg") else None)


if __name__ == "__main__":
    main()
