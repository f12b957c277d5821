"""Every schedule that takes 3-D layers, on random ones whose settings differ on each axis."""

import compound_calls
import fused_trials
import pytest
import trials
from cases import Case
from direct_calls import Call, with_run_time_sizes

from depthwise import Schedule, runtimes
from depthwise.selection import heuristics

_TILED = {"cpu": ("channels", "rows", "direct"), "gpu": ("registers", "direct")}
_GRADIENTS = {"cpu": ("packed", "direct"), "gpu": ("registers", "direct")}
# By default, one in so many trials runs on each device. OpenCL compiles too slowly for any.
_ONE_IN = {"cpu": 9, "simulated": 9, "opencl": 0, "gles": 47, "cuda": 1}
_IMPOSSIBLE = {("gather", "in_place"), ("banded", "in_place"), ("banded", "float32_weights")}


def _names(device, job):
    kind = "cpu" if device == "cpu" else "gpu"
    on_tensor_cores = ("banded",) * (device in ("cuda", "simulated") and job != "quantized")
    if job == "weight_gradient":
        return _GRADIENTS[kind] + on_tensor_cores
    return _TILED[kind] + on_tensor_cores + ("gather",) * (job in ("input_gradient", "transposed"))


def _trials(jobs, twists_of):
    for device, one_in in _ONE_IN.items():
        every = [(job, name, twist) for job in jobs for name in _names(device, job) for twist in twists_of(job)]
        every = [each for each in every if (device, each[2]) != ("cpu", "64_bit_offsets")]
        every = [each for each in every if each[1:] not in _IMPOSSIBLE or each[0] == "weight_gradient"]
        for turn, each in enumerate(every):
            yield pytest.param(device, *each, turn, marks=pytest.mark.full if not one_in or turn % one_in else ())


@pytest.mark.parametrize("device", ["cpu", "cuda"])
@pytest.mark.parametrize("job", ["forward", "weight_gradient"])
def test_these_are_all_the_schedules(device, job):
    assert set(trials.schedules(trials.TARGETS[device], job, is_volume=True)) == set(_names(device, job))


@pytest.mark.parametrize(
    ("device", "job", "name", "twist", "seed"),
    list(_trials((*trials.JOBS, "quantized"), trials.TWISTS.get)),
    indirect=["device"],
)
def test_schedule(device, job, name, twist, seed):
    trials.run(device, name, twist, seed, job, is_volume=True)


@pytest.mark.parametrize(
    ("device", "job", "name", "twist", "seed"),
    list(_trials(trials.JOBS, lambda job: ("any_size", "not_finite", "channel_slice"))),
    indirect=["device"],
)
def test_fused_operations(device, job, name, twist, seed):
    runtime = runtimes.get(device)
    # Separate launches round between the steps.
    dtypes = ["float32"] if device == "gles" else runtime.device.dtypes
    call, recipe = fused_trials.find(runtime.target, job, name, "everything", twist, seed, dtypes, is_volume=True)
    call.verify(recipe, device)


@pytest.mark.parametrize("device", ["cpu", "simulated", "cuda"], indirect=True)
@pytest.mark.parametrize("task", compound_calls.TASKS)
@pytest.mark.parametrize(
    "twist", [pytest.param(each, marks=pytest.mark.full if each != "plain" else ()) for each in compound_calls.TWISTS]
)
def test_statistics_and_both_gradients(device, task, twist):
    call, recipe = compound_calls.find(runtimes.get(device).target, task, "separate", twist, 0, is_volume=True)
    call.verify(recipe, device)


@pytest.mark.parametrize("is_generic", [False, True])
def test_bands_and_slabs_that_do_not_divide_the_volume(is_generic):
    geometry = {"stride": (1, 1, 1), "dilation": (1, 2, 1), "padding": ((1, 1), (2, 2), (1, 0))}
    call = Call(Case((7, 19, 40), 168, (3, 3, 2), batch=1, layout="NDHWC", **geometry))
    problem = with_run_time_sizes(call.problem) if is_generic else call.problem
    recipe = heuristics.choose(problem, runtimes.get("cpu").target, Schedule("channels", block=2, rows=1))
    (bands, strips), (slabs, slices) = recipe.bands(19), recipe.slabs(7)
    assert bands > 1 and bands * strips >= recipe.strips(19) and slabs * slices > 7
    call.verify(recipe, "cpu")
