"""How layers are run."""

from dataclasses import dataclass
from typing import get_args

from depthwise import dtypes
from depthwise.dtypes import DType
from depthwise.errors import ArgumentError
from depthwise.problem.layer import Layout


@dataclass(frozen=True)
class Settings:
    device: str = "cpu"
    dtype: DType = "float32"
    # 1-D layers run as NLC or NCL, and 3-D ones as NDHWC or NCDHW.
    layout: Layout = "NHWC"
    batch: int = 1
    # CPU threads for every contender; None is the library's current count.
    threads: int | None = None
    peers: bool = True
    # Turns that each contender gets; its time is their median.
    rounds: int = 5
    # Time the gradients of the input and the weights, as training needs them.
    backward: bool = False
    # On the CPU, start each input 16 bytes past a cache line, as NumPy's own large arrays do.
    unaligned: bool = False

    def __post_init__(self) -> None:
        for argument, choices in (("dtype", dtypes.DATA), ("layout", get_args(Layout))):
            if (value := getattr(self, argument)) not in choices:
                raise ArgumentError(f"{argument} is {value!r}; choose one of {', '.join(choices)}")
        for argument in ("batch", "threads", "rounds"):
            if (value := getattr(self, argument)) is not None and value < 1:
                raise ArgumentError(f"{argument} is {value}; it must be at least 1")
        if self.backward and self.dtype in dtypes.QUANTIZED:
            raise ArgumentError(f"dtype is {self.dtype!r}, which has no gradients; choose a float type, or no backward")
