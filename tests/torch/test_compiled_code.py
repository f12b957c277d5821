"""What Inductor generates around the back end's operators."""

import re

import pytest

torch = pytest.importorskip("torch")
compiler = pytest.importorskip("depthwise.torch.compiler")
inductor_utils = pytest.importorskip("torch._inductor.utils")
nn = torch.nn


def test_a_permuted_gradient_is_read_where_it_was_computed():
    """As in ConvNeXt, it comes from a layer norm over the channels."""
    layer, norm = nn.Conv2d(16, 16, 3, padding=1, groups=16), nn.LayerNorm(16)
    x = torch.randn(2, 16, 6, 6).to(memory_format=torch.channels_last).requires_grad_()

    def model(x):
        return norm(layer(x).permute(0, 2, 3, 1)).sin()

    def gradient(function):
        return torch.autograd.grad(function(x).sum(), x)[0]

    torch.compiler.reset()
    found, codes = inductor_utils.run_and_get_code(gradient, torch.compile(model, backend=compiler.backend))
    compiler.backend.reset()  # PyTorch has forgotten it, and so would leave its report to later tests
    torch.testing.assert_close(found, gradient(model))
    assert re.search(r"fused_gradients\.default\(\w+, reinterpret_tensor\(", codes[-1])
