"""Turns images and .npy files into a model's inputs."""

import importlib
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from tokenize import TokenError
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from depthwise import dtypes, quant
from depthwise.cli.model_notes import Notes
from depthwise.dtypes import QUANTIZED, HostArray
from depthwise.errors import ArgumentError, Error
from depthwise.graph.formats import files
from depthwise.graph.model import TensorInfo
from depthwise.graph.values import Quantization

if TYPE_CHECKING:
    from PIL.Image import Image

_CHANNELS = {1, 3}
_MOST_PIXELS = 2**26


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


class UnreadableImageError(ArgumentError):
    """The fault lies in one image, and not in the model or the options."""


class Preparation(NamedTuple):
    """The options that apply to images."""

    scaling: Scaling
    size: tuple[int, int] | None  # the width and the height
    is_bgr: bool


class Inputs(NamedTuple):
    """A call's arrays, and facts about the first that is an image."""

    arrays: list[HostArray]
    image: "Image | None"  # as it was read, if it came from an image file
    fitted_size: tuple[int, int] | None  # its width and height in the model
    is_planar: bool


def parse_size(given: str | None) -> tuple[int, int] | None:
    if given is None:
        return None
    parsed = re.fullmatch(r"([1-9][0-9]{0,4})(?:[x×]([1-9][0-9]{0,4}))?", given)
    if not parsed or int(parsed[1]) * int(parsed[2] or parsed[1]) > _MOST_PIXELS:
        raise ArgumentError(
            f"--size is {given!r}; give a width and a height as in 640x480, or one number for both, "
            f"of at most {_MOST_PIXELS} pixels in all"
        )
    return int(parsed[1]), int(parsed[2] or parsed[1])


def check_pillow() -> None:
    try:
        importlib.import_module("depthwise.cli.images")
    except ImportError as error:
        raise Error(f"reading images needs Pillow: pip install pillow ({error})") from None


def read_all(paths: Sequence[Path], inputs: Sequence[TensorInfo], preparation: Preparation, notes: Notes) -> Inputs:
    ports = dict(enumerate(map(_Input._make, inputs)))
    # A detector that takes its image's size needs no file for that.
    size_input = notes.detector.size_input if notes.detector and len(paths) == len(ports) - 1 else None
    wanted = [index for index in ports if index != size_input]
    if len(paths) != len(wanted):
        listed = ", ".join(map(_described, list(ports.values())[:8]))
        raise ArgumentError(f"{len(paths)} inputs were given; give a file for each of the model's: {listed}")
    are_arrays = [path.suffix.lower() == ".npy" for path in paths]
    if all(are_arrays) and preparation != (Scaling((), (), False), None, False):
        raise ArgumentError("--mean, --std, --raw, --size and --bgr are for images, and every input is a .npy file")
    arrays, images = {}, {}
    for index, path, is_array in zip(wanted, paths, are_arrays, strict=True):
        if is_array:
            arrays[index] = _array(path, ports[index])
        elif not _is_image(ports[index].shape):
            described = _described(ports[index])
            raise ArgumentError(f"input {described} is not one grey or RGB image; give a .npy file, not {path}")
        else:
            scaling = _scaling(preparation.scaling, notes, index, ports[index])
            images[index], arrays[index] = _image(path, ports[index], preparation._replace(scaling=scaling))
    first = next((index for index in images or arrays if _is_image(ports[index].shape)), None)
    image, size, is_planar = None, None, False
    if first is not None:
        image, is_planar = images.get(first), _is_planar(ports[first].shape)
        height, width = arrays[first].shape[-2:] if is_planar else arrays[first].shape[-3:-1]
        size = width, height
    if size_input is not None:
        arrays[size_input] = np.array([image.size if image else size or (1, 1)], ports[size_input].dtype)
    return Inputs([arrays[index] for index in ports], image, size, is_planar)


def _scaling(asked: Scaling, notes: Notes, index: int, port: _Input) -> Scaling:
    """The options come before the file's own normalisation, which integers without a scale cannot take."""
    if asked != Scaling((), (), False) or (port.dtype.kind != "f" and not port.quantization):
        return asked
    if notes.is_damaged:
        raise ArgumentError("the model's metadata is damaged, so its normalisation is unknown; give --mean and --std")
    mean, std = notes.normalisations.get(index, ((), ()))
    channels = port.shape[-3 if _is_planar(port.shape) else -1] or 1
    if not {len(mean), len(std)} <= {0, 1, channels}:
        raise ArgumentError(f"the model's metadata does not suit input {_described(port)}; give --mean and --std")
    own, ramp = Scaling(mean, std, False), np.arange(256, dtype=np.uint8).repeat(channels).reshape(256, channels)
    # Most 8-bit inputs' scales undo the normalisation, and doing both would only add rounding errors.
    if port.dtype in QUANTIZED and np.abs(own.apply(ramp, port).astype(int) - asked.apply(ramp, port)).max() <= 1:
        return asked
    return own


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


def _is_image(shape: Sequence[int | None]) -> bool:
    return len(shape) >= 3 and shape[:-3] in ((), (1,), (None,)) and bool({shape[-3], shape[-1]} & _CHANNELS)


def _is_planar(shape: Sequence[int | None]) -> bool:
    return shape[-1] not in _CHANNELS


def _image(path: Path, port: _Input, preparation: Preparation) -> "tuple[Image, HostArray]":
    batch, shape, is_planar = port.shape[:-3], port.shape[-3:], _is_planar(port.shape)
    height, width, channels = (*shape[1:], shape[0]) if is_planar else shape
    if size := preparation.size:
        if width not in (None, size[0]) or height not in (None, size[1]):
            raise ArgumentError(
                f"--size is {size[0]}x{size[1]}, and input {_described(port)} takes {width or '?'}x{height or '?'}"
            )
        width, height = size
    check_pillow()
    from depthwise.cli import images

    try:
        image = images.read(path)
    except ArgumentError as error:
        raise UnreadableImageError(str(error)) from None
    pixels = images.pixels(image, height, width, channels)
    values = preparation.scaling.apply(pixels[..., ::-1] if preparation.is_bgr else pixels, port)
    values = values.transpose(2, 0, 1) if is_planar else values
    return image, np.ascontiguousarray(values[np.newaxis] if batch else values)
