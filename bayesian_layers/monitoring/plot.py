"""Draws a monitor's history."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from bayesian_layers.monitoring.check import TITLES
from bayesian_layers.plots._axes import CONTRAST, GUIDE, MODEL, legend, prepared

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_MOST_MARKERS = 60


def plot_history(history: pd.DataFrame, reference: dict[str, float], figure: Figure | None) -> Figure:
    """Panels for the estimate and the inputs; with labels, also for the coverage or the NLL."""
    from matplotlib.ticker import MaxNLocator, PercentFormatter

    if history.empty:
        raise ValueError("Expected a monitor that has had a batch. Call `update` first.")
    main = "accuracy" if "estimated_accuracy" in history else "mae"
    measured = [name for name in ("coverage", "nll") if name in history and history[name].notna().any()]
    names = [main, "change", *measured[:1]]
    if figure is None:
        import matplotlib.pyplot as plt

        figure = plt.figure(figsize=(7, 2 * len(names)), layout="constrained")
    style = {"marker": "o", "markersize": 4 if len(history) <= _MOST_MARKERS else 0, "linewidth": 1.4}
    for name, ax in zip(names, figure.subplots(len(names), sharex=True), strict=True):
        title = "largest change\nin the inputs" if name == "change" else TITLES[name]
        prepared(ax, "Batch" if name == names[-1] else "", title[0].upper() + title[1:])
        if name == main:
            ax.plot(history[f"estimated_{main}"], color=MODEL, label="estimated", **style)
            ends = [np.repeat(history[end].to_numpy(), 2) for end in ("lower", "upper")]
            ax.fill_between(
                np.add.outer(history.index.to_numpy(), [-0.5, 0.5]).ravel(),
                *ends,
                color=MODEL,
                alpha=0.2,
                lw=0,
            )
        if name in history and (values := history[name].dropna()).size:
            ax.plot(values, color="#111827", label=None if name == "change" else "measured", **style)
        if name in reference:
            ax.axhline(reference[name], color=GUIDE, linestyle="--", linewidth=1, label="reference")
        _shade(ax, history, "inputs" if name == "change" else "errors")
        if name in ("accuracy", "change", "coverage"):
            ax.yaxis.set_major_formatter(PercentFormatter(1))
        if name == "change":
            ax.set_ylim(0, max(ax.get_ylim()[1], 0.2))
        ax.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
        ax.set_xlim(history.index[0] - 0.5, history.index[-1] + 0.5)
        legend(ax, loc="lower left", bbox_to_anchor=(0, 1), ncols=4, borderaxespad=0)
    return figure


def _shade(ax: Axes, history: pd.DataFrame, alarm: str) -> None:
    steps = (
        np.flatnonzero(np.diff(history[alarm].to_numpy(int), prepend=0, append=0)) + history.index[0] - 0.5
    )
    for number, (start, end) in enumerate(steps.reshape(-1, 2)):
        ax.axvspan(start, end, color=CONTRAST, alpha=0.15, lw=0, label=None if number else f"alarm: {alarm}")
