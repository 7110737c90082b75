"""Any bytes give a table or a message, never a traceback."""

import contextlib
import io
import json
import random
import zipfile

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from bayesian_layers.data import DataError, read_files
from bayesian_layers.data.files.delimited import read_delimited

ROWS = range(14)
FRAME = pd.DataFrame(
    {
        "sold": pd.date_range("2024-01-20", periods=len(ROWS), freq="37h"),
        "town": [("Oslo", "São, Paulo")[i % 2] for i in ROWS],
        "price": np.sin(ROWS).round(4),
    }
)
PIECES = (
    *"\n\r\t,;|\"'-+.:/%$€()eE0189 \0\\[]{}<>&\ufeff\xa0٣²\N{MINUS SIGN}",
    *(
        "",
        "NA",
        "inf",
        "1e400",
        "1e39",
        "9" * 40,
        "1,234",
        "1.234,5",
        "Jan",
        "Z",
        "+25:00",
        "PM",
        "T",
        "Total",
    ),
)
COLUMNS = (
    lambda i: f"{i * 1.37:.2f}",
    lambda i: f"{i * 1234.5:,.1f} €",
    lambda i: f"({i}%)",
    lambda i: f"{i + 13}/02/{70 + i}",
    lambda i: f"2024-03-{i + 1:02}T0{i % 10}:30:00+01:00",
    lambda i: f"{i + 1} Mar 2024 {i % 12 + 1}:00 PM",
    lambda i: str(45292 + i),
    lambda i: "ab"[i % 2],
)


def edited(content, chance):
    """A few bytes inserted, replaced or dropped."""
    for _ in range(chance.randint(1, 3)):
        place = chance.randrange(len(content) + 1)
        piece = chance.choice([chance.choice(PIECES).encode(), chance.randbytes(1)])
        content = content[:place] + piece + content[place + chance.choice([0, len(piece), 3]) :]
    return content


def odd_cells(chance):
    """A well-formed table of numbers and dates, a few of which are misspelt."""
    columns = [[make(i) for i in ROWS] for make in chance.choices(COLUMNS, k=chance.randint(2, 3))]
    for column in chance.choices(columns, k=2):
        row = chance.choice(ROWS)
        column[row] = edited(column[row].encode(), chance).decode(errors="ignore")
        if chance.random() < 0.2:
            column[:] = [column[row]] * len(column)
    frame = pd.DataFrame(dict(zip(["date", "b", "c"], columns, strict=False)))
    return frame.to_csv(index=False, sep=chance.choice(",;\t|"), escapechar="\x1b").encode()


def edited_member(content, chance):
    """An archive that is whole, of which one member is not."""
    with zipfile.ZipFile(io.BytesIO(content)) as old, zipfile.ZipFile(file := io.BytesIO(), "w") as new:
        chosen = chance.choice(
            [name for name in old.namelist() if "docProps" not in name and "theme" not in name]
        )
        for name in old.namelist():
            new.writestr(name, edited(old.read(name), chance) if name == chosen else old.read(name))
    return file.getvalue()


def written(write):
    write(file := io.BytesIO())
    return file.getvalue()


CSV = FRAME.to_csv(index=False).encode()
XLSX, PARQUET = written(lambda file: FRAME.to_excel(file, index=False)), written(FRAME.to_parquet)
NPZ = written(lambda file: np.savez(file, x=np.float32(ROWS), y=np.arange(14) % 2, class_names=["a", "b"]))
JSON = json.dumps({"train": [[f"text {i}", "ab"[i % 2]] for i in ROWS]}).encode()
KINDS = {
    "bytes.csv": lambda chance: chance.randbytes(chance.randrange(40)),
    "pieces.csv": lambda chance: "".join(chance.choices((*PIECES, *"\n\n,,ab"), k=60)).encode(),
    "edited.csv": lambda chance: edited(CSV, chance),
    "cells.csv": odd_cells,
    "archive.xlsx": lambda chance: edited(XLSX, chance),
    "member.xlsx": lambda chance: edited_member(XLSX, chance),
    "edited.parquet": lambda chance: edited(PARQUET, chance),
    "archive.npz": lambda chance: edited(NPZ, chance),
    "member.npz": lambda chance: edited_member(NPZ, chance),
    "edited.json": lambda chance: edited(JSON, chance),
}


def read_or_refuse(name, seed, folder):
    (path := folder / name).write_bytes(KINDS[name](random.Random(seed)))
    with contextlib.suppress(DataError):
        x = read_files(path, wants="text" if name.endswith("json") else None).train.arrays()[0]
        numbers = x.get("numbers", np.zeros(1)) if isinstance(x, dict) else x
        assert numbers.dtype == object or not np.isinf(numbers).any()


@pytest.mark.parametrize("name", KINDS)
def test_any_bytes_give_a_table_or_a_message(name, tmp_path):
    for seed in range(20):
        read_or_refuse(name, seed, tmp_path)


@given(
    st.lists(
        st.tuples(*[st.text('ab ,;|\t"\né', max_size=6).map("a{}b".format)] * 2), min_size=1, max_size=6
    ),
    st.sampled_from(",;\t|"),
    st.sampled_from(["\n", "\r\n"]),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
)
def test_what_pandas_writes_is_read_back(tmp_path, rows, separator, end, encoding):
    frame, path = pd.DataFrame(rows, columns=["x", "y"]), tmp_path / "t.csv"
    frame.to_csv(path, index=False, sep=separator, lineterminator=end, encoding=encoding)
    table = read_delimited(path, lambda note: None)
    assert {name: list(table.strings(name)) for name in table.cells} == frame.to_dict("list")
