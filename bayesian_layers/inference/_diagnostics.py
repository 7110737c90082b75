"""Whether Markov chains have converged, judged on predictions: weights have too many symmetries to agree."""

from collections.abc import Mapping

import numpy as np

HIGHEST_R_HAT = 1.1
FEWEST_EFFECTIVE_SAMPLES = 50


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
    pooled = (half - 1) / half * within + halves.mean(0).var(0, ddof=1)
    spectrum = np.abs(np.fft.rfft(halves - halves.mean(0), 2 * half, axis=0)) ** 2
    covariances = np.fft.irfft(spectrum, axis=0)[: half // 2 * 2].mean(1) / (half - 1)
    correlations = 1 - (within - covariances) / pooled
    pairs = correlations[::2] + correlations[1::2]  # Summed while they stay positive (Geyer 1992).
    time = 2 * np.sum(pairs * np.cumprod(pairs > 0, 0), 0) - 1
    return {
        "r_hat": float(np.sqrt(pooled / within).max()),
        "effective_samples": float(half * halves.shape[1] / max(time.max(), 1)),
    }


def faults(diagnostics: Mapping[str, float]) -> list[str]:
    """What is wrong with a run, in words."""
    r_hat, size, divergences = (diagnostics[name] for name in ("r_hat", "effective_samples", "divergences"))
    checks = {
        f"R-hat is {r_hat:.2f}, above {HIGHEST_R_HAT}": r_hat > HIGHEST_R_HAT,
        f"the effective sample size is {size:.0f}, below {FEWEST_EFFECTIVE_SAMPLES}": (
            size < FEWEST_EFFECTIVE_SAMPLES
        ),
        f"{divergences} trajectories diverged": divergences > 0,
    }
    return [message for message, failed in checks.items() if failed]
