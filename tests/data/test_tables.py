"""Tables as people save them give the clean file's values, or a message that names the cause."""

import unicodedata

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from bayesian_layers.data import DataError, read_files
from bayesian_layers.data.columns.frames import from_arrow
from bayesian_layers.data.columns.notation import Notation
from bayesian_layers.data.columns.reading import TableReader
from bayesian_layers.data.files import limits
from bayesian_layers.data.files.read_options import ReadOptions

ROWS = 60


@pytest.fixture(scope="module")
def homes():
    random = np.random.default_rng(0)
    frame = pd.DataFrame(
        {
            "sold": pd.Timestamp("2022-01-05") + pd.to_timedelta(np.arange(ROWS) * 11, "D"),
            "town": np.resize(["Zürich", "Oslo", "Bath, Avon"], ROWS),
            "area": random.normal(90, 20, ROWS).round(2),
            "change": random.normal(0, 3, ROWS).round(1),
            "price": np.arange(ROWS) * 1000 + 0.5,
        }
    )
    frame.loc[[3, 9, 20], "area"] = np.nan
    return frame


@pytest.fixture
def load(tmp_path):
    def load_text(text, **flags):
        (tmp_path / "t.csv").write_bytes(text.encode())
        return read_files(tmp_path / "t.csv", **flags)

    return load_text


def assert_holds(dataset, homes):
    parts = [split.arrays() for split in (dataset.train, dataset.validation, dataset.test)]
    y = np.concatenate([y for _, y in parts])[:, 0]
    numbers, towns = (
        np.concatenate([x[k] for x, _ in parts])[y.argsort()] for k in ("numbers", "categories")
    )
    days = homes.sold.to_numpy().astype("datetime64[D]").astype(float)
    np.testing.assert_array_equal(np.sort(y), homes.price)
    np.testing.assert_allclose(numbers, np.c_[days, homes.area, homes.change], rtol=1e-6)
    assert list(towns[:, 0]) == list(homes.town)


def csv(frame, **options):
    return frame.to_csv(**{"index": False, "lineterminator": "\n", **options})


SAME = {
    "clean": csv,
    "tabs": lambda f: csv(f, sep="\t"),
    "decimal commas": lambda f: csv(f, sep=";", decimal=","),
    "tabs and decimal commas": lambda f: csv(f, sep="\t", decimal=","),
    "bom and crlf": lambda f: "\ufeff" + csv(f, lineterminator="\r\n"),
    "title": lambda f: "Homes, 2024\n\n" + csv(f),
    "padded title": lambda f: "Homes;;;;\n;;;;\n" + csv(f, sep=";", decimal=","),
    "empty rows": lambda f: csv(f).replace("\n", "\n\n,,,,\n  \n", 7),
    "row numbers": lambda f: csv(f, index=True),
    "trailing separator": lambda f: csv(f).replace("\n", ",\n"),
    "space after separator": lambda f: csv(f, sep="|").replace("|", "| "),
    "decomposed accents": lambda f: unicodedata.normalize("NFD", csv(f)),
    "n/a": lambda f: csv(f, na_rep="N/A"),
    "thousands": lambda f: csv(f.assign(price=f.price.map("{:,}".format))),
    "dollars": lambda f: csv(f.assign(price=f.price.map("${:,}".format))),
    "day first": lambda f: csv(f, date_format="%d.%m.%Y"),
    "month first": lambda f: csv(f, date_format="%m/%d/%y"),
    "month names": lambda f: csv(f, date_format="%d %b %Y"),
    "time zone": lambda f: csv(f, date_format="%Y-%m-%dT02:00:00+02:00"),
    "twelve hours": lambda f: csv(f, date_format="%m/%d/%Y 12:00 AM"),
}


@pytest.mark.parametrize("form", SAME)
def test_each_form_gives_the_same_values(form, homes, load):
    dataset = load(SAME[form](homes))
    assert dataset.task == "regression"
    assert_holds(dataset, homes)


@pytest.mark.parametrize("title", ["", "Measured in 2024, by hand\n"])
def test_decimal_commas_in_every_column_are_not_separators(title, homes, load):
    numbers = homes[["change", "price"]]
    european = load(title + csv(numbers, sep=";", decimal=","))
    assert european.fingerprint == load(csv(numbers)).fingerprint


def test_parquet(homes, tmp_path):
    homes.astype({"town": "category"}).set_axis(np.arange(ROWS) ** 2).to_parquet(tmp_path / "t.parquet")
    assert_holds(read_files(tmp_path / "t.parquet"), homes)


def test_joined_tables_are_matched_by_name(homes, tmp_path):
    (tmp_path / "a.csv").write_text(csv(homes[:30]), encoding="utf-8")
    (tmp_path / "b.tsv").write_text(
        csv(homes[30:].iloc[:, ::-1].rename(columns=str.upper), sep="\t"), "utf-8"
    )
    assert_holds(read_files([tmp_path / "a.csv", tmp_path / "b.tsv"]), homes)


def edited(frame, column, value):
    frame = frame.astype(str)
    frame.loc[4, column] = value
    return csv(frame)


REFUSED = {
    "is empty": lambda f: "",
    "no rows": lambda f: csv(f[:0]),
    "3 rows": lambda f: csv(f[:3]),
    "line 1 looks like data": lambda f: csv(f, header=False),
    "more than one column called 'area'": lambda f: csv(f).replace("change", "area"),
    "line 6, column 'area': 'about 5'": lambda f: edited(f, "area", "about 5"),
    "line 6, column 'area': 'inf'": lambda f: edited(f, "area", "inf"),
    "line 6, column 'area': '1e99'": lambda f: edited(f, "area", "1e99"),
    "line 6, column 'area': '1,5'": lambda f: edited(f, "area", "1,5"),
    "line 6, column 'price': '#DIV/0!'": lambda f: edited(f, "price", "#DIV/0!"),
    "line 6, column 'sold': '2022-02-30'": lambda f: edited(f, "sold", "2022-02-30"),
    "line 2, column 'change'.*--categorical": lambda f: csv(f.assign(change=f.change.map("{} kg".format))),
    "line 62 has 2 cells": lambda f: csv(f) + "1,2\n",
    "line 62.*quote": lambda f: csv(f) + '2024-01-01,"Oslo,1,2,3\n',
    "line 62.*totals": lambda f: csv(f) + "Total,,1,2,3\n",
    "one class only": lambda f: csv(f.assign(price="high")),
    "'High', 'high'": lambda f: csv(f.assign(price=np.resize(["high", "low", "High"], ROWS))),
    "too many for classes": lambda f: csv(f.assign(price=[f"customer no {i}" for i in range(ROWS)])),
    "holds dates": lambda f: csv(f.iloc[:, ::-1]),
}


@pytest.mark.parametrize("message", REFUSED)
def test_bad_tables_get_one_line_that_names_the_cause(message, homes, load):
    with pytest.raises(DataError, match=message) as error:
        load(REFUSED[message](homes))
    assert "\n" not in str(error.value)


def test_binary_files_unknown_targets_and_sizes_are_refused(homes, load, tmp_path, monkeypatch):
    (tmp_path / "binary.csv").write_bytes(bytes(range(256)))
    with pytest.raises(DataError, match="not text in UTF-8"):
        read_files(tmp_path / "binary.csv")
    with pytest.raises(DataError, match=r"no column 'cost'.*'price'"):
        load(csv(homes), target="cost")
    monkeypatch.setattr(limits, "TEXT_BYTES", 100)
    with pytest.raises(DataError, match="the limit is 100"):
        load(csv(homes))


def column(cells, separator=";", **options):
    table = from_arrow("t", pa.table({"c": cells}))
    table.separator = separator
    return TableReader(table, ReadOptions(**options).hints)


def test_ambiguous_cells_need_an_option():
    with pytest.raises(DataError, match="--decimal"):
        column(["1.234", "5"]).numbers("c", Notation())
    assert column(["1.234", "5"], decimal="comma").numbers("c", Notation())[0] == 1234
    assert column(["1.234", "5"], separator=",").numbers("c", Notation())[0] == 1.234
    with pytest.raises(DataError, match="--date-order"):
        column(["01/02/1970"]).dates("c", Notation())
    assert column(["01/02/1970"], date_order="dmy").dates("c", Notation())[0] == 31
    assert column(["01/02/1970"], date_order="mdy").dates("c", Notation())[0] == 1


@settings(max_examples=25, deadline=None, derandomize=True)
@given(st.lists(st.floats(-1e9, 1e9), min_size=1, max_size=5), st.sampled_from([",.", ".,", " ,", "'."]))
def test_numbers_survive_any_pair_of_marks(values, marks):
    cells = [f"{value:,.2f}".translate(str.maketrans(",.", marks)) for value in values]
    np.testing.assert_allclose(column(cells).numbers("c", Notation()), values, atol=0.00501, rtol=0)


def test_labels_are_matched_by_name_and_unseen_ones_refused(homes, load, tmp_path):
    other = tmp_path / "other.csv"
    other.write_text(csv(homes[:2].assign(town=["OSLO", "Zürich"])), encoding="utf-8")
    dataset = load(csv(homes), target="town", test=other)
    assert [dataset.class_names[i] for i in dataset.test.arrays()[1]] == ["Oslo", "Zürich"]
    other.write_text(csv(homes[:2].assign(town=["Oslo", "Rome"])), encoding="utf-8")
    with pytest.raises(DataError, match="line 3, column 'town': the label 'Rome'"):
        load(csv(homes), target="town", test=other)
    other.write_text(csv(homes[:2].drop(columns="town")), encoding="utf-8")
    assert load(csv(homes), target="town", ood=other).ood.rows == 2


def test_what_is_left_out_is_said(homes, load):
    frame = homes.assign(owner=[f"owner number {i}" for i in range(ROWS)])
    dataset = load(csv(frame), target="area", categorical=["change"], ignore=["sold"])
    assert dataset.schema.columns == {"town": "category", "change": "category", "price": "number"}
    assert dataset.train.rows + dataset.validation.rows + dataset.test.rows == ROWS - 3
    notes = " ".join(dataset.notes)
    assert "'owner' is left out" in notes
    assert "3 rows with no target" in notes


def test_whole_numbers_with_few_values_are_classes(homes, load):
    text = csv(homes.assign(price=np.resize([10.0, 2.0, -1.0], ROWS)))
    assert load(text).class_names == ("-1", "2", "10")
    assert load(text, task="regression").task == "regression"


def test_split_by_a_column(homes, load):
    late = load(csv(homes), split_by="sold")
    np.testing.assert_array_equal(late.shifted.arrays()[1][:, 0], homes.price[48:])
    assert late.train.arrays()[1].max() < homes.price[48]
    assert "sold" not in late.schema.columns
    oslo = load(csv(homes), split_by="town=oslo")
    np.testing.assert_array_equal(oslo.shifted.arrays()[1][:, 0], homes.price[homes.town == "Oslo"])
    assert load(csv(homes), split_by="town").shifted.rows == ROWS / 3
    with pytest.raises(DataError, match="no value 'Rome'"):
        load(csv(homes), split_by="town=Rome")


def test_concrete_matches_pandas(shared_data):
    path = shared_data / "uci" / "concrete.csv"
    x, y = read_files(path, test=path).test.arrays()
    np.testing.assert_allclose(np.c_[x, y], pd.read_csv(path), rtol=1e-6)
