"""Layers under `jax.jit` against XLA's own, forward and backward, and a training step of a Flax ConvNeXt-T.

    python benchmarks/jax_layers.py cuda [--parts small large convnext] [--batch 64] [--dtype bfloat16]

Times are by the clock. On a GPU each program runs its layer on several sets of arrays, which hides JAX's time for a
dispatch and empties the L2 cache. Nothing is compiled while a program is being timed. XLA is slow to tune layers with
large filters, so they come after the small ones. Its backward pass can take seconds on a GPU, and minutes on the CPU.
"""

import argparse
import functools
import math
import multiprocessing
import os
import re
import statistics
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor, wait

import jax
import jax.numpy as jnp
import numpy as np

import depthwise as dw
import depthwise.jax as dwj
from depthwise.bench import NETWORKS

CONVOLUTIONS = (jax.lax.conv_general_dilated, dwj.conv_general_dilated)
PASSES = ("forward", "backward")
ROTATED_BYTES = 200e6
# What only a first run does is lost in a run of this length.
SLOW_SECONDS = 5
# A container may count all its host's cores, and each process takes about half a gigabyte of the GPU's memory.
WORKERS = min(os.cpu_count(), 12)


def shapes(layer, batch):
    """Those of x, w and y. A 1-D layer has no rows."""
    first = int(layer.is_1d)
    x, y = (batch, *layer.size[first:], layer.channels), (batch, *layer.output_size[first:], layer.out_channels)
    return x, (*layer.filter[first:], 1, layer.out_channels), y


def cache_kernels(layer, dtype, device):
    """Leave a layer's kernels in the cache on disk. Python generates them, so this is work for another process."""
    x, w, y = (np.zeros(shape, jnp.dtype(dtype)) for shape in shapes(layer, 1))
    options = {name: pair[1] if layer.is_1d else pair for name, pair in layer.geometry.items()}
    options |= {"weight_layout": "hwio", "device": device}
    name = "conv1d" if layer.is_1d else "conv2d"
    getattr(dw, name)(x, w, **options)
    getattr(dw, f"{name}_weight_gradient")(x, y, w.shape, **options)
    if max(*layer.stride, layer.multiplier) > 1:  # otherwise it is a forward layer, and usually the same one
        getattr(dw, f"{name}_input_gradient")(y, w, x.shape, **options)


def layer_pass(layer, conv, name):
    """A function of a list of (x, w, y's gradient)."""
    first, axes = int(layer.is_1d), "L" if layer.is_1d else "HW"
    stride, padding, dilation = (each[first:] for each in (layer.stride, layer.padding, layer.dilation))
    numbers = (f"N{axes}C", f"{axes}IO", f"N{axes}C")

    def forward(x, w):
        return conv(x, w, stride, padding, None, dilation, numbers, layer.channels)

    if name == "forward":
        return lambda sets: [forward(x, w) for x, w, _ in sets]
    return lambda sets: [jax.vjp(forward, x, w)[1](grad) for x, w, grad in sets]


def noise(types):
    """Arrays of these types, with scattered values. This compiles much sooner than `jax.random` does."""
    leaves, structure = jax.tree.flatten(types)
    places = (jnp.arange(math.prod(each.shape)).reshape(each.shape) for each in leaves)
    values = (((at + seed) * 1103515245 >> 16) / 2**15 for seed, at in enumerate(places))
    return structure.unflatten([value.astype(each.dtype) for value, each in zip(values, leaves, strict=True)])


def compiled(function, *types):
    return jax.jit(function).lower(*types).compile()


def seconds(program, *arguments, budget=0.03):
    """The median time of a call and its result. A slow program is run only once or twice."""

    def timed(count):
        start = time.perf_counter()
        for _ in range(count):
            result = program(*arguments)
        jax.block_until_ready(result)
        return (time.perf_counter() - start) / count

    start = time.perf_counter()
    result = jax.block_until_ready(program(*arguments))
    if (first := time.perf_counter() - start) > SLOW_SECONDS:
        return first, result
    once = timed(1)
    return once if once > 4 * budget else statistics.median(timed(math.ceil(budget / once)) for _ in range(3)), result


def difference(theirs, ours):
    """The largest difference between two results, relative to the largest value, over their first and last parts."""
    worst = 0.0
    for pair in zip(jax.tree.leaves(theirs), jax.tree.leaves(ours), strict=True):
        a, b = (np.asarray(each)[[0, -1]].astype(np.float32) for each in pair)
        worst = np.maximum(worst, np.abs(a - b).max() / np.abs(a).max())
    return worst


class LayerRace:
    def __init__(self, layer, options, threads):
        arrays = tuple(jax.ShapeDtypeStruct(shape, jnp.dtype(options.dtype)) for shape in shapes(layer, options.batch))
        nbytes = sum(each.size * each.dtype.itemsize for each in arrays)
        self.name, self.sets = layer.name, min(math.ceil(ROTATED_BYTES / nbytes), options.most_sets)
        if options.device == "cpu":
            self.sets = 1
        types = [arrays] * self.sets
        self.futures = [threads.submit(compiled, functools.partial(noise, types))]
        for name in options.passes:
            self.futures += [threads.submit(compiled, layer_pass(layer, conv, name), types) for conv in CONVOLUTIONS]

    def run(self):
        """Print the layer's row, and return its speed-up in each pass."""
        make, *programs = (future.result() for future in self.futures)
        sets, row, ratios = make(), f"{self.name:<40}", []
        for pair in zip(programs[::2], programs[1::2], strict=True):
            (theirs, expected), (ours, got) = (seconds(program, sets) for program in pair)
            ratios.append(theirs / ours)
            row += f"{theirs / self.sets * 1e6:11.1f}{ours / self.sets * 1e6:9.1f}{ratios[-1]:8.2f}"
            row += f"{difference(expected[0], got[0]):8.0e}"
        print(row, flush=True)
        return ratios


def convnext(conv, dtype):
    import flax.linen as nn

    class ConvNext(nn.Module):
        @nn.compact
        def __call__(self, x):
            norm, dense = (functools.partial(kind, dtype=dtype) for kind in (nn.LayerNorm, nn.Dense))
            for stage, (depth, width) in enumerate(((3, 96), (3, 192), (9, 384), (3, 768))):
                if stage:
                    x = nn.Conv(width, (2, 2), 2, dtype=dtype)(norm()(x))
                else:
                    x = norm()(nn.Conv(width, (4, 4), 4, dtype=dtype)(x))
                for block in range(depth):
                    y = nn.Conv(width, (7, 7), feature_group_count=width, dtype=dtype, conv_general_dilated=conv)(x)
                    y = dense(width)(nn.gelu(dense(4 * width)(norm()(y))))
                    x += self.param(f"scale_{stage}_{block}", nn.initializers.ones, (width,)).astype(dtype) * y
            return dense(1000)(norm()(x.mean((1, 2))))

    return ConvNext()


def training_step(model):
    def loss(parameters, images, labels):
        logits = model.apply(parameters, images).astype(jnp.float32)
        return -jnp.take_along_axis(jax.nn.log_softmax(logits), labels[:, None], 1).mean()

    def step(parameters, images, labels):
        value, gradients = jax.value_and_grad(loss)(parameters, images, labels)
        return value, jax.tree.map(lambda weight, gradient: weight - 1e-3 * gradient, parameters, gradients)

    return step


class StepRace:
    def __init__(self, options, threads):
        self.name = "ConvNeXt-T step"
        random, batch = np.random.default_rng(0), options.step_batch
        models = [convnext(conv, jnp.dtype(options.dtype)) for conv in CONVOLUTIONS]
        images = jax.ShapeDtypeStruct((batch, 224, 224, 3), np.float32)
        types = jax.eval_shape(lambda images: models[0].init(jax.random.key(0), images), images), images
        self.labels = np.arange(batch, dtype=np.int32) % 1000
        self.futures = [threads.submit(compiled, training_step(model), *types, self.labels) for model in models]
        self.arrays = jax.tree.map(lambda each: (random.random(each.shape, np.float32) - 0.5) / 5, types)

    def run(self):
        arguments = jax.device_put((*self.arrays, self.labels))
        (theirs, expected), (ours, got) = (seconds(each.result(), *arguments, budget=0.15) for each in self.futures)
        print(
            f"{self.name} with SGD, batch {len(self.labels)}: XLA {theirs * 1e3:.1f} ms, ours {ours * 1e3:.1f} ms, "
            f"{theirs / ours:.2f}×; losses {expected[0]:.4f} and {got[0]:.4f}",
            flush=True,
        )


def attempt(race, failed):
    """Run a race. One that fails, as when XLA runs out of memory, does not cost the others their results."""
    try:
        return race.run()
    except Exception as error:
        print(f"{race.name} failed: {error!r}", flush=True)
        failed.append(race.name)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("device", choices=["cpu", "cuda"])
    parts = ["small", "large", "convnext"]
    parser.add_argument("--parts", nargs="+", choices=parts, default=parts, help="small filters are up to 7 taps wide")
    parser.add_argument("--passes", nargs="+", choices=PASSES, default=PASSES)
    parser.add_argument("--only", default="", help="a regular expression for the names of the layers to keep")
    parser.add_argument("--most-sets", type=int, default=16, help="fewer save time, but count against the faster side")
    parser.add_argument("--dtype", help="default: bfloat16, or float32 on the CPU")
    parser.add_argument("--batch", type=int, help="of the layers; default: 64, or 1 on the CPU")
    parser.add_argument("--step-batch", type=int, help="of ConvNeXt-T; default: 128, or 2 on the CPU")
    options = parser.parse_args()
    is_gpu = options.device == "cuda"
    options.dtype = options.dtype or ("bfloat16" if is_gpu else "float32")
    options.batch = options.batch or (64 if is_gpu else 1)
    options.step_batch = options.step_batch or (128 if is_gpu else 2)
    # The other processes need some of the GPU's memory too.
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    jax.config.update("jax_platforms", options.device)

    layers = {"small": [], "large": [], "convnext": NETWORKS["convnext"]}
    for layer in NETWORKS["suite"]:
        if re.search(options.only, layer.name):
            layers["small" if max(layer.filter) <= 7 else "large"].append(layer)
    layers = {part: layers[part] if part in options.parts else [] for part in parts}
    processes = ProcessPoolExecutor(WORKERS, mp_context=multiprocessing.get_context("spawn"))
    with processes, ThreadPoolExecutor(2 * WORKERS) as threads:
        distinct = dict.fromkeys(layer for part in parts for layer in layers[part])
        cached = {layer: processes.submit(cache_kernels, layer, options.dtype, options.device) for layer in distinct}
        print(f"{jax.devices()[0].device_kind}, JAX {jax.__version__}, {options.dtype} NHWC, batch {options.batch}")
        print(
            f"{'µs':<40}"
            + "".join(f"{name + ': XLA':>13}{'ours':>7}{'ratio':>8}{'error':>8}" for name in options.passes)
        )
        wait(cached.values())
        races = [functools.partial(LayerRace, layer) for layer in layers["small"] + layers["large"]]
        ratios, failed = [], []
        for make in races + [StepRace] * bool(layers["convnext"]):
            race = make(options, threads)
            wait(race.futures)
            ratios += filter(None, [attempt(race, failed)])
        for name, each in zip(options.passes, zip(*ratios, strict=True), strict=True) if ratios else ():
            mean = statistics.geometric_mean(each)
            print(f"{name}, {len(each)} layers: geometric mean {mean:.2f}×, worst {min(each):.2f}×", flush=True)
    if failed:
        raise SystemExit(f"The means leave out what failed: {', '.join(failed)}")


if __name__ == "__main__":
    main()
