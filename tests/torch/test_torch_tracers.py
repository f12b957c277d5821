"""Converted models under torch.fx, TorchScript and the ONNX exporters."""

import copy
import io
import pickle

import pytest
from test_torch_convert import Scaled, _is_ours

torch = pytest.importorskip("torch")
dwt = pytest.importorskip("depthwise.torch")
fuse = pytest.importorskip("torch.fx.experimental.optimization").fuse
nn = torch.nn
pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit.*", "ignore::DeprecationWarning", "ignore::FutureWarning")


def _networks(rank=2, **options):
    """A converted network, the same unconverted, and an input."""
    torch.manual_seed(0)
    theirs = nn.Sequential(
        getattr(nn, f"Conv{rank}d")(4, 4, 3, groups=4, **options),
        getattr(nn, f"BatchNorm{rank}d")(4),
        getattr(nn, f"ConvTranspose{rank}d")(4, 4, 3, groups=4),
    )
    x = torch.randn((2, 4, 8, 7)[: rank + 2])
    theirs(x)  # gives the batch norm statistics
    return dwt.convert(copy.deepcopy(theirs.eval())), theirs, x


def _statuses(model):
    return {entry.status for entry in dwt.report(model)}


@pytest.mark.parametrize("rank", [1, 2])
def test_fx_records_the_same_graph_and_keeps_the_kernels(rank):
    ours, theirs, x = _networks(rank)
    traced = torch.fx.symbolic_trace(ours)
    assert traced.code == torch.fx.symbolic_trace(theirs).code
    for model in (ours, traced, copy.deepcopy(traced), pickle.loads(pickle.dumps(traced)), dwt.convert(traced)):
        assert _is_ours(model, x) and _statuses(model) == {"converted"}
        torch.testing.assert_close(model(x), theirs(x))
    torch.testing.assert_close(torch.jit.script(traced)(x), theirs(x))
    torch.testing.assert_close(torch.compile(traced, backend="eager", fullgraph=True)(x), theirs(x))
    assert _statuses(dwt.revert(traced)) == {"convertible"} and not _is_ours(traced, x)
    assert _statuses(ours) == {"convertible"}  # the two share their layers


@pytest.mark.parametrize("rank", [1, 2])
def test_fx_folds_batch_norms(rank):
    ours, theirs, x = _networks(rank)
    folded = fuse(ours)
    assert [node.target for node in folded.graph.nodes if node.op == "call_module"] == ["0", "2"]
    assert _is_ours(folded, x)
    torch.testing.assert_close((folded(x), ours(x)), (theirs(x),) * 2)


def test_a_shallow_copy_of_a_traced_layer_has_its_own_settings():
    ours, theirs, x = _networks()
    torch.fx.symbolic_trace(ours)
    layer = copy.copy(ours[0])
    layer.stride = theirs[0].stride = (2, 2)
    assert _is_ours(layer, x)
    torch.testing.assert_close(layer(x), theirs[0](x))


@pytest.mark.parametrize("kind", [nn.Conv2d, Scaled])
def test_hooks_run_once_after_fx_tracing(kind):
    model, x = nn.Sequential(kind(4, 4, 3, groups=4)), torch.randn(2, 4, 8, 7)
    model[0].register_forward_hook(lambda module, x, y: y + 1)
    expected, traced = model(x), torch.fx.symbolic_trace(dwt.convert(model))
    assert _is_ours(traced, x)
    torch.testing.assert_close(traced(x), expected)


@pytest.mark.parametrize(
    ("rank", "options"), [(1, {"padding": "same"}), (2, {}), (2, {"padding": 1, "padding_mode": "reflect"})]
)
def test_torchscript_holds_pytorchs_convolution(rank, options):
    ours, theirs, x = _networks(rank, **options)
    for made in (torch.jit.trace(ours, -x), torch.jit.script(ours)):
        torch.jit.save(made, file := io.BytesIO())
        torch.testing.assert_close(torch.jit.load(io.BytesIO(file.getvalue()))(x), theirs(x))
    assert _is_ours(ours, x)


def test_functionalize():
    ours, theirs, x = _networks()
    torch.testing.assert_close(torch.func.functionalize(ours)(x), theirs(x))


@pytest.mark.parametrize("dynamo", [False, True])
def test_onnx_export(dynamo, tmp_path):
    onnx, runtime = pytest.importorskip("onnx"), pytest.importorskip("onnxruntime")
    if dynamo:
        pytest.importorskip("onnxscript")
    (ours, theirs, x), path = _networks(), str(tmp_path / "model.onnx")
    torch.onnx.export(ours, (x,), path, input_names=["x"], dynamo=dynamo)
    assert [node.op_type for node in onnx.load(path).graph.node] == ["Conv", "ConvTranspose"]
    (y,) = runtime.InferenceSession(path).run(None, {"x": x.numpy()})
    torch.testing.assert_close(torch.from_numpy(y), theirs(x))
    assert _is_ours(ours, x)
