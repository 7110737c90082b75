"""Currencies and serial dates."""

import numpy as np
import pandas as pd
import pytest

from bayesian_layers.data import DataError
from bayesian_layers.data.columns.frames import describe_frame, frame_inputs


def read(name, training, new):
    description, _ = describe_frame(pd.DataFrame({name: training}))
    return frame_inputs(pd.DataFrame({name: new}), description, notes=[])[:, 0]


@pytest.mark.parametrize(
    ("before", "now"), [("$5", "¥700"), ("$5", "5 CAD"), ("5 €", "£4"), ("$5", "5%"), ("5%", "$5")]
)
def test_another_unit_than_in_training_is_refused(before, now):
    with pytest.raises(DataError, match=r"row 2, column 'cost'.*Convert the column"):
        read("cost", [before], [None, now])


@pytest.mark.parametrize(("before", "now"), [("$5", "7 USD"), ("EUR 5", "7 €"), ("$5", 7), ("5", "$7")])
def test_the_same_currency_may_be_written_in_another_way(before, now):
    assert read("cost", [before], [now]) == [7]


@pytest.mark.parametrize("name", ["date", "Order Date", "orderdate", "shipped_at", "sold", "dateOfBirth"])
def test_serial_numbers_under_a_dates_name_are_dates(name):
    serials, new_year = [45292, 45300, np.nan], (pd.Timestamp("2024-01-01") - pd.Timestamp(0)).days
    for training in serials, ["2023-05-01"]:
        np.testing.assert_array_equal(read(name, training, serials), [new_year, new_year + 8, np.nan])
        assert read(name, training, ["2024-01-01"]) == [new_year]
    with pytest.raises(DataError, match="'0' is not a date"):
        read(name, serials, [0])


@pytest.mark.parametrize(
    ("name", "values"),
    [
        *(
            (name, [45292, 45300])
            for name in ("salary", "units_sold", "sales to date", "candidate", "update")
        ),
        ("birth_weight", [3100, 4200]),
        ("date", [19723, 19730]),
        ("birth date", [1950, 1990]),
        ("sold", [12, 45292]),
    ],
)
def test_other_numbers_stay_numbers(name, values):
    assert describe_frame(pd.DataFrame({name: values}))[0].columns == {name: "number"}
