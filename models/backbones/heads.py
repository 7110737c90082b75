"""Puts a model that was trained on a backbone's features above the backbone, and takes it off again."""

from collections.abc import Sequence
from typing import Any, Self

import keras
import tensorflow as tf

from bayesian_layers._compat.private import layers_of
from bayesian_layers._config import register
from bayesian_layers._draws.noise import current_draw
from bayesian_layers._draws.sampling import ensemble_size_of, trial_draw
from bayesian_layers.layers.base import FeatureLayer, Layer, PosteriorLayer
from bayesian_layers.layers.deep_ensemble import networks_of
from bayesian_layers.model import BayesianModel
from bayesian_layers.model.access import model_like, reader_of, require_one_output


@register
class Heads(Layer):
    """Whole networks on the same features. Draw s runs network s % their number, and a bare call the first.

    A `DeepEnsemble` would run the backbone once for each member.

    Args:
        units: the width of each network's output.
    """

    def __init__(self, networks: Sequence[keras.Layer], *, units: int, **kwargs: Any) -> None:
        super().__init__(**{**kwargs, "dtype": "float32", "autocast": False})
        self.set_options(networks=list(networks), units=units)
        if len(networks) > 1:
            self.ensemble_size = len(networks)
        self.built = True

    def compute_output_spec(self, features: Any, training: bool | None = None) -> keras.KerasTensor:
        return keras.KerasTensor((features.shape[0], self.units), "float32")

    def call(self, features: tf.Tensor, training: bool | None = None) -> tf.Tensor:
        if training and len(self.networks) > 1:
            raise ValueError(
                "An ensemble of heads cannot be trained on a backbone. Train it on the features."
            )
        outputs, draw = [network(features, training=training) for network in self.networks], current_draw()
        return tf.gather(outputs, draw.index % len(outputs)) if draw and len(outputs) > 1 else outputs[0]

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        return cls(**keras.saving.deserialize_keras_object(config))


@register
class Precomputed(FeatureLayer):
    """Stands where a backbone would, in a model that is given the features themselves."""

    def __init__(self, width: int, **kwargs: Any) -> None:
        super().__init__(**{**kwargs, "dtype": "float32"})
        self.set_options(width=width)

    def new_input(self) -> keras.KerasTensor:
        return keras.Input((self.width,), name="features")

    def call(self, features: tf.Tensor) -> tf.Tensor:
        return tf.identity(features)


def backbone_of(model: BayesianModel) -> Any:
    """The layer below the heads of a model that `mount` made; for any other model, None."""
    layers = getattr(model.network, "layers", [])
    return layers[1] if len(layers) == 3 and isinstance(layers[2], Heads) else None


def head_of(model: BayesianModel) -> BayesianModel:
    """The model that `mount` was given, without its stages."""
    networks = list(model.network.layers[-1].networks)
    return _like(model, networks if len(networks) > 1 else networks[0])


def mount(front: Any, model: BayesianModel) -> BayesianModel:
    """`model` with `front` before its networks, or in place of the layer that is there."""
    require_one_output(model, "the head of a backbone")
    is_mounted = backbone_of(model) is not None
    if not is_mounted and any(stage.reads_features for stage in model.stages):
        raise ValueError(
            "Expected a head with no out-of-distribution score attached: above a backbone, the score reads "
            "the backbone's features. Attach it to the model that `with_head` returns."
        )
    inputs, heads = front.new_input(), model.network.layers[-1] if is_mounted else _heads(model, front.width)
    result = _like(model, keras.Model(inputs, heads(front(inputs)), name="pretrained"))
    for stage in model.stages:
        result.attach(stage)
    return result


def _heads(model: BayesianModel, width: int) -> Heads:
    networks, spec = networks_of(model.network), reader_of(model).signature.spec
    if not isinstance(spec, tf.TensorSpec) or spec.shape[1:] != [width]:
        raise ValueError(f"Expected a head that takes the backbone's {width} features. It takes: {spec}")
    if len(networks) > 1 and any(layers_of(n, PosteriorLayer) or ensemble_size_of(n) > 1 for n in networks):
        raise ValueError(
            "Expected the members of an ensemble of heads to have no GP layer and no members of their own. "
            "Use one of them as the head."
        )
    outputs, _ = trial_draw(networks[0], tf.zeros([1, width]))
    return Heads(networks, units=outputs.shape[-1], name="heads")


def _like(model: BayesianModel, network: Any) -> BayesianModel:
    return model_like(model, network, model.likelihood, same_inputs=False)
