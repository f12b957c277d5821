"""Lays a compiled model out in two buffers, a workspace and the weights, so that its table of launches is constant."""

import hashlib
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from depthwise.dtypes import HostArray
from depthwise.executable import Launch, ProgramSpec, Ref
from depthwise.graph.compiled import Compiled
from depthwise.graph.values import Value

WORKSPACE, WEIGHTS = 0, 1
_ALIGNMENT = 64


class Port(NamedTuple):
    """An input or output, and where it lies."""

    name: str
    value: Value
    at: Ref


class State(NamedTuple):
    """A part of the workspace that lasts from call to call, and the place of its first values among the weights."""

    offset: int
    initial: int
    nbytes: int


class Layout:
    def __init__(self, compiled: Compiled, input_names: Sequence[str], output_names: Sequence[str]) -> None:
        executable, self._offsets = compiled.executable, compiled.memory.offsets
        self.weights, self._placed = bytearray(), dict[bytes, int]()
        self.programs: Sequence[ProgramSpec] = executable.programs
        self.workspace_bytes = executable.workspace_bytes
        starts = [Ref(WORKSPACE) if each.data is None else self._place(each.data) for each in executable.buffers]
        self.launches: list[Launch] = [
            each._replace(arrays=tuple(starts[buffer].advanced(offset) for buffer, offset in each.arrays))
            for each in executable.launches
        ]
        self.inputs = list(map(self._port, input_names, compiled.graph.inputs))
        self.outputs = list(map(self._port, output_names, compiled.graph.outputs))
        self.states = [State(at, self._place(initial).offset, initial.nbytes) for at, initial in compiled.states]

    def _place(self, data: HostArray) -> Ref:
        """Equal constants are stored once."""
        content = data.tobytes()
        if (digest := hashlib.sha256(content).digest()) not in self._placed:
            self._placed[digest] = len(self.weights)
            self.weights += content + bytes(-len(content) % _ALIGNMENT)
        return Ref(WEIGHTS, self._placed[digest])

    def _port(self, name: str, value: Value) -> Port:
        return Port(
            name, value, self._place(value.array) if value.is_constant else Ref(WORKSPACE, self._offsets[value])
        )

    def checksum(self) -> tuple[int, int]:
        """Return Fletcher's two sums of the weights' 64-bit words."""
        words = np.frombuffer(self.weights, "<u8")
        return int(words.sum()), int(words.cumsum().sum())
