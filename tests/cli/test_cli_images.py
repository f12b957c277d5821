"""Image files, as people save them, give the pixels that a viewer shows."""

import struct

import numpy as np
import pytest
from PIL import Image, ImageCms

import depthwise as dw
from depthwise.cli import images

GREY = np.array([[0, 1, 77], [128, 254, 255]], np.uint8)
COLOUR = np.dstack([GREY, GREY[::-1], 255 - GREY])
DEEP = GREY.astype(np.uint16) * 257


@pytest.fixture
def seen(tmp_path):
    """Saves an image or a file's bytes, and reads it back."""

    def save_and_read(name, image, channels=3, **options):
        path = tmp_path / name
        if isinstance(image, bytes):
            path.write_bytes(image)
        else:
            (Image.fromarray(image) if isinstance(image, np.ndarray) else image).save(path, **options)
        return images.pixels(images.read(path), None, None, channels).squeeze().tolist()

    return save_and_read


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.png", DEEP),
        ("a.tiff", DEEP),
        ("big_endian.tiff", Image.frombytes("I;16B", (3, 2), DEEP.astype(">u2").tobytes())),
        ("floats.tiff", GREY / np.float32(255)),
        ("16.pgm", b"P5 3 2 65535\n" + DEEP.astype(">u2").tobytes()),
        ("10.pgm", b"P5 3 2 1020\n" + (GREY.astype(int) * 4).astype(">u2").tobytes()),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_deep_grey_is_scaled(seen, name, content):
    assert seen(name, content, channels=1) == GREY.tolist()
    assert seen(name, content) == np.dstack([GREY] * 3).tolist()


def grey_tiff(bits, data, zero_is_black):
    """One row of two pixels."""
    tags = {256: 2, 257: 1, 258: bits, 259: 1, 262: zero_is_black, 273: 8, 278: 1, 279: len(data)}
    entries = b"".join(struct.pack("<HHII", tag, 4, 1, value) for tag, value in tags.items())
    return b"II*\0" + struct.pack("<I4sH", 12, data, len(tags)) + entries + bytes(4)


def test_tiff_says_what_white_is(seen):
    assert seen("12.tiff", grey_tiff(12, b"\xff\xf3\x33", 1), channels=1) == [255, 51]
    assert seen("negative.tiff", grey_tiff(16, b"\xff\xff\x33\x33", 0), channels=1) == [0, 204]


@pytest.mark.parametrize(
    ("values", "cause"),
    [
        (GREY.astype(np.float32), "floats from 0 to 255"),
        (GREY / np.float32(128) - 1, "floats from -1"),
        (np.full((2, 2), np.nan, np.float32), "floats from nan"),
        (GREY.astype(np.int32), "32-bit integers"),
        (GREY.astype(np.uint16), "16-bit image whose brightest value is 255"),
    ],
)
def test_unclear_range_is_refused(seen, values, cause):
    with pytest.raises(dw.ArgumentError, match=cause):
        seen("a.tiff", values)


@pytest.mark.parametrize("suffix", ["png", "tiff", "webp"])
@pytest.mark.parametrize(("orientation", "upright"), [(2, np.fliplr(COLOUR)), (6, np.rot90(COLOUR, -1))])
def test_orientation_is_applied_once(seen, suffix, orientation, upright):
    tags = Image.Exif()
    tags[0x0112] = orientation
    assert seen(f"a.{suffix}", COLOUR, exif=tags, lossless=True) == upright.tolist()


def test_palettes_cmyk_and_opaque_alpha_give_their_colours(seen, capsys):
    image = Image.fromarray(COLOUR)
    palette = image.quantize(6)
    for name, each in {"a.gif": palette, "a.png": palette, "a.tiff": image.convert("CMYK")}.items():
        assert seen(name, each) == COLOUR.tolist(), name
    assert seen("a.png", image.convert("RGBA")) == COLOUR.tolist()
    assert seen("bits.png", GREY > 127, channels=1) == [[0, 0, 0], [255, 255, 255]]
    np.testing.assert_allclose(seen("a.jpg", Image.new("CMYK", (1, 1), (255, 0, 55, 0))), [0, 255, 200], atol=2)
    assert not capsys.readouterr().err


def test_transparent_pixels_show_white(seen, capsys):
    assert seen("a.png", np.uint8([[[9, 8, 7, 0], [0, 0, 255, 51]]])) == [[255, 255, 255], [204, 204, 255]]
    assert "transparent" in capsys.readouterr().err
    assert seen("grey.png", np.uint8([[[9, 0], [9, 255]]]), channels=1) == [255, 9]
    expected = np.where(GREY == 77, 255, GREY).tolist()
    assert seen("key.png", GREY, channels=1, transparency=77) == expected
    assert seen("deep_key.png", DEEP, channels=1, transparency=77 * 257) == expected
    assert seen("palette.png", Image.fromarray(GREY).convert("P"), channels=1, transparency=77) == expected


def test_colour_profile_is_applied(seen):
    srgb = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    assert seen("a.png", COLOUR, icc_profile=srgb) == COLOUR.tolist()
    # The same profile under another name, with its red and blue exchanged.
    swapped = srgb.replace("sRGB".encode("utf-16-be"), "sBGR".encode("utf-16-be"))
    swapped = swapped.replace(b"rXYZ", b"????").replace(b"bXYZ", b"rXYZ").replace(b"????", b"bXYZ")
    np.testing.assert_allclose(seen("a.png", COLOUR, icc_profile=swapped), COLOUR[..., ::-1], atol=1)
    with pytest.raises(dw.ArgumentError, match="ICC colour profile"):
        seen("a.png", COLOUR, icc_profile=b"damaged")


@pytest.mark.parametrize("suffix", ["gif", "png", "tiff", "webp"])
def test_several_frames_are_refused(seen, suffix):
    with pytest.raises(dw.ArgumentError, match="several frames or pages"):
        seen(f"a.{suffix}", COLOUR, save_all=True, append_images=[Image.fromarray(255 - COLOUR)])


def test_photo_with_a_preview_gives_the_photo(seen):
    photo, preview = (Image.new("RGB", (1, 1), colour) for colour in ("white", "black"))
    assert seen("a.jpg", photo, format="MPO", save_all=True, append_images=[preview]) == [255, 255, 255]
