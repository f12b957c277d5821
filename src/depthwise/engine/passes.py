"""Runs a schedule that takes several launches and scratch memory."""

import threading
from weakref import WeakKeyDictionary

from depthwise import dtypes
from depthwise.arrays import Tensor, device
from depthwise.engine.turns import Turns
from depthwise.kernels import Sizes
from depthwise.kernels.portable.im2col import Im2col, Step
from depthwise.runtimes import Runtime
from depthwise.runtimes.base import Address, Launch, Program, Stream

# Roughly, for each element of a step on a CPU.
_CYCLES = 20


class _Scratch:
    """One kernel's, kept between calls so that a captured graph may use it. Calls take it in turn."""

    def __init__(self, runtime: Runtime, recipe: Im2col) -> None:
        self.turns, self.lock = Turns(runtime), threading.Lock()
        summed = dtypes.accumulator(recipe.problem.dtype)
        self.memory: Tensor = device.allocate(runtime, (recipe.scratch_elements,), summed, runtime.default_stream)


_scratches: WeakKeyDictionary[Program, _Scratch] = WeakKeyDictionary()


def bind(runtime: Runtime, recipe: Im2col, program: Program, sizes: Sizes) -> Launch:
    """A function of (stream, x, w, bias, y)."""
    scratch = _scratches.get(program) or _scratches.setdefault(program, _Scratch(runtime, recipe))
    launches = [
        (program.bind(each.work, (*sizes, *each[1:]), each.work * recipe.group * _CYCLES), each.step == Step.GATHER)
        for each in recipe.passes(sizes)
    ]

    def launch(stream: Stream, x: Address, w: Address, bias: Address, y: Address) -> None:
        with scratch.lock:
            scratch.turns.begin(stream)
            for step, reads_x in launches:
                step(stream, w, w, bias, x if reads_x else y, scratch.memory.address)
            scratch.turns.end()

    return launch
