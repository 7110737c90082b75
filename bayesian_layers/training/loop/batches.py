"""The one batcher. Step t's batch depends on the seed and t alone, so a run can resume at any epoch."""

import math
from typing import Any

import numpy as np
import tensorflow as tf

from bayesian_layers.data import ArrayRows, Dataset, Rows
from bayesian_layers.shift.augmentation import augmix_batch
from bayesian_layers.training.plan import Plan

_PADDING = 2
_as_written = tf.autograph.experimental.do_not_convert  # Converting takes time, and none of these needs it.


def training_batches(
    dataset: Dataset,
    plan: Plan,
    *,
    seed: int,
    first_epoch: int = 0,
    joined: int = 1,
    member_rows: np.ndarray | None = None,
) -> tf.data.Dataset:
    """Endless full batches of the training rows, shuffled and augmented, from the start of `first_epoch`.

    Args:
        joined: so many batches stand end to end in each element, for `CompiledSteps`.
        member_rows: `[members, rows of each]`. Block k of each batch then holds rows of member k.
    """
    rows = dataset.train
    at_once = joined if isinstance(rows, ArrayRows) and not plan.augmix else 1
    if isinstance(rows, ArrayRows):
        stream = _from_memory(rows, plan, seed, first_epoch, at_once, member_rows)
    else:
        stream = _from_stream(rows, plan, seed, first_epoch)

    @_as_written
    def augment(number: tf.Tensor, batch: Any) -> Any:
        size = at_once * plan.batch_size
        x, y, *weight = tf.nest.map_structure(
            lambda part: tf.ensure_shape(part, [size, *part.shape[1:]]), batch
        )
        noise_seed, crop_seed, mix_seed = tf.unstack(
            tf.random.split(tf.stack([tf.constant(seed, tf.int64), -1 - number]), 3)
        )
        if plan.input_noise:
            x += tf.constant(plan.input_noise) * tf.random.stateless_normal(x.shape, noise_seed)
        if plan.crop_and_flip:
            x = crop_and_flip(x, crop_seed)
        if plan.augmix:
            return augmix_batch(x, y, seed=mix_seed, pixel_max=dataset.schema.pixel_max or 255)
        return x, y, *weight

    stream = stream.enumerate(first_epoch * plan.steps_per_epoch // at_once).map(augment)
    if at_once < joined:
        stream = stream.rebatch(joined * plan.batch_size, drop_remainder=True)
    # Keras keeps the batch axis static, as a TPU needs, only if it knows that the stream never ends.
    stream = stream.apply(tf.data.experimental.assert_cardinality(tf.data.INFINITE_CARDINALITY))
    return _with_options(stream if dataset.is_table else stream.prefetch(2), dataset)


def _from_memory(
    rows: ArrayRows, plan: Plan, seed: int, first_epoch: int, at_once: int, member_rows: np.ndarray | None
) -> tf.data.Dataset:
    places = tf.range(rows.rows)[None] if member_rows is None else tf.constant(member_rows, tf.int32)
    members, own = places.shape
    drawn = plan.steps_per_epoch * plan.batch_size // members
    # A member's passes of one epoch are shuffled together, which adds noise that regularises it.
    shuffled = own if member_rows is None else math.ceil(drawn / own) * own

    @_as_written
    def rows_of(epoch: tf.Tensor) -> tf.Tensor:
        keys = tf.stack([tf.constant(seed, tf.int64), epoch])
        passes = tf.argsort(tf.random.stateless_uniform([math.ceil(drawn / shuffled), shuffled], keys)) % own
        order = tf.reshape(tf.reshape(passes, [-1])[:drawn], [plan.steps_per_epoch, -1])
        by_step = tf.transpose(tf.gather(places, order, axis=1), [1, 0, 2])
        return tf.reshape(by_step, [plan.steps_per_epoch // at_once, at_once * plan.batch_size])

    chosen = tf.data.Dataset.counter(first_epoch).map(rows_of).unbatch()
    return chosen.map(_as_written(lambda some: rows.gather(some)))


def _from_stream(rows: Rows, plan: Plan, seed: int, first_epoch: int) -> tf.data.Dataset:
    """Rows that cannot be picked shuffle themselves. Each pass leaves out its last, short batch."""
    steps_per_pass = rows.rows // plan.batch_size
    first_pass, skipped = divmod(first_epoch * plan.steps_per_epoch, steps_per_pass)

    def one_pass(index: tf.Tensor) -> tf.data.Dataset:
        return rows.batches(plan.batch_size, seed=(seed << 32) + index).take(steps_per_pass)

    return tf.data.Dataset.counter(first_pass).flat_map(one_pass).skip(skipped)


def ordered_batches(
    dataset: Dataset, split: str, plan: Plan, *, padded: bool = False, keep_mean: bool = False
) -> tf.data.Dataset:
    """One pass over a split, without shuffling or augmentation.

    Args:
        padded: fills the last batch with rows of weight 0, as a TPU needs.
        keep_mean: with `padded`, raises the real rows' weights so that the padding does not lower a mean.
    """
    rows = dataset.splits[split]
    if not padded:
        return _with_options(rows.batches(max(plan.batch_size, plan.validation_batch_size)), dataset)
    size = plan.batch_size
    factor = math.ceil(rows.rows / size) * size / rows.rows if keep_mean else 1.0

    def pad(*batch: Any) -> Any:
        count, places = tf.shape(batch[1])[0], tf.range(size)
        x, y, *weight = tf.nest.map_structure(
            lambda part: tf.gather(part, tf.minimum(places, count - 1)), batch
        )
        return x, y, tf.where(places < count, factor, 0.0) * (weight[0] if weight else 1.0)

    return _with_options(rows.batches(size).map(pad), dataset)


def _with_options(batches: tf.data.Dataset, dataset: Dataset) -> tf.data.Dataset:
    """Each worker keeps its own share of every batch, whatever the source."""
    options = tf.data.Options()
    options.experimental_distribute.auto_shard_policy = tf.data.experimental.AutoShardPolicy.DATA
    if dataset.is_table:  # There is nothing to optimise, and trying to would delay the start of each pass.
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
