"""Sequential Bayes: what has been learned becomes the prior for the next data."""

import keras

from bayesian_layers import priors
from bayesian_layers._compat.private import layers_of
from bayesian_layers.layers.random_weights import RandomWeightLayer, random_weights_of


def posterior_to_prior(model: keras.Layer) -> None:
    """Makes the current posterior the prior for the next data, for continual learning (Nguyen et al., 2018).

    Call it between tasks. It updates each weight that has `prior="previous"`, and nothing is retraced.
    The next `fit` then counts N, the rows by which those weights' KL is divided, from its own data alone.

    Args:
        model: a built model or layer with such weights.
    """
    found = [w.prior for w in random_weights_of(model) if isinstance(w.prior, priors.Previous)]
    if not found:
        raise ValueError(
            f"Expected built layers with prior='previous', but '{model.name}' has none. Pass that prior to "
            "the layers, and train before the update."
        )
    for prior in found:
        prior.update()
    for layer in layers_of(model, RandomWeightLayer):
        if any(isinstance(weight.prior, priors.Previous) for weight in random_weights_of(layer)):
            layer.kl_scale.forget()
