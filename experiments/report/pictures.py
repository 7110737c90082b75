"""The report's plots, as data URIs. Users' names go in the captions, never in a picture."""

import base64
import functools
import io
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from bayesian_layers import plots
from bayesian_layers.experiments.report.comparison import (
    ACCURACY,
    AUROC,
    COVERAGE,
    ECE,
    NLL,
    RMSE,
    Results,
    title_of,
)

STYLE: Any = {"font.size": 9.5, "svg.hashsalt": "report", "svg.fonttype": "path"}
# These do not crowd towards zero, so they get no logarithmic axis.
_SIGNED_SCORES = ("energy", "odin", "knn", "relative-mahalanobis", "class-distance")


class Picture(NamedTuple):
    source: str
    caption: str


def pictures(results: Results, targets: Any) -> dict[str, list[Picture]]:
    """Each section's pictures; a section with nothing to show has none."""
    methods = results["methods"]
    draws: dict[str, Callable[[str, Results, Results], Picture]] = {
        "reliability": _reliability,
        "coverage": _coverage,
        "band": functools.partial(_band, targets=targets),
        "ood": _ood,
    }
    with matplotlib.rc_context(STYLE):
        found = {
            plot: [
                draw(name, entry, entry["curves"][plot])
                for name, entry in methods.items()
                if plot in entry["curves"]
            ]
            for plot, draw in draws.items()
        }
        return found | {"risk": [_risk(results)], "severity": list(_severity(methods))}


def _axis(width: float = 3.3, height: float = 2.8, lines: int = 0) -> Axes:
    """New axes. With `lines` they have room for a legend, and distinct styles for thirty lines."""
    ax = Figure((width, height + 0.2 * -(-lines // 2)), layout="constrained").add_subplot()
    colours = list(matplotlib.color_sequences["tab10"])
    ax.set_prop_cycle(color=colours * 3, linestyle=[style for style in ("-", "--", ":") for _ in colours])
    return ax


def _picture(ax: Axes, caption: str, *, legend_below: bool = False) -> Picture:
    figure: Any = ax.figure
    if legend_below and (inside := ax.get_legend()):
        inside.remove()
        figure.legend(loc="outside lower center", ncols=2, frameon=False, fontsize="small")
    return Picture(data_uri(figure), caption)


def data_uri(figure: Figure) -> str:
    figure.savefig(
        file := io.BytesIO(), format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type"))
    )
    return "data:image/svg+xml;base64," + base64.b64encode(file.getvalue()).decode()


def _reliability(name: str, entry: Results, bins: Results) -> Picture:
    ax = plots.reliability_diagram(
        bins["confidence"], bins["accuracy"], weights=bins["rows"], ax=_axis(lines=3)
    )
    return _picture(ax, f"{name}: ECE {ECE.text(entry)}", legend_below=True)


def _coverage(name: str, entry: Results, curve: Results) -> Picture:
    ax = plots.interval_calibration(curve["cdf"], ax=_axis())
    return _picture(ax, f"{name}: {COVERAGE.text(entry)} at 90%")


def _band(name: str, entry: Results, rows: Results, targets: Any) -> Picture:
    rank = 1 + np.argsort(np.argsort(rows["mean"]))
    y = None if targets is None else np.ravel(targets)[: len(rank)]
    ax = plots.regression_band(rank, rows["mean"], (rows["lower"], rows["upper"]), y=y, ax=_axis(lines=4))
    ax.set_xlabel("Test rows, in order of prediction")
    return _picture(ax, f"{name}: RMSE {RMSE.text(entry)}", legend_below=True)


def _ood(name: str, entry: Results, scores: Results) -> Picture:
    score = entry["ood"]["score"]
    both = np.array(scores["test"] + scores["ood"])
    log = score not in _SIGNED_SCORES and both.max() > 30 * max(both.min(), 0)
    label = "1 - confidence" if score == "confidence" else title_of(score)
    ax = plots.ood_histogram(scores["test"], scores["ood"], score=label, log=bool(log), ax=_axis())
    return _picture(ax, f"{name}: AUROC {AUROC.text(entry)}")


def _risk(results: Results) -> Picture:
    ax = _axis(4.4, 3, len(results["methods"]))
    for name, entry in results["methods"].items():
        groups = entry["curves"]["risk"]
        plots.risk_coverage_curve(groups["group"], groups["loss"], weights=groups["rows"], label=name, ax=ax)
    if results["data"]["task"] == "classification":
        ax.set_ylabel("Their error rate")
        ax.yaxis.set_major_formatter(PercentFormatter(1))
    else:
        ax.set_ylabel("Their mean squared error")
    return _picture(ax, "Risk against coverage", legend_below=True)


def _severity(methods: dict[str, Results]) -> Iterator[Picture]:
    curves = {
        name: found for name, entry in methods.items() if (found := entry.get("shift", {}).get("by_severity"))
    }
    for column in (ACCURACY, RMSE, NLL, ECE, COVERAGE):
        if any(column.key in curve["0"] for curve in curves.values()):
            ax = _axis(lines=len(curves))
            for name, curve in curves.items():
                values = {int(severity): figures[column.key] for severity, figures in curve.items()}
                plots.severity_curve(values, metric=column.title, label=name, ax=ax)
            yield _picture(ax, f"{column.title}: {column.hint}", legend_below=True)
