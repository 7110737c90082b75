"""The one reader of logged responses: an export's dicts of arrays, or TF Serving's JSON."""

import dataclasses
import io
import json
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import pandas as pd
import tensorflow as tf

from bayesian_layers.data.files import limits
from bayesian_layers.data.files.archives import gunzipped, open_npz
from bayesian_layers.evaluation.responses import ROUNDING, Arrays, Responses

_ONE_FOR_EACH_ROW = ("mean", "confidence", "entropy")
_SPACE = re.compile(r"\s*")
_FORMS = (
    "Expected logged responses: the dict that `predict` or an export returns, or TF Serving's JSON with "
    '"predictions" or "outputs", as a dict, text or file; or a list of those.'
)


def is_responses(source: Any) -> bool:
    """Whether it has a form that `read_responses` takes, and so is no model or estimator."""
    is_model = hasattr(source, "predict") and not isinstance(source, pd.DataFrame)
    return not is_model and isinstance(source, Responses | os.PathLike | Iterable)


def read_arrays(source: Any) -> Arrays:
    """All the outputs of `read_responses`'s source, as `predict` would return them."""
    return _joined(list(_batches(source)))


def output_names(arrays: Arrays) -> list[str]:
    """Those of a model's outputs; `[""]` if it has one."""
    return [""] if "mean" in arrays else [k.removesuffix("_mean") for k in arrays if k.endswith("_mean")]


def read_responses(source: Any, *, output: str | None = None, classes: Any = None) -> Responses:
    """Reads one response or many, in order.

    Args:
        source: a dict of arrays, or a frame with those columns; TF Serving's reply in its row or its column
            format, parsed or as text; a file of JSON, JSON Lines or `.npz`; or an iterable of any of these.
        output: for a model with several outputs, the name of the one to read.
        classes: the label of each class, in the order of `mean`.
    """
    if isinstance(source, Responses):
        return source
    arrays = _of_output(read_arrays(source), output)
    if arrays["mean"].dtype.kind not in "iuf":
        raise ValueError(f"Expected numbers in the responses' `mean`; got {arrays['mean'].flat[0]!r}.")
    if arrays["mean"].ndim == 1:
        arrays["mean"] = arrays["mean"][:, None]
    for key in {"mean", "variance", "epistemic_variance", "lower", "upper"} & set(arrays):
        if arrays[key].size != arrays["mean"].size:
            raise ValueError(f"Expected `{key}` in the shape of `mean`; got {arrays[key].shape}.")
        arrays[key] = arrays[key].astype(np.float64).reshape(arrays["mean"].shape)
    found = Responses(arrays, _kind(arrays))
    if classes is None:
        return found
    names = tuple(np.asarray(classes, object).tolist())
    count = found.class_probabilities.shape[-1] if found.is_classification else 0
    if not len(set(names)) == len(names) == count:
        raise ValueError(f"Expected a label of its own for each of {count} classes; got {list(names)[:20]}.")
    return dataclasses.replace(found, classes=names)


def _batches(source: Any) -> Iterator[Arrays]:
    if isinstance(source, pd.DataFrame):
        source = {str(name): column.tolist() for name, column in source.items()}
    if isinstance(source, Mapping):
        yield from _of_reply(source)
    elif isinstance(source, str | bytes) and source.lstrip()[:1] in ("{", "[", b"{", b"["):
        try:
            yield from _batches(_documents(source if isinstance(source, str) else source.decode()))
        except RecursionError:
            raise ValueError("Expected responses; got JSON that is nested too deeply.") from None
    elif isinstance(source, str | os.PathLike):
        yield from _of_file(os.fspath(source))
    elif isinstance(source, io.IOBase):
        yield from _batches(source.read())
    elif isinstance(source, Iterable) and not isinstance(source, bytes) and not hasattr(source, "shape"):
        for part in source:
            if not (isinstance(part, str | bytes) and not part.strip()):
                yield from _batches(part)
    else:
        raise ValueError(f"{_FORMS} Received: {type(source).__name__}")


def _of_file(path: str) -> Iterator[Arrays]:
    if not tf.io.gfile.exists(path) or tf.io.gfile.isdir(path):
        raise ValueError(f"{_FORMS} Received: {path[:200]!r}, which is neither JSON nor a file.")
    fix = "Pass an iterator over its lines, or several smaller files."
    with tf.io.gfile.GFile(path, "rb") as file:
        is_npz = file.read(2) == b"PK"
        limits.check_size(
            limits.ARRAY_BYTES if is_npz else limits.TEXT_BYTES, file.size(), "bytes", path, fix
        )
        file.seek(0)
        content = file.read()
    if is_npz:
        with open_npz(path, content) as archive:
            arrays = archive.read(archive.names)
        yield {name: arrays[name] for name in archive.names}
        return
    content = gunzipped(path, content, fix) if content.startswith(b"\x1f\x8b") else content
    text = content.decode(json.detect_encoding(content), "replace")
    if text.lstrip()[:1] not in ("{", "["):
        raise ValueError(f"{_FORMS} Received: the file '{path}', which holds no JSON.")
    yield from _batches(text)


def _documents(text: str) -> Iterator[Any]:
    """One after another, on one line each or on several. Python's parser takes TF Serving's bare NaN."""
    decoder, place, text = json.JSONDecoder(), 0, text.strip()
    while place < len(text):
        try:
            document, place = decoder.raw_decode(text, place)
        except json.JSONDecodeError as error:
            raise ValueError(f"Expected whole JSON responses; got text that is not ({error}).") from error
        place = _SPACE.match(text, place).end()  # type: ignore[union-attr]
        yield document


def _of_reply(reply: Mapping[str, Any]) -> Iterator[Arrays]:
    if set(reply) == {"error"}:
        raise ValueError(
            f"Expected answers; got the server's error {reply['error']!r}. Leave out that response, and the "
            "targets of its rows."
        )
    if "predictions" in reply:
        rows = reply["predictions"]
        if not isinstance(rows, list) or not all(isinstance(row, Mapping) for row in rows):
            raise ValueError('Expected an object with `mean` for each row of "predictions"; got bare values.')
        if len({frozenset(row) for row in rows}) > 1:
            raise ValueError('Expected the same outputs in each row of "predictions"; got different ones.')
        if rows:
            yield {key: _array(key, [row[key] for row in rows]) for key in rows[0]}
        return
    columns = reply.get("outputs", reply)
    if not isinstance(columns, Mapping):
        raise ValueError('Expected an object with `mean` under "outputs"; got bare values.')
    arrays = {key: _array(key, value) for key, value in columns.items()}
    if any(arrays[key].ndim == 0 for key in arrays if key.rpartition("_")[2] in _ONE_FOR_EACH_ROW):
        arrays = {key: value[None] for key, value in arrays.items()}  # It is a single row's.
    yield {key: value for key, value in arrays.items() if value.ndim}  # A log may add a time, or a version.


def _array(key: str, values: Any) -> np.ndarray:
    try:
        array = np.asarray(values)
    except ValueError as error:
        raise ValueError(f"Expected `{key}` to have one shape in every row; got several.") from error
    if array.dtype == object and all(v is None or isinstance(v, int | float) for v in array.flat):
        return array.astype(np.float64)  # Strict JSON writes NaN as null.
    return array


def _joined(batches: list[Arrays]) -> Arrays:
    lengths = [{len(value) for value in batch.values()} for batch in batches]
    if uneven := [one for one in lengths if len(one) > 1]:
        raise ValueError(f"Expected outputs with one number of rows; got {sorted(uneven[0])}.")
    batches = [batch for batch, one in zip(batches, lengths, strict=True) if one != {0}]
    if not batches:
        raise ValueError("Expected some rows in the responses; got none.")
    shapes = [{key: value.shape[1:] for key, value in batch.items()} for batch in batches]
    if (other := next((one for one in shapes if one != shapes[0]), None)) is not None:
        raise ValueError(
            f"Expected responses of one model; got the outputs {shapes[0]} and then {other}. "
            "Give each version's responses by themselves."
        )
    return {key: np.concatenate([batch[key] for batch in batches]) for key in batches[0]}


def _of_output(arrays: Arrays, output: str | None) -> Arrays:
    if not (names := output_names(arrays)):
        raise ValueError(f"Expected responses that hold `mean`; got the keys {list(arrays)[:20]}.")
    if (output or "") not in names:
        raise ValueError(f"Expected `output` to be one of {[n or None for n in names]}. Received: {output!r}")
    if not output:
        return arrays
    prefix = f"{output}_"
    return {key.removeprefix(prefix): value for key, value in arrays.items() if key.startswith(prefix)}


def _kind(arrays: Arrays) -> Any:
    """A log may have kept only some of the outputs."""
    mean = arrays["mean"]
    if {"lower", "upper"} & set(arrays) or (mean < -1e-6).any() or (mean > 1 + 1e-6).any():
        if {"confidence", "entropy", "prediction_set"} & set(arrays):
            raise ValueError("Expected probabilities in a classifier's `mean`; got values beyond 0 to 1.")
        return "regression"
    for key, extra in ("confidence", 0), ("entropy", 0), ("mutual_information", 0), ("prediction_set", 1):
        if key in arrays:
            is_each = mean.shape[-1] == 1 or arrays[key].ndim == mean.ndim + extra
            return "bernoulli" if is_each else "categorical"
    if "variance" in arrays and (abs(arrays["variance"] - mean * (1 - mean)) > 1e-3).any():
        return "regression"
    if mean.shape[-1] > 1 and not (abs(mean.sum(-1) - 1) > ROUNDING).any():
        return "categorical"
    if "variance" in arrays:
        return "bernoulli"
    raise ValueError(
        "Expected `variance` or `confidence` in the responses; got a `mean` from 0 to 1, which could be a "
        "probability or a regression's prediction. Log the whole response."
    )
