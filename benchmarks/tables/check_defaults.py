"""What each default for a small table is worth, on tables that were not used to choose it.

Each line changes one rule or constant of `training/defaults.py`, and gives the change in the test NLL. Above
zero, the default is the better. A cell is empty where the change leaves the plan as it was.
"""

import dataclasses
import functools
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import pandas as pd
from _results import markdown, run, write_result

from bayesian_layers.data import Dataset, read_frame
from bayesian_layers.data.columns.frames import frame_inputs
from bayesian_layers.training import defaults, trainer
from bayesian_layers.training.options import TrainingOptions
from bayesian_layers.training.workspace import Workspace

ROWS, TEST_ROWS = 700, 3000


def off(rule: str) -> Callable[[], Any]:
    return lambda: mock.patch.object(defaults, rule, lambda planner: None)


def constant(name: str, value: float) -> Callable[[], Any]:
    return lambda: mock.patch.object(defaults, name, value)


def times(field: str, factor: float) -> Callable[[], Any]:
    def changed(*arguments: Any, **options: Any) -> defaults.Planner:
        planner = defaults.choose_plan(*arguments, **options)
        value = getattr(planner.plan, field)
        planner.derive(**{field: type(value)(value * factor)})
        return planner

    return lambda: mock.patch.object(trainer, "choose_plan", changed)


# Each change, with the method and the options under which its rule applies.
CHANGES: dict[str, tuple[Callable[[], Any], dict[str, Any]]] = {
    "no input noise": (off("_input_noise"), {}),
    "one weight decay for all tables": (off("_weight_decay"), {}),
    "three times the decay": (times("weight_decay", 3), {}),
    "a third of the decay": (times("weight_decay", 1 / 3), {}),
    "the full decay for few columns": (constant("_FEW_COLUMNS", 1), {}),
    "a quarter of the decay, if heteroscedastic": (times("weight_decay", 0.25), {"heteroscedastic": True}),
    "the full decay for batches of 16": (constant("_USUAL_BATCH", 1), {"batch_size": 16}),
    "the full rate for BatchEnsemble's factors": (
        constant("_DECAY_AT_FULL_RATE", math.inf),
        {"method": "batch-ensemble"},
    ),
    "the epoch of the lowest validation loss": (times("tolerance", 0), {}),
    "half the steps": (times("epochs", 0.5), {}),
    "three times the rate": (times("learning_rate", 3), {}),
}


def tables(data: Path) -> dict[str, tuple[pd.DataFrame, np.ndarray]]:
    """Classes are whole numbers."""
    names = ("wages", "hotel_rates", "medical_spending")
    wages, hotel, medical = (pd.read_csv(data / f"tables/{name}.csv") for name in names)
    with np.load(data / "mnist_test.npz") as mnist:
        pixels, digits = mnist["image"].reshape(-1, 7, 4, 7, 4).mean((2, 4)), mnist["label"].astype(int)
    return {
        "wages, 3 columns": (wages[["exp", "wks", "ed"]], wages["lwage"].to_numpy()),
        "hotel rates": (hotel.iloc[:, :-1].select_dtypes("number"), hotel.iloc[:, -1].to_numpy()),
        "any medical spending": (medical.iloc[:, :-1], (medical["med"] > 0).to_numpy(int)),
        "MNIST at 7 by 7": (pd.DataFrame(pixels.reshape(-1, 49)), digits),
    }


@dataclasses.dataclass
class Split:
    dataset: Dataset
    x: pd.DataFrame
    y: np.ndarray
    found: dict[str, np.ndarray] = dataclasses.field(default_factory=dict)

    @classmethod
    def of(cls, x: pd.DataFrame, y: np.ndarray) -> "Split":
        train, test, _ = np.split(np.random.default_rng(0).permutation(len(y)), [ROWS, ROWS + TEST_ROWS])
        names = [str(label) for label in np.unique(y)] if y.dtype.kind == "i" else []
        read = functools.partial(read_frame, class_names=names, groups=False, time=False)
        return cls(read(x.iloc[train], y[train] if names else y[train, None]), x.iloc[test], y[test])

    def nll(self, method: str = "deterministic", **given: Any) -> np.ndarray:
        """Of each test row. Equal plans are trained once."""
        options, workspace = TrainingOptions(**given), Workspace(quiet_seconds=math.inf)
        key = method + repr(trainer.plan_job(method, self.dataset, options, workspace)[0].plan)
        if key not in self.found:
            model = trainer.train(method, self.dataset, options, workspace=workspace).model
            predictive = model.predictive(frame_inputs(self.x, self.dataset.schema))
            self.found[key] = -np.asarray(predictive.log_prob(self.y), np.float64)
        return self.found[key]


def cell(split: Split, change: Callable[[], Any], options: dict[str, Any]) -> str:
    if split.dataset.task != "regression" and "heteroscedastic" in options:
        return ""
    usual = split.nll(**options)
    with change():
        gaps = split.nll(**options) - usual
    return f"{gaps.mean():+.3f} ± {gaps.std() / len(gaps) ** 0.5:.3f}" if gaps.any() else ""


def main(data: Path, out: Path) -> None:
    splits = {name: Split.of(*table) for name, table in tables(data).items()}
    lines = [["NLL at the defaults", *(f"{split.nll().mean():.3f}" for split in splits.values())]]
    for name, how in CHANGES.items():
        lines.append([name, *(cell(split, *how) for split in splits.values())])
        print(*lines[-1], sep="  ", flush=True)
    write_result("defaults", markdown([f"{ROWS} rows, one split", *splits], lines), data, out=out)


if __name__ == "__main__":
    run(main, "the folder that holds tables/ and mnist_test.npz")
