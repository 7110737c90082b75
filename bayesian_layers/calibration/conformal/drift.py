"""Adaptive conformal inference (Gibbs and Candès, 2021)."""

import collections
import dataclasses
from typing import Any, Self

import numpy as np

from bayesian_layers._config import register
from bayesian_layers.calibration.conformal.quantile import conformal_quantile
from bayesian_layers.calibration.conformal.regions import ConformalRegions, stored
from bayesian_layers.model import BayesianModel
from bayesian_layers.model.access import output_name, require_fitted
from bayesian_layers.model.fronts import takes_estimator
from bayesian_layers.model.held_out import labelled, predicted

WINDOW = 1000  # The latest scores of each pool, of which its bound is a quantile.
_NOTHING = -1e30  # A bound that no score meets.


@register
@dataclasses.dataclass(eq=False, kw_only=True)
class AdaptiveConformal(ConformalRegions):
    """Sets or intervals that widen after a miss and narrow after a hit. See `update_conformal`.

    Attributes:
        step: a miss raises the level that is asked for by step · level, and a hit lowers it by
            step · (1 - level).
        asked: that level, for each pool.
        recent: each pool's latest scores.
    """

    step: float
    asked: tuple[float, ...]
    recent: tuple[tuple[float, ...], ...] = dataclasses.field(repr=False)

    @classmethod
    def starting_from(cls, stage: ConformalRegions, step: float, scores: list[np.ndarray]) -> Self:
        recent = tuple(tuple(own[-WINDOW:].tolist()) for own in scores)
        return cls(**vars(stage), step=step, asked=(stage.level,) * len(recent), recent=recent)

    def follow(self, pools: np.ndarray, scores: np.ndarray) -> np.ndarray:
        """Takes in scores one by one, and says of each whether the bound before it held it."""
        asked, bounds, held = list(self.asked), list(self.bounds), []
        recent = [collections.deque(own, WINDOW) for own in self.recent]
        for pool, score in zip(pools.astype(int).tolist(), scores.tolist(), strict=True):
            held.append(bounds[pool] is None or score <= bounds[pool])
            asked[pool] += self.step * (self.level - held[-1])
            recent[pool].append(score)
            bound = conformal_quantile(np.array(recent[pool]), asked[pool]) if asked[pool] > 0 else _NOTHING
            bounds[pool] = stored(bound)
        self.asked, self.bounds, self.recent = tuple(asked), tuple(bounds), tuple(map(tuple, recent))
        return np.array(held, bool)


@takes_estimator
def update_conformal(model: BayesianModel, x: Any, y: Any = None, *, output: str | None = None) -> np.ndarray:
    """Keeps conformal coverage on target as the data drifts, by adapting to newly labelled rows.

    The sets or intervals widen after a miss and narrow after a hit (Gibbs and Candès, 2021).

    ```python
    bl.calibration.fit_conformal(model, x_val, y_val, level=0.9, adapt=0.005)
    answer = model.predict(x_test)
    covered = bl.calibration.update_conformal(model, x_test, y_test)  # Once the labels have arrived.
    ```

    If each row is predicted before it is given here, coverage over any T rows is within (1 + step) / (T ·
    step) of the level, whatever the drift. `model.save` keeps the adapted state. An export keeps the bound
    that was current when it was written.

    Args:
        model: a `BayesianModel` or estimator after `fit_conformal(..., adapt=step)`.
        x: the new inputs, as arrays; or a data set of `(x, y)` batches. Give them in the order in which they
            came.
        y: the targets, unless `x` is a data set.
        output: for a model with several outputs, the one to update.

    Returns:
        For each row, whether its targets were covered by the bound as it stood just before that row.
    """
    name = output_name(model, output)
    stages = [s for s in model.stages if isinstance(s, AdaptiveConformal) and (s.output or "") == name]
    if not stages:
        raise ValueError(
            "Expected a model with an adaptive bound. Call `fit_conformal(..., adapt=0.005)` first."
        )
    require_fitted(model, stages)
    parts, count = [], 0
    for batch, predictive in predicted(model, labelled(model, x, y), None, name):
        stages[0].check_inputs(batch.x)
        parts.append(stages[0].worst_scores(batch, predictive))
        parts[-1][0] += count
        count += len(predictive)
    rows, pools, scores, _ = np.concatenate(parts, 1)  # All are read first, so a bad row changes nothing.
    return np.bincount(rows.astype(int), ~stages[0].follow(pools, scores), count) == 0
