"""Arrays on several CPU devices stay where they are."""

import re

import numpy as np
import pytest
from jax_cases import W, X, assert_same, integers, jax, lax, layer, on_cpu, with_gradients

import depthwise as dw
import depthwise.jax as dwj

ours, stock = dwj.conv_general_dilated, lax.conv_general_dilated
P, AxisType = jax.sharding.PartitionSpec, jax.sharding.AxisType
BOTH = (P("a", None, None, "b"), P(None, None, None, "b"))


def _mesh(*types):
    return jax.make_mesh((2, 2), ("a", "b"), types or (AxisType.Auto,) * 2, devices=jax.devices("cpu")[:4])


def _placed(mesh, specs, w=W):
    return [jax.device_put(each, jax.NamedSharding(mesh, spec)) for each, spec in zip((X, w), specs, strict=True)]


def _run(function, *arguments):
    """The results, and the kinds of collectives that gave them."""
    program = jax.jit(function).lower(*arguments).compile()
    text = program.as_text()
    assert 'custom_call_target="depthwise_conv"' in text and " convolution(" not in text
    return program(*arguments), set(re.findall(r" (all-gather|all-reduce|all-to-all|collective-permute)", text))


@pytest.mark.parametrize(
    ("specs", "w", "stride", "collectives"),
    [
        pytest.param((P(("a", "b")), P()), W, 1, {"all-reduce"}, id="batch"),
        pytest.param((P(None, None, None, "b"), BOTH[1]), W, 1, set(), id="channels"),
        pytest.param(BOTH, integers(3, 3, 1, 8), 2, {"all-reduce"}, id="both, with a multiplier"),
    ],
)
def test_no_gathering_forward_or_backward(specs, w, stride, collectives):
    x, placed_w = _placed(_mesh(), specs, w)
    results, found = _run(with_gradients(layer(ours, stride)), x, placed_w)
    assert found == collectives
    assert all(
        got.sharding.is_equivalent_to(like.sharding, 4) for got, like in zip(results, (x, x, placed_w), strict=True)
    )
    assert_same(results, on_cpu(with_gradients(layer(stock, stride)), X, w))


def test_outside_jit():
    x, w = _placed(_mesh(), BOTH)
    y = layer(ours)(x, w)
    assert y.sharding.is_equivalent_to(x.sharding, 4)
    assert_same(y, on_cpu(layer(stock), X, W))


@pytest.mark.parametrize("specs", [(P("a"), P()), BOTH], ids=["batch", "both"])
def test_explicit_shardings(specs):
    mesh = _mesh(AxisType.Explicit, AxisType.Explicit)
    with jax.set_mesh(mesh):
        x, w = _placed(mesh, specs)
        results, found = _run(with_gradients(layer(ours, out_sharding=specs[0] if specs == BOTH else None)), x, w)
    assert found == {"all-reduce"}
    assert [jax.typeof(each) for each in results] == [jax.typeof(each) for each in (x, x, w)]
    assert_same(results, on_cpu(with_gradients(layer(stock)), X, W))


@pytest.mark.full
def test_second_derivatives_with_explicit_shardings():
    def function(conv):
        return lambda x, w: jax.vjp(with_gradients(layer(conv)), x, w)[1]((x, x, w))

    mesh = _mesh(AxisType.Explicit, AxisType.Explicit)
    with jax.set_mesh(mesh):
        results, found = _run(function(ours), *_placed(mesh, (P("a"), P())))
    assert found == {"all-reduce"}
    assert_same(results, on_cpu(function(stock), X, W))


def test_shard_map_under_convert():
    mesh = _mesh()
    function = dwj.convert(jax.shard_map(layer(stock), mesh=mesh, in_specs=BOTH, out_specs=BOTH[0]))
    results, found = _run(with_gradients(function), *_placed(mesh, BOTH))
    assert found == {"all-reduce"}
    assert_same(results, on_cpu(with_gradients(layer(stock)), X, W))


def test_shard_map_over_some_axes():
    mesh = _mesh()
    function = jax.shard_map(layer(ours), mesh=mesh, in_specs=(P("a"), P()), out_specs=P("a"), axis_names={"a"})
    assert_same(jax.jit(with_gradients(function))(*_placed(mesh, BOTH)), on_cpu(with_gradients(layer(stock)), X, W))


def test_shard_map_whose_automatic_axis_has_one_device():
    mesh = jax.make_mesh((4, 1), ("a", "b"), (AxisType.Auto,) * 2, devices=jax.devices("cpu")[:4])
    function = jax.shard_map(layer(ours), mesh=mesh, in_specs=(P("a"), P()), out_specs=P("a"), axis_names={"a"})
    assert_same(_run(with_gradients(function), *_placed(mesh, BOTH))[0], on_cpu(with_gradients(layer(stock)), X, W))


@pytest.mark.parametrize("specs", [(P("b"), P()), (P("b", None, None, "a"), P(None, None, None, "a"))], ids=str)
def test_a_mesh_whose_devices_and_axes_are_out_of_order(specs):
    mesh = jax.sharding.Mesh(np.array(jax.devices("cpu"))[[[2, 0], [3, 1]]], ("a", "b"))
    results, found = _run(with_gradients(layer(ours)), *_placed(mesh, specs))
    assert found == {"all-reduce"}
    assert_same(results, on_cpu(with_gradients(layer(stock)), X, W))


def test_weights_that_are_sharded_over_the_batchs_axis():
    results, _ = _run(with_gradients(layer(ours)), *_placed(_mesh(), (P("b"), BOTH[1])))
    assert_same(results, on_cpu(with_gradients(layer(stock)), X, W))


def test_a_batch_that_is_sharded_over_part_of_a_mesh_axis():
    def function(conv):
        return with_gradients(lambda x, w: layer(conv)(x.reshape(2, 12, 5, 4), w))

    placed = _placed(jax.sharding.Mesh(jax.devices("cpu")[:4], ("a",)), (P("a"), P()))
    assert_same(_run(function(ours), *placed)[0], on_cpu(function(stock), X, W))


def test_arrays_on_two_meshes():
    x, _ = _placed(jax.sharding.Mesh(jax.devices("cpu")[:4], ("all",)), (P("all"), P()))
    results, found = _run(with_gradients(layer(ours)), x, _placed(_mesh(), (P(), P()))[1])
    assert found == {"all-reduce"}
    assert_same(results, on_cpu(with_gradients(layer(stock)), X, W))


def test_host_arrays_under_a_mesh():
    with jax.set_mesh(_mesh()):
        results, _ = _run(with_gradients(layer(ours)), X, W)
    assert_same(results, on_cpu(with_gradients(layer(stock)), X, W))


def test_exporting_for_an_abstract_mesh():
    mesh = _mesh()
    x = jax.ShapeDtypeStruct(X.shape, X.dtype, sharding=jax.NamedSharding(mesh.abstract_mesh, P("a")))
    exported = jax.export.export(jax.jit(layer(ours)), platforms=["cpu"])(x, W)
    assert_same(exported.call(*_placed(mesh, (P("a"), P()))), on_cpu(layer(stock), X, W))


def test_float64_that_is_enabled_for_one_thread():
    with jax.enable_x64(True):
        x, w = (each.astype("float64") for each in _placed(_mesh(), BOTH))
        assert_same(_run(layer(ours), x + 2**-30, w)[0], on_cpu(layer(stock), *jax.device_get((x + 2**-30, w))))


def test_the_older_partitioner():
    name, before = "jax_use_shardy_partitioner", jax.config.jax_use_shardy_partitioner
    jax.config.update(name, False)
    try:
        results, found = _run(with_gradients(layer(ours)), *_placed(_mesh(), BOTH))
    finally:
        jax.config.update(name, before)
    assert found == {"all-reduce"}
    assert_same(results, on_cpu(with_gradients(layer(stock)), X, W))


@pytest.mark.parametrize("spec", [P(None, "a"), P(("a", "b"))], ids=["rows", "uneven batch"])
def test_shardings_that_kernels_cannot_use_give_right_results(spec):
    def function(conv):
        constrained = jax.NamedSharding(_mesh(), spec)
        return with_gradients(lambda x, w: layer(conv)(lax.with_sharding_constraint(x[:3] + 1, constrained), w))

    expected = on_cpu(with_gradients(lambda x, w: layer(stock)(x[:3] + 1, w)), X, W)
    assert_same(_run(function(ours), *_placed(_mesh(), (P(), P())))[0], expected)


@pytest.mark.full
def test_gradients_for_each_example_in_bfloat16():
    def function(conv):
        return jax.vmap(lambda x, w: with_gradients(layer(conv))(x[None], w), (0, None))

    x, w = (each.astype("bfloat16") for each in _placed(_mesh(), (P("a"), P())))
    results, found = _run(function(ours), x, w)
    assert not found
    assert_same(results, on_cpu(function(stock), np.asarray(x), np.asarray(w)))
    assert_same(
        _run(with_gradients(layer(ours)), x, w)[0], on_cpu(with_gradients(layer(stock)), *jax.device_get((x, w)))
    )


def test_results_stay_on_their_inputs_device():
    device = jax.devices("cpu")[2]
    x, w = jax.device_put((X, W), device)
    results = [layer(ours)(x, w), dw.conv2d(x, w[:, :, 0], padding=1), dw.plan(x, W[:, :, 0], padding=1)(x)]
    assert_same(results, [on_cpu(layer(stock), X, W)] * 3)
    results += dw.conv2d_weight_gradient(x, x, (3, 3, 4), padding=1, bias=True)
    assert {each.device for each in results} == {device}
