"""`convert`, `revert` and `report` on the language models of transformers, beside the stock models."""

import copy
import functools
import inspect
import io
import os
import runpy
import subprocess
import sys
import types
from pathlib import Path

import pytest

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

from language_models import FAMILIES, build, generate, tokens, train  # noqa: E402
from torch.utils._python_dispatch import TorchDispatchMode  # noqa: E402

import depthwise.torch as dwt  # noqa: E402
from depthwise.torch.transformers import mixers  # noqa: E402

ROOT = Path(__file__).parents[2]
# The oldest version that is claimed, and the last before it.
OLDEST, TOO_OLD = "5.15.0", "5.14.1"
assert_close = functools.partial(torch.testing.assert_close, rtol=1e-3, atol=1e-4)


def families(*default, among=FAMILIES):
    marked = [pytest.param(name, marks=() if name in default else pytest.mark.full) for name in among]
    return pytest.mark.parametrize("family", marked)


FEW = ("mamba", "mamba2", "lfm2", "qwen3_5_text")


@pytest.fixture(params=["cpu", "cuda"])
def place(request, monkeypatch):
    if request.param == "cuda" and not torch.cuda.is_available():
        pytest.skip("PyTorch has no CUDA device")
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    return request.param


def pair(family, place="cpu", **settings):
    stock = build(family, **settings).to(place)
    return dwt.convert(copy.deepcopy(stock)), stock


def kernels_of(work):
    """Whose kernels run the depthwise convolutions, in either pass. This is a check on `report` too."""
    found = set()

    class Watcher(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            if "conv" in func.name():
                found.add("ours" if func.namespace == "depthwise" else "stock")
            return func(*args, **(kwargs or {}))

    with Watcher():
        work()
    return found


def statuses(model):
    return {entry.status for entry in dwt.report(model)}


def first_mixer(model):
    return next(filter(mixers.is_mixer, model.modules()))


@families("mamba2", "lfm2")
def test_a_family_gives_the_stock_results_on_our_kernels(family, place):
    ours, stock = pair(family, place)
    assert (statuses(ours), statuses(stock)) == ({"converted"}, {"convertible"})
    for work in (train, generate):
        assert_close(work(ours), work(stock))
        assert kernels_of(lambda work=work: work(ours)) == {"ours"}
    assert kernels_of(lambda: generate(stock)) == {"stock"}
    assert [*map(type, dwt.revert(ours).modules())] == [*map(type, stock.modules())]
    assert kernels_of(lambda: generate(ours)) == {"stock"}


@families("lfm2", among=FEW)
@pytest.mark.parametrize("options", [{"num_beams": 3}, {"padding": 4}], ids=str)
def test_ways_to_generate(family, options, place):
    ours, stock = pair(family, place)
    assert_close(generate(ours, **options), generate(stock, **options))


@families("lfm2", among=FEW)
def test_chunked_prefill(family, place):
    ours, stock = pair(family, place)
    if transformers.__version__ == OLDEST and family in ("mamba", "mamba2"):
        # This version's `generate` looks for `past_key_values`, and these families call their cache `cache_params`.
        for model in (stock, ours):
            with pytest.raises(ValueError, match="Cannot use prefill chunking without a cache"):
                generate(model, prefill_chunk_size=5)
    else:
        assert_close(generate(ours, prefill_chunk_size=5), generate(stock, prefill_chunk_size=5))


@families("lfm2", among=FEW)
def test_chunks_that_are_fed_through_the_cache(family, place):
    @torch.no_grad()
    def logits(model):
        names = inspect.signature(model.forward).parameters
        name = next(each for each in ("cache", "cache_params", "past_key_values") if each in names)
        cache, found = None, []
        # Two chunks are shorter than the filter, and the single step is a decoding step.
        for chunk in tokens(model).split([2, 5, 1, 3], dim=1):
            result = model(chunk, use_cache=True, **{name: cache})
            cache = result[name]
            found.append(result.logits)
        return found

    ours, stock = pair(family, place)
    assert_close(logits(ours), logits(stock))
    assert kernels_of(lambda: logits(ours)) == {"ours"}


@pytest.mark.parametrize("use_cache", [False, True])
@pytest.mark.parametrize("lengths", [(4, 1, 6), (1, 1)])
def test_packed_sequences_give_what_they_do_apart(lengths, use_cache, place):
    ours, stock = pair("lfm2", place)
    packed, sizes = tokens(ours, 1, sum(lengths)), torch.tensor(lengths, device=place)
    ids = torch.repeat_interleave(sizes).int()[None]
    # A mask of its own keeps attention apart, with or without a cache.
    allowed = (ids[..., None] == ids).tril()[None]
    mask = {"full_attention": allowed, "conv": None}
    positions = torch.cat([torch.arange(length, device=place) for length in lengths])[None]
    found = ours(packed, attention_mask=mask, position_ids=positions, seq_idx=ids, use_cache=use_cache).logits
    assert_close(found, torch.cat([stock(part).logits for part in packed.split(lengths, dim=1)], dim=1))


def test_gradients_flow_through_the_cache(place):
    def gradients(model):
        ids = tokens(model)
        cache = model(ids[:, :-1], use_cache=True).past_key_values
        return torch.autograd.grad(model(ids[:, -1:], past_key_values=cache).logits.std(), [*model.parameters()])

    assert_close(*map(gradients, pair("lfm2", place)))


@families(among=FEW)
def test_autocast(family, place):
    with torch.autocast(place, torch.bfloat16):
        found, expected = (train(model)[0].float() for model in pair(family, place))
    assert (found - expected).norm() < 0.05 * expected.norm()


def test_an_activation_that_the_kernels_lack():
    assert_close(*map(generate, pair("mamba2", hidden_act="gelu")))


@families("lfm2", among=FEW)
@pytest.mark.parametrize("is_reentrant", [False, True])
def test_checkpointing(family, is_reentrant, place):
    ours, stock = pair(family, place)
    ours.gradient_checkpointing_enable({"use_reentrant": is_reentrant})
    assert_close(train(ours), train(stock))
    assert kernels_of(lambda: train(ours)) == {"ours"}


@families("lfm2", among=FEW)
def test_compiled_decoding_with_a_static_cache(family, place):
    ours, stock = pair(family, place)
    targets = set()

    def backend(graph, inputs):
        targets.update(str(node.target) for node in graph.graph.nodes if node.op == "call_function")
        return torch._dynamo.lookup_backend("inductor" if place == "cuda" else "aot_eager")(graph, inputs)

    torch.compiler.reset()
    settings = transformers.CompileConfig(fullgraph=True, backend=backend, mode=None)
    settings._compile_all_devices = True
    expected = generate(stock, cache_implementation="static", disable_compile=True)
    assert_close(generate(ours, cache_implementation="static", compile_config=settings), expected)
    assert {each for each in targets if "conv" in each} == {"depthwise.causal_conv1d_update.default"}


@pytest.mark.full
def test_a_compiled_stock_model_and_a_converted_one_keep_their_own_kernels():
    def backend(graph, inputs):
        graphs.append(graph.code)
        return graph

    torch.compiler.reset()
    graphs, models = [], pair("lfm2")
    assert_close(*(train(torch.compile(model, fullgraph=True, backend=backend))[0] for model in models))
    assert ["depthwise" in code for code in graphs] == [True, False]


def test_copies_pickles_and_saved_models(tmp_path):
    (ours, stock), file = pair("mamba2"), io.BytesIO()
    torch.save(ours, file)
    for other in (copy.deepcopy(ours), torch.load(io.BytesIO(file.getvalue()), weights_only=False)):
        assert kernels_of(lambda other=other: generate(other)) == {"ours"}
        assert_close(generate(other), generate(stock))
    ours.save_pretrained(tmp_path)
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    assert statuses(loaded) == {"convertible"}
    assert_close(generate(loaded), generate(stock))


def test_converting_twice_changes_nothing_and_keeps_the_signature():
    ours, stock = pair("lfm2")
    kinds = [*map(type, ours.modules())]
    assert [*map(type, dwt.convert(ours).modules())] == kinds
    assert inspect.signature(first_mixer(ours).forward) == inspect.signature(first_mixer(stock).forward)


def test_a_users_subclass_keeps_its_own_code():
    stock = build("lfm2")

    class Doubled(type(first_mixer(stock))):
        def forward(self, *args, **kwargs):
            return 2 * super().forward(*args, **kwargs)

    first_mixer(stock).__class__ = Doubled
    ours = dwt.convert(copy.deepcopy(stock))
    assert_close(generate(ours), generate(stock))
    assert kernels_of(lambda: generate(copy.deepcopy(ours))) == {"ours"}
    assert type(first_mixer(dwt.revert(ours))) is Doubled


def test_a_subclass_that_finds_another_method_by_super():
    """From Python 3.12 on, `super().name` has an instruction of its own."""
    stock = build("lfm2")
    kind = type(first_mixer(stock))
    base = type("Base", (kind,), {"mix": kind.forward, "__module__": kind.__module__})

    class Doubled(base):
        def forward(self, *args, **kwargs):
            return 2 * super().mix(*args, **kwargs)

    first_mixer(stock).__class__ = Doubled
    ours = dwt.convert(copy.deepcopy(stock))
    assert_close(generate(ours), generate(stock))
    assert kernels_of(lambda: generate(ours)) == {"ours"}


def test_a_subclass_that_passes_our_methods_by_is_left():
    model = build("lfm2")
    Lfm2ShortConv = type(first_mixer(model))

    class Direct(Lfm2ShortConv):
        def forward(self, *args, **kwargs):
            return Lfm2ShortConv.forward(self, *args, **kwargs)

    first_mixer(model).__class__ = Direct
    assert_is_left(model, "Direct convolves in its own way")


def test_a_decorator_without_functools_wraps(monkeypatch):
    stock = build("lfm2")
    kind = type(first_mixer(stock))
    inner = kind.forward
    monkeypatch.setattr(kind, "forward", lambda self, *args, **kwargs: 2 * inner(self, *args, **kwargs))
    ours = dwt.convert(copy.deepcopy(stock))
    assert_close(generate(ours), generate(stock))
    assert kernels_of(lambda: generate(ours)) == {"ours"}


def test_a_filter_in_a_wrapper_like_pefts(monkeypatch):
    class Wrapper(torch.nn.Module):
        """PEFT puts one in place of each of its `modules_to_save`."""

        def __init__(self, layer):
            super().__init__()
            self.saved = torch.nn.ModuleDict({"default": layer})

        def __getattr__(self, name):
            if name in ("weight", "bias", "kernel_size"):
                return getattr(self.saved["default"], name)
            return super().__getattr__(name)

    stock = build("lfm2")
    first_mixer(stock).conv = Wrapper(first_mixer(stock).conv)
    ours = dwt.convert(copy.deepcopy(stock))
    for work in (train, generate):
        assert kernels_of(lambda work=work: work(ours)) == {"ours"}
        assert_close(work(ours), work(stock))
    assert statuses(ours) == {"converted"}
    assert [*map(type, dwt.revert(ours).modules())] == [*map(type, stock.modules())]
    monkeypatch.setattr(sys.modules["transformers"], "__version__", TOO_OLD)
    assert_is_left(stock, f"transformers is {TOO_OLD}")


def test_a_mixer_under_a_hook_like_accelerates():
    model = build("lfm2")
    mixer = first_mixer(model)
    mixer._old_forward = mixer.forward
    mixer.forward = lambda *args, **kwargs: mixer._old_forward(*args, **kwargs)
    assert kernels_of(lambda: generate(dwt.convert(model))) == {"ours"} and statuses(model) == {"converted"}
    assert kernels_of(lambda: generate(dwt.revert(model))) == {"stock"}


def test_tensors_that_the_kernels_lack_go_to_transformers():
    mixer = first_mixer(pair("lfm2")[0]).to(torch.complex64)
    x = torch.ones(1, 5, 32, dtype=torch.complex64)
    assert kernels_of(lambda: mixer(x)) == {"stock"} and statuses(mixer) == {"left"}


def test_a_dilated_mixer():
    modeling = pytest.importorskip("transformers.models.qwen4_moe.modeling_qwen4_moe")
    # The rest of this layer is a table of n-grams, which is large.
    stock = modeling.Qwen4MoeTextPLELayer.__new__(modeling.Qwen4MoeTextPLELayer)
    torch.nn.Module.__init__(stock)
    stock.conv1d, x = torch.nn.Conv1d(8, 8, 4, dilation=3, groups=8), torch.randn(2, 20, 8)
    ours = dwt.convert(copy.deepcopy(stock))
    assert_close(ours._short_conv(x, None), stock._short_conv(x, None))
    assert kernels_of(lambda: ours._short_conv(x, None)) == {"ours"}


def map_kernel(model, name, forward):
    """Map a kernel into a model with the `kernels` package, which resets all the others."""
    if not transformers.utils.is_kernels_available():
        pytest.skip("transformers has no kernels package")
    import kernels

    class Repository:
        def load(self):
            return type("Layer", (torch.nn.Module,), {"forward": forward})

    with kernels.use_kernel_mapping({name: {"cpu": Repository()}}, inherit_mapping=False):
        kernels.kernelize(model, mode=kernels.Mode.INFERENCE, device="cpu")


def test_other_mapped_kernels_stay_and_mapping_does_not_undo_convert():
    def zeros(self, hidden_states):
        return hidden_states * 0

    before, after = build("lfm2"), dwt.convert(build("lfm2"))
    for model in (before, after):
        map_kernel(model, "RMSNorm", zeros)
        assert kernels_of(lambda model=model: generate(dwt.convert(model) if model is before else model)) == {"ours"}
        assert not model(tokens(model)).logits.any() and not dwt.revert(model)(tokens(model)).logits.any()


def test_a_kernel_that_keeps_the_states_itself_stays():
    def unfiltered(self, conv1d, hidden_states, cache, layer_idx, activation=None, state_idx=0, **kwargs):
        return hidden_states

    model = dwt.convert(build("lfm2"))
    if not hasattr(inspect.getmodule(type(model)), "causal_conv1d_forward"):
        pytest.skip("this version has no such function")
    map_kernel(model, "causal_conv1d_forward", unfiltered)
    assert not kernels_of(lambda: model(tokens(model), use_cache=False))
    assert dwt.report(model)[0][2:] == ("left", "another kernel is mapped to causal_conv1d_forward")


def test_training_leaves_out_a_function_that_would_convolve_in_our_place(monkeypatch):
    stock = build("mamba2")
    expected = train(stock)

    def fused(*args, **kwargs):
        pytest.fail("the fused function ran")

    fused.__module__ = type(stock).__module__
    monkeypatch.setattr(inspect.getmodule(type(stock)), "mamba2_split_conv1d_scan_combined", fused)
    mixers._converted.cache_clear()
    assert_close(train(dwt.convert(stock)), expected)


def test_report_counts_the_calls():
    ours, stock = pair("mamba2")
    assert [entry[2:] for entry in dwt.report(ours, input_ids=tokens(ours))] == [("converted", "", 1, 0)] * 2
    assert [entry[2:] for entry in dwt.report(ours, lambda: generate(ours))] == [("converted", "", 4, 0)] * 2
    assert [entry[2:] for entry in dwt.report(ours, lambda: train(ours))] == [("converted", "", 1, 0)] * 2
    assert [entry[2:] for entry in dwt.report(stock, lambda: generate(stock))] == [("convertible", "", 0, 4)] * 2


def assert_is_left(model, reason):
    kinds = [*map(type, model.modules())]
    with pytest.warns(UserWarning, match=reason) as warned:
        dwt.convert(model)
    assert [each.filename for each in warned] == [__file__] and [*map(type, model.modules())] == kinds
    assert all(entry.status == "left" and reason in entry.reason for entry in dwt.report(model))
    assert kernels_of(lambda: generate(model)) == {"stock"}


@pytest.mark.parametrize("version", ["4.57.6", TOO_OLD, "6.0.0.dev0"])
def test_another_version_gives_a_warning_and_the_stock_model(version, monkeypatch):
    ours, stock = pair("mamba2")
    monkeypatch.setattr(sys.modules["transformers"], "__version__", version)
    assert_is_left(stock, f"transformers is {version}")
    with pytest.warns(UserWarning, match="leaves the convolutions of Mamba2Mixer"):
        assert statuses(copy.deepcopy(ours)) == {"left"}


def test_a_function_with_a_new_parameter_gives_a_warning_and_the_stock_model(monkeypatch):
    model = build("lfm2")
    modeling = inspect.getmodule(type(model))
    known = modeling.causal_conv1d_update

    def update(hidden_states, conv_state, weight, bias=None, activation=None, stride=1):
        return known(hidden_states, conv_state, weight, bias, activation)

    update.__module__ = modeling.__name__
    monkeypatch.setattr(modeling, "causal_conv1d_update", update)
    mixers._converted.cache_clear()
    assert_is_left(model, "unknown parameters")


def test_a_replaced_forward_method_gives_a_warning():
    model = build("lfm2")
    mixer, forward = first_mixer(model), type(first_mixer(model)).forward
    mixer.forward = types.MethodType(lambda *args, **kwargs: forward(*args, **kwargs), mixer)
    assert_is_left(model, "has been replaced")


@pytest.mark.full
def test_the_example(capsys):
    runpy.run_path(str(ROOT / "examples" / "language_model.py"), run_name="__main__")
    assert "converted  8 reached, 0 missed" in capsys.readouterr().out


def beside(version, folder):
    """Return an environment in which that version of transformers, and what it needs, comes first."""
    install = [sys.executable, "-m", "pip", "install", "-q", "--no-compile", "--target", folder]
    subprocess.run([*install, f"transformers=={version}"], check=True)
    paths = [folder, ROOT / "tests" / "support", *filter(None, [os.environ.get("PYTHONPATH")])]
    # The newer huggingface_hub that it hides has a plugin for pytest, which would not be found.
    return os.environ | {"PYTHONPATH": os.pathsep.join(map(str, paths)), "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}


@pytest.mark.full
def test_version_that_is_oldest(tmp_path):
    command = [sys.executable, "-m", "pytest", "-q", "--full", __file__, "-k", "not test_version_that"]
    done = subprocess.run(command, env=beside(OLDEST, tmp_path), cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout


@pytest.mark.full
def test_version_that_is_too_old(tmp_path):
    code = (
        "import language_models, test_transformers\n"
        f"for family in {FEW}:\n"
        f"    test_transformers.assert_is_left(language_models.build(family), 'transformers is {TOO_OLD}')"
    )
    options = {"env": beside(TOO_OLD, tmp_path), "cwd": Path(__file__).parent, "capture_output": True, "text": True}
    done = subprocess.run([sys.executable, "-c", code], **options)
    assert done.returncode == 0, done.stderr
