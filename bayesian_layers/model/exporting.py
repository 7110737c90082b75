"""What `BayesianModel.export` does: checks the request, writes the format, and measures the file."""

import dataclasses
import importlib
import os
from collections.abc import Mapping
from types import ModuleType
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from bayesian_layers._compat.private import layers_of
from bayesian_layers._draws.sampling import trial_draw
from bayesian_layers._files import atomic_path, exists, names_in
from bayesian_layers._inputs.batch import unpack
from bayesian_layers._inputs.reader import Reader
from bayesian_layers._inputs.signature import zero_row
from bayesian_layers._inputs.sources import Data
from bayesian_layers.export import NotPortable, Servable
from bayesian_layers.export.cpu_operations import without_cudnn
from bayesian_layers.export.frozen_graph import FrozenGraph, freeze, warn_if_large
from bayesian_layers.export.saved_model import require_free, write_saved_model
from bayesian_layers.layers.base import FeatureLayer
from bayesian_layers.layers.deep_ensemble import networks_of
from bayesian_layers.metrics import (
    ExpectedCalibrationError,
    NegativeLogLikelihood,
    RegressionCalibrationError,
)
from bayesian_layers.model import preconditions
from bayesian_layers.model.outputs import output_key
from bayesian_layers.model.predictor import Predictor, Request

SAVED_MODEL = "tf_saved_model"
QUANTIZATIONS = {SAVED_MODEL: (None,), "litert": (None, "int8", "float16"), "onnx": (None,)}
TOLERANCE = 1e-4  # Within it, a file answers as the model does.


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
    """One call of `BayesianModel.export`, whose arguments these are."""

    model: Any
    reader: Reader
    predictor: Predictor
    format: str
    quantize: str | None
    validation_data: Any
    preprocessors: Mapping[str, Any] | None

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
        if self.validation_data is not None and self.format == SAVED_MODEL:
            raise ValueError("Expected no `validation_data` for a SavedModel, which runs the model itself.")

    def write(self, path: str | os.PathLike[str], input_signature: Any, overwrite: bool) -> Any:
        if self.format == SAVED_MODEL:
            require_free(path, overwrite)
            servable = self._servable(self._checked_spec(input_signature), "summary")
            return write_saved_model(self.model, path, servable, self._signatures(servable.spec))
        if exists(path) and not (overwrite and names_in(path) is None):
            raise FileExistsError(f"'{path}' exists. Choose another path; `overwrite=True` replaces a file.")
        try:
            content, report = self._converted(converter_for(self.format), input_signature)
        except NotPortable as reason:
            raise NotPortable(
                f"The model cannot be exported as '{self.format}'. {reason} A SavedModel holds any model."
            ) from reason.__cause__
        with atomic_path(path) as staged:
            staged.write_bytes(content)
        return report

    def _signatures(self, spec: Any) -> dict[str, Any]:
        """Those asked for, and those of a backbone that the network's one input is made for."""
        offered: dict[str, Any] = {}
        for front in layers_of(self.model.network, FeatureLayer):
            own = front.new_input()
            if isinstance(spec, tf.TensorSpec) and (spec.shape.as_list(), spec.dtype) == (
                [*own.shape],
                own.dtype,
            ):
                offered |= front.serving_signatures()
        return offered | dict(self.preprocessors or {})

    def _checked_spec(self, input_signature: Any) -> Any:
        spec = self.reader.signature.serving_specs(input_signature)
        row = tf.nest.map_structure(zero_row, spec)
        if _can_try(networks_of(self.model.network)[0], row):
            self.model._build_from(row)
        preconditions.require_finite_weights(self.model)
        self.model._require_fitted(self.model.stages, seed=self.model.seed or 0)
        return spec

    def _servable(self, spec: Any, result: str) -> Servable:
        with without_cudnn(self.model.network):
            return self.predictor.servable(spec, self._request(result), self.model.seed or 0)

    def _request(self, result: str) -> Request:
        return self.model._request(result)._replace(jit_compile=False)

    def _converted(self, converter: ModuleType, input_signature: Any) -> tuple[bytes, Any]:
        given = (
            tuple(self.validation_data) if isinstance(self.validation_data, list) else self.validation_data
        )
        data = None if given is None else self.reader.read(*unpack(given)[:3]).rereadable()
        if data is not None and data.may_be_endless():
            raise ValueError("Expected `validation_data` that ends. Remove `repeat()`.")
        spec = self._checked_spec(input_signature)
        if tf.float64 in converter.RUNTIME.missing_dtypes:
            self._require_no_origins()
        frozen = freeze(self._servable(spec, "summary"), converter.RUNTIME)
        if frozen.drops_float64 and data is None:
            raise NotPortable(
                "It computes in float64, which this format lacks. Pass `validation_data`, to check that "
                "float32 is enough, or use format='onnx'."
            )
        warn_if_large(frozen, sum(weight.numpy().nbytes for weight in self.model.weights))
        content = converter.convert(frozen, self.quantize)
        if data is None:
            return content, None
        difference = self._largest_difference(_load_as_function(converter, frozen, content), data)
        if frozen.drops_float64 and not self.quantize and not difference <= TOLERANCE:
            raise NotPortable(
                f"It computes in float64, which this format lacks, and in float32 its answers move by "
                f"{difference:.1g}. Use format='onnx', a `RandomFeatureGaussianProcess`, or "
                "`bl.inference.distill`."
            )
        report = {"bytes": len(content), "largest_difference": difference}
        return content, report | self._scores(converter, spec, data)

    def _require_no_origins(self) -> None:
        likelihoods = tf.nest.flatten(self.model.likelihood)
        for what, has_origin in (
            ("inputs", self.reader.signature.origins),
            ("targets", any(likelihood.has_origin for likelihood in likelihoods)),
        ):
            if has_origin:
                raise NotPortable(
                    f"Its {what} vary too little for their size to be held in float32, and this format has "
                    "no float64. Use format='onnx', or subtract an offset, such as the earliest time, before "
                    "training."
                )

    def _as_requested(self, x: Any) -> list[Any]:
        """A checked batch's inputs in the user's own units, as a file takes them."""
        parts = tf.nest.flatten(x)
        for place, (origin, scale) in self.reader.signature.origins.items():
            parts[place] = tf.cast(parts[place], tf.float64) * scale + origin
        return parts

    def _own(self, result: str, x: Any) -> Any:
        seed = tf.constant(self.model.seed or 0, tf.int64)
        return self.predictor.answer(self._request(result), x, seed)

    def _largest_difference(self, exported: Any, data: Data) -> float:
        """In any output of floats; for one that exceeds 1, as a share of its largest value."""
        differences = []
        for batch in data.batches(None):
            found = exported(self._as_requested(batch.x))
            for key, own in self._own("summary", batch.x).items():
                if own.dtype.is_floating:
                    finite = np.asarray(own)[np.isfinite(own)]
                    if own.dtype == tf.float64 and finite.size:  # Its origin is no part of its size.
                        finite = finite - finite.mean()
                    size = np.max(np.abs(finite), initial=1)
                    gaps = np.subtract(found[key], own, out=np.zeros(own.shape), where=found[key] != own)
                    differences.append(np.abs(gaps).max() / size)
        return float(np.max(differences))

    def _scores(self, converter: ModuleType, spec: Any, data: Data) -> dict[str, float]:
        """The NLL and calibration error, before and after.

        A summary gives no density, so the same network is converted again, to return its draws.
        """
        servable = self._servable(spec, "draws")
        numbered = servable._replace(serve=lambda *arguments: _numbered(servable.serve(*arguments)))
        frozen = freeze(numbered, converter.RUNTIME)
        exported = _load_as_function(converter, frozen, converter.convert(frozen, self.quantize))
        scores: dict[str, keras.Metric] = {}
        for batch in data.batches(None):
            own, found = self._own("draws", batch.x), exported(self._as_requested(batch.x))
            parts = [found.get(f"part_{place}") for place in range(len(tf.nest.flatten(own)))]
            theirs = tf.nest.pack_sequence_as(own, [p if p is None else tf.constant(p) for p in parts])
            for prefix, drawn in ("", own), ("exported_", theirs):
                for name, predictive in self.predictor.predictives(drawn).items():
                    rows = batch.for_output(name)
                    for label, kind in _metrics_for(predictive.likelihood).items():
                        key = output_key(name, prefix + label)
                        scores[key] = scores.get(key) or kind()
                        scores[key].update_state(rows.y, predictive, rows.masked_weight(predictive.mask))
        return {key: float(metric.result()) for key, metric in scores.items()}


def _can_try(network: keras.Layer, row: Any) -> bool:
    """A built network may be right to reject zeros: they are no JPEG, or too short for its kernels."""
    try:
        trial_draw(network, row)
    except (ValueError, tf.errors.OpError):
        return not network.built
    return True


def _metrics_for(likelihood: Any) -> dict[str, Any]:
    is_classes = likelihood.is_classification
    calibration = ExpectedCalibrationError if is_classes else RegressionCalibrationError
    return {"nll": NegativeLogLikelihood, "ece": calibration}


def _numbered(drawn: Any) -> dict[str, tf.Tensor]:
    return {f"part_{place}": part for place, part in enumerate(tf.nest.flatten(drawn)) if part is not None}


def _load_as_function(converter: ModuleType, frozen: FrozenGraph, content: bytes) -> Any:
    """The file's answer to a batch of the network's inputs, in the format's own runtime."""
    run = converter.load(content)

    def answer(x: Any) -> dict[str, np.ndarray]:
        parts = zip(frozen.names, frozen.specs, tf.nest.flatten(x), strict=True)
        return run({name: tf.cast(part, spec.dtype).numpy() for name, spec, part in parts})

    return answer
