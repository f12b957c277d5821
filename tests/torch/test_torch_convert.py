"""`convert`, `revert` and `report`: a converted module is the same module, on other kernels."""

import copy
import pickle

import pytest

import depthwise as dw

torch = pytest.importorskip("torch")
dwt = pytest.importorskip("depthwise.torch")
nn = torch.nn
pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit.*", "ignore:Using padding='same'")


class Scaled(nn.Conv2d):
    def forward(self, x):
        return 2 * super().forward(x)


class Standardised(nn.Conv2d):
    def _conv_forward(self, x, weight, bias):
        return super()._conv_forward(x, weight - weight.mean(), bias)


class Functional(nn.Conv2d):
    def forward(self, x):
        return nn.functional.conv2d(x, self.weight.abs(), self.bias, groups=self.groups)


class Upsampling(nn.ConvTranspose2d):
    def forward(self, x):
        return super().forward(x, output_size=[2 * size for size in x.shape[2:]])


class NamesItsBase(nn.Conv2d):
    def forward(self, x):
        return nn.Conv2d.forward(self, x)


class SkipsOurForward(nn.ConvTranspose2d):
    def forward(self, x):
        return nn.ConvTranspose2d.forward(self, x)


class SkipsOurConvForward(nn.Conv2d):
    def _conv_forward(self, x, weight, bias):
        return nn.Conv2d._conv_forward(self, x, weight, bias)


class CallsItself(Functional):
    def twice(self, x):
        return self.forward(self.forward(x))


def _layer(kind=nn.Conv2d, **options):
    return kind(**{"in_channels": 4, "out_channels": 4, "kernel_size": 3, "groups": 4, **options}).double()


def _input(rank=2):
    return torch.randn((2, 4, 8, 7)[: rank + 2], dtype=torch.float64, requires_grad=True)


def _is_ours(model, x):
    with torch.autograd.profiler.profile() as profile:
        model(x)
    names = {event.name for event in profile.function_events}
    return "aten::convolution" not in names


def _assert_same(ours, theirs, x):
    results = []
    for model in (ours, theirs):
        y = model(x)
        results.append((y, torch.autograd.grad(y.square().sum(), (x, *model.parameters()))))
    torch.testing.assert_close(*results, rtol=1e-11, atol=1e-11)


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (nn.Conv2d, {"out_channels": 8, "stride": 2, "bias": False}),
        (nn.Conv2d, {"padding": "same", "kernel_size": (2, 4)}),
        (nn.Conv2d, {"padding": "same", "kernel_size": (2, 4), "padding_mode": "reflect"}),
        (nn.Conv2d, {"padding": 1, "padding_mode": "replicate"}),
        (nn.Conv1d, {"padding": 2, "padding_mode": "circular"}),
        (nn.Conv1d, {"padding": "valid"}),
        (nn.ConvTranspose1d, {"stride": 2, "out_channels": 8, "output_padding": 1}),
        (nn.ConvTranspose2d, {"stride": 2, "out_channels": 2, "groups": 2}),
        (Scaled, {}),
        (Standardised, {}),
        (NamesItsBase, {}),
        (Upsampling, {"stride": 2, "padding": 1}),
    ],
)
def test_converted_layer_is_the_same_layer(kind, options):
    theirs = _layer(kind, **options)
    ours, x = copy.deepcopy(theirs), _input(theirs.weight.ndim - 2)
    weight = ours.weight
    assert dwt.convert(ours) is ours
    assert isinstance(ours, kind) and ours.weight is weight and list(ours.state_dict()) == list(theirs.state_dict())
    converted = type(ours)
    for model in (ours, dwt.convert(ours), copy.deepcopy(ours), pickle.loads(pickle.dumps(ours))):
        assert type(model) is converted and _is_ours(model, x)
        _assert_same(model, theirs, x)
    assert type(dwt.revert(ours)) is kind and not _is_ours(ours, x)
    assert vars(ours).keys() == vars(theirs).keys()


def test_timms_same_padding():
    try:
        from timm.layers import Conv2dSame
    except (ImportError, RuntimeError) as error:  # the second if torchvision was built for another PyTorch
        pytest.skip(f"timm cannot be imported: {error}")
    theirs, x = _layer(Conv2dSame, stride=2), _input()
    ours = pickle.loads(pickle.dumps(dwt.convert(copy.deepcopy(theirs))))
    assert _is_ours(ours, x)
    _assert_same(ours, theirs, x)


@pytest.mark.parametrize("kind", [SkipsOurForward, SkipsOurConvForward, CallsItself])
def test_a_subclass_that_would_not_reach_the_kernels_is_left(kind):
    model = dwt.convert(_layer(kind))
    assert (type(model), dwt.report(model)[0].status) == (kind, "left")


@pytest.mark.parametrize("kind", [nn.Conv2d, nn.ConvTranspose2d])
def test_an_input_that_does_not_fit_gets_pytorchs_error(kind):
    theirs, x = _layer(kind, padding=0 if kind is nn.Conv2d else 3), _input()
    ours = dwt.convert(copy.deepcopy(theirs))
    for wrong in (x[:, :3], x[0, 0], x[..., :2], x.float()):
        with pytest.raises(RuntimeError) as expected:
            theirs(wrong)
        with pytest.raises(RuntimeError) as found:
            ours(wrong)
        assert str(found.value) == str(expected.value)


def test_report_says_what_is_left_and_why():
    quantized = torch.ao.nn.qat.Conv2d(4, 4, 3, groups=4, qconfig=torch.ao.quantization.default_qat_qconfig)
    shared, others = (
        _layer(),
        {
            "groups is 1": _layer(groups=1),
            "2 groups for 4": _layer(groups=2),
            "none of torch.nn's": torch.nn.modules.conv._ConvNd(
                4, 4, (3,), (1,), (0,), (1,), False, (0,), 4, True, "zeros"
            ),
            "its own way": _layer(Functional),
            "complex64": nn.Conv2d(4, 4, 3, groups=4, dtype=torch.complex64),
            "quantization": quantized,
        },
    )
    model = nn.Sequential(shared, nn.ReLU(), shared, *others.values())
    kinds, before = [type(module) for module in others.values()], dwt.report(model)
    assert (before[0], type(shared)) == (("0", "Conv2d", "convertible", ""), nn.Conv2d)
    after = dwt.report(dwt.convert(model))
    assert (after[0].status, after[1:]) == ("converted", before[1:])
    for entry, reason, line in zip(after[1:], others, str(after).splitlines()[1:], strict=True):
        assert entry.status == "left" and reason in entry.reason and line.endswith(entry.reason)
    assert [type(module) for module in others.values()] == kinds
    assert not _is_ours(_layer(), _input())
    with pytest.raises(dw.ArgumentTypeError, match="model is a dict"):
        dwt.convert({})


@pytest.mark.filterwarnings("ignore:.*weight_norm.* is deprecated")
@pytest.mark.parametrize("kind", [nn.Conv2d, Scaled, nn.ConvTranspose2d])
@pytest.mark.parametrize("is_converted_first", [False, True])
def test_parametrizations(kind, is_converted_first):
    normalise, x = nn.utils.parametrizations.weight_norm, _input()
    plain = _layer(kind)
    theirs = normalise(copy.deepcopy(plain))
    ours = normalise(dwt.convert(plain)) if is_converted_first else dwt.convert(copy.deepcopy(theirs))
    assert _is_ours(copy.deepcopy(ours), x) and not _is_ours(theirs, x)
    _assert_same(ours, theirs, x)
    back = dwt.revert(copy.deepcopy(ours))
    assert not _is_ours(back, x)
    _assert_same(back, theirs, x)
    nn.utils.parametrize.remove_parametrizations(ours, "weight")
    assert _is_ours(ours, x) and type(dwt.revert(ours)) is kind


@pytest.mark.filterwarnings("ignore:.*weight_norm.* is deprecated")
def test_hooks():
    theirs, seen = _layer(), []
    ours, theirs = (nn.utils.weight_norm(each) for each in (copy.deepcopy(theirs), theirs))
    for model in (ours, theirs):
        model.register_forward_hook(lambda module, x, y: y + 1)
    ours.register_full_backward_hook(lambda module, *_: seen.append(module))
    _assert_same(dwt.convert(ours), theirs, _input())
    assert seen == [ours] and _is_ours(ours, _input())


@pytest.mark.parametrize("groups", [4, 2])
def test_lazy_module(groups):
    lazy, x = dwt.convert(nn.LazyConv2d(4, 3, groups=groups, dtype=torch.float64)), _input()
    assert _is_ours(lazy, x) == (groups == 4)
    assert dwt.report(lazy)[0].status == ("converted" if groups == 4 else "left")
    _assert_same(lazy, dwt.revert(copy.deepcopy(lazy)), x)
    assert type(dwt.revert(lazy)) is nn.Conv2d
    torch.jit.script(lazy)


@pytest.mark.filterwarnings("ignore:Complex modules")
def test_moving_and_changing_a_converted_module():
    with torch.device("meta"):
        ours = dwt.convert(_layer())
    ours.to_empty(device="cpu").load_state_dict(_layer().state_dict())
    for dtype, stride in [(torch.float16, (1, 1)), (torch.float32, (1, 1)), (torch.float32, [2, 1]), (torch.cfloat, 1)]:
        ours.to(dtype, memory_format=torch.channels_last).stride = stride
        x = torch.randint(-3, 4, (2, 4, 8, 7)).to(dtype)
        # Small integers make every sum exact.
        ours.load_state_dict({name: torch.randint(-3, 4, each.shape) for name, each in ours.state_dict().items()})
        assert torch.equal(ours(x), dwt.revert(copy.deepcopy(ours))(x))
        assert _is_ours(ours, x) == dtype.is_floating_point
