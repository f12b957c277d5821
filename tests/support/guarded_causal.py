"""The causal kernels' calls, on tensors that lie flush against guard pages. Other tests check their values."""

import random
from contextlib import contextmanager
from unittest import mock

import numpy as np
import torch
from guarded import guarded_empty

from depthwise.engine import dispatch
from depthwise.torch import memory
from depthwise.torch.causal import calls as causal_calls

_TYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


def _empty(shape, strides, dtype, end):
    count = 1 + sum((size - 1) * step for size, step in zip(shape, strides, strict=True))
    if 0 in shape:
        return torch.empty_strided(shape, strides, dtype=dtype)
    return torch.from_numpy(guarded_empty(count * dtype.itemsize, np.uint8, end)).view(dtype).as_strided(shape, strides)


@contextmanager
def _guarded_results(end):
    """Results and partial sums are guarded too, and nothing is copied for the sake of a GPU's alignment."""

    def strided(like, shape, strides):
        return _empty(shape, strides, like.dtype, end)

    def dense(like, shape, dtype=None):
        model = torch.empty(shape, device="meta")
        return _empty(model.shape, model.stride(), dtype or like.dtype, end)

    with (
        mock.patch.multiple(torch.Tensor, new_empty_strided=strided, new_empty=dense),
        mock.patch.object(memory, "_allocator", lambda device: lambda *form: _empty(*form, end)),
        mock.patch.object(causal_calls, "FULL_ALIGNMENT", 1),
    ):
        dispatch.forget()
        yield
        dispatch.forget()


def calls(seed, end):
    """A description and a function for each of a random layer's forward pass, backward pass and update."""
    rng = random.Random(f"causal {seed}")
    torch.manual_seed(seed)
    batch, dim = rng.randint(1, 4), rng.choice([1, 2, 7, 8, 17, 24, 64, 130])
    length, width = rng.choice([1, 2, 3, 8, 15, 64, 131, 520, 4500]), rng.choice([1, 2, 3, 4, 4, 4, 5, 8, 9, 31, 200])
    dilation = rng.choice([1, 1, 1, 2, 3, 7])
    history = (width - 1) * dilation
    dtype, silu, is_channels_last = rng.choice(_TYPES), rng.random() < 0.5, seed % 2
    weight_dtype = dtype if dtype is torch.float64 else rng.choice(_TYPES[:3])

    def placed(values):
        return _empty(values.shape, values.stride(), values.dtype, end).copy_(values)

    def lines(count, steps):
        """Perhaps a slice of something wider."""
        spare = rng.choice([0, 0, 3, 16])
        if is_channels_last:
            return placed(torch.randn(count, steps, dim + spare).to(dtype).mT[:, :dim])
        return placed(torch.randn(count, dim, steps + spare).to(dtype)[..., :steps])

    def perhaps(tensor):
        return tensor if rng.random() < 0.5 else None

    x, dy, w = lines(batch, length), lines(batch, length), placed(torch.randn(dim, width).to(weight_dtype))
    bias, initial = perhaps(placed(torch.randn(dim).to(weight_dtype))), perhaps(lines(batch, history))
    ids = perhaps(placed(((torch.rand(batch, length) < 0.15).cumsum(1) % 4 - 1).int()))
    step, state = lines(batch, rng.choice([1, 1, 2, 5, 40])), lines(batch + 1, history + rng.choice([0, 1, 4, 20]))
    positions = perhaps(placed(torch.tensor(rng.choices([0, 1, 5, -3, 2**31 - 1, -(2**31)], k=batch)).int()))
    # The last two are outside the state, and must be passed over.
    indices = perhaps(placed(torch.tensor(rng.sample([*range(batch + 1), -1, batch + 1], batch))))
    state = placed(state[:batch]) if indices is None else state
    operands = {
        "forward": (x, w, bias, ids, initial),
        "backward": (dy, None, x, w, bias, ids, initial),
        "update": (step, state, w, bias, positions, indices),
    }
    for name, tensors in operands.items():

        def call(name=name, tensors=tensors):
            settings = (silu, False, dilation) if name == "forward" else (silu, dilation)
            with _guarded_results(end):
                results = getattr(causal_calls, name.upper()).in_python(*tensors, *settings)
            # Memory that nothing has written, scratch too, holds NaNs.
            for result in results if isinstance(results, tuple) else [results]:
                assert not result.isnan().any()

        facts = [each if each is None else (tuple(each.shape), each.stride(), each.dtype) for each in tensors]
        yield f"causal {name} {seed=} {silu=} {dilation=} on {facts}", call
