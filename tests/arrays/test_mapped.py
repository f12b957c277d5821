"""`mapped()` gives an array's own memory, and nothing that is kept from it ever dangles or changes."""

import gc

import numpy as np
import pytest
from processes import run_script

import depthwise as dw

pytestmark = pytest.mark.parametrize("device", ["cpu", "opencl"], indirect=True)

SHAPE = (1, 4, 4, 4)
DOUBLING = np.full((1, 1, 4), 2, np.float32)
KEEPERS = {
    "view": lambda view: view,
    "slice": lambda view: view[0, 1:, ::2],
    "reshaped": lambda view: view.reshape(-1).view(np.int32).view(np.float32),
    "memoryview": memoryview,
}


def full(value, device):
    return dw.to_device(np.full(SHAPE, value, np.float32), device)


def values_of(kept):
    return [np.unique(np.asarray(each)).item() for each in kept]


@pytest.mark.parametrize("keep", KEEPERS)
@pytest.mark.parametrize("way", ["function", "out", "model"])
def test_what_is_kept_keeps_its_values(device, way, keep):
    graph, out, kept = dw.Graph(), full(0, device), []
    graph.output(graph.apply("conv2d", graph.input(SHAPE), DOUBLING[:, :, None]))
    model = dw.Model(graph, device) if way == "model" else None
    for value in (1, 2, 3, 4):
        x = full(value, device)
        y = model(x)[0] if model else dw.conv2d(x, DOUBLING, out=out if way == "out" else None)
        with y.mapped() as view:
            kept.append(KEEPERS[keep](view))
    del y, out, model, view
    gc.collect(0)
    assert values_of(kept) == [2, 4, 6, 8]


def test_writes_reach_the_array_while_views_are_kept(device):
    frame, kept = full(0, device), []
    for value in (1, 2, 3):
        with frame.mapped() as view:
            assert values_of([view]) == [value - 1]
            view[...] = value
            kept.append(view[0])
            assert values_of([frame.numpy()]) == [value]
        assert values_of([frame.numpy(), dw.conv2d(frame, DOUBLING)]) == [value, 2 * value]
    assert values_of(kept) == [1, 2, 3]


def test_nothing_is_copied_once_the_view_is_dropped(device):
    frame = full(0, device)
    address = frame._tensor.address
    for value in (1, 2):
        with frame.mapped() as view:
            view[...] = value
        del view
        assert values_of([dw.conv2d(frame, DOUBLING)]) == [2 * value]
        assert frame._tensor.address == address


def test_an_array_is_refused_inside_its_block(device):
    x, y = full(1, device), full(0, device)
    plan = dw.plan(x, DOUBLING)
    plan(x, out=y)
    for name, array in [("x", x), ("out", y), ("the array", x)]:
        with pytest.raises(dw.ArgumentError, match=f"^{name} is still mapped"), array.mapped():
            x.mapped().__enter__() if name == "the array" else plan(x, out=y)
    assert values_of([plan(x, out=y)]) == [2]


def test_an_empty_array_can_be_mapped(device):
    empty = dw.to_device(np.ones((0, 4, 4, 4), np.float32), device)
    with empty.mapped() as view:
        assert view.shape == empty.shape
    assert dw.conv2d(empty, DOUBLING).shape == empty.shape


@pytest.mark.full
def test_views_may_live_until_the_exit(device, tmp_path):
    code = f"""
        import numpy as np
        import depthwise as dw
        with dw.to_device(np.ones(2**22, np.float32), {device!r}).mapped() as view:
            kept = view[1:]
        print(int(kept.sum()))
    """
    assert run_script(tmp_path, code) == (0, "4194303", "")
