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
    """Scores candidates by how much each is expected to exceed the best value so far (Jones et al., 1998).

    The result is E[max(f - best, 0)], in the shape of the mean. f is taken as Normal with the epistemic
    variance, which is exact for a GP.

    Args:
        predictive: the model's `Predictive` of the candidates.
        best: the highest value found so far.
    """
    if not np.isfinite(best):
        raise ValueError(f"Expected `best` to be a finite number. Received: {best!r}")
    mean, deviation = _moments(predictive)
    z = (mean - best) / np.maximum(deviation, 1e-30)
    return np.maximum((mean - best) * stats.norm.cdf(z) + deviation * stats.norm.pdf(z), 0)


def upper_confidence_bound(predictive: Predictive, *, deviations: float = 2.0) -> np.ndarray:
    """Scores candidates optimistically, by their mean plus some uncertainty (Srinivas et al., 2010).

    The result has the shape of the mean.

    Args:
        predictive: the model's `Predictive` of the candidates.
        deviations: how many epistemic standard deviations to add. More explores more.
    """
    mean, deviation = _moments(predictive)
    return mean + deviations * deviation


def thompson_sample(
    predictive: Predictive, *, by_row: bool = False, seed: int | np.random.Generator | None = None
) -> np.ndarray:
    """Scores candidates by one draw of the posterior, picked at random (Thompson, 1933).

    The result has the shape of the mean. To choose among candidates, take its argmax over the rows.

    ```python
    rewards = bl.decisions.thompson_sample(model.predictive(x_test), by_row=True)
    actions = rewards.argmax(axis=1)  # A bandit, with one output for each action.
    ```

    Args:
        predictive: the model's `Predictive` of the candidates or contexts.
        by_row: pick a draw for each row, as a contextual bandit needs, instead of one for all.
        seed: a number or a NumPy generator. By default each call picks anew.
    """
    require_predictive(predictive)
    draws = np.asarray(predictive.draws)
    picks = np.random.default_rng(seed).integers(draws.shape[1], size=len(draws) if by_row else None)
    return draws[np.arange(len(draws)), picks]
