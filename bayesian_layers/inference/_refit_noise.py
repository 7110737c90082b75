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


def refit_noise_to(model: BayesianModel, data: Data) -> np.ndarray:
    from scipy import optimize, special, stats

    noise, stored = learned_noise(model), model.network
    if isinstance(stored, WeightSamples) and isinstance(stored.network, WithOwnNoise):
        places = [id(weight) for weight in stored.network.weights]
        noise = stored.stacks[places.index(id(stored.network.gaussian.raw_noise))]
    if noise is None:
        raise ValueError(
            "Expected a model whose Gaussian likelihood learned its noise, or a posterior made from one. "
            "For any other regression use `bl.calibration.fit_variance_scale`."
        )
    if model.stages:
        raise ValueError("The attached stages were fitted to the present noise. Call `detach()` first.")
    predictive, targets, weight = held_out(model, data)
    loc, scales = np.moveaxis(np.asarray(predictive.parameters.draws, np.float64), -1, 0)
    errors, weight = targets.numpy()[:, None] - loc, weight.numpy()[:, None]
    largest = weight.max(-1, keepdims=True)

    def nll(log_factors: np.ndarray) -> float:
        terms = stats.norm.logpdf(errors, scale=scales * np.exp(log_factors)) * weight / largest
        return -np.average(special.logsumexp(terms.sum(-1), 1), weights=largest.ravel())

    # The search starts where the noise alone would explain the errors, and the draws can only lower it.
    squares = np.average((errors / scales) ** 2, (0, 1), np.broadcast_to(weight, errors.shape))
    start = np.log(squares.clip(1e-12)) / 2
    log_factors = optimize.minimize(nll, start, bounds=np.stack([start - 7, start + 1], 1)).x
    noise.assign(noise.numpy() + log_factors / Gaussian.SPEED)
    return np.exp(log_factors)
