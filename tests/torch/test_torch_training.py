"""Whole converted networks: trained, compiled, exported, checkpointed and distributed."""

import copy
import functools
import runpy
import sys
from pathlib import Path

import pytest
from processes import run_python
from test_torch import place as place

torch = pytest.importorskip("torch")
dwt = pytest.importorskip("depthwise.torch")
checkpoint = pytest.importorskip("torch.utils.checkpoint")
nn = torch.nn
pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit.*")
FORMATS = [torch.contiguous_format, torch.channels_last]


def networks(device="cpu", memory_format=torch.contiguous_format, dtype=torch.float64):
    """A converted network, the same unconverted, and an input."""
    torch.manual_seed(0)
    theirs = nn.Sequential(
        nn.Conv2d(4, 8, 3, stride=2, padding=1, groups=4),
        nn.Tanh(),
        nn.Conv2d(8, 4, 1),
        nn.ConvTranspose2d(4, 4, 4, stride=2, padding=1, groups=4),
    ).to(device, dtype, memory_format=memory_format)
    x = torch.randn(4, 4, 8, 6).to(device, dtype, memory_format=memory_format)
    return dwt.convert(copy.deepcopy(theirs)), theirs, x


def losses(model, x, steps, forward=None):
    optimiser, curve = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9), []
    for _ in range(steps):
        optimiser.zero_grad()
        loss = ((forward or model)(x) - x).square().mean()
        loss.backward()
        optimiser.step()
        curve.append(loss.item())
    return curve


@pytest.mark.parametrize("memory_format", FORMATS)
def test_same_loss_curve(place, memory_format):
    ours, theirs, x = networks(place, memory_format)
    curve = losses(ours, x, 40)
    assert curve == pytest.approx(losses(theirs, x, 40), rel=1e-9)
    assert curve[-1] < 0.8 * curve[0]


@pytest.mark.parametrize(
    ("backend", "memory_format", "dynamic"),
    [("aot_eager", FORMATS[0], True), ("inductor", FORMATS[1], False), ("inductor", FORMATS[0], False)],
)
def test_compiled(place, backend, memory_format, dynamic):
    ours, theirs, x = networks(place, memory_format)
    if backend == "inductor" and place == "cpu":
        del ours[1:3], theirs[1:3]  # with no other operator, no C++ compiler is needed
        theirs[1] = nn.ConvTranspose2d(8, 4, 4, 2, 1, groups=4).double()
        ours[1] = dwt.convert(copy.deepcopy(theirs[1]))
        for model in (ours, theirs):
            model[1].bias.requires_grad_(False)
    torch.compiler.reset()
    compiled = torch.compile(ours, backend=backend, fullgraph=True, dynamic=dynamic)
    assert losses(ours, x, 3, compiled) == pytest.approx(losses(theirs, x, 3), rel=1e-9)


def test_compiled_under_autocast(place):
    ours, _, x = networks(place, dtype=torch.float32)
    torch.compiler.reset()
    results = []
    for model in (ours, torch.compile(ours, backend="aot_eager", fullgraph=True)):
        with torch.autocast(place, torch.bfloat16):
            y = model(x)
        results.append((y, torch.autograd.grad(y.float().square().sum(), list(ours.parameters()))))
    assert results[1][0].dtype == torch.bfloat16
    torch.testing.assert_close(*results)


@pytest.mark.parametrize("strict", [False, True])
def test_exported(place, strict, tmp_path):
    ours, theirs, x = networks(place)
    shapes = [{0: torch.export.Dim("batch", max=64), 3: torch.export.Dim.AUTO}]
    torch.export.save(torch.export.export(ours, (x,), dynamic_shapes=shapes, strict=strict), tmp_path / "model.pt2")
    program, other = torch.export.load(tmp_path / "model.pt2"), torch.cat([x, x], 3)[:3]
    assert sum("depthwise" in str(node.target) for node in program.graph.nodes) == 2
    torch.testing.assert_close(program.module()(other), theirs(other))


@pytest.mark.parametrize("way", ["reentrant", "hooks", "selective", "offloaded"])
def test_checkpointed(place, way):
    ours, theirs, x = networks(place, torch.channels_last)
    options = {"use_reentrant": way == "reentrant"}
    if way == "selective":
        kept = [torch.ops.depthwise.convolution.default]
        options["context_fn"] = functools.partial(checkpoint.create_selective_checkpoint_contexts, kept)

    def forward(x):
        if way != "offloaded":
            return checkpoint.checkpoint(ours, x.detach().requires_grad_(), **options)
        # What comes back to the backward pass need not lie as it did in the forward one.
        with torch.autograd.graph.saved_tensors_hooks(lambda tensor: tensor.detach().contiguous(), lambda each: each):
            return ours(x)

    assert losses(ours, x, 3, forward) == pytest.approx(losses(theirs, x, 3), rel=1e-9)


def train_as_rank(rank, folder):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard

    torch.distributed.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
    mesh = init_device_mesh("cpu", (2,))

    def shard(model):
        for module in (model[0], model):
            fully_shard(module, mesh=mesh)
        return model

    for wrap, memory_format in [
        (nn.parallel.DistributedDataParallel, FORMATS[0]),
        (functools.partial(nn.parallel.DistributedDataParallel, gradient_as_bucket_view=True), FORMATS[1]),
        (shard, FORMATS[0]),
        (functools.partial(FullyShardedDataParallel, device_id=torch.device("cpu")), FORMATS[0]),
    ]:
        ours, theirs, x = networks("cpu", memory_format)
        curve = torch.tensor(losses(wrap(ours), x.chunk(2)[rank], 4), dtype=torch.float64)
        torch.distributed.all_reduce(curve)
        assert (curve / 2).tolist() == pytest.approx(losses(theirs, x, 4), rel=1e-9), wrap
    torch.distributed.barrier()
    torch.distributed.destroy_process_group()


@pytest.mark.skipif(sys.platform != "linux", reason="it needs fork and the loopback device's name")
def test_two_ranks_with_ddp_and_fsdp(tmp_path):
    code = f"""
        import sys, warnings
        sys.path.append({str(Path(__file__).parent)!r})
        import torch.distributed.fsdp
        import test_torch_training as tests
        warnings.filterwarnings("error", ".*strides.*")
        torch.multiprocessing.start_processes(tests.train_as_rank, ({str(tmp_path)!r},), 2, start_method="fork")
        print("trained")
    """
    assert run_python(code, GLOO_SOCKET_IFNAME="lo", OMP_NUM_THREADS="1", CUDA_VISIBLE_DEVICES="") == "trained"


def test_example_learns(capsys):
    example = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "train.py"))
    assert example["main"]() > 0.9
    assert "converted" in capsys.readouterr().out
