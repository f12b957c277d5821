"""Calls that native code repeats: that no Python runs in them, and that they differ from a first call in nothing."""

import ctypes
import functools
import gc
import subprocess
import sys
import threading
import weakref

import pytest
from test_torch import place as place

import depthwise as dw
from depthwise.engine import dispatch, runners, specialize
from depthwise.runtimes.base import NativeEntry, Runner
from depthwise.runtimes.native import cpython

torch = pytest.importorskip("torch")
dwt = pytest.importorskip("depthwise.torch")

from depthwise.torch import memory, native  # noqa: E402
from depthwise.torch.native import library, table  # noqa: E402

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="PyTorch's C++ names are known to be these on Linux")
OPERATORS = torch.ops.depthwise
GEOMETRY = ([1, 1], [1, 1, 1, 1], [1, 1], False, False)
SHAPE = [2, 4, 5, 5]


@pytest.fixture(params=["shortcut", "dispatcher"])
def route(request):
    """Gives the function that calls an operator in either way. Below autograd, the dispatcher needs no Python."""

    def through_dispatcher(operator):
        def call(*arguments):
            with torch._C._AutoDispatchBelowAutograd():
                return operator.default._op.__wrapped__(*arguments)

        return call

    return through_dispatcher if request.param == "dispatcher" else lambda operator: operator.default


def _operands(place="cpu"):
    return [torch.randn(shape, device=place) for shape in (SHAPE, (4, 1, 3, 3), (4,))]


def _check(y, x, w, bias):
    tensors = [None if each is None else each.detach().cpu().double() for each in (x, w, bias)]
    torch.testing.assert_close(y.cpu(), torch.nn.functional.conv2d(*tensors, padding=1, groups=4).float())


def _python_in(call):
    """The result, and the functions of this library and of `torch.library` that ran."""
    names = []

    def note(frame, event, _):
        path = frame.f_code.co_filename
        if event == "call" and (path.startswith(dw.__path__[0]) or "_library" in path):
            names.append(frame.f_code.co_name)

    sys.setprofile(note)
    try:
        return call(), names
    finally:
        sys.setprofile(None)


def _convolve(x, w, bias):
    return OPERATORS.convolution.default(x, w, bias, SHAPE, *GEOMETRY)


@pytest.mark.parametrize("has_bias", [False, True])
def test_only_the_first_call_runs_python(place, route, has_bias):
    dispatch.forget()
    for is_first in (True, False, False):
        x, w, bias = _operands(place)
        bias, grad = bias if has_bias else None, torch.randn(SHAPE, device=place)
        form = ([4, 1, 3, 3], [9, 9, 3, 1], torch.float32, torch.float32 if has_bias else None)

        def passes(x=x, w=w, bias=bias, grad=grad, form=form):
            return (
                route(OPERATORS.convolution)(x, w, bias, SHAPE, *GEOMETRY),
                route(OPERATORS.transposed_convolution)(grad, w, None, SHAPE, *GEOMETRY),
                *route(OPERATORS.weight_gradient)(x, grad, *form, *GEOMETRY),
            )

        (y, *found), names = _python_in(passes)
        assert bool(names) == is_first
        _check(y, x, w, bias)
        exact = [each.cpu().double().requires_grad_() for each in (x, w, torch.zeros(4))]
        torch.nn.functional.conv2d(*exact, padding=1, groups=4).backward(grad.cpu().double())
        expected = [exact[0].grad, exact[1].grad, exact[2].grad if has_bias else torch.empty(0)]
        torch.testing.assert_close([each.cpu() for each in found], [each.float() for each in expected])


def test_the_causal_operators_run_python_only_once(place, route):
    dispatch.forget()
    for is_first in (True, False):
        x, dy, w, state = (torch.randn(shape, device=place) for shape in ((2, 4, 9), (2, 4, 9), (4, 3), (2, 4, 2)))
        exact = [each.cpu().double().requires_grad_() for each in (x, w, state)]

        def passes(x=x, dy=dy, w=w, state=state):
            return (
                *route(OPERATORS.causal_conv1d)(x, w, None, None, state, False, False),
                *route(OPERATORS.causal_conv1d_backward)(dy, None, x, w, None, None, state, False),
            )

        found, names = _python_in(passes)
        step, later = _python_in(
            functools.partial(OPERATORS.causal_conv1d_update, x, state, w, None, None, None, False)
        )
        assert bool(names) == bool(later) == is_first
        y = torch.nn.functional.conv1d(torch.cat([exact[2], exact[0]], 2), exact[1][:, None], groups=4)
        dx, dw, dstate = torch.autograd.grad(y, exact, dy.cpu().double())
        expected = [y, torch.empty(0), dx, dw, dy.sum((0, 2)), dstate, y, x[..., -2:]]
        torch.testing.assert_close([each.cpu() for each in (*found, step, state)], [e.cpu().float() for e in expected])


def test_a_repeated_update_may_take_its_step_from_the_state(place, route):
    update, w = route(OPERATORS.causal_conv1d_update), torch.randn(4, 3, device=place)
    state, other = (torch.randn(2, 4, 4, device=place) for _ in range(2))
    for source in (other, other, state, other, state):
        copy = state.clone()
        expected = update(source[..., :2].clone(), copy, w, None, None, None, False)
        assert torch.equal(update(source[..., :2], state, w, None, None, None, False), expected)
        assert torch.equal(state, copy)


def test_the_autograd_rule_runs_only_where_a_gradient_is_needed(place):
    x, w, bias = _operands(place)
    w.requires_grad_()
    for _ in range(2):
        assert _convolve(x, w, bias).grad_fn
        with torch.no_grad():
            y, names = _python_in(lambda: OPERATORS.convolution(x, w, bias, SHAPE, *GEOMETRY))
    assert not names and not y.requires_grad


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.full)])
def test_a_compiled_step_runs_no_python_of_ours(place, backend):
    layer = dwt.convert(torch.nn.Conv2d(4, 4, 3, padding=1, groups=4)).to(place)
    step = torch.compile(lambda x: layer(x).sin(), backend=backend, fullgraph=True)
    x = torch.randn(SHAPE, device=place, requires_grad=True)
    with torch.autograd.set_multithreading_enabled(False):
        for _ in range(3):
            _, names = _python_in(lambda: step(x).sum().backward())
    assert not names


def test_an_eager_step_neither_validates_nor_launches_in_python(place):
    layer = dwt.convert(torch.nn.Conv2d(4, 4, 3, padding=1, groups=4)).to(place)
    x, grad = torch.randn(SHAPE, device=place, requires_grad=True), torch.randn(SHAPE, device=place)
    with torch.autograd.set_multithreading_enabled(False):
        for _ in range(2):
            _, names = _python_in(lambda: layer(x).backward(grad))
    assert "backward" in names and not {"find", "__call__", "has_memory"} & set(names)


def test_tensors_that_only_look_like_the_last_ones(place, route):
    convolve, (x, w, bias) = route(OPERATORS.convolution), _operands(place)
    shifted = torch.randn(x.numel() + 1, device=place)[1:].view(SHAPE)
    for _ in range(2):
        for each in (x, x._neg_view(), shifted, x.mT, torch._efficientzerotensor(SHAPE, device=place)):
            _check(convolve(each, w, bias, SHAPE, *GEOMETRY), each.clone(), w, bias)


@pytest.mark.parametrize("nbytes", [0, 796])
def test_freed_storage_is_refused_after_a_good_call(place, nbytes):
    x, w, bias = _operands(place)
    _convolve(x, w, bias)
    x.untyped_storage().resize_(nbytes)
    with pytest.raises(dw.ArgumentError, match="input has no memory"):
        _convolve(x, w, bias)


def test_errors_keep_their_class_and_leak_no_argument(place):
    x, w, bias = _operands(place)
    wrong = (x, w, bias, [2, 4, 5, 6], *GEOMETRY)
    for needs_gradient in (False, True):
        w.requires_grad_(needs_gradient)
        with pytest.raises(dw.ArgumentError, match="shape is"):
            OPERATORS.convolution.default(*wrong)
    with pytest.raises(RuntimeError, match="shape is"):  # as a caller in C++ sees it
        OPERATORS.convolution.default._op.__wrapped__(*wrong)
    with pytest.raises(RuntimeError, match="Expected a value of type"):
        OPERATORS.convolution.default(x, w.detach(), bias, "shape", *GEOMETRY)
    _convolve(x, w, bias)
    alive = [weakref.ref(each) for each in (x, w, bias)]
    del x, w, bias, wrong
    gc.collect()
    assert not any(each() is not None for each in alive)


def test_nothing_else_holds_an_argument_or_a_result(place, route):
    for _ in range(2):
        x, w, bias = _operands(place)
        y = route(OPERATORS.convolution)(x, w, bias, SHAPE, *GEOMETRY)
        assert [each._use_count() for each in (x, w, bias, y)] == [1] * 4
        assert sys.getrefcount(y) == sys.getrefcount(x)


def test_modes_and_the_profiler_see_a_repeated_call():
    x, w, bias = _operands()
    _convolve(x, w, bias)
    seen = []

    class Functions(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, arguments=(), options=None):
            seen.append(function)
            return function(*arguments, **options or {})

    class Operators(torch.utils._python_dispatch.TorchDispatchMode):
        __torch_dispatch__ = Functions.__torch_function__

    for mode in (Functions, Operators):
        seen.clear()
        with mode():
            _convolve(x, w, bias)
        assert seen == [OPERATORS.convolution.default]
    with torch.autograd.profiler.profile() as profile:
        _convolve(x, w, bias)
    assert "depthwise::convolution" in [event.name for event in profile.function_events]


def test_torchscript_still_knows_the_operators():
    script = torch.jit.CompilationUnit()
    script.define(
        f"def f(x, w):\n  return torch.ops.depthwise.convolution(x, w, None, {str([SHAPE, *GEOMETRY])[1:-1]})\n"
    )
    x, w, _ = _operands()
    _check(script.f(x, w), x, w, None)
    assert torch.jit._builtins._find_builtin(OPERATORS.convolution.op) == "depthwise::convolution"


def test_determinism_and_tuning_make_a_call_choose_again(route):
    call, operands = route(OPERATORS.convolution), (*_operands(), SHAPE, *GEOMETRY)
    dispatch.forget()
    call(*operands)
    torch.use_deterministic_algorithms(True)
    try:
        assert "describe_convolution" in _python_in(lambda: call(*operands))[1]
    finally:
        torch.use_deterministic_algorithms(False)
    assert not _python_in(lambda: call(*operands))[1]
    dispatch.forget()
    assert "describe_convolution" in _python_in(lambda: call(*operands))[1]


def test_a_size_generic_call_is_native_until_and_after_it_gets_its_own_kernel(route, monkeypatch):
    monkeypatch.setenv(specialize.SIZES_VARIABLE, "1")
    monkeypatch.setattr(runners, "HOT_CALLS", 3)
    dispatch.forget()
    call, (x, w, bias) = route(OPERATORS.convolution), _operands()
    call(x, w, bias, SHAPE, *GEOMETRY)
    x = torch.randn(2, 4, 6, 7)
    results, names = zip(
        *(_python_in(lambda: call(x, w, bias, list(x.shape), *GEOMETRY)) for _ in range(6)), strict=True
    )
    assert [bool(each) for each in names] == [True, False, False, True, False, False] and "promoted" in names[3]
    assert all(torch.equal(each, results[0]) for each in results)
    _check(results[0], x, w, bias)
    dispatch.forget()


def test_threads_may_call_while_entries_are_forgotten(route):
    call, (x, w, bias), failures = route(OPERATORS.convolution), _operands(), []
    expected = call(x, w, bias, SHAPE, *GEOMETRY)

    def work():
        failures.extend(not torch.equal(call(x, w, bias, SHAPE, *GEOMETRY), expected) for _ in range(300))

    threads = [threading.Thread(target=work) for _ in range(3)]
    for thread in threads:
        thread.start()
    while any(thread.is_alive() for thread in threads):
        table.TABLE.clear()
    assert failures == [False] * 900


class _Probe:
    """A runner that only notes its stream and addresses."""

    def __init__(self, buffers, workspace_bytes=0):
        self.calls, self.status = [], 0

        @ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_void_p, ctypes.POINTER(ctypes.c_int64))
        def run(_, stream, addresses):
            self.calls.append((stream, *addresses[:buffers]))
            return self.status

        self.runner = Runner(lambda *_: None, NativeEntry(cpython.address_of(run), 0, run), workspace_bytes)

    def function(self, inputs, results):
        launch = memory.Launch(self.runner, torch.device("cpu"), inputs, results)
        return native.Calls(lambda *_: launch).function()


FORM = memory.Form((3,), (1,), torch.float32)


def test_each_cuda_call_asks_for_its_devices_current_stream_and_reports_the_drivers_error(monkeypatch):
    streams = iter([0x10, 0x20, 0x30])

    @ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_int32, ctypes.POINTER(ctypes.c_int64))
    def current_stream(device, stream):
        stream[0] = next(streams) + device
        return 0

    monkeypatch.setattr(table, "_device_fields", lambda _: [cpython.address_of(current_stream), 0, 3])
    probe, (a, b) = _Probe(4, workspace_bytes=64), torch.zeros(2, 4)
    call = probe.function([2, 0], [memory.absent(torch.float16), FORM])
    results = [call(a, None, b) for _ in range(3)]
    for stream, noted, (absent, y) in zip((0x13, 0x23), probe.calls, results[1:], strict=True):
        assert noted[:4] == (stream, b.data_ptr(), a.data_ptr(), y.data_ptr()) and noted[4] not in (0, *noted[:4])
        assert (absent.shape, absent.dtype, y.shape) == ((0,), torch.float16, (3,))
    probe.status = 719
    with pytest.raises(dw.DeviceError, match="719"):
        call(a, None, b)
    table.TABLE.clear()


def test_a_call_uses_pytorchs_present_number_of_threads():
    probe, before = _Probe(1), torch.get_num_threads()
    call = probe.function([], [FORM])
    try:
        for count in (1, 3, 1):
            torch.set_num_threads(count)
            call(), call()
            assert ctypes.c_int64.from_address(probe.calls[-1][0]).value == count
    finally:
        torch.set_num_threads(before)


def test_values_that_compare_equal_or_have_no_key_are_told_apart():
    call = native.Calls(lambda *given: lambda *_: repr(given)).function()
    endless = []
    endless.append(endless)
    values = [1, 1.0, True, (1,), [1], ((1,), 2), ((1, 2),), "a", "b", "\ud800", 2**64, 2**65, -1, None, 0.0, -0.0]
    values += [torch.float16, torch.bfloat16, torch.Size([1]), endless, [*range(300), 1], [*range(300), 2]]
    for value in values * 2:
        assert call(value) == repr((value,))


def test_the_table_is_bounded_and_what_it_drops_comes_back():
    call = native.Calls(lambda number: lambda _: -number).function()
    count = 2 * library.WAYS * 2**library.BUCKET_BITS
    assert all(call(number) == -number for number in (*range(count), *range(50)))
    assert count // 4 < sum(map(len, table.TABLE._entries.values())) <= count // 2 and not table.TABLE._retired
    dispatch.forget()


def test_an_operator_of_every_kind_of_argument(route):
    name, seen, probe = f"probe_{len(native.operators._registered)}", [], _Probe(2)
    schema = "(Tensor(a!) x, Tensor? y, int[]? sizes, SymInt n, float? f, str? s, ScalarType t, bool b=True) -> Tensor"
    torch.library.define(f"depthwise::{name}", schema)
    operator = getattr(OPERATORS, name)
    launch = memory.Launch(probe.runner, torch.device("cpu"), [0], [FORM])
    native.register(operator.default, native.Calls(lambda *given: seen.append(given[2:]) or launch))
    x, cases = torch.zeros(3), [((1, -2), 3, 0.5, "é", torch.int8), (None, -3, None, None, torch.float64)]
    cases.append((*cases[0][:3], "e", torch.int8))
    for case in cases * 2:
        route(operator)(x, None, *case)
    assert seen == [(*case, True) for case in cases] and [each[1] for each in probe.calls] == [x.data_ptr()] * 3
    version = x._version
    operator(x, None, *cases[0]), operator(x, None, *cases[0])
    assert x._version == version + 2


def test_a_result_too_large_for_memory_after_a_good_call(monkeypatch):
    probe = _Probe(1)
    launch = memory.Launch(probe.runner, torch.device("cpu"), [], [FORM, memory.Form((2**60,), (1,), torch.uint8)])
    call = native.Calls(lambda: launch).function()
    with monkeypatch.context() as patch:
        patch.setattr(memory, "allocate", lambda *_: torch.empty(1))
        call()
    with pytest.raises(torch.OutOfMemoryError):
        call()
    assert not probe.calls


@pytest.mark.parametrize("place", ["cuda"], indirect=True)
def test_cuda_streams_and_graphs(place, route):
    call, (x, w, bias) = route(OPERATORS.convolution), _operands(place)
    call(x, w, bias, SHAPE, *GEOMETRY)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(10**7)
        _check(call(x.add_(1), w, bias, SHAPE, *GEOMETRY), x, w, bias)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        y, names = _python_in(lambda: call(x, w, bias, SHAPE, *GEOMETRY))
    dispatch.forget()
    x.normal_()
    graph.replay()
    _check(y, x, w, bias)
    assert not names


@pytest.mark.parametrize("place", ["cuda"], indirect=True)
def test_each_gpu_has_its_own_entry(place, route):
    if torch.cuda.device_count() < 2:
        pytest.skip("there is only one GPU")
    for index in (0, 1, 0, 1):
        operands = _operands(f"cuda:{index}")
        y = route(OPERATORS.convolution)(*operands, SHAPE, *GEOMETRY)
        assert y.device.index == index and torch.cuda.current_device() == 0
        _check(y, *operands)


_PROGRAM = """
import os, threading, torch
{before}
import depthwise.torch as dwt
from depthwise.torch.native import library
assert bool(library.MODULE) == {is_native}
torch.set_num_threads(2)
x, w = torch.randn(4, 16, 64, 64), torch.randn(16, 1, 1, 1, requires_grad=True)
def check():
    y = torch.ops.depthwise.convolution(x, w.detach(), None, list(x.shape), [1, 1], [0] * 4, [1, 1], False, False)
    assert (y.numpy() == expected).all() and (dwt.conv2d(x, w).detach().numpy() == expected).all()
def for_ever():
    while True:
        dwt.conv2d(x, w)
expected = x.numpy() * w.detach().numpy().reshape(16, 1, 1)
check(), check()
if not os.fork():
    check(), check()
    os._exit(0)
assert os.wait()[1] == 0
dwt.conv2d(x, w).backward(x)
torch.testing.assert_close(w.grad.flatten(), x.square().sum((0, 2, 3)))
threading.Thread(target=for_ever, daemon=True).start()
"""
_WITHOUT_A_SYMBOL = """
import ctypes
find = ctypes.CDLL.__getitem__
ctypes.CDLL.__getitem__ = lambda self, name: find(self, name.replace("torch_list_size", "absent"))
"""


@pytest.mark.parametrize("is_native", [True, pytest.param(False, marks=pytest.mark.full)])
def test_a_fork_and_an_exit_in_the_middle_of_calls(is_native):
    program = _PROGRAM.format(before="" if is_native else _WITHOUT_A_SYMBOL, is_native=is_native)
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stderr
