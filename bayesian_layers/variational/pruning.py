"""Removing the weights that the posterior cannot tell from zero."""

import keras
import numpy as np

from bayesian_layers.layers.random_weights import random_weights_of
from bayesian_layers.posteriors.mean_field import MeanField

REMOVED_SCALE = 1e-30
_NOT_KERNELS = ("bias", "factors", "recurrent_factors")


def prune(model: keras.Layer, share: float) -> int:
    """Sets to zero the kernel entries with the lowest signal-to-noise ratio (Blundell et al., 2015).

    Entries are ranked by |loc| / scale over all layers together. Biases and rank-1 factors stay. A pruned
    entry also loses its noise. The tensors keep their shapes, and further training would move the entry
    again.

    Args:
        model: a model or layer with mean-field kernels. It is changed in place, so keep `get_weights()` if
            you may want to go back.
        share: the share of the entries to prune, from 0 to 1.

    Returns:
        How many entries are pruned, counting those of an earlier call.
    """
    if not 0 <= share <= 1:
        raise ValueError(f"Expected `share` from 0 to 1, such as 0.9. Received: {share!r}")
    found = [weight for weight in random_weights_of(model) if weight.name not in _NOT_KERNELS]
    kernels = [weight for weight in found if isinstance(weight, MeanField)]
    if not found or len(kernels) < len(found):
        raise ValueError(
            "Expected built layers whose random kernels are all mean-field ('normal' or 'cauchy'). "
            f"Received: {sorted({type(weight).__name__ for weight in found}) or 'no random kernel'}."
        )
    ratios = np.concatenate([np.abs(w.loc.numpy() / w.scale().numpy()).ravel() for w in kernels])
    removed = np.zeros(len(ratios), bool)
    removed[np.argsort(ratios, kind="stable")[: round(share * len(ratios))]] = True
    parts = np.split(removed, np.cumsum([weight.size for weight in kernels])[:-1])
    for weight, part in zip(kernels, parts, strict=True):
        weight.assign(0.0, REMOVED_SCALE, where=part.reshape(weight.shape))
    return int(removed.sum())
