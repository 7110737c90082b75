"""A first layer that learns which of a table's columns and bins matter."""

from collections.abc import Sequence
from typing import Any, Self

import keras
import numpy as np
import tensorflow as tf

from bayesian_layers._config import register
from bayesian_layers.layers.member_layers import DenseMembers


@register
class GatedDenseMembers(DenseMembers):
    """`DenseMembers` with a learned gate on each input, and another on all the inputs from one column.

    Weight decay on a product of weights acts as a lasso, so it closes the gates of inputs that do not help.

    Args:
        sources: for each input, the column that it comes from.
        scaled, ramps: how many of the inputs are scaled numbers, which come first, and ramps, which follow.
        ramp_scale: the ramps' size beside the scaled numbers'; one number, or one for each member. At 0 a
            member is a smooth function of the numbers.
    """

    def __init__(
        self,
        *args: Any,
        sources: Sequence[int],
        scaled: int,
        ramps: int,
        ramp_scale: float | Sequence[float] = 1.0,
        **kwargs: Any,
    ) -> None:
        super().__init__(*args, **kwargs)
        self.set_options(sources=list(sources), scaled=scaled, ramps=ramps, ramp_scale=ramp_scale)

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        renamed = {"roughness": "ramp_scale"}  # As version 0.2 saved it.
        return super().from_config({renamed.get(name, name): value for name, value in config.items()})

    def build(self, input_shape: Any) -> None:
        super().build(input_shape)
        members = self.ensemble_size
        self.input_gates = self.add_weight((members, len(self.sources), 1), "ones", name="input_gates")
        self.column_gates = self.add_weight((members, max(self.sources) + 1, 1), "ones", name="column_gates")

    def scaled_kernel(self) -> tf.Tensor:
        """The gates multiply the kernel and not the inputs, which spares the inputs' gradient."""
        sizes, ramp_scale = np.ones(self.input_gates.shape, np.float32), self.each(self.ramp_scale)
        sizes[:, : self.scaled] = 1 / np.sqrt(1 + ramp_scale**2)
        sizes[:, self.scaled : self.scaled + self.ramps] = ramp_scale
        by_column = tf.gather(self.own(self.column_gates), list(self.sources), axis=1)
        return super().scaled_kernel() * (self.own(sizes) * self.own(self.input_gates) * by_column)

    def weights_by_role(self) -> dict[str, list[keras.Variable]]:
        return super().weights_by_role() | {"kernel": [self.kernel, self.input_gates, self.column_gates]}
