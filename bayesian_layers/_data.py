"""Arrays, frames, generators and `tf.data` as one kind of checked, batched data set."""

import random
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from bayesian_layers._checks import require
from bayesian_layers._compat.private import dataset_of
from bayesian_layers._inputs.signature import Signature, to_array

MEMBER_SHUFFLE_BATCHES = 64  # How far a deep ensemble's members reorder a stream.
_as_written = tf.autograph.experimental.do_not_convert


def is_stream(x: Any) -> bool:
    if isinstance(x, tf.distribute.DistributedDataset):
        raise ValueError(
            "Expected a `tf.data.Dataset`, which the model distributes itself, not a distributed one."
        )
    return isinstance(x, tf.data.Dataset | keras.utils.PyDataset | Iterator)


def unpack(batch: Any) -> tuple[Any, Any, Any, Any]:
    """`x`, `(x, y)`, `(x, y, weight)` or `(x, y, weight, extras)`, padded with None."""
    parts = batch if isinstance(batch, tuple) else (batch,)
    if len(parts) > 4:
        raise ValueError(
            f"Expected batches of (x, y), (x, y, weight) or (x, y, weight, extras). Received: {batch}"
        )
    x, y, weight, extras = (*parts, None, None, None)[:4]
    return x, y, weight, extras


def rows_in(x: Any) -> tf.Tensor:
    return tf.shape(tf.nest.flatten(x)[0])[0]


class Data:
    """Rows for one call of `fit`, `evaluate` or `fit_posterior`, as a data set of checked batches.

    Args:
        check_targets: raises for a batch of targets that the likelihood cannot take.
        prepare: called with a first batch of inputs, before any target is checked.
    """

    def __init__(
        self,
        x: Any,
        y: Any,
        weight: Any,
        *,
        signature: Signature,
        prepare: Callable[[Any], None],
        check_targets: Callable[[tf.Tensor], None],
        class_weight: Mapping[int, float] | None = None,
    ) -> None:
        self._signature, self._check_targets, self._class_weight = signature, check_targets, class_weight
        self._arrays: Any = None
        self._one_shot = isinstance(x, Iterator)
        if is_stream(x):
            if y is not None or weight is not None:
                raise ValueError(
                    "Expected a data set to yield its own targets and weights, not `y` or `sample_weight`."
                )
            source = x if isinstance(x, tf.data.Dataset) else dataset_of(x)
            first = next(iter(source), None)
            if first is None:
                raise ValueError("Expected some rows. Received an empty data set.")
            prepare(signature.tensors(unpack(first)[0]))
            self.first = self._checked(*unpack(first))
            check = _as_written(lambda *batch: self._checked(*unpack(batch)))
            self._stream = source.map(check)
            return
        x = signature.arrays(x)
        rows = len(tf.nest.flatten(x)[0])
        y, weight = (None if values is None else to_array(values) for values in (y, weight))
        for name, values in (("y", y), ("sample_weight", weight)):
            if values is not None and (values.shape[:1] != (rows,) or values.dtype.kind not in "biuf"):
                raise ValueError(
                    f"Expected `{name}` to hold numbers for {rows} rows, as x has. "
                    f"Received: shape {values.shape}, type {values.dtype}"
                )
        if not rows:
            raise ValueError("Expected some rows. Received empty arrays.")
        prepare(signature.tensors(tf.nest.map_structure(lambda array: array[:1], x)))
        self._arrays = self._checked(x, y, weight, None)
        self.first = tf.nest.map_structure(lambda array: array[:1], self._arrays)

    def _checked(self, x: Any, y: Any, weight: Any, extras: Any) -> tuple[Any, ...]:
        x = self._signature.checked(x)
        if y is None and weight is None:
            return (x,)
        if y is None:
            raise ValueError("Expected targets `y` beside `sample_weight`.")
        y = tf.convert_to_tensor(y)
        y = tf.cast(y, tf.float32) if y.dtype.is_floating or y.dtype.is_bool else y
        self._check_targets(y)
        if weight is None and extras is None and not self._class_weight:
            return x, y
        weight = tf.ones([rows_in(x)]) if weight is None else tf.cast(weight, tf.float32)
        if weight.shape[1:].num_elements() != 1:
            raise ValueError(f"Expected one sample weight for each row. Received: shape {weight.shape}")
        weight = tf.reshape(weight, [-1])
        require(
            (weight >= 0) & (weight < np.inf), weight, "Expected finite weights of zero or more. Received: {}"
        )
        if self._class_weight:
            labels = tf.argmax(y, -1) if y.shape[1:].num_elements() != 1 else tf.reshape(y, [-1])
            for label, factor in self._class_weight.items():
                weight *= tf.where(tf.cast(labels, tf.int32) == int(label), float(factor), 1.0)
        return (x, y, weight) if extras is None else (x, y, weight, extras)

    @property
    def whole(self) -> tuple[Any, ...]:
        """All of some arrays, as one batch."""
        return self._arrays

    @property
    def has_targets(self) -> bool:
        return len(self.first) > 1

    def may_be_endless(self, steps: int | None) -> bool:
        """Whether a pass might never end, or would use the data up."""
        if self._arrays is not None:
            return False
        batches = int(self._stream.cardinality())
        unknown = batches == tf.data.UNKNOWN_CARDINALITY
        return self._one_shot or batches == tf.data.INFINITE_CARDINALITY or (unknown and steps is not None)

    def count(self) -> int:
        """The number of rows. A stream is read once for it."""
        if self._arrays is not None:
            return int(rows_in(self._arrays))
        return int(self._stream.reduce(np.int64(0), lambda n, batch: n + tf.cast(rows_in(batch), tf.int64)))

    def batches(self, batch_size: int, *, shuffle: bool = False) -> tf.data.Dataset:
        """A stream keeps its own batches and order."""
        if self._arrays is None:
            return self._stream
        return self._from_arrays(batch_size, lambda batch: batch, orders=int(shuffle))

    def batches_by_member(self, batch_size: int, members: int) -> tf.data.Dataset:
        """`{"members": (batch, ...)}`, each member's rows in an order of its own."""
        if self._arrays is None:
            return tf.data.Dataset.zip({"members": tuple(self._reordered_stream() for _ in range(members))})
        return self._from_arrays(batch_size, lambda *batches: {"members": batches}, orders=members)

    def _from_arrays(self, size: int, pack: Callable[..., Any], orders: int) -> tf.data.Dataset:
        """`pack` of one batch from each of `orders` shuffles; with none, of one in the stored order."""
        rows = self.count()

        def one_pass(places: tf.Tensor) -> tf.data.Dataset:
            def batch(start: tf.Tensor) -> Any:
                chosen = tf.unstack(places[:, start : start + size])
                return pack(
                    *(tf.nest.map_structure(lambda a, c=c: tf.gather(a, c), self._arrays) for c in chosen)
                )

            return tf.data.Dataset.range(0, rows, size).map(_as_written(batch))

        def shuffled(seed: tf.Tensor) -> tf.data.Dataset:
            permute = tf.random.experimental.stateless_shuffle
            return one_pass(tf.stack([permute(tf.range(rows), tf.stack([seed, i])) for i in range(orders)]))

        if orders:  # New ones for each pass; `keras.utils.set_random_seed` fixes them all.
            seeds = tf.data.Dataset.random(random.randrange(2**31), rerandomize_each_iteration=True)
            batches = seeds.take(1).flat_map(_as_written(shuffled))
            batches = batches.apply(tf.data.experimental.assert_cardinality(-(-rows // size)))
        else:
            batches = one_pass(tf.range(rows)[None])
        options = tf.data.Options()
        options.experimental_distribute.auto_shard_policy = tf.data.experimental.AutoShardPolicy.DATA
        # There is nothing here to optimise, and trying to would delay the start of every epoch.
        options.experimental_optimization.apply_default_optimizations = options.autotune.enabled = False
        return batches.prefetch(2).with_options(options)

    def _reordered_stream(self) -> tf.data.Dataset:
        stream, seed = self._stream, random.randrange(2**31)
        specs = tf.nest.flatten(stream.element_spec)
        if not all(spec.shape[1:].is_fully_defined() for spec in specs):  # Padded batches must stay whole.
            return stream.shuffle(MEMBER_SHUFFLE_BATCHES, seed)
        size, batches = int(rows_in(self.first)), int(stream.cardinality())
        rows = stream.unbatch().shuffle(size * MEMBER_SHUFFLE_BATCHES, seed)
        rebatched = rows.batch(size, drop_remainder=specs[0].shape[0] is not None)
        # The length is restored, for the progress bar and for `steps_per_epoch`.
        return rebatched.repeat().take(batches) if batches > 0 else rebatched


def split_off(fraction: float, *parts: Any) -> tuple[Any, Any]:
    """The first rows of some arrays, and the last `fraction` of them, as in Keras's `validation_split`."""
    rows = len(tf.nest.flatten(parts[0])[0])
    cut = int(rows * (1 - fraction))
    if not 0 < cut < rows:
        raise ValueError(
            f"Expected `validation_split` to leave rows on both sides. Received: {fraction} of {rows}"
        )

    def take(chosen: slice) -> tuple[Any, ...]:
        others = (None if part is None else to_array(part)[chosen] for part in parts[1:])
        return (tf.nest.map_structure(lambda array: array[chosen], parts[0]), *others)

    return take(slice(cut)), take(slice(cut, None))
