"""The one exception that reading data raises."""

from collections.abc import Iterable


class DataError(ValueError):
    """Data that cannot be used as given. The message is one line that names the cause and the fix."""

    def __init__(self, message: str) -> None:
        super().__init__(" ".join(message.splitlines()))


def listed(values: Iterable[object], limit: int = 8) -> str:
    """The first few values, quoted, for a message."""
    shown = [repr(str(value)[:60]) for value in values]
    more = f" and {len(shown) - limit} more" if len(shown) > limit else ""
    return ", ".join(shown[:limit]) + more
