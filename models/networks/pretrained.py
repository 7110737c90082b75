"""Any method's head on a pretrained backbone."""

import os
from collections.abc import Sequence
from typing import Any

import keras

from bayesian_layers.models.backbones.backbone import Backbone
from bayesian_layers.models.convert.conversion import convert
from bayesian_layers.models.factories.standard import LoRAFactory
from bayesian_layers.models.factory import LayerFactory, layer_factory
from bayesian_layers.models.networks.mlp import mlp


def pretrained(
    backbone: str | os.PathLike[str] | Backbone,
    num_outputs: int,
    *,
    hidden_units: Sequence[int] = (),
    method: str | LayerFactory = "deterministic",
    **options: Any,
) -> keras.Model:
    """Builds a new head on a frozen, pretrained backbone: raw images or strings -> `[batch, num_outputs]`.

    Training it runs the backbone in every step, as augmentation and `"lora-ensemble"` need. Otherwise it is
    far faster to train a head on `Backbone.features`.

    Args:
        backbone: a KerasHub preset, a Hugging Face name, a folder, or a `Backbone`. It needs the extra `hub`.
        num_outputs: the number of logits or likelihood parameters.
        hidden_units: the width of each hidden layer of the head; by default it is linear.
        method: a method's name or a `LayerFactory`. `"lora-ensemble"` also adapts the backbone.
        **options: the method's options, such as `ensemble_size`.
    """
    front = backbone if isinstance(backbone, Backbone) else Backbone.load(backbone)
    features, layers = front(front.new_input()), layer_factory(method, **options)
    if isinstance(layers, LoRAFactory):
        return convert(mlp(features, num_outputs, hidden_units=hidden_units), layers).network
    return mlp(features, num_outputs, hidden_units=hidden_units, method=layers)
