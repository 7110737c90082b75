"""What the regressor and the classifier share: they read a frame with `read_frame`, and call `train`."""

import dataclasses
import inspect
import math
import numbers
import os
import warnings
from typing import Any, Self

import numpy as np
from sklearn.base import BaseEstimator
from sklearn.utils import check_array, check_random_state
from sklearn.utils.validation import check_is_fitted, validate_data

from bayesian_layers._arguments import require_count, require_positive
from bayesian_layers._progress import progress
from bayesian_layers.calibration import fit_conformal
from bayesian_layers.data import ArrayRows, Schema, read_frame
from bayesian_layers.data.columns.frames import frame_inputs
from bayesian_layers.data.copies import by_inputs, repeated_inputs
from bayesian_layers.data.notes import without_cells
from bayesian_layers.data.roles import subjects_of
from bayesian_layers.data.rows import Features, count_rows, take_rows
from bayesian_layers.data.targets import numeric_targets
from bayesian_layers.model.access import central_interval
from bayesian_layers.model.exporting import export_by_column
from bayesian_layers.model.fronts import Front
from bayesian_layers.model.named_outputs import flattened, own_level, with_prediction
from bayesian_layers.predictive import Predictive, Stage
from bayesian_layers.training.options import TrainingOptions
from bayesian_layers.training.trainer import train
from bayesian_layers.training.update import update_table
from bayesian_layers.training.workspace import Workspace

BATCH_SIZE = 2048
# A CPU rounds a short batch in another way, and scikit-learn wants a row's answer to the last bit.
_ROW_MULTIPLE = 16
_QUIET_SECONDS = 10.0
_ROLES = ("groups", "time", "exposure")
_OPTIONS = ("likelihood", "ensemble_size", "epochs", "batch_size", "learning_rate")


class TableEstimator(BaseEstimator):
    """The base of `BayesianRegressor` and `BayesianClassifier`, which describe its arguments."""

    _grouped_by: str | None = None  # "ids" or "inputs", if no column held the groups of `fit`.

    def __init__(
        self,
        method: str = "auto",
        *,
        groups: Any = None,
        time: Any = None,
        likelihood: Any = None,
        ensemble_size: int = 8,
        epochs: int | None = None,
        batch_size: int | None = None,
        learning_rate: float | None = None,
        random_state: Any = None,
        verbose: bool | str = "auto",
    ) -> None:
        self.method = method
        self.groups = groups
        self.time = time
        self.likelihood = likelihood
        self.ensemble_size = ensemble_size
        self.epochs = epochs
        self.batch_size = batch_size
        self.learning_rate = learning_rate
        self.random_state = random_state
        self.verbose = verbose

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = tags.input_tags.string = True
        return tags

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "model_")

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Earlier versions kept the columns' description beside the model. It now belongs inside."""
        description = state.pop("_description", None)
        super().__setstate__(
            dict.fromkeys(set(_ROLES) & set(inspect.signature(type(self)).parameters)) | state
        )
        if description is not None and "model_" in state:
            names = tuple(map(str, state.get("classes_", ())))
            self.model_.schema = Schema(
                **{"kind": "table", "shape": (len(description.named("number", "date")),), "target": "y"}
                | {"task": "classification" if names else "regression", "class_names": names}
                | vars(description)
            )

    @property
    def _description(self) -> Schema:
        assert self.model_.schema is not None
        return self.model_.schema

    def _front(self) -> Front:
        check_is_fitted(self)
        classes = self.classes_ if self._description.task == "classification" else None
        return Front(self.model_, is_estimator=True, classes=classes)

    def fit(self, X: Any, y: Any, sample_weight: Any = None, *, groups: Any = None) -> Self:
        """Trains on a table, and returns the estimator.

        Args:
            X: a pandas or Polars frame, or an array. It may hold numbers, categories, dates and missing
                values.
            y: the targets.
            sample_weight: multiplies each row's loss. Only the ratios between the weights matter.
            groups: each row's person or thing, if no column of `X` holds it.
        """
        return self._fit(X, y, sample_weight, groups)

    def _fit(self, X: Any, y: Any, sample_weight: Any, groups: Any, **options_of_y: Any) -> Self:
        self.__dict__.pop("model_", None)
        require_count(ensemble_size=self.ensemble_size, epochs=self.epochs, batch_size=self.batch_size)
        require_positive(learning_rate=self.learning_rate)
        if y is None:
            raise ValueError(f"{type(self).__name__} requires y to be passed, but the target y is None.")
        targets, class_names = self._encode_targets(y, **options_of_y)
        weight = None if sample_weight is None else _checked_weights(sample_weight, len(targets))
        options = TrainingOptions(seed=self._seed(), **{name: getattr(self, name) for name in _OPTIONS})
        cautions: list[str] = []
        roles: dict[str, Any] = {name: getattr(self, name, None) for name in _ROLES}
        roles["groups"] = self.groups if groups is None else groups
        dataset = read_frame(
            X, targets, class_names=class_names, weight=weight, seed=options.seed, warnings=cautions, **roles
        )
        validate_data(self, X, skip_check_array=True)
        for sentence in cautions:
            warnings.warn(sentence, stacklevel=3)
        quiet = _QUIET_SECONDS if self.verbose == "auto" else 0.0 if self.verbose else math.inf
        trained = train(self.method, dataset, options, workspace=Workspace(quiet_seconds=quiet))
        names = () if class_names else tuple(getattr(y, "columns", ()))
        are_names = len({name for name in names if isinstance(name, str)}) == len(names) > 1
        trained.model.schema = dataclasses.replace(trained.dataset.schema, target_names=names * are_names)
        self.model_, self._grouped_by = trained.model, None
        if dataset.train.in_memory().subjects is not None and not dataset.schema.groups:
            self._grouped_by = "inputs" if roles["groups"] is None else "ids"
        self.notes_ = [
            *(without_cells(note, trained.dataset.schema) for note in dataset.notes),
            *trained.notes,
        ]
        return self

    @progress("Updating")
    def partial_fit(self, X: Any, y: Any, sample_weight: Any = None, *, groups: Any = None) -> Self:
        """Learns from new rows without the old ones, and returns the estimator. If unfitted, it calls `fit`.

        Some of the rows are held out, to calibrate again and to renew any guarantee. The columns and their
        categories stay those of the first fit. If it fails, the estimator is as it was.

        Args:
            X: at least 20 new rows, with the columns of the training table.
            y: their targets.
            sample_weight: as in `fit`.
            groups: as in `fit`.
        """
        if not self.__sklearn_is_fitted__():
            return self._fit(X, y, sample_weight, groups)
        x, front, schema = self.model_inputs(X), self._front(), self._description
        if y is None or len(targets := front.targets(y)) != count_rows(x):
            raise ValueError(f"Expected a target for each of {count_rows(x)} rows; got {np.shape(y)}.")
        if schema.task != "classification":
            targets = check_array(targets.reshape(len(targets), -1), input_name="y")
            targets = numeric_targets(targets)
        weight = (
            np.ones(len(targets)) if sample_weight is None else _checked_weights(sample_weight, len(targets))
        )
        if groups is None and self._grouped_by == "ids":
            raise ValueError(
                "Expected `groups=` with an ID for each new row, since the first fit had them. Without them "
                "one group's rows would both train and calibrate, and the estimator would be too sure."
            )
        ids = front.column(X, schema.groups if groups is None else groups)
        if ids is not None and ids.shape != weight.shape:
            raise ValueError(f"Expected `groups` for each of {len(weight)} rows; got the shape {ids.shape}.")
        rows = ArrayRows(x, targets, weight, subjects=None if ids is None else subjects_of(ids))
        if ids is None and self.groups is None:
            rows.subjects = by_inputs(rows) if self._grouped_by == "inputs" else repeated_inputs(rows)
        self.notes_ = [
            *self.notes_,
            *update_table(self.model_, rows.take(np.flatnonzero(weight)), seed=self._seed()),
        ]
        return self

    def _encode_targets(self, y: Any) -> tuple[np.ndarray, list[str]]:
        """Checks the targets, and returns them and the classes' names as `read_frame` takes them."""
        raise NotImplementedError

    def _seed(self) -> int:
        """A whole number is the seed itself, as the command's `--seed` is."""
        if isinstance(self.random_state, numbers.Integral) and 0 <= int(self.random_state) < 2**31:
            return int(self.random_state)
        return int(check_random_state(self.random_state).randint(2**31 - 1))

    def model_inputs(self, X: Any) -> Features:
        """Converts a table to the inputs that `model_` and its exports take.

        Args:
            X: new rows. A frame's columns are found by name.

        Returns:
            The numbers as float32, with dates in days since 1970 and NaN for missing values. If there are
            categories, a dict of those `"numbers"` and the `"categories"` as strings.
        """
        check_is_fitted(self)
        if not hasattr(X, "columns") and len(getattr(X, "shape", ())) == 2:
            validate_data(self, X, skip_check_array=True, reset=False)
        return frame_inputs(X, self._description)

    def predictive(self, X: Any) -> Predictive:
        """Returns the whole `Predictive` of each row, with its draws and its epistemic variance.

        Args:
            X: new rows, with the columns of the training table.
        """
        x = self.model_inputs(X)
        predictive = self.model_.predictive(x, batch_size=BATCH_SIZE)
        predictive.classes = self._front().classes
        return predictive

    def predict_outputs(self, X: Any) -> dict[str, np.ndarray]:
        """Returns all that `export` serves, as a dict of arrays: flags and the outputs of stages too.

        Args:
            X: new rows, with the columns of the training table.
        """
        x = self.model_inputs(X)
        outputs = self._summary(x)
        if level := own_level(self.model_, None):
            outputs["lower"], outputs["upper"] = self._interval(x, level)
        outputs = {key: np.asarray(values) for key, values in with_prediction(self.model_, outputs).items()}
        return flattened({key: _decoded(v) for key, v in outputs.items()})

    def calibrate(self, X: Any, y: Any, *, level: float = 0.9, **options: Any) -> Self:
        """Adds a coverage guarantee by split conformal prediction, and returns the estimator.

        `predict_interval` or `predict_set` then follows it, and so does the export.

        Args:
            X: rows that the estimator was not fitted on, and that are like those to come.
            y: their targets.
            level: the share of new rows whose interval or set is to hold the target.
            **options: as for `bl.calibration.fit_conformal`. With `by="town"` it holds within each town.
        """
        fit_conformal(self, X, y, level=level, **options)
        return self

    def export(
        self,
        filepath: str | os.PathLike[str],
        format: str = "tf_saved_model",
        *,
        level: float | None = None,
        overwrite: bool = False,
        quantize: str | None = None,
        validation_data: Any = None,
    ) -> dict[str, float] | None:
        """Writes a file that takes each column by name, and returns what `predict_outputs` does.

        Each input is `[rows]`: float32 for numbers, with NaN for a gap; text for categories and ISO dates,
        with `""` for a gap. In LiteRT and ONNX a date is the days since 1970. Numbers that float32 would
        merge are float64.

        Args:
            filepath: a file; for a SavedModel a folder, which TF Serving expects as `BASE/VERSION`.
            format: `"tf_saved_model"`; or `"litert"` or `"onnx"`, which need the extra of that name.
            level: of a regressor's `lower` and `upper`, as in `predict_interval`.
            overwrite: whether an earlier export at `filepath` may be replaced.
            quantize: `"int8"` or `"float16"`, for smaller weights in LiteRT.
            validation_data: `X` or `(X, y)`, on which to compare the file with the estimator.

        Returns:
            What `BayesianModel.export` does.
        """
        front = self._front()
        export = export_by_column(front.model, format, quantize, front.rows(validation_data), level)
        return export.write(filepath, None, overwrite)

    def attach(self, stage: Stage) -> None:
        """Adds a recalibration or a decision rule, as `BayesianModel.attach` does.

        Args:
            stage: an object from `bl.calibration` or `bl.decisions`.
        """
        self._front().model.attach(stage)

    def detach(self, kind: type[Stage] | None = None) -> None:
        """Removes the guarantee and the decision rules. Recalibrations stay, since `fit` makes one itself.

        Args:
            kind: remove the stages of this class instead, such as `bl.decisions.LeastCost`.
        """
        model = self._front().model
        for each in [kind] if kind else [type(stage) for stage in model.stages if not stage.adjusts]:
            model.detach(each)

    def _interval(self, x: Features, level: float) -> tuple[np.ndarray, np.ndarray]:
        return central_interval(self.model_, x, level, BATCH_SIZE)

    def _summary(self, x: Features) -> dict[str, np.ndarray]:
        rows = count_rows(x)
        filled = take_rows(x, np.arange(rows + -rows % _ROW_MULTIPLE) % rows)
        return {name: values[:rows] for name, values in self.model_.predict(filled, BATCH_SIZE).items()}


def _decoded(values: np.ndarray) -> np.ndarray:
    return np.frompyfunc(bytes.decode, 1, 1)(values) if values.dtype == object else values


def _checked_weights(sample_weight: Any, rows: int) -> np.ndarray:
    weight = check_array(sample_weight, ensure_2d=False, dtype=np.float64, input_name="sample_weight")
    if weight.shape != (rows,):
        raise ValueError(f"Expected a sample_weight for each of {rows} rows; got the shape {weight.shape}.")
    if (weight < 0).any() or not weight.any():
        raise ValueError("Expected sample weights that are not negative, and not all zero.")
    return weight
