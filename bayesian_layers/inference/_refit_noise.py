"""A Gaussian likelihood's noise from held-out rows."""

from typing import Any

import numpy as np

from bayesian_layers._inputs.sources import Data
from bayesian_layers.inference._networks import WeightSamples, WithOwnNoise
from bayesian_layers.inference._posterior import learned_noise
from bayesian_layers.likelihoods import Gaussian
from bayesian_layers.model import BayesianModel
from bayesian_layers.model.access import require_one_output
from bayesian_layers.model.held_out import held_out, labelled
from bayesian_layers.model.noise import best_noise_factors


def refit_noise(model: BayesianModel, x: Any, y: Any = None) -> np.ndarray:
    """Corrects a model's learned Gaussian noise on held-out rows, when its intervals are too narrow.

    A network fits its training rows better than new ones, so the noise learned from them is too small unless
    the weights are truly sampled. This multiplies the noise, in place, by the factor that maximises the
    held-out likelihood. The means and the epistemic variance do not change.

    Args:
        model: a `BayesianModel` whose Gaussian likelihood learned its noise, or a posterior made from one.
        x: held-out inputs, as arrays; or a data set of `(x, y)` batches.
        y: the targets, unless `x` is a data set.

    Returns:
        The factor for each output.
    """
    require_one_output(model, "`refit_noise`")
    return refit_noise_to(model, labelled(model, x, y))


def gaussian_noise(model: BayesianModel) -> Any:
    """The variable of a learned Gaussian noise, or of each stored sample's own. None if there is none."""
    stored = model.network
    if isinstance(stored, WeightSamples) and isinstance(stored.network, WithOwnNoise):
        places = [id(weight) for weight in stored.network.weights]
        return stored.stacks[places.index(id(stored.network.gaussian.raw_noise))]
    return learned_noise(model)


def refit_noise_to(model: BayesianModel, data: Data) -> np.ndarray:
    if (noise := gaussian_noise(model)) is None:
        raise ValueError(
            "Expected a model whose Gaussian likelihood learned its noise, or a posterior made from one. "
            "For any other regression use `bl.calibration.fit_variance_scale`."
        )
    if model.stages:
        raise ValueError("The attached stages were fitted to the present noise. Call `detach()` first.")
    before = noise.numpy()
    # A noise that was never learned is refused in prediction, so the search starts from any other.
    start = 1.0 if before.any() else 2.0
    try:
        noise.assign(before + np.log(start) / Gaussian.SPEED)
        factors = start * best_noise_factors(held_out(model, data))
    finally:
        noise.assign(before)
    noise.assign(before + np.log(factors) / Gaussian.SPEED)
    return factors
