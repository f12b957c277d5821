"""The tuner, with made-up timings and a clock that stands still."""

import itertools
import json
import os
import random
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
import trials
from cases import Case
from simulator import HOPPER, SimulatedRuntime

import depthwise as dw
from depthwise import reference, runtimes
from depthwise.cli import main
from depthwise.engine import compile, specialize, workers
from depthwise.selection import heuristics, results
from depthwise.selection.entries import Winner
from depthwise.tuning import compiling, efforts, harness, search
from depthwise.tuning.efforts import Level
from depthwise.tuning.race import Race
from depthwise.tuning.shortlist import shortlist

CASE = Case((12, 12), 32)
OPERANDS = CASE.operands()


@pytest.fixture
def untimed(own_cache, monkeypatch):
    """Few candidates, and no deadline."""
    monkeypatch.setattr(search, "monotonic", lambda: 0.0)
    for count, name in enumerate(efforts.LEVELS, 3):
        monkeypatch.setitem(efforts.LEVELS, name, Level(count, 9, count))


@pytest.fixture
def timed(untimed, monkeypatch):
    """The recipes that were timed. Each is faster than the one before."""
    recipes = []

    def timer(self, recipe):
        recipes.append(recipe)
        seconds = 0.9 ** len(recipes)
        return lambda: seconds

    monkeypatch.setattr(harness.Harness, "timer", timer)
    return recipes


@pytest.fixture
def command(capfd):
    def run(*arguments):
        with pytest.raises(SystemExit) as stop:
            main([str(argument) for argument in arguments])
        out, err = capfd.readouterr()
        return out if stop.value.code == 0 else err

    return run


def _winner(timers):
    race = Race("default", timers.pop("default"))
    for name, timer in timers.items():
        race.enter(name, timer)
    return race, race.final(race.heats(lambda: True), lambda: True)


def test_slow_and_failing_runners_are_dropped_early():
    def fail():
        raise dw.DeviceError("no launch")

    race, outcome = _winner({"default": lambda: 4, "slow": lambda: 9, "failing": fail, "fast": lambda: 3})
    assert outcome == ("fast", 3, 4)
    assert len(race.times["slow"]) == 1 and "failing" not in race.times


@pytest.mark.parametrize("times", [[0.99], [0.5, 1.4, 0.95, 0.7, 1.2]])
def test_the_default_stays_unless_beaten_by_more_than_the_noise(times):
    assert _winner({"default": lambda: 1, "rival": itertools.cycle(times).__next__})[1] == ("default", 1, 1)


def test_noise_alone_seldom_wins():
    noisy = random.Random(0)
    outcomes = [_winner(dict.fromkeys(["default", *"abcdefgh"], lambda: noisy.gauss(1, 0.1))) for _ in range(100)]
    assert sum(outcome[0] != "default" for _, outcome in outcomes) <= 12


def test_the_shortlist_has_each_schedule_and_other_group_sizes():
    case = Case((28, 28), 96, (7, 7), padding=((3, 3), (3, 3)), dtype="bfloat16")
    default = heuristics.choose(trials.layer_of(case).problem, HOPPER)
    rivals = shortlist(default, efforts.LEVELS["exhaustive"])
    assert len(set(rivals)) == len(rivals) < efforts.LEVELS["exhaustive"].candidates and default not in rivals
    assert {"registers", "banded", "interleaved"} <= {recipe.name for recipe in (default, *rivals[:5])}
    default = heuristics.choose(trials.layer_of(replace(case, dtype="float32")).problem, HOPPER)
    assert len({recipe.group_size for recipe in shortlist(default, efforts.LEVELS["rapid"])}) > 1


@pytest.mark.parametrize("device", ["cpu", "simulated"], indirect=True)
def test_the_fastest_is_stored_and_then_used(device, timed):
    earlier = CASE.plan(*OPERANDS, device=device)
    plan = CASE.plan(*OPERANDS, device=device, tune="normal")
    assert len(timed) == 4 and plan.schedule == timed[-1].schedule != earlier.schedule
    CASE.check(plan(OPERANDS[0]), CASE.expected(*OPERANDS))
    for tune in ("off", "rapid", "normal"):
        assert CASE.plan(*OPERANDS, device=device, tune=tune).schedule == plan.schedule
    assert len(timed) == 4
    CASE.plan(*OPERANDS, device=device, tune="exhaustive")
    assert len(timed) == 9


def test_real_timers_on_every_back_end(device, untimed):
    case = Case((1, 4), 2, (1, 2), padding=((0, 0), (1, 0)))  # OpenCL on a CPU compiles slowly
    x, w, bias = case.operands()
    with dw.autotune("rapid") as found:
        y = case.convolve(x, w, bias, device=device)
        grads = case.weight_gradient(x, y, w.shape, bias=True, device=device)
    case.check(y, case.expected(x, w, bias))
    case.check_weight_gradients(grads, case.expected_weight_gradients(x, y), y)
    assert len(found) == 2 and all(result.candidates > 1 for result in found)
    assert all(0 < result.best_us <= result.default_us for result in found)


@pytest.mark.parametrize("device", ["cpu", "simulated", "cuda"], indirect=True)
@pytest.mark.parametrize(("layout", "dtype"), [("NCHW", "bfloat16"), ("NLC", "float32")])
def test_right_candidates_pass_the_check_in_each_pass(device, layout, dtype, timed):
    case = Case((10, 22), 16, stride=(2, 2), multiplier=2, layout=layout, dtype=dtype, activation="silu")
    x, w, bias = case.operands()
    with dw.autotune("rapid") as found:
        y = case.convolve(x, w, bias, device=device)
        case.check_input_gradient(case.input_gradient(y, w, x.shape, device=device), case.expected_input_gradient(y, w))
        case.weight_gradient(x, y, w.shape, device=device)
    assert [result.candidates for result in found] == [3, 3, 3]


@pytest.mark.parametrize("device", ["cpu", "simulated", "cuda"], indirect=True)
def test_8_bit_candidates_get_their_own_weights(device, timed):
    rng, quant = np.random.default_rng(0), dw.Quant((0.5, 3), (0.004, 0), (0.7, -5))
    x, w = (rng.integers(-127, 128, shape).astype(np.int8) for shape in ((2, 12, 12, 32), (3, 3, 32)))
    y = dw.plan(x, w, quant=quant, device=device, tune="normal")(x)
    assert np.array_equal(y, reference.quantized_conv2d(x, w, None, quant))
    assert len(timed) == 4 and len({recipe.name for recipe in timed}) > 1


def test_candidates_that_are_wrong_or_fail_are_not_timed(simulated, timed, monkeypatch):
    load, turns = SimulatedRuntime.load, itertools.count()

    def spoiled(runtime, spec):
        program, turn = load(runtime, spec), next(turns)
        if turn == 1:
            raise dw.DeviceError("no build")
        if turn in (2, 3):
            program.launch = lambda *arguments: 1 / (turn - 2)  # fails, or writes nothing
        return program

    monkeypatch.setattr(SimulatedRuntime, "load", spoiled)
    plan = CASE.plan(*OPERANDS, device=simulated, tune="exhaustive")
    assert len(timed) == 2
    CASE.check(plan(OPERANDS[0]), CASE.expected(*OPERANDS))


def test_a_spent_budget_ends_the_search(simulated, timed, monkeypatch):
    monkeypatch.setattr(search, "monotonic", lambda: 10.0 * len(timed))
    CASE.plan(*OPERANDS, device=simulated, tune="exhaustive", budget=35)
    assert len(timed) == 3


def test_a_search_that_is_cut_short_keeps_the_stored_winner(simulated, timed, monkeypatch):
    winner = CASE.plan(*OPERANDS, device=simulated, tune="rapid").schedule
    monkeypatch.setattr(search, "monotonic", itertools.count(step=10).__next__)
    plan = CASE.plan(*OPERANDS, device=simulated, tune="exhaustive", budget=1)
    assert plan.schedule == winner != timed[0].schedule and "rapid tuning" in plan.explain()


def test_a_greater_effort_races_the_stored_winner(simulated, untimed, monkeypatch):
    runtime, problem = runtimes.get(simulated), trials.layer_of(CASE).problem
    outsider = max(heuristics.candidates(problem, runtime.target), key=lambda recipe: recipe.cost())
    results.store(problem, runtime.device, Winner("rapid", 2.4, outsider.schedule, 1, 2, 1, 3))
    monkeypatch.setattr(
        harness.Harness, "timer", lambda self, recipe: lambda: 1 + (recipe.schedule != outsider.schedule)
    )
    plan = CASE.plan(*OPERANDS, device=simulated, tune="exhaustive")
    assert plan.schedule == outsider.schedule and "exhaustive tuning" in plan.explain()


def test_a_stored_winner_that_no_longer_builds_gives_way_to_the_default(simulated, timed, monkeypatch):
    CASE.plan(*OPERANDS, device=simulated, tune="rapid")
    program = compile.program

    def choosy(recipe, runtime):
        if recipe == timed[-1]:
            raise dw.DeviceError("no build")
        return program(recipe, runtime)

    specialize.loaded_choice.cache_clear()
    with monkeypatch.context() as broken, pytest.warns(RuntimeWarning, match="default is used: no build"):
        broken.setattr(compile, "program", choosy)
        plan = CASE.plan(*OPERANDS, device=simulated, tune="rapid")
    assert plan.schedule == timed[0].schedule
    assert f"the tuned {timed[-1].schedule!r} could not be built" in plan.explain()


def test_a_budget_with_no_real_limit_is_stored(simulated, timed):
    winner = CASE.plan(*OPERANDS, device=simulated, tune="rapid", budget=1e99).schedule
    assert CASE.plan(*OPERANDS, device=simulated).schedule == winner != timed[0].schedule


def test_a_layer_with_no_room_for_the_tuners_buffers_is_left_untuned(timed):
    with pytest.warns(RuntimeWarning, match="left untuned"):
        plan = dw.plan((1, 2**23, 2**23, 8), np.ones((3, 3, 8), np.float32), tune="rapid")
    assert "estimated cost" in plan.explain()


def test_nothing_is_tuned_during_a_capture(simulated, timed, monkeypatch):
    monkeypatch.setattr(SimulatedRuntime, "is_capturing", lambda self, stream: True)
    with dw.autotune() as found:
        CASE.verify(simulated)
    assert found == timed == []


def test_tuning_within_a_schedule_is_not_stored(simulated, timed):
    plan = CASE.plan(*OPERANDS, device=simulated, tune="normal", schedule=dw.Schedule("registers", group=64))
    assert {recipe.group for recipe in timed} == {64} and plan.schedule == timed[-1].schedule
    assert results.everything()["entries"] == []


def test_calls_made_before_are_tuned_and_take_the_result(timed):
    CASE.convolve(*OPERANDS)
    with dw.autotune("rapid") as found:
        CASE.convolve(*OPERANDS)
    assert specialize.loaded_choice(found[0].problem, runtimes.get("cpu"), None) == timed[-1]


def test_convert_tunes_each_pass_once(timed):
    torch = pytest.importorskip("torch")
    import depthwise.torch as dwt

    layer = dwt.convert(torch.nn.Conv2d(16, 16, 3, padding=1, groups=16), tune="rapid")
    x = torch.randn(2, 16, 12, 12, requires_grad=True)
    for _ in range(2):
        ours, theirs = layer(x), torch.conv2d(x, layer.weight, layer.bias, padding=1, groups=16)
        torch.testing.assert_close(*((y, *torch.autograd.grad(y, x, x)) for y in (ours, theirs)))
        assert len(timed) == 11 and len(results.everything()["entries"]) == 4
    assert layer.weight.grad is None and "depthwise_effort" not in vars(dwt.revert(layer))


@pytest.mark.parametrize("before", ["validation", "frozen", "untuned"])
def test_convert_tunes_a_training_step_after_other_calls(timed, before):
    torch = pytest.importorskip("torch")
    import depthwise.torch as dwt

    layer = dwt.convert(
        torch.nn.Conv2d(16, 16, 3, padding=1, groups=16), tune="off" if before == "untuned" else "rapid"
    )
    x = torch.randn((16, 12, 12) if before == "untuned" else (2, 16, 12, 12))
    with torch.set_grad_enabled(before != "validation"):
        layer.requires_grad_(before != "frozen")(x)
    if before == "untuned":
        dwt.convert(layer, tune="rapid")
    layer.requires_grad_()(x.requires_grad_()).sum().backward()
    assert len(results.everything()["entries"]) == 4


@pytest.mark.parametrize("budget", [0, -1, float("nan"), float("inf"), "3", True])
def test_bad_budget(budget):
    with pytest.raises(dw.Error, match="budget is"):
        CASE.plan(*OPERANDS, tune="rapid", budget=budget)


def _compiled_by_a_worker(recipe, runtime):
    [worker] = compiling.prepare(runtime, 1)
    assert worker.greet()
    return worker.run(compiling.job(recipe, runtime))


def test_a_worker_makes_binaries_that_load(device):
    runtime = runtimes.get(device)
    if runtime.compiler is None:
        pytest.skip("this back end compiles for itself")
    recipe = heuristics.choose(trials.layer_of(CASE).problem, runtime.target)
    spec = _compiled_by_a_worker(recipe, runtime)
    assert spec.binary and runtime.program(spec) and spec.source == compile.program(recipe, runtime).source


def test_a_worker_compiles_cuda_with_no_device():
    nvrtc = pytest.importorskip("depthwise.runtimes.cuda.nvrtc")

    class Offline(SimulatedRuntime):
        compiler = nvrtc.Nvrtc(90, 0)

    written = _compiled_by_a_worker(heuristics.choose(trials.layer_of(CASE).problem, HOPPER), Offline())
    assert written.binary.startswith(b"\x7fELF") and "sm_90" in Offline.compiler.identity
    assert ".entry" in Offline.compiler.assembly(written.source, written.kernel)


def test_candidates_that_workers_cannot_compile_come_back(timed, monkeypatch):
    workers.stop()
    monkeypatch.setattr(workers.Worker, "receive", lambda self: workers.FINGERPRINT)
    monkeypatch.setattr(workers.Worker, "run", lambda *arguments: None)
    CASE.plan(*OPERANDS, tune="normal")
    assert len(timed) == 4


def test_an_interruption_stops_the_workers():
    def interrupt():
        raise KeyboardInterrupt

    workers.stop()
    runtime = runtimes.get("cpu")
    team, recipes = compiling.prepare(runtime, 2), heuristics.candidates(trials.layer_of(CASE).problem, runtime.target)
    with pytest.raises(KeyboardInterrupt):
        list(compiling.compile_all(recipes * 100, runtime, interrupt))
    assert team and all(worker.process.poll() is not None for worker in team)


def test_tuning_goes_on_when_workers_cannot_start(timed, monkeypatch):
    workers.stop()
    monkeypatch.setattr(sys, "executable", os.devnull)
    CASE.plan(*OPERANDS, tune="rapid")
    assert len(timed) == 3


@pytest.mark.skipif(os.name != "posix", reason="it needs inherited pipes")
def test_workers_die_with_their_parent():
    code = """if True:
        import os, subprocess
        from depthwise.engine import workers
        subprocess.DEVNULL = None  # so that the worker holds our stderr open while it lives
        workers.prepare(1)[0].receive()
        print("started", flush=True)
        os._exit(0)
    """
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, timeout=25).stdout == b"started\n"


def test_tune_explain_and_cache_commands(command, timed, tmp_path):
    layer, file = ("mobilenet_v2", "--layer", "7x960"), tmp_path / "results.json"
    assert "estimated cost" in command("explain", *layer)
    report = json.loads(command("tune", *layer, "--effort", "rapid", "--json"))
    (row,) = report["layers"]
    assert row["gain"] == pytest.approx(1 / 0.81) == report["geometric_mean_gain"] and not row["was_stored"]
    assert "stored" in command("tune", *layer, "--effort", "rapid")
    text = command("explain", *layer, "--source", "--assembly")
    for fact in (row["schedule"], "tile:", "work-group:", "bound by:", "rapid tuning", "define ", ".globl"):
        assert fact in text
    assert "exported 1 " in command("cache", "export", file)
    command("cache", "clear")
    shown = json.loads(command("cache", "--json"))
    assert shown["kernels"]["files"] == 0 and list(shown["tuning"].values()) == [1]
    command("cache", "clear", "--all")
    assert "tuning results: 0" in command("cache")
    assert "imported 1 " in command("cache", "import", file)
    assert "cannot be read" in command("cache", "import", tmp_path / "absent")
    assert "effort is 'hard'" in command("tune", *layer, "--effort", "hard")
    passes = json.loads(command("tune", *layer, "--effort", "rapid", "--backward", "--json"))["layers"]
    assert [row["pass"] for row in passes] == ["forward", "input_gradient", "weight_gradient", "both"]


def test_the_tune_command_fails_if_its_results_are_lost(command, timed, tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("DEPTHWISE_CACHE_DIR", str(tmp_path / "file" / "cache"))
    assert "could not be stored" in command("tune", "mobilenet_v2", "--layer", "7x960", "--effort", "rapid")


def test_the_tune_command_says_when_a_result_will_not_be_used(timed, monkeypatch, capfd):
    def tune(*options):
        with pytest.raises(SystemExit, match="0"):
            main(["tune", "mobilenet_v2", "--layer", "7x960", "--json", *options])
        out, err = capfd.readouterr()
        return json.loads(out)["layers"][0]["is_used"], err

    with monkeypatch.context() as hurried:
        hurried.setattr(search, "monotonic", itertools.count(step=10).__next__)
        is_used, note = tune()
    assert not is_used and "larger --budget" in note
    assert tune("--effort", "exhaustive") == (True, "")
    monkeypatch.setattr(harness.Harness, "timer", lambda self, recipe: lambda: 1)
    is_used, note = tune("--effort", "rapid", "--again")
    assert not is_used and "stays in use" in note


def test_the_import_command_counts_what_it_cannot_use(command, own_cache, tmp_path):
    (file := tmp_path / "odd.json").write_text('{"format": "depthwise-tuning", "version": 1, "entries": [1, {}]}')
    assert "2 are kept but cannot be used" in command("cache", "import", file)
