"""What the regressor and the classifier share: reading a table, and training by a recipe."""

import contextlib
import dataclasses
import math
import random
import warnings
from collections.abc import Iterator
from typing import Any, ClassVar, Self

import numpy as np
from sklearn.base import BaseEstimator
from sklearn.utils import check_random_state
from sklearn.utils.validation import check_is_fitted, validate_data

from bayesian_layers._arguments import require_count, require_positive
from bayesian_layers.estimators.rows import training_rows
from bayesian_layers.model import BayesianModel
from bayesian_layers.predictive import Predictive
from bayesian_layers.recipes.data import TableData
from bayesian_layers.recipes.job import Job
from bayesian_layers.recipes.methods import RECIPES
from bayesian_layers.recipes.options import TrainingOptions
from bayesian_layers.recipes.splits import ArraySplit, count_rows, take_rows
from bayesian_layers.recipes.suitability import check_job
from bayesian_layers.recipes.training.finishing import without_optimizer
from bayesian_layers.recipes.training.plan import default_plan
from bayesian_layers.recipes.training.progress import Progress
from bayesian_layers.recipes.training.small_tables import for_small_table
from bayesian_layers.tabular.description import Features
from bayesian_layers.tabular.frames import describe_frame, read_frame
from bayesian_layers.tabular.moments import encoder_arguments

BATCH_SIZE = 2048
# A CPU rounds a short batch in another way, and scikit-learn wants a row's answer to the last bit.
_ROW_MULTIPLE = 16
_VALIDATION_SHARE, _MOST_VALIDATION_ROWS = 0.15, 10_000
_PATIENCE = 8
_QUIET_SECONDS = 20.0


class TableEstimator(BaseEstimator):
    """The base of `BayesianRegressor` and `BayesianClassifier`, which describe its arguments."""

    _task: ClassVar[str]

    def __init__(
        self,
        method: str = "auto",
        *,
        likelihood: Any = None,
        ensemble_size: int = 8,
        epochs: int | None = None,
        batch_size: int | None = None,
        learning_rate: float | None = None,
        random_state: Any = None,
        verbose: bool | str = "auto",
    ) -> None:
        self.method = method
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

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Trains on a table, and returns the estimator.

        Args:
            X: a pandas or Polars frame, or an array. It may hold numbers, categories, dates and missing
                values.
            y: the targets.
            sample_weight: multiplies each row's loss. Only the ratios between the weights matter.
        """
        self.__dict__.pop("model_", None)
        require_count(ensemble_size=self.ensemble_size, epochs=self.epochs, batch_size=self.batch_size)
        require_positive(learning_rate=self.learning_rate)
        if y is None:
            raise ValueError(f"{type(self).__name__} requires y to be passed, but the target y is None.")
        self.notes_: list[str] = []
        self._description, x = describe_frame(X, notes=self.notes_)
        validate_data(self, X, skip_check_array=True)
        rows = training_rows(x, self._encode_targets(y), sample_weight)
        statistics = encoder_arguments(self._description, rows.x, self.notes_.append)
        for note in self.notes_:
            warnings.warn(note, stacklevel=2)
        seed = int(check_random_state(self.random_state).randint(2**31 - 1))
        self.model_, choices = self._fit_rows(rows, statistics, seed)
        self.notes_ += choices
        return self

    def _encode_targets(self, y: Any) -> np.ndarray:
        """Checks the targets, learns what is needed to decode predictions, and returns the model's `y`."""
        raise NotImplementedError

    def _count_outputs(self, y: np.ndarray) -> int:
        raise NotImplementedError

    def _fit_rows(
        self, rows: ArraySplit, statistics: dict[str, Any], seed: int
    ) -> tuple[BayesianModel, list[str]]:
        """A model of these rows by the chosen recipe, and what the recipe said. It changes no attribute."""
        recipe = RECIPES.get(self.method)
        train, validation = (rows, rows) if recipe.holds_out_rows else self._split(rows, seed)
        outputs = self._count_outputs(rows.y)
        data = TableData(
            train=train, validation=validation, task=self._task, num_outputs=outputs, statistics=statistics
        )
        names = ("likelihood", "ensemble_size", "epochs", "batch_size", "learning_rate")
        options = TrainingOptions(**{name: getattr(self, name) for name in names})
        plan = dataclasses.replace(default_plan(options, train.rows, task=self._task), patience=_PATIENCE)
        if not recipe.holds_out_rows:  # Such a recipe chooses its own regularisation.
            plan = for_small_table(plan, options, data)
        quiet = _QUIET_SECONDS if self.verbose == "auto" else 0.0 if self.verbose else math.inf
        progress = Progress(self.method, quiet)
        job = Job(method=self.method, problem=data, settings=options, plan=plan, seed=seed, progress=progress)
        check_job(job)
        with progress, _keeping_global_generators():
            job.reseed()
            model = without_optimizer(recipe.train(job))
        if job.notes and progress.is_shown:
            print(*job.notes, sep="\n")
        return model, job.notes

    def _split(self, rows: ArraySplit, seed: int) -> list[ArraySplit]:
        if rows.rows < 2:
            raise ValueError("Expected at least 2 rows, to hold one out for validation; got 1 sample.")
        count = min(math.ceil(_VALIDATION_SHARE * rows.rows), _MOST_VALIDATION_ROWS)
        return rows.partition([count], seed, stratify=self._task == "classification")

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
        notes: list[str] = []
        x = read_frame(X, self._description, notes=notes)
        for note in notes:
            warnings.warn(note, stacklevel=3)
        return x

    def predictive(self, X: Any) -> Predictive:
        """Returns the whole `Predictive` of each row, with its draws and its epistemic variance.

        Args:
            X: new rows, with the columns of the training table.
        """
        x = self.model_inputs(X)
        return self.model_.predictive(x, batch_size=BATCH_SIZE)

    def _summary(self, X: Any) -> dict[str, np.ndarray]:
        x = self.model_inputs(X)
        rows = count_rows(x)
        filled = take_rows(x, np.arange(rows + -rows % _ROW_MULTIPLE) % rows)
        return {
            name: values[:rows] for name, values in self.model_.predict(filled, BATCH_SIZE, verbose=0).items()
        }


@contextlib.contextmanager
def _keeping_global_generators() -> Iterator[None]:
    """Keras is seeded through Python's and NumPy's global generators, which belong to the caller."""
    python_state, numpy_state = random.getstate(), np.random.get_state()
    try:
        yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
