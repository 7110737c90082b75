"""The plot of which inputs make a row uncertain."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from bayesian_layers.plots._axes import CONTRAST, GUIDE, MODEL, prepared

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_MOST_BARS = 12
_LONGEST_LABEL = 40


def explanation(parts: Any, x: Any = None, *, row: int | None = None, ax: Axes | None = None) -> Axes:
    """Plots the result of `bl.evaluation.explain`: a bar for each column, or a map over an image.

    Orange adds to the uncertainty, and blue takes from it.

    Args:
        parts: what `explain` returned, or one of its arrays.
        x: the rows that were explained, to show a row's values or its image.
        row: the position of the row to show. By default, the first image; of a table with several rows, each
            row is a dot, and the bars are their means.
        ax: the Matplotlib axes to draw on; by default a new figure's.
    """
    if isinstance(parts, pd.Series):
        parts, x = parts.to_frame().T, x.to_frame().T if isinstance(x, pd.Series) else x
    values = np.asarray(parts, float)
    if values.ndim not in (2, 3, 4) or not values.size or (x is not None and np.shape(x) != values.shape):
        raise ValueError(
            "Expected the parts of a table or of images, with the rows first, and any x in the same shape; "
            f"got {values.shape}" + ("." if x is None else f" and {np.shape(x)}.")
        )
    if values.ndim > 2:
        return _image(values[row or 0], None if x is None else np.asarray(x, float)[row or 0], ax)
    labels = [str(name) for name in getattr(parts, "columns", range(values.shape[1]))]
    if row is not None or len(values) == 1:
        values = values[[row or 0]]
        if x is not None:
            cells = pd.DataFrame(x if isinstance(x, pd.DataFrame) else np.asarray(x)).iloc[[row or 0]]
            labels = [f"{name} = {_text(cells.iloc[0, i])}" for i, name in enumerate(labels)]
    what = getattr(parts, "attrs", {}).get("uncertainty", "uncertainty").replace("_", " ")
    return _bars(values, labels, prepared(ax, f"Part in the {what}, against ordinary rows", ""))


def _text(cell: Any) -> str:
    if pd.isna(cell) or cell == "":
        return "(blank)"
    return f"{cell:.5g}" if isinstance(cell, float | np.floating) else str(cell).removesuffix(" 00:00:00")


def _bars(values: np.ndarray, labels: list[str], ax: Axes) -> Axes:
    order = np.argsort(-abs(values).mean(0), kind="stable")
    shown, others = np.split(order, [_MOST_BARS - 1 if len(order) > _MOST_BARS else len(order)])
    labels = [
        labels[i] if len(labels[i]) <= _LONGEST_LABEL else labels[i][:_LONGEST_LABEL] + "…" for i in shown
    ]
    columns = values[:, shown]
    if len(others):
        columns, labels = np.c_[columns, values[:, others].sum(1)], [*labels, f"{len(others)} others"]
    means, places = columns.mean(0), np.arange(len(labels))
    ax.barh(places, means, color=np.where(means > 0, CONTRAST, MODEL), alpha=1 if len(values) == 1 else 0.4)
    if len(values) > 1:
        heights = places + np.random.default_rng(0).uniform(-0.3, 0.3, columns.shape)
        colours = np.where(columns.ravel() > 0, CONTRAST, MODEL)
        ax.scatter(columns.ravel(), heights.ravel(), s=6, c=colours, linewidths=0, alpha=0.7)
    ax.axvline(0, color=GUIDE, linewidth=0.8)
    ax.set_yticks(places, labels, parse_math=False)
    ax.set_ylim(len(labels) - 0.5, -0.5)
    return ax


def _image(parts: np.ndarray, image: np.ndarray | None, ax: Axes | None) -> Axes:
    from matplotlib.colors import LinearSegmentedColormap, to_rgba

    ax, parts = prepared(ax, "", ""), np.atleast_3d(parts).sum(-1)
    if image is not None:  # Pale, so that the colours show on it.
        grey = np.atleast_3d(image).mean(-1)
        ax.imshow(grey, cmap="gray", vmin=grey.min() - 1.2 * np.ptp(grey), vmax=grey.max())
    colours = [to_rgba(MODEL), to_rgba(MODEL, 0), to_rgba(CONTRAST, 0), to_rgba(CONTRAST)]
    scale = LinearSegmentedColormap.from_list("parts", list(zip([0, 0.5, 0.5, 1], colours, strict=True)))
    reach = np.quantile(abs(parts), 0.995) or abs(parts).max() or 1.0
    shown = ax.imshow(parts, cmap=scale, vmin=-reach, vmax=reach, interpolation="nearest")
    ax.figure.colorbar(shown, ax=ax, label="Part in the uncertainty")
    ax.set_axis_off()
    return ax
