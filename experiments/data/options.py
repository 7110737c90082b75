"""The options that the file readers take."""

import dataclasses

from bayesian_layers.experiments.config import Reading
from bayesian_layers.experiments.data.errors import DataError


@dataclasses.dataclass(frozen=True, kw_only=True)
class ReadOptions(Reading):
    """The flags that say how files are read. Readers add their messages for the user to `notes`."""

    split_column: str | None = None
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
