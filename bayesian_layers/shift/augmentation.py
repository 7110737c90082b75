"""AugMix's images (Hendrycks et al., 2020), from TensorFlow operations alone, for `tf.data`.

None of its nine operations is a test corruption: there is no noise, blur, contrast or brightness change.
Four are look-up tables and five are affine maps, so a step is two batched calls, each on the images that drew
one of its kind.
"""

import math
from typing import Any

import tensorflow as tf

OPERATIONS = (
    *("autocontrast", "equalize", "posterize", "solarize"),
    *("rotate", "shear_x", "shear_y", "translate_x", "translate_y"),
)
VIEWS = ("augmix_1", "augmix_2")
_CHAINS, _DEPTH, _NOTHING, _TABLES = 3, 3, -1, 4


def augmix(dataset: tf.data.Dataset, *, pixel_max: float = 255, seed: int = 0) -> tf.data.Dataset:
    """Adds AugMix augmentations to a data set of images, to train for robustness (Hendrycks et al., 2020).

    Each batch gains two augmented views, which are new on each pass. `JensenShannonConsistency` trains on
    them.

    ```python
    dataset = tf.data.Dataset.from_tensor_slices((images, labels)).batch(64)
    model.compile("adam", penalties=[bl.shift.JensenShannonConsistency()])
    model.fit(bl.shift.augmix(dataset), epochs=20)
    ```

    The operations are autocontrast, equalize, posterize, solarize, rotation, shear and translation, of which
    none is a test corruption. Each view has its own batch statistics and its own draw, so in a random network
    the penalty also discourages disagreement between draws.

    Args:
        dataset: batches of `(images, y)` or `(images, y, weight)`, before any normalisation.
        pixel_max: the value of a white pixel, such as 255 or 1.
        seed: seeds the augmentations.
    """
    if not isinstance(dataset.element_spec, tuple) or len(dataset.element_spec) not in (2, 3):
        raise ValueError(
            f"Expected batches of (images, y) or (images, y, weight); got {dataset.element_spec}."
        )
    seeds = tf.data.Dataset.random(seed, rerandomize_each_iteration=True).batch(2)
    return tf.data.Dataset.zip(dataset, seeds).map(
        lambda batch, fresh: augmix_batch(*batch, seed=fresh, pixel_max=pixel_max),
        num_parallel_calls=tf.data.AUTOTUNE,
    )


def augmix_batch(
    images: Any, y: Any, weight: Any = None, *, seed: Any, pixel_max: float = 255
) -> tuple[Any, ...]:
    """One batch as `(images, y, weight, views)`; the views are a function of `seed`, two integers.

    A view is m x + (1 - m) sum_i w_i chain_i(x), with m uniform, w ~ Dirichlet(1, 1, 1), and three chains of
    one to three random operations. `images` is `[rows, height, width, channels]`, from 0 to `pixel_max`.
    """
    x = tf.cast(images, tf.float32)
    if x.shape.rank != 4:
        raise ValueError(f"Expected a batch of images, [rows, height, width, channels]; got shape {x.shape}.")
    in_range = (tf.reduce_min(x) >= 0) & (tf.reduce_max(x) <= pixel_max * (1 + 1e-6))
    message = f"Expected pixels from 0 to pixel_max={pixel_max}. Apply AugMix before normalising images."
    with tf.control_dependencies([tf.debugging.Assert(in_range, [message])]):
        seeds = tf.unstack(tf.random.split(tf.cast(seed, tf.int64), len(VIEWS)))
    views = {name: _view(x, each, pixel_max) for name, each in zip(VIEWS, seeds, strict=True)}
    return x, y, tf.ones_like(x[:, 0, 0, 0]) if weight is None else weight, views


def _view(x: tf.Tensor, seed: tf.Tensor, pixel_max: float) -> tf.Tensor:
    rows = tf.shape(x)[0]
    chain_seed, mix_seed = tf.unstack(tf.random.split(seed))
    choice, level, sign, depth = tf.unstack(
        tf.random.stateless_uniform([4, _DEPTH, _CHAINS * rows], chain_seed)
    )
    chains = tf.tile(tf.round(x * (255 / pixel_max)), [_CHAINS, 1, 1, 1])
    for step in range(_DEPTH):
        operation = tf.where(
            depth[0] * _DEPTH >= step, tf.cast(choice[step] * len(OPERATIONS), tf.int32), _NOTHING
        )
        strength = (0.01 + 0.29 * level[step]) * tf.where(sign[step] < 0.5, -1.0, 1.0)
        chains = apply_operations(chains, operation, strength)
    uniform = tf.random.stateless_uniform([_CHAINS + 1, rows, 1, 1, 1], mix_seed, 1e-7, 1 - 1e-7)
    kept, gammas = uniform[0], -tf.math.log(uniform[1:])
    mixed = tf.reduce_sum(gammas * tf.stack(tf.split(chains, _CHAINS)), 0) / tf.reduce_sum(gammas, 0)
    return tf.ensure_shape(kept * x + (1 - kept) * mixed * (pixel_max / 255), x.shape)


def apply_operations(images: tf.Tensor, operation: tf.Tensor, strength: tf.Tensor) -> tf.Tensor:
    """Applies `OPERATIONS[operation[i]]` at the signed `strength[i]` to image i, of whole numbers to 255."""
    images = tf.cast(images, tf.float32)
    for change, drew in (
        (_recoloured, (operation >= 0) & (operation < _TABLES)),
        (_moved, operation >= _TABLES),
    ):
        rows = tf.where(drew)
        some = tf.pad(rows[:, 0], [[0, 1]])  # With a spare row, since the kernels refuse an empty batch.
        changed = change(*(tf.gather(each, some) for each in (images, operation, strength)))
        images = tf.ensure_shape(tf.tensor_scatter_nd_update(images, rows, changed[:-1]), images.shape)
    return images


def _recoloured(images: tf.Tensor, operation: tf.Tensor, strength: tf.Tensor) -> tf.Tensor:
    planes = tf.transpose(tf.cast(images, tf.int32), [0, 3, 1, 2])
    pixels = tf.reshape(planes, [tf.shape(planes)[0], tf.shape(planes)[1], -1])
    recoloured = tf.gather(_tables(pixels, operation, tf.abs(strength)), pixels, batch_dims=2)
    return tf.transpose(tf.reshape(recoloured, tf.shape(planes)), [0, 2, 3, 1])


def _moved(images: tf.Tensor, operation: tf.Tensor, strength: tf.Tensor) -> tf.Tensor:
    moved = tf.raw_ops.ImageProjectiveTransformV3(
        images=images,
        transforms=_maps(tf.cast(tf.shape(images)[1:3], tf.float32), operation, strength),
        output_shape=tf.shape(images)[1:3],
        fill_value=0.0,
        interpolation="BILINEAR",
    )
    return tf.round(moved)


def _tables(pixels: tf.Tensor, operation: tf.Tensor, strength: tf.Tensor) -> tf.Tensor:
    """`[rows, channels, 256]` look-up tables for `pixels`, `[rows, channels, pixels]`."""
    level, strength = tf.range(256.0), strength[:, None, None]
    counts = tf.math.bincount(tf.reshape(pixels, [-1, tf.shape(pixels)[2]]), minlength=256, axis=-1)
    counts = tf.cast(tf.reshape(counts, [tf.shape(pixels)[0], -1, 256]), tf.float32)
    low, high = (
        tf.cast(extreme(pixels, -1, keepdims=True), tf.float32) for extreme in (tf.reduce_min, tf.reduce_max)
    )
    per_level = tf.reduce_sum(tf.where(level < high, counts, 0.0), -1, keepdims=True) // 255
    lost = 2 ** (4 + tf.floor(4 * strength))
    tables = {
        "autocontrast": tf.where(high > low, (level - low) * 255 // (high - low), level),
        "equalize": tf.where(
            per_level > 0, (tf.cumsum(counts, -1, True) + per_level // 2) // per_level, level
        ),
        "posterize": level // lost * lost,
        "solarize": tf.where(level < 256 - tf.floor(256 * strength), level, 255 - level),
    }
    table = level
    for name, candidate in tables.items():
        table = tf.where(operation[:, None, None] == OPERATIONS.index(name), candidate, table)
    return tf.clip_by_value(table, 0, 255)


def _maps(size: tf.Tensor, operation: tf.Tensor, strength: tf.Tensor) -> tf.Tensor:
    """`[rows, 8]` maps from an output pixel to its source. Rotation is about the centre."""
    units = (math.pi / 6, 0.3, 0.3, size[1] / 3, size[0] / 3)
    angle, shear_x, shear_y, shift_x, shift_y = (
        tf.where(operation == OPERATIONS.index(name), strength, 0.0) * unit
        for name, unit in zip(OPERATIONS[_TABLES:], units, strict=True)
    )
    cos, sin, (middle_y, middle_x) = tf.cos(angle), tf.sin(angle), tf.unstack((size - 1) / 2)
    across = [cos, shear_x - sin, shift_x + (1 - cos) * middle_x + sin * middle_y]
    down = [shear_y + sin, cos, shift_y + (1 - cos) * middle_y - sin * middle_x]
    return tf.stack([*across, *down, 0 * angle, 0 * angle], -1)
