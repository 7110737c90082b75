"""LoRA layers, against stock layers that are given each member's whole kernel."""

import functools

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

import bayesian_layers as bl
from bayesian_layers.layers.lora import LoRAEnsemble


class Transposed(LoRAEnsemble):
    replaces = layers.Conv1DTranspose


def as_matrix(update, shape):
    return update.reshape(shape)


def as_output_projection(update, shape):
    """The kernel `dce` has its summed axes `c` and `e` on either side of its outputs."""
    return update.reshape(shape[1], shape[2], shape[0]).transpose(2, 0, 1)


@pytest.mark.parametrize(
    ("kind", "args", "options", "shape", "laid_out"),
    [
        (bl.DenseLoRAEnsemble, (4,), {}, (2, 5), as_matrix),
        (bl.Conv2DLoRAEnsemble, (4, 2), {"strides": 2, "padding": "same"}, (5, 5, 3), as_matrix),
        (bl.Conv1DLoRAEnsemble, (4, 2), {"groups": 2}, (5, 4), as_matrix),
        (Transposed, (4, 2), {}, (5, 3), as_matrix),
        (
            bl.EinsumDenseLoRAEnsemble,
            ("abce,dce->abd", (None, 5)),
            {"bias_axes": "d"},
            (2, 3, 4),
            as_output_projection,
        ),
    ],
)
@pytest.mark.parametrize("rank", [2, None])
def test_each_member_is_the_stock_layer_with_its_own_kernel(kind, args, options, shape, laid_out, rank):
    options = {"activation": "tanh", "bias_initializer": "random_normal", **options}
    layer, stock = (
        kind(*args, ensemble_size=3, rank=rank, spread=1.0, **options),
        kind.replaces(*args, **options),
    )
    x = np.random.default_rng(0).normal(size=(7, *shape)).astype("float32")
    found = layer(x)
    stock.build(x.shape)
    for member, rows in enumerate([slice(0, 3), slice(3, 5), slice(5, 7)]):
        update, bias = layer.up.numpy()[member], layer.bias.numpy()
        if rank:
            update = laid_out(layer.down.numpy()[member] @ update, stock.kernel.shape)
        stock.set_weights([layer.kernel.numpy() + update, bias if rank else bias[member]])
        np.testing.assert_allclose(found[rows], stock(x[rows]), atol=1e-5)


def test_an_unknown_number_of_rows_may_be_fewer_than_the_members():
    layer = bl.Conv1DLoRAEnsemble(2, 2, ensemble_size=3, spread=1.0)
    in_blocks = functools.partial(layer, training=True)  # In inference the members move round.
    traced = tf.function(in_blocks, input_signature=[tf.TensorSpec([None, None, 3])], autograph=False)
    x = np.random.default_rng(0).normal(size=(5, 4, 3)).astype("float32")
    layer.build(x.shape)
    for rows in 2, 5:
        np.testing.assert_allclose(traced(x[:rows]), in_blocks(x[:rows]), atol=1e-5)


def test_updates_start_at_their_share_of_the_trained_kernel():
    trained = keras.Sequential(
        [keras.Input((60,)), layers.Dense(50, name="hidden"), layers.Dense(40, name="last")]
    )
    network = bl.models.convert(trained, "lora-ensemble", factor_spread=0.2, rank=5).network
    hidden, last = network.layers
    assert hidden.down.shape == (4, 60, 5) and last.up.shape == (4, 50, 40)
    for layer, update in (hidden, hidden.down.numpy() @ hidden.up.numpy()), (last, last.up.numpy()):
        assert update.std() / layer.kernel.numpy().std() == pytest.approx(0.2, rel=0.1)


def test_bad_options_are_named():
    for options in {"rank": 0}, {"ensemble_size": 1.5}, {"spread": -1}:
        with pytest.raises(ValueError, match=next(iter(options))):
            bl.DenseLoRAEnsemble(2, **options)
