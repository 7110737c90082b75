"""Checks of the arguments that users pass. Each error names the argument."""

from typing import Any


def require_positive(**values: Any) -> None:
    """Raises unless every value is a finite number above zero, or None."""
    for name, value in values.items():
        if value is not None and not 0 < value < float("inf"):
            raise ValueError(f"Expected `{name}` to be a positive number. Received: {value!r}")


def require_count(**values: Any) -> None:
    """Raises unless every value is a whole number above zero, or None."""
    for name, value in values.items():
        if value is not None and (isinstance(value, bool) or not hasattr(value, "__index__") or value < 1):
            raise ValueError(f"Expected `{name}` to be a positive integer. Received: {value!r}")


def require_level(**values: float) -> None:
    """Raises unless every value is strictly between 0 and 1."""
    for name, value in values.items():
        if not 0 < value < 1:
            raise ValueError(f"Expected `{name}` between 0 and 1; got {value!r}.")


def require_choice(name: str, value: Any, choices: tuple[str, ...]) -> None:
    """Raises unless the argument `name` is one of `choices`."""
    if value not in choices:
        raise ValueError(f"Expected `{name}` to be one of {choices}. Received: {value!r}")
