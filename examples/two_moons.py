"""Which models know that they are far from the data? Uncertainty surfaces around two moons."""

from pathlib import Path

import keras
import numpy as np
from _comparison import FIGURES, save
from matplotlib.figure import Figure
from sklearn.datasets import make_moons
from sklearn.metrics import roc_auc_score

import bayesian_layers as bl
from bayesian_layers.models import mlp

BATCH = 50


def moons(rows: int, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """In units of their standard deviation."""
    x, y = make_moons(rows, noise=0.1, random_state=seed)
    return ((x - [0.5, 0.25]) / [0.87, 0.5]).astype("float32"), y


def far_points(rows: int, seed: int) -> np.ndarray:
    """A ring from 4 to 8 standard deviations out; the moons end at about 2.5."""
    generator = np.random.default_rng(seed)
    points = generator.uniform(4, 8, rows) * np.exp(2j * np.pi * generator.random(rows))
    return np.stack([points.real, points.imag], 1).astype("float32")


def train(name: str, x: np.ndarray, y: np.ndarray) -> bl.BayesianModel:
    if name in ("gp", "nngp"):
        return bl.gp.classification(x, y, kernel="rbf" if name == "gp" else "nngp")
    if name == "ensemble":
        network = [mlp((2,), 2) for _ in range(4)]
    elif name == "sparse-gp":
        network = keras.Sequential([keras.Input((2,)), bl.gp.SparseGP(2)])
    else:
        network = bl.gp.deep_network((2,), 2) if name == "deep-gp" else mlp((2,), 2, method=name)
    model = bl.BayesianModel(network, "duq" if name == "duq" else "categorical")
    model.compile(
        keras.optimizers.Adam(0.003), penalties=[bl.distance.DUQTraining()] if name == "duq" else []
    )
    model.fit(x, y, batch_size=BATCH, epochs=50, verbose=0)
    return model


def uncertainty(model: bl.BayesianModel, x: np.ndarray) -> tuple[str, np.ndarray]:
    """The variance of f where the model ends in a GP, and otherwise 1 - confidence."""
    scores = bl.evaluation.ood_scores(model.predictive(x))
    return (
        ("variance of f", scores["gp_variance"])
        if "gp_variance" in scores
        else ("1 - confidence", scores["confidence"])
    )


METHODS = ("deterministic", "mc-dropout", "ensemble", "duq", "sngp", "gp", "nngp", "sparse-gp", "deep-gp")


def main(
    size: int = 1000, methods: tuple[str, ...] = METHODS, seed: int = 0, out: Path = FIGURES
) -> dict[str, dict[str, float]]:
    """Trains on `size` points, draws each surface, and returns each method's accuracy and AUROC."""
    (x, y), (x_test, y_test), far = moons(size, seed), moons(size, seed + 1), far_points(size, seed)
    axis = np.linspace(-6, 6, min(size // 5, 120), dtype="float32")
    grid = np.stack(np.meshgrid(axis, axis), -1).reshape(-1, 2)
    columns, rows = min(len(methods), 3), -(-len(methods) // 3)
    figure, results = Figure(figsize=(4.6 * columns, 3.8 * rows), layout="constrained"), {}
    for number, name in enumerate(methods, 1):
        keras.utils.set_random_seed(seed)
        model = train(name, x, y)
        accuracy = np.mean(np.argmax(model.predictive(x_test).mean, 1) == y_test)
        label, scores = uncertainty(model, np.vstack([x_test, far]))
        auroc = roc_auc_score(np.repeat([0, 1], size), scores)
        results[name] = {"accuracy": float(accuracy), "auroc": float(auroc)}
        print(f"{name:<14} accuracy {accuracy:.3f}   AUROC {auroc:.4f} by {label}", flush=True)

        panel = figure.add_subplot(rows, columns, number, title=f"{name}: AUROC {auroc:.3f}")
        surface = uncertainty(model, grid)[1].reshape(len(axis), -1)
        figure.colorbar(panel.pcolormesh(axis, axis, surface, cmap="Blues"), label=label)
        panel.scatter(*x.T, s=3, c=y, cmap="autumn")
    save(figure, out / "two_moons.png")
    return results


if __name__ == "__main__":
    main()
