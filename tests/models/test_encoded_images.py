"""An export decodes a file to the pixels that Pillow gives in training, or fails."""

import dataclasses

import numpy as np
import pytest
import tensorflow as tf
from PIL import Image

from bayesian_layers.data import Schema
from bayesian_layers.data.files.images import ImageSource, read_rgb
from bayesian_layers.data.files.read_options import ReadOptions
from bayesian_layers.models.backbones import encoded_images

decode = tf.function(encoded_images.decode, [tf.TensorSpec([], tf.string)], autograph=False)
SMALL = np.random.default_rng(0).integers(0, 256, (3, 4, 4), dtype=np.uint8)
RGBA = Image.fromarray(SMALL).resize((31, 22), Image.Resampling.BILINEAR)
RGB, PALETTE = RGBA.convert("RGB"), RGBA.convert("RGB").quantize(40)


def turned(orientation):
    exif = Image.Exif()
    exif[0x0112], exif.endian = orientation, "<>"[orientation % 2]
    return {"exif": exif}


SAME = {
    **{f"{mode}.png": (RGBA.convert(mode), {}) for mode in ("RGBA", "RGB", "LA", "L", "1")},
    **{f"{mode}.bmp": (RGBA.convert(mode), {}) for mode in ("RGBA", "RGB", "L")},
    **{f"{mode}.jpg": (RGB.convert(mode), {}) for mode in ("RGB", "L")},
    **{f"palette.{suffix}": (PALETTE, {}) for suffix in ("png", "bmp", "gif")},
    **{f"turned-{n}.jpg": (RGB, turned(n)) for n in range(1, 9)},
    "turned.png": (RGB, turned(6)),
    "turned-by-xmp.jpg": (RGB, {"xmp": b'<x tiff:Orientation="8"/>'}),
    "progressive.jpg": (RGB, {"progressive": True}),
    "deep.png": (Image.fromarray(np.asarray(RGB)[..., 0].astype(np.uint16) * 251), {}),
    "keyed.png": (RGB, {"transparency": RGB.getpixel((0, 0))}),
    "keyed-grey.png": (RGB.convert("L"), {"transparency": RGB.convert("L").getpixel((0, 0))}),
    "keyed-palette.png": (PALETTE, {"transparency": 3}),
    "keyed-few-colours.png": (RGB.quantize(4), {"transparency": 1}),
}
REFUSED = {"keyed.gif": (PALETTE, {"transparency": 3}), "1.bmp": (RGB.convert("1"), {}), "a.tiff": (RGB, {})}


@pytest.mark.parametrize("name", SAME)
def test_a_file_has_the_same_pixels(name, tmp_path):
    SAME[name][0].save(path := tmp_path / name, **SAME[name][1])
    np.testing.assert_array_equal(decode(path.read_bytes()), read_rgb(path))


def test_a_cmyk_jpeg_differs_only_by_rounding(tmp_path):
    RGB.convert("CMYK").save(path := tmp_path / "a.jpg")
    np.testing.assert_allclose(decode(path.read_bytes()), read_rgb(path), atol=1)


@pytest.mark.parametrize("name", REFUSED)
def test_a_file_that_would_be_misread_is_refused(name, tmp_path):
    REFUSED[name][0].save(path := tmp_path / name, **REFUSED[name][1])
    with pytest.raises(tf.errors.InvalidArgumentError):
        decode(path.read_bytes())


def test_a_stored_run_keeps_its_resizer_and_a_new_one_has_the_exports(tmp_path):
    RGB.save(tmp_path / "a.png")
    source, schema = ImageSource(tmp_path, ReadOptions(), "test"), Schema("image", (8, 8, 3), 255.0)
    stored = source.features(dataclasses.replace(schema, for_backbone=True))
    np.testing.assert_array_equal(np.asarray(stored)[0], RGB.resize((8, 8), Image.Resampling.BICUBIC))
    new = source.features(dataclasses.replace(schema, shape=(32, 32, 3), backbone_size=[8, 8]))
    np.testing.assert_array_equal(
        np.asarray(new)[0], tf.image.resize(np.array(RGB), (8, 8), "bicubic", antialias=True)
    )
