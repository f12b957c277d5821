"""Reads an image file as the 8-bit pixels that a viewer shows. Importing this module needs Pillow."""

import io
import warnings
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image, ImageCms, ImageOps, UnidentifiedImageError

from depthwise.cli import terminal
from depthwise.dtypes import HostArray
from depthwise.errors import ArgumentError
from depthwise.graph.formats import files

# The files in a folder that count as images.
SUFFIXES = (".avif", ".bmp", ".gif", ".jpeg", ".jpg", ".pgm", ".png", ".ppm", ".tif", ".tiff", ".webp")
# The other frames of these formats are previews, depth maps or layers of the first.
_ONE_PICTURE = ("MPO", "PSD")
# Values of a TIFF file's tags.
_SIGNED, _WHITE_IS_ZERO = 2, 0
_INSTEAD = "save it with 8 bits for each channel, or give the model's own values in a .npy file"
_DAMAGE = (OSError, EOFError, ValueError, TypeError, SyntaxError, Image.DecompressionBombError, RuntimeWarning)


def listed(folder: Path) -> list[Path]:
    """Return a folder's images by name, without hidden ones and those in its subfolders."""
    try:
        paths = [path for path in folder.iterdir() if path.suffix.lower() in SUFFIXES and not path.is_dir()]
    except OSError as error:
        raise ArgumentError(f"{folder} cannot be read: {error.strerror}") from None
    if not (shown := sorted(path for path in paths if not path.name.startswith("."))):
        raise ArgumentError(f"{folder} is a folder with no images; their names end in {', '.join(SUFFIXES)}")
    return shown


def read(path: Path) -> Image.Image:
    """The picture in RGB, upright and opaque."""
    with files.opened(path, str(path)) as (file, _), warnings.catch_warnings():
        warnings.simplefilter("error", Image.DecompressionBombWarning)
        try:
            stored = Image.open(file)
            if stored.format not in _ONE_PICTURE and getattr(stored, "is_animated", False):
                raise ArgumentError(f"{path} is animated, or has several frames or pages; save the one to use alone")
            image = _with_8_bits(stored, path)
            image = _in_srgb(_on_white(image, path), stored.info.get("icc_profile"))
        except ArgumentError:
            raise
        except UnidentifiedImageError:
            raise ArgumentError(
                f"{path} is neither an image nor named .npy; Pillow reads PNG, JPEG and most other formats, "
                "but not HEIC, SVG or TIFF with colours in floats"
            ) from None
        except ImageCms.PyCMSError as error:
            raise ArgumentError(f"{path} has an ICC colour profile that cannot be used: {error}") from None
        except _DAMAGE as error:
            raise ArgumentError(f"{path} cannot be decoded: {error}") from None
    return image


def pixels(image: Image.Image, height: int | None, width: int | None, channels: int | None) -> HostArray:
    """The picture stretched to a size, with the channels last. A size that is None stays as it is."""
    image = image.convert("L") if channels == 1 else image
    image = image.resize((width or image.width, height or image.height), Image.Resampling.BILINEAR)
    return np.atleast_3d(np.asarray(image))


def _with_8_bits(stored: Image.Image, path: Path) -> Image.Image:
    """Turns the image upright and scales deep grey values, which Pillow's own conversion would clip."""
    tags = getattr(stored, "tag_v2", {})
    is_deep = stored.mode == "F" or stored.mode.startswith("I")
    # In PGM files, Pillow's 32-bit mode holds values of 16 bits.
    has_no_white = stored.mode == "I" and stored.format != "PPM"
    if has_no_white or _SIGNED in tags.get(ExifTags.Base.SampleFormat, ()):
        raise ArgumentError(f"{path} holds signed or 32-bit integers, so its range is unknown; {_INSTEAD}")
    stored.load()  # A TIFF image turns itself as it loads, and must not be turned twice.
    image = ImageOps.exif_transpose(stored) or stored
    if not is_deep:
        return image
    values = np.asarray(image)
    white = 1 if image.mode == "F" else 2 ** tags.get(ExifTags.Base.BitsPerSample, (16,))[0] - 1
    grey = np.rint(values.astype(np.float64) * (255 / white))
    if not (grey.min() >= 0 and grey.max() <= 255):
        raise ArgumentError(
            f"{path} holds floats from {values.min():g} to {values.max():g}, "
            f"and a float image's range is 0 to 1; {_INSTEAD}"
        )
    if white == 65535 and 0 < values.max() <= 255:
        raise ArgumentError(
            f"{path} is a 16-bit image whose brightest value is {values.max()} of 65535, so it is black; {_INSTEAD}"
        )
    if tags.get(ExifTags.Base.PhotometricInterpretation) == _WHITE_IS_ZERO:
        grey = 255 - grey
    alpha = np.where(values == image.info.get("transparency"), 0, 255)
    return Image.fromarray(np.dstack([grey, alpha]).astype(np.uint8))


def _on_white(image: Image.Image, path: Path) -> Image.Image:
    """What lies under a transparent pixel is arbitrary, so it must not reach the model."""
    if not image.has_transparency_data:
        return image
    image = image.convert("RGBA")
    if np.asarray(image.getchannel("A")).min() < 255:
        terminal.note(f"{path} has transparent pixels, and was put on a white background")
    return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image)


def _in_srgb(image: Image.Image, embedded: bytes | None) -> Image.Image:
    if embedded and image.mode != "LAB":
        profile = ImageCms.getOpenProfile(io.BytesIO(embedded))
        mode = "CMYK" if image.mode == "CMYK" else "RGB"
        # Converting between two descriptions of sRGB would only add rounding errors.
        if profile.profile.xcolor_space.strip() == mode and "sRGB" not in ImageCms.getProfileDescription(profile):
            srgb = ImageCms.createProfile("sRGB")
            image = ImageCms.profileToProfile(image.convert(mode), profile, srgb, outputMode="RGB") or image
    return image.convert("RGB")
