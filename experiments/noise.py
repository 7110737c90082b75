"""The observation noise of a regression, set from validation rows."""

import numpy as np
import scipy.optimize
import scipy.special
import scipy.stats

import bayesian_layers as bl
from bayesian_layers.experiments.data import Split

_MOST_ROWS = 20_000
_RANGE = (1e-4, 10.0)  # In standard deviations of the target.


def learns_noise(model: bl.BayesianModel) -> bool:
    return isinstance(model.likelihood, bl.likelihoods.Gaussian) and model.likelihood.given_scale is None


def fit_noise(model: bl.BayesianModel, validation: Split) -> None:
    """Gives the likelihood the noise under which the model average makes the validation targets likeliest.

    Training learns it from the training residuals, which a flexible network drives far below its true error.
    """
    x, y = validation.arrays(_MOST_ROWS)
    errors = np.asarray(model.predictive(x).draws, np.float64)[..., 0] - y

    def nll(log_noise: float) -> float:
        return -scipy.special.logsumexp(scipy.stats.norm.logpdf(errors, scale=np.exp(log_noise)), 1).mean()

    bounds = np.log(np.multiply(_RANGE, model.likelihood.target_scale))
    log_noise = scipy.optimize.minimize_scalar(nll, bounds=bounds, method="bounded").x
    model.likelihood.fit_noise(np.exp([2 * log_noise]))
