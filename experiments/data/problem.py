"""Everything that training and scoring need to know about the data."""

import dataclasses
from typing import Any

from bayesian_layers.experiments.data.schema import Kind, Schema, Task
from bayesian_layers.recipes.splits import Split


@dataclasses.dataclass(frozen=True)
class Problem:
    """Splits of raw inputs, and the preprocessing that a network starts with.

    ```python
    inputs = problem.keras_inputs()
    features = problem.preprocess(inputs)   # float32
    network = keras.Model(inputs, body(features))
    ```

    Attributes:
        name: The sources, for titles.
        schema: Saved beside each model, by `schema.save(folder)`.
        statistics: Arguments of the preprocessing layer, from the training rows alone.
        fingerprint: Changes when the content or order of any split does.
        notes: Sentences for the user on how the data was read.
        shifted: Labelled rows held out by a column, such as the latest ones, to score under natural shift.
        calibration: Rows that choose nothing but the conformal bound.
    """

    name: str
    schema: Schema
    train: Split
    validation: Split
    test: Split
    ood: Split | None
    statistics: dict[str, Any]
    fingerprint: str
    notes: tuple[str, ...]
    shifted: Split | None = None
    calibration: Split | None = None

    @property
    def splits(self) -> dict[str, Split]:
        return {name: value for name, value in vars(self).items() if isinstance(value, Split)}

    @property
    def kind(self) -> Kind:
        return self.schema.kind

    @property
    def task(self) -> Task:
        return self.schema.task

    @property
    def class_names(self) -> tuple[str, ...]:
        return self.schema.class_names

    @property
    def num_outputs(self) -> int:
        """The number of classes, or 1 for regression."""
        return len(self.class_names) or 1

    @property
    def labelled_splits(self) -> list[Split]:
        return [
            split for split in (self.train, self.validation, self.test, self.shifted) if split is not None
        ]

    @property
    def is_table(self) -> bool:
        return self.kind in ("table", "numeric") and len(self.schema.shape) == 1

    @property
    def has_strings(self) -> bool:
        """Whether inputs hold strings, which XLA cannot compile."""
        return self.kind == "text" or bool(self.schema.named("category"))

    def keras_inputs(self) -> Any:
        """A fresh `keras.Input`, or a dict of them, that matches the splits' `x`."""
        import keras

        if self.kind == "text":
            return keras.Input((), dtype="string", name="text")
        if self.kind == "table":
            from bayesian_layers.tabular.encoder import table_inputs

            return table_inputs(len(self.schema.named("number", "date")), len(self.schema.named("category")))
        return keras.Input(self.schema.shape, dtype="float32", name="image" if self.kind == "image" else "x")

    def preprocess(self, inputs: Any) -> Any:
        """Applies a fresh, weightless preprocessing layer. Text passes through, for the model's tokenizer."""
        import keras

        if self.kind == "text":
            return inputs
        if self.kind == "table":
            from bayesian_layers.tabular.encoder import TableEncoder

            return TableEncoder(**self.statistics)(inputs)
        return keras.layers.Rescaling(**self.statistics, dtype="float32")(inputs)

    # Under a frozen backbone the rows are features, and a subclass goes between them and the user's own.

    @property
    def raw(self) -> "Problem":
        """The problem with the rows that a saved model takes."""
        return self

    def prepare(self) -> None:
        """Does any slow work on the rows, once the flags have been checked."""

    def encode(self, x: Any) -> Any:
        """Inputs like those of `raw`, as this problem has them."""
        return x

    def for_saving(self, model: Any) -> Any:
        """A model that was trained on this problem's rows, for those of `raw`."""
        return model

    def for_scoring(self, model: Any) -> Any:
        """A saved model, for this problem's rows."""
        return model
