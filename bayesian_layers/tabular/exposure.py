"""Makes a prediction proportional to one of the inputs."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from bayesian_layers._config import register
from bayesian_layers.layers.base import Layer
from bayesian_layers.likelihoods.positive import LOG_OF_ZERO


@register
class ExposureOffset(Layer):
    """Called on `[outputs, numbers]`, it adds log(exposure / typical) to the logarithms among the outputs.

    An exposure of 0 gives a mean of 0, a blank one counts as typical, and a negative one gives NaN.

    Args:
        column: the exposure's place among the numbers.
        offsets: the likelihood's `offsets`.
    """

    accepts_missing = True

    def __init__(self, *, column: int, typical: float, offsets: Sequence[float], **kwargs: Any) -> None:
        super().__init__(**{**kwargs, "dtype": "float32"})
        self.set_options(column=column, typical=typical, offsets=list(offsets))

    def compute_output_shape(self, input_shape: Any) -> Any:
        return input_shape[0]

    def call(self, inputs: Sequence[tf.Tensor]) -> tf.Tensor:
        outputs, numbers = inputs
        ratio = numbers[:, self.column, None] / self.typical
        is_zero = tf.equal(ratio, 0.0)
        logs = tf.math.log(tf.where(tf.math.is_nan(ratio) | is_zero, 1.0, ratio))
        return outputs + tf.where(is_zero, LOG_OF_ZERO, logs) * np.array(list(self.offsets), np.float32)
