"""Measures `bl.monitoring.Monitor` on real tables and images, beside simpler ways to estimate accuracy."""

import argparse
import dataclasses
import functools
import pickle
import subprocess
import sys
import time
import tracemalloc
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import keras
import numpy as np
import pandas as pd
import scipy.ndimage
from _results import DOCS, markdown, write_result

import bayesian_layers as bl
from bayesian_layers.model.fronts import front_of
from bayesian_layers.monitoring import Monitor
from bayesian_layers.monitoring.pieces import Logged, Piece, Predicted

Line = tuple[str, str, str]

HEADER = ("Stream", "The monitor", "For comparison")
IMAGE_RUNS = {
    "mnist": "--data {0}/mnist_train.npz --test {0}/mnist_test.npz --model lenet-2 --epochs 5",
    "cifar": "--data {0}/cifar10_train_0.npz --data {0}/cifar10_train_1.npz --test {0}/cifar10_test.npz "
    "--model wrn-10-1 --epochs 10 --crop-and-flip",
}


def kept(path: Path, fit: Callable[[], Any]) -> Any:
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(pickle.dumps(fit()))
    return pickle.loads(path.read_bytes())


class Days(Predicted):
    """Takes the bikes' labelled rows by their dates, and runs the model once for each day."""

    def __init__(self, regressor: Any, x: pd.DataFrame, y: pd.Series) -> None:
        super().__init__(front_of(regressor), None)
        read = super().read
        self._of = functools.cache(lambda day: list(read(x[rows := x["dteday"] == day], y[rows])))

    def read(self, x: Any, y: Any, *, hidden: bool = False) -> Iterator[Piece]:
        return (piece for day in x for piece in self._of(day))


def bikes(data: Path, models: Path) -> Iterator[Line]:
    x = pd.read_csv(data / "tables/bike_hour.csv")
    y, random = x.pop("cnt"), np.random.default_rng(0)
    days = random.permutation(x["dteday"][x["yr"] == 0].unique())
    held, train = days[:110], x["dteday"].isin(days[110:])
    regressor = bl.estimators.BayesianRegressor(random_state=0, verbose=False)
    regressor = kept(models / "bikes.pkl", lambda: regressor.fit(x[train], y[train]))

    source = Days(regressor, x, y)

    def watch(reference: np.ndarray, later: Any) -> pd.DataFrame:
        with mock.patch("bayesian_layers.monitoring.monitor._source", return_value=source):
            monitor = Monitor(regressor, reference)
            for day in sorted(later):
                monitor.update([day])
        return monitor.history

    history = watch(held[:55], x["dteday"][x["yr"] == 1].unique()[:60])
    week = (history["coverage"] * history["rows"]).rolling(7, 1).sum() / history["rows"].rolling(7, 1).sum()
    yield (
        "Bikes in 2012, a day at a time",
        f"`errors` on day {history['errors'].idxmax()}"
        if history["errors"].any()
        else "no `errors` in 60 days",
        f"the week's coverage is under 80% on day {(week < 0.8).idxmax()}",
    )
    splits = [watch(*np.split(random.permutation(held), 2)) for _ in range(20)]
    low = sum((history["coverage"].rolling(7).mean() < 0.8).any() for history in splits)
    yield (
        "Bikes on 55 held-out days of 2011, in 20 choices of days",
        f"`errors` in {sum(history['errors'].any() for history in splits)}",
        f"a week's coverage is under 80% in {low}",
    )


@dataclasses.dataclass
class Cached(Logged):
    """Takes rows by their numbers, with answers that were computed once."""

    answers: Any = None
    columns: Any = None

    def read(self, x: Any, y: Any, *, hidden: bool = False) -> Iterator[Piece]:
        for piece in super().read({key: values[x] for key, values in self.answers.items()}, y):
            yield dataclasses.replace(
                piece, columns={name: values[x] for name, values in self.columns.items()}
            )


def quiet_streams(classifier: Any, x: pd.DataFrame, y: np.ndarray) -> Line:
    """Each stream has a reference of its own. The plain test is Kolmogorov and Smirnov's, on each batch."""
    random, columns = np.random.default_rng(0), {name: x[name].to_numpy(float) for name in x}
    source = Cached(None, None, {"mean": classifier.predict_proba(x)}, columns)
    alarms = plain = 0
    with mock.patch("bayesian_layers.monitoring.monitor._source", return_value=source):
        for _ in range(200):
            reference, batches = random.integers(len(x), size=1000), random.integers(len(x), size=(100, 100))
            monitor = Monitor(None, reference, y[reference], false_alarm_rate=0.05)
            alarms += any(monitor.update(rows, y[rows]).alarms for rows in batches)
            ages = columns["AGEP"]
            shares = [(ages[rows][..., None] <= np.arange(100)).mean(-2) for rows in (reference, batches)]
            plain += abs(shares[0] - shares[1]).max() > 1.358 * np.sqrt(1 / 1000 + 1 / 100)
    return (
        "200 streams of 100 batches with no change, at a rate of 5%",
        f"an alarm in {alarms}",
        f"a 5% test of one column in each batch: {plain}",
    )


def million_rows(classifier: Any, monitor: Monitor, x: pd.DataFrame) -> Line:
    def seconds(call: Callable[[Any], Any]) -> float:
        call(many[:5000])
        start = time.process_time()
        call(many)
        return time.process_time() - start

    def megabytes(rows: pd.DataFrame) -> float:
        tracemalloc.start()
        monitor.update(rows)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return peak / 1e6

    many = x.sample(1_000_000, replace=True, random_state=0)
    ours, theirs = seconds(monitor.update), seconds(classifier.predict)
    return (
        "A million rows in one batch",
        f"{ours:.0f} CPU-seconds; a peak of {megabytes(many[:70_000]):.0f} MB in arrays for 70,000 rows, "
        f"and {megabytes(many[:210_000]):.0f} MB for 210,000",
        f"`predict`: {theirs:.0f} CPU-seconds",
    )


def employment(data: Path, models: Path) -> Iterator[Line]:
    x = pd.read_parquet(data / "tables/employment.parquet")
    y, year = x.pop("employed").to_numpy(), x.pop("year").to_numpy()
    x = x.astype(dict.fromkeys(x.columns.drop("AGEP"), "category"))
    held, train = np.split(np.random.default_rng(0).permutation(np.flatnonzero(year == 2015)), [20_000])
    classifier = bl.estimators.BayesianClassifier("deterministic", random_state=0, verbose=False)
    classifier = kept(models / "employment.pkl", lambda: classifier.fit(x.iloc[train], y[train]))
    monitor, later = Monitor(classifier, x.iloc[held], y[held]), np.flatnonzero(year > 2015)
    for rows in later[: len(later) // 5000 * 5000].reshape(-1, 5000):
        monitor.update(x.iloc[rows], y[rows])
    history = monitor.history
    off = abs(history["estimated_accuracy"] - history["accuracy"]).mean()
    constant = abs(monitor.reference["accuracy"] - history["accuracy"]).mean()
    inside = history["accuracy"].between(history["lower"], history["upper"]).sum()
    yield (
        f"Employment from 2016, in {len(history)} batches of 5,000",
        f"accuracy off by {100 * off:.2f} points; inside the interval in {inside}",
        f"the reference's accuracy: {100 * constant:.2f}",
    )
    yield quiet_streams(classifier, x.iloc[held], y[held])
    yield million_rows(classifier, monitor, x.iloc[held])


def image_lines(name: str, data: Path, models: Path) -> Iterator[Line]:
    """The estimate's design was chosen on the first 7,000 rows of this order, so the rest are shifted."""
    if not (path := models / name / "deterministic/model.keras").exists():
        flags = [word.format(data) for word in IMAGE_RUNS[name].split()]
        command = [
            "-m",
            "bayesian_layers",
            "run",
            *flags,
            "--method",
            "deterministic",
            "--out",
            str(models / name),
        ]
        subprocess.run([sys.executable, *command], check=True)
    model = keras.models.load_model(path)
    with np.load(data / ("mnist_test.npz" if name == "mnist" else "cifar10_test.npz")) as arrays:
        order = np.random.default_rng(0).permutation(10_000)
        x, y = arrays["image"][order].astype(np.float32), arrays["label"][order]
    monitor, confidence = Monitor(model, x[:2000], y[:2000]), model.predict(x[:2000], verbose=0)["confidence"]
    threshold = np.quantile(confidence, 1 - monitor.reference["accuracy"])
    x, y = x[7000:], y[7000:]

    def errors(title: str, sets: Iterator[tuple[np.ndarray, np.ndarray]]) -> Line:
        found = []
        for images, labels in sets:
            check, sure = monitor.update(images, labels), model.predict(images, verbose=0)["confidence"]
            truth, (lower, upper) = check.measured["accuracy"], check.intervals["accuracy"]
            gaps = np.array([check.estimated["accuracy"], (sure > threshold).mean(), sure.mean()]) - truth
            found.append([*100 * abs(gaps), lower <= truth <= upper])
        (ours, atc, mean, _), inside = np.mean(found, 0), sum(one[-1] for one in found)
        return (
            title,
            f"accuracy off by {ours:.1f} points; inside the interval in {inside} of {len(found)}",
            f"ATC: {atc:.1f}; mean confidence: {mean:.1f}",
        )

    def rows_until_alarm(images: np.ndarray) -> float:
        """After ten clean batches."""
        monitor.reset()
        if any(monitor.update(rows).alarms for rows in np.split(x[2700:], 10)):
            raise RuntimeError("Clean images raised an alarm.")
        batches = enumerate(np.split(images, len(images) // 20), 1)
        return next((20 * n for n, rows in batches if "inputs" in monitor.update(rows).alarms), np.inf)

    if name == "mnist":

        def turned(degrees: int) -> np.ndarray:
            return scipy.ndimage.rotate(x[:500], degrees, (1, 2), reshape=False, order=1)

        yield "MNIST turned by 30°", f"`inputs` after {rows_until_alarm(turned(30))} rows", ""
        for first, last in (15, 90), (105, 180):
            sets = ((turned(degrees), y[:500]) for degrees in range(first, last + 1, 15))
            yield errors(f"MNIST turned by {first}° to {last}°", sets)
        return
    kinds = bl.shift.CORRUPTIONS
    delays = {kind: rows_until_alarm(bl.shift.corrupt(x[:400], kind, 3)) for kind in kinds}
    slow = [f"{kind} {rows if rows < np.inf else 'over 400'}" for kind, rows in delays.items() if rows > 200]
    yield (
        f"CIFAR-10 under {len(kinds)} corruptions at severity 3",
        f"`inputs` after a median of {np.median(list(delays.values())):.0f} rows; "
        f"within 200 for {len(kinds) - len(slow)}" + (f" ({', '.join(slow)})" if slow else ""),
        "",
    )
    parts = [slice(400 * (n % 7), 400 * (n % 7 + 1)) for n in range(len(kinds))]
    pairs = zip(kinds, parts, strict=True)
    sets = ((bl.shift.corrupt(x[rows], kind, s), y[rows]) for kind, rows in pairs for s in (1, 3, 5))
    yield errors("The same at severities 1, 3 and 5", sets)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=("tables", "images"))
    parser.add_argument("data", type=Path, help="the folder of the data sets")
    parser.add_argument(
        "models", type=Path, help="a folder in which trained models are kept, and found again"
    )
    parser.add_argument("--out", type=Path, default=DOCS, help="where results/ goes (default: docs)")
    part, data, models, out = vars(parser.parse_args()).values()
    if part == "tables":
        lines = [*bikes(data, models), *employment(data, models)]
    else:
        lines = [line for name in IMAGE_RUNS for line in image_lines(name, data, models)]
    write_result(f"monitor_{part}", markdown(HEADER, lines), part, data, models, out=out)


if __name__ == "__main__":
    main()
