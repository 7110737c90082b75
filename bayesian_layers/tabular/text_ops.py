"""Reads categories and ISO dates inside a SavedModel, with the results of `data/columns/`."""

import functools
import unicodedata
from collections import Counter
from collections.abc import Callable, Mapping, Sequence

import numpy as np
import tensorflow as tf

from bayesian_layers.data.columns import serial_dates
from bayesian_layers.data.columns.column_text import NO_VALUE
from bayesian_layers.data.columns.spelling import fold

_SPACES = r"[\t-\r\x1c-\x1f\x{85}\pZ]+"  # What `str.split` takes for one.
_CODE_POINTS = 0x30000  # No later character has a case or a decomposition.
_DATE = (
    r"^(\d{4})[-/.](\d\d?)(?:[-/.](\d\d?)"
    r"(?:[T ](\d\d?)(?::(\d\d)(?::(\d\d(?:\.\d+)?))?)? ?(?:Z|UTC|([-+])(\d\d):?(\d\d)?)?)?)?$"
)


def trimmed(text: tf.Tensor) -> tf.Tensor:
    valid = tf.strings.unicode_transcode(text, "UTF-8", "UTF-8")
    return tf.strings.regex_replace(
        tf.strings.regex_replace(valid, r"\x00", ""), f"^{_SPACES}|{_SPACES}$", ""
    )


def known_spelling(text: tf.Tensor, known: Sequence[str]) -> tf.Tensor:
    """`match_spelling` for strings `[rows]`. One that matches nothing is only trimmed."""
    text = trimmed(text)
    if not known:
        return text
    exact = {_decomposed(value): value for value in known}
    folds = Counter(map(fold, known))
    alike = {_decomposed(fold(value)): value for value in known if folds[fold(value)] == 1}
    folded = _mapped(text, _caseless, [*alike, " ."])
    folded = trimmed(tf.strings.regex_replace(folded, f"(?:{_SPACES}|_)+", " "))
    folded = tf.strings.regex_replace(folded, r"\.$", "")
    return _looked_up(_mapped(text, _decomposed, list(exact)), exact, _looked_up(folded, alike, text))


def _decomposed(text: str) -> str:
    return unicodedata.normalize("NFD", text)


def _caseless(text: str) -> str:
    return _decomposed(unicodedata.normalize("NFKC", text).casefold())


@functools.cache
def _changes(function: Callable[[str], str]) -> dict[str, str]:
    found = ((character, function(character)) for character in map(chr, range(_CODE_POINTS)))
    return {character: result for character, result in found if result != character}


def _mapped(text: tf.Tensor, function: Callable[[str], str], wanted: Sequence[str]) -> tf.Tensor:
    """`function` of each string for which that is among the `wanted`, but for spaces and underscores.

    TensorFlow has no Unicode normalisation, so the characters that could lead there are replaced one by one.
    """
    letters = {*"".join(wanted), " ", "_"}
    changes = {old: new for old, new in _changes(function).items() if letters.issuperset(new)}
    if changes:
        characters = tf.strings.unicode_split(text, "UTF-8")
        replaced = _looked_up(characters.flat_values, changes, characters.flat_values)
        text = tf.strings.reduce_join(characters.with_flat_values(replaced), 1)
    marks = {ord(letter): rank for letter in sorted(letters) if (rank := unicodedata.combining(letter))}
    return _with_marks_in_order(text, marks) if len(set(marks.values())) > 1 else text


def _with_marks_in_order(text: tf.Tensor, marks: Mapping[int, int]) -> tf.Tensor:
    """Sorts the accents that follow a letter by their combining class, as normalisation does."""
    points = tf.strings.unicode_decode(text, "UTF-8")
    is_mark = tf.equal(points.flat_values[:, None], list(marks))
    ranks = tf.reduce_max(tf.where(is_mark, tf.constant(list(marks.values()), tf.int64), 0), 1)
    letters = tf.cumsum(tf.cast(tf.equal(ranks, 0), tf.int64)) + points.value_rowids()
    order = tf.argsort(256 * letters + ranks, stable=True)
    return tf.strings.unicode_encode(points.with_flat_values(tf.gather(points.flat_values, order)), "UTF-8")


def _looked_up(text: tf.Tensor, table: Mapping[str, str], default: tf.Tensor) -> tf.Tensor:
    """By a binary search of hashes, which unlike a lookup table has no state to load."""
    if not table:
        return default
    with tf.init_scope():
        hashes = _hashed(tf.constant(list(table))).numpy()
    order = np.argsort(hashes)
    keys, values = (tf.constant(np.array(list(part), object)[order]) for part in (table, table.values()))
    places = tf.minimum(tf.searchsorted(hashes[order], _hashed(text)), len(table) - 1)
    return tf.where(tf.equal(tf.gather(keys, places), text), tf.gather(values, places), default)


def _hashed(text: tf.Tensor) -> tf.Tensor:
    return tf.strings.to_hash_bucket_fast(text, 2**62)


def days_since_1970(text: tf.Tensor, column: str) -> tf.Tensor:
    """float64 `[rows]`: NaN for a missing date, and infinite for text that is no date.

    An error would fail all the requests that a server has put in one batch.
    """
    text = trimmed(text)
    is_date, is_number = (tf.strings.regex_full_match(text, form) for form in (_DATE, r"\d{1,5}(\.\d+)?"))
    dates = tf.where(is_date, text, "1970-01-01")

    def part(group: int) -> tf.Tensor:
        return tf.strings.regex_replace(dates, _DATE, f"\\{group}")

    def number(group: int, default: str = "0") -> tf.Tensor:
        digits = part(group)
        return tf.strings.to_number(tf.where(tf.equal(digits, ""), default, digits), tf.float64)

    year, month, day, hour, minute, second = (number(g, "1" if g == 3 else "0") for g in range(1, 7))
    zone = (60 * number(8) + number(9)) * (1 - 2 * tf.cast(tf.equal(part(7), "-"), tf.float64))
    start = _month_start(year, month)
    is_date &= (month >= 1) & (month <= 12) & (day >= 1) & (day <= _month_start(year, month + 1) - start)
    is_date &= (hour < 24) & (minute < 60) & (second < 60)
    days = start + day - 1 + (60 * (60 * hour + minute - zone) + second) / 86400

    serial = tf.strings.to_number(tf.where(is_number, text, "0"), tf.float64)
    is_serial = (serial >= serial_dates.earliest(column)) & (serial < serial_dates.END)
    is_missing = tf.reduce_any(tf.equal(tf.strings.lower(text)[:, None], list(NO_VALUE)), 1)
    other = tf.where(is_missing, np.float64("nan"), np.float64("inf"))
    return tf.where(is_date, days, tf.where(is_serial, serial - serial_dates.UNIX_EPOCH, other))


def _month_start(year: tf.Tensor, month: tf.Tensor) -> tf.Tensor:
    """In days since 1970. Years are counted from March, so that a leap day comes last."""
    year, month = year + (month - 3) // 12, (month - 3) % 12
    return 365 * year + year // 4 - year // 100 + year // 400 + (153 * month + 2) // 5 - 719_468
