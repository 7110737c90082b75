"""An LSTM cell with random kernels."""

import dataclasses
import inspect
from typing import Any

import keras
import tensorflow as tf

from bayesian_layers._config import register
from bayesian_layers._draws.noise import current_draw
from bayesian_layers.layers.maps import Shape
from bayesian_layers.layers.random_weights import RandomWeightLayer
from bayesian_layers.posteriors import RandomWeight


@dataclasses.dataclass
class _Held:
    """The kernels of the sequence that is running, kept where Keras does not track them."""

    kernels: list[tf.Tensor] | None = None


@register
class LSTMCellReparameterization(RandomWeightLayer, keras.layers.LSTMCell):
    """`LSTMCell` with a random `kernel` and `recurrent_kernel` (Fortunato et al. 2017).

    In `keras.layers.RNN`, one draw is held over the whole sequence, and the KL counts once. Called by hand,
    the cell draws anew each time, except in a `BayesianModel`'s inference, where a draw is one function.

    Args:
        posterior, prior: of each kernel. The default prior is N(0, 1). The bias is not random.
    """

    def __init__(self, *args: Any, posterior: Any = "normal", prior: Any = "normal", **kwargs: Any) -> None:
        given = inspect.signature(keras.layers.LSTMCell).bind(*args, **kwargs).arguments
        super().__init__(**given.pop("kwargs", {}), **given)
        self.set_distributions(posterior, prior)
        self._held = _Held()

    def build(self, input_shape: Shape) -> None:
        def options(prefix: str) -> dict[str, Any]:
            return {k: getattr(self, f"{prefix}_{k}") for k in ("initializer", "regularizer", "constraint")}

        def bind(name: str, prefix: str, rows: Any) -> RandomWeight:
            shape, spread = (rows, 4 * self.units), 0.1 / rows**0.5
            return self.family.bind(
                self, name, shape, prior=self.given_prior, spread=spread, **options(prefix)
            )

        def initial_bias(shape: Shape, dtype: Any = None) -> tf.Tensor:
            gates = tf.split(self.bias_initializer(shape, dtype), 4)
            if self.unit_forget_bias:
                gates[1] = tf.ones_like(gates[1])
            return tf.concat(gates, 0)

        self.kernel_weight = bind("kernel", "kernel", input_shape[-1])
        self.recurrent_weight = bind("recurrent_kernel", "recurrent", self.units)
        self.kernel, self.recurrent_kernel, self.bias = (
            self.kernel_weight.loc,
            self.recurrent_weight.loc,
            None,
        )
        if self.use_bias:
            bias_options = options("bias") | {"initializer": initial_bias}
            self.bias = self.add_weight(name="bias", shape=(4 * self.units,), **bias_options)
        self.charge_kl()

    def random_weights(self) -> list[RandomWeight]:
        return [self.kernel_weight, self.recurrent_weight]

    def locations(self) -> dict[str, list[keras.Variable | None]]:
        return {"kernel": [self.kernel, self.recurrent_kernel], "bias": [self.bias]}

    def _draw_kernels(self) -> list[tf.Tensor]:
        noise = self.noise()
        return [tf.cast(weight.sample(noise), self.compute_dtype) for weight in self.random_weights()]

    # `RNN` asks for the dropout masks before its loop and resets them after it. These are the only calls
    # that mark both ends of every sequence, with or without an initial state, so the kernels go with them.

    def get_dropout_mask(self, step_input: tf.Tensor) -> Any:
        self._held.kernels = self._draw_kernels()
        return None if current_draw() else super().get_dropout_mask(step_input)

    def get_recurrent_dropout_mask(self, step_input: tf.Tensor) -> Any:
        return None if current_draw() else super().get_recurrent_dropout_mask(step_input)

    def reset_dropout_mask(self) -> None:
        self._held.kernels = None
        super().reset_dropout_mask()

    def call(self, inputs: tf.Tensor, states: Any, training: bool = False) -> tuple[tf.Tensor, list[Any]]:
        self.begin_call(inputs, training)
        kernel, recurrent_kernel = self._held.kernels or self._draw_kernels()
        hidden, carry = states
        gates = _project(inputs, kernel, super().get_dropout_mask(inputs) if training else None)
        gates += _project(
            hidden, recurrent_kernel, self.get_recurrent_dropout_mask(hidden) if training else None
        )
        if self.bias is not None:
            gates += keras.ops.cast(self.bias, gates.dtype)
        admit, keep, candidate, show = tf.split(gates, 4, -1)
        gate = self.recurrent_activation
        carry = gate(keep) * carry + gate(admit) * self.activation(candidate)
        hidden = gate(show) * self.activation(carry)
        return hidden, [hidden, carry]


def _project(values: tf.Tensor, kernel: tf.Tensor, mask: Any) -> tf.Tensor:
    """values · kernel under no dropout mask, one mask, or one for each of the four gates."""
    if mask is None:
        return values @ kernel
    masks = tf.nest.flatten(mask)
    parts = zip(masks, tf.split(kernel, len(masks), 1), strict=True)
    return tf.concat([(values * tf.cast(each, values.dtype)) @ part for each, part in parts], -1)
