"""More labels or classes on a frozen backbone make a new version of a run. It is compared with the last."""

import hashlib
from pathlib import Path
from typing import Any

import numpy as np

from bayesian_layers.data import ArrayRows, Dataset
from bayesian_layers.evaluation.paired import paired_interval
from bayesian_layers.experiments.running import folder
from bayesian_layers.experiments.running.folder import HELD_OUT
from bayesian_layers.model import BayesianModel
from bayesian_layers.training.few_labels import CrossValidation, learned_splits
from bayesian_layers.training.methods import METHODS

_ROWS = "rows.json"
_LABELLED = ("train", "validation", "test", "calibration", "shifted")
_RESAMPLES = 1000


def has_versions(dataset: Dataset) -> bool:
    is_stored = isinstance(dataset.raw.train, ArrayRows) and isinstance(dataset.raw.test, ArrayRows)
    return dataset.form == "features" and dataset.task == "classification" and is_stored


def row_keys(dataset: Dataset, splits: Any = _LABELLED) -> list[str]:
    """A hash of each row's content and of its class's name. A class's number may change."""
    keys = []
    for rows in filter(None, map(dataset.raw.splits.get, splits)):
        if isinstance(rows, ArrayRows):
            contents = type(rows)(rows.x, np.zeros_like(rows.y)).hashes()
            named = zip(contents, np.array(dataset.class_names)[rows.y], strict=True)
            keys += [hashlib.sha256(f"{content} {name}".encode()).hexdigest()[:16] for content, name in named]
    return keys


def make_way(out: Path, keys: list[str]) -> int:
    """If most of the run's rows are still there, moves its files to `versions/N`, and gives the next N.

    The exports stay where they are, since a server may be reading them. After a kill it goes on.
    """
    before, now = set((folder.whole_json(out / _ROWS) or {}).get("rows", ())), set(keys)
    if before == now or 2 * len(before & now) <= len(before):
        return 0
    kept = out / folder.VERSIONS / str(folder.version(out))
    own = [path for name in METHODS.names() for path in (out / name).glob("*") if path.name != "serving"]
    for path in *own, *out.glob("results.json"), *out.glob("report.html"):
        (target := kept / path.relative_to(out)).parent.mkdir(parents=True, exist_ok=True)
        path.rename(target)
    taken = [int(path.name) for path in (kept, *out.glob("*/serving/*")) if path.name.isdecimal()]
    print(
        f"{len(now - before):,} labelled rows are new, and {len(before - now):,} have gone. This is version "
        f"{max(taken) + 1} of the run; the one before is now in {kept}.",
        flush=True,
    )
    return max(taken) + 1


def record_rows(out: Path, keys: list[str]) -> None:
    folder.write_json(out / _ROWS, {"rows": sorted(set(keys))})


def compare_with_last(
    place: Path, model: BayesianModel, dataset: Dataset, validated: CrossValidation | None
) -> dict[str, Any]:
    """Stores how a method did on each held-out row, and compares that with the version before.

    Returns:
        For `scores.json`: on the rows that both held out, each figure's `old`, `new`, and the 95% `interval`
        of new less old. It is empty if there are no such rows.
    """
    if validated:
        keys, predictive, y = row_keys(dataset, learned_splits(dataset)), validated.predictive, validated.y
    else:
        keys, (x, y) = row_keys(dataset, ["test"]), dataset.test.arrays()
        predictive = dataset.for_scoring(model).predictive(x)
    losses = -np.asarray(predictive.log_prob(y), np.float64)
    figures = np.stack([losses.round(6), np.argmax(predictive.mean, 1) == y], 1)
    now = dict(zip(keys, figures.tolist(), strict=True))
    folder.write_json(place / HELD_OUT, now)
    earlier = (place.parent / folder.VERSIONS).glob(f"*/{place.name}/{HELD_OUT}")
    number = max((int(path.parts[-3]) for path in earlier if path.parts[-3].isdecimal()), default=0)
    before = folder.whole_json(place.parent / folder.VERSIONS / str(number) / place.name / HELD_OUT) or {}
    if len(shared := sorted(before.keys() & now.keys())) < 2:
        return {}
    counts = np.random.default_rng(0).multinomial(
        len(shared), np.full(len(shared), 1 / len(shared)), _RESAMPLES
    )
    weights = np.vstack([np.ones(len(shared)), counts]) / len(shared)
    old, new = (weights @ np.array([answers[key] for key in shared]) for answers in (before, now))
    found: dict[str, Any] = {"version": number, "rows": len(shared)}
    for column, name in enumerate(("nll", "accuracy")):
        interval = paired_interval(old[:, column], new[:, column], len(shared), is_share=name == "accuracy")
        found[name] = {"old": old[0, column], "new": new[0, column], "interval": list(map(float, interval))}
    return found
