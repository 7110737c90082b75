"""What `BayesianModel.export` does: checks the request, writes the format, and checks the file."""

import contextlib
import dataclasses
import functools
import importlib
import os
import warnings
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from types import ModuleType
from typing import Any

import keras
import tensorflow as tf

from bayesian_layers._compat.private import layers_of
from bayesian_layers._compat.replicas import only_cpus
from bayesian_layers._draws.sampling import trial_draw
from bayesian_layers._files import atomic_path, exists, names_in
from bayesian_layers._inputs.batch import unpack
from bayesian_layers._inputs.reader import Reader
from bayesian_layers._inputs.signature import zero_row
from bayesian_layers._inputs.sources import Data
from bayesian_layers._progress import progress
from bayesian_layers.export import NotPortable, Servable, saved_model
from bayesian_layers.export.comparison import ROUNDED, SAME_ARITHMETIC
from bayesian_layers.export.cpu_operations import without_cudnn
from bayesian_layers.export.frozen_graph import FrozenGraph, freeze, warn_if_large
from bayesian_layers.layers.deep_ensemble import networks_of
from bayesian_layers.model import preconditions
from bayesian_layers.model.endpoints import COLUMNS, ColumnsEndpoint, Endpoint
from bayesian_layers.model.example_inputs import plain_inputs
from bayesian_layers.model.export_check import ExportCheck, Run, numbered
from bayesian_layers.model.named_outputs import own_level
from bayesian_layers.model.predictor import Predictor

SAVED_MODEL = "tf_saved_model"
QUANTIZATIONS = {SAVED_MODEL: (None,), "litert": (None, "int8", "float16"), "onnx": (None,)}
TOLERANCE = 1e-4  # Within it, float32 stands in for float64.
_NO_ROWS = "It answers none of the rows that were made up to check the file. Pass some as `validation_data`."


def converter_for(format: str) -> ModuleType:
    """The module of a format that needs an extra of the same name."""
    try:
        return importlib.import_module(f"bayesian_layers.export.{format}")
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f"The format '{format}' needs `pip install 'bayesian-layers[{format}]'`: {error}."
        ) from error


@dataclasses.dataclass
class Export:
    """One call of `BayesianModel.export`, whose arguments these are; or of an estimator's, `by_column`."""

    model: Any
    reader: Reader
    predictor: Predictor
    format: str
    quantize: str | None
    validation_data: Any
    preprocessors: Mapping[str, Any] | None
    by_column: bool = False
    level: float | None = None

    def __post_init__(self) -> None:
        if self.format not in QUANTIZATIONS:
            raise ValueError(f"Expected a format from {list(QUANTIZATIONS)}. Received: {self.format!r}")
        if self.quantize not in QUANTIZATIONS[self.format]:
            raise ValueError(
                "Expected `quantize` to be None, or 'int8' or 'float16' for the format 'litert'. "
                f"Received: {self.quantize!r} for {self.format!r}"
            )
        if self.preprocessors and self.format != SAVED_MODEL:
            raise ValueError(f"Expected no `preprocessors` for '{self.format}': only a SavedModel has them.")

    @progress("Exporting")
    def write(self, path: str | os.PathLike[str], input_signature: Any, overwrite: bool) -> Any:
        """Nothing appears at `path` until the file has answered as the model does."""
        if self.format == SAVED_MODEL:
            saved_model.require_free(path, overwrite)
        elif exists(path) and not (overwrite and names_in(path) is None):
            raise FileExistsError(f"'{path}' exists. Choose another path; `overwrite=True` replaces a file.")
        data = self._rows()
        spec = self._checked_spec(input_signature)
        try:
            with without_cudnn(self.model.network):  # The model's own answers in the check too.
                if self.format == SAVED_MODEL:
                    report = self._write_saved_model(path, spec, data)
                else:
                    report = self._write_converted(path, spec, data)
        except NotPortable as reason:
            other = "" if self.format == SAVED_MODEL else " A SavedModel holds any model."
            raise NotPortable(
                f"The model cannot be exported as '{self.format}'. {reason}{other}"
            ) from reason.__cause__
        return None if data is None else report

    def _rows(self) -> Data | None:
        if (given := self.validation_data) is None:
            return None
        is_parts = isinstance(given, list) and 1 < len(given) <= 3
        is_parts = is_parts and all(hasattr(p, "__len__") and not isinstance(p, str | bytes) for p in given)
        data = self.reader.read(*unpack(tuple(given) if is_parts else given)[:3], labelled=False).rereadable()
        if data.may_be_endless():
            raise ValueError("Expected `validation_data` that ends. Remove `repeat()`.")
        return data

    def _signatures(self, spec: Any) -> dict[str, Any]:
        """Those asked for, and those of a backbone that the network's one input is made for."""
        front = self.reader.signature.front
        fits = front and spec.shape.as_list() == [*front.new_input().shape]
        return (front.serving_signatures() if fits else {}) | dict(self.preprocessors or {})

    def _for_a_device(self, spec: Any) -> tuple[Any, Callable[[Any], Any]]:
        """The spec of a LiteRT or ONNX file, and what brings the model's inputs to it.

        Neither can resize photos of any size, so a backbone's file takes those of its own.
        """
        front = self.reader.signature.front
        if front and spec.dtype == tf.string:
            raise NotPortable(
                "Its tokenizer needs TensorFlow Text. `bl.models.bert` takes token ids, and fits."
            )
        if not hasattr(front, "fixed_shape") or spec.shape[1:].is_fully_defined():
            return spec, lambda parts: parts
        fixed = tf.TensorSpec([None, *front.fixed_shape], spec.dtype, spec.name)
        return fixed, lambda parts: {name: front.at_own_size(part).numpy() for name, part in parts.items()}

    def _has_columns(self) -> bool:
        """A table's SavedModel takes its columns by name in any case, if only as a second signature."""
        schema = self.model.schema
        is_offered = self.format == SAVED_MODEL and not {COLUMNS, saved_model.DEFAULT} & {
            *(self.preprocessors or ())
        }
        is_table = schema and schema.kind == "table" and not schema.target_origin  # A text has a column too.
        return self.by_column or bool(is_offered and is_table)

    def _own_level(self) -> float | None:
        return own_level(self.model, self.level) if self._has_columns() else None

    def _endpoints(self, spec: Any) -> dict[str, Endpoint]:
        options = (self.model, spec, self.format == SAVED_MODEL, self.format != "litert")
        if self.by_column:
            return {saved_model.DEFAULT: ColumnsEndpoint(*options)}
        own = Endpoint(*options, omits=("lower", "upper") if self._own_level() else ())
        return {saved_model.DEFAULT: own} | (
            {COLUMNS: ColumnsEndpoint(*options)} if self._has_columns() else {}
        )

    def _checked_spec(self, input_signature: Any) -> Any:
        spec = self.reader.signature.serving_specs(input_signature)
        row = tf.nest.map_structure(zero_row, spec)
        if _can_try(networks_of(self.model.network)[0], row):
            self.model._build_from(row)
        preconditions.require_finite_weights(self.model)
        self.model._require_fitted(self.model.stages, seed=self.model.seed or 0)
        return spec

    def _servable(self, spec: Any, result: str) -> Servable:
        request = self.model._request(result)._replace(jit_compile=False, level=self._own_level())
        return self.predictor.servable(spec, request, self.model.seed or 0)

    def _check(self, spec: Any, data: Data | None) -> ExportCheck:
        layers = layers_of(self.model.network, keras.Layer)
        is_half = any(layer.compute_dtype in ("float16", "bfloat16") for layer in layers)
        is_rounded = self.quantize or is_half or not only_cpus()
        return ExportCheck(self.model, spec, data, ROUNDED if is_rounded else SAME_ARITHMETIC)

    def _write_saved_model(self, path: Any, spec: Any, data: Data | None) -> dict[str, float]:
        servable, check = self._servable(spec, "summary"), self._check(spec, data)
        preprocessors = self._signatures(spec)
        endpoints = self._endpoints(spec)
        with atomic_path(path) as folder:
            inputs = saved_model.write(self.model, folder, servable, endpoints, preprocessors)
            with saved_model.loaded(folder) as run:
                for name, endpoint in endpoints.items():
                    level = None if endpoint.omits else self._own_level()
                    check.compare(endpoint.as_model(functools.partial(run, name)), level)
                if not check.rows:  # It is the model's own graph, so it may be written even so.
                    warnings.warn(
                        f"The export loads, but its answers are unchecked. {_NO_ROWS}", stacklevel=5
                    )
                for name, preprocessor in preprocessors.items():
                    behind = endpoints[saved_model.DEFAULT].as_model(functools.partial(run, name))
                    check.compare_behind(behind, inputs[name], preprocessor)
                report = check.verdict()
                saved_model.write_warmup(folder, run, inputs, plain_inputs)
            return {"bytes": sum(f.stat().st_size for f in Path(folder).rglob("*") if f.is_file())} | report

    def _write_converted(self, path: Any, spec: Any, data: Data | None) -> dict[str, float]:
        converter = converter_for(self.format)
        if tf.float64 in converter.RUNTIME.missing_dtypes:
            self._require_no_origins()
        spec, fitted = self._for_a_device(spec)

        def loaded(frozen: FrozenGraph, content: bytes) -> Any:
            run = _loaded(converter, frozen, content)
            return lambda parts: run(fitted(parts))

        (endpoint,) = self._endpoints(spec).values()
        frozen = freeze(endpoint.around(self._servable(spec, "summary")), converter.RUNTIME)
        if frozen.drops_float64 and data is None:
            raise NotPortable(
                "It computes in float64, which this format lacks. Pass `validation_data`, to check that "
                "float32 is enough, or use format='onnx'."
            )
        warn_if_large(frozen, sum(weight.numpy().nbytes for weight in self.model.weights))
        content, check = converter.convert(frozen, self.quantize), self._check(spec, data)
        with self._explained(frozen, data):
            check.compare(endpoint.as_model(loaded(frozen, content)), self._own_level())
            report = {"bytes": len(content)} | check.verdict()
            if frozen.drops_float64 and not self.quantize and not report["largest_difference"] <= TOLERANCE:
                raise NotPortable(f"The file's answers move by {report['largest_difference']:.1g}.")
        if not check.rows:
            raise NotPortable(_NO_ROWS)
        if data is not None and len(data.first) > 1:
            # A summary gives no density, so the same network is converted again, to return its draws.
            draws = self._servable(spec, "draws")
            frozen = freeze(draws._replace(serve=lambda *a: numbered(draws.serve(*a))), converter.RUNTIME)
            report |= check.scores(loaded(frozen, converter.convert(frozen, self.quantize)))
        with atomic_path(path) as staged:
            staged.write_bytes(content)
        return report

    @contextlib.contextmanager
    def _explained(self, frozen: FrozenGraph, data: Data | None) -> Iterator[None]:
        """Adds the likeliest cause and its fix to the refusal of a file that answers wrongly."""
        try:
            yield
        except NotPortable as reason:
            if frozen.drops_float64:
                fix = (
                    "The model computes in float64, which this format lacks. Use format='onnx', a "
                    "`RandomFeatureGaussianProcess`, or `bl.inference.distill`."
                )
            elif self.quantize:
                finer = "quantize='float16'" if self.quantize == "int8" else "no `quantize`"
                fix = f"Rounding its kernels costs too much: use {finer}, or standardise the inputs."
            else:
                fix = f"Try format='{'onnx' if self.format == 'litert' else 'litert'}'."
            if data is None:
                fix += " The rows were made up; to judge the file on real ones, pass `validation_data`."
            raise NotPortable(f"{reason} {fix}") from reason.__cause__

    def _require_no_origins(self) -> None:
        likelihoods = tf.nest.flatten(self.model.likelihood)
        for what, has_origin in (
            ("inputs", self.reader.signature.origins or (self.by_column and self.model.schema.origins)),
            ("targets", any(likelihood.has_origin for likelihood in likelihoods)),
        ):
            if has_origin:
                raise NotPortable(
                    f"Its {what} vary too little for their size to be held in float32, and this format has "
                    "no float64. Use format='onnx', or subtract an offset, such as the earliest time, before "
                    "training."
                )


def export_by_column(model: Any, format: str, quantize: str | None, rows: Any, level: float | None) -> Export:
    """An estimator's export, ready to `write`."""
    return Export(model, model._reader, model._predictor, format, quantize, rows, None, True, level)


def _can_try(network: keras.Layer, row: Any) -> bool:
    """A built network may be right to reject zeros: they are no JPEG, or too short for its kernels."""
    try:
        trial_draw(network, row)
    except (ValueError, tf.errors.OpError):
        return not network.built
    return True


def _loaded(converter: ModuleType, frozen: FrozenGraph, content: bytes) -> Run:
    """The file in the format's own runtime. It takes as float32 the types that the format lacks."""
    run = converter.load(content)
    dtypes = {name: spec.dtype.as_numpy_dtype for name, spec in zip(frozen.names, frozen.specs, strict=True)}
    return lambda inputs: run({name: values.astype(dtypes[name]) for name, values in inputs.items()})
