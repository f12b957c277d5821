"""The benchmark's layers as kernel problems, for the sweeps and the fits."""

import functools
import math
import random
from dataclasses import replace
from itertools import chain
from typing import NamedTuple

import numpy as np

from depthwise import Activation, Quant, bench, dtypes
from depthwise.engine.specialize import any_size
from depthwise.kernels import Sizes
from depthwise.problem.backward import input_gradient
from depthwise.problem.folding import fold
from depthwise.problem.fused import Activate, ChannelStatistics, NormGradient, ScaleShift
from depthwise.problem.layer import UNIT_AXIS, Axis, Problem


def random_layer(seed):
    """A plausible layer of no network, so that the fits see more than the usual sizes."""
    choose = random.Random(seed).choice
    size = choose([5, 8, 10, 12, 16, 17, 20, 24, 32, 35, 40, 48, 64, 80, 96, 129, 160])
    channels = choose([c for c in (16, 36, 48, 72, 120, 200, 320, 480, 1152) if 3e4 < c * size**2 < 7e5] or [1152])
    taps, stride = choose([3, 3, 3, 5, 5, 7, 7, 9, 13]), choose([1, 1, 1, 2])
    dilation = choose([1, 1, 1, 2, 4]) if stride == 1 and taps < 7 else 1
    pads = (dilation * (taps // 2),) * 2
    layer = bench.Layer("", (size, size), channels, (taps, taps), (stride,) * 2, (dilation,) * 2, (pads, pads))
    return layer.named_by_shape("random")


def odd_layer(seed):
    """A layer with an odd size, channel count or filter, or a large one, or one in 1-D."""
    choose = random.Random(f"odd {seed}").choice
    taps = choose([(3, 3)] * 7 + [(5, 5)] * 3 + [(7, 7), (11, 11), (1, 4), (1, 7), (1, 15), (7, 1), (13, 1), (31, 5)])
    size = (1, choose([299, 1500, 4001])) if taps[0] == 1 else (n := choose([9, 13, 21, 27, 45, 61, 89, 131]), n + 2)
    channels = choose([c for c in (20, 44, 88, 128, 232, 256, 344, 512, 1392) if 2e4 < c * math.prod(size) < 2.5e6])
    stride = choose([1, 1, 1, 2]) if taps[0] == taps[1] else 1
    dilation = choose([1, 1, 1, 2, 3]) if stride == 1 and max(taps) < 6 else 1
    pads = tuple((dilation * (each // 2),) * 2 for each in taps)
    return bench.Layer("", size, channels, taps, (stride,) * 2, (dilation,) * 2, pads).named_by_shape("odd")


def held_out(fitted, count):
    """Random layers of other shapes than the fitted ones, to judge the fits on."""
    shapes = {replace(layer, name="") for layer in fitted}
    fresh = (layer for layer in map(random_layer, range(1000, 2000)) if replace(layer, name="") not in shapes)
    return list(dict.fromkeys(fresh))[:count]


NETWORKS = {**bench.NETWORKS, "random": [random_layer(seed) for seed in range(72)]}
NETWORKS["held_out"] = held_out(chain(*NETWORKS.values()), 32)
NETWORKS["held_out_2"] = held_out(chain(*NETWORKS.values()), 32)
NETWORKS["odd"] = list(dict.fromkeys(map(odd_layer, range(56))))
NETWORKS["held_out_odd"] = [
    layer for layer in dict.fromkeys(map(odd_layer, range(1000, 1030))) if layer not in NETWORKS["odd"]
]
LAYERS = {layer.name: layer for network in NETWORKS.values() for layer in network}


@functools.cache
def folded(problem):
    """Random 8-bit weights: symmetric for int8, and with a zero point for uint8, as TFLite's models have them."""
    is_signed, (least, greatest) = problem.dtype == "int8", dtypes.limits(problem.dtype)
    shape = (problem.depth.taps * problem.rows.taps, problem.cols.taps, problem.filters)
    w = np.random.default_rng(0).integers(least + 1, greatest, shape)
    quant = Quant((1, least), (1 / (200 * problem.taps**0.5), 0 if is_signed else 117), (1, least))
    return fold(replace(problem, weight_dtype=problem.dtype, scaling=None), quant, w, None)


def _block(before, after):
    """The two passes of a layer between two batch norms, with these activations after them."""
    prologue = (ScaleShift(), Activate(Activation(before)))
    backward = {"computes": "both_gradients", "grad_prologue": (NormGradient(Activation(after)),)}
    return {
        f"{before}_forward": {"prologue": prologue, "epilogue": (ChannelStatistics(),)},
        f"{before}_backward": {"prologue": prologue, **backward},
    }


FUSED = _block("relu6", "relu6") | _block("silu", "identity")
ROLES = ["forward", "input", "weights", "generic", "both", *FUSED]


class Case(NamedTuple):
    layer: str
    dtype: str
    layout: str
    weight_order: str
    batch: int
    role: str = "forward"  # or the gradient of the "input", of the "weights" or "both"; "generic"; or one of FUSED

    @property
    def problem(self):
        layer = LAYERS[self.layer]
        depth, rows, cols = (UNIT_AXIS, *layer.axes)[-3:]
        if layer.is_1d:
            rows, cols = Axis(1, 1), replace(cols, size=None, outputs=None)
        forward = Problem(
            self.layout,
            self.dtype,
            layer.channels,
            layer.multiplier,
            rows,
            cols,
            self.dtype,
            self.weight_order,
            depth=depth,
        )
        if self.dtype in dtypes.QUANTIZED:
            return folded(forward).problem
        if self.role == "generic" and not layer.is_1d:
            depth = any_size(depth, depth.outputs) if layer.is_3d else depth
            return replace(forward, depth=depth, rows=any_size(rows, rows.outputs), cols=any_size(cols, cols.outputs))
        if self.role == "input":
            return input_gradient(forward)
        if self.role == "both":
            return replace(forward, computes="both_gradients")
        if self.role in FUSED:  # as under autocast
            return replace(forward, weight_dtype="float32", may_round_weights=forward.itemsize == 2, **FUSED[self.role])
        return replace(forward, computes="weight_gradient" if self.role == "weights" else "output")

    @property
    def sizes(self):
        layer = LAYERS[self.layer]
        size, out_size = layer.size, layer.output_size
        images = layer.channels * math.prod(size), layer.out_channels * math.prod(out_size)
        sizes = Sizes(self.batch, *images, *size[-2:], *out_size[-2:], *size[:-2], *out_size[:-2])
        return sizes.transposed() if self.role == "input" else sizes
