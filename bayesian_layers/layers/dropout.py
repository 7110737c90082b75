"""Dropout that stays on."""

from collections.abc import Sequence
from typing import Any

import keras
import tensorflow as tf

from bayesian_layers._config import register
from bayesian_layers._draws.noise import dropped
from bayesian_layers.layers.base import Layer
from bayesian_layers.layers.maps import Shape


@register
class MCDropout(Layer):
    """Dropout that stays on at prediction time, for Monte Carlo dropout (Gal and Ghahramani, 2016).

    ```python
    hidden = [keras.layers.Dense(64, activation="relu"), bl.MCDropout(0.2)]
    network = keras.Sequential([keras.Input((8,)), *hidden, keras.layers.Dense(3)])
    ```

    It ignores `training`, so batch normalisation can stay in inference mode. In each draw of a
    `BayesianModel` all rows share one mask, and a position's mask does not depend on the length of the
    sequence.

    Args:
        rate: the share of the inputs to drop. The rest are divided by 1 - rate.
        noise_shape: the shape of the mask, as in `keras.layers.Dropout`.
        seed: seeds the masks in training, and in calls outside a `BayesianModel`.
        by_channel: drop whole channels, as `SpatialDropout1D`, `2D` and `3D` do.
        data_format: `"channels_last"` or `"channels_first"`, for `by_channel`.
    """

    def __init__(
        self,
        rate: float = 0.1,
        noise_shape: Sequence[int | None] | None = None,
        seed: int | None = None,
        *,
        by_channel: bool = False,
        data_format: str | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        if not 0 <= rate < 1:
            raise ValueError(f"Expected `rate` to be at least 0 and below 1. Received: {rate!r}")
        if by_channel and noise_shape is not None:
            raise ValueError("Expected `by_channel` or `noise_shape`. Received both.")
        data_format = data_format or keras.config.image_data_format()
        if data_format not in ("channels_last", "channels_first"):
            raise ValueError(f"Expected 'channels_last' or 'channels_first'. Received: {data_format!r}")
        self.set_options(
            rate=rate,
            noise_shape=noise_shape and tuple(noise_shape),
            seed=seed,
            by_channel=by_channel,
            data_format=data_format,
        )
        self.seed_generator = keras.random.SeedGenerator(seed)
        self.supports_masking = True

    def _mask_shape(self, rank: int) -> Sequence[int | None] | None:
        if not self.by_channel:
            return self.noise_shape
        kept = (0, rank - 1 if self.data_format == "channels_last" else 1)
        return [None if axis in kept else 1 for axis in range(rank)]

    def call(self, inputs: tf.Tensor, training: bool | None = None) -> tf.Tensor:
        if self.rate == 0:
            return inputs
        inputs = keras.ops.cast(inputs, self.compute_dtype)
        return dropped(inputs, self.rate, self._mask_shape(len(inputs.shape)), self.noise(shared=False))

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        return input_shape
