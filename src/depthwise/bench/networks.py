"""The distinct depthwise layers of well-known networks.

They carry no bias and no activation: some peers run those as kernels of their own, which would
flatter a comparison of convolutions.
"""

from dataclasses import replace

from depthwise.bench.layer import Layer
from depthwise.problem.arguments import Pair, PerAxis


def _image(
    network: str, size: int | Pair, channels: int, taps: int | Pair, *, s: int = 1, d: int = 1, m: int = 1
) -> Layer:
    """A layer with a centred filter. As in its name, s is stride, d dilation and m the multiplier."""
    size = (size, size) if isinstance(size, int) else size
    taps = (taps, taps) if isinstance(taps, int) else taps
    top, left = d * (taps[0] // 2), d * (taps[1] // 2)
    layer = Layer("", size, channels, taps, (s, s), (d, d), ((top, top), (left, left)), m)
    return layer.named_by_shape(network)


def _sequence(network: str, length: int, channels: int, taps: int, *, d: int = 1) -> Layer:
    return replace(_image(network, (1, length), channels, (1, taps), d=d), dilation=(1, d))


def _causal(network: str, length: int, channels: int, taps: int) -> Layer:
    layer = Layer("", (1, length), channels, (1, taps), padding=((0, 0), (taps - 1, 0)))
    return layer.named_by_shape(network, "_causal")


def _images(network: str, *rows: tuple[int, int, int, int]) -> tuple[Layer, ...]:
    """Each row is (size, channels, taps, stride)."""
    return tuple(_image(network, size, channels, taps, s=stride) for size, channels, taps, stride in rows)


def _volume(network: str, size: int | PerAxis, channels: int, taps: int | PerAxis, s: int | PerAxis = 1) -> Layer:
    size, taps, s = ((each,) * 3 if isinstance(each, int) else each for each in (size, taps, s))
    return Layer("", size, channels, taps, s, padding=tuple((n // 2, n // 2) for n in taps)).named_by_shape(network)


def _video(network: str, frames: int, *rows: tuple[int, int, PerAxis, int]) -> tuple[Layer, ...]:
    """Each row is (size, channels, taps, stride). No frame is skipped."""
    return tuple(_volume(network, (frames, n, n), channels, taps, (1, s, s)) for n, channels, taps, s in rows)


def _mednext(taps: int) -> tuple[Layer, ...]:
    """List MedNeXt-S's layers on 128³ voxels. Its transposed ones are the input gradients of those of odd size."""
    rows = [(128 >> level, 32 << level, 1) for level in range(5)]
    rows += [(size, channels, 2) for size, channels, _ in rows[:4]]
    rows += [(size - 1, 2 * channels, 2) for size, channels, _ in rows[:4]]
    return tuple(_volume("mednext", size, channels, taps, stride) for size, channels, stride in rows)


NETWORKS: dict[str, tuple[Layer, ...]] = {
    "suite": (
        _image("mobilenet_v1", 112, 32, 3),
        _image("mobilenet_v2", 112, 96, 3, s=2),
        _image("mobilenet_v2", 56, 144, 3),
        _image("mobilenet_v1", 28, 256, 3),
        _image("mobilenet_v2", 14, 576, 3),
        _image("mobilenet_v2", 7, 960, 3),
        _image("efficientnet", 56, 144, 5, s=2),
        _image("efficientnet", 28, 240, 5),
        _image("efficientnet", 14, 672, 5),
        _image("convnext", 56, 96, 7),
        _image("convnext", 14, 384, 7),
        _image("convnext", 7, 768, 7),
        _image("replknet", 56, 128, 31),
        _image("replknet", 14, 512, 27),
        _image("replknet", 7, 1024, 13),
        _image("deeplab", 33, 960, 3, d=2),
        _image("fastvit", 28, 152, 7, s=2, m=2),
        _sequence("conformer", 500, 512, 31),
        _sequence("mamba", 1024, 1536, 4),
    ),
    # None of these is in the suite, so they show whether its figures carry over.
    "others": (
        _image("ssdlite", 150, 32, 3),
        _image("ssdlite", 75, 144, 3, s=2),
        _image("ssdlite", 38, 192, 3),
        _image("xception", 19, 728, 3),
        _image("deeplab", 65, 728, 3, d=2),
        _image("deeplab", 33, 2048, 3, d=12),
        _image("shufflenet_v2", 56, 24, 3, s=2),
        _image("shufflenet_v2", 28, 58, 3),
        _image("shufflenet_v2", 14, 116, 3),
        _image("ds_cnn", (25, 5), 64, 3),
        _image("efficientnet_b4", 95, 192, 5, s=2),
        _image("van", 28, 128, 7, d=3),
        _image("fastvit", 64, 48, 7, s=2, m=2),
        _image("convmixer", 32, 1536, 9),
        _image("mixnet", 14, 144, 11, s=2),
        _image("slak", 56, 124, (51, 5)),
        _image("inceptionnext", 28, 24, (1, 11)),
        _image("segnext", 32, 160, (21, 1)),
        _sequence("quartznet", 800, 256, 33),
        _sequence("conv_tasnet", 3199, 512, 3, d=16),
    ),
    "mobilenet_v1": _images(
        "mobilenet_v1",
        (112, 32, 3, 1),
        (112, 64, 3, 2),
        (56, 128, 3, 1),
        (56, 128, 3, 2),
        (28, 256, 3, 1),
        (28, 256, 3, 2),
        (14, 512, 3, 1),
        (14, 512, 3, 2),
        (7, 1024, 3, 1),
    ),
    "mobilenet_v2": _images(
        "mobilenet_v2",
        (112, 32, 3, 1),
        (112, 96, 3, 2),
        (56, 144, 3, 1),
        (56, 144, 3, 2),
        (28, 192, 3, 1),
        (28, 192, 3, 2),
        (14, 384, 3, 1),
        (14, 576, 3, 1),
        (14, 576, 3, 2),
        (7, 960, 3, 1),
    ),
    # MobileNetV3-Large.
    "mobilenet_v3": _images(
        "mobilenet_v3",
        (112, 16, 3, 1),
        (112, 64, 3, 2),
        (56, 72, 3, 1),
        (56, 72, 5, 2),
        (28, 120, 5, 1),
        (28, 240, 3, 2),
        (14, 200, 3, 1),
        (14, 184, 3, 1),
        (14, 480, 3, 1),
        (14, 672, 3, 1),
        (14, 672, 5, 2),
        (7, 960, 5, 1),
    ),
    # EfficientNet-B0.
    "efficientnet": _images(
        "efficientnet",
        (112, 32, 3, 1),
        (112, 96, 3, 2),
        (56, 144, 3, 1),
        (56, 144, 5, 2),
        (28, 240, 5, 1),
        (28, 240, 3, 2),
        (14, 480, 3, 1),
        (14, 480, 5, 1),
        (14, 672, 5, 1),
        (14, 672, 5, 2),
        (7, 1152, 5, 1),
        (7, 1152, 3, 1),
    ),
    # ConvNeXt-T.
    "convnext": _images("convnext", (56, 96, 7, 1), (28, 192, 7, 1), (14, 384, 7, 1), (7, 768, 7, 1)),
    # RepLKNet-31B, with its small filters merged into the large ones.
    "replknet": _images(
        "replknet",
        (112, 128, 3, 1),
        (112, 128, 3, 2),
        (56, 128, 31, 1),
        (56, 256, 3, 2),
        (28, 256, 29, 1),
        (28, 512, 3, 2),
        (14, 512, 27, 1),
        (14, 1024, 3, 2),
        (7, 1024, 13, 1),
    ),
    # The small, medium and large models.
    "conformer": tuple(_sequence("conformer", 500, channels, 31) for channels in (144, 256, 512)),
    # 130 M to 2.8 B parameters.
    "mamba": tuple(_causal("mamba", 1024, channels, 4) for channels in (1536, 2048, 3072, 4096, 5120)),
    # These are 3-D.
    "mednext": _mednext(3),
    "mednext_k5": _mednext(5),
    # 3D UX-Net, on 96³ voxels.
    "uxnet": tuple(_volume("uxnet", 48 >> level, 48 << level, 7) for level in range(4)),
    # X3D-M.
    "x3d": _video(
        "x3d",
        16,
        (112, 24, (5, 1, 1), 1),
        *((112 >> level + 2 - s, 54 << level, (3, 3, 3), s) for level in range(4) for s in (2, 1)),
    ),
    # MoViNet-A0.
    "movinet": _video(
        "movinet",
        50,
        (86, 24, (1, 5, 5), 2),
        (43, 80, (3, 3, 3), 2),
        (22, 80, (3, 3, 3), 1),
        (22, 184, (5, 3, 3), 2),
        (11, 112, (3, 3, 3), 1),
        (11, 184, (3, 3, 3), 1),
        (11, 184, (5, 3, 3), 1),
        (11, 384, (5, 3, 3), 2),
        (6, 280, (1, 5, 5), 1),
        (6, 344, (1, 5, 5), 1),
    ),
}
