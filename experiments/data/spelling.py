"""Names and labels that differ only in how they were typed."""

import unicodedata
from collections import defaultdict
from collections.abc import Iterable


def fold(text: str) -> str:
    """Drops letter case, character width, runs of spaces or underscores, and a final period."""
    return " ".join(unicodedata.normalize("NFKC", text).casefold().replace("_", " ").split()).removesuffix(
        "."
    )


def _by_fold(values: Iterable[str]) -> dict[str, list[str]]:
    groups = defaultdict(list)
    for value in values:
        groups[fold(value)].append(value)
    return groups


def respell(values: Iterable[str], known: Iterable[str]) -> dict[str, str]:
    """Maps each value to itself if it is known, else to the one known value that folds alike, if any."""
    exact = set(known)
    groups = _by_fold(exact)
    matches = {value: [value] if value in exact else groups[fold(value)] for value in values}
    return {value: found[0] for value, found in matches.items() if len(found) == 1}


def look_alikes(values: Iterable[str]) -> list[str]:
    """The first distinct values that fold alike. Single letters, where case means something, are exempt."""
    return next((group for key, group in _by_fold(values).items() if len(group) > 1 and len(key) > 1), [])
