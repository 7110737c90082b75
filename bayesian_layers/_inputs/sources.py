"""The two kinds of source, arrays and streams, behind one interface."""

import copy
import functools
import itertools
import math
import random
from collections.abc import Callable, Iterator
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from bayesian_layers._checks import as_value_errors
from bayesian_layers._compat.private import dataset_of
from bayesian_layers._inputs.batch import Batch, rows_in, slice_rows
from bayesian_layers._progress import count_rows_read

BATCH_SIZE = 256  # For inference, where the answer does not depend on it.
MEMBER_SHUFFLE_BATCHES = 64  # How far a deep ensemble's members reorder a stream.
MAX_KEPT_BATCHES, MAX_KEPT_BYTES = 50_000, 2 * 2**30  # Of a generator that has to be read twice.
_SAMPLED_BATCH_ENTRIES = 2**13
NO_ROWS = "Expected some rows. Received an empty data set."

Element = tuple[Any, ...]  # (x,), (x, y), (x, y, weight) or (x, y, weight, extras), as Keras passes them.
_as_written = tf.autograph.experimental.do_not_convert


def is_stream(x: Any) -> bool:
    if isinstance(x, tf.distribute.DistributedDataset):
        raise ValueError(
            "Expected a `tf.data.Dataset`, which the model distributes itself, not a distributed one."
        )
    return isinstance(x, tf.data.Dataset | keras.utils.PyDataset | Iterator)


def count_by_reading(dataset: tf.data.Dataset) -> int:
    """Reads a batched data set to its end."""
    return int(dataset.reduce(np.int64(0), lambda n, batch: n + tf.cast(rows_in(batch), tf.int64)))


def _counted(element: Element) -> Element:
    count_rows_read(tf.nest.flatten(element[0])[0].shape[0] or 0)
    return element


def _entries(element: Any) -> int:
    return max(sum(math.prod(np.shape(part)) for part in tf.nest.flatten(element) if part is not None), 1)


class Data:
    """Rows that a `Reader` has opened. They are checked as they are read.

    Attributes:
        first: the first few rows, which can be looked at without using up a generator.
        can_reread: False for a Python generator or iterator.
    """

    first: Element
    can_reread = True

    def __init__(self, check: Callable[[Any], Element], to_batch: Callable[[Element], Batch]) -> None:
        self._check, self._to_batch = check, to_batch

    def elements(self, batch_size: int | None = None) -> Iterator[Element]:
        """Eager batches in the stored order. A stream keeps its own batch size, here and below."""
        raise NotImplementedError

    def batches(self, batch_size: int | None = None) -> Iterator[Batch]:
        return map(self._to_batch, self.elements(batch_size))

    def dataset(self, batch_size: int, *, shuffle: bool = False) -> tf.data.Dataset:
        """The elements for compiled steps. Only arrays are shuffled."""
        raise NotImplementedError

    def dataset_in_pieces(self, batch_size: int, rows: int) -> tf.data.Dataset:
        """`dataset`, with its batches cut to `rows` if the first is longer."""
        batches = self.dataset(min(batch_size, rows))
        if isinstance(self, Arrays) or rows_in(self.first) <= rows:
            return batches
        return batches.flat_map(
            _as_written(lambda *parts: tf.data.Dataset.from_tensor_slices(parts).batch(rows))
        )

    def dataset_by_member(self, batch_size: int, members: int) -> tf.data.Dataset:
        """`{"members": (element, ...)}`, with each member's rows in an order of its own."""
        raise NotImplementedError

    def count(self) -> int:
        """The number of rows. A stream is read once for it."""
        raise NotImplementedError

    def raw_sample(self, entries: int) -> list[Element]:
        """Unchecked batches, in the user's own types, from which to learn the data's units.

        They are all the rows; or of more than `entries`, a random share of arrays and the start of a stream.
        """
        raise NotImplementedError

    def check_afresh(self) -> None:
        """Drops what has been checked, as is needed once the units have changed."""
        for name in ("first", "_tensors", "_checked"):
            vars(self).pop(name, None)

    def input_specs(self) -> Any:
        """Something with the shapes and types of the inputs, where sizes that vary are None."""
        return self.first[0]

    def may_be_endless(self, steps: int | None = None) -> bool:
        """Whether a whole pass might never end. Given `steps`, a stream of unknown length might not."""
        return False

    def rereadable(self, rows: float = 0) -> "Data":
        """The same data, but with a generator's batches kept in memory.

        Args:
            rows: how many it must yield, or `math.inf` for all. By default, all that there is room for.
        """
        return self


class Arrays(Data):
    """Arrays in memory. Eager batches are slices, so predicting never copies them whole."""

    def __init__(self, arrays: Element, *steps: Any) -> None:
        super().__init__(*steps)
        self._arrays = arrays

    @functools.cached_property
    def first(self) -> Element:  # type: ignore[override]
        return next(self.elements())

    @functools.cached_property
    def _tensors(self) -> Element:
        return self._check(self._arrays)

    def count(self) -> int:
        return tf.nest.flatten(self._arrays)[0].shape[0]

    def raw_sample(self, entries: int) -> list[Element]:
        rows, most = self.count(), max(entries * self.count() // _entries(self._arrays), 2)
        if rows <= most:
            return [self._arrays]
        chosen = np.random.default_rng(0).choice(rows, most, replace=False)
        return [tf.nest.map_structure(lambda a: None if a is None else np.asarray(a)[chosen], self._arrays)]

    def elements(self, batch_size: int | None = None) -> Iterator[Element]:
        size = batch_size or BATCH_SIZE
        for start in range(0, max(self.count(), 1), size):
            yield _counted(self._check(slice_rows(self._arrays, slice(start, start + size))))

    def dataset(self, batch_size: int, *, shuffle: bool = False) -> tf.data.Dataset:
        return self._gathered(batch_size, lambda element: element, orders=int(shuffle))

    def dataset_by_member(self, batch_size: int, members: int) -> tf.data.Dataset:
        return self._gathered(batch_size, lambda *elements: {"members": elements}, orders=members)

    def _gathered(self, size: int, pack: Callable[..., Any], orders: int) -> tf.data.Dataset:
        """`pack` of one batch from each of `orders` shuffles; with none, of one in the stored order."""
        rows, tensors = self.count(), self._tensors

        def one_pass(places: tf.Tensor) -> tf.data.Dataset:
            def batch(start: tf.Tensor) -> Any:
                chosen = tf.unstack(places[:, start : start + size])
                return pack(*(tf.nest.map_structure(lambda a, c=c: tf.gather(a, c), tensors) for c in chosen))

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


class Stream(Data):
    """A `tf.data.Dataset`, a `PyDataset` or a generator of batches."""

    def __init__(self, source: Any, *steps: Any, cut_short: bool = False) -> None:
        super().__init__(*steps)
        self.can_reread, self._cut_short = not isinstance(source, Iterator), cut_short
        self._source = dataset_of(source) if isinstance(source, keras.utils.PyDataset) else source

    @functools.cached_property
    def first(self) -> Element:  # type: ignore[override]
        element = next(iter(self._source), None)
        if element is None:
            raise ValueError(NO_ROWS)
        if not self.can_reread:
            self._source = itertools.chain([element], self._source)
        return self._check(element)

    @functools.cached_property
    def _checked(self) -> tf.data.Dataset:
        source = self._source if self.can_reread else dataset_of(element for element in self._source)
        return source.map(_as_written(lambda *element: self._check(element)))

    def count(self) -> int:
        with as_value_errors():
            return count_by_reading(self._checked)

    def raw_sample(self, entries: int) -> list[Element]:
        batches, source = [], iter(self._source)
        # Small batches cost as much to read as large ones. A generator's are kept until they are used.
        least = _SAMPLED_BATCH_ENTRIES if self.can_reread else 16 * _SAMPLED_BATCH_ENTRIES
        for element in source:
            batches.append(element if self.can_reread else copy.deepcopy(element))  # It may reuse its arrays.
            if (entries := entries - max(_entries(element), least)) <= 0:
                break
        if not self.can_reread:
            self._source = itertools.chain(list(batches), source)
        shapes = {str(tf.nest.map_structure(lambda part: np.shape(part)[1:], element)) for element in batches}
        if len(shapes) > 1 or any(part is None for part in tf.nest.flatten(batches)):
            return batches
        return [tf.nest.map_structure(lambda *parts: np.concatenate(parts), *batches)]

    def elements(self, batch_size: int | None = None) -> Iterator[Element]:
        return map(_counted, map(self._check, self._source))

    def dataset(self, batch_size: int, *, shuffle: bool = False) -> tf.data.Dataset:
        return self._checked

    def dataset_by_member(self, batch_size: int, members: int) -> tf.data.Dataset:
        return tf.data.Dataset.zip({"members": tuple(self._reordered() for _ in range(members))})

    def _reordered(self) -> tf.data.Dataset:
        stream, seed = self._checked, random.randrange(2**31)
        specs = tf.nest.flatten(stream.element_spec)
        if not all(spec.shape[1:].is_fully_defined() for spec in specs):  # Padded batches must stay whole.
            return stream.shuffle(MEMBER_SHUFFLE_BATCHES, seed)
        size, batches = int(rows_in(self.first)), int(stream.cardinality())
        rows = stream.unbatch().shuffle(size * MEMBER_SHUFFLE_BATCHES, seed)
        rebatched = rows.batch(size, drop_remainder=specs[0].shape[0] is not None)
        # The length is restored, for the progress bar and for `steps_per_epoch`.
        return rebatched.repeat().take(batches) if batches > 0 else rebatched

    def input_specs(self) -> Any:
        return self._checked.element_spec[0]

    def may_be_endless(self, steps: int | None = None) -> bool:
        if self._cut_short or not self.can_reread:
            return True
        batches = int(self._source.cardinality())
        return batches == tf.data.INFINITE_CARDINALITY or (batches < 0 and steps is not None)

    def rereadable(self, rows: float = 0) -> Data:
        if self.can_reread and not self._cut_short:
            return self
        kept, count, size, cut_short = [], 0, 0, self._cut_short
        for element in self._source:
            kept.append(copy.deepcopy(element))  # A generator may reuse its arrays.
            count += len(tf.nest.flatten(element)[0])
            size += sum(np.asarray(part).nbytes for part in tf.nest.flatten(element))
            if 0 < rows <= count or len(kept) == MAX_KEPT_BATCHES or size > MAX_KEPT_BYTES:
                cut_short = True
                break
        if not kept or (count < rows and (cut_short or rows < math.inf)):
            raise ValueError(
                "Expected data that can be read again, but a generator can be read only once, and this one "
                f"{'is too long to keep in memory' if cut_short else 'has run out'}. Use a "
                "`tf.data.Dataset`. For a GP head, `fit` also takes the rows as `posterior_data=`."
            )
        return Stream(_KeptBatches(kept), self._check, self._to_batch, cut_short=cut_short)


class _KeptBatches(keras.utils.PyDataset):
    def __init__(self, elements: list[Any]) -> None:
        super().__init__()
        self._elements = elements

    def __len__(self) -> int:
        return len(self._elements)

    def __getitem__(self, index: int) -> Element:
        element = self._elements[index]
        return element if isinstance(element, tuple) else (element,)
