"""`report` calls no layer converted whose calls pass the kernels by, and counts the calls of example inputs."""

import copy

import pytest

torch = pytest.importorskip("torch")

import depthwise.torch as dwt  # noqa: E402

nn, F = torch.nn, torch.nn.functional


class Calls(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv1d = nn.Conv1d(4, 4, 3, groups=4)

    def forward(self, x):
        return self.conv1d(x.to(self.conv1d.weight.dtype))


class Reads(Calls):
    def forward(self, x):
        return self.filtered(x)

    def filtered(self, x):
        return F.conv1d(x, self.conv1d.weight, self.conv1d.bias, groups=4)


class Both(Reads):
    def forward(self, x):
        return self.conv1d(x) + super().forward(x)


def filter_with(layer, x):
    return F.conv1d(x, layer.weight, groups=layer.groups)


class Passes(Calls):
    def forward(self, x):
        return filter_with(self.conv1d, x)


class Multiplies(Calls):
    def forward(self, x):
        return x[..., :3] * self.conv1d.weight[:, 0]


class Checkpoints(Calls):
    def forward(self, x):
        return torch.utils.checkpoint.checkpoint(self.conv1d, x, use_reentrant=False)


class Hides(Calls):
    def forward(self, x):
        return F.conv1d(x, *self.parameters(), groups=4)


X = torch.ones(2, 4, 9)


@pytest.mark.parametrize(
    ("kind", "reason", "counts"),
    [
        (Calls, "", (1, 0)),
        (Checkpoints, "", (1, 0)),
        (Reads, "Reads convolves with its weights by conv1d", (0, 1)),
        (Both, "Both convolves with its weights by conv1d", (1, 1)),
        (Passes, "Passes convolves with its weights by filter_with", (0, 1)),
        (Multiplies, "Multiplies computes with its weights, and never calls it", (0, 0)),
    ],
)
def test_what_a_module_does_with_its_layer(kind, reason, counts):
    model = nn.Sequential(kind())
    assert dwt.report(model)[0].status == ("left" if reason else "convertible")
    entry = ("0.conv1d", "Conv1d", "left" if reason else "converted", reason)
    assert dwt.report(dwt.convert(model)) == (entry,)
    assert dwt.report(model, X) == ((*entry, *counts),)


@pytest.mark.parametrize("context", [torch.enable_grad, torch.inference_mode, lambda: torch.autocast("cpu")])
def test_counts_find_what_the_code_hides(context):
    model = dwt.convert(Hides())
    with context():
        (entry,) = found = dwt.report(model, x=X)
    assert (entry.status, entry.reached, entry.missed) == ("left", 0, 1) and "0 reached, 1 missed" in str(found)


def test_a_module_with_weights_of_its_own_gets_an_entry():
    class Own(nn.Module):
        def __init__(self, function):
            super().__init__()
            self.function, self.weight = function, nn.Parameter(torch.ones(4, 1, 3))

        def forward(self, x):
            return self.function(x, self.weight, groups=4)

    model = nn.Sequential(Own(F.conv_transpose1d), Own(dwt.conv1d), nn.Conv1d(4, 4, 1))
    found = [(entry.name, entry.status, entry.reached, entry.missed) for entry in dwt.report(model, X)]
    assert found == [("0", "left", 0, 1), ("1", "converted", 1, 0), ("2", "left", 0, 0)]


def test_counting_leaves_the_model_as_it_was_even_after_an_error():
    model = dwt.convert(nn.Sequential(nn.BatchNorm1d(4), Calls()))
    before = copy.deepcopy(model.state_dict())
    assert dwt.report(torch.compile(model, backend="eager"), X)[0].reached == 1
    with pytest.raises(RuntimeError):
        dwt.report(model, X[..., :1])
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert not any(module._forward_hooks or module._forward_pre_hooks for module in model.modules())
