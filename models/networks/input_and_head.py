"""The input and the head of a network, shared by the builders."""

from collections.abc import Sequence
from typing import TypeAlias

import keras

from bayesian_layers.models.factory import LayerFactory

Source: TypeAlias = Sequence[int] | keras.KerasTensor
"""The shape of one example, or a symbolic tensor (the end of some preprocessing) to build on."""


def start(source: Source) -> keras.KerasTensor:
    return source if isinstance(source, keras.KerasTensor) else keras.Input(tuple(source))


def start_with_images(source: Source, builder: str) -> keras.KerasTensor:
    images = start(source)
    if len(images.shape) != 4:
        raise ValueError(
            f"Expected images of shape (height, width, channels) for {builder}; got examples of shape "
            f"{images.shape[1:]}. Add the missing axes, or use the MLP."
        )
    return images


def finish(features: keras.KerasTensor, units: int, layers: LayerFactory, name: str) -> keras.Model:
    """Adds the head, in float32 under any policy, and returns the functional model."""
    outputs = layers.head(units, dtype="float32", name="head")(features)
    inputs = keras.utils.get_source_inputs(outputs)
    return keras.Model(inputs[0] if len(inputs) == 1 else inputs, outputs, name=name)
