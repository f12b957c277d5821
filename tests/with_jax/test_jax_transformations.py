"""JAX's transformations, and `dwj.convert`, in any order."""

import functools
import runpy
from pathlib import Path

import numpy as np
import pytest
from jax_cases import (
    NHWC,
    W,
    X,
    assert_all_ours,
    assert_same,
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

pytestmark = pytest.mark.usefixtures("platform")
ours, stock = layer(dwj.conv_general_dilated), layer(lax.conv_general_dilated)


def _gradient(f, argnums=(0, 1)):
    return jax.grad(lambda x, w: (f(x, w) ** 2).sum() / 2, argnums)


def _two(array):
    return jnp.stack([array, 1 - array])


TRANSFORMATIONS = {
    "grad": _gradient,
    "jvp": lambda f: lambda x, w: jax.jvp(f, (x, w), (1 - x, -w)),
    "transpose": lambda f: lambda x, w: jax.linear_transpose(lambda x: f(x, w), x)(x),
    "jvp of grad": lambda f: lambda x, w: jax.jvp(_gradient(f), (x, w), (1 - x, -w)),
    "grad of grad": lambda f: lambda x, w: jax.vjp(_gradient(f), x, w)[1]((x, w)),
    "vmap of x": lambda f: lambda x, w: jax.vmap(f, (1, None), 2)(x.reshape(2, 2, 6, 5, 4), w),
    "vmap of both": lambda f: lambda x, w: jax.vmap(f)(_two(x), _two(w)),
    "vmap of grad": lambda f: lambda x, w: jax.vmap(_gradient(f), (0, None))(_two(x), w),
    "full: vmap of w": lambda f: lambda x, w: jax.vmap(f, (None, 0))(x, _two(w)),
    "full: grad of vmap": lambda f: lambda x, w: _gradient(jax.vmap(f))(_two(x), _two(w)),
    "full: vmap of vmap": lambda f: lambda x, w: jax.vmap(jax.vmap(f, (0, None)), (None, 0))(_two(x), _two(w)),
    "full: hessian": lambda f: lambda x, w: jax.hessian(lambda w: (f(x, w) ** 2).sum())(w),
    "full: jacobian": lambda f: lambda x, w: jax.jacrev(lambda w: f(x, w).sum((0, 1, 2)))(w),
    "full: third": lambda f: lambda x, w: jax.vjp(lambda *a: jax.vjp(_gradient(f), *a)[1]((x, w)), x, w)[1]((x, w)),
}


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.full] * name.startswith("full")) for name in TRANSFORMATIONS]
)
def test_transformations(name):
    assert_all_ours(TRANSFORMATIONS[name](ours), TRANSFORMATIONS[name](stock), X, W)


def test_transformations_outside_jit():
    assert_same(_gradient(ours)(X, W), on_cpu(_gradient(stock), X, W))
    halves = X.reshape(2, 2, 6, 5, 4)
    assert_same(jax.vmap(ours, (0, None))(halves, W), on_cpu(stock, X, W).reshape(halves.shape))


@jax.custom_jvp
def _with_jvp(x, w):
    return stock(x, w)


_with_jvp.defjvp(lambda primals, tangents: (stock(*primals), 3 * stock(tangents[0], primals[1])))


@jax.custom_vjp
def _with_vjp(x, w):
    return stock(x, w)


_with_vjp.defvjp(lambda x, w: (stock(x, w), w), lambda w, grad: (5 * stock(grad, w), None))

NESTED = {
    "jit": jax.jit(stock),
    "remat": jax.checkpoint(lambda x, w: jax.nn.relu(stock(x, w)) * x),
    "scan": lambda x, w: lax.scan(lambda x, w: (jax.jit(stock)(x, w), None), x, _two(w))[0],
    "cond": lambda x, w: lax.cond(x.sum() > 0, stock, lambda x, w: -stock(x, w), x, w),
    "custom_jvp": _with_jvp,
    "custom_vjp": _with_vjp,
    "linear_call": lambda x, w: jax.custom_derivatives.linear_call(
        lambda w, x: stock(x, w), lambda w, grad: 7 * stock(grad, w), lax.stop_gradient(w), x
    ),
}


@pytest.mark.parametrize("name", NESTED)
def test_convert_reaches_nested_functions_and_their_derivatives(name):
    function = NESTED[name]
    assert_all_ours(dwj.convert(function), function, X, W)
    assert_all_ours(with_gradients(dwj.convert(function)), with_gradients(function), X, W)
    assert "depthwise_conv" not in str(jax.make_jaxpr(function)(X, W))


def test_convert_reaches_a_loop():
    def function(x, w):
        return lax.while_loop(lambda state: state[0] < 2, lambda state: (state[0] + 1, stock(state[1], w)), (0, x))

    assert_all_ours(dwj.convert(function), function, X, W)


def test_convert_reaches_a_custom_vmap_rule():
    function = jax.custom_batching.custom_vmap(stock)
    function.def_vmap(lambda size, _, x, w: (2 * stock(x.reshape(X.shape), w).reshape(x.shape), True))
    mapped = (jax.vmap(each, (0, None)) for each in (dwj.convert(function), function))
    assert_all_ours(*mapped, X.reshape(2, 2, 6, 5, 4), W)


def test_convert_reaches_the_function_that_remat_runs_in_place_of_a_forward_rule():
    function = jax.custom_vjp(stock)
    function.defvjp(lambda x, w: (stock(x, w), (x, w)), lambda kept, grad: kept, optimize_remat=True)
    function = jax.checkpoint(function)
    assert_all_ours(with_gradients(dwj.convert(function)), with_gradients(function), X, W)


def test_float64_that_is_enabled_inside_a_function():
    def function(conv):
        def precise(x, w):
            with jax.enable_x64(True):
                x, w = x.astype("float64"), w.astype("float64")
                return ((conv(x + 2**-30, w) - conv(x, w)) * 2**30).astype("float32")

        return precise

    assert_all_ours(function(ours), function(stock), X, W)


def test_convert_goes_outside_transformations_that_know_only_jaxs_primitives():
    from jax.experimental import checkify
    from jax.experimental.jet import jet

    def series(x, w):
        return jax.tree.map(jnp.round, jet(stock, (x, w), ((x,), (w,))))  # its factorials are inexact

    assert_all_ours(dwj.convert(series), series, X, W)
    checked = dwj.convert(checkify.checkify(stock, errors=checkify.nan_checks))
    assert "nan generated" in checked(np.full_like(X, np.inf), 0 * W)[0].get()


def test_lowering_for_a_platform_that_the_machine_lacks():
    if jax.default_backend() == "gpu":
        pytest.skip("this machine has CUDA")
    assert "stablehlo.convolution" in jax.jit(ours).trace(X, W).lower(lowering_platforms=("cuda",)).as_text()


def test_convert_reaches_gradients_that_were_taken_before():
    function = _gradient(layer(lax.conv_general_dilated, stride=2))
    assert_all_ours(dwj.convert(function), function, X, W)


def test_convert_leaves_other_convolutions():
    def function(x, w):
        return lax.conv_general_dilated(stock(x, w), integers(1, 1, 4, 2), (1, 1), "SAME", dimension_numbers=NHWC)

    result, *counts = compiled(dwj.convert(dwj.convert(function)), X, W)
    assert counts == [1, 1]
    assert_same(result, on_cpu(function, X, W))


def test_convert_passes_any_arguments_and_results():
    def model(x, mode, *, weights, function=None):
        """It has a docstring."""
        return {
            "y": stock(x, weights["w"]) if mode == "on" else x,
            "mode": mode,
            "count": 3,
            "none": function,
            "one": jnp.asarray(1.0),
        }

    converted = dwj.convert(model)
    with jax.check_tracer_leaks():
        result = converted(jnp.asarray(X), "on", weights={"w": W}, function=None)
    one = result.pop("one")
    assert isinstance(one, jax.Array) and jax.typeof(one) == jax.typeof(jnp.asarray(1.0))
    assert_same(result.pop("y"), on_cpu(stock, X, W))
    assert result == {"mode": "on", "count": 3, "none": None} and type(result["count"]) is int
    assert (converted.__name__, converted.__doc__) == (model.__name__, model.__doc__)
    with pytest.raises(dw.ArgumentTypeError, match="function is 3"):
        dwj.convert(3)


def test_a_converted_function_can_be_sent_to_another_process():
    cloudpickle = pytest.importorskip("cloudpickle")
    converted = dwj.convert(lambda x, w: lax.conv_general_dilated(x, w, (1, 1), "SAME", None, None, NHWC, 4))
    dwj.convert(jax.jit(stock))(X, W)  # which fills the cache of rewritten jaxprs
    assert_all_ours(cloudpickle.loads(cloudpickle.dumps(converted)), stock, X, W)


def test_a_converted_jitted_function_is_compiled_once(monkeypatch):
    from depthwise.jax import handler

    converted = dwj.convert(jax.jit(lambda x, w: jax.nn.relu(stock(x, w))))
    first = converted(X, W)
    monkeypatch.delattr(handler, "ffi_call")
    assert_same(converted(X, W), first)


def test_an_exported_program_needs_nothing_of_ours():
    exported = jax.export.export(jax.jit(with_gradients(ours)), platforms=["cpu", "cuda", "tpu"])(X, W)
    assert "@depthwise_conv" not in exported.mlir_module()
    assert_same(on_cpu(exported.call, X, W), on_cpu(with_gradients(stock), X, W))
    any_batch = jax.ShapeDtypeStruct((*jax.export.symbolic_shape("n"), *X.shape[1:]), X.dtype)
    assert_same(
        on_cpu(jax.export.export(jax.jit(ours), platforms=["cpu"])(any_batch, W).call, X, W), on_cpu(stock, X, W)
    )


@pytest.mark.full
def test_flax():
    linen, nnx = pytest.importorskip("flax.linen"), pytest.importorskip("flax.nnx")
    hook, parameters = {"conv_general_dilated": dwj.conv_general_dilated}, {"params": {"kernel": W}}
    make = functools.partial(linen.Conv, 4, (3, 3), feature_group_count=4, use_bias=False)
    assert_all_ours(make(**hook).apply, make().apply, parameters, X)
    assert_all_ours(dwj.convert(make().apply), make().apply, parameters, X)
    module = nnx.Conv(4, 4, (3, 3), feature_group_count=4, use_bias=False, rngs=nnx.Rngs(0), **hook)
    module.kernel[...] = jnp.asarray(W)
    assert_all_ours(lambda x: module(x), lambda x: stock(x, W), X)


@pytest.mark.full
def test_equinox():
    equinox = pytest.importorskip("equinox")
    model = equinox.nn.Conv2d(4, 4, 3, padding=1, groups=4, use_bias=False, key=jax.random.key(0))
    model = equinox.tree_at(lambda model: model.weight, model, jnp.asarray(W.transpose(3, 2, 0, 1)))

    def loss(model, x):
        return (jax.vmap(model)(x) ** 2).sum()

    gradients = [functools.partial(equinox.filter_grad(each)) for each in (dwj.convert(loss), loss)]
    model = jax.tree.map(np.asarray, model)
    assert_all_ours(*gradients, model, X.transpose(0, 3, 1, 2))


@pytest.mark.full
def test_keras(monkeypatch):
    monkeypatch.setenv("KERAS_BACKEND", "jax")
    module = pytest.importorskip("keras").layers.DepthwiseConv2D(3, padding="same", use_bias=False)
    module.build(X.shape)

    def apply(x, w):
        return module.stateless_call([w], [], x)[0]

    assert_all_ours(with_gradients(dwj.convert(apply)), with_gradients(apply), X, W.reshape(3, 3, 4, 1))


@pytest.mark.full
def test_the_example_learns():
    assert runpy.run_path(str(Path(__file__).parents[2] / "examples" / "train_jax.py"))["main"]() > 0.9
