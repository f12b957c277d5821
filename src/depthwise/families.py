"""GPU families, recognised by name, and the facts that follow from belonging to one."""

import re
from dataclasses import replace
from typing import Literal, TypeAlias

from depthwise.errors import ArgumentError, ArgumentTypeError
from depthwise.target import GpuTarget, Target, TileAdvice

Family: TypeAlias = Literal["midgard", "bifrost", "valhall", "adreno", "intel", "amd", "nvidia"]

_BIFROST = (31, 51, 52, 71, 72, 76)
# A GPU's own name comes before its vendor's, and a word may have any case.
_WORDS: dict[Family, str] = {
    "midgard": "midgard",
    "bifrost": "bifrost",
    "valhall": "valhall|immortalis|mali",
    "adreno": r"adreno\d*|qualcomm|fd\d{3}",
    "nvidia": "nvidia|geforce|quadro|tesla|tegra",
    "amd": r"amd|radeon|advanced micro devices|gfx\d+\w*",
    "intel": "intel|iris",
}
# The threads that run in step, and the registers that each can have without halving their number.
_WARPS: dict[Family, tuple[int, int]] = {
    "midgard": (1, 32),
    "bifrost": (8, 64),
    "valhall": (16, 64),
    "adreno": (64, 128),
    "intel": (16, 128),
    "amd": (64, 255),
    "nvidia": (32, 255),
}
# A driver's time to build a kernel grows faster than its straight-line code, to minutes for a few thousand products.
_QUICK_PRODUCTS = 800


def _mali_model(name: str) -> tuple[str, int] | None:
    # A bare name must be a Mali's and no more: "T760" is, and NVIDIA's "T4" and "T600 Laptop GPU" are not.
    start = r"\b(?:mali|immortalis)[- ]?|^(?=(?:t[678]\d\d|g\d+)$)"
    found = re.search(rf"(?:{start})([tg])(\d{{1,3}})(?!\d)", name.strip().lower())
    return (found[1], int(found[2])) if found else None


def identify(name: str) -> Family | None:
    """Mali designs after Valhall count as Valhall."""
    if model := _mali_model(name):
        return "midgard" if model[0] == "t" else "bifrost" if model[1] in _BIFROST else "valhall"
    return next((family for family, words in _WORDS.items() if re.search(rf"\b({words})\b", name.lower())), None)


def parse(name: object) -> str:
    if not isinstance(name, str) or not identify(name):
        error = ArgumentError if isinstance(name, str) else ArgumentTypeError
        raise error(f"plan_as is {name!r}; name a GPU such as 'Mali-G78', or a family: {', '.join(_WORDS)}")
    return " ".join(name.split())


def quick_products(device: str) -> int | None:
    """Return the bound on a kernel's size for an OpenCL or OpenGL ES device. Only NVIDIA's is known to need none."""
    return None if identify(device) == "nvidia" else _QUICK_PRODUCTS


def adapted(limits: GpuTarget, name: str) -> GpuTarget:
    """A device's own limits, with the habits of the GPU of that name."""
    family, model = identify(name), _mali_model(name)
    if family is None:
        return limits
    advice = None
    if family in ("midgard", "bifrost", "valhall"):
        advice = TileAdvice(family != "midgard" and model != ("g", 71), 2 if model == ("g", 77) else None)
    warp, registers = _WARPS[family]
    # Instructions that a warp runs together fix its width, whichever GPU is being planned for.
    warp = limits.warp if limits.matrix_products else warp
    return replace(limits, warp=warp, registers=registers, fuses=limits.fuses and family != "midgard", advice=advice)


def planned(target: Target, name: str | None) -> Target:
    if name is None:
        return target
    if not isinstance(target, GpuTarget):
        raise ArgumentError(f"plan_as is {name!r}, but the CPU back end runs no GPU kernels; use OpenCL, GLES or CUDA")
    return adapted(target, name)
