"""Opens an export of any format, and runs it on the rows that a model would take."""

import dataclasses
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

from bayesian_layers._inputs.batch import JoinedArrays, pieces
from bayesian_layers._inputs.signature import to_array
from bayesian_layers._inputs.sources import BATCH_SIZE
from bayesian_layers.data.columns.column import Column
from bayesian_layers.data.columns.frames import frame_inputs, new_table
from bayesian_layers.data.columns.hints import Hints
from bayesian_layers.data.columns.notation import Notation
from bayesian_layers.data.columns.reading import TableReader
from bayesian_layers.data.schema import FILE_NAME, Schema
from bayesian_layers.export.saved_model import input_specs
from bayesian_layers.model.exporting import converter_for

Arrays = dict[str, np.ndarray]


@dataclasses.dataclass(frozen=True)
class _Signature:
    specs: Mapping[str, tf.TensorSpec]
    run: Callable[[Arrays], Mapping[str, Any]]


@dataclasses.dataclass(frozen=True)
class Exported:
    """An export.

    Attributes:
        signatures: the default one comes first.
        schema: that of its method's folder, if the `bayesian-layers` command made it.
    """

    signatures: list[_Signature]
    schema: Schema | None

    def predict(self, x: Any, batch_size: int | None = None) -> Arrays:
        signature, inputs = self._request(x)
        if len(lengths := {len(part) for part in inputs.values()}) > 1 or 0 in lengths:
            raise ValueError(f"Expected inputs with one number of rows, above zero; got {sorted(lengths)}.")
        found = JoinedArrays()
        for batch in pieces(inputs, batch_size or BATCH_SIZE):
            try:
                answers = signature.run(batch)
            except tf.errors.InvalidArgumentError as error:
                raise ValueError(f"The export refused these rows: {error.message}") from error
            # Text is of another width in each batch.
            found.add(
                {
                    k: a.astype(object) if (a := np.asarray(v)).dtype.kind in "SU" else a
                    for k, v in answers.items()
                }
            )
        return found.arrays()

    def _request(self, x: Any) -> tuple[_Signature, Arrays]:
        is_packed = any(set(one.specs) <= {"x", "numbers", "categories"} for one in self.signatures)
        if is_packed and hasattr(x, "columns") and self.schema and self.schema.columns:
            x = frame_inputs(x, self.schema)
        refusals = []
        for signature in self.signatures:
            try:
                given = _by_name(x, signature.specs)
                return signature, {name: _conformed(given[name], s) for name, s in signature.specs.items()}
            except ValueError as refusal:
                refusals.append(refusal)
        raise refusals[0]


def open_export(path: Path) -> Exported | None:
    """None if there is no export at `path`. A folder of TF Serving's versions stands for the latest."""
    if path.is_dir():
        versions = sorted((one for one in path.iterdir() if one.name.isdecimal()), key=lambda p: int(p.name))
        path = next((one for one in (path, *versions[-1:]) if (one / "saved_model.pb").is_file()), path)
        signatures = _of_saved_model(path) if (path / "saved_model.pb").is_file() else []
    else:
        with path.open("rb") as file:
            start = file.read(8)
        reader = _of_litert if start[4:] == b"TFL3" else _of_onnx if start[:1] == b"\x08" else None
        signatures = [reader(path.read_bytes())] if reader else []
    if not signatures:
        return None
    home = path.parent.parent if path.parent.name == "serving" else path.parent
    is_of_run = (home / FILE_NAME).is_file() and (home.parent / "run.json").is_file()
    return Exported(signatures, Schema.load(home) if is_of_run else None)


def _of_saved_model(folder: Path) -> list[_Signature]:
    loaded, inputs = tf.saved_model.load(str(folder)), input_specs(folder)

    def signature(name: str) -> _Signature:
        specs = dict(sorted(inputs[name].items()))
        return _Signature(specs, lambda x: loaded.signatures[name](**tf.nest.map_structure(tf.constant, x)))

    return [signature(name) for name in sorted(loaded.signatures, key=lambda n: n != "serving_default")]


def _of_litert(content: bytes) -> _Signature:
    module = converter_for("litert")
    details = module.Interpreter(model_content=content).get_signature_runner().get_input_details()
    specs = {
        name: tf.TensorSpec([None if size < 0 else size for size in one["shape_signature"]], one["dtype"])
        for name, one in details.items()
    }
    return _Signature(specs, module.load(content))


def _of_onnx(content: bytes) -> _Signature:
    module, specs = converter_for("onnx"), {}
    for one in module.onnx.load_from_string(content).graph.input:
        kind = one.type.tensor_type
        dtype = module.onnx.helper.tensor_dtype_to_np_dtype(kind.elem_type)
        specs[one.name] = tf.TensorSpec([size.dim_value or None for size in kind.shape.dim], dtype)
    return _Signature(specs, module.load(content))


def _by_name(x: Any, specs: Mapping[str, tf.TensorSpec]) -> Mapping[str, Any]:
    takes_columns = all(len(spec.shape) == 1 for spec in specs.values())
    if hasattr(x, "columns") and (takes_columns or len(specs) > 1):
        return _of_columns(x, specs)
    if isinstance(x, Mapping) and set(specs) <= set(x):
        return x
    if len(specs) == 1 and not isinstance(x, Mapping):
        return dict.fromkeys(specs, x)
    if takes_columns and np.ndim(x) == 2:  # An estimator that was fitted on an array calls them x0, x1...
        return _of_columns(x, specs)
    given = list(x) if isinstance(x, Mapping) else type(x).__name__
    raise ValueError(f"Expected the export's inputs by name, {sorted(specs)}; got {given}.")


def _of_columns(frame: Any, specs: Mapping[str, tf.TensorSpec]) -> Arrays:
    table, found = new_table(frame, None), {}
    reader = TableReader(table, Hints(note=lambda _: None))
    for name, spec in specs.items():
        own = table.find(name, "an input of the export")
        if spec.dtype == tf.string:
            found[name] = table.strings(own)
        elif (column := Column(table, own)).cast_numbers is None and column.cast_dates is not None:
            found[name] = column.cast_dates
        else:
            found[name] = reader.numbers(own, Notation())
    return found


def _conformed(values: Any, spec: tf.TensorSpec) -> np.ndarray:
    array = to_array(values)
    array = array[..., None] if array.ndim == len(spec.shape) - 1 and spec.shape[-1] == 1 else array
    is_text = array.dtype.kind in "OSU"
    if is_text != (spec.dtype == tf.string) or not spec.shape.is_compatible_with(array.shape):
        raise ValueError(
            f"Expected the export's input of shape {spec.shape} and type {spec.dtype.name}; "
            f"got {array.shape} and {array.dtype}."
        )
    if is_text:
        return np.frompyfunc(tf.compat.as_bytes, 1, 1)(array)
    return array.astype(spec.dtype.as_numpy_dtype, copy=False)
