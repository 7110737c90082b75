"""Plots of how a model does on hard, shifted and out-of-distribution rows."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from bayesian_layers.plots._axes import CONTRAST, MODEL, legend, prepared, vectors

if TYPE_CHECKING:
    from matplotlib.axes import Axes


def severity_curve(
    by_severity: Mapping[int, Any],
    *,
    metric: str = "Accuracy",
    label: str | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Plots a metric against the severity of corruption. Call it once for each model, on the same axes.

    Args:
        by_severity: the metric's value at each severity, with 0 for clean rows.
        metric: the label of the vertical axis.
        label: the model's name in the legend.
        ax: the Matplotlib axes to draw on; by default a new figure's.
    """
    ax = prepared(ax, "Severity of corruption (0: none)", metric)
    severities = sorted(by_severity)
    ax.plot(
        severities, [float(by_severity[each]) for each in severities], marker="o", markersize=4, label=label
    )
    ax.set_xticks(severities)
    return legend(ax)


def ood_histogram(
    inside: Any, outside: Any, *, score: str = "Uncertainty", log: bool = False, ax: Axes | None = None
) -> Axes:
    """Plots histograms of a score on in- and out-of-distribution rows, each as shares of its own set.

    Args:
        inside: the scores of in-distribution rows.
        outside: the scores of out-of-distribution rows.
        score: the label of the horizontal axis.
        log: use a logarithmic axis, over the six decades below the largest score. Smaller scores join the
            first bar.
        ax: the Matplotlib axes to draw on; by default a new figure's.
    """
    sets = [*vectors(inside=inside), *vectors(outside=outside)]
    both = np.concatenate(sets)
    if log and not both.max() > 0:
        raise ValueError(f"Expected a positive score for log=True; the largest is {both.max()}.")
    ax = prepared(ax, score, "Share of rows")
    if log:
        edges = 10 ** np.histogram_bin_edges(np.log10(both.clip(both.max() / 1e6)), 24)
        ax.set_xscale("log")
    else:
        edges = np.histogram_bin_edges(both, 24)
    for scores, colour, label in zip(sets, (MODEL, CONTRAST), ("test", "out of distribution"), strict=True):
        share = np.histogram(scores.clip(edges[0], edges[-1]), edges)[0] / len(scores)
        ax.stairs(share, edges, fill=True, color=colour, alpha=0.5, label=label)
    ax.margins(y=0.25)
    return legend(ax, loc="upper center", ncols=2)


def risk_coverage_curve(
    uncertainty: Any, loss: Any, *, weights: Any = None, label: str | None = None, ax: Axes | None = None
) -> Axes:
    """Plots the mean loss against the share of rows answered, taking the most certain rows first.

    Args:
        uncertainty: each row's uncertainty. Rows that tie are answered together.
        loss: each row's loss, such as 1 for a wrong class and 0 for a right one.
        weights: how many rows each entry stands for.
        label: the model's name in the legend.
        ax: the Matplotlib axes to draw on; by default a new figure's.
    """
    uncertainty, loss, weights = vectors(uncertainty=uncertainty, loss=loss, weights=weights)
    rank = np.unique(uncertainty, return_inverse=True)[1]
    answered, lost = (np.bincount(rank, weights * values).cumsum() for values in (1, loss))
    ax = prepared(ax, "Share of rows answered, most certain first", "Mean loss of those answered")
    ax.plot(answered / answered[-1], lost / answered, marker="o" if len(lost) == 1 else "", label=label)
    ax.set_xlim(0, 1.02)
    return legend(ax)
