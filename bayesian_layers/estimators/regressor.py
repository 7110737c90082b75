"""The estimator for numeric targets."""

from typing import Any

import numpy as np
from sklearn.base import RegressorMixin
from sklearn.utils import check_array

from bayesian_layers import likelihoods
from bayesian_layers.estimators.base import BATCH_SIZE, TableEstimator
from bayesian_layers.tabular.precision import origin

_LARGEST_TARGET = 1e17  # A variance is a square, which must fit in 32 bits.


class BayesianRegressor(RegressorMixin, TableEstimator):
    """Predicts one or several numbers from a raw table, with calibrated intervals.

    ```python
    regressor = bl.estimators.BayesianRegressor(random_state=0).fit(frame, prices)
    lower, upper = regressor.predict_interval(new, level=0.9)
    ```

    The arguments and attributes are those of `TableEstimator`.
    """

    _task = "regression"

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = True
        return tags

    def _encode_targets(self, y: Any) -> np.ndarray:
        y = check_array(y, ensure_2d=False, dtype=np.float64, input_name="y")
        if np.abs(y).max() > _LARGEST_TARGET:
            raise ValueError(
                f"Expected targets below {_LARGEST_TARGET:g}; got {np.abs(y).max():g}. Rescale y."
            )
        self._target_shape, y = y.shape[1:], y.reshape(len(y), -1)
        can_shift = likelihoods.get(self.likelihood or "gaussian").support.is_real_line
        self._origins = np.array([origin(column) if can_shift else 0.0 for column in y.T])
        if self._origins.any():
            self.notes_.append(
                f"y varies too little for 32-bit floats, so {self._origins.tolist()} is subtracted "
                "from it. `predict` and `predict_interval` add that back; `predictive` and `model_` do not."
            )
        return (y - self._origins).astype(np.float32)

    def _count_outputs(self, y: np.ndarray) -> int:
        return y.shape[1]

    def _shaped(self, values: np.ndarray) -> np.ndarray:
        return values.astype(np.float64).reshape(-1, *self._target_shape)

    def _decoded(self, values: np.ndarray) -> np.ndarray:
        return self._shaped(values + self._origins)

    def predict(self, X: Any, return_std: bool = False) -> Any:
        """The predictive mean, in the shape of `y`; with `return_std`, also its standard deviation.

        The deviation is that of a new observation: it holds the noise as well as the model's own doubt.
        """
        summary = self._summary(X)
        mean = self._decoded(summary["mean"])
        return (mean, self._shaped(np.sqrt(summary["variance"]))) if return_std else mean

    def predict_interval(self, X: Any, level: float = 0.9) -> tuple[np.ndarray, np.ndarray]:
        """The central `(lower, upper)` interval that holds each row's target with probability `level`."""
        x = self.model_inputs(X)
        batches = [part.interval(level) for part in self.model_.iter_predictive(x, batch_size=BATCH_SIZE)]
        lower, upper = (self._decoded(np.concatenate(ends)) for ends in zip(*batches, strict=True))
        return lower, upper
