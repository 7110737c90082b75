"""What a recipe needs to know about the data."""

import dataclasses
from typing import Any, Protocol

from bayesian_layers.recipes.splits import Split
from bayesian_layers.tabular.encoder import TableEncoder, table_inputs


class TrainingData(Protocol):
    """Rows of raw inputs, and the preprocessing that a network starts with."""

    @property
    def train(self) -> Split: ...

    @property
    def validation(self) -> Split: ...

    @property
    def labelled_splits(self) -> list[Split]:
        """Every split that will be trained on or scored."""

    @property
    def task(self) -> str:
        """`classification` or `regression`."""

    @property
    def num_outputs(self) -> int:
        """The number of classes, or of a regression's targets."""

    @property
    def is_table(self) -> bool:
        """Whether a row is a flat list of numbers and categories."""

    @property
    def has_strings(self) -> bool:
        """Whether the inputs hold strings, which XLA cannot compile."""

    @property
    def statistics(self) -> dict[str, Any]:
        """The arguments of the preprocessing layer."""

    def keras_inputs(self) -> Any:
        """A fresh `keras.Input`, or a dict of them, that matches the rows."""

    def preprocess(self, inputs: Any) -> Any:
        """Applies a fresh, weightless preprocessing layer."""


class Pretrained(Protocol):
    """A checkpoint that stands in for the architecture."""

    def network(self, outputs: int, method: Any) -> Any:
        """A fresh copy under a method's layer factory, with a new head."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class TableData:
    """`TrainingData` of a table in memory.

    Attributes:
        statistics: the arguments of `TableEncoder`.
    """

    train: Split
    validation: Split
    task: str
    num_outputs: int
    statistics: dict[str, Any]
    is_table: bool = True

    @property
    def labelled_splits(self) -> list[Split]:
        return [self.train, self.validation]

    @property
    def has_strings(self) -> bool:
        return bool(self.statistics.get("vocabularies"))

    def keras_inputs(self) -> Any:
        return table_inputs(len(self.statistics.get("mean", ())), len(self.statistics["vocabularies"]))

    def preprocess(self, inputs: Any) -> Any:
        return TableEncoder(**self.statistics)(inputs)
