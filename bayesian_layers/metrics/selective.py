"""What is gained by answering only the rows that the model is surest of."""

from typing import Any

import numpy as np
import tensorflow as tf

from bayesian_layers._config import register
from bayesian_layers.metrics.classes import ClassMetric
from bayesian_layers.metrics.ranking import RANK_CELLS, rank_cell
from bayesian_layers.metrics.streaming import Tally, as_float, predictive_of


@register
class RiskCoverageArea(ClassMetric):
    """The area under the risk-coverage curve (AURC): how well uncertainty ranks errors. Lower is better.

    It is the mean, over k, of the mean loss of the k most certain rows (Geifman et al., 2019). Classes are
    ranked by the top probability, and the loss is the 0-1 error. A regression's `Predictive` is ranked by its
    standard deviation, and the loss is the squared error. Rows whose uncertainties are within 0.27% may tie,
    and are then answered together. The inputs and arguments are those of `ClassMetric`.
    """

    cells = RANK_CELLS

    def tally(self, y_true: Any, y_pred: Any) -> Tally:
        predictive = predictive_of(y_pred)
        if predictive is None or predictive.likelihood.is_classification:
            classes = self.classes(y_true, y_pred)
            return Tally.of(1 - classes.top()[1], cell=rank_cell(classes.doubt()))
        y = predictive.likelihood.targets(as_float(y_true, tf.float32), predictive.mean.shape)
        loss = tf.cast(tf.square(y - predictive.mean), self.dtype)
        return Tally.of(loss, cell=rank_cell(tf.sqrt(predictive.variance)))

    def summarise(self, mass: tf.Tensor, total: tf.Tensor) -> tf.Tensor:
        return super().summarise(
            mass, mass * tf.math.divide_no_nan(tf.cumsum(total, -1), tf.cumsum(mass, -1))
        )

    def curve(self) -> tuple[np.ndarray, np.ndarray]:
        """Returns two arrays: the share of rows answered at each threshold, and their mean loss."""
        mass, total = np.asarray(self.mass, float), np.asarray(self.total, float)
        answered, lost = mass[mass > 0].cumsum(), total[mass > 0].cumsum()
        return answered / mass.sum(), lost / answered
