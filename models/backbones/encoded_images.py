"""Decodes image files inside an export, to the pixels that `read_rgb` gives outside it; or fails."""

import tensorflow as tf

# The start of EXIF's entry for the orientation, in each byte order. Its value, 1 to 8, is the next byte.
_EXIF = (b"\x01\x12\x00\x03\x00\x00\x00\x01\x00", b"\x12\x01\x03\x00\x01\x00\x00\x00")
_XMP = (b'tiff:Orientation="', b"tiff:Orientation>")  # Here it is a digit.
_JPEG_HEADER_BYTES = 2**17
_GIF_CONTROL = b"\x21\xf9\x04"  # The next byte is odd if a colour is transparent.


def decode(contents: tf.Tensor) -> tf.Tensor:
    """A JPEG, PNG, GIF or BMP file as upright RGB from 0 to 255, with white behind any transparency."""
    decoders = {b"\xff\xd8": _jpeg, b"\x89P": _png, b"GI": _gif, b"BM": _bmp}
    start = tf.strings.substr(contents, 0, 2)
    image = tf.case(
        [(start == magic, lambda read=read: read(contents)) for magic, read in decoders.items()],
        lambda: tf.io.decode_image(contents, expand_animations=False),
    )
    image = tf.cast(image, tf.float32)
    channels = tf.shape(image)[-1]
    colour = tf.gather(image, tf.where(channels < 3, 0, [0, 1, 2]), axis=-1)
    opacity = tf.where(channels % 2 == 0, image[..., -1:] / 255, 1.0)
    return _upright(tf.round(opacity * colour + (1 - opacity) * 255), _orientation(contents))


def _jpeg(contents: tf.Tensor) -> tf.Tensor:
    return tf.io.decode_jpeg(contents, dct_method="INTEGER_ACCURATE")  # As Pillow does it.


def _png(contents: tf.Tensor) -> tf.Tensor:
    header = tf.strings.split(contents, b"IDAT", maxsplit=1)[0]
    is_deep_grey = _number(contents, 24, 2) == 16
    has_colour_key = tf.size(tf.strings.split(header, b"tRNS", maxsplit=1)) > 1

    def deep_grey() -> tf.Tensor:
        return tf.cast(
            tf.round(tf.cast(tf.io.decode_png(contents, 1, tf.uint16), tf.float32) / 257), tf.uint8
        )

    return tf.case(
        [(is_deep_grey, deep_grey), (has_colour_key, lambda: tf.io.decode_png(contents, 4))],
        lambda: tf.io.decode_png(contents),
    )


def _gif(contents: tf.Tensor) -> tf.Tensor:
    is_opaque = _byte_after(contents, _GIF_CONTROL) % 2 == 0
    with tf.control_dependencies([_require(is_opaque, "a GIF without transparency")]):
        return tf.io.decode_image(tf.identity(contents), 3, expand_animations=False)


def _bmp(contents: tf.Tensor) -> tf.Tensor:
    """TensorFlow reads the bytes of the pixels, and ignores what the header says of their meaning."""
    header_size, bits, compression = (
        _number(contents, 14, 4),
        _number(contents, 28, 2),
        _number(contents, 30, 4),
    )
    is_plain = (header_size >= 40) & (compression == 0) & (bits >= 8) & (bits != 16)
    with tf.control_dependencies([_require(is_plain, "an uncompressed BMP of 8, 24 or 32 bits")]):
        stored = tf.io.decode_bmp(tf.identity(contents))
    palette = tf.io.decode_raw(
        tf.strings.substr(contents, 14 + header_size, 1024), tf.uint8, fixed_length=1024
    )
    colours = tf.reshape(palette, [256, 4])[:, 2::-1]
    return tf.cond(
        bits == 8, lambda: tf.gather(colours, tf.cast(stored[..., 0], tf.int32)), lambda: stored[..., :3]
    )


def _require(condition: tf.Tensor, expected: str) -> tf.Operation:
    return tf.Assert(condition, [f"Expected {expected}; got another kind. Send it as a PNG."])


def _number(contents: tf.Tensor, start: int, size: int) -> tf.Tensor:
    """So many bytes, the lowest first."""
    return tf.io.decode_raw(tf.strings.substr(contents, start, size), tf.int32, fixed_length=4)[0]


def _byte_after(contents: tf.Tensor, marker: bytes) -> tf.Tensor:
    """The one after the first `marker`, or 0."""
    return _number(tf.strings.split(contents + marker + b"\x00", marker, maxsplit=1)[1], 0, 1)


def _orientation(contents: tf.Tensor) -> tf.Tensor:
    # Further on, a JPEG may hold other pictures. Other formats may keep their tags at the end.
    header = tf.where(tf.io.is_jpeg(contents), tf.strings.substr(contents, 0, _JPEG_HEADER_BYTES), contents)
    exif, xmp = (tf.reduce_max([_byte_after(header, marker) for marker in kind]) for kind in (_EXIF, _XMP))
    return tf.where(exif > 0, exif, xmp - ord("0"))


def _upright(image: tf.Tensor, orientation: tf.Tensor) -> tf.Tensor:
    def is_one_of(*values: int) -> tf.Tensor:
        return tf.reduce_any(tf.equal(orientation, values))

    image = tf.transpose(image, tf.where(is_one_of(5, 6, 7, 8), [1, 0, 2], [0, 1, 2]))
    flipped = tf.where([is_one_of(3, 4, 7, 8), is_one_of(2, 3, 6, 7)])[:, 0]
    return tf.ensure_shape(tf.reverse(image, flipped), [None, None, 3])
