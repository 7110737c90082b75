"""Draws the guides' pictures: `python docs/images/make.py DATA_FOLDER [NAME ...]`.

`text` reads clinc150.json from the folder. `photos` reads cifar10_train_0.npz and cifar100_test_5k.npz, and
needs the extra `hub`. The other pictures run their guide's own code, or are diagrams.
"""

import contextlib
import json
import re
import sys
import tempfile
import textwrap
from pathlib import Path
from types import SimpleNamespace

import keras
import numpy as np
import scipy.ndimage
import tensorflow as tf
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import FancyBboxPatch

import bayesian_layers as bl

HERE = Path(__file__).absolute().parent
BLUE, ORANGE, GREY = "#0072b2", "#d55e00", "#6b7280"
OURS, THEIRS = "#dbeafe", "#f3f4f6"


def run_guide(page: str) -> SimpleNamespace:
    """Runs a guide's examples in an empty folder, and returns their names."""
    text, names = (HERE.parent / f"{page}.md").read_text(encoding="utf-8"), {}
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        exec("".join(re.findall(r"```python\n(.*?)```", text, re.DOTALL)), names)
    return SimpleNamespace(**names)


def new_figure(width: float, height: float) -> Figure:
    return Figure(figsize=(width, height), layout="constrained")


def monitoring(_: Path) -> Figure:
    return run_guide("monitoring").monitor.plot(new_figure(7, 5.6))


def table(_: Path) -> Figure:
    guide, figure = run_guide("tables"), new_figure(8, 3.8)
    ax, area, prices = figure.add_subplot(), guide.new["area"], guide.prices[400:500]
    inside = prices.between(guide.lower, guide.upper)
    ax.vlines(area, guide.lower / 1000, guide.upper / 1000, BLUE, alpha=0.4, lw=3, label="90% interval")
    ax.plot(area[inside], prices[inside] / 1000, "k.", markersize=4, label="price inside it")
    ax.plot(area[~inside], prices[~inside] / 1000, "x", color=ORANGE, label="price outside it")
    ax.set(xlabel="Area", ylabel="Price, in thousands")
    ax.spines[["top", "right"]].set_visible(False)
    ax.legend(frameon=False)
    return figure


def trained(_: Path) -> Figure:
    guide, figure = run_guide("trained"), new_figure(8, 3.8)
    ax, images, angles = figure.add_subplot(), guide.x_test.reshape(-1, 8, 8), range(0, 50, 5)
    turned = [scipy.ndimage.rotate(images, a, (1, 2), reshape=False, order=1) for a in angles]
    for (name, model), marker in zip(guide.models.items(), "os^vDx", strict=True):
        nlls = [-np.mean(model.predictive(x.reshape(-1, 64)).log_prob(guide.y_test)) for x in turned]
        ax.plot(angles, nlls, marker=marker, markersize=4, linewidth=1, label=name)
    ax.set(xlabel="Rotation, in degrees", ylabel="NLL")
    ax.spines[["top", "right"]].set_visible(False)
    ax.legend(frameon=False)
    return figure


def sets(_: Path) -> Figure:
    guide, figure = run_guide("calibration"), new_figure(8, 4)
    order = np.argsort(guide.answer["confidence"])
    for ax, row in zip(figure.subplots(2, 6).flat, [*order[-6:], *order[:6]], strict=True):
        ax.imshow(guide.x_test[row].reshape(8, 8), cmap="Greys")
        classes = ", ".join(map(str, np.flatnonzero(guide.sets[row])))
        ax.set(xticks=[], yticks=[], xlabel=f"label: {guide.y_test[row]}")
        ax.set_title(textwrap.fill(f"{{{classes}}}", 18), color=BLUE, fontsize=11)
    return figure


def histograms(ax: Axes, scores: dict[str, np.ndarray], bins: np.ndarray, threshold: float | None) -> None:
    for (name, values), colour in zip(scores.items(), (BLUE, ORANGE), strict=True):
        shares = np.full(len(values), 1 / len(values))
        ax.hist(np.clip(values, bins[0], bins[-1]), bins, weights=shares, color=colour, alpha=0.6, label=name)
    if threshold is not None:
        ax.axvline(threshold, color="k", linestyle="--", linewidth=1, label="threshold")
    ax.set_ylabel("Share of each set")
    ax.spines[["top", "right"]].set_visible(False)
    ax.legend(frameon=False)


def text(data: Path) -> Figure:
    clinc = json.loads((data / "clinc150.json").read_text(encoding="utf-8"))
    intents = list(dict.fromkeys(intent for _, intent in clinc["train"]))[:10]
    network = bl.models.bert("sentence-transformers/all-MiniLM-L6-v2", len(intents), method="sngp")
    tokenize, model = bl.models.tokenizer_of(network), bl.BayesianModel(network, "categorical")

    def part(name: str) -> tuple[tf.Tensor, np.ndarray]:
        texts, labels = zip(*[(t, intents.index(i)) for t, i in clinc[name] if i in intents], strict=True)
        return tokenize(list(texts)), np.array(labels)

    model.compile(keras.optimizers.AdamW(2e-4))
    ids, labels = part("train")
    model.fit(ids[::2], labels[::2], batch_size=20, epochs=3, verbose=0)
    rule = bl.decisions.OpenSet.fit(model.predictive(part("val")[0]), false_alarm_rate=0.05)
    queries = {"in scope": part("test")[0], "out of scope": tokenize([t for t, _ in clinc["oos_test"][::2]])}
    scores = {name: 1 - model.predict(ids)["confidence"] for name, ids in queries.items()}
    figure = new_figure(8, 3.2)
    histograms(figure.add_subplot(xlabel="1 - confidence"), scores, np.linspace(0, 1, 41), rule.threshold)
    return figure


def photos(data: Path) -> Figure:
    backbone = bl.models.Backbone.load("facebook/dinov2-small")
    with np.load(data / "cifar10_train_0.npz") as known, np.load(data / "cifar100_test_5k.npz") as other:
        x, y = backbone.features(known["image"][:1100]), known["label"][:1100]
        foreign = backbone.features(other["image"][:500])
    head = bl.BayesianModel(bl.models.mlp([backbone.width], 10, hidden_units=()), "categorical")
    head.compile(keras.optimizers.Adam(0.01))
    head.fit(x[:400], y[:400], batch_size=40, epochs=30, verbose=0)
    bl.calibration.fit_temperature(head, x[400:600], y[400:600])
    bl.evaluation.NearestNeighbors(head, x[:400]).attach(x[400:600], false_alarm_rate=0.05)
    answers = {"known classes": head.predict(x[600:]), "other things": head.predict(foreign)}

    figure = new_figure(9, 3.2)
    confidences, distances = ({n: a[key] for n, a in answers.items()} for key in ("confidence", "ood_score"))
    histograms(figure.add_subplot(121, xlabel="confidence"), confidences, np.linspace(0, 1, 26), None)
    bins = np.histogram_bin_edges(np.concatenate(list(distances.values())), 30)
    histograms(figure.add_subplot(122, xlabel="ood_score"), distances, bins, head.stages[-1].threshold)
    return figure


class Diagram:
    """Boxes on a grid, and arrows from one column to another."""

    def __init__(self, columns: int, rows: int, width: float) -> None:
        self.figure = new_figure(width, 0.8 * rows)
        self._ax = self.figure.add_subplot(xlim=(-0.45, columns - 0.55), ylim=(rows - 0.5, -0.5))
        self._ax.axis("off")

    def box(self, column: float, row: float, title: str, detail: str, colour: str = OURS) -> None:
        corner, style = (column - 0.39, row - 0.38), "round,pad=0,rounding_size=0.02"
        self._ax.add_patch(FancyBboxPatch(corner, 0.78, 0.76, style, facecolor=colour, edgecolor=GREY))
        self._ax.text(column, row - 0.13, title, ha="center", va="center", weight="bold")
        self._ax.text(column, row + 0.17, detail, ha="center", va="center", fontsize=9)

    def arrow(self, column: float, row: float, next_row: float) -> None:
        ends = (column + 0.61, next_row), (column + 0.39, row)
        self._ax.annotate("", *ends, arrowprops={"arrowstyle": "->", "color": GREY})


def deploying(_: Path) -> Figure:
    diagram = Diagram(3, 4, 9)
    diagram.box(0, 1.5, "BayesianModel", "with its calibration")
    for row, (file, runtime) in enumerate(
        [
            (("model.keras", "save(path)"), ("Python", "needs this package")),
            (("SavedModel", "export(path)"), ("TF Serving", "REST or gRPC")),
            (("model.tflite", 'export(path, format="litert")'), ("LiteRT", "phones and small devices")),
            (("model.onnx", 'export(path, format="onnx")'), ("ONNX Runtime", "no TensorFlow")),
        ]
    ):
        diagram.box(1, row, *file)
        diagram.box(2, row, *runtime, THEIRS)
        diagram.arrow(0, 1.5, row)
        diagram.arrow(1, row, row)
    return diagram.figure


def many_machines(_: Path) -> Figure:
    diagram = Diagram(4, 3, 10)
    diagram.box(0, 1, "One batch", "batch size rows in all", THEIRS)
    for row in range(3):
        diagram.box(1, row, f"Replica {row}", "a third of the rows")
        diagram.arrow(0, 1, row)
        diagram.arrow(1, row, 1)
    diagram.box(2, 1, "One update", "the same on every replica")
    diagram.arrow(2, 1, 1)
    diagram.box(3, 1, "After training", "one process exports", THEIRS)
    return diagram.figure


def migrating(_: Path) -> Figure:
    diagram = Diagram(2, 3, 8)
    for row, (before, after) in enumerate(
        [
            (("You divide the KL by N", "kernel_divergence_fn"), ("N is counted", "model.fit(x, y)")),
            (("You tile the batch", "tf.tile(x, [members, 1])"), ("Every member sees each row", "no tiling")),
            (
                ("You loop over samples", "for _ in range(32)"),
                ("Draws are averaged", "model.predict(x)"),
            ),
        ]
    ):
        diagram.box(0, row, *before, THEIRS)
        diagram.box(1, row, *after)
        diagram.arrow(0, row, row)
    return diagram.figure


PICTURES = {
    f.__name__: f
    for f in (table, monitoring, trained, sets, text, photos, deploying, many_machines, migrating)
}

if __name__ == "__main__":
    if len(sys.argv) < 2 or not set(sys.argv[2:]) <= set(PICTURES):
        sys.exit(f"{__doc__}\nThe names are {', '.join(PICTURES)}.")
    for name in sys.argv[2:] or PICTURES:
        keras.utils.set_random_seed(0)
        PICTURES[name](Path(sys.argv[1])).savefig(HERE / f"{name}.png", dpi=110)
