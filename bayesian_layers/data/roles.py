"""The columns that say whose row it is, when it is from, and how much exposure it had."""

import dataclasses
import numbers
import re
from typing import Any

import numpy as np
import pandas as pd

from bayesian_layers.data.columns.description import (
    FEWEST_ROWS,
    MOST_CATEGORIES,
    Description,
    column_values,
    describe_columns,
)
from bayesian_layers.data.columns.notation import Notation
from bayesian_layers.data.columns.reading import TableReader
from bayesian_layers.data.columns.spelling import words
from bayesian_layers.data.columns.types import ColumnType, column_type
from bayesian_layers.data.copies import REPEATED
from bayesian_layers.data.errors import DataError
from bayesian_layers.data.rows import ArrayRows

_NOUNS = (
    "person|patient|subject|subj|participant|respondent|customer|cust|client|user|student|employee|emp|player|"
    "member|worker|driver|doctor|teacher|agent|seller|vendor|supplier|merchant|household|family|account|acct|"
    "policy|store|shop|branch|site|station|school|firm|company|clinic|"
    "hospital|farm|animal|device|machine|sensor|vehicle|product|item|article"
)
_EVENTS = "contract|loan|claim|case|order|invoice|batch|lot|serial"  # Alone, these may name amounts.
_NUMBERED = rf"({_NOUNS}|{_EVENTS}|engine|meter) ?(id|no|nr|nbr|number|code|key|ref)"
_NAMES_AN_ID = rf"(.* )?(id|uid|pid|identifier|mrn|sku|{_NUMBERED})|{_NOUNS}"
_NAMES_A_BIRTH = r".*birth.*|(.* )?(dob|born)"
_NAMES_THE_FUTURE = r"(.* )?(expir|exp |due|end|until|valid|deadline|matur|renew|next).*"
_FEWEST_IDS, _FEWEST_UNNAMED_IDS, _FEWEST_DATES = 15, 30, 5
_FEWEST_GROUPS = 3
_FEW_GAPS, _CLEARLY_LATER = 0.05, 0.05  # A share of the rows; of the dates' span.
_LEARNABLE = 0.25  # A share of the rows.


@dataclasses.dataclass(frozen=True)
class Roles:
    """What the user has said. Each is a column's name or place; None to look for one; or False for none.

    Attributes:
        spelling: how the caller's interface writes one of these settings, for messages.
    """

    groups: Any = None
    time: Any = None
    exposure: Any = None
    spelling: str = "{}="

    def named(self, role: str) -> str:
        return self.spelling.format(role)

    def turned_off(self, role: str) -> str:
        return self.named(role) + ("False" if self.spelling.endswith("=") else " none")


def describe_with_roles(
    reader: TableReader, names: list[str], roles: Roles, *, named: bool = True
) -> Description:
    """`describe_columns`, with the roles filled in. The groups' column is an input if its IDs recur."""
    given = {role: _column(reader, names, roles, role) for role in ("groups", "time", "exposure")}
    if len(chosen := [name for name in given.values() if name]) > len(set(chosen)):
        raise DataError(f"Expected a different column for each of groups, time and exposure; got {chosen}.")
    groups, time, exposure = given.values()
    others = [name for name in names if name not in chosen]
    ids = _columns_of_ids(reader, others) if roles.groups is not False and named else []
    if groups is None and ids:
        groups = ids.pop()
    # Read as a number, a new ID would be taken for its neighbour.
    fixed: dict[str, ColumnType] = {name: "category" for name in ids if column_type(reader, name) == "number"}
    if groups and (_ids_can_be_learned(reader, groups, roles) or reader.is_declared_categorical(groups)):
        fixed[groups] = "category"
    if time:
        fixed[time] = _typed(reader, time, roles.named("time"), "date", "number")
    if exposure:
        fixed[exposure] = _typed(reader, exposure, roles.named("exposure"), "number")
    inputs = [name for name in names if name != groups or name in fixed or len(names) == 1]
    description = describe_columns(reader, inputs, named=named, fixed=fixed)
    if roles.time is None:
        time = _find_time(reader, description)
    origins = {name: start for name, start in description.origins.items() if name != exposure}
    return dataclasses.replace(description, groups=groups, time=time, exposure=exposure, origins=origins)


def _column(reader: TableReader, names: list[str], roles: Roles, role: str) -> str | None:
    value = getattr(roles, role)
    if value is None or value is False:
        return None
    if isinstance(value, numbers.Integral) and value is not True and -len(names) <= int(value) < len(names):
        return names[int(value)]
    if not isinstance(value, str):
        got = repr(value) if np.ndim(value) == 0 else f"a {type(value).__name__}"
        raise DataError(f"Expected {roles.named(role)} to name a column, or to be False; got {got}.")
    if (name := reader.table.find(value, roles.named(role))) not in names:
        raise DataError(
            f"Column {name!r} is the target or is set aside, so it cannot be {roles.named(role)}."
        )
    return name


def _typed(reader: TableReader, name: str, setting: str, *kinds: ColumnType) -> ColumnType:
    if (kind := column_type(reader, name)) is None or kind not in kinds:
        raise DataError(
            f"Expected {setting} to name a column of {'s or '.join(kinds)}s; {name!r} holds "
            f"{f'a {kind}' if kind else 'nothing'}."
        )
    return kind


def _sizes(reader: TableReader, name: str) -> np.ndarray:
    """The rows of each of the column's values."""
    codes, texts = reader.table.distinct(name)
    return np.bincount(codes)[(texts != "").to_numpy(bool)]


def are_ids(name: str, sizes: np.ndarray) -> bool:
    """Whether values with so many rows each stand for people or things, of which new ones will come."""
    if not sizes.sum():
        return False
    as_if_even = sizes.sum() ** 2 / np.sum(sizes**2.0)
    return bool(
        as_if_even >= (_FEWEST_IDS if re.fullmatch(_NAMES_AN_ID, words(name)) else _FEWEST_UNNAMED_IDS)
    )


def _columns_of_ids(reader: TableReader, names: list[str]) -> list[str]:
    """Text with many recurring values, or whole numbers under the name of an ID. The likeliest comes last."""
    found = []
    for name in names:
        kind, is_named = column_type(reader, name), bool(re.fullmatch(_NAMES_AN_ID, words(name)))
        if kind == "category" or (
            kind == "number" and is_named and not np.nansum(reader.numbers(name, Notation()) % 1)
        ):
            sizes = _sizes(reader, name)
            if are_ids(name, sizes) and sizes[sizes > 1].sum() >= REPEATED * len(reader.table.lines):
                is_event = bool(re.search(rf"\b({_EVENTS})", words(name)))  # People and things come first.
                found.append((is_named, not is_event, len(sizes), name))
    return [name for *_, name in sorted(found)]


def _ids_can_be_learned(reader: TableReader, name: str, roles: Roles) -> bool:
    sizes = np.sort(_sizes(reader, name))[::-1]
    require_groups(len(sizes), f"{roles.named('groups')} ({name!r})")
    return bool(sizes[sizes >= FEWEST_ROWS][:MOST_CATEGORIES].sum() >= _LEARNABLE * len(reader.table.lines))


def require_groups(count: int, what: str) -> None:
    if count < _FEWEST_GROUPS:
        raise DataError(
            f"Expected at least {_FEWEST_GROUPS} groups in {what}, to hold some out; got {count}."
        )


def _find_time(reader: TableReader, description: Description) -> str | None:
    """The column of dates at which the table was cut off, so that new rows will go beyond it.

    It has few gaps, and is no date of birth or of expiry. Of several, it is the first that ends last, or
    nearly so.
    """
    dates, ranks = {}, {}
    for name in description.named("date"):
        days = pd.Series(column_values(reader, name, "date", description))
        is_birth, gaps = re.fullmatch(_NAMES_A_BIRTH, words(name)), days.isna().mean()
        if not is_birth and days.nunique() >= _FEWEST_DATES and gaps < 0.5:
            dates[name] = days.quantile([0.1, 0.9]).to_numpy()
            ranks[name] = (max(gaps, _FEW_GAPS), bool(re.fullmatch(_NAMES_THE_FUTURE, words(name))))
    if not (best := [name for name in dates if ranks[name] == min(ranks.values())]):
        return None
    start, end = max((dates[name] for name in best), key=lambda ends: ends[1])
    return next(name for name in best if dates[name][1] >= end - _CLEARLY_LATER * (end - start))


def subjects_of(ids: np.ndarray) -> np.ndarray:
    """A number for each row's group, from 0 in the order of the IDs. A row with no ID is its own group."""
    ids = pd.Series(ids).astype("string").fillna("").to_numpy(object)
    codes = pd.factorize(ids, sort=True)[0]
    return np.where(ids == "", codes.max() + np.cumsum(ids == ""), codes)


def numbers_in(rows: ArrayRows, description: Description, name: str) -> np.ndarray:
    """One column of numbers or dates, as the model takes it."""
    values = rows.x["numbers"] if isinstance(rows.x, dict) else rows.x
    return values[:, description.named("number", "date").index(name)]


def exposed_rows(rows: ArrayRows, description: Description, note: Any) -> ArrayRows:
    """The rows from which a rate can be learned."""
    if not (name := description.exposure):
        return rows
    exposure = numbers_in(rows, description, name)
    if np.isnan(exposure).any() or not exposure.any():
        raise DataError(
            f"Expected an exposure in every row of {name!r}, and some above 0; {np.isnan(exposure).sum():,} "
            f"are empty and {np.sum(exposure == 0):,} are 0. Fill them in, or drop those rows."
        )
    if exposure.all():
        return rows
    odd = rows.y[exposure == 0].reshape(np.sum(exposure == 0), -1).any(1).sum()
    note(
        f"Left out {np.sum(exposure == 0):,} rows whose {name!r} is 0, for which the prediction is always 0."
        + f" Check the {odd:,} of them whose target is not." * bool(odd)
    )
    return rows.take(np.flatnonzero(exposure))


def role_notes(
    description: Description, rows: ArrayRows, roles: Roles, *, validation_is_given: bool = False
) -> list[str]:
    """Tells the user what the roles mean for the split, and which IDs the model stores."""
    notes = []
    if getattr(rows, "subjects", None) is not None:
        what = "Rows with the same inputs form" if roles.groups is None else "The rows fall in"
        what = f"Column {description.groups!r} marks" if description.groups else what
        off = f" {roles.turned_off('groups')} turns this off." * (roles.groups is None)
        effect = (
            ". The given validation rows speak for new groups only if training lacks theirs."
            if validation_is_given
            else ", so validation holds out whole groups, for the sake of new ones."
        )
        notes.append(f"{what} groups{effect}{off}")
    if description.time:
        off = f" {roles.turned_off('time')} turns this off." * (roles.time is None)
        if roles.time is None and len(description.named("date")) > 1:
            off += f" {roles.named('time')} can also name another of the dates."
        who = "a trial model" if validation_is_given else "validation"
        notes.append(
            f"Column {description.time!r} is the time, so {who} holds out the latest rows, for the sake "
            f"of later dates. The final model learns from them too.{off}"
        )
    if description.exposure:
        notes.append(
            f"Column {description.exposure!r} is the exposure: the prediction is in proportion to it."
        )
    for place, (name, known) in enumerate(description.categories.items()):
        sizes = pd.Series(rows.x["categories"][:, place]).value_counts().to_numpy()
        if known and (name == description.groups or are_ids(name, sizes)):
            notes.append(
                f"The IDs in column {name!r} are stored in the model, if on {FEWEST_ROWS} rows or more. "
                "If they are private, replace them with codes before you share it."
            )
    return notes
