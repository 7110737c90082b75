"""Scores that trade a high predicted value against what is still unknown. Larger is better throughout."""

import numpy as np
from scipy import stats

from bayesian_layers.decisions._summaries import require_predictive
from bayesian_layers.predictive import Predictive


def _moments(predictive: Predictive) -> tuple[np.ndarray, np.ndarray]:
    """The mean and deviation of the function itself, without observation noise."""
    require_predictive(predictive)
    return np.asarray(predictive.mean, np.float64), np.sqrt(
        np.asarray(predictive.epistemic_variance, np.float64)
    )


def expected_improvement(predictive: Predictive, best: float) -> np.ndarray:
    """E[max(f - best, 0)] = s (z Φ(z) + φ(z)) with z = (mean - best) / s, in the shape of the mean.

    f is taken as Normal with the epistemic variance s², which is exact for a GP (Jones et al. 1998).
    """
    if not np.isfinite(best):
        raise ValueError(f"Expected `best` to be a finite number. Received: {best!r}")
    mean, deviation = _moments(predictive)
    z = (mean - best) / np.maximum(deviation, 1e-30)
    return np.maximum((mean - best) * stats.norm.cdf(z) + deviation * stats.norm.pdf(z), 0)


def upper_confidence_bound(predictive: Predictive, *, deviations: float = 2.0) -> np.ndarray:
    """mean + deviations · epistemic standard deviation, in the shape of the mean (Srinivas et al. 2010)."""
    mean, deviation = _moments(predictive)
    return mean + deviations * deviation


def thompson_sample(
    predictive: Predictive, *, by_row: bool = False, seed: int | np.random.Generator | None = None
) -> np.ndarray:
    """One of the posterior's functions, picked at random, in the shape of the mean (Thompson 1933).

    Take the argmax over rows to choose among candidates. For a bandit with one output for each action, pass
    `by_row=True`, so that each context gets a function of its own, and take the argmax over outputs.
    """
    require_predictive(predictive)
    draws = np.asarray(predictive.draws)
    picks = np.random.default_rng(seed).integers(draws.shape[1], size=len(draws) if by_row else None)
    return draws[np.arange(len(draws)), picks]
