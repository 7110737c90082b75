import csv
import io
import json
from unittest import mock

import numpy as np
import pytest
import tensorflow as tf
from safetensors.numpy import save_file

from bayesian_layers.data import read_files
from bayesian_layers.experiments import cli
from bayesian_layers.experiments.running.folder import read_json
from bayesian_layers.models.bert.checkpoint import read_config, read_weights
from bayesian_layers.training import TrainingOptions
from bayesian_layers.training.loop import fit as loop
from bayesian_layers.training.pretrained import with_pretrained

SAYINGS = {
    "weather": ["will it rain", "is it sunny", "forecast for"],
    "money": ["my bank balance", "pay the bill", "transfer cash"],
}
WHEN = ["today", "tomorrow", "on monday", "next week", "in Zürich", "now", "this evening, please"]
NEW_TEXTS = ["Will it RAIN in Orléans?", "pay my bank"]


@pytest.fixture
def table(tmp_path):
    path = tmp_path / "queries.csv"
    rows = [
        (f"{start} {end}", intent) for intent, starts in SAYINGS.items() for start in starts for end in WHEN
    ]
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([("query", "intent"), *rows])
    return path


@pytest.fixture(scope="module")
def one_layer(tmp_path_factory, download):
    """The first layer of a real checkpoint, as a folder, with only the tokens that these tests use."""
    folder, source = tmp_path_factory.mktemp("checkpoint"), download("sentence-transformers/all-MiniLM-L6-v2")
    tokenizer, weights = read_config(source).tokenizer, read_weights(source)
    used = tokenizer([*WHEN, *NEW_TEXTS, *(start for starts in SAYINGS.values() for start in starts)])
    kept = np.union1d(used, [tokenizer.ids["[PAD]"], tokenizer.ids["[UNK]"]])
    sizes = {"num_hidden_layers": 1, "vocab_size": len(kept)}
    (folder / "config.json").write_text(json.dumps(read_json(source / "config.json") | sizes))
    tokens = tokenizer.vocabulary.split("\n")
    (folder / "vocab.txt").write_text("\n".join(tokens[index] for index in kept), encoding="utf-8")
    words = "embeddings.word_embeddings.weight"
    save_file(weights | {words: weights[words][kept]}, folder / "model.safetensors")
    return folder


def as_tokens(table, checkpoint, **options):
    options = TrainingOptions(model="bert", pretrained=str(checkpoint), **options)
    return with_pretrained(read_files(table, wants="text"), options)


@pytest.mark.parametrize(
    ("words", "given", "length", "note"),
    [
        (9, None, 128, None),
        (200, None, 224, "so 224 are read"),
        (600, None, 512, "all that the model can"),
        (200, 64, 64, "cut to their first 64"),
    ],
)
def test_the_length_comes_from_the_texts_and_a_cut_is_told(words, given, length, note, one_layer, tmp_path):
    (table := tmp_path / "long.csv").write_text(
        "text,label\n" + "".join(f"{'rain ' * (words - i % 3)},{'ab'[i % 2]}\n" for i in range(20))
    )
    dataset = as_tokens(table, one_layer, max_length=given)
    assert dataset.train.arrays()[0].shape[1] == min(words + 2, length)
    assert dataset.pretrained.tokenizer.max_length == length
    assert [note in one for one in dataset.notes if "tokens" in one] == [True] * bool(note)


def test_batches_are_padded_by_themselves_or_statically(table, one_layer):
    dataset = as_tokens(table, one_layer, max_length=16)
    batches = [x.numpy() for x in dataset.train.inputs(2)]
    assert all(x[:, -1].any() for x in batches)
    assert len({x.shape[1] for x in batches}) > 1
    encoded = dataset.train
    rows = {(tuple(ids[ids > 0]), y) for ids, y in zip(*encoded.arrays(), strict=True)}
    shuffled = list(encoded.batches(4, seed=1).as_numpy_iterator())
    assert {(tuple(ids[ids > 0]), y) for batch in shuffled for ids, y in zip(*batch, strict=True)} == rows
    assert np.mean([np.mean(x == 0) for x, _ in shuffled]) < 0.05  # Rows of like length go together.
    assert (
        as_tokens(table, one_layer, max_length=16, strategy="tpu").test.inputs(2).element_spec.shape[1] == 16
    )
    assert as_tokens(table, one_layer).fingerprint != dataset.fingerprint


def test_a_run_fine_tunes_exports_and_predicts(table, one_layer, tmp_path, capsys):
    out = tmp_path / "out"
    flags = "--model bert --method deterministic,mc-dropout --epochs 4 --batch-size 4 --learning-rate 1e-3"
    paths = ["--pretrained", str(one_layer), "--data", str(table), "--out", str(out)]
    with mock.patch.object(loop, "fit", wraps=loop.fit) as fit:
        assert not cli.main(["run", *flags.split(), "--samples", "4", *paths])
    plain, dropout = (entry["test"] for entry in read_json(out / "results.json")["methods"].values())
    assert min(plain["accuracy"], dropout["accuracy"]) > 0.8
    assert dropout["pairwise_kl"] > 0
    assert fit.call_count == 1  # mc-dropout is the plain network, with dropout left on.

    serve = tf.saved_model.load(out / "deterministic/serving/1").signatures["text"]
    assert np.argmax(serve(text=tf.constant(NEW_TEXTS))["mean"], 1).tolist() == [1, 0]
    (tmp_path / "new.csv").write_text("\n".join(["query", *NEW_TEXTS]), encoding="utf-8")
    capsys.readouterr()
    assert not cli.main(["predict", str(out / "deterministic"), str(tmp_path / "new.csv")])
    _, *rows = csv.reader(io.StringIO(capsys.readouterr().out))
    assert ["weather" in row for row in rows] == [True, False]
