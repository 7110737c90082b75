"""Three conformal guarantees on real data, each beside what a user gets without it.

Adult is by Becker and Kohavi (1996), the bike rentals by Fanaee-T and Gama (2013), and the membranes by
Cardona et al. (2010).
"""

from pathlib import Path

import bike_counts
import keras
import membranes
import numpy as np
import pandas as pd
from _results import DOCS, formatted, run, write_result

import bayesian_layers as bl

Table = dict[str, dict[str, float]]
SPLITS, TILE = 20, 64


def by_class(folder: Path) -> Table:
    """A quarter of Adult's people earn much. The model trains on three quarters of the training file.

    The guarantee is an average, so the other rows are divided between calibration and test many times.
    """
    keras.utils.set_random_seed(0)
    train, test = (pd.read_csv(folder / f"adult_{part}.csv") for part in ("train", "test"))
    table = pd.concat([train, test])
    x, y = (
        pd.get_dummies(table.iloc[:, :-1]).to_numpy("float32"),
        np.int32(table.iloc[:, -1].str.contains(">")),
    )
    fitting, others = np.split(np.arange(len(y)), [len(train) * 3 // 4])
    x = (x - x[fitting].mean(0)) / x[fitting].std(0).clip(0.1)
    model = bl.BayesianModel(bl.models.mlp(x.shape[1:], 2, method="mc-dropout"), "categorical", samples=8)
    model.compile("adam", steps_per_execution=50)
    model.fit(x[fitting], y[fitting], batch_size=128, epochs=4, verbose=0)
    results = {}
    for name, by in ("On average", None), ("By class", "class"):
        figures = []
        for seed in range(SPLITS):
            calibration, new = np.split(np.random.default_rng(seed).permutation(others), [len(train) // 4])
            stage = bl.calibration.fit_conformal(
                model, x[calibration], y[calibration], by=by, batch_size=4096
            )
            sets = stage.outputs(model.predictive(x[new], batch_size=4096))["prediction_set"].numpy()
            covered = sets[np.arange(len(new)), y[new]]
            figures.append([covered.mean(), covered[y[new] == 1].mean(), sets.sum(1).mean()])
        titles = "All rows covered", "High earners covered", "Mean set size"
        results[name] = dict(zip(titles, np.mean(figures, 0), strict=True))
    return results


def over_time(path: Path) -> Table:
    """Every fourth day of 2011 calibrates, and the others train. In 2012, counts arrive once a day."""
    x, y = bike_counts.read(path, with_year=False)
    dates = pd.to_datetime(pd.read_csv(path)["dteday"])
    is_past, is_kept = dates.dt.year == 2011, dates.dt.dayofyear % 4 == 0
    model = bike_counts.train(x[is_past & ~is_kept], y[is_past & ~is_kept], "negative-binomial", epochs=24)
    results, future = {}, dates[~is_past]
    for name, step in ("Fixed", None), ("Adaptive", 0.005):
        stage = bl.calibration.fit_conformal(model, x[is_past & is_kept], y[is_past & is_kept], adapt=step)
        bounds = []
        for rows in future.groupby(future).groups.values() if step else [future.index]:
            region = stage.outputs(model.predictive(x[rows]))
            bounds.append(np.c_[region["lower"], region["upper"]])
            if step:
                bl.calibration.update_conformal(model, x[rows], y[rows])
        lower, upper = np.concatenate(bounds).T
        covered = (lower <= y[~is_past]) & (y[~is_past] <= upper)
        results[name] = {f"Q{q}": covered[future.dt.quarter == q].mean() for q in range(1, 5)} | {
            "The year": covered.mean(),
            "Median width": np.median(upper - lower),
            "Unbounded": np.isinf(upper).mean(),
        }
    return results


def tiles(values: np.ndarray) -> np.ndarray:
    """`[slices, height, width, ...]` → `[tiles, TILE, TILE, ...]`."""
    for axis in 1, 2:
        values = np.concatenate(np.split(values, values.shape[axis] // TILE, axis))
    return values


def missed_pixels(path: Path) -> Table:
    training, calibration, test = membranes.load(path)
    model = membranes.train(training)
    bl.calibration.fit_miss_rate(model, *map(tiles, calibration), rate=0.1)
    images, labels = map(tiles, test)
    found, results = model.predict(images, verbose=0), {}
    for name, selected in (
        ("Probability over 0.5", found["mean"][..., 1] > 0.5),
        ("`fit_miss_rate`", found["selected"]),
    ):
        shares = [
            1 - chosen[truth == 1].mean()
            for chosen, truth in zip(selected, labels, strict=True)
            if truth.any()
        ]
        results[name] = {"Membrane pixels missed": np.mean(shares), "Pixels selected": selected.mean()}
    return results


def main(data: Path, out: Path = DOCS, only: str | None = None) -> None:
    for measure, title, path in (
        (by_class, f"Adult, level 0.9, mean of {SPLITS} splits", "tables"),
        (over_time, "Bike rentals in 2012, level 0.9", "tables/bike_hour.csv"),
        (missed_pixels, "Membranes, 64-pixel tiles", "membranes.npz"),
    ):
        if only in (None, measure.__name__):
            results, sizes = measure(data / path), {"Mean set size": ".2f", "Median width": ".0f"}
            formats = {key: sizes.get(key, ".1%") for key in next(iter(results.values()))}
            write_result(measure.__name__, formatted(title, results, formats), data, out=out)


if __name__ == "__main__":
    run(
        main,
        "a folder with membranes.npz, and tables/ with adult_train.csv, adult_test.csv and bike_hour.csv",
    )
