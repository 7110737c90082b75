"""Sources that are arrays in memory: scikit-learn's digits, `.npz` and IDX files, and JSON of text."""

import gzip
import json
import math
import re
import reprlib
import zlib
from pathlib import Path
from typing import Any

import numpy as np

from bayesian_layers.data.errors import DataError, listed
from bayesian_layers.data.files import limits
from bayesian_layers.data.files.archives import MOST_DEFLATION, open_npz
from bayesian_layers.data.files.read_options import ReadOptions
from bayesian_layers.data.files.source import Labels, Role, Source
from bayesian_layers.data.schema import Schema

IDX_IMAGES = re.compile(r"images([-.])idx3(?=-ubyte(\.gz)?$)")
_JSON_KEYS = {"train": "train", "validation": "val", "test": "test", "ood": "oos_test"}


def _pixel_max(x: np.ndarray) -> float | None:
    """The brightest possible pixel value, such as 1 or 255, or None if the values do not look like pixels."""
    if x.dtype == np.uint8:
        return 255.0
    return next((top for top in (1.0, 255.0) if x.min() >= 0 and x.max() <= top), None)


class ArraySource(Source):
    """`x` holds numbers, images `[rows, height, width, channels]`, or `str` objects `[rows]`."""

    def __init__(
        self,
        name: str,
        options: ReadOptions,
        x: np.ndarray,
        y: np.ndarray | None,
        *,
        are_images: bool = False,
        pixel_max: float | None = None,
        class_names: tuple[str, ...] = (),
        are_classes: bool = False,
    ) -> None:
        super().__init__(name, options)
        if x.ndim == 0 or x.size == 0:
            raise DataError(f"{name} has no rows of data.")
        if x.dtype.kind in "UO" and x.ndim == 1:
            x = x.astype(object)
        elif x.dtype.kind not in "biuf":
            raise DataError(f"{name}: inputs must be numbers or one text a row, not {x.dtype} {x.shape}.")
        elif x.dtype != np.uint8:
            with np.errstate(over="ignore"):
                x = x.astype(np.float32, copy=False)
            if (bad := ~np.isfinite(x.reshape(len(x), -1)).all(axis=1)).any():
                raise DataError(
                    f"{name}, row {bad.argmax()} holds NaN or infinity. Remove it, or give the data as a "
                    "table, where values may be missing."
                )
        if x.ndim == 3 and (are_images or x.dtype == np.uint8 or options.wants == "image"):
            x = x[..., None]
        if x.ndim == 4 and x.shape[1] in (1, 3) and x.shape[3] > 4:
            raise DataError(f"{name}: images {x.shape} have channels first. Save x.transpose(0, 2, 3, 1).")
        self.x = x[:, None] if x.ndim == 1 and x.dtype != object else x
        self.y, self.class_names, self.are_classes = y, class_names, are_classes
        self.pixel_max = pixel_max or (_pixel_max(x) if x.ndim == 4 or x.dtype == np.uint8 else None)

    def describe(self) -> Schema:
        if self.x.dtype == object:
            return Schema("text")
        return Schema("image" if self.x.ndim == 4 else "numeric", self.x.shape[1:], self.pixel_max)

    def features(self, schema: Schema) -> np.ndarray:
        x, own = self.x, self.describe()
        if (own.kind == "text") != (schema.kind == "text") or schema.named("category", "date"):
            raise DataError(f"{self.name} holds {own.kind} data, and the model takes {schema.kind} data.")
        flattened = 1 in (len(own.shape), len(schema.shape)) and np.prod(own.shape) == np.prod(schema.shape)
        if own.shape != schema.shape and not flattened:
            raise DataError(
                f"{self.name} has rows of shape {own.shape}, and the model takes {schema.shape}. "
                "Resize them, or give images as a folder, which is resized for you."
            )
        if own.kind == "image" and {self.pixel_max, schema.pixel_max} == {1.0, 255.0} and x.max() > 0:
            raise DataError(
                f"{self.name} has pixels from 0 to {self.pixel_max:g}, and the model takes 0 to "
                f"{schema.pixel_max:g}. Rescale them."
            )
        return x.reshape(len(x), *schema.shape)

    def labels(self, schema: Schema) -> Labels:
        y, are_classes = self.y, self.are_classes
        if y is None:
            raise DataError(f"{self.name} has no labels. Save them as 'label' or 'y'.")
        if y.ndim == 2 and y.shape[1] == 1:
            y = y[:, 0]
        elif y.ndim == 2 and np.isin(y, (0, 1)).all() and (y.sum(axis=1) == 1).all():
            y, are_classes = y.argmax(axis=1), True
        if y.shape != (len(self.x),):
            raise DataError(
                f"{self.name} has {len(self.x)} rows and labels of shape {y.shape}. "
                "Give one label, number or one-hot vector a row."
            )
        values = y.astype(np.float64) if y.dtype.kind in "biuf" else y.astype(str).astype(object)
        names = self.class_names if values.dtype != object else ()
        return Labels(values, lambda row: f"{self.name}, row {row}", names, are_classes or bool(names))


def read_digits(options: ReadOptions) -> ArraySource:
    """1,797 images of 8 x 8 pixels; flat unless the model needs images."""
    from sklearn.datasets import load_digits

    digits = load_digits()
    x = digits.images if options.wants == "image" else digits.data
    return ArraySource("digits", options, x.astype(np.uint8), digits.target, pixel_max=16.0, are_classes=True)


def read_npz(path: Path, options: ReadOptions) -> ArraySource:
    with open_npz(path) as file:
        x_key = next((key for key in ("image", "x", "X") if key in file.names), None)
        y_key = options.target or next((key for key in ("label", "y", "Y") if key in file.names), None)
        if x_key is None:
            raise DataError(f"{path} has no array 'image' or 'x'. It has {listed(file.names)}.")
        if y_key not in file.names and {"label", "y"} & set(file.names):
            raise DataError(f"{path} has no array {y_key!r} (--target). It has {listed(file.names)}.")
        arrays = file.read([x_key, y_key, "class_names"])
        x, y = arrays[x_key], arrays.get(y_key)
        names = tuple(arrays["class_names"].astype(str).ravel().tolist()) if "class_names" in arrays else ()
    are_classes = y_key == "label" and y is not None and y.dtype.kind != "f"
    return ArraySource(
        str(path), options, x, y, are_images=x_key == "image", class_names=names, are_classes=are_classes
    )


def read_idx(path: Path, options: ReadOptions) -> ArraySource:
    """Images in MNIST's own format, with the labels of the file that is named like them, if it is there."""
    labels = path.with_name(IDX_IMAGES.sub(r"labels\1idx1", path.name))
    y = _idx_array(labels, 1) if labels.exists() else None
    return ArraySource(str(path), options, _idx_array(path, 3), y, are_images=True, are_classes=True)


def _idx_array(path: Path, axes: int) -> np.ndarray:
    try:
        with gzip.open(path) if path.suffix == ".gz" else path.open("rb") as file:
            magic, *shape = np.frombuffer(file.read(4 * (1 + axes)), ">u4").tolist()
            if magic != 0x800 + axes:
                raise ValueError(f"it starts with {magic:#x}")
            limits.check_size(limits.ARRAY_BYTES, math.prod(shape), "bytes of arrays", str(path))
            if math.prod(shape) > MOST_DEFLATION * path.stat().st_size:
                raise ValueError("it is shorter than its header states")
            return np.frombuffer(file.read(math.prod(shape)), np.uint8).reshape(shape)
    except DataError:
        raise
    except (ValueError, EOFError, zlib.error) as error:
        raise DataError(f"{path} is not a whole IDX file of bytes with {axes} axes: {error}") from error


class JsonSource(ArraySource):
    """CLINC's layout: lists of `[text, label]` under `train`, `val`, `test` and `oos_test`.

    Out-of-scope rows (label `oos`) are out-of-distribution inputs, never a class.
    """

    def __init__(self, name: str, options: ReadOptions, content: dict[str, Any], role: Role) -> None:
        key = _JSON_KEYS[role]
        rows = content.get(key)
        if not isinstance(rows, list):
            raise DataError(f"{name} has no list {key!r} of [text, label] rows. It has {listed(content)}.")
        for i, row in enumerate(rows):
            if not (isinstance(row, list) and [type(cell) for cell in row] in ([str, str], [str, int])):
                raise DataError(
                    f"{name}, {key!r}, row {i}: expected [text, label], got {reprlib.repr(row)[:60]}."
                )
            if re.search("[\ud800-\udfff]", f"{row[0]}{row[1]}"):
                raise DataError(
                    f"{name}, {key!r}, row {i} holds half of a character. Remove its \\ud escape."
                )
        kept = [(text, str(label)) for text, label in rows if role == "ood" or label != "oos"]
        x, y = np.array(kept, object).reshape(-1, 2).T
        super().__init__(name, options, x, y, are_classes=True)
        self._content = content

    def own_split(self, role: Role) -> Source | None:
        present = self._content.get(_JSON_KEYS[role])
        return JsonSource(self.name, self.options, self._content, role) if present else None


def read_clinc(path: Path, options: ReadOptions, role: Role) -> JsonSource:
    limits.check_size(limits.TEXT_BYTES, path.stat().st_size, "bytes", str(path))
    limits.check_cells(path, b",[{", has_escapes=True)
    try:
        content = json.loads(path.read_text(encoding="utf-8-sig"))
    except RecursionError:
        raise DataError(f"{path} is nested too deeply. Expected lists of [text, label] rows.") from None
    except ValueError as error:
        raise DataError(f"{path} is not JSON in UTF-8: {error}") from error
    if not isinstance(content, dict):
        raise DataError(f'{path}: expected an object like {{"train": [[text, label], ...]}}. Or give a CSV.')
    return JsonSource(str(path), options, content, role)
