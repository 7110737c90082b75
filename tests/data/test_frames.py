"""Frames and arrays in memory give the same typed columns, whichever library holds them."""

import dataclasses
import datetime
import json

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import scipy.sparse

from bayesian_layers.data.columns.description import Description
from bayesian_layers.data.columns.frames import describe_frame, frame_inputs
from bayesian_layers.data.errors import DataError

ROWS = 40
AREA = np.where(np.arange(ROWS) % 9 == 0, np.nan, np.arange(ROWS) * 1.5)
DAYS = 19_000 + np.arange(ROWS) * 3
GARDEN = np.arange(ROWS) % 2 == 0
TOWNS = ["Zürich", "Oslo", None, "Oslo"] * 10


def homes():
    return pd.DataFrame({"area": AREA, "town": TOWNS, "sold": DAYS.astype("M8[D]"), "garden": GARDEN})


def polars(frame):
    return pytest.importorskip("polars").from_pandas(frame)


FORMS = {
    "pandas": lambda f: f,
    "another index": lambda f: f.set_axis(np.arange(ROWS)[::-1] // 2),
    "nullable": lambda f: f.convert_dtypes(),
    "arrow-backed": lambda f: f.convert_dtypes(dtype_backend="pyarrow"),
    "category": lambda f: f.astype({"town": "category"}),
    "zone": lambda f: f.assign(sold=f.sold.dt.tz_localize("UTC").dt.tz_convert("Asia/Tokyo")),
    "date objects": lambda f: f.assign(sold=f.sold.dt.date),
    "periods": lambda f: f.assign(sold=f.sold.dt.to_period("D")),
    "text": lambda f: f.assign(
        sold=f.sold.dt.strftime("%d/%m/%Y"), area=f.area.map("${:,.2f}".format, "ignore")
    ),
    "mixed objects": lambda f: f.assign(area=f.area.astype(object).fillna("n/a")),
    "sparse": lambda f: f.astype({"area": "Sparse[float]"}),
    "object array": lambda f: f.to_numpy(),
    "rows": lambda f: f.to_numpy().tolist(),
    "dict": lambda f: f.to_dict("list"),
    "records": lambda f: f.to_dict("records"),
    "arrow": pa.Table.from_pandas,
    "polars": polars,
    "polars category": lambda f: polars(f.astype({"town": "category"})),
}


@pytest.mark.parametrize("form", FORMS)
def test_each_form_gives_the_same_arrays(form):
    frame = FORMS[form](homes())
    description, x = describe_frame(frame)
    assert list(description.columns.values()) == ["number", "category", "date", "number"]
    assert list(description.categories.values()) == [["", "Oslo", "Zürich"]]
    stored = Description(**json.loads(json.dumps(dataclasses.asdict(description))))
    for found in x, frame_inputs(homes(), stored), frame_inputs(frame, describe_frame(homes())[0]):
        np.testing.assert_array_equal(found["numbers"], np.c_[AREA, DAYS, GARDEN].astype(np.float32))
        assert list(found["categories"][:, 0]) == [town or "" for town in TOWNS]


def test_new_rows_are_read_by_name_and_may_be_empty_or_unseen():
    description, notes = describe_frame(homes())[0], []
    new = pd.DataFrame(
        {"garden": [None, None], "Town": ["oslo", "Rome"], "sold": pd.NaT, "area": None, "z": 1}
    )
    x = frame_inputs(new, description, notes=notes)
    assert np.isnan(x["numbers"]).all()
    assert list(x["categories"][:, 0]) == ["Oslo", "Rome"]
    assert "'Rome'" in notes[0]
    with pytest.raises(DataError, match="no column 'area'"):
        frame_inputs(new.drop(columns="area"), description)
    with pytest.raises(DataError, match="3 features, but the model expects 4"):
        frame_inputs(np.ones((2, 3)), description)


def test_a_column_of_booleans_may_come_back_as_text():
    description, new = describe_frame(homes())[0], homes()[:3]
    x = frame_inputs(new.assign(garden=["True", "FALSE", ""]), description)
    np.testing.assert_array_equal(x["numbers"][:, 2], [1, 0, np.nan])
    with pytest.raises(DataError, match="column 'garden'"):
        frame_inputs(new.assign(garden=["True", "maybe", ""]), description)


def test_declared_categories_keep_their_values_in_any_dtype():
    frame = pd.DataFrame(
        {"zone": pd.Categorical([10, 20] * 20), "band": pd.cut(np.arange(ROWS), [-1, 9, 99])}
    )
    description, _ = describe_frame(frame)
    assert description.categories == {"zone": ["10", "20"], "band": ["(-1, 9]", "(9, 99]"]}
    new = pd.DataFrame({"zone": [20.0, np.nan], "band": "(9, 99]"})
    assert frame_inputs(new, description)["categories"].tolist() == [["20", "(9, 99]"], ["", "(9, 99]"]]


def test_durations_and_times_of_day_are_seconds():
    frame = pd.DataFrame({"wait": pd.to_timedelta([90, None], "s"), "at": [None, datetime.time(1, 0, 5)]})
    np.testing.assert_array_equal(describe_frame(frame)[1], [[90, np.nan], [np.nan, 3605]])


def test_ids_free_text_and_empty_columns_are_left_out_with_a_note():
    count, notes = np.arange(ROWS), []
    left_out = {
        "CustomerID": count**2,
        "case": count[::-1] + 500,
        "name": [f"n{i}" for i in count],
        "gap": None,
    }
    kept = {"year": count + 1980, "dose": count * 1.0, "income": count**2, "store_id": count % 5}
    assert list(describe_frame(pd.DataFrame(left_out | kept), notes=notes)[0].columns) == list(kept)
    assert sorted(note.split("'")[1] for note in notes if "left out" in note) == sorted(left_out)
    assert describe_frame(np.c_[count, count % 3])[1].shape == (ROWS, 2)
    assert list(describe_frame(pd.DataFrame({"x": count}))[0].columns) == ["x"]


def test_values_that_float32_would_merge_stay_apart():
    times = 1.7e9 + 10.0 * np.arange(ROWS)
    description, x = describe_frame(np.c_[times, AREA])
    assert list(description.origins) == ["x0"]
    np.testing.assert_array_equal(x[:, 0].astype(float) + description.origins["x0"], times)
    np.testing.assert_array_equal(frame_inputs([[times[3], 1]], description)[0, 0], x[3, 0])


@pytest.mark.parametrize(
    ("frame", "error", "message"),
    [
        (np.ones(3), DataError, "Reshape your data"),
        (np.ones((0, 3)), DataError, "0 sample"),
        (np.array([[1j]]), DataError, "Complex"),
        ([[1.0], [np.inf]], DataError, "row 2, column 'x0': 'inf' is infinite"),
        ({"a": ["1.5", "2", "3", "oops"]}, DataError, "row 4, column 'a': 'oops'.*dtype 'category'"),
        ({"a": ["01/02/2024"]}, DataError, "day or the month first.*to_datetime"),
        ({"a": [None, None]}, DataError, "no usable column"),
        (pd.DataFrame([[1, 2]], columns=["a", "a"]), DataError, "more than one column called 'a'"),
        ([[1.0], [{"a": 1}]], TypeError, "got dict"),
        (scipy.sparse.eye(3), TypeError, "sparse"),
    ],
)
def test_bad_frames_are_refused(frame, error, message):
    with pytest.raises(error, match=message):
        describe_frame(frame)
