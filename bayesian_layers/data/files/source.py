"""The interface of one file, folder or named data set."""

import abc
import dataclasses
from collections.abc import Callable
from typing import Literal

import numpy as np

from bayesian_layers.data.files.read_options import ReadOptions
from bayesian_layers.data.rows import Features
from bayesian_layers.data.schema import Schema

Role = Literal["train", "validation", "test", "ood"]


def label_name(value: float) -> str:
    """The name of a class that is stored as a number."""
    return np.format_float_positional(value + 0.0, trim="-")


@dataclasses.dataclass(frozen=True)
class Labels:
    """A source's targets, as it stores them.

    Attributes:
        values: `[rows]`; float64 with NaN where missing, or `str` objects with "" where missing.
        where: Names a row's place in the source, for messages.
        names: If given, `values` are indices into it.
        are_classes: The source itself says that these are classes.
    """

    values: np.ndarray
    where: Callable[[int], str]
    names: tuple[str, ...] = ()
    are_classes: bool = False

    @property
    def are_text(self) -> bool:
        return self.values.dtype == object

    @property
    def present(self) -> np.ndarray:
        return self.values != "" if self.are_text else ~np.isnan(self.values)

    def without_missing(self) -> "Labels":
        rows = np.flatnonzero(self.present)
        return dataclasses.replace(self, values=self.values[rows], where=lambda row: self.where(rows[row]))


class Source(abc.ABC):
    """One file, folder or named data set. The first `--data` source defines the schema for all others."""

    def __init__(self, name: str, options: ReadOptions) -> None:
        self.name, self.options = name, options

    @abc.abstractmethod
    def describe(self) -> Schema:
        """The inputs and the target's name. Classes and categories are filled in later, from the rows."""

    @abc.abstractmethod
    def features(self, schema: Schema) -> Features:
        """Every row, as `schema` describes it."""

    @abc.abstractmethod
    def labels(self, schema: Schema) -> Labels:
        """Every row's target."""

    def own_split(self, role: Role) -> "Source | None":
        """The source's predefined split for this role, such as a `test` folder, if it has one."""
        return None
