"""The benchmark's tables and their splits. Every library reads them through here."""

import json
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

# The number of splits of each. Figures vary too much between splits where rows, or large amounts, are few.
TIDY = {"adult": 1, "california": 1, "bike": 1, "kin8nm": 1, "concrete": 3, "energy": 3, "yacht": 3}
AMOUNTS = {"medical spending": 3, "claim costs": 3, "claim counts": 3}
NEW_ROWS = {"wages": 1, "wages without IDs": 1, "hotel rates": 1}
SPLITS = TIDY | AMOUNTS | NEW_ROWS
_FILES = {
    "california": "california.csv",
    "bike": "bike_hour.csv",
    "medical spending": "medical_spending.csv",
    "claim costs": "motorcycle_claims.csv",
    "claim counts": "motorcycle_claims.csv",
    "wages": "wages.csv",
    "wages without IDs": "wages.csv",
    "hotel rates": "hotel_rates.csv",
}


class Fold(NamedTuple):
    """Training and test rows.

    Attributes:
        groups, time: each training row's, where the test rows are of new groups or of a later time.
        exposure: the column that is one.
    """

    name: str
    x: pd.DataFrame
    y: np.ndarray
    x_test: pd.DataFrame
    y_test: np.ndarray
    groups: np.ndarray | None = None
    time: np.ndarray | None = None
    exposure: str | None = None

    @property
    def has_classes(self) -> bool:
        return self.y.dtype == object


def _read(folder: Path, name: str) -> pd.DataFrame:
    frame = pd.read_csv(folder / "tables" / _FILES[name])
    for column in frame.columns.intersection(["dteday", "arrival_date"]):
        frame[column] = pd.to_datetime(frame[column])
    if name == "claim counts":  # A claim with no exposure has an infinite deviance under any offset.
        return frame[frame["duration"] > 0].drop(columns="skadkost").reset_index(drop=True)
    return frame.drop(columns="antskad", errors="ignore")


def load(folder: Path, name: str, split: int) -> Fold:
    """Adult's and UCI's own splits; a fifth of the people; a hotel's last two months; else a random fifth."""
    random = np.random.default_rng(split)
    if name == "adult":
        parts = [pd.read_csv(folder / f"tables/adult_{part}.csv") for part in ("train", "test")]
        frame = pd.concat(parts, ignore_index=True)
        test = np.arange(len(parts[0]), len(frame))
    elif name not in _FILES:
        frame = pd.read_csv(folder / f"uci/{name}.csv")
        test = np.array(json.loads((folder / f"uci/{name}.test_rows.json").read_text())[split])
    elif "person" in (frame := _read(folder, name)):
        people = random.permutation(frame["person"].unique())
        test = np.flatnonzero(frame["person"].isin(people[: len(people) // 5]))
    elif "arrival_date" in frame:
        test = np.flatnonzero(frame["arrival_date"] >= "2017-07-01")
    else:
        test = random.permutation(len(frame))[: len(frame) // 5]
    is_test = np.isin(np.arange(len(frame)), test)
    x, y = frame.iloc[:, :-1], frame.iloc[:, -1].to_numpy(object if name == "adult" else float)
    groups, time = (x[c][~is_test].to_numpy() if c in x else None for c in ("person", "arrival_date"))
    x = x.drop(columns="person") if name == "wages without IDs" else x
    exposure = "duration" if name == "claim counts" else None
    return Fold(name, x[~is_test], y[~is_test], x[is_test], y[is_test], groups, time, exposure)
