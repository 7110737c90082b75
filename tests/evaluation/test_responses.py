"""Logged responses read the same in every form."""

import gzip
import json

import numpy as np
import pandas as pd
import pytest
import tensorflow as tf

from bayesian_layers.data.files import limits
from bayesian_layers.evaluation.logs import is_responses, read_responses
from tests.data import oversized

MEAN = np.array([[0.7, 0.2, 0.1], [0.1, 0.1, 0.8], [np.nan] * 3, [0.25, 0.5, 0.25]])
CLASSES = {"mean": MEAN, "confidence": MEAN.max(1), "prediction_set": MEAN > 0.15}
NUMBERS = {"mean": MEAN[:, :2] * 9, "variance": MEAN[:, 1:], "lower": -MEAN[:, :2], "upper": MEAN[:, :2] + 9}


def by_row(arrays, rows=slice(None)):
    return {"predictions": [{k: v[i].tolist() for k, v in arrays.items()} for i in range(4)[rows]]}


def by_column(arrays, rows=slice(None)):
    return {"outputs": {k: v[rows].tolist() for k, v in arrays.items()}}


@pytest.mark.parametrize("arrays", [CLASSES, NUMBERS])
def test_every_form_gives_the_same_arrays(arrays, tmp_path):
    parts = [by_row(arrays, slice(1)), by_column(arrays, slice(1, 3)), by_row(arrays, slice(3, 4))]
    lines = "\n".join(map(json.dumps, parts)) + "\n\n"
    (tmp_path / "log.jsonl").write_text(lines, "utf-8-sig")
    (tmp_path / "log.gz").write_bytes(gzip.compress(lines.encode()))
    np.savez(tmp_path / "log.npz", **arrays)
    forms = [
        arrays,
        {key: tf.constant(value) for key, value in arrays.items()},
        [{key: value[rows] for key, value in arrays.items()} for rows in (slice(1), slice(1, 4))],
        by_row(arrays) | {"time": "noon"},
        by_column(arrays),
        by_row(arrays)["predictions"] if arrays is CLASSES else [by_column(arrays)["outputs"]],
        pd.DataFrame(by_row(arrays)["predictions"]),
        parts,
        iter(lines.splitlines()),
        lines.encode(),
        lines.replace("NaN", "null"),
        json.dumps(parts),
        "".join(json.dumps(part, indent=4) for part in parts),
        *tmp_path.iterdir(),
        str(tmp_path / "log.jsonl"),
    ]
    for form in forms:
        assert is_responses(form)
        found = read_responses(form)
        assert found.kind == ("categorical" if arrays is CLASSES else "regression")
        assert found.answered.tolist() == [True, True, False, True]
        np.testing.assert_equal(found.arrays, arrays)


def test_labels_are_matched_by_name_and_a_missing_one_is_nan():
    found = read_responses(CLASSES, classes=["b", "a", "7"]).targets(pd.Series(["a", None, 7.0, "b"]))
    np.testing.assert_equal(found, [[0, 1, 0], [np.nan] * 3, [0, 0, 1], [1, 0, 0]])


def test_two_labels_that_sum_to_one_are_not_two_classes():
    mean = np.array([[0.3, 0.7]])
    assert read_responses({"mean": mean, "confidence": [[0.7, 0.7]]}).kind == "bernoulli"
    assert read_responses({"mean": mean, "confidence": [0.7]}).kind == "categorical"
    assert read_responses({"mean": mean, "variance": [[0.01, 0.01]]}).kind == "regression"


def test_one_of_several_outputs():
    both = {f"kind_{k}": v for k, v in CLASSES.items()} | {f"size_{k}": v for k, v in NUMBERS.items()}
    np.testing.assert_equal(read_responses(by_row(both), output="size").arrays, NUMBERS)
    with pytest.raises(ValueError, match=r"one of \['kind', 'size'\]"):
        read_responses(both)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ({"error": "Servable not found"}, "Servable not found"),
        ({"predictions": []}, "some rows"),
        ({"predictions": [[0.2, 0.8]]}, "bare values"),
        ('{"outputs": {"mean": [[1', "whole JSON"),
        ("no-such-file.json", "neither JSON nor a file"),
        ([CLASSES, NUMBERS], "one model"),
        ({"mean": [0.2, 0.9]}, "whole response"),
        ({"scores": [[0.2, 0.8]]}, "hold `mean`"),
        (MEAN, "ndarray"),
    ],
)
def test_what_cannot_be_read_is_refused(source, message):
    with pytest.raises(ValueError, match=message):
        read_responses(source)


def test_a_log_past_a_limit_is_refused_before_it_expands(tmp_path, monkeypatch):
    oversized.npz(tmp_path / "log.npz", "<f4", (10**5, 10**6), name="mean")
    (tmp_path / "log.gz").write_bytes(gzip.compress(b" " * 10**6))
    (tmp_path / "log.json").write_text("[" * 200_000)
    monkeypatch.setattr(limits, "TEXT_BYTES", 500_000)
    for suffix, words in {
        "npz": "the limit is 2,",
        "gz": "the limit is 500,000",
        "json": "too deeply",
    }.items():
        with pytest.raises(ValueError, match=words):
            read_responses(tmp_path / f"log.{suffix}")
