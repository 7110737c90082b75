"""Choosing an action by what each would cost."""

import dataclasses
from typing import Any

import numpy as np
import tensorflow as tf

from bayesian_layers._config import register
from bayesian_layers.decisions._summaries import class_draws, class_probabilities
from bayesian_layers.predictive import Predictive, Stage


@register
@dataclasses.dataclass(eq=False)
class LeastCost(Stage):
    """A rule that takes the action with the lowest expected cost, for when some mistakes cost more.

    The action is argmin_a Σ_y p(y | x) costs[y, a]. Once the rule is attached, `predict` also returns
    `action` and its expected `cost`.

    ```python
    # Three classes. The fourth action is to ask a person.
    model.attach(bl.decisions.LeastCost([[0, 1, 1, 0.2], [1, 0, 1, 0.2], [9, 9, 0, 0.2]]))
    actions = model.predict(x_test)["action"]
    ```

    Args:
        costs: `[classes, actions]`: the cost of each action when each class is the truth.
        quantile: makes the rule cautious. With 0.95, an action is judged by that quantile of its expected
            cost over the posterior draws, so it must be cheap under nearly every plausible model. 1 is the
            worst draw.
        output: for a model with several outputs, the name of the one that this is for.
    """

    depends_on = ()
    costs: Any
    quantile: float | None = dataclasses.field(default=None, kw_only=True)

    def __post_init__(self) -> None:
        expected = "Expected `costs` to be a matrix of finite numbers, [classes, actions]. Received:"
        try:
            costs = np.asarray(self.costs, np.float64)
        except (TypeError, ValueError) as error:
            raise ValueError(f"{expected} {self.costs!r}") from error
        if costs.ndim != 2 or not costs.size or not np.isfinite(costs).all():
            raise ValueError(f"{expected} {self.costs!r}, of shape {costs.shape}")
        if self.quantile is not None and not 0 < self.quantile <= 1:
            raise ValueError(f"Expected `quantile` above 0 and at most 1. Received: {self.quantile!r}")
        self.costs = costs.tolist()

    def action_costs(self, predictive: Predictive) -> tf.Tensor:
        """`[rows, actions]`."""
        probabilities, costs = (
            class_probabilities(predictive, "LeastCost"),
            tf.constant(self.costs, tf.float32),
        )
        if costs.shape[0] != probabilities.shape[1]:
            raise ValueError(
                f"Expected `costs` of shape [{probabilities.shape[1]}, actions]: a row for each true class "
                f"and a column for each action. Received: {list(costs.shape)}"
            )
        if self.quantile is None:
            return probabilities @ costs
        by_draw = tf.sort(tf.einsum("rsy,ya->rsa", class_draws(predictive, "LeastCost"), costs), axis=1)
        rank = tf.math.ceil(tf.cast(tf.shape(by_draw)[1], tf.float32) * self.quantile - 1e-4)
        return by_draw[:, tf.maximum(tf.cast(rank, tf.int32) - 1, 0)]

    def outputs(self, predictive: Predictive) -> dict[str, tf.Tensor]:
        costs = self.action_costs(predictive)
        return {"action": tf.argmin(costs, 1, tf.int32), "cost": tf.reduce_min(costs, 1)}
