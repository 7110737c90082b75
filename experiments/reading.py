"""The flags that say how files are read, which the command's settings and the readers share."""

import dataclasses
from collections.abc import Sequence


@dataclasses.dataclass(frozen=True, kw_only=True)
class Reading:
    """One field for each flag (docs/data.md). None leaves the choice to the data."""

    target: str | None = None
    text_column: str | None = None
    categorical: Sequence[str] = ()
    ignore: Sequence[str] = ()
    decimal: str | None = None
    date_order: str | None = None
    image_size: int | None = None
