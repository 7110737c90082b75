import csv
import io
import json

import numpy as np
import pytest
import tensorflow as tf
from safetensors.numpy import save_file

from bayesian_layers.experiments import cli
from bayesian_layers.experiments.data import load_problem
from bayesian_layers.experiments.running.folder import read_json
from bayesian_layers.experiments.training.text_model import TextModel
from bayesian_layers.models.bert_checkpoint import read_weights

SAYINGS = {
    "weather": ["will it rain", "is it sunny", "forecast for"],
    "money": ["my bank balance", "pay the bill", "transfer cash"],
}
WHEN = ["today", "tomorrow", "on monday", "next week", "in Zürich", "now", "this evening, please"]


@pytest.fixture
def table(tmp_path):
    path = tmp_path / "queries.csv"
    rows = [
        (f"{start} {end}", intent) for intent, starts in SAYINGS.items() for start in starts for end in WHEN
    ]
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([("query", "intent"), *rows])
    return path


@pytest.fixture
def one_layer(tmp_path, download):
    """The first layer of a real checkpoint, as a folder."""
    folder, source = tmp_path / "checkpoint", download()
    folder.mkdir()
    config = json.loads((source / "config.json").read_text()) | {"num_hidden_layers": 1}
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "vocab.txt").write_bytes((source / "vocab.txt").read_bytes())
    save_file(read_weights(source), folder / "model.safetensors")
    return folder


def test_batches_are_padded_by_themselves_or_statically(table, one_layer):
    problem, text = load_problem([str(table)], wants="text"), TextModel(one_layer, max_length=16)
    batches = [x.numpy() for x in text.encode(problem).train.inputs(2)]
    assert all(x[:, -1].any() for x in batches)
    assert len({x.shape[1] for x in batches}) > 1
    encoded = text.encode(problem).train
    rows = {(tuple(ids[ids > 0]), y) for ids, y in zip(*encoded.arrays(), strict=True)}
    shuffled = list(encoded.dataset(4, seed=1).as_numpy_iterator())
    assert {(tuple(ids[ids > 0]), y) for batch in shuffled for ids, y in zip(*batch, strict=True)} == rows
    assert np.mean([np.mean(x == 0) for x, _ in shuffled]) < 0.05  # Rows of like length go together.
    assert text.encode(problem, static=True).test.inputs(2).element_spec.shape[1] == 16
    assert TextModel(one_layer).encode(problem).fingerprint != text.encode(problem).fingerprint


def test_a_run_fine_tunes_exports_and_predicts(table, one_layer, tmp_path, capsys):
    out = tmp_path / "out"
    flags = "--model bert --method deterministic,mc-dropout --epochs 4 --batch-size 4 --learning-rate 1e-3"
    paths = ["--pretrained", str(one_layer), "--data", str(table), "--out", str(out)]
    assert not cli.main(["run", *flags.split(), "--samples", "4", *paths])
    plain, dropout = (entry["test"] for entry in read_json(out / "results.json")["methods"].values())
    assert min(plain["accuracy"], dropout["accuracy"]) > 0.8
    assert dropout["pairwise_kl"] > 0
    assert (
        "mc-dropout  epoch" not in capsys.readouterr().out
    )  # It is the plain network, with dropout left on.

    texts = ["Will it RAIN in Orléans?", "pay my bank"]
    serve = tf.saved_model.load(out / "deterministic/serving/1").signatures["text"]
    assert np.argmax(serve(text=tf.constant(texts))["mean"], 1).tolist() == [1, 0]
    (tmp_path / "new.csv").write_text("\n".join(["query", *texts]), encoding="utf-8")
    capsys.readouterr()
    assert not cli.main(["predict", str(out / "deterministic"), str(tmp_path / "new.csv")])
    _, *rows = csv.reader(io.StringIO(capsys.readouterr().out))
    assert ["weather" in row for row in rows] == [True, False]
