"""Transposed and separable convolutions, `EinsumDense` and attention, against Keras's own layers."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given, settings
from hypothesis import strategies as st

import bayesian_layers as bl

QUIET = bl.posteriors.Normal(initial_scale=1e-9)
LOUD = bl.posteriors.Normal(initial_scale=0.5)


def normal(*shape):
    return np.random.default_rng(0).normal(size=shape).astype("float32")


def noiseless(family):
    return {"posterior": QUIET} | ({"factor_initializer": "ones"} if family == "Rank1" else {})


@pytest.mark.parametrize("family", ["Flipout", "Rank1"])
@pytest.mark.parametrize(
    ("name", "arguments", "options", "shape"),
    [
        ("Conv1DTranspose", (3, 3), {"strides": 2, "output_padding": 1}, (4, 2)),
        ("Conv2DTranspose", (3, 2), {"strides": (2, 1), "padding": "same"}, (3, 4, 1)),
        ("Conv3DTranspose", (3, 2), {}, (2, 2, 2, 2)),
        ("SeparableConv1D", (3, 2), {"depth_multiplier": 2, "dilation_rate": 2}, (6, 2)),
        ("SeparableConv2D", (3, 2, 2), {"padding": "same"}, (5, 5, 2)),
        ("EinsumDense", ("abc,bcd->abd", (3, 4)), {"bias_axes": "b"}, (3, 2)),
        ("EinsumDense", ("...cd,ecd->...e", 4), {"bias_axes": "e"}, (2, 3, 2)),
        ("EinsumDense", ("ab...,bc->ac...", 4), {"bias_axes": "c"}, (3, 2)),
    ],
)
def test_without_noise_a_layer_is_the_stock_one(family, name, arguments, options, shape):
    options = {"activation": "tanh", "bias_initializer": "ones", **options}
    ours = getattr(bl, name + family)(*arguments, **options, **noiseless(family))
    stock, x = getattr(keras.layers, name)(*arguments, **options), normal(4, *shape)
    outputs = ours(x)
    stock.build(x.shape)
    for kernel in ("depthwise_kernel", "pointwise_kernel") if "Separable" in name else ("kernel",):
        getattr(stock, kernel).assign(getattr(ours, kernel))
    np.testing.assert_allclose(outputs, stock(x), atol=1e-5)
    assert ours.compute_output_shape(x.shape) == outputs.shape


@settings(max_examples=10)
@given(st.permutations("bcde"), st.permutations("bde"))
def test_an_einsum_member_is_its_kernel_times_its_factors_in_any_order_of_axes(kernel, outputs):
    sizes, equation = {"b": 2, "c": 3, "d": 4, "e": 5}, f"abc,{''.join(kernel)}->a{''.join(outputs)}"
    layer = bl.EinsumDenseBatchEnsemble(equation, [sizes[axis] for axis in outputs], ensemble_size=2)
    found = layer(x := normal(2, 2, 3), training=True)  # In inference the members move round.
    before, after = np.split(layer.factors.numpy(), [6], 1)
    expected = np.einsum(equation, x * before.reshape(x.shape), layer.kernel.numpy())
    np.testing.assert_allclose(found, expected * after.reshape(expected.shape), atol=1e-5)


@pytest.mark.parametrize(
    ("make", "shape"),
    [
        (lambda **o: bl.EinsumDenseFlipout("abc,cde->abde", (None, 2, 2), **o), (2, 3)),
        (lambda **o: bl.Conv1DTransposeFlipout(2, 3, 2, use_bias=False, **o), (3, 2)),
    ],
)
def test_flipout_gives_each_output_the_variance_of_a_drawn_kernel(make, shape):
    row, layer, ones = (
        normal(1, *shape),
        make(posterior=LOUD),
        make(posterior=QUIET, kernel_initializer="ones"),
    )
    layer.build(row.shape)
    draws = tf.function(lambda x: tf.map_fn(layer, x), autograph=False)(
        np.broadcast_to(row, (1500, 2, *shape))
    ).numpy()
    np.testing.assert_allclose(draws[:, 0].var(0), 0.25 * ones(row**2)[0], rtol=0.15)
    assert abs(np.corrcoef(draws.reshape(1500, 2, -1)[..., 0].T)[0, 1]) < 0.1


def test_an_einsum_kernel_starts_at_the_scale_of_its_fan_in():
    layer = bl.EinsumDenseFlipout("abc,dbce->ade", (8, 16), kernel_initializer="lecun_normal")
    layer.build((None, 10, 20))
    assert layer.kernel.numpy().std() == pytest.approx(200**-0.5, rel=0.03)


def test_attention_counts_each_projections_kl_once_and_takes_settings_made_before_it_is_built():
    layer, x = bl.MultiHeadAttentionFlipout(2, 3, posterior=LOUD, kl_weight=0.5), normal(2, 4, 5)
    bl.set_num_examples(layer, 10)
    bl.set_stochastic(layer, False)
    np.testing.assert_array_equal(layer(x, x), layer(x, x))
    parts = (layer.query_dense, layer.key_dense, layer.value_dense, layer.output_dense)
    kl = sum(np.sum((part.kernel.numpy() ** 2 + 0.25 - 1) / 2 - np.log(0.5)) for part in parts)
    assert float(sum(layer.losses)) == pytest.approx(0.5 * kl / 10, rel=1e-5)
    assert float(layer.kl()) == pytest.approx(kl, rel=1e-5)
    assert len(layer.trainable_weights) == 4 * 3


def test_a_seeded_attentions_projections_do_not_share_their_noise():
    layer, x = (
        bl.MultiHeadAttentionReparameterization(1, 4, kernel_initializer="zeros", seed=1),
        normal(1, 2, 4),
    )
    layer.build(x.shape, x.shape)
    assert np.abs(layer.query_dense(x) - layer.key_dense(x)).min() > 0


def test_a_transposed_convolution_is_bounded_by_its_true_norm():
    layer = bl.SpectralNormalization(keras.layers.Conv1DTranspose(2, 3, 2, use_bias=False), bound=0.3)
    matrix = layer(np.eye(8, dtype="float32").reshape(8, 4, 2)).numpy().reshape(8, -1)
    assert np.linalg.norm(matrix, 2) == pytest.approx(0.3, rel=0.02)


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        (("abc,cd->bad", (None, 2)), {}, "keeps the rows first"),
        (("ab,bc->ac", 2), {}, "a letter for each axis"),
        (("abc,cd->abd", (4, 2)), {}, "to agree with inputs"),
        (("abc,cd->abd", (None, None)), {}, "a known size"),
        (("abc,cd->abd", (None, 2)), {"bias_axes": "c"}, "bias_axes"),
    ],
)
def test_an_equation_that_cannot_work_is_explained(arguments, options, message):
    with pytest.raises(ValueError, match=message):
        bl.EinsumDenseRank1(*arguments, **options).build((None, 3, 5))
