"""Local reparameterization, the N-D and depthwise convolutions, the embedding and the LSTM cell."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import bayesian_layers as bl

QUIET = bl.posteriors.Normal(initial_scale=1e-9)
LOUD = bl.posteriors.Normal(initial_scale=0.5)


def normal(*shape):
    return np.random.default_rng(0).normal(size=shape).astype("float32")


@pytest.mark.parametrize("family", ["Reparameterization", "Flipout", "Rank1", "BatchEnsemble"])
@pytest.mark.parametrize(
    ("name", "options", "shape"),
    [
        ("Conv1D", {"filters": 3, "padding": "causal", "dilation_rate": 2}, (7, 2)),
        ("Conv3D", {"filters": 3, "strides": (1, 2, 1)}, (4, 4, 4, 2)),
        ("DepthwiseConv1D", {"depth_multiplier": 2, "strides": 2}, (7, 3)),
        ("DepthwiseConv2D", {"depth_multiplier": 2, "padding": "same"}, (5, 5, 3)),
    ],
)
def test_without_noise_a_convolution_is_the_stock_one(family, name, options, shape):
    options = {"kernel_size": 2, "bias_initializer": "ones", **options}
    own = {} if family == "BatchEnsemble" else {"posterior": QUIET}
    if family in ("Rank1", "BatchEnsemble"):
        own["factor_initializer"] = "ones"
    ours, stock = getattr(bl, name + family)(**options, **own), getattr(keras.layers, name)(**options)
    x = normal(4, *shape)
    outputs = ours(x)
    stock.build(x.shape)
    stock.kernel.assign(ours.kernel)
    np.testing.assert_allclose(outputs, stock(x), atol=1e-5)


def test_local_reparameterization_gives_each_row_the_exact_law():
    layer, row = bl.DenseLocalReparameterization(2, posterior=LOUD), normal(1, 5)
    outputs = layer(np.repeat(row, 20_000, 0)).numpy()
    np.testing.assert_allclose(outputs.mean(0), (row @ layer.kernel.numpy())[0], atol=0.02)
    np.testing.assert_allclose(np.cov(outputs.T), 0.25 * (row**2).sum() * np.eye(2), atol=0.01)


def test_local_reparameterization_shares_a_kernel_among_the_positions_of_a_row():
    outputs = bl.DenseLocalReparameterization(8, posterior=LOUD)(np.ones((2, 3, 5), "float32")).numpy()
    np.testing.assert_allclose(outputs[:, 0], outputs[:, 2], atol=1e-6)
    assert np.abs(outputs[0] - outputs[1]).max() > 0.1


def test_local_reparameterization_has_finite_gradients_at_zero_inputs():
    layer = bl.DenseLocalReparameterization(2)
    with tf.GradientTape() as tape:
        tape.watch(x := tf.zeros([3, 5]))
        outputs = layer(x)
    assert all(np.isfinite(g).all() for g in tape.gradient(outputs, [x, *layer.trainable_weights]))


def test_a_token_has_one_vector_in_a_call_and_another_in_the_next():
    table = normal(4, 2000)
    layer = bl.EmbeddingReparameterization(4, 2000, weights=[table], mask_zero=True, posterior=LOUD)
    ids = np.array([[1, 2, 1], [0, 1, 3]])
    first, second = layer(ids).numpy(), layer(ids).numpy()
    assert np.array_equal(first[0, 0], first[0, 2]) and np.array_equal(first[0, 0], first[1, 1])
    assert (first - table[ids]).std() == pytest.approx(0.5, rel=0.03)
    assert (first - second).std() == pytest.approx(0.5 * 2**0.5, rel=0.03)
    assert np.array_equal(layer.compute_mask(ids), ids != 0)


@pytest.mark.parametrize("wrong", [-1, 4])
def test_an_id_outside_the_table_is_never_silently_replaced(wrong):
    layer, ids = bl.EmbeddingReparameterization(4, 2), tf.constant([[1], [wrong]])
    with pytest.raises(ValueError, match=f"ids from 0 to 3. Received: {wrong}"):
        layer(ids)
    outputs = tf.function(layer, jit_compile=True)(ids)
    assert np.isfinite(outputs[0]).all() and np.isnan(outputs[1]).all()


@pytest.mark.parametrize("dropout", [{}, {"dropout": 0.5}, {"dropout": 0.3, "recurrent_dropout": 0.5}])
def test_without_noise_the_cell_is_the_stock_one(dropout):
    ours = bl.LSTMCellReparameterization(3, "softsign", posterior="point", seed=1, **dropout)
    stock = keras.layers.LSTMCell(3, "softsign", seed=1, **dropout)
    x, layers = normal(2, 4, 5), [keras.layers.RNN(cell, unroll=True) for cell in (ours, stock)]
    for layer in layers:
        layer.build(x.shape)
    stock.kernel.assign(ours.kernel)
    stock.recurrent_kernel.assign(ours.recurrent_kernel)
    np.testing.assert_allclose(*(layer(x, training=True) for layer in layers), atol=1e-6)


@pytest.mark.parametrize("how", ["eager", "graph", "initial state", "stacked"])
def test_the_cell_holds_one_draw_over_a_sequence(how):
    def cell():  # With a closed forget gate and no recurrence, equal inputs differ only if the kernel does.
        made = bl.LSTMCellReparameterization(3, posterior=LOUD)
        made.build((None, 3))
        made.recurrent_weight.assign(0.0, 1e-30, where=True)
        made.bias.assign(np.repeat([0.0, -50.0, 0.0, 0.0], 3))
        return made

    layer = keras.layers.RNN([cell(), cell()] if how == "stacked" else cell(), return_sequences=True)
    options = {"initial_state": [tf.ones([2, 3])] * 2} if how == "initial state" else {}
    run = tf.function(layer) if how == "graph" else layer
    first, second = (run(tf.ones([2, 5, 3]), training=True, **options).numpy() for _ in range(2))
    np.testing.assert_allclose(first, np.broadcast_to(first[0, 0], first.shape), atol=1e-6)
    assert np.abs(first - second).max() > 1e-3


def test_a_text_model_trains_ignores_padding_reloads_and_exports(tmp_path):
    ids = np.random.default_rng(0).integers(1, 6, (256, 4), dtype="int32")
    labels = ids[:, 0] % 2  # It has to be carried to the end.
    cell = bl.LSTMCellReparameterization(8, dropout=0.05, kl_weight=0.1)
    embedding = bl.EmbeddingReparameterization(6, 4, mask_zero=True, kl_weight=0.1)
    layers = [keras.Input((None,), dtype="int32"), embedding, keras.layers.RNN(cell), keras.layers.Dense(2)]
    model = bl.BayesianModel(keras.Sequential(layers), "categorical", samples=4)
    model.compile(keras.optimizers.Adam(0.03))
    model.fit(ids, labels, batch_size=64, epochs=10, verbose=0)

    def kl(weight):
        loc, scale = weight.loc.numpy(), weight.scale().numpy()
        return np.sum((loc**2 + scale**2 - 1) / 2 - np.log(scale))

    total = sum(map(kl, [embedding.table, cell.kernel_weight, cell.recurrent_weight]))
    assert float(sum(model.network.losses)) == pytest.approx(0.1 * total / 256, rel=1e-4)
    expected = model.predict(ids, verbose=0)
    assert (expected["mean"].argmax(1) == labels).mean() > 0.95
    assert expected["epistemic_variance"].max() > 0
    padded = np.pad(ids, [(0, 0), (0, 3)])
    model.save(tmp_path / "model.keras")
    found = keras.saving.load_model(tmp_path / "model.keras").predict(padded, verbose=0)
    np.testing.assert_allclose(found["mean"], expected["mean"], atol=1e-5)
    model.export(tmp_path / "1")
    served = tf.saved_model.load(str(tmp_path / "1"))
    (name,) = served.signatures["serving_default"].structured_input_signature[1]
    found = served.signatures["serving_default"](**{name: padded})
    np.testing.assert_allclose(found["mean"], expected["mean"], atol=1e-5)


def test_plain_fit_counts_the_rows_of_a_bidirectional_cell_once():
    both = keras.layers.Bidirectional(keras.layers.RNN(bl.LSTMCellReparameterization(2)))
    network = keras.Sequential([keras.Input((3, 2)), both])
    network.compile("sgd", "mse")
    network.fit(tf.data.Dataset.from_tensor_slices((normal(19, 3, 2), normal(19, 4))).batch(8), verbose=0)
    kl = both.forward_layer.cell.kl() + both.backward_layer.cell.kl()
    assert float(sum(network.losses)) == pytest.approx(float(kl) / 19, rel=1e-5)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: bl.DenseLocalReparameterization(2, posterior="cauchy"), "posterior='normal'"),
        (lambda: bl.Conv1DFlipout(2, 2, posterior="mixture"), "mean-field"),
        (lambda: bl.EmbeddingReparameterization(0, 2), "input_dim"),
    ],
)
def test_bad_arguments_are_named(make, message):
    with pytest.raises(ValueError, match=message):
        make()
