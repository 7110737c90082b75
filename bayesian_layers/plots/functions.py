"""Plots of a prediction and its uncertainty over the inputs."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from bayesian_layers.plots._axes import CONTRAST, MODEL, legend, prepared, vectors

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_SCORES = (
    "variance",
    "epistemic_variance",
    "aleatoric_variance",
    "entropy",
    "mutual_information",
    "confidence",
)


def regression_band(x: Any, mean: Any, interval: Any, *, y: Any = None, ax: Axes | None = None) -> Axes:
    """Plots a regression's mean and interval along one input.

    Args:
        x: that input's value in each row.
        mean: the predicted mean of each row.
        interval: `(lower, upper)`, such as `predictive.interval(0.9)`.
        y: the true targets, to draw as points. Those outside the interval are marked.
        ax: the Matplotlib axes to draw on; by default a new figure's.
    """
    columns = np.stack(vectors(x=x, mean=mean, lower=interval[0], upper=interval[1], y=y))
    x, mean, lower, upper, targets = columns[:, np.argsort(columns[0], kind="stable")]
    ax = prepared(ax, "Input", "Target")
    ax.fill_between(x, lower, upper, color=MODEL, alpha=0.25, linewidth=0, label="interval")
    ax.plot(x, mean, color=MODEL, linewidth=1, label="mean")
    if y is not None:
        missed = (targets < lower) | (targets > upper)
        ax.scatter(x[~missed], targets[~missed], 5, color="#111827", linewidths=0, label="target inside")
        ax.scatter(
            x[missed], targets[missed], 16, color=CONTRAST, marker="x", linewidths=1, label="target outside"
        )
    return legend(ax)


def uncertainty_surface(
    model: Any,
    x: Any,
    *,
    y: Any = None,
    score: str = "variance",
    margin: float = 0.5,
    resolution: int = 100,
    ax: Axes | None = None,
) -> Axes:
    """Plots a heat map of a model's uncertainty over a plane of two inputs.

    Args:
        model: a `BayesianModel` with two input columns.
        x: the points to draw, `[rows, 2]`. They also set the extent of the map.
        y: labels or targets that colour the points.
        score: the attribute of `Predictive` to show, such as `"entropy"`. It is summed over outputs.
        margin: how far the map reaches beyond the points on each side, as a share of their range.
        resolution: the number of grid points along each side.
        ax: the Matplotlib axes to draw on; by default a new figure's.
    """
    x = np.asarray(x, np.float32)
    if x.ndim != 2 or x.shape[1] != 2:
        raise ValueError(f"Expected inputs of shape [rows, 2]; got {x.shape}.")
    if score not in _SCORES:
        raise ValueError(f"Expected `score` to be one of {', '.join(_SCORES)}; got {score!r}.")
    reach = margin * np.ptp(x, axis=0)
    across, up = np.linspace(x.min(0) - reach, x.max(0) + reach, resolution).T
    predictive = model.predictive(np.stack(np.meshgrid(across, up), -1).reshape(-1, 2))
    surface = np.asarray(getattr(predictive, score)).reshape(resolution, resolution, -1).sum(-1)
    ax = prepared(ax, "First input", "Second input")
    mesh = ax.pcolormesh(across, up, surface, cmap="Blues", rasterized=True)
    ax.figure.colorbar(mesh, ax=ax, label=score.replace("_", " "))
    colours = {"color": CONTRAST} if y is None else {"c": np.ravel(y), "cmap": "autumn"}
    ax.scatter(x[:, 0], x[:, 1], 10, edgecolors="black", linewidths=0.3, **colours)  # type: ignore[arg-type]
    return ax
