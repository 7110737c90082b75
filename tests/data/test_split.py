"""Which rows are held out. A row and its copies stay on one side."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from bayesian_layers.data import ArrayRows, DataError, read_files, read_frame
from bayesian_layers.data.copies import group_copies
from bayesian_layers.data.splitters import RandomSplitter

RANDOM = np.random.default_rng(0)


def normal(rows, columns):
    return RANDOM.normal(size=(rows, columns))


def levels(count, rows, columns):
    return RANDOM.integers(count, size=(rows, columns))


def are_grouped(x, y):
    return group_copies(ArrayRows(np.float32(x), np.float32(y)), is_table=True).groups is not None


@pytest.mark.parametrize("times", [2, 6, 50])
@pytest.mark.parametrize(
    ("x", "y"),
    [
        (normal(200, 4), normal(200, 1)),
        (normal(200, 4).round(1), levels(2, 200, 1)),
        (normal(40, 1), levels(2, 40, 1)),
        (normal(12, 9), levels(2, 12, 1)),
        (levels(5, 200, 8), levels(3, 200, 1)),
        (levels(4, 200, 2), normal(200, 1)),
    ],
)
def test_rows_that_cannot_be_equal_by_chance_are_copies(x, y, times):
    assert are_grouped(np.tile(x, (times, 1)), np.tile(y, (times, 1)))


def test_equal_rows_are_evidence_where_few_are_possible():
    bits, zips, age = levels(2, 2000, 3), levels(60, 2000, 1), levels(80, 2000, 1)
    for x, y in [
        (bits, levels(2, 2000, 1)),
        (bits, bits.sum(1) % 2),
        (bits[:, :1], RANDOM.poisson(5 + 45 * bits[:, :1])),
        (age, levels(2, 2000, 1)),
        (age, age > 40),
        (np.eye(60)[zips[:, 0]], zips % 3),
        (np.c_[zips, zips // 3, zips // 9], levels(2, 2000, 1)),
    ]:
        assert not are_grouped(x, y)


@given(st.lists(st.integers(0, 30), min_size=20), st.booleans())
def test_a_group_is_held_out_whole_and_no_row_is_lost(groups, stratify):
    groups = np.r_[groups, 31:41]
    rows = ArrayRows(np.arange(len(groups))[:, None], groups % 2, groups=groups)
    parts = RandomSplitter(0, stratify).split(rows, [len(groups) // 10, len(groups) // 5])
    assert sorted(np.concatenate([part.x[:, 0] for part in parts])) == list(range(len(groups)))
    assert sum(len(set(part.groups)) for part in parts) == len(set(groups))
    assert min(part.rows for part in parts) > 0


@pytest.mark.parametrize("kind", ["table", "images", "text"])
def test_no_copy_falls_on_two_sides(kind, tmp_path):
    number, label = (
        np.repeat(np.arange(50), 1 + np.arange(50) % 6),
        np.repeat(np.arange(50) % 2, 1 + np.arange(50) % 6),
    )
    path = tmp_path / ("rows.npz" if kind == "images" else "rows.csv")
    if kind == "images":
        np.savez(path, image=np.tile(np.uint8(number)[:, None, None, None], (1, 4, 4, 1)), label=label)
    else:
        x = [f"text {i}" for i in number] if kind == "text" else number / 7
        pd.DataFrame({"x": x, "y": label}).to_csv(path, index=False)
    dataset = read_files(path, wants="text" if kind == "text" else None)
    seen = [set(np.ravel(rows.arrays()[0])) for rows in dataset.splits.values()]
    assert sum(map(len, seen)) == 50 and len(seen) == 3


def test_a_copy_adds_its_weight_and_the_order_of_the_rows_makes_no_difference():
    x, y, counts = normal(60, 2), normal(60, 1), RANDOM.integers(0, 4, 60)
    order = RANDOM.permutation(np.repeat(np.arange(60), counts))
    repeated, weighted = read_frame(x[order], y[order]), read_frame(x, y, weight=counts)
    assert [rows.digest() for rows in repeated.splits.values()] == [
        rows.digest() for rows in weighted.splits.values()
    ]
    assert repeated.train.rows + repeated.validation.rows == np.count_nonzero(counts)


def test_given_validation_rows_lose_the_copies_of_training_rows(tmp_path):
    x, y = normal(60, 2), normal(60, 1)
    for name, rows in ("train", slice(40)), ("mixed", slice(30, 50)), ("test", slice(50, 60)):
        np.savez(tmp_path / name, x=x[rows], y=y[rows])
    train, mixed, test = (tmp_path / f"{name}.npz" for name in ("train", "mixed", "test"))
    dataset = read_files(train, validation=mixed, test=test)
    assert sorted(dataset.validation.y[:, 0]) == sorted(np.float32(y[40:50, 0]))
    assert dataset.for_cross_validation().train.rows == 40
    with pytest.raises(DataError, match="Every validation row is also a training row"):
        read_files(train, validation=train, test=test)


def test_a_survey_that_stands_six_times_is_read_as_it_was_once():
    for rows, columns in (1000, 6), (3000, 3):
        x = levels(5, rows, columns)
        y = np.round(3 * x[:, :1] + 5 * normal(rows, 1))
        once, repeated = (read_frame(np.tile(x, (times, 1)), np.tile(y, (times, 1))) for times in (1, 6))
        assert once.train.rows + once.validation.rows == pytest.approx(rows, rel=0.01)
        assert (repeated.train.rows, repeated.validation.rows) == (once.train.rows, once.validation.rows)


def test_rows_of_whole_numbers_are_copies_however_often_each_stands():
    x = levels(5, 1000, 6)
    y, chosen = np.round(3 * x[:, :1] + 5 * normal(1000, 1)), RANDOM.integers(1000, size=4000)
    assert are_grouped(x[chosen], y[chosen])


@pytest.mark.parametrize("error", [0, 0.1], ids=["copies", "things measured again"])
def test_the_latest_rows_bring_nothing_that_is_held_out_into_training(error, tmp_path):
    size = np.repeat(normal(100, 1)[:, 0].round(4), 8)
    day = pd.Timestamp("2024-01-01") + pd.to_timedelta(levels(300, 800, 1)[:, 0], "D")
    frame = pd.DataFrame({"day": day, "size": size, "y": size + error * normal(800, 1)[:, 0]})
    frame.to_csv(tmp_path / "table.csv", index=False)
    dataset = read_files(tmp_path / "table.csv", split_by="day").with_latest_rows()
    for rows in dataset.validation, dataset.test:
        assert not np.isin(rows.x, dataset.train.x).any()
    for rows in dataset.train, dataset.validation:
        assert rows.rows == len(np.unique(rows.x)) * (8 if error else 1)


def test_equal_rows_among_the_latest_keep_their_weight(tmp_path):
    frame = pd.DataFrame(levels(4, 3000, 3), columns=list("abc"))
    frame["day"] = pd.Timestamp("2024-01-01") + pd.to_timedelta(np.arange(3000) // 10, "D")
    frame["cost"] = (RANDOM.random(3000) < 0.1) * RANDOM.uniform(900, 1100, 3000).round(2)
    frame.to_csv(tmp_path / "table.csv", index=False)
    before = read_files(tmp_path / "table.csv", split_by="day")
    means = [
        np.average(one.train.y[:, 0], 0, one.train.weight) for one in (before, before.with_latest_rows())
    ]
    assert means[1] == pytest.approx(means[0], rel=0.15)
