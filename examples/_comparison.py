"""What the decision examples share: data splits, and a table and a figure over seeds."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from sklearn.datasets import load_digits

FIGURES = Path("runs", "examples")


def shuffled_digits(seed: int) -> tuple[np.ndarray, np.ndarray]:
    """All 1,797 digits, with pixels from 0 to 1."""
    x, y = load_digits(return_X_y=True)
    order = np.random.default_rng(seed).permutation(len(y))
    return (x[order] / 16).astype("float32"), y[order]


def print_table(title: str, results: Mapping[str, Any], digits: int = 3) -> None:
    """One line for each entry: the mean and the standard deviation over seeds, then each seed."""
    print(f"\n{title}")
    for name, values in results.items():
        each = " ".join(f"{value:.{digits}f}" for value in values)
        print(f"  {name:<34} {np.mean(values):.{digits}f} ± {np.std(values):.{digits}f}   ({each})")


def new_figure(panels: int = 1) -> tuple[Figure, Any]:
    figure = Figure(figsize=(6 * panels, 4), layout="constrained")
    return figure, figure.subplots(1, panels)


def plot_curves(axis: Any, x: Sequence[float] | np.ndarray, curves: Mapping[str, Any], **labels: str) -> None:
    """The median over seeds of each `[seeds, points]` array, in a band from the lowest to the highest."""
    for name, values in curves.items():
        axis.plot(x, np.median(values, axis=0), label=name)
        axis.fill_between(x, np.min(values, axis=0), np.max(values, axis=0), alpha=0.15)
    axis.set(**labels)
    axis.legend()


def save(figure: Figure, path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=120)
    print(f"\nFigure: {path}")
