"""Reads an experiment's TOML file, and gives the settings of each of its runs.

```toml
title = "..."
like = "cifar10"                 # optional: another file, whose entries this one replaces
columns = {NLL = "test.nll"}     # a path into a method's scores; `#0` picks the first entry of a group
settings = {model = "lenet"}     # flags of `run`
full = {model = "wrn-28-10"}     # those that replace them under --full; `false` gives the default
splits = 5                       # optional: so many runs of each row, with the seeds 0, 1, ...
figures_only = true              # optional: keeps test and validation figures, and no models
chooses = true                   # optional: the row of the best validation NLL then runs on every split

[rows.rank1]                     # `method` is the row's name unless given
settings = {}                    # also `small = {}`, not used under --full, and `splits = 5`

[sets.mnist]                     # one table each
sources.data = {files = ["a.npz"], tfds = "mnist"}   # also test, ood, label_counts; a list for several
                                 # or {sklearn = "diabetes"}, which comes with scikit-learn
                                 # `rows = 1000` reads only the start of an .npz
full_sources = {}                # those that replace them under --full
test_rows = "splits.json"        # for a table with published splits
without = ["gp"]                 # rows that are left out here; also `settings`, and fewer `splits`
labels_per_class = 30            # with `figures_only`: the labels in all, a fifth of them to validate on
published.rank1 = {NLL = 0.128}
```
"""

import dataclasses
import json
import tomllib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from bayesian_layers._files import atomic_path
from bayesian_layers.experiments.config import RunError, Settings
from bayesian_layers.experiments.reproduce import FOLDER

RIDGE = "bayesian-ridge"  # A row that is scikit-learn's, for comparison. It needs `figures_only`.
_SYSTEM_FOLDERS = (Path("/usr/share/datasets/fashion-mnist"),)  # Of Debian's dataset-fashion-mnist.


def read_protocol(name: str) -> dict[str, Any]:
    protocol = tomllib.loads((FOLDER / f"{name}.toml").read_text(encoding="utf-8"))
    return read_protocol(protocol["like"]) | protocol if "like" in protocol else protocol


@dataclasses.dataclass(frozen=True)
class Experiment:
    """A protocol, with the user's data folders, `--full`, strategy and output folder."""

    protocol: dict[str, Any]
    folders: Sequence[Path]
    full: bool
    strategy: str
    out: Path

    def splits(self, data_set: str, row: str | None = None) -> range:
        """The numbers of the splits that a row runs on; without a row, all of them."""
        most = self.protocol["sets"][data_set].get("splits", self.protocol.get("splits", 1))
        if row is None or self.full:
            return range(most)
        return range(min(most, self.protocol["rows"][row].get("splits", most)))

    def rows(self, data_set: str) -> list[str]:
        without = self.protocol["sets"][data_set].get("without", ())
        return [row for row in self.protocol["rows"] if row not in without]

    def folder(self, data_set: str, row: str, split: int) -> Path:
        """Where a row's method is trained. Rows of the same settings share a run, and so a plain network."""
        rows = self.protocol["rows"]
        first = next(other for other in rows if self._own_settings(other) == self._own_settings(row))
        run = self._split_folder(data_set, split) / (first if self._own_settings(row) else "shared")
        return run / self._method(row)

    def settings(self, data_set: str, row: str, split: int) -> Settings:
        """Finds the data, and for a published split writes its two tables."""
        flags = self.protocol["settings"] | (self.protocol.get("full", {}) if self.full else {})
        entry = self.protocol["sets"][data_set]
        flags |= entry.get("settings", {}) | self._own_settings(row) | self.sources(data_set)
        if "splits" in self.protocol:
            flags["seed"] = split
        if name := entry.get("test_rows"):
            flags |= self._write_split(Path(flags["data"][0]), name, data_set, split)
        flags = {flag: value for flag, value in flags.items() if value is not False} | {
            "strategy": self.strategy
        }
        out = self.folder(data_set, row, split).parent
        return Settings(**flags, method=(self._method(row),), out=str(out))

    def sources(self, data_set: str) -> dict[str, Any]:
        """The flags that name data. Files in the folders come before TFDS."""
        entry = self.protocol["sets"][data_set]
        wanted = entry["sources"] | (entry.get("full_sources", {}) if self.full else {})
        found: dict[str, Any] = {
            flag: [
                name for one in (each if isinstance(each, list) else [each]) for name in self._resolve(one)
            ]
            for flag, each in wanted.items()
        }
        return found | {"label_counts": next(iter(found.get("label_counts", ())), None)}

    def _resolve(self, source: dict[str, Any]) -> Iterator[str]:
        paths = [self._find(name) for name in source.get("files", ())]
        if paths and all(paths):
            yield from (
                self._start_of(path, source["rows"]) if "rows" in source else str(path) for path in paths
            )
        elif "sklearn" in source:
            yield self._bundled(source["sklearn"])
        elif "tfds" in source:
            yield source["tfds"]
        elif not source.get("optional"):
            raise self._missing(source["files"])

    def _start_of(self, path: Any, rows: int) -> str:
        if not (part := self.out / f"{path.stem}_first_{rows}.npz").exists():
            with np.load(path) as arrays, atomic_path(part) as scratch:
                np.savez(scratch, image=arrays["image"][:rows], label=arrays["label"][:rows])
        return str(part)

    def _bundled(self, name: str) -> str:
        """What `--data` takes for one of scikit-learn's own data sets."""
        if name == "digits":
            return name
        from sklearn import datasets  # Slow to import.

        found, path = getattr(datasets, f"load_{name}")(), self.out / f"{name}.csv"
        with atomic_path(path) as scratch:
            rows, header = np.column_stack([found.data, found.target]), [*found.feature_names, "target"]
            np.savetxt(scratch, rows, "%.8g", ",", header=",".join(header), comments="")
        return str(path)

    def _find(self, name: str) -> Path | None:
        return next((f / name for f in (*self.folders, *_SYSTEM_FOLDERS) if (f / name).exists()), None)

    @staticmethod
    def _missing(names: Sequence[str]) -> RunError:
        return RunError(
            f"This experiment needs {', '.join(names)}, which TFDS does not have. Give the folder that holds "
            "it with --data; docs/results.md says where the files come from."
        )

    def _method(self, row: str) -> str:
        return self.protocol["rows"][row].get("method", row)

    def _own_settings(self, row: str) -> dict[str, Any]:
        entry = self.protocol["rows"][row]
        return entry.get("settings", {}) | ({} if self.full else entry.get("small", {}))

    def _split_folder(self, data_set: str, split: int) -> Path:
        folder = self.out / data_set if len(self.protocol["sets"]) > 1 else self.out
        return folder / f"split{split}" if len(self.splits(data_set)) > 1 else folder

    def _write_split(self, table: Path, listing: str, data_set: str, split: int) -> dict[str, list[str]]:
        if (path := self._find(listing)) is None:
            raise self._missing([listing])
        header, *lines = table.read_text(encoding="utf-8-sig").strip().splitlines()
        try:
            test = set(json.loads(path.read_text(encoding="utf-8-sig"))[split])
            if not test or not test <= set(range(len(lines))):
                raise ValueError(f"split {split} does not")
        except (ValueError, LookupError, TypeError) as error:
            raise RunError(
                f"Expected {path} to list, for each of {self.protocol['splits']} splits, some row numbers "
                f"from 0 to {len(lines) - 1} ({error})."
            ) from error
        folder = self._split_folder(data_set, split)
        for flag in "data", "test":
            kept = [line for number, line in enumerate(lines) if (number in test) == (flag == "test")]
            with atomic_path(folder / f"{flag}.csv") as scratch:
                scratch.write_text("\n".join([header, *kept, ""]), encoding="utf-8")
        return {flag: [str(folder / f"{flag}.csv")] for flag in ("data", "test")}
