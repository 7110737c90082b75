"""Whether Markov chains have converged, judged on predictions: weights have too many symmetries to agree."""

from collections.abc import Mapping

import numpy as np
from tensorflow_probability import mcmc

HIGHEST_R_HAT = 1.1
FEWEST_EFFECTIVE_SAMPLES = 50
MOST_DIVERGENT = 0.01  # Of the trajectories. The corners of ReLUs upset a few at any step size.


def convergence(predictions: np.ndarray) -> dict[str, float]:
    """The largest split R-hat and the smallest effective sample size of `[draws, chains, ...]`.

    Each chain is cut in two, so that drift shows even in a single one (Gelman et al. 2013).
    """
    half = len(predictions) // 2
    halves = np.concatenate([predictions[:half], predictions[-half:]], 1, dtype=np.float64)
    halves = halves.reshape(half, halves.shape[1], -1)
    halves = halves[..., np.ptp(halves, axis=(0, 1)) > 0]  # A saturated probability says nothing.
    within = halves.var(0, ddof=1).mean(0)
    if not within.size or not within.all():
        return {"r_hat": float("inf"), "effective_samples": 0.0}
    # TFP's R-hat is Brooks and Gelman's ratio of variances, to which the usual thresholds do not apply.
    pooled = (half - 1) / half * within + halves.mean(0).var(0, ddof=1)
    sizes = mcmc.effective_sample_size(halves, filter_beyond_positive_pairs=True, cross_chain_dims=1).numpy()
    draws = half * halves.shape[1]  # Chains that alternate can be estimated at more, or at under 0.
    return {
        "r_hat": float(np.sqrt(pooled / within).max()),
        "effective_samples": float(np.where(sizes > 0, sizes, draws).clip(max=draws).min()),
    }


def normal_scores(predictions: np.ndarray) -> np.ndarray:
    """Each quantity's ranks, as Normal quantiles (Vehtari et al. 2021). A probability has heavy tails."""
    from scipy import special, stats

    flat = predictions.reshape(predictions.shape[0] * predictions.shape[1], -1)
    return special.ndtri((stats.rankdata(flat, axis=0) - 0.5) / len(flat)).reshape(predictions.shape)


def faults(diagnostics: Mapping[str, float], trajectories: int) -> list[str]:
    """What is wrong with a run, in words."""
    r_hat, size, divergences = (diagnostics[name] for name in ("r_hat", "effective_samples", "divergences"))
    checks = {
        f"R-hat is {r_hat:.2f}, above {HIGHEST_R_HAT}": r_hat > HIGHEST_R_HAT,
        f"the effective sample size is {size:.0f}, below {FEWEST_EFFECTIVE_SAMPLES}": (
            size < FEWEST_EFFECTIVE_SAMPLES
        ),
        f"{divergences} trajectories diverged": divergences > MOST_DIVERGENT * trajectories,
    }
    return [message for message, failed in checks.items() if failed]
