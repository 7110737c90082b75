"""Names and labels that differ only in how they were typed."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable


def fold(text: str) -> str:
    """Drops letter case, character width, runs of spaces or underscores, and a final period."""
    return " ".join(unicodedata.normalize("NFKC", text).casefold().replace("_", " ").split()).removesuffix(
        "."
    )


def words(name: str) -> str:
    """A column's name in lower case, with a space between its words: `birthDate` gives `birth date`."""
    return " ".join(re.findall(r"[^\W_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name))).lower()


def _by_fold(values: Iterable[str]) -> dict[str, list[str]]:
    groups = defaultdict(list)
    for value in values:
        groups[fold(value)].append(value)
    return groups


def match_spelling(values: Iterable[str], known: Iterable[str]) -> dict[str, str]:
    """Maps each value to its known spelling: itself, or else the only known value with the same `fold`."""
    exact = set(known)
    groups = _by_fold(exact)
    matches = {value: [value] if value in exact else groups[fold(value)] for value in values}
    return {value: found[0] for value, found in matches.items() if len(found) == 1}


def look_alikes(values: Iterable[str]) -> list[str]:
    """The first group of distinct values with the same `fold`. Single letters, such as grades, are exempt."""
    return next((group for key, group in _by_fold(values).items() if len(group) > 1 and len(key) > 1), [])
