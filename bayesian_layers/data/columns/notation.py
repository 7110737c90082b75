"""How a table writes its numbers and dates."""

import dataclasses


@dataclasses.dataclass(frozen=True, kw_only=True)
class Notation:
    """Stored with a model, because one new row such as `8.000` or `01/02/2024` cannot show it.

    Attributes:
        separator: Of the file, if it was delimited text.
        decimal_marks: "point" or "comma", by column, where it is known.
        date_orders: "dmy" or "mdy", by column, where it is known.
        units: A currency, "%", or "fraction" for bare numbers from -1 to 1, by column.
    """

    separator: str | None = None
    decimal_marks: dict[str, str] = dataclasses.field(default_factory=dict)
    date_orders: dict[str, str] = dataclasses.field(default_factory=dict)
    units: dict[str, str] = dataclasses.field(default_factory=dict)
