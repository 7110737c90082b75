"""A deep ensemble's layers side by side, so that all members run as one batched product."""

from collections.abc import Callable, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from bayesian_layers._arguments import require_count
from bayesian_layers._compat.private import is_under_xla
from bayesian_layers._config import register
from bayesian_layers._draws.members import Members, blocks_of_rows, from_own_block
from bayesian_layers._draws.noise import current_draw
from bayesian_layers.layers.base import Layer


class MemberLayer(Layer):
    """A layer whose weights all lead with an axis of `ensemble_size` members, who share nothing.

    Bare, it gives its members contiguous, near-equal blocks of rows. In a `BayesianModel` every member
    predicts every row.
    """

    is_random = False  # Any noise is for training.

    def __init__(self, *, ensemble_size: int = 4, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        require_count(ensemble_size=ensemble_size)
        self.set_options(ensemble_size=int(ensemble_size))
        self.members = Members(self, self.ensemble_size)

    def own(self, values: Any) -> tf.Tensor:
        """Of values `[members, ...]`, those of the members that run: in a draw just one, else all."""
        return self.members.by_block(tf.cast(values, self.compute_dtype))

    def each(self, value: float | Sequence[float]) -> np.ndarray:
        """An option that is one number, or one for each member, as `[members, 1, 1]`."""
        return np.broadcast_to(np.asarray(value, np.float32), self.ensemble_size)[:, None, None]

    def in_blocks(self, function: Callable[[tf.Tensor], tf.Tensor], inputs: tf.Tensor) -> tf.Tensor:
        """Applies a function of `[running members, rows of each, width]` to `[rows, width]`."""
        if current_draw():
            return function(inputs[None])[0]
        members, rows = self.ensemble_size, keras.ops.shape(inputs)[0]
        longest = -(-rows // members)

        def on_full_blocks(filled: tf.Tensor) -> tf.Tensor:
            outputs = function(tf.reshape(filled, [members, longest, inputs.shape[-1]]))
            return tf.reshape(outputs, [members * longest, outputs.shape[-1]])

        if isinstance(rows, int) and rows % members == 0:
            return on_full_blocks(inputs)
        if not isinstance(rows, int) and is_under_xla():
            return from_own_block(tf.unstack(function(tf.stack([inputs] * members)), members))
        # Short blocks are filled with their neighbours' rows, whose results are dropped.
        starts, owner = -(-tf.range(members) * rows // members), blocks_of_rows(rows, members)
        sources = tf.minimum(tf.reshape(starts[:, None] + tf.range(longest), [-1]), rows - 1)
        places = owner * longest + tf.range(rows) - tf.gather(starts, owner)
        return tf.gather(on_full_blocks(tf.gather(inputs, sources)), places)


def _for_each_member(initializer: Any, members: int) -> list[Any]:
    """Copies of an initializer with seeds of their own, since one gives the same values on each call."""
    seed = getattr(initializer, "seed", None)
    if not isinstance(seed, int):  # It draws nothing, or its generator moves on by itself.
        return [initializer] * members
    config = initializer.get_config()
    if config.get("seed") is None:
        return [initializer.from_config(config) for _ in range(members)]
    seeds = np.random.default_rng(abs(seed)).choice(2**31, members, replace=False)
    return [initializer.from_config(config | {"seed": int(own)}) for own in seeds]


@register
class DenseMembers(MemberLayer):
    """y = activation(gain · x W_k + bias_gain · b_k) for member k, on inputs `[rows, width]`.

    Args:
        dropout: the rate at which inputs are dropped in training; one number, or one for each member.
        gain, bias_gain: under Adam, they multiply the learning rates of the kernel and of the bias.
        kernel_initializer, bias_initializer: are called once for each member, on a `Dense` layer's shapes.
    """

    def __init__(
        self,
        units: int,
        activation: Any = None,
        use_bias: bool = True,
        kernel_initializer: Any = "glorot_uniform",
        bias_initializer: Any = "zeros",
        *,
        dropout: float | Sequence[float] = 0.0,
        gain: float = 1.0,
        bias_gain: float = 1.0,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        require_count(units=units)
        self.set_options(
            units=int(units),
            activation=keras.activations.get(activation),
            use_bias=use_bias,
            kernel_initializer=keras.initializers.get(kernel_initializer),
            bias_initializer=keras.initializers.get(bias_initializer),
            dropout=dropout,
            gain=gain,
            bias_gain=bias_gain,
        )
        self.input_spec = keras.InputSpec(ndim=2)
        self.seed_generator = keras.random.SeedGenerator()

    def build(self, input_shape: Any) -> None:
        self.kernel = self._stacked("kernel", (input_shape[-1], self.units), self.kernel_initializer)
        self.bias = self._stacked("bias", (self.units,), self.bias_initializer) if self.use_bias else None

    def _stacked(self, name: str, shape: tuple[int, ...], initializer: Any) -> keras.Variable:
        def initial(_: Any, dtype: Any = None) -> tf.Tensor:
            return tf.stack([own(shape, dtype) for own in _for_each_member(initializer, self.ensemble_size)])

        return self.add_weight((self.ensemble_size, *shape), initial, name=name)

    def scaled_kernel(self) -> tf.Tensor:
        """`[running members, inputs, units]`."""
        return self.own(self.kernel) * self.gain

    def call(self, inputs: tf.Tensor, training: bool | None = None) -> tf.Tensor:
        def affine(blocks: tf.Tensor) -> tf.Tensor:
            if training and (rates := self.each(self.dropout)).any():
                kept = self.noise().uniform(tf.shape(blocks)) >= rates
                blocks *= tf.cast(kept, blocks.dtype) * self.own(1 / (1 - rates))
            outputs = blocks @ self.scaled_kernel()
            return outputs if self.bias is None else outputs + self.bias_gain * self.own(self.bias)[:, None]

        return self.activation(self.in_blocks(affine, inputs))

    def compute_output_shape(self, input_shape: Any) -> tuple[Any, int]:
        return input_shape[0], self.units

    def weights_by_role(self) -> dict[str, list[keras.Variable]]:
        return {"kernel": [self.kernel], "bias": [self.bias] * self.use_bias}

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | {"activation": keras.activations.serialize(self.activation)}
