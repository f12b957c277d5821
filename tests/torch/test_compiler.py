"""The compiler back end. Most tests leave Inductor out, since its compiles are slow."""

import copy
import functools
import importlib.metadata
import operator
import runpy
import sys
import tomllib
from pathlib import Path

import pytest
from processes import run_python
from test_torch import place as place

torch = pytest.importorskip("torch")
dwt = pytest.importorskip("depthwise.torch")
compiler = pytest.importorskip("depthwise.torch.compiler")
checkpoint = pytest.importorskip("torch.utils.checkpoint")
blocks = pytest.importorskip("fused_blocks")
nn, F = torch.nn, torch.nn.functional
Network, block, depthwise, image, norm = blocks.Network, blocks.block, blocks.depthwise, blocks.image, blocks.norm
pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit.*", "ignore:.*padding='same'.*")
ROOT = Path(__file__).parents[2]
BOTH = (("batch_norm", "relu6"), ("batch_norm", "relu6"))


def sample(cases, *default):
    """Each case's name, of which all but the given ones run only with --full."""
    assert set(default) <= set(cases)
    return [pytest.param(name, marks=[] if name in default else pytest.mark.full) for name in cases]


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.manual_seed(0)
    torch.compiler.reset()
    yield
    torch.compiler.reset()


@pytest.fixture
def no_inductor(monkeypatch):
    monkeypatch.setattr(
        torch._TorchCompileInductorWrapper,
        "__call__",
        lambda self, *arguments: torch._dynamo.lookup_backend("aot_eager")(*arguments),
    )


def compiled(model, fullgraph=True, **settings):
    return torch.compile(model, backend=compiler.backend, fullgraph=fullgraph, **settings)


def compare(model, *inputs, wrap=compiled, **settings):
    """Check the model against PyTorch, and return the entry of its first depthwise layer."""
    blocks.compare(model, wrap, *(inputs or [image()]), **settings)
    return next(entry for entry in dwt.compile_report() if "groups is 1" not in entry.reason)


def fused(entry):
    return entry.before, entry.after


@pytest.mark.parametrize("case", sample(blocks.NORM_CASES, "training", "frozen"))
def test_norms(place, no_inductor, case):
    assert fused(compare(blocks.NORM_CASES[case](), image(), image() + 1, device=place)) == BOTH


def test_a_3d_block(place, no_inductor):
    layer = depthwise((3, 1, 2), (2, 1, 1), (1, 0, 1), rank=3)
    assert fused(compare(block(layer=layer, rank=3), image(5, 3, 4), device=place)) == BOTH


@pytest.mark.full
def test_cumulative_average(no_inductor):
    """Dynamo ends its graph at such a norm, which reads its counter."""
    model = Network(lambda m, x: m.after(m.layer(x)), layer=depthwise(), after=norm(momentum=None))
    entry = compare(model, image(), image() + 1, wrap=functools.partial(compiled, fullgraph=False))
    assert entry.status == "replaced"


ACTIVATIONS = {
    "relu": lambda: nn.ReLU(inplace=True),
    "relu6": lambda: nn.ReLU6(inplace=True),
    "clamp": lambda: nn.Hardtanh(-0.5, 2.0),
    "leaky_relu": lambda: nn.LeakyReLU(0.2, inplace=True),
    "hard_swish": lambda: nn.Hardswish(inplace=True),
    "silu": lambda: nn.SiLU(inplace=True),
    "gelu": nn.GELU,
    "gelu_tanh": lambda: nn.GELU("tanh"),
}


@pytest.mark.parametrize("name", sample(ACTIVATIONS, "silu"))
def test_activations(place, no_inductor, name):
    model = block(ACTIVATIONS[name], depthwise(5, 2, 2))
    assert fused(compare(model, device=place)) == (("batch_norm", name), ("batch_norm", name))


def _same_padding(self, x):
    return self.after(self.layer(F.pad(self.before(x).relu(), (0, 1, 2, 1))))


def _changed_between(self, x):
    x = x * 1
    padded = F.pad(x, (1, 1, 1, 1))
    x[0] = 2
    return self.layer(padded) + x


def _changed_after_padding(self, x):
    x = x * 1
    x += self.layer(F.pad(x, (1, 1, 1, 1)))
    return x


def _statistics_read_between(self, x):
    normalized = self.before(x)
    mean = self.before.running_mean.clone()
    return self.layer(normalized) + mean[:, None, None]


def _gradients_switched_between(self, x):
    with torch.no_grad():
        normalized = self.before(x)
    return self.layer(normalized) + x


def _activated_as_a_statement(self, x):
    x = self.before(x)
    x.relu_()
    x = self.after(self.layer(x))
    x.relu_()
    return x


def _interleaved(self, x):
    flipped = self.layer.weight.flip(2)
    first, second = self.layer(x), F.conv2d(x, flipped, padding=1, groups=4)
    return self.after(first) + self.before(second)


NORM = ("batch_norm",)
# A function of the modules `before`, `layer` and `after`; the layer's padding; what is fused; a word of the reason.
NEIGHBOURS = {
    "padding": (_same_padding, 0, (("batch_norm", "relu", "pad"), NORM), ""),
    "padding with ones": (lambda m, x: m.layer(F.pad(x, (1, 1), value=1.0)), 0, ((), ()), ""),
    "cropping": (lambda m, x: m.layer(F.pad(x, (-1, 1))), 0, ((), ()), ""),
    "reflection": (lambda m, x: m.layer(F.pad(m.before(x), (1, 1, 1, 1), "reflect")), 0, ((), ()), ""),
    "activation alone": (lambda m, x: F.conv2d(m.layer(x).relu(), x[:, :, :1, :1]), 1, ((), ("relu",)), ""),
    "squeeze-excite": (lambda m, x: (z := F.silu(m.after(m.layer(x)))) * z.mean(), 1, ((), NORM), "Inductor"),
    "clamp": (lambda m, x: m.layer(m.before(x).clamp(0, 6)), 1, ((), ()), ""),
    "second readers": (
        lambda m, x: m.after(y := m.layer(a := m.before(x).relu())) + y * a,
        1,
        ((), ()),
        "second reader",
    ),
    "second reader of the norm": (lambda m, x: m.layer((n := m.before(x)).relu_()) + n, 1, ((), ()), "second reader"),
    "activated as a statement": (_activated_as_a_statement, 1, ((), NORM), "second reader"),
    "changed between": (_changed_between, 0, ((), ()), "may change"),
    "changed after padding": (_changed_after_padding, 0, ((), ()), "may change"),
    "statistics read between": (_statistics_read_between, 1, ((), ()), "may change"),
    "gradients switched between": (_gradients_switched_between, 1, ((), ()), "a mode"),
    "interleaved branches": (_interleaved, 1, ((), NORM), ""),
    "viewed": (lambda m, x: m.after(m.layer(x)).permute(0, 2, 3, 1).view(-1), 1, ((), NORM), ""),
}


@pytest.mark.parametrize("case", sample(NEIGHBOURS, "padding", "second readers"))
def test_neighbours(no_inductor, case):
    function, padding, expected, reason = NEIGHBOURS[case]
    entry = compare(Network(function, before=norm(), layer=depthwise(padding=padding), after=norm()))
    assert fused(entry) == expected
    assert reason in entry.reason and bool(reason) == bool(entry.reason)


@pytest.mark.parametrize("change", [torch.Tensor.neg_, pytest.param(lambda x: x[0].zero_(), marks=pytest.mark.full)])
def test_an_input_that_changes_after_its_norm(no_inductor, change):
    def function(self, x):
        normalized = self.before(x := x * 1)
        change(x)
        return self.layer(normalized) * x

    with torch.no_grad():
        assert "may change" in compare(Network(function, before=norm(), layer=depthwise())).reason


def test_a_frozen_norm_whose_input_changes_later(no_inductor):
    def function(self, x):
        x = x.detach() * 2
        x += self.layer(self.before(x).relu())
        return x

    model = Network(function, before=norm().eval().requires_grad_(False), layer=depthwise())
    assert "may change" in compare(model).reason


def test_a_norm_that_is_fused_in_only_its_second_call(no_inductor):
    model = Network(lambda m, x: m.shared(m.layer(m.shared(x).sin())), shared=norm(), layer=depthwise())
    assert fused(compare(model, image(), image() + 1)) == ((), NORM)


@pytest.mark.full
def test_a_training_norm_in_inference_mode(no_inductor):
    with torch.inference_mode():
        assert fused(compare(block())) == BOTH


@pytest.mark.parametrize(
    "function",
    [
        lambda m, x: m.layer(x).transpose_(1, 3).transpose(1, 2).view(-1),
        pytest.param(
            lambda m, x: m.after(m.layer(x)).transpose_(1, 3).transpose(1, 2).view(-1), marks=pytest.mark.full
        ),
        pytest.param(lambda m, x: m.layer(m.rows(x[0])).unsqueeze_(0), marks=pytest.mark.full),
    ],
)
def test_results_that_are_reshaped_in_place(no_inductor, function):
    model = Network(function, layer=depthwise(), after=norm(), rows=norm(7, 1))
    assert "reshaped in place" in compare(model).reason


@pytest.mark.parametrize("add", [operator.iadd, pytest.param(lambda y, x: x + y, marks=pytest.mark.full)])
def test_inference_is_one_kernel(place, no_inductor, add):
    model = Network(lambda m, x: add(m.block(x), x), block=block(layer=depthwise(bias=True))[:5]).eval()
    with torch.no_grad():
        assert fused(compare(model, device=place)) == (BOTH[0], (*BOTH[1], "add"))


@pytest.mark.full
def test_inference_mode(no_inductor):
    model = Network(_same_padding, before=norm(), layer=depthwise(padding=0), after=norm()).double().eval()
    with torch.inference_mode():
        x = image().double()
        torch.testing.assert_close(compiled(model)(x), model(x))
    assert fused(dwt.compile_report()[0]) == (("batch_norm", "relu", "pad"), NORM)


@pytest.mark.full
@pytest.mark.parametrize(
    "function",
    [
        lambda m, x: m.layer(x) + x.mean(0),
        lambda m, x: torch.add(m.layer(x), x, alpha=2),
        lambda m, x: (y := m.layer(x)) + y,
        lambda m, x: operator.iadd(x := x * 2, m.layer(x)) * x,
        lambda m, x: (x.mT.contiguous().mT + m.layer(x)).mT.view(-1),
    ],
)
def test_other_additions_are_left(no_inductor, function):
    with torch.no_grad():
        assert compare(Network(function, layer=depthwise())).status == "replaced"


def _conditional(self, x):
    """Each image has its own weights, as in timm's CondConv2d."""
    weights = (x.mean((1, 2, 3)).view(-1, 1, 1, 1, 1) * self.layer.weight).flatten(0, 1)
    return F.conv2d(x.reshape(1, -1, *x.shape[2:]), weights, padding=1, groups=weights.shape[0]).reshape(x.shape)


def _blur(self, x):
    taps = self.layer.weight.detach()[:1].expand(4, -1, -1, -1)
    return F.conv2d(F.pad(x, (1, 1, 1, 1), "reflect"), taps, stride=2, groups=4)


def _calling(function):
    return lambda: Network(function, layer=depthwise(bias=True))


LAYERS = {
    "multiplier": lambda: depthwise((3, 2), (1, 2), (2, 0), 2, True, dilation=(2, 1)),
    "same": lambda: depthwise((2, 4), 1, "same"),
    "valid": lambda: depthwise(3, 2, "valid"),
    "circular": lambda: depthwise(padding_mode="circular"),
    "transposed": lambda: nn.ConvTranspose2d(4, 8, 3, 2, 1, 1, groups=4),
    "transposed sum": lambda: nn.ConvTranspose2d(4, 2, 3, (2, 1), groups=2, dilation=2),
    "conditional": _calling(_conditional),
    "blur": _calling(_blur),
    "keywords": _calling(lambda m, x: F.conv2d(groups=4, weight=m.layer.weight, input=x, stride=[2])),
    "general": _calling(lambda m, x: torch.convolution(x, m.layer.weight, None, [1], [1], [1], False, [0], 4)),
    "aten": _calling(lambda m, x: torch.ops.aten.conv2d.default(x, m.layer.weight, None, [1, 2], [0, 0], [1, 1], 4)),
    "no batch": _calling(lambda m, x: m.layer(x[0])),
    "1-D": lambda: Network(lambda m, x: m.layer(x.flatten(2)), layer=depthwise(5, 2, 2, rank=1)),
}


@pytest.mark.parametrize("case", sample(LAYERS, "transposed", "conditional"))
def test_layers_are_replaced(place, no_inductor, case):
    model = LAYERS[case]()
    assert compare(model, image(channels_last=len(case) % 2), device=place).status == "replaced"
    run, x = compiled(model), image(channels_last=len(case) % 2).to(place, torch.float64).requires_grad_()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        (y := run(x)).sum().backward()
    assert not [event.name for event in profile.events() if event.name.startswith("aten::conv")]
    assert y.stride() == model(x).stride()


@pytest.mark.full
def test_one_dimension(place, no_inductor):
    assert fused(compare(block(rank=1), image(9), device=place)) == BOTH


@pytest.mark.full
@pytest.mark.parametrize("channels_last", [True, False])
def test_a_volume_with_other_settings_on_each_axis(place, no_inductor, channels_last):
    model = block(layer=depthwise((2, 3, 4), (3, 1, 2), (1, 2, 0), rank=3, dilation=(1, 2, 1)), rank=3)
    model.insert(2, nn.ZeroPad3d((0, 1, 2, 0, 1, 3)))
    entry = compare(model, image(5, 6, 7, channels_last=channels_last), device=place)
    assert fused(entry) == ((*BOTH[0], "pad"), BOTH[1])


@pytest.mark.full
def test_a_norm_along_another_axis_is_left(no_inductor):
    model = nn.Sequential(norm(5, 1), depthwise(rank=1), norm(5, 1))
    assert compare(model, torch.randn(4, 5)).status == "replaced"


@pytest.mark.full
def test_one_value_for_each_channel(no_inductor):
    model, x = block(), image(1, 1, batch=1)
    with pytest.raises(Exception, match="more than 1 value per channel"):
        compiled(model, fullgraph=False)(x)
    assert fused(compare(block().eval(), x)) == BOTH


def test_report(no_inductor):
    model = Network(
        lambda m, x: F.conv2d(m.stage(x), m.stage[1].weight, groups=4),
        stage=nn.Sequential(nn.Conv2d(4, 4, 1, groups=2), depthwise(), nn.SyncBatchNorm(4), block()[2:]),
    ).eval()
    compiled(model)(image())
    *lines, last = str(dwt.compile_report()).splitlines()
    assert [" ".join(line.split()) for line in lines] == [
        "stage.0 left not depthwise: 2 groups for 4 input channels",
        "stage.1 replaced conv the norm after it is left: it is a SyncBatchNorm",
        "stage.3.2 fused conv > batch_norm > relu6 the norm before it is left: it is a SyncBatchNorm",
        "stage.3.5 left not depthwise: groups is 1",
    ]
    assert last.startswith("test_compiler.py, line ")
    torch.compiler.reset()
    assert not dwt.compile_report()


@pytest.mark.full
@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda x, w: F.conv2d(x.cfloat(), w.cfloat(), groups=4), "type torch.complex64"),
        (lambda x, w: F.conv2d(x[:0], w, groups=4), "is empty"),
        (lambda x, w: torch.vmap(lambda each: F.conv2d(each, w, groups=4))(x), "torch.func"),
        (lambda x, w: torch.func.grad(lambda w: F.conv2d(x, w, groups=4).square().sum())(w), "torch.func"),
    ],
)
def test_what_the_kernels_lack_is_left(no_inductor, function, reason):
    x, w = image(), torch.randn(4, 1, 3, 3)
    torch.testing.assert_close(compiled(function)(x, w), function(x, w))
    [entry] = dwt.compile_report()
    assert entry.status == "left" and reason in entry.reason


@pytest.mark.parametrize("dynamic", [False, pytest.param(True, marks=pytest.mark.full)])
def test_converted_models(no_inductor, dynamic):
    model = nn.Sequential(block(), nn.ConvTranspose2d(4, 4, 2, groups=4))
    wrap = lambda model: compiled(dwt.convert(model), dynamic=dynamic)  # noqa: E731
    assert fused(compare(model, wrap=wrap)) == BOTH
    assert [entry.status for entry in dwt.compile_report()] == ["fused", "left", "replaced"]


def test_dynamic_shapes(place, no_inductor):
    inputs = [image(7, 6), image(9, 11, batch=2), image(12, 8, batch=5)]
    model = block(layer=depthwise(stride=2))
    assert fused(compare(model, *inputs, wrap=functools.partial(compiled, dynamic=True), device=place)) == BOTH
    assert len(dwt.compile_report()) == 2


@pytest.mark.full
def test_dynamic_padding(no_inductor):
    def function(self, x):
        x = self.before(x).relu()
        return self.layer(F.pad(x, (0, x.shape[3] % 2 + 1, 1, x.size(2) % 2)))

    model = Network(function, before=norm(), layer=depthwise(3, 2, 0))
    entry = compare(model, image(7, 9), image(8, 10), wrap=functools.partial(compiled, dynamic=True))
    assert entry.before == ("batch_norm", "relu", "pad") and len(dwt.compile_report()) == 1


@pytest.mark.parametrize("dtype", [torch.bfloat16, pytest.param(torch.float16, marks=pytest.mark.full)])
def test_autocast(place, no_inductor, dtype):
    model = nn.Sequential(norm(affine=False), depthwise(), nn.Conv2d(4, 4, 1, bias=False), block(nn.SiLU))
    wrap = lambda model: torch.autocast(place, dtype)(compiled(model))  # noqa: E731
    tolerance = 12 * torch.finfo(dtype).eps
    first = compare(model, image(12, 12), wrap=wrap, device=place, dtype=torch.float32, tolerance=tolerance)
    assert first.status == "replaced" and "works in torch.float32" in first.reason
    assert fused(dwt.compile_report()[2]) == (("batch_norm", "silu"),) * 2


@pytest.mark.parametrize("use_reentrant", [False, pytest.param(True, marks=pytest.mark.full)])
def test_checkpointing(no_inductor, use_reentrant):
    model = Network(lambda m, x: checkpoint.checkpoint(m.block, x, use_reentrant=use_reentrant), block=block())
    # Under a compiler the norms count each batch once, as they do without checkpoints.
    assert fused(compare(model, exact=Network(lambda m, x: m.block(x), block=model.block))) == BOTH
    assert saved_images(compiled(model), image().double().requires_grad_()) == 1


@pytest.mark.full
def test_branches_of_cond(no_inductor):
    model = Network(
        lambda m, x: torch.cond(
            x.sum() > 0, lambda x: m.block(x).contiguous(), lambda x: m.block(-x).contiguous(), [x]
        ),
        block=block().eval(),
    )
    exact = Network(lambda m, x: m.block(x if x.sum() > 0 else -x), block=model.block)
    compare(model, image(channels_last=False) + 1, image(channels_last=False) - 1, exact=exact)


def test_the_fused_function_is_fused_again(no_inductor):
    def function(self, x):
        settings = {"input_norm": self.before, "input_activation": "relu6", "norm": self.after}
        return dwt.fused_conv(x, self.layer.weight, padding=1, **settings)

    entry = compare(Network(function, before=norm(), layer=depthwise(), after=norm()))
    assert fused(entry) == (BOTH[0], NORM)


def saved_images(run, x):
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda each: saved.append(each) or each, lambda each: each):
        run(x)
    return sum(each.numel() * each.itemsize for each in saved if each.shape == x.shape) / (x.numel() * x.itemsize)


@pytest.mark.parametrize(
    ("channels_last", "dynamic"),
    [pytest.param(*each, marks=pytest.mark.full) for each in ((True, False), (False, False), (True, True))],
)
def test_with_inductor(place, channels_last, dynamic):
    model, inputs = nn.Sequential(blocks.pointwise(), block()), [image(channels_last=channels_last) for _ in range(2)]
    wrap = functools.partial(compiled, dynamic=dynamic)
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        assert fused(compare(model, *inputs, wrap=wrap, device=place, dtype=torch.float32, tolerance=1e-4)) == BOTH
    # The inputs of the two dense layers, and those of the two norms.
    assert saved_images(wrap(model), inputs[0].to(place).requires_grad_()) == 4


def test_a_norms_sums_are_read_only_behind_the_barrier(monkeypatch):
    readers = []

    def spy(module, _):
        for node in module.graph.nodes:
            if node.target == torch.ops.aten.sum.dim_IntList:
                readers.extend(node.users)
            elif node.target == torch.ops.aten.var_mean.correction:
                readers.extend(reader for result in node.users for reader in result.users)
        return torch._functorch.aot_autograd.make_boxed_func(module)

    traced = torch._dynamo.backends.common.aot_autograd(fw_compiler=spy)
    monkeypatch.setattr(torch._TorchCompileInductorWrapper, "__call__", lambda self, *arguments: traced(*arguments))
    compare(block())
    assert [each.target for each in readers] == [torch.ops.depthwise.barrier.default] * 4


def test_mode_and_options_reach_inductor(place):
    from torch._inductor import config
    from torch._inductor.custom_graph_pass import CustomGraphPass

    seen = []

    class Spy(CustomGraphPass):
        def __call__(self, graph):
            seen.append(config.triton.cudagraphs)

        def uuid(self):
            return None

    # With no other operator, no C++ compiler is needed.
    compare(depthwise(), wrap=functools.partial(compiled, options={"post_grad_custom_pre_pass": Spy()}), device=place)
    torch.compiler.reset()
    with config.patch(post_grad_custom_pre_pass=Spy()), torch.no_grad():
        compare(depthwise(), wrap=functools.partial(compiled, mode="reduce-overhead"), device=place)
    assert seen == [False, False, True]


def test_training_in_cuda_graphs(cuda):
    model = nn.Sequential(blocks.pointwise(), block(), block(nn.SiLU, depthwise(5, 2, 2)))
    compare(model, *(image() for _ in range(4)), wrap=functools.partial(compiled, mode="reduce-overhead"), device=cuda)


def test_the_entry_point_names_the_back_end():
    points = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["entry-points"]["torch_dynamo_backends"]
    assert importlib.metadata.EntryPoint("depthwise", points["depthwise"], "").load() is compiler.backend


@pytest.mark.full
def test_found_without_an_import_and_cached_on_disk(tmp_path):
    if "depthwise" not in importlib.metadata.entry_points(group="torch_dynamo_backends").names:
        pytest.skip("the package is not installed")
    code = """
        import torch
        layer, x = torch.nn.Conv2d(4, 4, 3, groups=4), torch.randn(2, 4, 5, 5, requires_grad=True)
        y = torch.compile(layer, backend="depthwise")(x)
        y.backward(y.detach())
        torch.testing.assert_close(y, layer(x))
        print(torch._dynamo.utils.counters["aot_autograd"]["autograd_cache_hit"])
    """
    assert [run_python(code, TORCHINDUCTOR_CACHE_DIR=str(tmp_path)) for _ in range(2)] == ["0", "1"]


def train(model, x, steps):
    optimiser, curve = torch.optim.SGD(model.parameters(), lr=0.02, momentum=0.9), []
    for _ in range(steps):
        optimiser.zero_grad()
        loss = (model(x) - x).square().mean()
        loss.backward()
        optimiser.step()
        curve.append(loss.item())
    return curve


@pytest.mark.full
def test_same_loss_curve_and_evaluation(place, no_inductor):
    theirs, x = nn.Sequential(block(), block(nn.SiLU)).to(place, torch.float64), image().to(place, torch.float64)
    ours = compiled(copy.deepcopy(theirs))
    curve = train(ours, x, 300)
    assert curve == pytest.approx(train(theirs, x, 300), rel=1e-6)
    assert curve[-1] < 0.5 * curve[0]
    with torch.no_grad():
        torch.testing.assert_close(ours.eval()(x), theirs.eval()(x), rtol=1e-6, atol=1e-6)


def train_as_rank(rank, folder):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard

    torch.distributed.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
    mesh = init_device_mesh("cpu", (2,))
    torch.distributed._DEFAULT_FIRST_BUCKET_BYTES = 500
    torch._TorchCompileInductorWrapper.__call__ = lambda self, *given: torch._dynamo.lookup_backend("aot_eager")(*given)

    def shard(model):
        for module in (*model, model):
            fully_shard(module, mesh=mesh)
        return model

    for wrap in [
        nn.parallel.DistributedDataParallel,
        # Dynamo splits the graph at each bucket, and these are tiny.
        functools.partial(nn.parallel.DistributedDataParallel, bucket_cap_mb=6e-4),
        shard,
        functools.partial(FullyShardedDataParallel, device_id=torch.device("cpu"), use_orig_params=True),
    ]:
        torch.compiler.reset()
        torch.manual_seed(0)
        theirs = nn.Sequential(*(Network(lambda m, x: m.block(x), block=block()) for _ in range(2))).double()
        ours, x = compiled(wrap(copy.deepcopy(theirs)), fullgraph=False), image(batch=4).double().chunk(2)[rank]
        assert train(ours, x, 4) == pytest.approx(train(wrap(theirs), x, 4), rel=1e-9), wrap
        assert "fused" in [entry.status for entry in dwt.compile_report()], wrap
    torch.distributed.barrier()
    torch.distributed.destroy_process_group()


@pytest.mark.full
@pytest.mark.skipif(sys.platform != "linux", reason="it needs fork and the loopback device's name")
def test_two_ranks_with_ddp_and_fsdp(tmp_path):
    code = f"""
        import sys
        sys.path += [{str(ROOT / "tests" / "torch")!r}, {str(ROOT / "tests" / "support")!r}]
        import torch.distributed.fsdp
        import test_compiler as tests
        torch.multiprocessing.start_processes(tests.train_as_rank, ({str(tmp_path)!r},), 2, start_method="fork")
        print("trained")
    """
    assert run_python(code, GLOO_SOCKET_IFNAME="lo", OMP_NUM_THREADS="1", CUDA_VISIBLE_DEVICES="") == "trained"


@pytest.mark.full
def test_example(monkeypatch):
    if "depthwise" not in importlib.metadata.entry_points(group="torch_dynamo_backends").names:
        pytest.skip("the package is not installed")
    assert runpy.run_path(str(ROOT / "examples" / "compiled.py"))["main"]() > 0.9
