"""The compiled kernels and tuning results on disk, and what may go wrong with them."""

import json
import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import trials
from cases import Case
from processes import run_python

import depthwise as dw
from depthwise import runtimes
from depthwise.engine import compile
from depthwise.runtimes.native import jit
from depthwise.selection import results
from depthwise.storage import blobs, files, fingerprint

pytestmark = pytest.mark.usefixtures("own_cache")
SAMPLE = Path(__file__).parents[1] / "data" / "tuning-v1.json"
SAMPLED = Case(activation=dw.Activation("clamp", lower=0))
posix_only = pytest.mark.skipif(os.name != "posix", reason="it needs POSIX permissions")


def _restart():
    """As if in a new process."""
    for listener in results.listeners:
        listener()
    compile.program.cache_clear()


def _edited(tmp_path, **changes):
    document = json.loads(SAMPLE.read_text())
    document["entries"] = [document["entries"][0] | changes]
    (path := tmp_path / "edited.json").write_text(json.dumps(document))
    return path


def _plan(device):
    return SAMPLED.plan(*SAMPLED.operands(), device=device)


def test_a_second_process_neither_searches_nor_builds_nor_compiles():
    code = """
        from cases import Case
        from depthwise.engine import compile
        from depthwise.runtimes.native import jit
        from depthwise.selection import heuristics
        if {}:
            jit.object_code = compile.write = heuristics.candidates = None
        Case().verify("cpu")
        print("ran")
    """
    assert [run_python(code.format(is_second)) for is_second in (False, True)] == ["ran", "ran"]


def test_binaries_are_loaded_again(device, monkeypatch):
    compiler = runtimes.get(device).compiler
    if compiler is None:
        pytest.skip("this back end's programs are not cached")
    Case().verify(device)
    _restart()
    monkeypatch.setattr(type(compiler), "compile", None)
    Case().verify(device)
    assert compile.program(Case().plan(*Case().operands(), device=device)._recipe, runtimes.get(device)).binary


def test_another_compiler_or_library_shares_only_what_it_may(monkeypatch):
    Case().verify("cpu")
    counts = [len(blobs.sizes())]
    for owner, name, value in ((compile, "FINGERPRINT", "later"), (jit, "identity", lambda: "another")):
        monkeypatch.setattr(owner, name, value)
        _restart()
        Case().verify("cpu")
        counts.append(len(blobs.sizes()))
    assert counts == [3, 4, 5]


def test_the_fingerprint_covers_code_at_any_depth_but_no_front_end(tmp_path, monkeypatch):
    monkeypatch.setattr(fingerprint, "__file__", str(tmp_path / "storage" / "fingerprint.py"))
    seen = []
    for name in ("problem.py", "kernels/cpu/rows.py", "cli/tune.py"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
        seen.append(fingerprint._fingerprint())
    assert seen[0] != seen[1] == seen[2]


@pytest.mark.parametrize(
    "damage", [lambda data: b"", lambda data: data[:-9], lambda data: data[:50] + bytes(len(data) - 50)]
)
def test_a_damaged_kernel_is_compiled_again(own_cache, damage):
    Case().verify("cpu")
    damaged = {path: damage(path.read_bytes()) for path in own_cache.rglob("*.bin")}
    for path, data in damaged.items():
        path.write_bytes(data)
    _restart()
    Case().verify("cpu")
    assert damaged and all(path.read_bytes() != data for path, data in damaged.items())


@posix_only
def test_kernels_are_private_and_others_are_not_run(own_cache):
    blobs.put(["key"], b"code")
    assert blobs.get(["key"]) == b"code"
    assert not any(path.stat().st_mode & 0o077 for path in (own_cache, *own_cache.rglob("*")))
    next(own_cache.rglob("*.bin")).chmod(0o666)
    assert blobs.get(["key"]) is None


def test_kernels_are_bounded_and_the_last_is_kept(monkeypatch):
    monkeypatch.setenv(blobs.LIMIT_VARIABLE, "1")
    for number in range(300):
        blobs.put([str(number)], bytes(10_000))
        assert blobs.get([str(number)])
        os.utime(blobs._path([str(number)]), (number, number))
    assert 500_000 < sum(blobs.sizes()) <= 1 << 20


def test_an_unusable_folder_costs_only_time(tmp_path, monkeypatch, simulated):
    (tmp_path / "file").touch()
    monkeypatch.setenv(files.FOLDER_VARIABLE, str(tmp_path / "file" / "cache"))
    Case().verify("cpu")
    assert dw.import_tuning(SAMPLE) == 0
    assert _plan(simulated).schedule["group"] == 64


def test_a_failed_write_loses_no_earlier_result(tmp_path, monkeypatch, own_cache):
    dw.import_tuning(SAMPLE)
    before = {path: path.read_bytes() for path in own_cache.glob("tuning/*")}

    def full(handle):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, "fsync", full)
    assert dw.import_tuning(_edited(tmp_path, best_us=1.0)) == 0
    assert {path: path.read_bytes() for path in own_cache.glob("tuning/*")} == before


def test_eight_processes_lose_nothing():
    code = f"""
        import json
        from depthwise.storage import blobs
        from depthwise.selection import results
        entry = json.load(open({str(SAMPLE)!r}))["entries"][0]
        for channels in (0, *range(NUMBER, 80, 8), 0):
            results._put(entry | {{"problem": {{"channels": channels}}}}, {{}}, True)
            blobs.put(["shared"], bytes(99999))
            assert blobs.get(["shared"]) == bytes(99999)
    """
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(run_python, (code.replace("NUMBER", str(number)) for number in range(8))))
    assert sorted(entry["problem"]["channels"] for entry in results.everything()["entries"]) == list(range(80))


def test_version_1_is_used_with_no_flag(simulated):
    assert dw.import_tuning(SAMPLE) == 3
    plan = _plan(simulated)
    stored = dw.Schedule("registers", columns=2, group=64, lanes=2, rows=3, span=4, unroll=1)
    assert plan.schedule.name == stored.name and set(stored.options) <= set(plan.schedule.options)
    assert "normal tuning" in plan.explain() and "stored" in plan.explain()


@pytest.mark.parametrize(("zero", "bounds"), [(0, None), (-7, (-20, 90))])
def test_8_bit_results_ignore_zero_points_and_bounds(simulated, zero, bounds):
    dw.import_tuning(SAMPLE)
    quant = dw.Quant((1, zero), (0.01, 0), (1, zero), "onnx", bounds=bounds)
    plan = dw.plan((1, 9, 10, 8), np.ones((3, 3, 8), np.int8), quant=quant, device=simulated)
    assert "rapid tuning" in plan.explain()


def test_export_keeps_unknown_fields_and_entries(tmp_path):
    dw.import_tuning(SAMPLE)
    dw.import_tuning(SAMPLE)
    assert dw.export_tuning(tmp_path / "out.json") == 3
    got, given = (json.loads(path.read_text()) for path in (tmp_path / "out.json", SAMPLE))
    for document in (got, given):
        document["entries"].sort(key=lambda entry: json.dumps(entry, sort_keys=True))
    assert got == given


def test_a_new_result_keeps_the_old_ones_unknown_fields(simulated):
    dw.import_tuning(SAMPLE)
    runtime = runtimes.get(simulated)
    problem = trials.layer_of(SAMPLED).problem
    results.store(problem, runtime.device, results.find(problem, runtime)._replace(best_us=1.0))
    (entry,) = [each for each in results.everything()["entries"] if each.get("best_us") == 1]
    assert entry["a_later_field"] == {"kept": True}


def test_merging_keeps_the_greater_effort(tmp_path, simulated):
    dw.import_tuning(SAMPLE)
    other = {"name": "registers", "options": {"group": 32}}
    dw.import_tuning(_edited(tmp_path, effort="rapid", candidates=12, schedule=other))
    dw.import_tuning(_edited(tmp_path, budget=1, schedule=other))
    assert _plan(simulated).schedule["group"] == 64
    dw.import_tuning(_edited(tmp_path, effort="exhaustive", candidates=90, schedule=other))
    assert _plan(simulated).schedule["group"] == 32


@pytest.mark.parametrize(
    "later", [{"name": "of_the_future", "options": {}}, {"name": "registers", "options": {"novelty": 1}}], ids=str
)
def test_a_later_releases_schedule_and_a_working_one_are_both_kept(tmp_path, simulated, later):
    for path in (SAMPLE, _edited(tmp_path, schedule=later), SAMPLE, _edited(tmp_path, schedule=later)):
        dw.import_tuning(path)
        assert _plan(simulated).schedule["group"] == 64
    runtime = runtimes.get(simulated)
    problem = trials.layer_of(SAMPLED).problem
    results.store(problem, runtime.device, results.find(problem, runtime))
    assert [each.get("schedule") for each in results.everything()["entries"]].count(later) == 1


def test_results_survive_a_tool_that_writes_whole_floats_as_integers(tmp_path, simulated):
    problem = json.loads(SAMPLE.read_text())["entries"][0]["problem"]
    assert repr(problem["activation"]["lower"]) == "0.0"
    problem["activation"]["lower"] = 0
    dw.import_tuning(_edited(tmp_path, problem=problem))
    assert "normal tuning" in _plan(simulated).explain()


@posix_only
def test_a_failed_export_leaves_the_earlier_one(tmp_path):
    dw.import_tuning(SAMPLE)
    (path := tmp_path / "out.json").write_text("earlier")
    path.chmod(0o640)
    code = f"""
        import resource, depthwise as dw
        resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100))
        try:
            dw.export_tuning({str(path)!r})
        except dw.ArgumentError as error:
            print(error)
    """
    assert "cannot be written" in run_python(code, PYTHONDONTWRITEBYTECODE="1")
    assert path.read_text() == "earlier" and not list(tmp_path.glob("*.part"))
    (link := tmp_path / "link.json").symlink_to(path)
    assert dw.export_tuning(link) == len(json.loads(path.read_text())["entries"]) == 3
    assert path.stat().st_mode & 0o777 == 0o640


def test_what_a_killed_writer_left_is_swept_up(own_cache):
    dw.import_tuning(SAMPLE)
    old, new = own_cache / "tuning" / "old.part", own_cache / "tuning" / "new.part"
    old.touch()
    new.touch()
    os.utime(old, (0, 0))
    dw.import_tuning(SAMPLE)
    assert new.exists() and not old.exists()


@pytest.mark.parametrize(
    "changes",
    [
        {"schedule": {"name": "of_the_future", "options": {}}},
        *(
            {"schedule": {"name": "registers", "options": options}}
            for options in ({"lanes": 0}, {"group": 4096}, {"nope": 1}, {"rows": "2"}, {"name": 1})
        ),
        {"schedule": "registers"},
        {"effort": "../heroic"},
        {"best_us": 0},
    ],
    ids=str,
)
def test_an_illegal_entry_falls_back_on_the_default(tmp_path, simulated, changes):
    default = _plan(simulated).schedule
    dw.import_tuning(_edited(tmp_path, **changes))
    plan = _plan(simulated)
    assert plan.schedule == default and "estimated cost" in plan.explain()


def test_a_damaged_result_spoils_no_other(own_cache, simulated):
    dw.import_tuning(SAMPLE)
    next(own_cache.glob("tuning/*-normal.json")).write_text('{"format": "dep')
    _restart()
    assert "estimated cost" in _plan(simulated).explain()
    assert len(results.everything()["entries"]) == 2


def test_a_newer_version_is_left_alone(own_cache):
    dw.import_tuning(SAMPLE)
    path, newer = next(own_cache.glob("tuning/*-normal.json")), '{"format": "depthwise-tuning", "version": 2}'
    path.write_text(newer)
    dw.import_tuning(SAMPLE)
    assert path.read_text() == newer
    with pytest.raises(dw.ArgumentError, match="upgrade depthwise"):
        dw.import_tuning(path)


@pytest.mark.parametrize("function", [dw.export_tuning, dw.import_tuning])
def test_a_path_of_the_wrong_type_is_an_error(function):
    with pytest.raises(dw.ArgumentTypeError, match="path is 3"):
        function(3)
