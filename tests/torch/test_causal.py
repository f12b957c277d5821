"""`causal_conv1d_fn` and `causal_conv1d_update` as PyTorch and its users see them."""

import re

import pytest

import depthwise as dw

torch = pytest.importorskip("torch")

from torch.utils.checkpoint import checkpoint  # noqa: E402

from depthwise.torch.causal import calls, causal_conv1d_fn, causal_conv1d_update, operators  # noqa: E402

F = torch.nn.functional
assert_close = torch.testing.assert_close


@pytest.fixture(params=["cpu", "cuda"])
def place(request):
    if request.param == "cuda" and not torch.cuda.is_available():
        pytest.skip("PyTorch has no CUDA device")
    torch.manual_seed(0)
    return request.param


def layer(place, length=9, dtype=torch.float64, batch=2, dim=3):
    """x, weight, bias and initial states of width 4, which all need gradients."""
    shapes = ((batch, dim, length), (dim, 4), (dim,), (batch, dim, 3))
    return [torch.randn(shape, dtype=dtype, device=place, requires_grad=True) for shape in shapes]


def ids_for(x):
    return torch.tensor([[0, 0, 1, 1, 1, -1, 2, 2, 3], [0] * 9], dtype=torch.int32, device=x.device)[:, : x.shape[2]]


def with_everything(x, w, bias, initial):
    return causal_conv1d_fn(x, w, bias, ids_for(x), initial, True, activation="silu")


def plain(x, w, bias):
    return F.silu(F.conv1d(x, w[:, None], bias, padding=w.shape[1] - 1, groups=len(w))[..., : x.shape[2]])


def gradients(function, inputs):
    return torch.autograd.grad(sum(each.square().sum() for each in function(*inputs)), inputs)


def test_it_is_a_padded_convolution(place):
    x, w, bias, _ = inputs = layer(place)
    found, expected = causal_conv1d_fn(x, w, bias, activation="silu"), plain(x, w, bias)
    assert_close(found, expected)
    # A sum's gradient is broadcast.
    assert_close(*(torch.autograd.grad(each.sum(), inputs[:3]) for each in (found, expected)))


@pytest.mark.parametrize("is_compiled", [False, True])
def test_dilation_in_a_prompt_and_the_steps_after_it(place, is_compiled):
    def continued(x, w, bias):
        y, state = causal_conv1d_fn(x[..., :11], w, bias, return_final_states=True, dilation=3)
        return y, causal_conv1d_update(x[..., 11:], state.detach().clone(), w, bias, dilation=3)

    x, w, bias = inputs = layer(place, length=13)[:3]
    expected = F.conv1d(F.pad(x, (9, 0)), w[:, None], bias, dilation=3, groups=3).split(11, dim=2)
    function = torch.compile(continued, fullgraph=True, backend="aot_eager") if is_compiled else continued
    assert_close(function(*inputs), expected)
    assert_close(*(torch.autograd.grad(y.square().sum(), inputs) for y in (function(*inputs)[0], expected[0])))
    with torch.no_grad():
        assert_close(continued(*inputs), expected)


def test_derivatives_of_a_dilated_filter(place):
    def dilated(x, w, bias, initial):
        return causal_conv1d_fn(x, w, bias, ids_for(x), initial.repeat(1, 1, 2), True, None, "silu", 2)

    assert torch.autograd.gradcheck(dilated, layer(place), check_forward_ad=True, fast_mode=True)
    assert torch.autograd.gradgradcheck(dilated, layer(place), fast_mode=True)


def test_packed_sequences_are_filtered_apart(place):
    x, w, bias, _ = layer(place, batch=1)
    ids = torch.tensor([[0, 0, 1, 2, 2, 2, 2, 2, 3]], device=place)
    expected = torch.cat([plain(part, w, bias) for part in x.split([2, 1, 5, 1], dim=2)], dim=2)
    assert_close(causal_conv1d_fn(x, w, bias, ids, activation="silu"), expected)


def test_chunks_that_pass_states_in_one_buffer_give_the_whole(place):
    # No chunk begins with a new sequence, which would take the states for its own.
    ids, sizes = torch.tensor([[0, 0, 1, 1, 1, 1, 2, 2, 3], [0] * 9], device=place), [1, 0, 3, 1, 2, 2]

    def chunked(x, w, bias, initial):
        states, results = initial.clone(), []
        for chunk, chunk_ids in zip(x.split(sizes, dim=2), ids.split(sizes, dim=1), strict=True):
            y, final = causal_conv1d_fn(chunk, w, bias, chunk_ids, states, True, states, "silu")
            assert final is states
            results.append(y)
        return torch.cat(results, dim=2), states

    def whole(x, w, bias, initial):
        return causal_conv1d_fn(x, w, bias, ids, initial, True, activation="silu")

    inputs = layer(place)
    assert_close(chunked(*inputs), whole(*inputs))
    assert_close(gradients(chunked, inputs), gradients(whole, inputs))


@pytest.mark.parametrize("is_ring", [False, True])
def test_decoding_gives_the_whole(place, is_ring):
    x, w, bias, _ = layer(place)
    with torch.inference_mode():
        state, steps = x.new_zeros(2, 3, 4), []
        for t in range(x.shape[2]):
            positions = torch.full((2,), t, dtype=torch.int32, device=place) if is_ring else None
            steps.append(causal_conv1d_update(x[..., t], state, w, bias, "silu", positions))
        assert_close(torch.stack(steps, dim=2), causal_conv1d_fn(x, w, bias, activation="silu"))


def test_an_update_may_read_its_own_state(place):
    _, w, bias, state = (each.detach() for each in layer(place))
    apart = state.clone()
    expected = causal_conv1d_update(state[..., :2].clone(), apart, w, bias)
    assert_close((causal_conv1d_update(state[..., :2], state, w, bias), state), (expected, apart))


def test_a_state_that_requires_a_gradient_is_a_constant(place):
    x, w, bias, leaf = layer(place, length=2)
    compiled = torch.compile(causal_conv1d_update, fullgraph=True, backend="aot_eager")
    expected, final = causal_conv1d_fn(x, w, bias, None, leaf.detach(), True)
    for update, state in [(causal_conv1d_update, leaf * 1), (compiled, leaf * 1), (causal_conv1d_update, leaf)]:
        y = update(x, state, w, bias)
        assert_close((y, state), (expected, final))
        assert not torch.autograd.grad(y.sum(), (x, leaf), materialize_grads=True)[1].any()


@pytest.mark.parametrize("is_compiled", [False, True])
def test_a_buffer_for_final_states_does_not_join_the_graph(place, is_compiled):
    x, w, _, _ = layer(place)
    buffer = x.new_zeros(2, 3, 3)
    function = torch.compile(causal_conv1d_fn, fullgraph=True, backend="aot_eager") if is_compiled else causal_conv1d_fn
    for _ in range(2):  # a buffer that held the first step's graph would break the second's backward pass
        y, final = function(x, w, None, None, buffer, True, buffer)
        assert not buffer.requires_grad
        assert_close((buffer, final), (x[..., -3:],) * 2)
        assert_close(torch.autograd.grad(y.sum() * 0 + final.sum(), x)[0], F.pad(torch.ones_like(buffer), (6, 0)))


def test_positions_and_indices_keep_their_64_bits(place):
    x, w, bias, state = layer(place, length=2)
    far, near = (torch.tensor(each, device=place) for each in ([2**32, 2**63 - 1], [2**32 % 3, (2**63 - 1) % 3]))
    outside, padding = (torch.tensor([index, 0], device=place) for index in (2**32 + 1, -1))
    for needs_gradients in (False, True):
        ours, theirs = state.detach().clone(), state.detach().clone()
        with torch.set_grad_enabled(needs_gradients):
            for found, expected in [((far, None), (near, None)), ((far, outside), (near, padding))]:
                y = causal_conv1d_update(x, ours, w, bias, None, *found)
                assert_close((y, ours), (causal_conv1d_update(x, theirs, w, bias, None, *expected), theirs))


@pytest.mark.parametrize("needs_gradients", [False, True])
def test_only_padding_may_share_an_index(needs_gradients):
    x, w, _, state = layer("cpu", batch=3)
    with torch.set_grad_enabled(needs_gradients):
        assert not causal_conv1d_update(x, state, w, conv_state_indices=torch.tensor([-1, 2, -1]))[::2].any()
        before = state.clone()
        with pytest.raises(dw.ArgumentError, match="entry 2 for both rows 0 and 2"):
            causal_conv1d_update(x, state, w, conv_state_indices=torch.tensor([2, 0, 2]))
    assert torch.equal(state, before)


@pytest.mark.parametrize("needs_gradients", [False, True])
def test_every_row_is_padding_if_the_state_has_no_entries(place, needs_gradients):
    x, w, bias, state = layer(place)
    with torch.set_grad_enabled(needs_gradients):
        y = causal_conv1d_update(x, state[:0], w, bias, conv_state_indices=torch.tensor([-1, 0], device=place))
    assert torch.equal(y, torch.zeros_like(x))


def test_an_update_has_gradients(place):
    x, w, bias, state = layer(place, length=2)
    positions, indices = torch.tensor([[5, 1], [1, -1]], device=place)

    def step(x, w, bias):
        written = state.detach().clone()
        return causal_conv1d_update(x, written, w, bias, "silu", positions, indices), written

    with torch.no_grad():
        expected = step(x, w, bias)
    assert_close(step(x, w, bias), expected)
    assert torch.autograd.gradcheck(lambda *given: step(*given)[0], (x, w, bias))


def test_autograd_notices_an_updated_state(place):
    x, w, _, state = layer(place)
    kept = state.detach()
    y = causal_conv1d_fn(x, w, initial_states=kept)
    causal_conv1d_update(x.detach(), kept, w.detach())
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


@pytest.mark.parametrize("length", [2, 9])
def test_first_and_second_derivatives(place, length):
    inputs = layer(place, length)
    assert torch.autograd.gradcheck(with_everything, inputs, check_forward_ad=True, fast_mode=True)
    assert torch.autograd.gradgradcheck(with_everything, inputs, fast_mode=True)


def test_a_differentiable_gradient_is_the_same_when_inputs_depend_on_each_other(place):
    x, w, bias, initial = inputs = layer(place)
    loss = sum(each.square().sum() for each in with_everything(x * w[:, :1], w, bias, initial))
    assert_close(torch.autograd.grad(loss, inputs, create_graph=True), torch.autograd.grad(loss, inputs))


def test_function_transforms(place):
    x, w, bias, _ = layer(place)
    found = torch.func.grad(lambda w: causal_conv1d_fn(x, w, bias, activation="silu").sum())(w)
    assert_close(found, torch.autograd.grad(plain(x, w, bias).sum(), w)[0])


def test_opcheck(place):
    x, w, bias, initial = layer(place)
    torch.library.opcheck(operators.convolution, (x, w, bias, ids_for(x), initial, True, True))
    x, w, bias, initial = (each.detach() for each in (x.mT.contiguous().mT, w, bias, initial))
    torch.library.opcheck(operators.convolution_backward, (x, None, x, w, None, None, None, False))
    torch.library.opcheck(operators.update, (x[..., 0], initial, w, bias, None, None, True))


def test_compile_has_no_graph_break(place):
    backend = "inductor" if place == "cuda" else "aot_eager"
    ids = ids_for(torch.empty(2, 3, 9, device=place))

    def model(x, w, bias, initial):
        return causal_conv1d_fn(x * 2, w, bias, ids[:, : x.shape[2]], initial, True, activation="silu")

    compiled = torch.compile(model, fullgraph=True, dynamic=True, backend=backend)
    for length in (9, 5):
        inputs = layer(place, length)
        assert_close(gradients(compiled, inputs), gradients(model, inputs))
    x, w, bias, state = (each.detach() for each in inputs)
    other, step = state.clone(), torch.compile(causal_conv1d_update, fullgraph=True, backend=backend)
    assert_close((step(x, state, w, bias), state), (causal_conv1d_update(x, other, w, bias), other))


@pytest.mark.parametrize("is_reentrant", [False, True])
def test_checkpointing(place, is_reentrant):
    inputs = layer(place)
    sum(each.square().sum() for each in checkpoint(with_everything, *inputs, use_reentrant=is_reentrant)).backward()
    assert_close(tuple(each.grad for each in inputs), gradients(with_everything, inputs))


def test_autocast_keeps_float32_weights(place):
    x, w, bias, initial = inputs = layer(place, dtype=torch.float32)
    with torch.autocast(place, torch.bfloat16):
        y, final = with_everything(x.bfloat16(), w, bias, initial)
    assert (y.dtype, final.dtype) == (torch.bfloat16, torch.bfloat16)
    assert torch.equal(y, with_everything(x.bfloat16(), w, bias, initial)[0])
    assert {each.dtype for each in torch.autograd.grad(y.sum(), inputs)} == {torch.float32}


@pytest.mark.parametrize("order", [(0, 1, 2), (0, 2, 1), (1, 0, 2), (2, 0, 1)])
def test_a_slice_is_read_in_place_and_results_keep_its_format(place, order, monkeypatch):
    x = torch.empty_permuted((2, 6, 9), order, dtype=torch.float64, device=place).normal_()[:, 3:]
    _, w, bias, _ = layer(place)
    monkeypatch.setattr(calls, "new_result", lambda x: pytest.fail("a tensor was copied"))
    y = causal_conv1d_fn(x.requires_grad_(), w, bias, activation="silu")
    (dx,) = torch.autograd.grad(y, x, torch.ones_like(y))
    assert y.stride() == dx.stride() == torch.empty_like(x).stride()
    assert_close(y, plain(x, w, bias))


@pytest.mark.parametrize("shape", [{"batch": 0}, {"dim": 0}, {"length": 0}])
def test_empty_tensors(place, shape):
    x, w, bias, initial = inputs = layer(place, **shape)
    y, final = causal_conv1d_fn(x, w, bias, None, initial, True)
    assert y.shape == x.shape
    assert_close(final, initial)
    expected = (*map(torch.zeros_like, inputs[:3]), torch.ones_like(initial))
    assert_close(torch.autograd.grad(y.sum() + final.sum(), inputs), expected)
    with torch.no_grad():
        assert causal_conv1d_update(x, initial, w, bias).shape == x.shape


def test_meta_tensors():
    assert [each.shape for each in with_everything(*layer("meta"))] == [(2, 3, 9), (2, 3, 3)]


def test_a_gradient_that_is_a_zero_without_memory(place):
    inputs = layer(place)
    y, final = with_everything(*inputs)
    found = torch.autograd.grad(y.sgn().sum() + final.sum(), inputs, retain_graph=True)
    assert_close(found, torch.autograd.grad((y, final), inputs, (torch.zeros_like(y), torch.ones_like(final))))


def test_batched_gradients_of_the_final_states_alone(place):
    def final_states(*inputs):
        return with_everything(*inputs)[1]

    inputs, jacobian = tuple(layer(place, length=2)), torch.autograd.functional.jacobian
    assert_close(jacobian(final_states, inputs, vectorize=True), jacobian(final_states, inputs))


def test_a_freed_gradient_is_refused():
    y = causal_conv1d_fn(*layer("cpu")[:3])
    dy = torch.ones_like(y)
    dy.untyped_storage().resize_(0)
    with pytest.raises(dw.ArgumentError, match="dy has no memory"):
        y.backward(dy)


def test_a_freed_weight_is_refused():
    x, w, _, state = (each.detach() for each in layer("cpu"))
    w.untyped_storage().resize_(0)
    for call in (lambda: causal_conv1d_fn(x, w), lambda: causal_conv1d_update(x, state, w)):
        with pytest.raises(dw.ArgumentError, match="weight has no memory"):
            call()


BAD_FOR_BOTH = [
    ("x", [1.0], dw.ArgumentTypeError, "x is a list"),
    ("x", torch.ones(3), dw.ArgumentError, "x has shape (3,)"),
    ("x", torch.ones(2, 3, 9, dtype=torch.int32), dw.ArgumentTypeError, "x has type torch.int32"),
    ("x", torch.ones(2, 3, 9).to_sparse(), dw.ArgumentTypeError, "x is a sparse"),
    ("x", torch.ones(2, 9, 3), dw.ArgumentError, "x.transpose(1, 2)"),
    ("weight", None, dw.ArgumentTypeError, "weight is a NoneType"),
    ("weight", torch.ones(3, 1, 4), dw.ArgumentError, "weight.squeeze(1)"),
    ("weight", torch.ones(3, 0), dw.ArgumentError, "width >= 1"),
    ("weight", torch.ones(3, 4, device="meta"), dw.ArgumentError, "weight is on meta"),
    ("bias", torch.ones(4), dw.ArgumentError, "bias has shape (4,); it must be (dim,) = (3,)"),
    ("activation", "relu", dw.ArgumentError, "activation is 'relu'"),
    ("dilation", 0, dw.ArgumentError, "dilation is 0"),
    ("dilation", 1.0, dw.ArgumentTypeError, "dilation is 1.0"),
    ("dilation", 2, dw.ArgumentError, "(width - 1) * dilation"),
    ("dilation", 2**40, dw.ArgumentError, 'use conv1d with padding="causal"'),
]


@pytest.mark.parametrize(
    ("name", "value", "error", "message"),
    [
        *BAD_FOR_BOTH,
        ("seq_idx", torch.ones(2, 9), dw.ArgumentTypeError, "seq_idx has type torch.float32"),
        ("seq_idx", torch.ones(2, 8, dtype=torch.int32), dw.ArgumentError, "(batch, seqlen) = (2, 9)"),
        ("initial_states", torch.ones(2, 3, 4), dw.ArgumentError, "initial_states has shape (2, 3, 4)"),
        ("final_states_out", torch.ones(2, 3, 2), dw.ArgumentError, "final_states_out has shape (2, 3, 2)"),
        ("final_states_out", torch.ones(3).expand(2, 3, 3), dw.ArgumentError, "final_states_out is broadcast"),
    ],
)
def test_bad_arguments(name, value, error, message):
    out = torch.zeros(2, 3, 3)
    good = {"x": torch.ones(2, 3, 9), "weight": torch.ones(3, 4), "return_final_states": True, "final_states_out": out}
    with pytest.raises(error, match=re.escape(message)):
        causal_conv1d_fn(**good | {name: value})
    assert not out.any()


@pytest.mark.parametrize(
    ("name", "value", "error", "message"),
    [
        *BAD_FOR_BOTH,
        ("conv_state", None, dw.ArgumentTypeError, "conv_state is a NoneType"),
        ("conv_state", torch.ones(2, 3, 2), dw.ArgumentError, "state_len >= width - 1 = 3"),
        ("conv_state", torch.ones(5, 3, 3), dw.ArgumentError, "conv_state has 5 entries"),
        ("conv_state", torch.ones(3, 3).expand(2, 3, 3), dw.ArgumentError, "conv_state is broadcast"),
        ("conv_state_indices", torch.tensor([1, 1]), dw.ArgumentError, "names entry 1 for both rows 0 and 1"),
        ("cache_seqlens", torch.ones(2), dw.ArgumentTypeError, "cache_seqlens has type torch.float32"),
        ("conv_state_indices", torch.arange(3), dw.ArgumentError, "conv_state_indices has shape (3,)"),
    ],
)
def test_bad_arguments_of_an_update(name, value, error, message):
    state = torch.zeros(2, 3, 3)
    good = {"x": torch.ones(2, 3, 9), "conv_state": state, "weight": torch.ones(3, 4)}
    with pytest.raises(error, match=re.escape(message)):
        causal_conv1d_update(**good | {name: value})
    assert not state.any()
