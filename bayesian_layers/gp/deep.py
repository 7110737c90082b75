"""Deep Gaussian processes by random features."""

from collections.abc import Sequence
from typing import Any

import keras
import tensorflow as tf

from bayesian_layers import posteriors, priors
from bayesian_layers._arguments import require_choice
from bayesian_layers._config import register
from bayesian_layers._draws.noise import Noise
from bayesian_layers.gp.base import Moments
from bayesian_layers.gp.variational import VariationalGP
from bayesian_layers.kernels import base as kernels
from bayesian_layers.layers.maps import Shape
from bayesian_layers.posteriors.base import read


@register
class DeepGPLayer(VariationalGP):
    """One layer of a deep Gaussian process, approximated by random features (Cutajar et al., 2017).

    `deep_network` stacks them for you. The layer computes f(x) = φ(x; Ω) v, where φ are the kernel's random
    features with frequencies Ω. Training samples both mini-batches and each layer's outputs, and learns the
    kernel's hyperparameters as well. The first `BayesianModel.fit` standardises the layer's inputs.

    Args:
        units: the number of outputs, each a GP.
        num_features: the number of random features.
        kernel: a name or an object from `bl.kernels`.
        frequencies: `"fixed"`, one draw of Ω from its prior; `"variational"`, Ω = loc + scale · ε under a KL
            to that prior, with ε drawn at each call; or `"variational-fixed"`, the same with ε drawn once.
        posterior: `"full"`, one full covariance of v that the outputs share; or `"diagonal"`, as in the
            paper, which is cheaper but whose variance does not grow away from the data.
        initial_scale: the standard deviation of v at the start of training.
        **kwargs: those of `VariationalLayer`, such as `kl_weight`.
    """

    def __init__(
        self,
        units: int,
        *,
        num_features: int = 256,
        kernel: Any = "rbf",
        frequencies: str = "fixed",
        posterior: str = "full",
        initial_scale: float = 0.3,
        **kwargs: Any,
    ) -> None:
        super().__init__(units, posterior, initial_scale, kernel=kernel, num_features=num_features, **kwargs)
        require_choice("frequencies", frequencies, ("fixed", "variational", "variational-fixed"))
        self.set_options(frequencies=frequencies)

    def build(self, input_shape: Shape) -> None:
        super().build(input_shape)
        self.build_weights(self.num_features)
        if self.frequencies != "fixed":  # Either way, Ω starts at about the draw from the prior.
            drawn, redrawn = self.random_features.frequencies, self.frequencies == "variational"
            self.frequency_weight = posteriors.Normal().bind(
                self,
                "frequencies",
                tuple(drawn.shape),
                prior=priors.Normal(),
                spread=0.05 if redrawn else 1.0,
                initializer=(lambda shape, dtype: read(drawn)) if redrawn else "zeros",
            )

    def draw(self, rows: tf.Tensor, noise: Noise, joint: bool) -> Moments:
        replaced = {}
        if self.frequencies == "variational":
            replaced["frequencies"] = self.frequency_weight.sample(noise)
        elif self.frequencies == "variational-fixed":
            weight = self.frequency_weight
            replaced["frequencies"] = read(weight.loc) + weight.scale() * read(
                self.random_features.frequencies
            )
        features = self.random_features.features(self.input_scaling.apply(rows), **replaced)
        return self.combine(features, noise, joint)

    def kl(self) -> tf.Tensor:
        return super().kl() + (
            0.0 if self.frequencies == "fixed" else self.frequency_weight.kl(self.kl_noise())
        )


def deep_network(
    input_shape: Sequence[int] | keras.KerasTensor,
    num_outputs: int,
    *,
    hidden_units: Sequence[int] = (8,),
    feed_forward: bool = True,
    kernel: Any = "rbf",
    **options: Any,
) -> keras.Model:
    """Builds a deep Gaussian process: a stack of `DeepGPLayer`s, to wrap in a `BayesianModel`.

    Args:
        input_shape: the shape of one row, or a Keras tensor to build on, such as the features of a
            convolutional network (Tran et al., 2019). It is flattened.
        num_outputs: the number of logits or likelihood parameters.
        hidden_units: the number of GPs in each hidden layer.
        feed_forward: whether every layer also sees the input, so that depth cannot map distant inputs
            together.
        kernel: a name or an object from `bl.kernels`. Each layer gets a copy.
        **options: those of `DeepGPLayer`. A `seed` goes up by one for each layer.
    """
    first = input_shape if isinstance(input_shape, keras.KerasTensor) else keras.Input(tuple(input_shape))
    dtype = "float64" if first.dtype == "float64" else "float32"  # Each layer scales the unrounded inputs.
    x = flat = first if len(first.shape) == 2 else keras.layers.Flatten(dtype=dtype)(first)
    template, seed = kernels.get(kernel), options.pop("seed", None)
    for depth, width in enumerate([*hidden_units, num_outputs]):
        if depth and feed_forward:
            x = keras.layers.Concatenate(dtype=dtype)([x, flat])
        copy = type(template).from_config({**template.get_config(), "name": None})
        own: dict[str, Any] = {
            "initial_scale": 1.0 if depth == len(hidden_units) else 0.1,
            "seed": None if seed is None else seed + depth,
        }
        x = DeepGPLayer(width, kernel=copy, **own | options)(x)
    inputs = keras.utils.get_source_inputs(x)
    return keras.Model(inputs[0] if len(inputs) == 1 else inputs, x, name="deep_gp")
