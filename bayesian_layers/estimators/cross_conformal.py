"""Conformal intervals for tables too small to spare rows for calibration."""

from collections.abc import Iterator
from typing import Any, Self

import numpy as np
from sklearn.base import BaseEstimator, RegressorMixin, clone
from sklearn.model_selection import GroupKFold, KFold
from sklearn.utils import _safe_indexing, check_array, check_consistent_length, gen_batches
from sklearn.utils.validation import check_is_fitted, validate_data

from bayesian_layers._arguments import require_level
from bayesian_layers.calibration.conformal.nonconformity import within_support
from bayesian_layers.calibration.conformal.quantile import conformal_quantile, rows_needed
from bayesian_layers.data.from_frame import held_out_together
from bayesian_layers.data.roles import Roles
from bayesian_layers.estimators.regressor import BayesianRegressor
from bayesian_layers.likelihoods.support import Support

_CANDIDATES_AT_ONCE = 2**22


class CrossConformalRegressor(RegressorMixin, BaseEstimator):
    """Gives intervals with a coverage guarantee, without holding any rows out (CV+; Barber et al., 2021).

    ```python
    regressor = bl.estimators.CrossConformalRegressor(random_state=0).fit(frame, prices)
    lower, upper = regressor.predict_interval(new, level=0.9)
    ```

    A copy of the estimator is fitted without each fold, and scored on that fold. If new rows are exchangeable
    with the training rows, coverage is about `level` in practice, and about 2 · level - 1 at worst. Each
    target is covered separately. The interval needs all the copies, so there is no single `model_` to export.
    The folds of a `BayesianRegressor` keep together the rows that its own validation would: a row and its
    copies, and the rows of a group whose ID it does not read.

    Args:
        estimator: a regressor whose `predict` takes `return_std`. By default, a `BayesianRegressor`.
        folds: the number of folds, and so of copies to train.
        random_state: fixes the folds, and seeds the default estimator.

    Attributes:
        estimators_: the fitted copies.
    """

    def __init__(self, estimator: Any = None, *, folds: int = 5, random_state: Any = None) -> None:
        self.estimator = estimator
        self.folds = folds
        self.random_state = random_state

    def fit(self, X: Any, y: Any) -> Self:
        """Trains a copy of the estimator for each fold, and returns this object.

        Args:
            X: the table, in any form that the estimator takes.
            y: the targets.
        """
        y = check_array(y, ensure_2d=False, dtype=np.float64, input_name="y")
        check_consistent_length(X, y)
        template = (
            BayesianRegressor(random_state=self.random_state) if self.estimator is None else self.estimator
        )
        copies, scores = [], []
        for rows, held_out in self._folds(template, X, y):
            copies.append(clone(template).fit(_safe_indexing(X, rows), y[rows]))
            mean, deviation = copies[-1].predict(_safe_indexing(X, held_out), return_std=True)
            scores.append(np.abs(y[held_out] - mean) / deviation)
        self.estimators_, self._scores = copies, scores
        validate_data(self, X, skip_check_array=True)
        return self

    def _folds(self, template: Any, X: Any, y: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        options, together = {"shuffle": True, "random_state": self.random_state}, None
        if isinstance(template, BayesianRegressor):
            roles = Roles(template.groups, template.time, template.exposure)
            together = held_out_together(X, y.reshape(len(y), -1), roles)
        if together is None:
            return KFold(self.folds, **options).split(y)
        return GroupKFold(self.folds, **options).split(y, groups=together)

    def predict(self, X: Any) -> np.ndarray:
        """Returns the mean of the copies' predictions.

        Args:
            X: new rows, with the columns of the training table.
        """
        check_is_fitted(self)
        return np.mean([copy.predict(X) for copy in self.estimators_], 0)

    def predict_interval(self, X: Any, level: float = 0.9) -> tuple[np.ndarray, np.ndarray]:
        """Returns the CV+ interval of each row, as `(lower, upper)`.

        Args:
            X: new rows, with the columns of the training table.
            level: the coverage to aim for.
        """
        check_is_fitted(self)
        require_level(level=level)
        count = sum(map(len, self._scores))
        if not np.isfinite(rank := conformal_quantile(np.arange(count), level)):
            raise ValueError(f"Expected at least {rows_needed(level)} rows for level {level}; got {count}.")
        means, deviations = np.stack([copy.predict(X, return_std=True) for copy in self.estimators_], 1)
        fold = np.repeat(np.arange(len(self._scores)), list(map(len, self._scores)))
        scores, ends = np.concatenate(self._scores)[:, None], np.empty((2, *means.shape[1:]))
        for rows in gen_batches(means.shape[1], max(_CANDIDATES_AT_ONCE // scores.size, 1)):
            mean, reach = means[fold, rows], scores * deviations[fold, rows]
            for end, sign in zip(ends, (-1, 1), strict=True):
                end[rows] = sign * np.partition(sign * mean + reach, int(rank), 0)[int(rank)]
        model = getattr(self.estimators_[0], "model_", None)
        lower, upper = within_support(
            ends[0], ends[1], Support() if model is None else model.likelihood.support
        )
        return np.asarray(lower), np.asarray(upper)
