"""`--split-by`: holds out the latest rows of a table, or whole groups such as countries."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from bayesian_layers.data.columns.spelling import match_spelling
from bayesian_layers.data.errors import DataError, listed
from bayesian_layers.data.files.read_options import ReadOptions
from bayesian_layers.data.files.source import Source
from bayesian_layers.data.files.tables import TableSource

_SHARE = 0.2


def held_out_rows(
    sources: Sequence[Source], column: str, chosen: str, seed: int, options: ReadOptions
) -> tuple[np.ndarray, bool]:
    """A mask over the sources' rows, and whether those are the latest.

    Rows with one value in the column stay together. With `chosen` ("A,B") it holds those values.
    Otherwise it holds about a fifth of the rows: the largest numbers or dates, or seeded categories.
    """
    tables = [source for source in sources if isinstance(source, TableSource)]
    if len(tables) != len(sources):
        raise DataError("--split-by names a column, so every --data must be a table.")
    names = [source.table.find(column, "--split-by") for source in tables]
    kind = "category" if chosen else tables[0].column_type(names[0]) or "category"
    values = pd.Series(np.concatenate([s.values(name, kind) for s, name in zip(tables, names, strict=True)]))
    if kind != "category" and values.isna().any():
        raise DataError(
            f"Column {column!r} (--split-by) is empty in {values.isna().sum()} rows. Fill them in."
        )
    counts = values.value_counts().sort_index()
    if len(counts) < 2:
        raise DataError(f"Column {column!r} (--split-by) has one value only, so it cannot split the rows.")
    if chosen:
        wanted = [chosen] if chosen in counts.index else [value.strip() for value in chosen.split(",")]
        spelling = match_spelling(wanted, counts.index)
        if unknown := [value for value in wanted if value not in spelling]:
            raise DataError(
                f"Column {column!r} has no value {listed(unknown)}. It has {listed(counts.index)}."
            )
        held = list(spelling.values())
    else:
        counts = counts.sample(frac=1, random_state=seed) if kind == "category" else counts[::-1]
        groups = np.abs(counts.cumsum().to_numpy()[:-1] - _SHARE * len(values)).argmin() + 1
        held = list(counts.index[:groups])
    mask = values.isin(held).to_numpy()
    start = pd.Timestamp(held[-1], unit="D").round("s") if kind == "date" else held[-1]
    rule = f"is {listed(held)}" if kind == "category" else f"is {start} or more"
    options.note(
        f"Held out as shifted data: the {mask.sum():,} rows where {column!r} {rule}."
        + " It is not an input." * (column not in (options.time, options.groups))
        + " A model without them is scored there, and the saved one learns from them too."
        * (kind != "category")
    )
    return mask, kind != "category"
