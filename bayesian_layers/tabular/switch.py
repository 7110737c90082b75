"""Lets one network answer for the groups that training saw, and another for new ones."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from bayesian_layers._config import register
from bayesian_layers.layers.base import Layer


@register
class ByGroup(Layer):
    """Called on `[known, new, codes]`, it gives the outputs `new` where the group's code is unknown.

    Args:
        column: the groups' place among the codes.
        switched: for each output, whether it is taken from `new` then.
    """

    def __init__(self, *, column: int, switched: Sequence[bool], **kwargs: Any) -> None:
        super().__init__(**{**kwargs, "dtype": "float32"})
        self.set_options(column=column, switched=list(switched))

    def compute_output_shape(self, input_shape: Any) -> Any:
        return input_shape[0]

    def call(self, inputs: Sequence[tf.Tensor]) -> tf.Tensor:
        known, new, codes = inputs
        return tf.where((codes[:, self.column, None] < 0) & np.array(list(self.switched)), new, known)
