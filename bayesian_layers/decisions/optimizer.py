"""Bayesian optimisation over a box, as an ask/tell loop."""

from collections.abc import Callable
from typing import Any, Literal

import numpy as np
from scipy.stats import qmc

from bayesian_layers import gp
from bayesian_layers._arguments import require_count
from bayesian_layers.decisions.acquisition import (
    expected_improvement,
    thompson_sample,
    upper_confidence_bound,
)
from bayesian_layers.gp.exact import MAX_ROWS

Surrogate = Callable[[np.ndarray, np.ndarray], Any]

_CANDIDATES = 1024
_LEADERS = 8
_RADII = (0.1, 0.03, 0.01, 0.003)


class BayesianOptimizer:
    """Finds the minimum of a costly function in few evaluations, by Bayesian optimisation.

    ```python
    optimizer = bl.decisions.BayesianOptimizer([(-5, 10), (0, 15)])
    for _ in range(40):
        point = optimizer.ask()
        optimizer.tell(point, objective(point))
    point, value = optimizer.best
    ```

    An error in `ask` or `tell` leaves the history, `x` and `y`, as it was. To resume, `tell` a new optimizer
    the whole history.

    `ask` does not allow for evaluations that are still running.

    Args:
        bounds: `(low, high)` for each input.
        surrogate: a function that fits and returns a `BayesianModel`. It is given inputs `[n, d]` in the unit
            cube, and standardised values `[n, 1]` where larger is better. By default an exact GP with a
            Matérn-5/2 kernel.
        acquisition: `"ei"` for expected improvement, `"ucb"` for an upper confidence bound, or `"thompson"`.
        maximize: look for the maximum instead.
        initial_points: how many Sobol points to evaluate before the surrogate is used; by default 2 (d + 1).
        seed: fixes those points and the search.
    """

    def __init__(
        self,
        bounds: Any,
        *,
        surrogate: Surrogate | None = None,
        acquisition: Literal["ei", "ucb", "thompson"] = "ei",
        maximize: bool = False,
        initial_points: int | None = None,
        seed: int | None = 0,
    ) -> None:
        box = np.array(bounds, np.float64)
        if box.ndim != 2 or box.shape[1] != 2 or not box.size or not np.isfinite(box).all():
            raise ValueError(
                f"Expected `bounds` as a finite (low, high) for each input. Received: {bounds!r}"
            )
        for i in np.flatnonzero(box[:, 0] >= box[:, 1]):
            raise ValueError(
                f"Expected low < high in `bounds`. Received {box[i].tolist()} for input {i}: swap reversed "
                "bounds, and leave a fixed input out."
            )
        if acquisition not in ("ei", "ucb", "thompson"):
            raise ValueError(
                f"Expected `acquisition` to be 'ei', 'ucb' or 'thompson'. Received: {acquisition!r}"
            )
        require_count(initial_points=initial_points)
        self._low, self._high = box.T
        self._surrogate = surrogate or _GaussianProcess()
        self._acquisition, self._sign = acquisition, 1 if maximize else -1
        self._initial_points = initial_points or 2 * (len(box) + 1)
        self._random = np.random.default_rng(seed)
        self._design = qmc.Sobol(len(box), seed=self._random)
        self._x, self._y = np.empty((0, len(box))), np.empty(0)

    @property
    def x(self) -> np.ndarray:
        """The points evaluated so far, `[n, d]`."""
        return self._x.copy()

    @property
    def y(self) -> np.ndarray:
        """The function's values at the points `x`, `[n]`."""
        return self._y.copy()

    @property
    def best(self) -> tuple[np.ndarray, float]:
        """The best observed point and its value."""
        if not len(self._y):
            raise ValueError("Nothing has been observed yet. Call `tell` first.")
        i = np.argmax(self._sign * self._y)
        return self.x[i], float(self._y[i])

    def tell(self, x: Any, y: Any) -> None:
        """Records the result of one evaluation, or of several.

        Args:
            x: one point `[d]`, or several `[n, d]`.
            y: the function's value there: a number, or `[n]`.
        """
        x, y = np.atleast_2d(np.asarray(x, np.float64)), np.asarray(y, np.float64).reshape(-1)
        if x.shape != (len(y), len(self._low)):
            raise ValueError(
                f"Expected a value for each point of {len(self._low)} inputs. Received: points of shape "
                f"{x.shape} and {len(y)} values"
            )
        for i in np.flatnonzero(~np.isfinite(y)):
            raise ValueError(
                f"Expected a finite value at {x[i].tolist()}. Received: {y[i]}. Nothing was recorded; for a "
                "failed evaluation, ask again or tell a poor finite value."
            )
        slack = 1e-6 * (self._high - self._low)  # For points that went through float32.
        for point in x[~((x >= self._low - slack) & (x <= self._high + slack)).all(axis=1)]:
            raise ValueError(f"Expected a point within the bounds. Received: {point.tolist()}")
        self._x, self._y = np.concatenate([self._x, x]), np.concatenate([self._y, y])

    def ask(self) -> np.ndarray:
        """Returns the next point to evaluate, `[d]`."""
        explore = len(self._y) < self._initial_points or np.ptp(self._y) == 0
        unit = self._next_in_design() if explore else self._search()
        return np.clip(self._low + unit * (self._high - self._low), self._low, self._high)

    def _next_in_design(self) -> np.ndarray:
        """Passes over points already told, as after resuming with the same seed."""
        while True:
            unit = self._design.random(1)[0]
            if not np.isclose(self._unit_points(), unit, atol=1e-6).all(axis=1).any():
                return unit

    def _unit_points(self) -> np.ndarray:
        return (self._x - self._low) / (self._high - self._low)

    def _search(self) -> np.ndarray:
        """Scores points all over the box, then ever closer around the leaders."""
        random, seen = self._random, self._unit_points().astype(np.float32)
        values = self._sign * (self._y - self._y.mean()) / self._y.std()
        model = self._surrogate(seen, values[:, None].astype(np.float32))
        seed = int(random.integers(2**31))  # One seed, so that a Thompson sample is one function throughout.

        def predictive(points: np.ndarray) -> Any:
            return model.predictive(points.astype(np.float32), seed=seed, batch_size=2 * _CANDIDATES)

        means = np.asarray(predictive(seen).mean)
        if means.size != len(seen) or not np.isfinite(means).all():
            raise ValueError(
                f"Expected the surrogate to predict one finite value a row. Received: {means[:2]}"
            )
        score = {
            "ei": lambda p: expected_improvement(p, means.max()),  # A mean, since observations may be noisy.
            "ucb": upper_confidence_bound,
            "thompson": lambda p: thompson_sample(p, seed=seed),
        }[self._acquisition]

        def leaders_of(points: np.ndarray) -> np.ndarray:
            return points[np.argsort(-score(predictive(points)).reshape(-1), kind="stable")[:_LEADERS]]

        leaders = leaders_of(random.random((_CANDIDATES, seen.shape[1])))
        for radius in _RADII:
            centres = random.choice(np.concatenate([leaders, seen[[means.argmax()]]]), _CANDIDATES // 2)
            leaders = leaders_of(np.concatenate([leaders, np.clip(random.normal(centres, radius), 0, 1)]))
        return leaders[0]


class _GaussianProcess:
    """Refits one model while the rows fit in it, which saves tracing another.

    Tuning the kernel is most of a fit's cost, so it is repeated only once the rows have grown by a fifth.
    """

    def __init__(self) -> None:
        self._model: Any = None
        self._capacity = self._tuned_at = 0

    def __call__(self, x: np.ndarray, y: np.ndarray) -> Any:
        tune = len(x) > self._capacity or len(x) >= 1.2 * self._tuned_at
        if len(x) <= self._capacity:
            self._model.network.layers[-1].covariance.trainable = tune
            self._model.fit_posterior(x, y)
        else:
            capacity = min(max(64, 2 * len(x)), MAX_ROWS)
            self._model = gp.regression(x, y, kernel="matern52", capacity=capacity, num_features=256)
            self._capacity = capacity
        if tune:
            self._tuned_at = len(x)
        return self._model
