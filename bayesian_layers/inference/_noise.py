"""A Gaussian likelihood's noise from held-out rows."""

from typing import Any

import numpy as np

from bayesian_layers._checks import as_value_errors
from bayesian_layers._data import unpack
from bayesian_layers.inference._networks import WeightSamples, WithOwnNoise
from bayesian_layers.model import BayesianModel


def refit_noise(posterior: BayesianModel, x: Any, y: Any = None) -> np.ndarray:
    """Multiplies a posterior's learned noise by what maximises the likelihood of held-out rows.

    A network fits its training rows better than new ones, so a noise learned from them is too small unless
    the weights are truly sampled. The draws' means, and so the epistemic variance, stay as they are.

    Returns:
        The factor for each output.
    """
    from scipy import optimize, special, stats

    stored = getattr(posterior, "network", None)
    if not (isinstance(stored, WeightSamples) and isinstance(stored.network, WithOwnNoise)):
        raise ValueError(
            "Expected a posterior from a sampler, `svgd`, `SWAG` or `laplace`, of a model whose Gaussian "
            f"likelihood learned its noise. Received: {posterior!r}"
        )
    if posterior.stages:
        raise ValueError("The attached stages were fitted to the present noise. Call `detach()` first.")
    found = []
    with as_value_errors():
        for batch in posterior._data(x, y, None).batches(256):
            inputs, targets, *_ = unpack(batch)
            predictive = posterior.predictive(inputs)
            loc, scale = np.moveaxis(np.asarray(predictive.parameters.draws, np.float64), -1, 0)
            targets = posterior.likelihood.targets(targets, predictive.mean.shape).numpy()
            found.append(np.stack([targets[:, None] - loc, scale]))
    errors, scales = np.concatenate(found, 1)

    def nll(log_factors: np.ndarray) -> float:
        terms = stats.norm.logpdf(errors, scale=scales * np.exp(log_factors))
        return -special.logsumexp(terms.reshape(*terms.shape[:2], -1).sum(-1), 1).mean()

    outputs = errors.shape[-1]
    log_factors = optimize.minimize(nll, np.zeros(outputs), bounds=[(-7, 7)] * outputs).x
    gaussian = stored.network.gaussian
    stack = stored.stacks[[id(weight) for weight in stored.network.weights].index(id(gaussian.raw_noise))]
    stack.assign(stack.numpy() + log_factors / gaussian.SPEED)
    return np.exp(log_factors)
