"""`dwj.conv_general_dilated` takes what `jax.lax`'s does, and gives the same."""

import inspect
import random
import re

import numpy as np
import pytest
from jax_cases import (
    NHWC,
    W,
    X,
    assert_all_ours,
    assert_same,
    by_definition,
    compiled,
    integers,
    jax,
    jnp,
    lax,
    layer,
    on_cpu,
    platform,  # noqa: F401
    with_gradients,
)

import depthwise as dw
import depthwise.jax as dwj
from depthwise.jax.calls import LARGEST_RANK

pytestmark = pytest.mark.usefixtures("platform")
ours, stock = dwj.conv_general_dilated, lax.conv_general_dilated
NLC, NCHW, FULL = ("NLC", "LIO", "NLC"), ("NCHW", "OIHW", "NCHW"), pytest.mark.full


def _case(name, *values, marks=()):
    return pytest.param(*values, id=name, marks=marks)


@pytest.mark.parametrize(
    ("x", "w", "options"),
    [
        _case("multiplier", (2, 3, 7, 6), (6, 1, 3, 2), ((2, 1), [(1, 0), (2, 3)], None, (1, 2), NCHW, 3)),
        _case(
            "3-D",
            (2, 4, 5, 4, 3),
            (3, 2, 3, 1, 3),
            ((2, 1, 1), [(1, 1), (0, 2), (1, 0)], None, None, ("NDHWC", "DHWIO", "NDHWC"), 3),
        ),
        _case("negative padding", (2, 12, 3), (2, 1, 3), ((2,), [(-2, -3)], None, None, NLC, 3)),
        _case("transposed", (2, 5, 3), (3, 1, 6), ((1,), [(4, -1)], (2,), None, NLC, 3)),
        _case("only padding", (2, 2, 3), (2, 1, 3), ((9,), [(4, 4)], None, None, NLC, 3), marks=FULL),
        _case("both strides", (2, 5, 3), (3, 1, 3), ((3,), [(1, 2)], (2,), (2,), NLC, 3), marks=FULL),
        _case("summed groups", (2, 5, 6), (3, 2, 3), ((1,), [(1, 1)], None, None, NLC, 3), marks=FULL),
        _case("batch groups", (3, 5, 2), (3, 2, 6), ((1,), [(1, 0)], None, None, NLC, 1, 3), marks=FULL),
        _case(
            "odd axes", (5, 3, 2, 4), (1, 2, 3, 3), ((1, 2), [(1, 1), (0, 1)], None, None, ("WCNH", "IHOW", "CHWN"), 3)
        ),
    ],
)
def test_results_and_gradients(x, w, options):
    functions = [with_gradients(lambda x, w, conv=conv: conv(x, w, *options)) for conv in (ours, by_definition)]
    assert_all_ours(*functions, integers(*x), integers(*w))


@FULL
@pytest.mark.parametrize("seed", range(60))
def test_random_convolutions(seed):
    draw = random.Random(seed)
    rank, groups = draw.randint(1, LARGEST_RANK), draw.randint(2, 3)
    inputs, outputs = draw.choice([(1, 1), (1, 1), (1, 2), (2, 1)])
    if draw.random() < 0.3:
        leading, counts = (groups * inputs, 2, groups * outputs, 2), (1, groups)
    else:
        leading, counts = (2, groups * inputs, groups * outputs, inputs), (groups, 1)
    specs = lax.ConvDimensionNumbers(*(tuple(draw.sample(range(rank + 2), rank + 2)) for _ in range(3)))
    strides, lhs_dilation, rhs_dilation = ([draw.choice([1, 1, 1, 2, 3]) for _ in range(rank)] for _ in range(3))
    size, taps = ([draw.randint(1, most) for _ in range(rank)] for most in (7, 3))
    padding = []
    for axis in range(rank):
        before, spare = (
            draw.randint(-2, 4),
            (size[axis] - 1) * lhs_dilation[axis] - (taps[axis] - 1) * rhs_dilation[axis],
        )
        padding.append((before, max(draw.randint(-2, 4), -spare - before)))
    x = integers(*leading[:2], *size).transpose(np.argsort(specs[0]))
    w = integers(*leading[2:], *taps).transpose(np.argsort(specs[1]))
    options = (strides, padding, lhs_dilation, rhs_dilation, specs, *counts)

    def differentiated(conv):
        first = with_gradients(lambda x, w: conv(x, w, *options))
        return first if seed % 4 else lambda x, w: jax.vjp(first, x, w)[1](jax.tree.map(jnp.sign, first(x, w)))

    assert_same(jax.jit(differentiated(ours))(x, w), on_cpu(differentiated(by_definition), x, w))


def test_the_signature_is_laxs():
    def parameters(function):
        return [(each.name, each.kind, each.default) for each in inspect.signature(function).parameters.values()]

    assert parameters(ours) == parameters(stock)


def test_outside_jit_and_with_any_sequences():
    numbers = lax.ConvDimensionNumbers(*map(list, lax.conv_dimension_numbers(X.shape, W.shape, NHWC)))
    expected = on_cpu(layer(stock), X, W)
    assert_same(ours(X, W, np.ones(2, int), [[1, 1], [1, 1]], [1, 1], None, numbers, np.int64(4)), expected)
    assert_same(layer(ours, padding="SAME_LOWER", precision="highest")(X, W), expected)
    with jax.disable_jit():
        assert_same(layer(ours)(X, W), expected)


@pytest.mark.parametrize(
    ("dtype", "preferred"),
    [("bfloat16", None), ("bfloat16", "float32"), _case("float16", "float16", None, marks=FULL), ("float64", None)],
)
def test_types(dtype, preferred):
    with jax.enable_x64(dtype == "float64"):
        # These values need all of float64's bits, and their sums more than bfloat16 has.
        x, w = (X + 2.0**-40 * np.float64(dtype == "float64")).astype(jnp.dtype(dtype)), W.astype(jnp.dtype(dtype))
        x = x * np.asarray(127 if preferred else 1, x.dtype)
        functions = [layer(conv, preferred_element_type=preferred) for conv in (ours, stock)]
        assert_all_ours(*(functions if preferred or dtype == "float64" else map(with_gradients, functions)), x, w)


def test_weak_types_stay_as_in_lax():
    x, w = jnp.full(X.shape, 1.0), jnp.full(W.shape, 2.0)
    for arguments in ((x, w), (x, W)):
        assert jax.typeof(layer(ours)(*arguments)) == jax.make_jaxpr(layer(stock))(*arguments).out_avals[0]


@pytest.mark.parametrize(
    ("x", "w", "groups", "dtype"),
    [
        _case("dense", (2, 5, 4), (3, 4, 2), 1, "float32"),
        _case("one input channel", (2, 5, 1), (3, 1, 8), 1, "float32"),
        _case("grouped", (2, 5, 4), (3, 2, 4), 2, "float32"),
        _case("complex", (2, 5, 4), (3, 1, 4), 4, "complex64"),
        _case("integers", (2, 5, 4), (3, 1, 4), 4, "int32"),
        _case("empty batch", (0, 5, 4), (3, 1, 4), 4, "float32"),
        _case("empty result", (2, 2, 4), (3, 1, 4), 4, "float32"),
        _case("too many axes", (1, *[2] * (LARGEST_RANK + 1), 4), (*[2] * (LARGEST_RANK + 1), 1, 4), 4, "float32"),
    ],
)
def test_the_rest_goes_to_lax(x, w, groups, dtype):
    spatial = "ABDE"[: len(x) - 2]
    options = ([1] * len(spatial), "VALID", None, None, (f"N{spatial}C", f"{spatial}IO", f"N{spatial}C"), groups)
    arrays = np.zeros(x, dtype), np.zeros(w, dtype)
    got, expected = (jax.make_jaxpr(lambda x, w, conv=conv: conv(x, w, *options))(*arrays) for conv in (ours, stock))
    assert got.out_avals == expected.out_avals
    assert "conv_general_dilated[" in str(got) and "depthwise_conv" not in str(got)


@pytest.mark.parametrize(("w", "padding"), [(W[..., :3], "SAME"), (W.astype("float16"), "SAME"), (W, "WIDE")])
def test_errors_are_laxs(w, padding):
    with pytest.raises(Exception) as expected:
        layer(stock, padding=padding)(X, w)
    with pytest.raises(expected.type, match=re.escape(str(expected.value).splitlines()[0])):
        layer(ours, padding=padding)(X, w)


@pytest.mark.parametrize(
    ("strides", "lhs_dilation", "rhs_dilation"),
    [((0, 1), None, None), ((1, 1), (1,), None), ((1, 1), (1, 1, 2), None), ((1, 1), None, (1,))],
    ids=str,
)
@pytest.mark.filterwarnings("ignore:divide by zero")
def test_errors_that_lax_finds_only_when_it_compiles(strides, lhs_dilation, rhs_dilation):
    for conv in (stock, ours):
        with pytest.raises(ValueError, match=r"expects (window to have positive stride|\w+-dilation factors)"):
            conv(X, W, strides, [(1, 1)] * 2, lhs_dilation, rhs_dilation, NHWC, 4)


def test_floats_are_refused_after_a_call_with_equal_integers():
    layer(ours, stride=1)(X, W)
    for conv in (stock, ours):
        with pytest.raises(TypeError, match="integer"):
            layer(conv, stride=1.0)(X, W)


@pytest.mark.parametrize("numbers", [NHWC, NCHW])
def test_no_image_is_copied_around_the_calls(numbers):
    x, w = (X, W) if numbers == NHWC else (X.transpose(0, 3, 1, 2), W.transpose(3, 2, 0, 1))

    def step(x, w, grad):
        y, backward = jax.vjp(lambda x, w: ours(x, w, (1, 1), "SAME", None, None, numbers, 4), x, w)
        return y, *backward(grad)

    text = jax.jit(step).lower(x, w, x).compile().as_text()
    images = re.findall(r"= f32\[([\d,]+)\]\S* ([\w-]+)\(", text)
    operations = {name for shape, name in images if np.prod([int(size) for size in shape.split(",")]) == X.size}
    assert operations <= {"parameter", "get-tuple-element", "bitcast"}
    assert text.count('custom_call_target="depthwise_conv"') == 3


def test_a_compiled_call_runs_no_python(monkeypatch):
    from depthwise.jax import handler

    program = jax.jit(layer(ours)).lower(X, W).compile()
    monkeypatch.delattr(handler, "_rebuild")
    assert_same(program(X, W), on_cpu(layer(stock), X, W))


def test_many_calls_in_a_row_on_new_buffers(platform):  # noqa: F811
    """On CUDA, XLA captures these in one graph, which it must update for each set of arrays."""

    def chain(conv):
        def run(x, w):
            for _ in range(4):
                _, x, grad_w = with_gradients(layer(conv))(jnp.sign(x), w)
            return x, grad_w

        return run

    options = {"xla_gpu_graph_min_graph_size": 1} if platform == "cuda" else None
    program, inputs = jax.jit(chain(ours), compiler_options=options), [integers(*X.shape, seed=i) for i in range(4)]
    results = [program(x, W) for x in inputs]
    expected = chain(stock)
    assert_same(results, [on_cpu(expected, x, W) for x in inputs])


def test_an_empty_mapped_axis():
    assert compiled(jax.vmap(layer(ours), (0, None)), np.zeros((0, *X.shape), "f"), W)[0].shape == (0, *X.shape)


def test_plain_functions_point_traced_arrays_here():
    with pytest.raises(dw.ArgumentTypeError, match=r"use depthwise\.jax"):
        jax.jit(dw.conv2d)(X, W[:, :, 0])
