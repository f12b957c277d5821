"""The native launcher, against a driver that only notes what it is asked. This needs no GPU."""

import ctypes
import struct
import sys

import numpy as np
import pytest

import depthwise as dw
from depthwise.executable import Launch
from depthwise.runtimes.base import FIXED, Program, Step

cuda_launches = pytest.importorskip("depthwise.runtimes.cuda.launches")
CONTEXT, OTHER, KERNEL = 0x7F00_0000_1000, 0x2000, 0x7F00_0000_3000
INTEGERS = (5, -1, 2**40)
ADDRESSES = (2**47 - 16, 32)


class Driver:
    def __init__(self):
        self.contexts, self.launches, self.status, self.push_status = [CONTEXT], [], 0, 0
        for name, count in {"cuCtxGetCurrent": 1, "cuCtxPushCurrent_v2": 1, "cuCtxPopCurrent_v2": 1}.items():
            self.export(name, count)
        self.export("cuLaunchKernelEx", 4)

    def export(self, name, count):
        setattr(self, name, ctypes.CFUNCTYPE(ctypes.c_int, *[ctypes.c_void_p] * count)(getattr(self, name)))

    def cuCtxGetCurrent(self, at):
        ctypes.c_void_p.from_address(at).value = self.contexts[-1]
        return 0

    def cuCtxPushCurrent_v2(self, context):
        self.contexts += [] if self.push_status else [context]
        return self.push_status

    def cuCtxPopCurrent_v2(self, at):
        ctypes.c_void_p.from_address(at).value = self.contexts.pop()
        return 0

    def cuLaunchKernelEx(self, config, kernel, table, extra):
        arguments = tuple(ctypes.c_int64.from_address(at).value for at in (ctypes.c_void_p * 5).from_address(table))
        *fields, attributes, count = struct.unpack("7I4xQQI", ctypes.string_at(config, 52))
        fields = (*fields, [struct.unpack("I4xi", ctypes.string_at(attributes + 72 * n, 12)) for n in range(count)])
        self.launches.append((self.contexts[-1], kernel, fields, arguments, extra))
        return self.status


@pytest.fixture
def driver(monkeypatch):
    fake = Driver()
    monkeypatch.setattr(cuda_launches, "_driver", lambda: fake)
    cuda_launches._driver_record.cache_clear()
    yield fake
    cuda_launches._driver_record.cache_clear()


@pytest.fixture
def launch(driver):
    return cuda_launches.native_runner(CONTEXT, False, [_step([(0, 0), (1, 0)])], 2, None).run


def _step(arrays, work=2**31 - 1):
    program = Program()
    vars(program).update(function=KERNEL, group_size=96, shared_bytes=4096)
    return Step(program, Launch(0, work, INTEGERS, 0, ()), arrays)


def test_native_code_can_run_a_table_of_launches_on_new_addresses(driver):
    steps = [_step([(1, 16), (FIXED, 999)], 7), _step([(0, -8), (1, 0)], 9)]
    native = cuda_launches.native_runner(CONTEXT, False, steps, 2, None).native
    run = ctypes.CFUNCTYPE(ctypes.c_int, *[ctypes.c_void_p] * 3)(native.function)
    assert [run(native.table, 0x50, (ctypes.c_int64 * 2)(at, 2 * at)) for at in (1000, 4000)] == [0, 0]
    seen = [(fields[0], fields[7], *arguments[:2]) for _, _, fields, arguments, _ in driver.launches]
    assert seen == [(7, 0x50, 2016, 999), (9, 0x50, 992, 2000), (7, 0x50, 8016, 999), (9, 0x50, 3992, 8000)]
    driver.launches, driver.status = [], 700
    assert run(native.table, 0, (ctypes.c_int64 * 2)()) == 700 and len(driver.launches) == 1


@pytest.mark.parametrize("current", [CONTEXT, OTHER, None])
@pytest.mark.parametrize("stream", [None, 0, 0x7F12_3456_7890])
def test_the_driver_gets_every_argument_in_the_kernels_context(driver, launch, current, stream):
    driver.contexts = [current]
    assert launch(stream, ADDRESSES[0], np.int64(ADDRESSES[1])) is None
    config = (2**31 - 1, 1, 1, 96, 1, 1, 4096, stream or 0, [])
    assert driver.launches == [(CONTEXT, KERNEL, config, ADDRESSES + INTEGERS, None)]
    assert driver.contexts == [current]


@pytest.mark.parametrize("current", [CONTEXT, OTHER])
@pytest.mark.parametrize(("status", "kind"), [(2, dw.OutOfMemoryError), (700, dw.DeviceError)])
def test_a_failed_launch_is_an_error_and_restores_the_context(driver, launch, current, status, kind):
    driver.contexts, driver.status = [current], status
    with pytest.raises(kind, match="could not launch a kernel"):
        launch(0, *ADDRESSES)
    assert driver.contexts == [current]


def test_nothing_is_launched_without_its_context(driver, launch):
    driver.contexts, driver.push_status = [OTHER], 201
    with pytest.raises(dw.DeviceError, match="INVALID_CONTEXT"):
        launch(0, *ADDRESSES)
    assert (driver.launches, driver.contexts) == ([], [OTHER])


@pytest.mark.parametrize(
    ("arguments", "kind"),
    [((), dw.DeviceError), ((0, 16), dw.DeviceError), ((0, 16, None), TypeError), ((0, 2**70, 16), OverflowError)],
)
def test_nothing_is_launched_with_wrong_arguments(driver, launch, arguments, kind):
    with pytest.raises(kind):
        launch(*arguments)
    assert not driver.launches


def test_launches_keep_no_references(launch):
    before = sys.getrefcount(ADDRESSES[0]), sys.getrefcount(launch.__self__)
    for _ in range(100):
        launch(None, *ADDRESSES)
    assert (sys.getrefcount(ADDRESSES[0]), sys.getrefcount(launch.__self__)) == before


def test_a_kernel_that_waits_by_itself_is_started_early(driver):
    cuda_launches.native_runner(CONTEXT, True, [_step([(0, 0), (1, 0)])] * 2, 2, None).run(0, *ADDRESSES)
    early_start = int(cuda_launches.cu.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION)
    assert [fields[8] for _, _, fields, _, _ in driver.launches] == [[(early_start, 1)]] * 2
