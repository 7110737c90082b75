"""Measures distance scaling under shift beside a temperature, and the correction for label shift.

No shift here is of a kind that fits the stage, or that its settings were chosen on. The parts `dinov2` and
`clinc` need the extras `hub` and `bert`. Each part's figures are kept, so they can be run one at a time.
"""

import argparse
import json
import subprocess
import sys
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, NamedTuple

import keras
import numpy as np
from _results import formatted, write_figures, write_result
from scipy import special
from sklearn.linear_model import LogisticRegressionCV

import bayesian_layers as bl
from bayesian_layers.experiments.config import Settings
from bayesian_layers.experiments.running.loading import read_dataset

FIGURES = Path(__file__).with_name("under_shift.json")
FORMATS = {
    "NLL": ".4f",
    "ECE": ".3f",
    "Shifted NLL": ".3f",
    "Shifted ECE": ".3f",
    "Pooled ECE": ".3f",
    "Confidence on other inputs": ".2f",
    "Time, 1 row": ".2f",
    "Time, 256 rows": ".2f",
}
Rows = tuple[np.ndarray, np.ndarray]


class Task(NamedTuple):
    """A plain model and its rows. `shifted` yields one set after another."""

    model: bl.BayesianModel
    training: Rows
    validation: Rows
    test: Rows
    shifted: Iterable[Rows] = ()
    others: np.ndarray | None = None
    is_timed: bool = False


def trained(data: Path, run: Path, files: list[str], test: str, *flags: str) -> Task:
    """The plain network of `bayesian-layers reproduce`, trained unless `run` has it."""
    paths = [str(data / name) for name in files]
    if not (saved := run / "deterministic" / "model.keras").exists():
        sources = [word for path in paths for word in ("--data", path)]
        command = [
            "run",
            *sources,
            "--test",
            str(data / test),
            "--method",
            "deterministic",
            "--out",
            str(run),
        ]
        subprocess.run([sys.executable, "-m", "bayesian_layers", *command, *flags], check=True)
    rows = read_dataset(Settings(data=paths, test=[str(data / test)]))
    splits = (part.arrays() for part in (rows.train, rows.validation, rows.test))
    return Task(keras.models.load_model(saved), *splits, is_timed=True)


def whole(sets: Iterable[Any]) -> Iterable[Rows]:
    return (tuple(map(np.concatenate, zip(*one.batches, strict=True))) for one in sets)


def images(path: Path, rows: slice = slice(None)) -> Rows:
    with np.load(path) as file:
        return file["image"][rows], file["label"][rows]


def mnist(data: Path, runs: Path) -> Task:
    flags = "--model", "lenet-2", "--epochs", "5"
    task = trained(data, runs / "mnist", ["mnist_train.npz"], "mnist_test.npz", *flags)
    letters = images(data / "notmnist_test.npz", slice(2000))[0].astype("float32")
    return task._replace(shifted=whole(bl.shift.rotated_sets(*(a[:2000] for a in task.test))), others=letters)


def cifar(data: Path, runs: Path) -> Task:
    flags, files = ("--model", "wrn-10-1", "--epochs", "10", "--crop-and-flip"), ["cifar10_train_0.npz"]
    task = trained(data, runs / "cifar", [*files, "cifar10_train_1.npz"], "cifar10_test.npz", *flags)
    return task._replace(shifted=whole(bl.shift.corrupted_sets(*(a[:1000] for a in task.test))))


def linear_head(x: np.ndarray, y: np.ndarray) -> bl.BayesianModel:
    """A logistic regression, whose penalty is cross-validated."""
    scale = x.std()
    fitted = LogisticRegressionCV(Cs=[0.01, 0.1, 1.0], cv=3, scoring="neg_log_loss").fit(x / scale, y)
    network = keras.Sequential([keras.Input(x.shape[1:]), keras.layers.Dense(len(fitted.classes_))])
    network.set_weights([fitted.coef_.T / scale, fitted.intercept_])
    return bl.BayesianModel(network, "categorical")


def dinov2(data: Path, runs: Path) -> Task:
    """Each set is one severity of all the corruptions, with other images for each."""
    encode = bl.models.Backbone.load("facebook/dinov2-small").features
    x, y = images(data / "cifar10_train_0.npz", slice(800))
    x, (new, labels) = encode(x), images(data / "cifar10_test.npz", slice(405))
    parts = list(zip(np.split(new, len(bl.shift.CORRUPTIONS)), bl.shift.CORRUPTIONS, strict=True))
    corrupted = (np.concatenate([bl.shift.corrupt(*part, severity) for part in parts]) for severity in (3, 5))
    training, shifted = (x[:600], y[:600]), [(encode(one), labels) for one in corrupted]
    return Task(linear_head(*training), training, (x[600:], y[600:]), (encode(new), labels), shifted)


def clinc(data: Path, runs: Path) -> Task:
    queries = json.loads((data / "clinc150.json").read_text(encoding="utf-8"))
    encoder = bl.models.Backbone.load("sentence-transformers/all-MiniLM-L6-v2")
    intents = sorted({intent for _, intent in queries["train"]})

    def rows(split: str, one_in: int) -> Rows:
        texts, names = zip(*sorted(queries[split][::one_in], key=lambda pair: len(pair[0])), strict=True)
        return encoder.features(list(texts)), np.searchsorted(intents, names)

    training = rows("train", 5)
    return Task(linear_head(*training), training, rows("val", 4), rows("test", 3), (), rows("oos_test", 1)[0])


def nll_and_ece(probabilities: np.ndarray, y: np.ndarray) -> tuple[float, float]:
    ece = bl.metrics.ExpectedCalibrationError()
    ece.update_state(y, probabilities)
    return float(-np.log(probabilities[np.arange(len(y)), y].astype(float)).mean()), float(ece.result())


def time_ratio(model: bl.BayesianModel, plain: bl.BayesianModel, x: np.ndarray, repeats: int) -> float:
    """Of the medians of CPU time, taking turns."""
    times = np.zeros((repeats, 2))
    for turn in times:
        for place, one in enumerate((model, plain)):
            start = time.process_time()
            one.predict(x)
            turn[place] = time.process_time() - start
    return float(np.divide(*np.median(times, 0)))


def measure(task: Task) -> dict[str, dict[str, float]]:
    plain, scaled = task.model, bl.BayesianModel(task.model.network, "categorical")
    temperature = bl.calibration.fit_temperature(scaled, *task.validation)
    bl.calibration.fit_distance_scaling(scaled, *task.validation, training_data=task.training)

    def answers(x: np.ndarray) -> list[np.ndarray]:
        own = plain.predictive(x)
        return [np.asarray(one.mean) for one in (own, temperature.adjust(own), scaled.predictive(x))]

    clean, shifted = answers(task.test[0]), [(answers(x), y) for x, y in task.shifted]
    others, found = None if task.others is None else answers(task.others), {}
    for place, name in enumerate(("plain", "temperature", "distance scaling")):
        found[name] = figures = dict(
            zip(("NLL", "ECE"), nll_and_ece(clean[place], task.test[1]), strict=True)
        )
        if sets := [(own[place], y) for own, y in shifted]:
            figures["Shifted NLL"], figures["Shifted ECE"] = np.mean([nll_and_ece(*one) for one in sets], 0)
            figures["Pooled ECE"] = nll_and_ece(*map(np.concatenate, zip(*sets, strict=True)))[1]
        if others:
            figures["Confidence on other inputs"] = float(others[place].max(1).mean())
    if task.is_timed:
        figures["Time, 1 row"] = time_ratio(scaled, plain, task.test[0][:1], 300)
        figures["Time, 256 rows"] = time_ratio(scaled, plain, task.test[0][:256], 15)
    return found


def label_shift(data: Path) -> None:
    """On the half of the stored probabilities that the method was not developed on."""
    with np.load(data / "cifar10_vgg_probs.npz") as file:
        logits, y = np.log(np.maximum(file["probs"][5000:], 1e-30)), file["label"][5000:]
    model = bl.BayesianModel(keras.Sequential([keras.Input((10,)), keras.layers.Identity()]), "categorical")
    random, found = np.random.default_rng(0), {}
    for name, concentration in ("Dirichlet(0.1)", 0.1), ("Dirichlet(1)", 1.0), ("as before", 1e9):
        figures = []
        for _ in range(10):
            (known, pool), shares = (
                np.split(random.permutation(len(y)), [2000]),
                random.dirichlet([concentration] * 10),
            )
            odds = (shares / np.bincount(y[pool]))[y[pool]]
            new = random.choice(pool, 2000, p=odds / odds.sum())
            model.detach()
            tempered = (
                logits[new] / bl.calibration.fit_temperature(model, logits[known], y[known]).temperature
            )
            bl.calibration.fit_label_shift(model, logits[new], reference=(logits[known], y[known]))
            each = [special.softmax(z, 1) for z in (logits[new], tempered, tempered + np.log(shares + 1e-30))]
            figures.append([nll_and_ece(p, y[new])[0] for p in (*each, model.predict(logits[new])["mean"])])
        titles = ("Plain", "Temperature", "With the true shares", "`fit_label_shift`")
        found[name] = dict(zip(titles, np.mean(figures, 0), strict=True))
    write_result(
        "label_shift", formatted("NLL, by the classes' shares", found, dict.fromkeys(titles, ".3f")), data
    )


TASKS: dict[str, tuple[str, Callable[[Path, Path], Task]]] = {
    "mnist": ("MNIST, LeNet", mnist),
    "cifar": ("CIFAR-10, WRN-10-1", cifar),
    "dinov2": ("CIFAR-10, DINOv2-small", dinov2),
    "clinc": ("CLINC150, MiniLM", clinc),
}


def main(data: Path, runs: Path, only: list[str]) -> None:
    for name in only:
        keras.utils.set_random_seed(0)
        if name == "label-shift":
            label_shift(data)
            continue
        found = {name: measure(TASKS[name][1](data, runs))}
        found = (json.loads(FIGURES.read_text(encoding="utf-8")) if FIGURES.exists() else {}) | found
        write_figures(FIGURES, found)
        rows = {f"{TASKS[one][0]}: {way}": own for one in TASKS for way, own in found.get(one, {}).items()}
        write_result("distance_scaling", formatted("Model", rows, FORMATS), data)


if __name__ == "__main__":
    parser, parts = argparse.ArgumentParser(description=__doc__), [*TASKS, "label-shift"]
    parser.add_argument("data", type=Path, help="the folder of MNIST, notMNIST, CIFAR-10 and CLINC150")
    parser.add_argument("--runs", type=Path, default=Path("runs/under_shift"), help="keeps the networks")
    parser.add_argument("--only", nargs="+", choices=parts, default=parts)
    main(**vars(parser.parse_args()))
