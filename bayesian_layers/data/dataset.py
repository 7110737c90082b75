"""The one description of the data that a model is trained and scored on."""

import dataclasses
import functools
from typing import Any, Literal, Protocol

from bayesian_layers.data.columns.description import learn_categories
from bayesian_layers.data.copies import merge_copies
from bayesian_layers.data.rows import ArrayRows, Rows
from bayesian_layers.data.schema import Kind, Schema, Task
from bayesian_layers.data.split import add_latest
from bayesian_layers.data.statistics import learn_statistics

Form = Literal["raw", "codes", "tokens", "features"]


class Pretrained(Protocol):
    """A pretrained model that stands between a user's images or texts and the rows that a method sees."""

    def encode(self, x: Any) -> Any:
        """Inputs of the saved model, in the form of the dataset's rows."""

    def for_saving(self, model: Any) -> Any:
        """The model to keep, given one that was trained on the dataset's rows."""

    def for_scoring(self, model: Any) -> Any:
        """A saved model, for the dataset's rows."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class Dataset:
    """Rows of inputs and targets, what they mean, and which of them are held out.

    Attributes:
        schema: the columns and the target as the user has them. It is saved beside each model.
        validation: chooses the epoch and fits the noise.
        validation_is_given: whether the user named those rows, and they may thus never be trained on.
        test_is_given: likewise.
        ood: inputs unlike the training rows, without labels.
        shifted: labelled rows that were held out by a column, such as the latest ones.
        shifted_is_latest: whether they are the latest ones, from which the saved model must learn too.
        calibration: rows that choose nothing but a conformal bound.
        trial_of: for a trial's dataset, the one that it stands in for, whose size chooses the network.
        num_targets: of a regression.
        name: the sources, for titles.
        notes: sentences for the user on how the data was read.
        fingerprint: changes when the content or the order of any of the files' rows does.
        form: what `x` holds: the inputs as the schema describes them; a table's `ColumnCodes`; the ids of a
            text's tokens; or a frozen backbone's features.
        pretrained: the model that makes those tokens or features, or that is fine-tuned on the rows.
        source: under a frozen backbone, the dataset of the images or texts themselves.
    """

    schema: Schema
    train: Rows
    validation: Rows
    validation_is_given: bool = False
    test: Rows = None  # type: ignore[assignment]  # Only the command holds test rows out, and reads them.
    test_is_given: bool = True
    ood: Rows | None = None
    shifted: Rows | None = None
    shifted_is_latest: bool = False
    calibration: Rows | None = None
    trial_of: "Dataset | None" = None
    num_targets: int = 1
    name: str = ""
    notes: tuple[str, ...] = ()
    fingerprint: str = ""
    form: Form = "raw"
    pretrained: Pretrained | None = None
    source: "Dataset | None" = None

    @property
    def splits(self) -> dict[str, Rows]:
        return {name: value for name, value in vars(self).items() if isinstance(value, Rows)}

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
        """The number of classes, or of a regression's targets."""
        return len(self.class_names) or self.num_targets

    @property
    def is_table(self) -> bool:
        """Whether a row is a flat list of numbers and categories."""
        return self.form in ("features", "codes") or self.schema.is_table

    @property
    def has_strings(self) -> bool:
        """Whether the rows hold strings, which XLA cannot compile."""
        return self.form == "raw" and (self.kind == "text" or bool(self.schema.named("category")))

    @property
    def raw(self) -> "Dataset":
        """The dataset with the rows that the saved model takes."""
        return self.source or self

    @functools.cached_property
    def statistics(self) -> dict[str, Any]:
        """The arguments of the preprocessing layer, from the training rows alone."""
        return learn_statistics(self.schema, self.train, are_features=self.form == "features")

    def encode(self, x: Any) -> Any:
        """Inputs like those of `raw`, in the form of this dataset's rows."""
        return self.pretrained.encode(x) if self.pretrained else x

    def for_saving(self, model: Any) -> Any:
        """A model that was trained on this dataset's rows, for those of `raw`."""
        return self.pretrained.for_saving(model) if self.pretrained else model

    def for_scoring(self, model: Any) -> Any:
        """A saved model, for this dataset's rows."""
        return self.pretrained.for_scoring(model) if self.pretrained else model

    def with_notes(self, *notes: str) -> "Dataset":
        return dataclasses.replace(self, notes=(*self.notes, *notes))

    def with_latest_rows(self) -> "Dataset":
        """The dataset of the model that is saved. Another, without them, is scored on the shifted rows."""
        if not self.shifted_is_latest or self.shifted is None:
            return self
        others = [None if self.test_is_given else self.test, self.calibration]
        train, validation = add_latest(
            self.shifted.in_memory(),
            self.train.in_memory(),
            self.validation.in_memory(),
            [rows.in_memory() for rows in others if rows is not None],
            self.schema,
        )
        schema = learn_categories(self.schema, train.x, lambda note: None)
        return dataclasses.replace(
            self, train=train, validation=validation, schema=schema, shifted=None, shifted_is_latest=False
        )

    @property
    def can_train_on_validation(self) -> bool:
        """Whether a method that cross-validates gets the validation rows too."""
        return self.schema.is_table and not self.validation_is_given

    def for_cross_validation(self) -> "Dataset":
        """The dataset for a method that cuts its own folds from `train`, which then has no copies."""
        if not self.can_train_on_validation:
            has_copies = getattr(self.train, "groups", None) is not None
            return (
                dataclasses.replace(self, train=merge_copies(self.train.in_memory())) if has_copies else self
            )
        train = ArrayRows.joined([self.train.in_memory(), self.validation.in_memory()])
        schema = learn_categories(self.schema, train.x, lambda note: None)
        return dataclasses.replace(self, train=train, schema=schema)
