"""The user's say in how files are read."""

import dataclasses
from collections.abc import Sequence

from bayesian_layers.experiments.data.errors import DataError


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options:
    """The reading flags (see `load_problem`), and the notes that reading leaves for the user."""

    target: str | None = None
    split_column: str | None = None
    text_column: str | None = None
    categorical: Sequence[str] = ()
    ignore: Sequence[str] = ()
    decimal: str | None = None
    date_order: str | None = None
    image_size: int | None = None
    wants: str | None = None
    notes: list[str] = dataclasses.field(default_factory=list)

    def __post_init__(self) -> None:
        for flag, value, choices in (
            ("--decimal", self.decimal, ("point", "comma")),
            ("--date-order", self.date_order, ("dmy", "mdy")),
        ):
            if value is not None and value not in choices:
                raise DataError(f"{flag} is {' or '.join(choices)}, not {value!r}.")
        if self.image_size is not None and self.image_size < 1:
            raise DataError(f"--image-size is a positive number of pixels, not {self.image_size}.")

    def note(self, sentence: str) -> None:
        if sentence not in self.notes:
            self.notes.append(sentence)
