"""The options that the file readers take."""

import dataclasses
from collections.abc import Callable, Sequence

from bayesian_layers.data.columns.hints import Advice, Hints
from bayesian_layers.data.errors import DataError
from bayesian_layers.data.roles import Roles

_NO_COLUMN = ("", "none", "false")
_ADVICE = Advice(
    categorical="pass --categorical {column!r}",
    ignore="pass --ignore {column!r}",
    decimal="Pass --decimal point or --decimal comma.",
    date_order="Pass --date-order dmy or --date-order mdy.",
)


@dataclasses.dataclass(frozen=True, kw_only=True)
class ReadOptions:
    """The flags that say how files are read. Readers add their messages for the user to `notes`.

    Attributes:
        backbone_size: under a pretrained backbone, gives the height and width of its images. Only a reader
            of images calls it, since that loads the backbone.
        fills_merged: False to resume a run of version 0.2, which read a workbook's merged cells as missing.
    """

    target: str | None = None
    text_column: str | None = None
    categorical: Sequence[str] = ()
    ignore: Sequence[str] = ()
    decimal: str | None = None
    date_order: str | None = None
    image_size: int | None = None
    split_column: str | None = None
    groups: str | None = None
    time: str | None = None
    exposure: str | None = None
    task: str | None = None
    wants: str | None = None
    backbone_size: Callable[[], tuple[int, int]] | None = None
    fills_merged: bool = True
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

    @property
    def roles(self) -> Roles:
        given = (self.groups, self.time, self.exposure)
        groups, time, exposure = (
            one if one is None else one.lower() not in _NO_COLUMN and one for one in given
        )
        return Roles(groups, time, exposure, "--{}")

    @property
    def hints(self) -> Hints:
        return Hints(
            note=self.note,
            categorical=self.categorical,
            decimal=self.decimal,
            date_order=self.date_order,
            advice=_ADVICE,
        )

    def note(self, sentence: str) -> None:
        if sentence not in self.notes:
            self.notes.append(sentence)
