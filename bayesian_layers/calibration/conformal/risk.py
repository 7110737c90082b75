"""Conformal risk control (Angelopoulos et al., 2024), for the share of pixels or labels that are missed."""

import dataclasses
import math
from typing import Any

import numpy as np
import tensorflow as tf

from bayesian_layers._arguments import require_level
from bayesian_layers._config import register
from bayesian_layers._inputs.sources import Data
from bayesian_layers._inputs.weights import spread
from bayesian_layers._progress import progress
from bayesian_layers.calibration._attaching import attach_fitted
from bayesian_layers.calibration.conformal.nonconformity import Score
from bayesian_layers.calibration.conformal.quantile import conformal_quantile, rows_needed
from bayesian_layers.model import BayesianModel
from bayesian_layers.model.fronts import takes_estimator
from bayesian_layers.model.held_out import predicted
from bayesian_layers.model.refitting import NewRows, refit
from bayesian_layers.predictive import Predictive, Threshold


@register
@dataclasses.dataclass(eq=False, kw_only=True)
class MissRate(Threshold):
    """Outputs `selected`: True wherever class `label` has a probability of `threshold` or more."""

    rate: float
    threshold: float
    label: int = 1
    fitted_by = "`bl.calibration.fit_miss_rate`"

    def outputs(self, predictive: Predictive) -> dict[str, tf.Tensor]:
        region = Score("probability", 1 - self.rate).region(predictive, -self.threshold, None)
        return {"selected": region["prediction_set"][..., self.label]}


@takes_estimator
@progress("Calibrating")
def fit_miss_rate(
    model: BayesianModel,
    x: Any,
    y: Any = None,
    *,
    rate: float = 0.1,
    label: int = 1,
    batch_size: int | None = None,
    output: str | None = None,
) -> Any:
    """Chooses a threshold that limits the share of positive pixels or labels that are missed.

    This is conformal risk control (Angelopoulos et al., 2024), for segmentation and multi-label models.
    `predict` and the exports then also return `selected`, which is True wherever the class's probability
    reaches the threshold.

    ```python
    bl.calibration.fit_miss_rate(model, x_val, y_val, rate=0.1)
    selected = model.predict(x_test)["selected"]
    ```

    The guarantee is on average over new rows that have any positive, and that are exchangeable with the
    calibration rows. Those must have been used for nothing else.

    Args:
        model: a trained `BayesianModel` or estimator for classes.
        x: calibration inputs, as arrays; or a data set of `(x, y)` batches.
        y: the targets, unless `x` is a data set.
        rate: the largest share of a row's positives to miss, on average.
        label: the class that counts as positive. Under a Bernoulli likelihood, 1 is yes.
        batch_size: how many rows to predict at a time. It does not change the result.
        output: for a model with several outputs, the one to fit. By default, each that has classes.

    Returns:
        The attached stage, whose `threshold` is the highest that keeps to the rate. For several outputs, a
        dict of stages by name.
    """
    require_level(rate=rate)

    def fit(data: Data, name: str) -> MissRate:
        rows = []
        for batch, predictive in predicted(model, data, batch_size, name):
            probabilities, likelihood = predictive.class_probabilities, predictive.likelihood
            if probabilities is None or label not in range(probabilities.shape[-1]):
                raise ValueError(f"Expected a model for classes, of which `label` is one; got {label!r}.")
            truth = likelihood.class_probabilities(likelihood.targets(batch.y, predictive.mean.shape))[
                ..., label
            ]
            positive = (truth > 0.5) & (spread(batch.masked_weight(predictive.mask), len(truth.shape)) > 0)
            pairs = zip(probabilities[..., label].numpy(), positive.numpy(), strict=True)
            rows += [-found[where] for found, where in pairs if where.any()]
        # Each row weighs 1, shared among its positives, so the weight above a bound is the rows' summed risk.
        weights = np.concatenate([[], *(np.full(len(row), 1 / len(row)) for row in rows)])
        if (bound := conformal_quantile(np.concatenate([[], *rows]), 1 - rate, weights)) == math.inf:
            raise ValueError(
                f"Expected at least {rows_needed(1 - rate)} rows with a positive for a rate of {rate:g}; got "
                f"{len(rows)}. Add rows, cut large images into tiles, or raise the rate."
            )
        return MissRate(rate=rate, threshold=-bound, label=int(label))

    return attach_fitted(model, fit, (x, y, None), output, lambda one: one.is_classification, MissRate)


@refit.register
def _(stage: MissRate, model: BayesianModel, rows: NewRows) -> None:
    fit_miss_rate(model, rows.validation, rate=stage.rate, label=stage.label, output=stage.output)
