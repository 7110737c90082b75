"""Exact figures for telling out-of-distribution rows from familiar ones by a score."""

from typing import Any

import numpy as np


class Ranking:
    """Two sets of scores, sorted once so that any reweighting of their rows costs linear time."""

    def __init__(self, inside: Any, outside: Any) -> None:
        parts = [np.asarray(scores, np.float64) for scores in (inside, outside)]
        for name, part in zip(("inside", "outside"), parts, strict=True):
            if part.ndim != 1 or not part.size or np.isnan(part).any():
                raise ValueError(
                    f"Expected `{name}` to be a non-empty vector of scores without NaN; "
                    f"got shape {part.shape} with {np.isnan(part).sum()} NaN."
                )
        thresholds, rank = np.unique(-np.concatenate(parts), return_inverse=True)
        self._thresholds = len(thresholds)
        self._ranks = np.split(rank, [len(parts[0])])

    def figures(self, weights: tuple[np.ndarray | None, ...] = (None, None)) -> dict[str, float]:
        """See `ood_detection`. `weights` has one array for each set."""
        familiar, novel = (
            np.bincount(rank, weight, self._thresholds)
            for rank, weight in zip(self._ranks, weights, strict=True)
        )
        false_alarms, found = familiar.cumsum(), novel.cumsum()
        precision = found / np.maximum(found + false_alarms, 1e-300)
        return {
            "auroc": float((familiar * (found - novel / 2)).sum() / found[-1] / false_alarms[-1]),
            "aupr": float((novel * precision).sum() / found[-1]),
            "fpr_at_95_tpr": float(false_alarms[np.argmax(20 * found >= 19 * found[-1])] / false_alarms[-1]),
        }


def ood_detection(inside: Any, outside: Any) -> dict[str, float]:
    """Measures how well a score separates out-of-distribution rows from in-distribution ones.

    Out-of-distribution rows are the positive class, and should score higher. The results are exact, over
    every distinct threshold. That needs all the scores at once, so this is a function and not a Keras metric.

    Args:
        inside: the scores of in-distribution rows, `[rows]`.
        outside: the scores of out-of-distribution rows, `[rows]`.

    Returns:
        `auroc`: the chance that an outside row outscores an inside one, with ties counting half. `aupr`: the
        average precision. `fpr_at_95_tpr`: the share of inside rows flagged once 95% of the outside ones are.
    """
    return Ranking(inside, outside).figures()
