"""What the tests of `depthwise.jax` share. Their data are small integers, so that every sum is exact."""

import itertools
import math

import numpy as np
import pytest

# JAX starts its threads only at its first computation. The tests that fork, or count threads, do so in interpreters of
# their own, which never import it.
jax = pytest.importorskip("jax")
jax.config.update("jax_num_cpu_devices", 4)
jnp, lax = jax.numpy, jax.lax
NHWC = ("NHWC", "HWIO", "NHWC")


@pytest.fixture(params=["cpu", "cuda"])
def platform(request):
    """Makes each platform in turn the default one."""
    if request.param == "cuda":
        request.getfixturevalue("cuda")
        if jax.default_backend() != "gpu":
            pytest.skip("this JAX was installed without CUDA")
    with jax.default_device(jax.devices(request.param)[0]):
        yield request.param


def integers(*shape, seed=0, dtype="float32"):
    return np.random.default_rng([seed, *shape]).integers(-2, 3, shape).astype(jnp.dtype(dtype))


# Most tests use these, so that they share their kernels.
X, W = integers(4, 6, 5, 4), integers(3, 3, 1, 4)


def layer(conv, stride=1, padding="SAME", **options):
    """A depthwise NHWC layer as a function of x and w."""
    return lambda x, w: conv(x, w, (stride, stride), padding, None, None, NHWC, x.shape[-1], **options)


def with_gradients(function):
    def all_three(x, w):
        y, backward = jax.vjp(function, x, w)
        return y, *backward(jnp.clip(y, -1, 1))

    return all_three


def by_definition(lhs, rhs, strides, padding, lhs_dilation, rhs_dilation, numbers, groups=1, batch_groups=1):
    """A convolution as a sum over its taps. XLA's own gives wrong gradients on the CPU for some negative padding."""
    specs = lax.conv_dimension_numbers(lhs.shape, rhs.shape, numbers)
    x, w, ones = lhs.transpose(specs[0]), rhs.transpose(specs[1]), (1,) * len(strides)
    edges = [(*pair, step - 1) for pair, step in zip(padding, lhs_dilation or ones, strict=True)]
    x = lax.pad(x, np.zeros((), x.dtype), [(0, 0, 0), (0, 0, 0), *edges])
    windows = []
    for tap in itertools.product(*map(range, w.shape[2:])):
        axes = zip(tap, w.shape[2:], rhs_dilation or ones, x.shape[2:], strict=True)
        starts, stops = zip(*((at * step, size - (taps - 1 - at) * step) for at, taps, step, size in axes), strict=True)
        windows.append(lax.slice(x, (0, 0, *starts), (*x.shape[:2], *stops), (1, 1, *strides)))
    x, size = jnp.stack(windows, 2), windows[0].shape[2:]
    if batch_groups > 1:
        x = x.reshape(batch_groups, -1, *x.shape[1:]).swapaxes(0, 1)
    # The pixels share one axis, since XLA's fused sums on the CPU can crash on arrays with many.
    x = x.reshape(len(x), groups * batch_groups, 1, -1, math.prod(size))
    w = w.reshape(groups * batch_groups, -1, x.shape[3], 1)
    return (x * w).sum(3).reshape(len(x), -1, *size).transpose(np.argsort(specs[2]))


def compiled(function, *arguments):
    """A function's results, and how many of our calls and of XLA's convolutions its program has."""
    lowered = jax.jit(function).lower(*arguments)
    text = lowered.as_text()
    return lowered.compile()(*arguments), text.count("@depthwise_conv("), text.count("stablehlo.convolution")


def on_cpu(function, *arguments):
    """A function's results on the CPU, since cuDNN may choose a method whose sums are not exact."""
    with jax.default_device(jax.devices("cpu")[0]):
        return jax.jit(function)(*arguments)


def assert_same(got, expected):
    assert jax.tree.structure(got) == jax.tree.structure(expected)
    for ours, theirs in zip(jax.tree.leaves(got), jax.tree.leaves(expected), strict=True):
        assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
        np.testing.assert_array_equal(np.asarray(ours, np.float64), np.asarray(theirs, np.float64))


def assert_all_ours(ours, theirs, *arguments):
    """One function must give the other's results, with no convolution left to XLA."""
    results, calls, convolutions = compiled(ours, *arguments)
    assert calls and not convolutions
    assert_same(results, on_cpu(theirs, *arguments))
