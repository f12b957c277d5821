"""What `mamba_ssm` imports from the `causal_conv1d` package, called as it calls them."""

import importlib.util
import re
import sys
from unittest import mock

import pytest

import depthwise as dw

torch = pytest.importorskip("torch")

from depthwise.torch import causal  # noqa: E402

F = torch.nn.functional
assert_close = torch.testing.assert_close


@pytest.fixture(params=["cpu", "cuda"])
def draw(request):
    if request.param == "cuda" and not torch.cuda.is_available():
        pytest.skip("PyTorch has no CUDA device")
    torch.manual_seed(0)
    return lambda *shape: torch.randn(shape, dtype=torch.float64, device=request.param, requires_grad=True)


def plain(x, w, bias, initial):
    steps = torch.cat([initial, x], dim=2)
    return F.silu(F.conv1d(steps, w[:, None], bias, groups=len(w))), steps[..., -3:]


@pytest.mark.parametrize("has_states", [False, True])
def test_both_passes_fill_the_buffers_that_they_are_given(draw, has_states):
    x, w, bias, initial = inputs = draw(2, 3, 9), draw(3, 4), draw(3), draw(2, 3, 3) * has_states
    dy, dfinal, given = draw(2, 3, 9), draw(2, 3, 3), initial if has_states else None
    expected, final = plain(*inputs), x.new_empty(2, 3, 3)
    y = causal.causal_conv1d_fwd_function(x, w, bias, None, given, final, True)
    assert_close((y, final), expected)

    wider = x.new_zeros(2, 9, 7)
    dx = wider[..., 2:5].mT
    found = causal.causal_conv1d_bwd_function(x, w, bias, dy, None, given, dfinal, dx, True, True)
    assert_close(found, torch.autograd.grad(expected, inputs, (dy, dfinal)))
    assert found[0] is dx and not wider[..., :2].any() and not wider[..., 5:].any()
    assert not any(each.requires_grad for each in (y, final, *found))


def test_absent_arguments_have_no_gradients(draw):
    x, w, dy = draw(2, 3, 9), draw(3, 4), draw(2, 3, 9)
    y = F.conv1d(F.pad(x, (3, 0)), w[:, None], groups=3)
    assert_close(causal.causal_conv1d_fwd_function(x, w, None, None, None, None, False), y)
    found = causal.causal_conv1d_bwd_function(x, w, None, dy, None, None, None, None, False, False)
    assert_close(found, (*torch.autograd.grad(y, (x, w), dy), None, None))


def test_an_update(draw):
    x, w, bias, state = draw(2, 3, 1), draw(3, 4), draw(3), draw(2, 3, 3).detach()
    expected = plain(x, w, bias, state)
    assert_close((causal.causal_conv1d_update_function(x, state, w, bias, True, None, None), state), expected)


@pytest.mark.parametrize("lengths", [(5, 0, 2, 4, 1), (0, 0)])
@pytest.mark.parametrize("state_len", [0, 4])
def test_the_states_of_packed_sequences(draw, lengths, state_len):
    x = draw(sum(lengths), 6)[:, 1:4]
    bounds = torch.tensor([0, *lengths], device=x.device).cumsum(0).int()
    expected = torch.stack([F.pad(part.T, (state_len, 0))[:, len(part) :] for part in x.split(lengths)])
    assert torch.equal(causal.causal_conv1d_varlen_states(x, bounds, state_len), expected)


def test_bad_arguments():
    x, w, bounds = torch.ones(2, 3, 9), torch.ones(3, 4), torch.tensor([0, 3])

    def backward(dout=x, dx=None):
        return causal.causal_conv1d_bwd_function(x, w, None, dout, None, None, None, dx, False, True)

    for message, call in {
        "dout has shape (3, 9)": lambda: backward(dout=x[0]),
        "dx has shape (1, 3, 9)": lambda: backward(dx=x[:1]),
        "dx is broadcast": lambda: backward(dx=x[:1].expand_as(x)),
        "(total_tokens, dim)": lambda: causal.causal_conv1d_varlen_states(x, bounds, 3),
        "cu_seqlens has shape (0,)": lambda: causal.causal_conv1d_varlen_states(w, bounds[:0], 3),
        "state_len is -1": lambda: causal.causal_conv1d_varlen_states(w, bounds, -1),
    }.items():
        with pytest.raises(dw.ArgumentError, match=re.escape(message)):
            call()


@pytest.fixture
def modules():
    """The process's modules, without the two packages."""
    with mock.patch.dict(sys.modules):
        for name in [name for name in sys.modules if name.startswith(("causal_conv1d", "mamba_ssm"))]:
            del sys.modules[name]
        yield sys.modules


def test_the_imports_of_mamba_ssm_find_ours(modules):
    for _ in range(2):
        causal.install_as_causal_conv1d()
    found = {}
    exec(
        "from causal_conv1d import causal_conv1d_fn, causal_conv1d_update\n"
        "from causal_conv1d.causal_conv1d_varlen import causal_conv1d_varlen_states\n"
        "from causal_conv1d.cpp_functions import *",
        found,
    )
    assert all(found[name] is getattr(causal, name) for name in causal.__all__ if name.startswith("causal"))
    assert importlib.util.find_spec("causal_conv1d")


@pytest.mark.parametrize("name", ["mamba_ssm", "causal_conv1d"])
def test_installing_too_late_is_an_error(modules, name):
    modules[name] = re
    with pytest.raises(dw.Error, match=f"{name} has been imported already"):
        causal.install_as_causal_conv1d()
