"""Says which tensors can be read as images, through a GPU's texture path."""

from depthwise.problem.layer import Problem
from depthwise.target import GpuTarget

# The elements in a texel.
TEXEL = 4


def image_size(problem: Problem, tensor: str) -> tuple[int, int]:
    """Return the width in texels and the rows of the "weights", or of one image of the "input"."""
    if tensor == "weights":
        return problem.filters // TEXEL, problem.taps
    return problem.cols.nominal_size * problem.channels // TEXEL, problem.rows.nominal_size


def image_obstacle(problem: Problem, target: GpuTarget, tensor: str) -> str | None:
    """Return the reason why the "weights" or the "input" cannot be an image, or None if it can."""
    is_input = tensor == "input"
    channels = problem.channels if is_input else problem.filters
    if not target.largest_image:
        return "this device has no images"
    if problem.dtype == "float64":
        return "no image format holds float64"
    if problem.layout != "NHWC" or (problem.weight_order != "taps" and not is_input):
        return "the channels must be innermost in memory"
    if channels % TEXEL:
        return f"a texel holds {TEXEL} channels, and there are {channels}"
    if is_input and problem.is_volume:
        return "it has three axes"
    if is_input and None in (problem.rows.size, problem.cols.size):
        return "its size is only known when it is called"
    if is_input and problem.x_pitch != channels:
        return "it is a slice of the channels"
    size = image_size(problem, tensor)
    if any(needed > most for needed, most in zip(size, target.largest_image, strict=True)):
        return "it takes {}×{} texels, and the device allows {}×{}".format(*size, *target.largest_image)
    return None
