"""TensorFlow Datasets by name, as `NAME[/CONFIG][:VERSION][@SPLIT]`.

Images are streamed from TFDS's files. Text and tables, which are small, are read into memory.
"""

import dataclasses
import functools
import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import tensorflow as tf
import tensorflow_datasets as tfds

from bayesian_layers.data.errors import DataError, listed
from bayesian_layers.data.files import limits
from bayesian_layers.data.files.arrays import ArraySource
from bayesian_layers.data.files.images import DEFAULT_SIDE, image_shape
from bayesian_layers.data.files.read_options import ReadOptions
from bayesian_layers.data.files.source import Labels, Role, Source
from bayesian_layers.data.files.table_file import from_stored
from bayesian_layers.data.files.tables import TableSource
from bayesian_layers.data.rows import Features, StoredRows
from bayesian_layers.data.schema import Schema
from bayesian_layers.data.targets import class_indices

_SPLITS = {"train": ("train",), "validation": ("validation", "dev"), "test": ("test",)}
_SHUFFLE_ROWS = 10_000


class StreamedRows(StoredRows):
    """Images decoded and resized as they are read. `classes` maps stored labels to the model's."""

    def __init__(self, source: "TfdsSource", split: str, schema: Schema, classes: np.ndarray | None) -> None:
        self._source, self._split, self._schema, self._classes = source, split, schema, classes
        self._shape = image_shape(schema, source.name)
        self.rows = source.builder.info.splits[split].num_examples
        # Shuffling encoded records keeps the buffer small.
        self._records = source.records(split, decoders={source.x_key: tfds.decode.SkipDecoding()})

    def _decode(self, record: dict[str, tf.Tensor]) -> tuple[tf.Tensor, tf.Tensor]:
        source, (height, width, channels) = self._source, self._shape
        image = source.builder.info.features[source.x_key].decode_example(record[source.x_key])
        image = tf.image.convert_image_dtype(image, tf.uint8)
        image = tf.cast(image[..., : 3 if image.shape[-1] >= 3 else 1], tf.float32)
        if image.shape[-1] != channels:
            image = (tf.image.rgb_to_grayscale if channels == 1 else tf.image.grayscale_to_rgb)(image)
        if tuple(image.shape[:2]) != (height, width):
            image = tf.image.resize(image, (height, width), antialias=True)
        label = tf.constant(0) if self._classes is None else tf.gather(self._classes, record[source.y_key])
        return image * ((self._schema.pixel_max or 255) / 255), label

    def batches(
        self, batch_size: int | None = None, *, seed: int | tf.Tensor | None = None
    ) -> tf.data.Dataset:
        records = self._records
        if seed is not None:
            records = _shuffled(records, seed)
        rows = records.map(self._decode, tf.data.AUTOTUNE, deterministic=True)
        rows = rows.apply(tf.data.experimental.assert_cardinality(self.rows))
        return rows.batch(batch_size) if batch_size else rows

    def arrays(self, limit: int | None = None) -> tuple[Features, np.ndarray]:
        rows = self.rows if limit is None else min(limit, self.rows)
        size = 4 * rows * np.prod(self._shape, dtype=float)
        fix = "Only a single TFDS set is streamed, and only for methods that train on batches."
        limits.check_size(limits.ARRAY_BYTES, size, "bytes of pixels", self._source.name, fix)
        x, y = next(iter(self.batches().take(rows).batch(rows)))
        return x.numpy(), y.numpy()

    def slices(self, counts: Sequence[int], seed: int) -> list[StoredRows]:
        """Takes runs of rows from a seeded place: TFDS stores records in a random order."""
        info = self._source.builder.info
        if info.disable_shuffling or self._split not in info.splits:
            state = "stored in order" if info.disable_shuffling else "already a slice"
            raise DataError(f"{self._source.name} is {state}. Pass --validation and --test with it.")
        start = int(np.random.default_rng(seed).integers(1, self.rows - sum(counts)))
        edges = np.cumsum([start, *counts])
        slices = [f"{self._split}[:{start}]+{self._split}[{edges[-1]}:]"]
        slices += [f"{self._split}[{a}:{b}]" for a, b in itertools.pairwise(edges)]
        return [StreamedRows(self._source, part, self._schema, self._classes) for part in slices]

    def digest(self) -> bytes:
        info = self._source.builder.info
        return f"{info.full_name} {self._split} {self.rows} {int(info.dataset_size)}".encode()


class TfdsSource(Source):
    def __init__(self, builder: Any, split: str, options: ReadOptions, *, chosen: bool = False) -> None:
        super().__init__(f"{builder.name}@{split}", options)
        self.builder, self.split, self._chosen = builder, split, chosen
        features = builder.info.features
        try:
            self.rows = builder.info.splits[split].num_examples
        except (KeyError, ValueError, AssertionError) as error:
            raise DataError(
                f"{builder.name} has no split {split!r}. It has {listed(builder.info.splits)}."
            ) from error
        x_key, y_key = (builder.info.supervised_keys or (None, ""))[:2]
        if not isinstance(x_key, str):
            x_key = next((key for key in ("image", "text", "sentence") if key in features), "")
        self.x_key: str = options.text_column or x_key
        self.y_key: str = options.target or y_key or "label"
        if self.x_key not in features:
            raise DataError(
                f"{builder.name} has no input that can be read; its features are {listed(features)}."
            )
        self.streams = isinstance(features[self.x_key], tfds.features.Image)
        self.class_names = tuple(features[self.y_key].names) if self._has_classes else ()

    @property
    def _has_classes(self) -> bool:
        features = self.builder.info.features
        return self.y_key in features and isinstance(features[self.y_key], tfds.features.ClassLabel)

    def records(self, split: str, **options: Any) -> tf.data.Dataset:
        config = tfds.ReadConfig(try_autocache=False, interleave_cycle_length=1)
        return self.builder.as_dataset(split=split, read_config=config, **options)

    def _is_labelled(self) -> bool:
        """Benchmarks with a hidden test set store -1 for its labels."""
        return not self._has_classes or int(next(iter(self.records(self.split)))[self.y_key]) >= 0

    def own_split(self, role: Role) -> Source | None:
        split = next((name for name in _SPLITS.get(role, ()) if name in self.builder.info.splits), None)
        if split is None or self._chosen:
            return None
        source = TfdsSource(self.builder, split, self.options)
        return source if source._is_labelled() else None

    def _check_target(self) -> None:
        features = self.builder.info.features
        if self.y_key not in features or (self.streams and not self._has_classes):
            raise DataError(
                f"{self.name} has no target {self.y_key!r} to learn. Pass --target: {listed(features)}."
            )
        if not self._is_labelled():
            raise DataError(f"{self.name} is published without labels. Choose another split, as NAME@SPLIT.")

    def stream(self, schema: Schema, *, labelled: bool) -> StreamedRows:
        if not labelled:
            return StreamedRows(self, self.split, schema, None)
        self._check_target()
        every_class = Labels(
            np.arange(len(self.class_names), dtype=float), lambda _: self.name, self.class_names
        )
        return StreamedRows(self, self.split, schema, class_indices(every_class, schema))

    def _column(self, key: str) -> Any:
        limits.check_size(
            limits.ARRAY_BYTES, self.builder.info.splits[self.split].num_bytes or 0, "bytes", self.name
        )
        values = self.records(self.split).map(lambda record: record[key])
        try:
            arrays = next(values.batch(self.rows).as_numpy_iterator())
        except tf.errors.InvalidArgumentError as error:
            raise DataError(
                f"{self.name}: rows of {key!r} differ in shape, which only images may."
            ) from error
        decode = np.frompyfunc(bytes.decode, 1, 1)
        return tf.nest.map_structure(lambda a: decode(a) if a.dtype == object else a, arrays)

    @functools.cached_property
    def _in_memory(self) -> Source:
        x = self._column(self.x_key)
        if not isinstance(x, dict):
            return ArraySource(self.name, self.options, x, None)
        for name, feature in self.builder.info.features[self.x_key].items():
            if isinstance(feature, tfds.features.ClassLabel):
                x[name] = np.array([*feature.names, ""], object)[x[name]]
        columns = {name: list(part) if part.ndim > 1 else part for name, part in x.items()}
        table = from_stored(self.name, pa.table(columns | {self.y_key: np.zeros(self.rows)}))
        return TableSource(table, self.options)

    def describe(self) -> Schema:
        if not self.streams:
            return dataclasses.replace(self._in_memory.describe(), target=self.y_key)
        height, width, channels = self.builder.info.features[self.x_key].shape
        if self.options.backbone_size and None in (height, width):
            height, width = self.options.backbone_size()
        elif not self.options.backbone_size and (self.options.image_size or None in (height, width)):
            height = width = self.options.image_size or DEFAULT_SIDE
            self.options.note(f"Images are resized to {width} x {height} pixels (see --image-size).")
        return Schema("image", (height, width, 3 if channels >= 3 else 1), 255.0, target=self.y_key)

    def features(self, schema: Schema) -> Features:
        return (
            self.stream(schema, labelled=False).arrays()[0]
            if self.streams
            else self._in_memory.features(schema)
        )

    def labels(self, schema: Schema) -> Labels:
        self._check_target()
        y = self._column(self.y_key)
        return ArraySource(
            self.name, self.options, np.zeros(self.rows), y, class_names=self.class_names
        ).labels(schema)


def open_tfds(name: str, options: ReadOptions, role: Role) -> TfdsSource:
    """Opens the named split, or the one that suits `role`; TFDS downloads the set on first use."""
    name, _, split = name.partition("@")
    try:
        builder = tfds.builder(name)
        if not builder.is_prepared():
            builder.download_and_prepare()
    except tfds.core.DatasetNotFoundError as error:
        raise DataError(
            f"{name!r} is not a file, a folder, 'digits' or a TensorFlow Datasets name."
        ) from error
    except Exception as error:  # Builders run their own download code, which may raise anything.
        raise DataError(f"TensorFlow Datasets could not prepare {name!r}: {str(error)[:300]}") from error
    if split:
        return TfdsSource(builder, split, options, chosen=True)
    available = list(builder.info.splits)
    suitable = [key for key in _SPLITS["test" if role == "ood" else role] if key in available]
    if not suitable and len(available) != 1:
        raise DataError(f"{name} has no {role} split. Choose one of {listed(available)}, as {name}@SPLIT.")
    return TfdsSource(builder, (suitable or available)[0], options, chosen=not suitable)


def _shuffled(records: Any, seed: Any) -> Any:
    """In an order set by `seed` alone. `Dataset.shuffle` fails on a tensor seed when the global seed is 0."""
    specs = tf.nest.flatten(records.element_spec)
    shuffled = tf.raw_ops.ShuffleDataset(
        input_dataset=tf.data.experimental.to_variant(records),
        buffer_size=_SHUFFLE_ROWS,
        seed=tf.cast(seed, tf.int64),
        seed2=1,
        reshuffle_each_iteration=False,
        output_types=[spec.dtype for spec in specs],
        output_shapes=[spec.shape for spec in specs],
    )
    return tf.data.experimental.from_variant(shuffled, records.element_spec)
