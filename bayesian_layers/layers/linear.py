"""A linear map with random weights: what the reparameterization, Flipout and rank-1 layers share."""

import inspect
from typing import Any, ClassVar

import keras
import tensorflow as tf

from bayesian_layers._compat.private import is_under_xla
from bayesian_layers._compat.replicas import only_cpus
from bayesian_layers._draws.noise import Noise
from bayesian_layers.layers.maps import MAPS, Shape
from bayesian_layers.layers.random_weights import RandomWeightLayer

_UNSUPPORTED = ("lora_rank", "lora_alpha", "quantization_config", "gptq_unpacked_column_size")


def _with_plain_rows(inputs: tf.Tensor) -> tf.Tensor:
    """The same, but XLA no longer traces the size of a TPU's dynamic batch back through the earlier layers.

    Each product with the rows' own noise doubles the paths that it would follow, so a deep network would
    never finish compiling.
    """
    if inputs.shape[0] is not None or not is_under_xla() or only_cpus():
        return inputs
    rows, *rest = keras.ops.shape(inputs)
    return tf.reshape(inputs, [tf.truncatediv(rows + rows, 2), *rest])


def by_keyword(kind: type, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    """The arguments of a call to the stock layer `kind`, and any further ones, all by their names."""
    given = inspect.signature(kind).bind(*args, **kwargs).arguments
    return given.pop("kwargs", {}) | given


def arguments_of(layer: keras.Layer) -> dict[str, Any]:
    """What makes a stock layer again. Objects, not their configs: a user's own need not be registered."""
    config = layer.get_config()
    names = {*config, *inspect.signature(type(layer)).parameters} - {*_UNSUPPORTED}
    objects = {name: value for name in names if (value := getattr(layer, name, None)) is not None}
    arguments = {name: value for name, value in config.items() if name in names} | objects
    return arguments | {"dtype": layer.dtype_policy}


class LinearLayer(RandomWeightLayer):
    """activation(map(x, W) + b), where a subclass says how W and b are perturbed.

    Positional and other keyword arguments are those of the stock layer that the class `replaces`.

    Args:
        posterior: a name or an object from `bl.posteriors`.
        prior: a TFP distribution, or a name or an object from `bl.priors`.
    """

    replaces: ClassVar[type]

    def __init__(self, *args: Any, posterior: Any, prior: Any, **kwargs: Any) -> None:
        stock_names = {*inspect.signature(self.replaces).parameters, "activity_regularizer"} - {"kwargs"}
        stock = self.replaces(*args, **{name: kwargs.pop(name) for name in stock_names & kwargs.keys()})
        if used := [name for name in _UNSUPPORTED if getattr(stock, name, None)]:
            raise ValueError(f"{type(self).__name__} has no LoRA or quantization. Received: {used}")
        super().__init__(activity_regularizer=stock.activity_regularizer, **kwargs)
        self.map = MAPS[self.replaces](stock)
        self._stock_names = tuple(sorted(stock_names - {*_UNSUPPORTED, "activity_regularizer"}))
        for name in self._stock_names:
            if hasattr(stock, name):  # `EinsumDense` has no attribute for its `output_shape`.
                setattr(self, name, getattr(stock, name))
        self.input_spec = stock.input_spec
        self.supports_masking = stock.supports_masking
        self.set_distributions(posterior, prior)

    def build(self, input_shape: Shape) -> None:
        self.input_spec = self.map.build(input_shape)
        self.input_channels = self.map.input_channels(input_shape)
        self.build_weights(self.input_channels)
        self.add_weights_kl_loss()

    def build_weights(self, channels: int) -> None:
        raise NotImplementedError

    def affine(self, inputs: tf.Tensor, noise: Noise) -> tf.Tensor:
        """The outputs before the activation."""
        raise NotImplementedError

    def call(self, inputs: tf.Tensor, training: bool | None = None) -> tf.Tensor:
        noise = self.begin_call(inputs, training)
        return self.activation(self.affine(_with_plain_rows(self.cast(inputs)), noise))

    def cast(self, value: Any) -> tf.Tensor:
        return keras.ops.cast(value, self.compute_dtype)

    def locations(self) -> dict[str, list[keras.Variable | None]]:
        return {"kernel": [self.kernel], "bias": [self.bias], "factor": [getattr(self, "factors", None)]}

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        return self.map.output_shape(input_shape)

    def get_config(self) -> dict[str, Any]:
        # Keras 3.13 leaves a transposed convolution's `output_padding` out of its config.
        stock = vars(self.map.stock) | self.map.stock.get_config()
        return {**super().get_config(), **{name: stock[name] for name in self._stock_names}}
