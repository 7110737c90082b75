"""Groups, time and exposure: what is found, what is refused, and which rows are held out."""

import numpy as np
import pandas as pd
import pytest

from bayesian_layers.data import DataError, read_files, read_frame
from bayesian_layers.data.columns.frames import frame_inputs
from bayesian_layers.training.trial import trial_split

PERSON, VISIT = np.divmod(np.arange(240), 6)
Y = np.arange(240.0)[:, None]  # It tells which row is where.
FRAME = pd.DataFrame(
    {
        "birth date": pd.Timestamp("1980-01-01") + pd.to_timedelta(90 * PERSON, "D"),
        "who": [f"p{number}" for number in PERSON],
        "town": np.array(["Oslo", "Lima", "Pune"])[PERSON % 3],
        "seen": pd.Timestamp("2024-01-01") + pd.to_timedelta(30 * VISIT, "D"),
        "years": np.random.default_rng(0).uniform(0.5, 2, 240),
    }
)


def places(rows):
    return rows.y[:, 0].astype(int)


def test_groups_and_time_are_found_said_and_can_be_turned_off():
    dataset = read_frame(FRAME, Y)
    assert (dataset.schema.groups, dataset.schema.time, dataset.schema.exposure) == ("who", "seen", None)
    for words in "whole groups", "latest rows", "IDs in column 'who' are stored":
        assert any(words in note for note in dataset.notes)
    plain = read_frame(FRAME, Y, groups=False, time=False)
    assert (plain.schema.groups, plain.schema.time, trial_split(plain, 0, of_groups=True)) == (None,) * 3
    assert ["are stored" in note for note in plain.notes] == [True]


def test_validation_rows_that_are_given_are_not_said_to_be_held_out(tmp_path):
    for name, rows in ("train.csv", VISIT > 0), ("validation.csv", VISIT == 0):
        FRAME.assign(y=Y[:, 0])[rows].to_csv(tmp_path / name, index=False)
    assert "validation holds out whole groups" in " ".join(read_files(tmp_path / "train.csv").notes)
    notes = " ".join(read_files(tmp_path / "train.csv", validation=tmp_path / "validation.csv").notes)
    assert "'who' marks groups" in notes and "'seen' is the time" in notes
    assert "validation holds out" not in notes


@pytest.mark.parametrize(
    ("name", "values", "is_found"),
    [
        ("patientId", PERSON, True),
        ("store", PERSON, True),
        ("policy_no", PERSON, True),
        ("CUSTID", PERSON, True),
        ("week_no", PERSON, False),
        ("loan", PERSON, False),
        ("engine", PERSON, False),
        ("employee_num", PERSON, False),
        ("age", PERSON, False),
        ("country", np.where(VISIT > 0, "here", FRAME["who"]), False),
        ("name", [f"n{number}" for number in range(240)], False),
    ],
)
def test_what_counts_as_a_column_of_groups(name, values, is_found):
    schema = read_frame(FRAME[["years"]].assign(**{name: values}), Y).schema
    assert (schema.groups == name and schema.columns[name] == "category") if is_found else not schema.groups


@pytest.mark.parametrize("in_column", [False, True])
def test_groups_that_the_model_cannot_read_are_held_out_whole(in_column):
    pair, frame = np.arange(240) // 2, FRAME[["years"]]
    dataset = (
        read_frame(frame.assign(k=pair), Y, groups="k") if in_column else read_frame(frame, Y, groups=pair)
    )
    assert list(dataset.schema.columns) == ["years"]
    assert not set(pair[places(dataset.train)]) & set(pair[places(dataset.validation)])


def test_a_trial_lacks_the_latest_rows_and_some_groups_and_keeps_the_two_cases_apart():
    trial, held = trial_split(read_frame(FRAME, Y), 0, of_groups=True)
    trained = np.r_[places(trial.train), places(trial.validation)]
    later, new = places(held["later"]), places(held["new"])
    assert (VISIT[trained].max(), set(VISIT[later]), VISIT[new].max()) == (4, {5}, 4)
    assert set(PERSON[later]) == set(PERSON[trained]) == set(PERSON) - set(PERSON[new])


def test_there_is_no_trial_if_only_one_group_would_be_left_for_it():
    batch = np.array([0, 0, 0, 1, 1, 2])[VISIT]  # The latest rows are all of the last.
    dataset = read_frame(FRAME[["seen", "years"]], Y, groups=batch)
    splits = [trial_split(dataset, seed, of_groups=False) for seed in range(6)]
    assert None in splits and all(split[0].train.rows for split in splits if split)


def test_a_rare_category_is_not_learned_and_a_table_without_ids_is_of_new_groups():
    frame = FRAME.assign(town=["Atlantis", "Atlantis", *FRAME["town"][2:]])
    schema = read_frame(frame, Y).for_cross_validation().schema
    assert schema.categories["town"] == ["Lima", "Oslo", "Pune"]
    assert set(frame_inputs(FRAME.drop(columns="who"), schema)["categories"][:, 0]) == {""}


def test_long_ids_are_known_whether_or_not_a_blank_has_made_floats_of_them():
    whole = pd.DataFrame({"product_id": 4006381333900 + PERSON, "years": FRAME["years"]})
    floats = whole.assign(product_id=whole["product_id"].mask(Y[:, 0] == 239))
    for training, new in (whole, floats), (floats, whole):
        schema = read_frame(training, Y).schema
        found, wanted = (frame_inputs(frame[:-1], schema)["categories"] for frame in (new, training))
        np.testing.assert_array_equal(found, wanted)
        assert "4006381333900" in schema.categories["product_id"]  # As an export's callers write it.


def test_rows_without_exposure_are_left_out():
    dataset = read_frame(FRAME.assign(years=FRAME["years"] * (VISIT > 0)), Y, exposure="years")
    assert dataset.train.rows + dataset.validation.rows == 200
    assert any("Left out 40 rows" in note and "the 39 of them" in note for note in dataset.notes)
    with pytest.raises(DataError, match="is negative"):
        frame_inputs(FRAME.assign(years=-1), dataset.schema)


@pytest.mark.parametrize(
    ("change", "roles", "words"),
    [
        ({}, {"time": "town"}, "column of dates or numbers"),
        ({}, {"exposure": "seen"}, "column of numbers"),
        ({}, {"groups": "nobody"}, "no column 'nobody'"),
        ({}, {"groups": True}, "to name a column"),
        ({}, {"groups": [1, 2]}, "for each of 240 rows"),
        ({}, {"time": "years", "exposure": "years"}, "a different column"),
        ({"who": "me"}, {"groups": "who"}, "at least 3 groups"),
        ({"years": np.where(VISIT, 1, np.nan)}, {"exposure": "years"}, "40 are empty"),
        ({"years": VISIT - 1.0}, {"exposure": "years"}, "is negative"),
    ],
)
def test_refusals(change, roles, words):
    with pytest.raises(DataError, match=words):
        read_frame(FRAME.assign(**change), Y, **roles)


def test_the_flags_and_the_latest_rows_of_split_by(tmp_path):
    FRAME.assign(y=Y + 0.5).to_csv(path := tmp_path / "visits.csv", index=False)
    schema = read_files(path, groups="none", exposure="years").schema
    assert (schema.groups, schema.time, schema.exposure) == (None, "seen", "years")
    dataset = read_files(path, split_by="seen")
    assert 5 not in VISIT[places(dataset.train)]
    assert np.sum(VISIT[places(dataset.with_latest_rows().train)] == 5) == 40


def test_things_that_are_measured_again_are_held_out_whole_though_they_have_no_id(tmp_path):
    frame = pd.DataFrame({"size": np.random.default_rng(0).normal(size=40).round(4)[PERSON]})
    frame.assign(y=Y + 0.5).to_csv(tmp_path / "table.csv", index=False)
    for dataset in read_frame(frame, Y), read_files([str(tmp_path / "table.csv")]):
        people = [set(PERSON[places(rows)]) for rows in dataset.splits.values() if rows is not None]
        assert sum(map(len, people)) == 40
        assert any("Rows with the same inputs form groups" in note for note in dataset.notes)
    assert read_frame(frame, Y, groups=False).train.subjects is None
    assert read_frame(pd.DataFrame({"age": PERSON + 20}), Y).train.subjects is None  # Ages recur by chance.


def test_a_second_column_of_ids_is_of_categories_too():
    frame = FRAME[["years"]].assign(store_id=np.arange(240) % 16, product_id=PERSON)
    schema = read_frame(frame, Y).schema
    assert (schema.groups, schema.named("category")) == ("product_id", ["store_id", "product_id"])
    assert read_frame(frame, Y, groups="store_id").schema.named("category") == ["store_id", "product_id"]
    assert not read_frame(frame, Y, groups=False).schema.named("category")
    assert read_frame(frame.assign(invoice_no=np.arange(240) // 3), Y).schema.groups == "product_id"


def test_of_several_dates_the_time_is_the_one_at_which_the_table_ends():
    random = np.random.default_rng(0)
    day, before, ahead = random.integers(0, [[700], [2000], [2000]], (3, 240))
    days = {"joined": day - before, "first": day * 0 - before, "expires": day + ahead, "sold": day}
    frame = pd.DataFrame({name: pd.to_datetime(18_000 + own, unit="D") for name, own in days.items()})
    frame["shipped"] = frame["sold"] + pd.Timedelta(days=3)
    frame.loc[0, "sold"] += pd.Timedelta(days=900)
    dataset = read_frame(frame, Y)
    assert dataset.schema.time == "sold"
    assert "another of the dates" in " ".join(dataset.notes)
