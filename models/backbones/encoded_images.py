"""Decodes image files inside an export, as the command's reader does outside it."""

import tensorflow as tf

# The start of EXIF's entry for the orientation, in each byte order. Its value, 1 to 8, is the next byte.
_ORIENTATION = (b"\x01\x12\x00\x03\x00\x00\x00\x01\x00", b"\x12\x01\x03\x00\x01\x00\x00\x00")
_HEADER_BYTES = 2**16


def decode(contents: tf.Tensor) -> tf.Tensor:
    """A JPEG, PNG, GIF or BMP file as upright RGB from 0 to 255, with white behind any transparency."""
    image = tf.cond(
        tf.io.is_jpeg(contents),
        lambda: tf.io.decode_jpeg(contents, dct_method="INTEGER_ACCURATE"),  # As Pillow does it.
        lambda: tf.io.decode_image(contents, expand_animations=False),
    )
    image = tf.cast(image, tf.float32)
    channels = tf.shape(image)[-1]
    colour = tf.gather(image, tf.where(channels < 3, 0, [0, 1, 2]), axis=-1)
    opacity = tf.where(channels % 2 == 0, image[..., -1:] / 255, 1.0)
    return _upright(opacity * colour + (1 - opacity) * 255, _orientation(contents))


def _orientation(contents: tf.Tensor) -> tf.Tensor:
    header, found = tf.strings.substr(contents, 0, _HEADER_BYTES), []
    for entry in _ORIENTATION:
        after = tf.strings.split(header + entry + b"\x01", entry, maxsplit=1)[1]
        found.append(tf.cast(tf.io.decode_raw(after, tf.uint8, fixed_length=1)[0], tf.int32))
    return tf.reduce_max(found)


def _upright(image: tf.Tensor, orientation: tf.Tensor) -> tf.Tensor:
    def is_one_of(*values: int) -> tf.Tensor:
        return tf.reduce_any(tf.equal(orientation, values))

    image = tf.transpose(image, tf.where(is_one_of(5, 6, 7, 8), [1, 0, 2], [0, 1, 2]))
    flipped = tf.where([is_one_of(3, 4, 7, 8), is_one_of(2, 3, 6, 7)])[:, 0]
    return tf.ensure_shape(tf.reverse(image, flipped), [None, None, 3])
