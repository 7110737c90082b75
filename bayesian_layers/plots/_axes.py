"""What the plots share."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

if TYPE_CHECKING:
    from matplotlib.axes import Axes

MODEL, CONTRAST, GUIDE = "#0072b2", "#d55e00", "#6b7280"  # Distinct under colour blindness.


def prepared(ax: Axes | None, xlabel: str, ylabel: str) -> Axes:
    """`ax`, or a new pyplot figure's axis, with plain-text labels."""
    if ax is None:
        import matplotlib.pyplot as plt

        ax = plt.figure(layout="constrained").add_subplot()
    ax.set_xlabel(xlabel, parse_math=False)
    ax.set_ylabel(ylabel, parse_math=False)
    ax.spines[["top", "right"]].set_visible(False)
    return ax


def legend(ax: Axes, **placement: Any) -> Axes:
    """Adds a legend, if anything has a label. A dollar sign in a name stays a dollar sign."""
    if ax.get_legend_handles_labels()[0]:
        for text in ax.legend(frameon=False, fontsize="small", **placement).get_texts():
            text.set_parse_math(False)
    return ax


def vectors(**named: Any) -> list[np.ndarray]:
    """The arguments as float vectors of one length; a single column is a vector, and None is all ones."""
    given = {name: np.asarray(values, float) for name, values in named.items() if values is not None}
    rows = next(iter(given.values())).size
    if not rows or any(values.shape not in ((rows,), (rows, 1)) for values in given.values()):
        shapes = ", ".join(f"{name} {values.shape}" for name, values in given.items())
        raise ValueError(f"Expected one number for each row, and at least one row; got shapes {shapes}.")
    return [given[name].ravel() if name in given else np.ones(rows) for name in named]
