"""Converted networks in CUDA graphs and on side streams, and the memory that they take."""

import pytest
from test_torch_training import FORMATS, losses, networks

torch = pytest.importorskip("torch")
dwt = pytest.importorskip("depthwise.torch")
pytestmark = pytest.mark.usefixtures("cuda")


@pytest.mark.parametrize("memory_format", FORMATS)
def test_graphed_training(memory_format):
    ours, theirs, x = networks("cuda", memory_format)
    graphed = torch.cuda.make_graphed_callables(ours, (torch.zeros_like(x),))
    assert losses(graphed, x, 5) == pytest.approx(losses(theirs, x, 5), rel=1e-9)


def test_training_on_a_side_stream():
    with torch.cuda.stream(torch.cuda.Stream()):
        ours, theirs, x = networks("cuda")
        assert losses(ours, x, 5) == pytest.approx(losses(theirs, x, 5), rel=1e-9)


@pytest.mark.parametrize("memory_format", FORMATS)
def test_peak_memory_is_no_higher(memory_format):
    model = torch.nn.Sequential(*(torch.nn.Conv2d(64, 64, 3, padding=1, groups=64) for _ in range(3)))
    model.to("cuda", memory_format=memory_format)
    x, peaks = torch.randn(32, 64, 56, 56, device="cuda").to(memory_format=memory_format), []
    for change in (dwt.revert, dwt.convert):
        change(model)
        for _ in range(2):
            model.zero_grad()
            torch.cuda.reset_peak_memory_stats()
            with torch.autocast("cuda", torch.bfloat16):
                loss = model(x).square().mean()
            loss.backward()
        peaks.append(torch.cuda.max_memory_allocated())
    assert peaks[1] <= peaks[0]
