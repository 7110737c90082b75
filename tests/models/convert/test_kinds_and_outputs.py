"""Converting attention, recurrent layers and the further convolutions, and models with several outputs."""

import keras
import numpy as np
import pytest
from keras import layers

import bayesian_layers as bl
from bayesian_layers.models import convert

QUIET = {"layer_options": {"posterior": bl.posteriors.Normal(initial_scale=1e-9)}}
IDS = np.array([[1, 2, 3, 4], [2, 1, 0, 0], [4, 0, 0, 0]], "int32")
X = np.random.default_rng(0).normal(size=(12, 4)).astype("float32")


def with_random_weights(model):
    generator = np.random.default_rng(0)
    model.set_weights([generator.normal(0, 0.4, weight.shape) for weight in model.get_weights()])
    return model


@pytest.fixture(scope="module")
def of_every_kind():
    """The masks, the initial state and the causal flag all have to reach the new layers."""
    ids = keras.Input((4,), dtype="int32")
    x = layers.Embedding(5, 4, mask_zero=True, name="embedding")(ids)
    x = layers.MultiHeadAttention(2, 3, dropout=0.1, name="attention")(x, x, use_causal_mask=True)
    x, state = layers.GRU(4, return_sequences=True, return_state=True, dropout=0.1, name="gru")(x)
    x = layers.RNN(layers.GRUCell(4, reset_after=False), True, name="rnn")(x, initial_state=state)
    x = layers.Bidirectional(layers.LSTM(3), name="both")(x)
    x = layers.EinsumDense("ab,bcd->acd", (3, 2), bias_axes="d", name="einsum")(x)
    x = layers.Conv1DTranspose(3, 3, 2, output_padding=1, name="transposed")(x)
    x = layers.SeparableConv1D(3, 2, depth_multiplier=2, name="separable")(x)
    return with_random_weights(keras.Model(ids, layers.Dense(2, name="head")(layers.Flatten()(x))))


@pytest.mark.parametrize(("method", "options"), [("batch-ensemble", {}), ("mfvi", QUIET)])
def test_each_kind_of_layer_keeps_its_function(method, options, of_every_kind):
    conversion = convert(of_every_kind, method, **options)
    assert set(conversion.skipped) == {"embedding"}
    assert set(conversion.changed) == {
        "attention",
        "gru",
        "rnn",
        "both",
        "einsum",
        "transposed",
        "separable",
        "head",
    }
    assert conversion.changed["gru"].startswith("GRU -> RNN of GRUCell")
    ids = np.tile(IDS, (4, 1))  # Every member sees every row.
    expected = of_every_kind(ids)
    assert np.std(expected, axis=0).min() > 1e-3
    np.testing.assert_allclose(conversion.network(ids), expected, atol=1e-5)


def test_what_a_method_cannot_reach_is_listed(of_every_kind):
    bounded = convert(of_every_kind, "sngp")
    assert set(bounded.changed) == {"transposed", "head"}
    assert bounded.skipped["separable"] == "the method has no form of SeparableConv1D"


def test_dropout_in_attention_and_a_gru_is_left_on_and_is_all_that_changes(of_every_kind):
    conversion = convert(of_every_kind, "mc-dropout")
    assert [path.split("/")[0] for path in conversion.changed] == ["attention", "gru"]
    assert not conversion.skipped
    bl.set_stochastic(conversion.network, False)
    np.testing.assert_allclose(conversion.network(IDS), of_every_kind(IDS), atol=1e-5)


@pytest.mark.parametrize("kind", [layers.SimpleRNN, layers.GRU, layers.LSTM])
def test_a_recurrent_layer_drops_as_it_did_in_training(kind):
    """Over many copies of one row, against the stock layer in training mode."""
    recurrent = kind(2, dropout=0.3, recurrent_dropout=0.4, unroll=True, name="recurrent")
    trained = with_random_weights(keras.Sequential([keras.Input((3, 4)), recurrent]))
    rows = np.tile(X[None, :3], (20_000, 1, 1))
    found, expected = convert(trained, "mc-dropout").network(rows), trained(rows, training=True)
    np.testing.assert_allclose(np.mean(found, 0), np.mean(expected, 0), atol=0.015)
    np.testing.assert_allclose(np.cov(found, rowvar=False), np.cov(expected, rowvar=False), atol=0.01)
    np.testing.assert_allclose(np.std(found, 0), np.std(expected, 0), rtol=0.04)


def test_attention_and_recurrent_masks_ignore_padding_and_survive_saving(tmp_path):
    ids = keras.Input((None,), dtype="int32")
    x = layers.Embedding(5, 4, mask_zero=True)(ids)
    x = layers.MultiHeadAttention(2, 3, dropout=0.3)(query=x, value=x)
    cells = [layers.SimpleRNNCell(3, dropout=0.3), layers.LSTMCell(2, recurrent_dropout=0.3)]
    trained = with_random_weights(keras.Model(ids, layers.RNN(cells)(x)))
    model = bl.BayesianModel(convert(trained, "mc-dropout").network, bl.likelihoods.Gaussian(1.0), samples=4)
    model.save(tmp_path / "model.keras")
    loaded = keras.models.load_model(tmp_path / "model.keras")
    draws = model.predictive(IDS).draws.numpy()[1:2]
    assert draws.std(1).min() > 1e-4
    np.testing.assert_allclose(loaded.predictive(IDS[1:2, :2]).draws, draws, atol=1e-5)


def two_heads(form):
    x = keras.Input((4,))
    hidden = layers.Dense(5, "tanh", name="hidden")(x)
    kind = layers.Dense(3, "softmax", name="kind")(hidden)
    size = layers.Activation("sigmoid", name="size")(layers.Dense(1, name="raw")(layers.Dense(2)(hidden)))
    model = keras.Model(x, {"kind": kind, "size": size} if form == "dict" else [kind, size], name="inner")
    if form == "nested":
        x = keras.Input((4,))
        model = keras.Model(x, dict(zip(("kind", "size"), model(x), strict=True)))
    return with_random_weights(model)


@pytest.mark.parametrize("form", ["dict", "list", "nested"])
def test_each_output_is_kept_and_the_named_one_gives_logits(form):
    trained = two_heads(form)
    kind, size = keras.tree.flatten(trained(X))
    network = convert(trained, "batch-ensemble", logits=["kind"]).network
    model = bl.BayesianModel(network, {"kind": "categorical", "size": bl.likelihoods.Gaussian(1.0)})
    found = model.predict(X, verbose=0)
    np.testing.assert_allclose(found["kind_mean"], kind, atol=1e-5)
    np.testing.assert_allclose(found["size_mean"], size, atol=1e-5)
    _, logit = keras.tree.flatten(convert(trained, "deterministic").network(X))
    np.testing.assert_allclose(keras.ops.sigmoid(logit), size, atol=1e-6)


def test_each_output_gets_its_dropout_or_its_gp_head():
    trained = two_heads("dict")
    changed = convert(trained, "mc-dropout").changed
    assert "MCDropout" in changed["kind"] and "MCDropout" in changed["raw"] and "hidden" not in changed
    network = convert(trained, "sngp", head_options={"num_features": 16}).network
    model = bl.BayesianModel(network, {"kind": "categorical", "size": bl.likelihoods.Gaussian(1.0)})
    model.fit_posterior(X)
    found = model.predict(X, verbose=0)
    assert found["kind_mutual_information"].min() > 0 and found["size_epistemic_variance"].min() > 0


def test_probabilities_that_another_output_reads_are_not_taken_away():
    x = keras.Input((4,))
    kind = layers.Dense(3, "softmax", name="kind")(x)
    model = keras.Model(x, [kind, layers.Dense(1, name="size")(kind)])
    with pytest.raises(ValueError, match="'size' depends on them"):
        convert(model, "rank1")
    with pytest.raises(ValueError, match=r"outputs \['kind', 'size'\]; got \['colour'\]"):
        convert(model, "rank1", logits=["colour"])
