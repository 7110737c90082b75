"""The multi-layer perceptron."""

from collections.abc import Sequence
from typing import Any

import keras

from bayesian_layers.models.factory import LayerFactory, layer_factory
from bayesian_layers.models.networks.input_and_head import Source, finish, start


def mlp(
    input_shape: Source,
    num_outputs: int,
    *,
    hidden_units: Sequence[int] = (128, 128),
    dropout: float = 0.0,
    method: str | LayerFactory = "deterministic",
    **options: Any,
) -> keras.Model:
    """Builds a multi-layer perceptron with ReLU layers: `[batch, ...] -> [batch, num_outputs]`.

    ```python
    network = bl.models.mlp((8,), 3, hidden_units=(64, 64), method="rank1", ensemble_size=4)
    model = bl.BayesianModel(network, "categorical")
    ```

    Args:
        input_shape: the shape of one example, or a Keras tensor to build on. It is flattened.
        num_outputs: the number of logits or likelihood parameters.
        hidden_units: the width of each hidden layer.
        dropout: the rate of training-only dropout after each hidden layer; if there is none, on the inputs.
        method: a method's name, such as `"sngp"`, or a `LayerFactory`. See `layer_factory` for the names.
        **options: the method's options, such as `ensemble_size`.
    """
    layers = layer_factory(method, **options)
    x = start(input_shape)
    if len(x.shape) != 2:
        x = keras.layers.Flatten()(x)
    for units in hidden_units:
        x = layers.dense(units, activation="relu")(x)
        x = layers.dropout(dropout)(x)
    if not hidden_units:
        x = layers.dropout(dropout)(x)
    return finish(x, num_outputs, layers, "mlp")
