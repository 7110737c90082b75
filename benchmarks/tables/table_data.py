"""The benchmark's tables and their splits. Every library reads them through here."""

import json
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

# The number of splits of each. A small table's figures vary too much from one to the next.
SPLITS = {"adult": 1, "california": 1, "bike": 1, "kin8nm": 1, "concrete": 3, "energy": 3, "yacht": 3}
_FILES = {"california": "california.csv", "bike": "bike_hour.csv"}


class Fold(NamedTuple):
    x: pd.DataFrame
    y: np.ndarray
    x_test: pd.DataFrame
    y_test: np.ndarray

    @property
    def has_classes(self) -> bool:
        return self.y.dtype == object


def load(folder: Path, name: str, split: int) -> Fold:
    """Adult's own split; a random fifth of California and of the bike counts; the standard UCI splits."""
    if name == "adult":
        parts = [pd.read_csv(folder / f"tables/adult_{part}.csv") for part in ("train", "test")]
        frame = pd.concat(parts, ignore_index=True)
        test = np.arange(len(parts[0]), len(frame))
    elif name in _FILES:
        frame = pd.read_csv(folder / "tables" / _FILES[name], parse_dates=["dteday"] * (name == "bike"))
        test = np.random.default_rng(split).permutation(len(frame))[: len(frame) // 5]
    else:
        frame = pd.read_csv(folder / f"uci/{name}.csv")
        test = np.array(json.loads((folder / f"uci/{name}.test_rows.json").read_text())[split])
    is_test = np.isin(np.arange(len(frame)), test)
    x, y = frame.iloc[:, :-1], frame.iloc[:, -1].to_numpy(object if name == "adult" else float)
    return Fold(x[~is_test], y[~is_test], x[is_test], y[is_test])
