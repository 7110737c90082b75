"""A monitor's file: an `.npz` of arrays, with JSON for all else. It is no pickle."""

import dataclasses
import json
import os
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

from bayesian_layers._files import PathLike, atomic_path, exists
from bayesian_layers.data.files.archives import open_npz

_FORMAT = 1


def write(state: Any, path: PathLike) -> None:
    """`state` is made of dataclasses, dicts with text keys, lists, arrays and plain values."""
    arrays: dict[str, Any] = {}

    def encode(value: Any) -> Any:
        if isinstance(value, np.ndarray):
            arrays[name := str(len(arrays))] = value
            return {"array": name}
        if dataclasses.is_dataclass(value):
            fields = {field.name: encode(getattr(value, field.name)) for field in dataclasses.fields(value)}
            return {"class": type(value).__name__, "fields": fields}
        if isinstance(value, dict):
            return {"fields": {key: encode(one) for key, one in value.items()}}
        if isinstance(value, list | tuple):
            return list(map(encode, value))
        return value.item() if isinstance(value, np.generic) else value

    text = json.dumps({"format": _FORMAT, "state": encode(state)})
    with atomic_path(path) as staged, staged.open("wb") as file:
        np.savez_compressed(file, monitor=np.frombuffer(text.encode(), np.uint8), **arrays)


def read(path: PathLike, classes: Sequence[type]) -> Any:
    """What `write` wrote, if its dataclasses are among `classes`."""
    if not exists(path):
        raise FileNotFoundError(f"Expected a saved monitor at '{path}', but there is no such file.")
    by_name = {one.__name__: one for one in classes}

    def decode(value: Any) -> Any:
        if not isinstance(value, dict):
            return list(map(decode, value)) if isinstance(value, list) else value
        if "array" in value:
            return arrays[value["array"]]
        fields = {key: decode(one) for key, one in value["fields"].items()}
        return by_name[value["class"]](**fields) if "class" in value else fields

    try:
        with tempfile.TemporaryDirectory() as scratch:
            tf.io.gfile.copy(os.fspath(path), os.path.join(scratch, "monitor"))  # It may be in a bucket.
            with open_npz(Path(scratch, "monitor")) as archive:
                arrays = archive.read(archive.names)
        stored = json.loads(arrays["monitor"].tobytes())
        state = decode(stored["state"]) if stored["format"] == _FORMAT else None
    except (ValueError, LookupError, TypeError, RecursionError, tf.errors.OpError) as error:
        raise ValueError(
            f"Expected a file from `Monitor.save`; '{path}' is another, or is damaged."
        ) from error
    if state is None:
        raise ValueError(f"'{path}' was saved by a newer version. Upgrade bayesian_layers to load it.")
    return state
