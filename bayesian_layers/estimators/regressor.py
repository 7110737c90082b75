"""The estimator for numeric targets."""

from typing import Any

import numpy as np
from sklearn.base import RegressorMixin
from sklearn.utils import check_array

from bayesian_layers.estimators.base import TableEstimator
from bayesian_layers.model.named_outputs import own_level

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
        groups: the column that identifies repeated people or things, of which validation then holds out whole
            ones. By default it is looked for; False turns that off.
        time: the column of dates or numbers by which validation holds out the latest rows. By default a date
            is looked for; False turns that off.
        exposure: the column to which the expected target is proportional, such as the years insured.
        likelihood: a name such as `"negative-binomial"`, or an object from `bl.likelihoods`. It is scaled to
            the targets for you. By default `"auto"` chooses one, and other methods use a Gaussian.
        ensemble_size: the number of members, for `tabm`, `ensemble`, `batch-ensemble` and `rank1`.
        epochs: the number of passes over the rows. By default it is chosen from their number.
        batch_size: the rows in each training step. By default it is chosen from their number.
        learning_rate: by default it is chosen from the number of rows.
        random_state: fixes the validation rows, the initial weights and the order of the rows.
        verbose: whether to print progress and what was chosen. By default, only for a fit of over 10 seconds.

    Attributes:
        model_: the `BayesianModel`, with the encoding inside. It takes what `model_inputs` returns.
        notes_: sentences on how the columns were read, and on each choice that was made for you.
    """

    def __init__(
        self,
        method: str = "auto",
        *,
        groups: Any = None,
        time: Any = None,
        exposure: Any = None,
        likelihood: Any = None,
        ensemble_size: int = 8,
        epochs: int | None = None,
        batch_size: int | None = None,
        learning_rate: float | None = None,
        random_state: Any = None,
        verbose: bool | str = "auto",
    ) -> None:
        super().__init__(
            method,
            groups=groups,
            time=time,
            likelihood=likelihood,
            ensemble_size=ensemble_size,
            epochs=epochs,
            batch_size=batch_size,
            learning_rate=learning_rate,
            random_state=random_state,
            verbose=verbose,
        )
        self.exposure = exposure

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
        self._target_shape = y.shape[1:]
        return y.reshape(len(y), -1), []

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Version 0.2 kept the targets' origin beside the model. It now belongs inside."""
        origin, model = state.pop("_origins", 0.0), state.get("model_")
        super().__setstate__(state)
        if model is not None and np.any(origin):
            stages = model.stages
            model.detach()
            model.likelihood.set_scaling({"origin": origin})
            for stage in stages:  # They hold as before, and are stamped anew.
                stage.stamp = None
                model.attach(stage)

    def _shaped(self, values: np.ndarray) -> np.ndarray:
        return values.astype(np.float64).reshape(-1, *self._target_shape)

    def predict(self, X: Any, return_std: bool = False) -> Any:
        """Returns the predicted mean of each row, in the shape of `y`.

        Args:
            X: new rows, with the columns of the training table.
            return_std: also return the standard deviation of a new observation. It includes both the noise in
                the data and the model's own uncertainty.
        """
        summary = self._summary(self.model_inputs(X))
        mean = self._shaped(summary["mean"])
        return (mean, self._shaped(np.sqrt(summary["variance"]))) if return_std else mean

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """Returns the R² of `predict`.

        Args:
            X: rows with the columns of the training table.
            y: their targets. A frame's columns are found by name.
            sample_weight: each row's weight.
        """
        return float(super().score(X, self._front().in_order(y), sample_weight))

    def predict_interval(self, X: Any, level: float | None = None) -> tuple[np.ndarray, np.ndarray]:
        """Returns each row's interval as `(lower, upper)`: the guarantee's if there is one, else the central.

        Args:
            X: new rows, with the columns of the training table.
            level: the probability that the interval holds the target. By default the guarantee's, or 0.9.
        """
        x = self.model_inputs(X)
        if level := own_level(self.model_, level):
            lower, upper = self._interval(x, level)
        else:
            lower, upper = map(self._summary(x).__getitem__, ("lower", "upper"))
        return self._shaped(lower), self._shaped(upper)
