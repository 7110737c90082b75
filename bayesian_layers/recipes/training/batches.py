"""The training stream. Step t's batch depends on the seed and t alone, so a run can resume anywhere."""

from typing import Any

import tensorflow as tf

from bayesian_layers.recipes.splits import Split
from bayesian_layers.recipes.training.plan import Plan
from bayesian_layers.shift.augmentation import augmix_batch

_PADDING = 2


def training_batches(
    split: Split, plan: Plan, *, seed: int, first_epoch: int = 0, augmix_pixel_max: float | None = None
) -> tf.data.Dataset:
    """Endless full batches of `(x, y)`, from the start of `first_epoch`.

    Each pass is shuffled anew and leaves out the rows that do not fill its last batch, so shapes are static.
    With `augmix_pixel_max`, the brightest possible pixel, each batch also carries its AugMix views.
    """
    steps_per_pass = split.rows // plan.batch_size
    first_pass, skipped = divmod(first_epoch * plan.steps_per_epoch, steps_per_pass)

    def one_pass(index: tf.Tensor) -> tf.data.Dataset:
        return split.dataset(plan.batch_size, seed=(seed << 32) + index).take(steps_per_pass)

    def finish(step: tf.Tensor, batch: Any) -> Any:
        x, y, *weight = tf.nest.map_structure(
            lambda t: tf.ensure_shape(t, [plan.batch_size, *t.shape[1:]]), batch
        )
        crop_seed, mix_seed = tf.unstack(tf.random.split(tf.stack([tf.constant(seed, tf.int64), step])))
        if plan.crop_and_flip:
            x = crop_and_flip(x, crop_seed)
        if augmix_pixel_max:
            return augmix_batch(x, y, seed=mix_seed, pixel_max=augmix_pixel_max)
        return x, y, *weight

    batches = tf.data.Dataset.counter(first_pass).flat_map(one_pass).skip(skipped)
    return sharded(batches.enumerate(first_epoch * plan.steps_per_epoch).map(finish).prefetch(2))


def filled(batches: tf.data.Dataset, size: int, weight: float = 1.0) -> tf.data.Dataset:
    """Batches `(x, y, weights)` of exactly `size` rows: a short one repeats its last row, with weight 0."""

    def fill(x: Any, y: tf.Tensor) -> Any:
        rows, places = tf.shape(y)[0], tf.range(size)
        x, y = tf.nest.map_structure(lambda part: tf.gather(part, tf.minimum(places, rows - 1)), (x, y))
        return x, y, tf.where(places < rows, float(weight), 0.0)

    return batches.map(fill)


def sharded(batches: tf.data.Dataset) -> tf.data.Dataset:
    """Has each worker keep its own share of every batch, whatever the source."""
    options = tf.data.Options()
    options.experimental_distribute.auto_shard_policy = tf.data.experimental.AutoShardPolicy.DATA
    return batches.with_options(options)


def without_tuning(batches: tf.data.Dataset) -> tf.data.Dataset:
    """For rows in memory: there is nothing to optimise, and trying to would delay the start of each pass."""
    options = tf.data.Options()
    options.experimental_optimization.apply_default_optimizations = options.autotune.enabled = False
    return batches.with_options(options)


def crop_and_flip(images: tf.Tensor, seed: tf.Tensor) -> tf.Tensor:
    """Shifts each of `[rows, height, width, channels]` by up to two pixels each way, and mirrors half."""
    rows, height, width, _ = images.shape
    shift_seed, flip_seed = tf.unstack(tf.random.split(seed))
    top, left = tf.unstack(
        tf.random.stateless_uniform([2, rows, 1], shift_seed, 0, 2 * _PADDING + 1, tf.int32)
    )
    padded = tf.pad(images, [[0, 0], [_PADDING] * 2, [_PADDING] * 2, [0, 0]])
    cropped = tf.gather(padded, top + tf.range(height), axis=1, batch_dims=1)
    cropped = tf.gather(cropped, left + tf.range(width), axis=2, batch_dims=1)
    return tf.ensure_shape(tf.image.stateless_random_flip_left_right(cropped, flip_seed), images.shape)
