"""A model file as operators between tensors, any run of which can be translated or left to the file's own runtime."""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple, TypeAlias

import numpy as np

from depthwise.dtypes import HostArray
from depthwise.graph.formats.translation import Translation
from depthwise.graph.values import TensorInfo

# What a file calls a tensor: a name in ONNX, and an index in TFLite.
Key: TypeAlias = Any
Session: TypeAlias = Callable[[Sequence[HostArray]], list[HostArray]]


def numpy_type(name: str) -> np.dtype[Any] | None:
    """Return NumPy's own type of numbers that has this name, if there is one."""
    return np.dtype(name) if re.fullmatch(r"bool|u?int(8|16|32|64)|float(16|32|64)|complex(64|128)", name) else None


class Step(NamedTuple):
    """The tensors that one of a file's operators reads and writes."""

    inputs: Sequence[Key]
    outputs: Sequence[Key]


class Variable(NamedTuple):
    """A tensor that each call reads, and the one whose values it has in the next call."""

    before: Key
    after: Key
    initial: HostArray


class Piece(NamedTuple):
    """Some of a file's operators, by their places among its steps."""

    steps: Sequence[int]
    inputs: Sequence[Key]
    outputs: Sequence[Key]
    variables: Sequence[Variable] = ()


class HandedOver(ABC):
    """A piece of a file, as a model of its own for the runtime that the file was made for."""

    runtime: ClassVar[str]
    # The runtime's names for `import` and for pip.
    module: ClassVar[str]
    package: ClassVar[str]

    def __init__(self, content: bytes, count: int, operators: str) -> None:
        # `operators` names those of its `count` operators that have no kernel.
        self.content, self.count, self.operators = content, count, operators

    @abstractmethod
    def start(self) -> Session:
        """Return a function from the piece's inputs to its outputs. Any state begins anew with each."""

    @property
    def has_state(self) -> bool:
        return False

    def __repr__(self) -> str:
        return f"<{self.count} operators for {self.runtime}, because of {self.operators}>"


class Source(ABC):
    part: ClassVar[type[HandedOver]]
    steps: Sequence[Step]
    inputs: Sequence[Key]
    outputs: Sequence[Key]
    output_names: Sequence[str]
    variables: Sequence[Variable] = ()
    # Whether its operators also act on each other in ways that their tensors do not show.
    is_indivisible = False

    @abstractmethod
    def names(self) -> dict[str, Key]:
        """Return the tensors that a model may be cut at."""

    @abstractmethod
    def describe(self, key: Key) -> TensorInfo:
        """Return what the file says of a tensor, or lets one infer. It has no dtype if it is no array of numbers."""

    @abstractmethod
    def translate(self, piece: Piece, refused: Mapping[int, str]) -> Translation:
        """Translate a piece. The steps in `refused` are already known to have no kernel, and are named so."""

    @abstractmethod
    def runtime_fault(self, step: int) -> str:
        """Name what the file's own runtime would get wrong in a step, or return nothing."""

    @abstractmethod
    def extract(self, piece: Piece, operators: str) -> HandedOver: ...
