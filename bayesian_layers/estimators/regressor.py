"""The estimator for numeric targets."""

import warnings
from typing import Any

import numpy as np
from sklearn.base import RegressorMixin
from sklearn.utils import check_array

from bayesian_layers import likelihoods
from bayesian_layers.data.columns.precision import origin
from bayesian_layers.estimators.base import BATCH_SIZE, TableEstimator

_LARGEST_TARGET = 1e17  # A variance is a square, which must fit in 32 bits.


class BayesianRegressor(RegressorMixin, TableEstimator):
    """Predicts one or several numbers from a raw table, with calibrated intervals.

    ```python
    regressor = bl.estimators.BayesianRegressor(random_state=0).fit(frame, prices)
    mean, deviation = regressor.predict(new, return_std=True)
    lower, upper = regressor.predict_interval(new, level=0.9)
    ```

    Args:
        method: `"auto"`, or another of the command's methods, such as `"tabm"`, `"ensemble"` or `"gp"`.
        likelihood: a name such as `"negative-binomial"`, or an object from `bl.likelihoods`. It is scaled to
            the targets for you. By default `"auto"` chooses one, and other methods use a Gaussian.
        ensemble_size: the number of members, for `tabm`, `ensemble`, `batch-ensemble` and `rank1`.
        epochs: the number of passes over the rows. By default it is chosen from their number.
        batch_size: the rows in each training step. By default it is chosen from their number.
        learning_rate: by default it is chosen from the number of rows.
        random_state: fixes the validation rows, the initial weights and the order of the rows.
        verbose: whether to print progress and what was chosen. By default, only for a fit of over 20 seconds.

    Attributes:
        model_: the `BayesianModel`, with the encoding inside. It takes what `model_inputs` returns.
        notes_: sentences on how the columns were read, and on each choice that was made for you.
    """

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = True
        return tags

    def _encode_targets(self, y: Any) -> tuple[np.ndarray, list[str]]:
        y = check_array(y, ensure_2d=False, dtype=np.float64, input_name="y")
        if np.abs(y).max() > _LARGEST_TARGET:
            raise ValueError(
                f"Expected targets below {_LARGEST_TARGET:g}; got {np.abs(y).max():g}. Rescale y."
            )
        self._target_shape, y = y.shape[1:], y.reshape(len(y), -1)
        can_shift = likelihoods.get(self.likelihood or "gaussian").support.is_real_line
        self._origins = np.array([origin(column) if can_shift else 0.0 for column in y.T])
        if self._origins.any():
            warnings.warn(
                f"y varies too little for 32-bit floats, so {self._origins.tolist()} is subtracted "
                "from it. `predict` and `predict_interval` add that back; `predictive` and `model_` do not.",
                stacklevel=3,
            )
        return y - self._origins, []

    def _shaped(self, values: np.ndarray) -> np.ndarray:
        return values.astype(np.float64).reshape(-1, *self._target_shape)

    def _decoded(self, values: np.ndarray) -> np.ndarray:
        return self._shaped(values + self._origins)

    def predict(self, X: Any, return_std: bool = False) -> Any:
        """Returns the predicted mean of each row, in the shape of `y`.

        Args:
            X: new rows, with the columns of the training table.
            return_std: also return the standard deviation of a new observation. It includes both the noise in
                the data and the model's own uncertainty.
        """
        summary = self._summary(X)
        mean = self._decoded(summary["mean"])
        return (mean, self._shaped(np.sqrt(summary["variance"]))) if return_std else mean

    def predict_interval(self, X: Any, level: float = 0.9) -> tuple[np.ndarray, np.ndarray]:
        """Returns the central prediction interval of each row, as `(lower, upper)`.

        Args:
            X: new rows, with the columns of the training table.
            level: the probability that the interval holds the target.
        """
        x = self.model_inputs(X)
        batches = [part.interval(level) for part in self.model_.iter_predictive(x, batch_size=BATCH_SIZE)]
        lower, upper = (self._decoded(np.concatenate(ends)) for ends in zip(*batches, strict=True))
        return lower, upper
