import subprocess
import sys

import keras
import numpy as np
import pytest
import tensorflow as tf

import bayesian_layers as bl
from bayesian_layers.models.bert.network import bert, tokenizer_of

TEXTS = ["good", "bad", "a very good film!", "very bad films", "good café", "a bad cafe", "very good", "bad!"]
LABELS = np.array([1, 0] * 4)
# `mcd-gp` is `mc-dropout` and `sngp` together, and `rank1` is `batch-ensemble` with noise.
METHODS = {"deterministic": {}, "mcd-gp": {"head_options": {"num_features": 64}}, "rank1": {}}


@pytest.fixture(scope="module")
def tuned(toy):
    """A rank-1 BERT trained on batches of different widths, and its weights from before."""
    keras.utils.set_random_seed(0)
    model = bl.BayesianModel(bert(toy, 2, method="rank1"), "categorical", samples=8)
    before = [weight.numpy() for weight in model.trainable_weights]
    model.compile(keras.optimizers.SGD(0.1))
    rows = tf.data.Dataset.from_tensor_slices((TEXTS, LABELS)).batch(4)
    model.fit(rows.map(lambda x, y: (toy.tokenizer(x), y)).cache().repeat(40), verbose=0)
    return model, before


def test_training_moves_every_weight_and_learns(tuned, toy):
    model, before = tuned
    assert all((new.numpy() != old).any() for new, old in zip(model.trainable_weights, before, strict=True))
    assert (np.argmax(model.predictive(toy.tokenizer(TEXTS)).mean, 1) == LABELS).all()


@pytest.mark.parametrize("method", METHODS)
def test_padding_changes_no_draw(method, toy, request):
    ids = toy.tokenizer(TEXTS).numpy()
    if method == "rank1":
        model, _ = request.getfixturevalue("tuned")
    else:
        model = bl.BayesianModel(bert(toy, 2, method=method, **METHODS[method]), "categorical", samples=8)
        model.fit_posterior(ids)
    expected = np.asarray(model.predictive(ids).draws)
    assert expected.std(1).min() > 1e-4  # A plain network draws from its own dropout.
    np.testing.assert_allclose(model.predictive(np.pad(ids, [(0, 0), (0, 30)])).draws, expected, atol=1e-5)
    np.testing.assert_allclose(model.predictive(ids[:1, :3]).draws, expected[:1], atol=1e-5)


def test_a_lora_ensemble_trains_only_updates_and_heads_that_start_apart(toy):
    network = bert(toy, 2, method="lora-ensemble", ensemble_size=2)
    assert [weight.name for weight in network.trainable_weights] == ["down", "up"] * 7 + ["bias", "up"]
    first, second = network(toy.tokenizer(["a good film"] * 2))
    assert np.abs(first - second).max() > 0.1


def test_a_repeated_token_moves_by_one_adam_step(toy):
    network = bert(toy, 2)
    table = network.get_layer("embeddings").word_table
    before = table.numpy()
    with tf.GradientTape() as tape:
        loss = network(np.array([[2, 4, 4, 4, 4, 3]]))[0, 0]
    keras.optimizers.Adam(0.1).apply([tape.gradient(loss, table)], [table])
    assert np.abs(table.numpy() - before).max() == pytest.approx(0.1, rel=0.01)


def test_a_bad_row_spoils_itself_alone(toy):
    ids = keras.utils.pad_sequences([[2, 4, 3], [], [2, 12, 3], [2, -1, 3], [4] * 13], padding="post")
    assert np.isnan(bert(toy, 2)(ids)).any(axis=1).tolist() == [False, False, True, True, True]


def test_bad_ids_get_a_message(tuned):
    model, _ = tuned
    with pytest.raises(ValueError, match="ids from 0 to 11; got 12"):
        model.predictive(np.array([[2, 12, 3]]))
    with pytest.raises(ValueError, match="at most 12 tokens a row; got 13"):
        model.predictive(np.full((1, 13), 4))


def test_the_export_takes_ids_and_strings(tuned, tmp_path):
    model, _ = tuned
    tokenizer = tokenizer_of(model)
    model.export(tmp_path / "1", preprocessors={"text": tokenizer.for_export()})
    signatures = tf.saved_model.load(tmp_path / "1").signatures
    expected = model.predict(tokenizer(TEXTS).numpy())
    from_ids = signatures["serving_default"](token_ids=tokenizer(TEXTS, multiple=12))
    for outputs in from_ids, signatures["text"](text=tf.constant(TEXTS)):
        assert {"mean", "variance", "confidence", "mutual_information"} <= outputs.keys()
        for key, value in outputs.items():
            np.testing.assert_allclose(value, expected[key], atol=1e-5)
    assert signatures["text"](text=tf.constant([], tf.string))["mean"].shape == (0, 2)


def test_a_saved_model_reloads_after_a_plain_import_without_the_extra(tuned, toy, tmp_path):
    model, _ = tuned
    model.save(tmp_path / "model.keras")
    script = f"""
import sys
sys.modules.update(huggingface_hub=None, safetensors=None)
import keras, numpy, bayesian_layers
model = keras.models.load_model("model.keras")
from bayesian_layers.models.bert.network import tokenizer_of
numpy.save("mean.npy", model.predictive(tokenizer_of(model)({TEXTS!r})).mean)
"""
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)
    expected = model.predictive(toy.tokenizer(TEXTS)).mean
    np.testing.assert_allclose(np.load(tmp_path / "mean.npy"), expected, atol=1e-6)


def test_another_model_has_no_tokenizer():
    with pytest.raises(ValueError, match="no BERT embeddings"):
        tokenizer_of(keras.Sequential([keras.layers.Dense(1)]))
