"""Turns images and .npy files into a model's inputs."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from tokenize import TokenError
from typing import Any, NamedTuple

import numpy as np

from depthwise import dtypes, quant
from depthwise.dtypes import QUANTIZED, HostArray
from depthwise.errors import ArgumentError, Error
from depthwise.graph.formats import files
from depthwise.graph.model import TensorInfo
from depthwise.graph.values import Quantization

_CHANNELS = {1, 3}


class _Input(NamedTuple):
    """Unlike an output's, its rank and type are always known."""

    name: str
    shape: tuple[int | None, ...]
    dtype: np.dtype[Any]
    quantization: Quantization | None


@dataclass(frozen=True)
class Scaling:
    """How pixels become numbers. With no `mean` and `std`, they span the input's usual range."""

    mean: tuple[float, ...]
    std: tuple[float, ...]
    is_raw: bool

    @staticmethod
    def parse(mean: str | None, std: str | None, is_raw: bool) -> "Scaling":
        scaling = Scaling(_numbers("--mean", mean), _numbers("--std", std), is_raw)
        if 0 in scaling.std:
            raise ArgumentError(f"--std is {std}; pixels cannot be divided by 0")
        if is_raw and (scaling.mean or scaling.std):
            raise ArgumentError("--raw leaves the pixels as they are, so it does not go with --mean or --std")
        scaling._check_units()
        return scaling

    def _check_units(self) -> None:
        """Most recipes give both for pixels from 0 to 1, and would make the inputs 255 times too large."""
        are_fractions = {
            "--mean": any(0 < abs(each) < 1 for each in self.mean) and max(map(abs, self.mean)) <= 1,
            "--std": any(abs(each) < 1 for each in self.std),
        }
        if any(are_fractions.values()):
            scaled = {"--mean": self.mean, "--std": self.std or (1,)}
            is_whole_recipe = all(abs(each) <= 1 for each in (*self.mean, *self.std))
            advice = " ".join(
                f"{option} {','.join(f'{each * 255:g}' for each in values)}"
                for option, values in scaled.items()
                if values and (is_whole_recipe or are_fractions[option])
            )
            options = " and ".join(option for option, is_small in are_fractions.items() if is_small)
            raise ArgumentError(
                f"the values of {options} are below 1, and pixels here go from 0 to 255; "
                f"if they are meant for pixels from 0 to 1, give {advice}"
            )

    def apply(self, pixels: HostArray, port: _Input) -> HostArray:
        """`pixels` are bytes, with the channels last."""
        if self.mean or self.std:
            for option, values in (("--mean", self.mean), ("--std", self.std)):
                if len(values) not in (0, 1, channels := pixels.shape[-1]):
                    raise ArgumentError(f"{option} has {len(values)} values, and the image has {channels} channels")
            with np.errstate(all="ignore"):
                real = (pixels - np.array(self.mean or 0, np.float32)) / np.array(self.std or 1, np.float32)
            return _from_real(real, port, "the pixels after --mean and --std")
        if port.dtype not in QUANTIZED:
            return (pixels / np.float32(1 if self.is_raw or port.dtype.kind in "iu" else 255)).astype(port.dtype)
        return (pixels if self.is_raw or port.dtype == "uint8" else pixels ^ 128).view(port.dtype)


def _numbers(option: str, given: str | None) -> tuple[float, ...]:
    try:
        numbers = () if given is None else tuple(map(float, given.split(",")))
    except ValueError:
        numbers = (math.nan,)
    if not all(map(math.isfinite, numbers)):
        raise ArgumentError(f"{option} is {given!r}; give one number, or one for each channel, as in 124,116,104")
    return numbers


def _described(port: _Input) -> str:
    return f"{files.quoted(port.name)} ({port.dtype}, {'×'.join(str(size or '?') for size in port.shape) or 'scalar'})"


def read_all(paths: Sequence[Path], inputs: Sequence[TensorInfo], scaling: Scaling) -> list[HostArray]:
    ports = list(map(_Input._make, inputs))
    if len(paths) != len(ports):
        wanted = ", ".join(map(_described, ports[:8]))
        raise ArgumentError(f"{len(paths)} inputs were given; give a file for each of the model's: {wanted}")
    are_arrays = [path.suffix.lower() == ".npy" for path in paths]
    if all(are_arrays) and scaling != Scaling((), (), False):
        raise ArgumentError("--mean, --std and --raw are for images, and every input is a .npy file")
    return [
        _array(path, port) if is_array else _image(path, port, scaling)
        for path, port, is_array in zip(paths, ports, are_arrays, strict=True)
    ]


def _from_real(real: HostArray, port: _Input, what: str) -> HostArray:
    if port.dtype not in QUANTIZED:
        with np.errstate(over="ignore"):
            return real.astype(port.dtype)
    if not port.quantization:
        raise ArgumentError(f"{what} are real numbers, and input {_described(port)} has no scale to store them with")
    stored_as = port.quantization
    return quant.quantized(real, stored_as.scale, stored_as.zero_point, dtypes.parse(port.dtype, "the input"))


def _array(path: Path, port: _Input) -> HostArray:
    with files.opened(path, str(path)) as (file, _):
        try:
            array: HostArray = np.lib.format.read_array(file, allow_pickle=False)
        except (ValueError, TypeError, OverflowError, SyntaxError, TokenError, MemoryError):
            raise ArgumentError(f"{path} is truncated, or is not a .npy file of numbers") from None
    if array.dtype.kind not in "biuf":
        raise ArgumentError(f"{path} holds {array.dtype}; give real numbers")
    if array.ndim == len(port.shape) - 1 and port.shape[0] in (1, None):
        array = array[np.newaxis]
    if array.ndim != len(port.shape) or any(a not in (b, None) for a, b in zip(port.shape, array.shape, strict=True)):
        raise ArgumentError(f"{path} has shape {array.shape}, which does not suit input {_described(port)}")
    if array.dtype.kind == "f" or port.dtype not in QUANTIZED:
        return _from_real(array, port, f"the values of {path}")
    if not np.array_equal(stored := array.astype(port.dtype), array):
        raise ArgumentError(f"{path} holds integers that input {_described(port)} cannot")
    return stored


def _image(path: Path, port: _Input, scaling: Scaling) -> HostArray:
    batch, shape = port.shape[:-3], port.shape[-3:]
    if len(shape) < 3 or batch not in ((), (1,), (None,)) or not {shape[0], shape[2]} & _CHANNELS:
        raise ArgumentError(f"input {_described(port)} is not one grey or RGB image; give a .npy file, not {path}")
    is_planar = shape[2] not in _CHANNELS
    height, width, channels = (*shape[1:], shape[0]) if is_planar else shape
    try:
        from depthwise.cli import images
    except ImportError as error:
        raise Error(f"reading images needs Pillow: pip install pillow ({error})") from None
    values = scaling.apply(images.pixels(images.read(path), height, width, channels), port)
    values = values.transpose(2, 0, 1) if is_planar else values
    return np.ascontiguousarray(values[np.newaxis] if batch else values)
