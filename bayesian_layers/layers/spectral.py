"""A bound on a linear layer's operator norm."""

from typing import Any, Self

import keras
import tensorflow as tf

from bayesian_layers._arguments import require_count, require_positive
from bayesian_layers._config import register
from bayesian_layers._draws.noise import current_draw
from bayesian_layers._inputs.empty import on_any_rows
from bayesian_layers.layers.base import Layer
from bayesian_layers.layers.linear import LinearLayer
from bayesian_layers.layers.maps import MAPS, Shape
from bayesian_layers.posteriors.base import read

TOLERANCE = 1e-4  # Power iteration has converged when the norm grows by less than this share in a step.
MAX_ITERATIONS = 100


@register
class SpectralNormalization(Layer):
    """Limits how much a layer can stretch its inputs, so that a network preserves distances.

    Use it on the hidden layers below a `RandomFeatureGaussianProcess` (Liu et al., 2020).

    ```python
    layer = bl.SpectralNormalization(keras.layers.Conv2D(32, 3, activation="relu"), bound=6.0)
    ```

    It calls `layer` as if its kernel were W · min(1, bound / ‖W‖), and never changes the stored kernel. ‖W‖
    is the true operator norm. For a convolution it is that of the convolution at the input's size (32 where a
    size is unknown), not of the reshaped kernel. Power iteration estimates it from below. Training takes a
    few steps in each call and keeps the vector; inference iterates from that vector until it converges.

    Args:
        layer: a dense, einsum, convolutional, transposed or depthwise layer, from Keras or from this package.
            For the latter, the bound is on `kernel`: the posterior's mean, or the members' shared kernel.
        power_iterations: the number of steps in each training call.
        bound: the largest operator norm allowed.
    """

    def __init__(
        self, layer: keras.Layer, power_iterations: int = 1, *, bound: float = 6.0, **kwargs: Any
    ) -> None:
        super().__init__(**kwargs)
        require_count(power_iterations=power_iterations)
        require_positive(bound=bound)
        stock_maps = [kind(layer) for stock, kind in MAPS.items() if isinstance(layer, stock)]
        if not stock_maps and not isinstance(layer, LinearLayer):
            raise ValueError(f"Expected a dense, convolutional or depthwise layer. Received: {layer!r}")
        self.map = stock_maps[0] if stock_maps else layer.map
        self.set_options(layer=layer, power_iterations=power_iterations, bound=bound)
        self.supports_masking = layer.supports_masking

    def build(self, input_shape: Shape) -> None:
        if not self.layer.built:
            self.layer.build(input_shape)
        self.vector = self.add_weight(
            name="singular_vector",
            shape=self.map.probe_shape(input_shape),
            initializer=keras.initializers.RandomNormal(seed=0),
            dtype="float32",
            trainable=False,
            autocast=False,
        )

    def _kernel(self) -> tf.Tensor:
        if (mode := self.layer.quantization_mode) == "int8" and isinstance(self.layer, keras.layers.Dense):
            return read(self.layer.kernel) / read(self.layer.kernel_scale)
        if mode not in (None, "float8"):
            raise ValueError(
                f"Expected 'int8' quantization under spectral normalization, and only of a Dense layer. "
                f"Received: {mode!r} in {type(self.layer).__name__}"
            )
        return read(self.layer.kernel)

    def _step(self, vector: tf.Tensor, kernel: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        """v → WᵀWv, normalised; and ‖Wv‖² for the v that came in."""
        with tf.GradientTape(watch_accessed_variables=False) as tape:
            tape.watch(vector)
            square = tf.reduce_sum(tf.square(self.map.apply(vector, kernel)))
        gradient = tape.gradient(square, vector)
        # A kernel of zeros must not erase the vector: it could never come back.
        following = tf.where(square > 0, tf.math.l2_normalize(gradient, epsilon=1e-37), vector)
        return tf.ensure_shape(following, vector.shape), square

    def _converged_vector(self, kernel: tf.Tensor) -> tf.Tensor:
        vector, square = self._step(tf.math.l2_normalize(read(self.vector)), kernel)
        return tf.while_loop(
            lambda _, new, old: new > old * (1 + 2 * TOLERANCE),
            lambda vector, new, _: (*self._step(vector, kernel), new),
            (vector, square, tf.zeros([])),
            maximum_iterations=MAX_ITERATIONS,
        )[0]

    def refresh(self) -> None:
        self.vector.assign(self._converged_vector(self._kernel()))

    def derived_weights(self) -> list[keras.Variable]:
        return [self.vector]

    def multiplier(self, training: bool | None = False) -> tf.Tensor:
        """min(1, bound / ‖W‖), by which the kernel is in effect multiplied."""
        kernel = self._kernel()
        frozen, draw = tf.stop_gradient(kernel), current_draw()
        if draw and draw.trial:
            vector = tf.math.l2_normalize(read(self.vector))
        elif training and self.trainable and not draw:
            vector = read(self.vector)
            for _ in range(self.power_iterations):
                vector, _ = self._step(vector, frozen)
            self.vector.assign(vector)
        else:
            vector = self._converged_vector(frozen)
        square = tf.reduce_sum(tf.square(self.map.apply(tf.stop_gradient(vector), kernel)))
        return self.bound * tf.math.rsqrt(tf.maximum(square, float(self.bound) ** 2))

    def call(self, inputs: tf.Tensor, training: bool | None = None) -> tf.Tensor:
        # The layer is linear in x and in W alike, so scaling its input spares touching its kernel.
        inputs = keras.ops.cast(inputs, self.compute_dtype)
        scaled = inputs * tf.cast(self.multiplier(training), inputs.dtype)
        return on_any_rows(lambda rows: self.layer(rows, training=training), scaled)

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        return self.layer.compute_output_shape(input_shape)

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        return cls(**{**config, "layer": keras.saving.deserialize_keras_object(config["layer"])})
