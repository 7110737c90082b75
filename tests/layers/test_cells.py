"""The LSTM and GRU cells of each family."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import bayesian_layers as bl

LOUD = bl.posteriors.Normal(initial_scale=0.5)
X = np.random.default_rng(0).normal(size=(2, 4, 5)).astype("float32")


def unrolled(cell):
    layer = keras.layers.RNN(cell, unroll=True)
    layer.build(X.shape)
    return layer


@pytest.mark.parametrize("reset_after", [True, False])
@pytest.mark.parametrize("dropout", [{"dropout": 0.5}, {"dropout": 0.3, "recurrent_dropout": 0.5}])
def test_without_noise_the_gru_is_the_stock_one(reset_after, dropout):
    options = {"reset_after": reset_after, "bias_initializer": "random_normal", "seed": 1, **dropout}
    ours = unrolled(bl.GRUCellReparameterization(3, "softsign", posterior="point", **options))
    stock = unrolled(keras.layers.GRUCell(3, "softsign", **options))
    for name in ("kernel", "recurrent_kernel", "bias"):
        getattr(stock.cell, name).assign(getattr(ours.cell, name))
    np.testing.assert_allclose(ours(X, training=True), stock(X, training=True), atol=1e-6)


@pytest.mark.parametrize(
    ("name", "options"), [("LSTMCell", {}), ("GRUCell", {}), ("GRUCell", {"reset_after": False})]
)
def test_a_member_is_the_stock_cell_with_its_factors_multiplied_in(name, options):
    ours = unrolled(
        getattr(bl, name + "BatchEnsemble")(3, ensemble_size=2, bias_initializer="random_normal", **options)
    )
    stock, cell, found = (
        unrolled(getattr(keras.layers, name)(3, **options)),
        ours.cell,
        ours(X, training=True),
    )
    for member in range(2):
        for kernel, factors in ("kernel", cell.factors), ("recurrent_kernel", cell.recurrent_factors):
            shared = getattr(cell, kernel).numpy()
            getattr(stock.cell, kernel).assign(shared * np.outer(*np.split(factors[member], [len(shared)])))
        stock.cell.bias.assign(cell.bias[member])
        np.testing.assert_allclose(found[member], stock(X)[member], atol=1e-6)


@pytest.mark.parametrize(
    ("name", "in_graph"),
    [("LSTMCellFlipout", True), ("LSTMCellRank1", False), ("GRUCellFlipout", False), ("GRUCellRank1", True)],
)
def test_each_sequence_has_a_draw_of_its_own_and_keeps_it(name, in_graph):
    """With no memory and no recurrence, only new weights could change the output from step to step."""
    members = {"ensemble_size": 1} if name.endswith("Rank1") else {}
    cell = getattr(bl, name)(3, recurrent_initializer="zeros", posterior=LOUD, **members)
    cell.build((None, 8))
    if not members:
        cell.recurrent_weight.assign(0.0, 1e-30, where=True)
    closed = np.repeat([0, -90, 0, 0] if name.startswith("LSTM") else [-90, 0, 0], 3)
    cell.bias.assign(np.broadcast_to(closed, cell.bias.shape))
    layer = keras.layers.RNN(cell, return_sequences=True)
    run = tf.function(layer) if in_graph else layer
    first, second = (run(tf.ones([2, 5, 8]), training=True).numpy() for _ in range(2))
    np.testing.assert_allclose(first, np.broadcast_to(first[:, :1], first.shape), atol=1e-6)
    assert np.abs(first[0] - first[1]).max() > 1e-3
    assert np.abs(first - second).max() > 1e-3


def test_flipout_gives_a_step_the_law_of_a_drawn_kernel():
    def steps(kind):
        cell = kind(1, kernel_initializer="ones", recurrent_initializer="ones", posterior=LOUD)
        cell.build((None, 2))
        run = tf.function(
            lambda x: tf.map_fn(lambda row: cell(row, [tf.constant([[0.7]])])[0], x), autograph=False
        )
        return run(tf.broadcast_to([0.5, -1.0], [1000, 1, 2])).numpy()

    flipped, drawn = steps(bl.GRUCellFlipout), steps(bl.GRUCellReparameterization)
    assert flipped.mean() == pytest.approx(drawn.mean(), abs=0.03)
    assert flipped.std() == pytest.approx(drawn.std(), rel=0.1)


def test_the_kl_of_rank1_factors_is_averaged_over_members():
    cell = unrolled(
        bl.LSTMCellRank1(3, ensemble_size=2, posterior=LOUD, prior="normal", num_examples=10)
    ).cell
    kl = sum(
        np.sum((f.numpy() ** 2 + 0.25 - 1) / 2 - np.log(0.5)) for f in (cell.factors, cell.recurrent_factors)
    )
    assert float(sum(cell.losses)) == pytest.approx(kl / 2 / 10, rel=1e-5)


def test_a_tagger_of_cells_attention_and_codes_ignores_padding_and_exports(tmp_path):
    ids = keras.Input((None,), dtype="int32", name="ids")
    x = keras.layers.Embedding(6, 4, mask_zero=True)(ids)
    x = bl.LatentGaussian(3)(bl.MultiHeadAttentionRank1(2, 2, ensemble_size=2)(x, x))
    x = keras.layers.RNN(bl.GRUCellRank1(4, ensemble_size=2), return_sequences=True)(x)
    model = bl.BayesianModel(keras.Model(ids, x), "categorical", samples=4)
    words = np.array([[1, 2, 3], [5, 4, 4]], "int32")
    model.export(tmp_path / "1")
    served = tf.saved_model.load(str(tmp_path / "1"))
    expected = served.signatures["serving_default"](ids=words)
    assert np.min(expected["mutual_information"]) > 0
    found = served.signatures["serving_default"](ids=np.pad(words[::-1], [(0, 0), (0, 2)]))
    np.testing.assert_allclose(found["mean"][::-1, :3], expected["mean"], atol=1e-5)
