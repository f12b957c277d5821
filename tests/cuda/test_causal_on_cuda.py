"""What only a GPU can show of the causal convolution: graphs, streams, repeatability and 64-bit offsets."""

import pytest

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="PyTorch has no CUDA device")

from depthwise.torch.causal import causal_conv1d_fn, causal_conv1d_update  # noqa: E402


def draw(batch, dim, length, is_channels_last):
    order = (0, 2, 1) if is_channels_last else (0, 1, 2)
    return torch.empty_permuted((batch, dim, length), order, dtype=torch.bfloat16, device="cuda").normal_()


def step(x, w, bias, dy):
    leaves = [each.detach().requires_grad_() for each in (x, w, bias)]
    y = causal_conv1d_fn(*leaves, activation="silu")
    return y.detach(), *torch.autograd.grad(y, leaves, dy)


@pytest.mark.parametrize("width", [4, 31])
@pytest.mark.parametrize("is_channels_last", [False, True])
def test_a_full_device_agrees_with_pytorch_and_with_itself(is_channels_last, width):
    x, dy = (draw(16, 768, 2049, is_channels_last) for _ in range(2))
    w, bias = torch.randn(768, width, device="cuda") / width**0.5, torch.randn(768, device="cuda")
    first = step(x, w, bias, dy)
    for _ in range(3):
        assert all(map(torch.equal, first, step(x, w, bias, dy)))
    leaves = [each.double().requires_grad_() for each in (x, w, bias)]
    total = torch.nn.functional.conv1d(leaves[0], leaves[1][:, None], leaves[2], padding=width - 1, groups=768)
    y = torch.nn.functional.silu(total[..., : x.shape[2]])
    for found, expected in zip(first, (y, *torch.autograd.grad(y, leaves, dy.double())), strict=True):
        rounding = torch.finfo(found.dtype).eps
        torch.testing.assert_close(found.double(), expected, rtol=rounding, atol=2e-6 * expected.abs().max().item())


def test_a_graph_replays_on_new_values():
    x, dy, state = draw(2, 64, 100, True), draw(2, 64, 100, True), draw(2, 64, 4, False)
    w, bias = torch.randn(64, 4, device="cuda"), torch.randn(64, device="cuda")

    def work(state):
        return *step(x, w, bias, dy), causal_conv1d_update(x[..., 0], state, w, bias, "silu"), state

    work(state)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        replayed = work(state)
    for each in (x, dy, state, w, bias):
        each.normal_()
    expected = work(state.clone())
    graph.replay()
    assert all(map(torch.equal, replayed, expected))


@pytest.mark.parametrize("is_channels_last", [False, True])
def test_more_than_2_to_the_31_elements(is_channels_last):
    if torch.cuda.mem_get_info()[0] < 24 * 2**30:
        pytest.skip("the GPU has too little free memory")
    x, w, bias = draw(5, 4096, 2**17, is_channels_last), *torch.randn(5, 4096, device="cuda").split([4, 1])
    w, bias = w.T.contiguous(), bias[0]
    y, dx, _, _ = step(x, w, bias, x)
    last_y, last_dx, _, _ = step(x[-1:], w, bias, x[-1:])
    assert torch.equal(y[-1:], last_y)
    assert torch.equal(dx[-1:], last_dx)
