"""The shapes that frameworks give depthwise weights, and which of them an array has.

A form spells its axes: H and W are the filter's, C the channels, M the multiplier and 1 a unit
axis. Without an M, C counts the output channels. A 1-D layer's forms lack the H, and a 3-D layer's have a D
before it.
"""

from dataclasses import dataclass, field

from depthwise.errors import ArgumentError, ArgumentTypeError
from depthwise.problem.layer import Layout

FORMS = ("HWC", "1HWC", "HWCM", "C1HW", "CHW", "HW1C", "CHW1", "CMHW")
_ALIASES = {
    "TFLITE": "1HWC",
    "KERAS": "HWCM",
    "PYTORCH": "C1HW",
    "TORCH": "C1HW",
    "ONNX": "C1HW",
    "IHWO": "1HWC",
    "OIHW": "C1HW",
    "HWIO": "HW1C",
    "OHWI": "CHW1",
}
_VOLUME_ALIASES = {name.replace("HW", "DHW"): form for name, form in _ALIASES.items()}
_USUAL: dict[Layout, tuple[str, ...]] = {"NHWC": ("HWC", "1HWC", "HWCM"), "NCHW": ("C1HW", "CHW")}


class MisfitError(Exception):
    """No form fits; the caller adds what it knows of x."""


@dataclass(frozen=True)
class Reading:
    """One way to read an array as weights. Readings that compute the same are equal."""

    taps: tuple[int, ...]  # along the rows and the columns, and before those along any depth
    multiplier: int
    form: str = field(compare=False)

    def strides(self, given: tuple[int, ...]) -> tuple[int, ...]:
        """Return the array's strides as those of (KH, KW, C, M), or of (KD, KH, KW, C, M)."""
        named = dict(zip(self.form, given, strict=True))
        if "M" not in named:
            named["M"], named["C"] = named["C"], named["C"] * self.multiplier
        return tuple(named.get(axis, 0) for axis in "DHWCM"[-len(self.taps) - 2 :])


def taps_of(sizes: dict[str, int]) -> tuple[int, ...]:
    """Return `Reading.taps`, given the sizes of a form's axes."""
    return tuple(sizes.get(axis, 1) for axis in ("DHW" if "D" in sizes else "HW"))


def spell(form: str, rank: int) -> str:
    return form.replace("H", ("", "H", "DH")[rank - 1])


def parse(name: object, rank: int) -> str | None:
    if name is None:
        return None
    aliases = _VOLUME_ALIASES if rank == 3 else _ALIASES
    if isinstance(name, str):
        wanted = aliases.get(name.upper(), name.upper())
        for form in FORMS:
            if wanted in (form, spell(form, rank)):
                return form
    error = ArgumentError if isinstance(name, str) else ArgumentTypeError
    names = [spell(form, rank) for form in FORMS] + [alias.lower() for alias in aliases]
    raise error(f"weight_layout is {name!r}; choose one of {', '.join(names)}")


def forms(rank: int, layout: Layout, named: str | None) -> list[str]:
    return [spell(form, rank) for form in ((named,) if named else _USUAL[layout])]


def shaped(shape: tuple[int, ...], rank: int, layout: Layout, named: str | None) -> list[tuple[str, dict[str, int]]]:
    """The forms with the right number of axes and unit axis, and the sizes that they read."""
    sized = [
        (form, dict(zip(form, shape, strict=True))) for form in forms(rank, layout, named) if len(form) == len(shape)
    ]
    return [(form, sizes) for form, sizes in sized if sizes.get("1", 1) == 1 and 0 not in shape]


def fitting(shape: tuple[int, ...], channels: int, rank: int, layout: Layout, named: str | None) -> list[Reading]:
    readings = [
        Reading(taps_of(sizes), sizes.get("M", sizes["C"] // channels), form)
        for form, sizes in shaped(shape, rank, layout, named)
        if channels and (sizes["C"] == channels if "M" in sizes else sizes["C"] % channels == 0)
    ]
    return list(dict.fromkeys(readings))


def read(
    shape: tuple[int, ...],
    channels: int,
    rank: int,
    layout: Layout,
    named: str | None,
    biases: int | None,
    subject: str,
) -> Reading:
    """Return the one reading that fits. The number of biases can settle a tie, and errors begin with `subject`."""
    readings = fitting(shape, channels, rank, layout, named)
    readings = [reading for reading in readings if reading.multiplier * channels == biases] or readings
    if len(readings) == 1:
        return readings[0]
    if readings:
        meanings = " or as ".join(
            f"{each.form!r} ({'×'.join(map(str, each.taps))} taps, multiplier {each.multiplier})" for each in readings
        )
        raise ArgumentError(f"{subject} {shape}, which can be read as {meanings}; say which with weight_layout")
    for _, sizes in shaped(shape, rank, layout, named):
        relation = "differs from" if "M" in sizes else "is no multiple of"
        raise MisfitError(
            f"{subject} {shape}: weights have {sizes['C']} channels, which {relation} the input's {channels}"
        )
    raise MisfitError(
        f"{subject} {shape}; it must be non-empty, with the axes {' or '.join(forms(rank, layout, named))}"
    )
