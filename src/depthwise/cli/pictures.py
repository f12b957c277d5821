"""Draws boxes and masks over an image. Importing this module needs Pillow."""

import colorsys
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from depthwise.cli import run_outputs
from depthwise.cli.detectors import Box
from depthwise.dtypes import HostArray
from depthwise.errors import ArgumentError

_FORMATS = {".png": "PNG", ".jpg": "JPEG", ".jpeg": "JPEG", ".bmp": "BMP", ".webp": "WEBP"}
_MASK_OPACITY = 140
_LONGEST_LEGEND = 12
_LONGEST_CAPTION = 40


def check_destination(path: Path) -> None:
    if path.suffix.lower() not in _FORMATS:
        raise ArgumentError(f"--picture is {path}; give a name that ends in one of {', '.join(_FORMATS)}")
    run_outputs.check_folder(path)


def _colour(label: int) -> tuple[int, ...]:
    """Steps of the golden ratio keep the hues of nearby classes apart."""
    return tuple(round(255 * each) for each in colorsys.hsv_to_rgb((0.28 + label * 0.618034) % 1, 0.65, 1))


class Picture:
    """A copy of an image to draw on."""

    def __init__(self, image: Image.Image) -> None:
        self._image, self._size = image.copy(), max(11, max(image.size) // 36)
        self._draw, self._font = ImageDraw.Draw(self._image), ImageFont.load_default(self._size)
        self._caption_height = self._size * 4 // 3

    def _caption(self, text: str, left: float, top: float, label: int) -> None:
        margin = self._size // 4
        width = self._draw.textlength(text, self._font) + 2 * margin
        left, top = max(0, min(left, self._image.width - width)), max(0, top)
        self._draw.rectangle((left, top, left + width, top + self._caption_height), fill=_colour(label))
        self._draw.text((left + margin, top), text, "black", self._font)

    def add_boxes(self, boxes: Sequence[Box], names: Mapping[int, str]) -> None:
        """The best box, which comes first, is drawn on top."""
        for label, score, *edges in reversed(boxes):
            corners = np.sort(np.reshape(edges, (2, 2)), axis=0).clip(0, np.subtract(self._image.size, 1))
            left, top, right, bottom = corners.ravel().tolist()
            self._draw.rectangle((left, top, right, bottom), outline=_colour(label), width=max(2, self._size // 6))
            name = (names.get(label) or f"class {label}")[:_LONGEST_CAPTION]
            self._caption(f"{name} {score:.2f}", left, top - self._caption_height, label)

    def add_mask(self, classes: HostArray, names: Mapping[int, str]) -> None:
        """Tint each class but 0, and list the commonest of those that have names."""
        found, places, counts = np.unique(classes, return_inverse=True, return_counts=True)
        palette = np.array([(*_colour(label), _MASK_OPACITY * (label != 0)) for label in found.tolist()], np.uint8)
        tint = Image.fromarray(palette[places.reshape(classes.shape)]).resize(
            self._image.size, Image.Resampling.NEAREST
        )
        self._image.paste(tint, mask=tint)
        named = [label for label in found[np.argsort(-counts)].tolist() if label and names.get(label)]
        for row, label in enumerate(named[:_LONGEST_LEGEND]):
            self._caption(names[label][:_LONGEST_CAPTION], 0, row * self._caption_height, label)

    def save(self, path: Path) -> None:
        with run_outputs.replacing(path) as file:
            self._image.save(file, _FORMATS[path.suffix.lower()], quality=90)
