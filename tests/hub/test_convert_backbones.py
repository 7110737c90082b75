"""`convert` inside KerasHub's backbones, which are tiny here and have random weights."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import bayesian_layers as bl

keras_hub = pytest.importorskip("keras_hub")

IMAGES = np.random.default_rng(0).uniform(0, 255, (4, 16, 16, 3)).astype("float32")
IDS = np.array([[1, 2, 3, 4], [2, 1, 0, 0], [4, 0, 0, 0], [3, 3, 1, 0]], "int32")


def resnet():
    images = keras.Input((16, 16, 3), name="x")
    backbone = keras_hub.models.ResNetBackbone([64], [3], [64], [1], [1], "basic_block", name="backbone")
    features = backbone(keras.layers.Rescaling(1 / 255)(images))
    return images, backbone, keras.layers.GlobalAveragePooling2D()(features), IMAGES


def dinov2():
    images, shape = keras.Input((16, 16, 3), name="x"), (16, 16, 3)
    sizes = {"image_shape": shape, "position_embedding_shape": shape}
    backbone = keras_hub.models.DINOV2Backbone(8, 1, 8, 2, 16, **sizes, name="backbone")
    return images, backbone, backbone({"images": keras.layers.Rescaling(1 / 255)(images)})[:, 0], IMAGES


def vit():
    images = keras.Input((16, 16, 3), name="x")
    backbone = keras_hub.models.ViTBackbone((16, 16, 3), (8, 8), 1, 2, 8, 16, name="backbone")
    return images, backbone, backbone(keras.layers.Rescaling(1 / 255)(images))[:, 0], IMAGES


def distilbert():
    ids = keras.Input((None,), dtype="int32", name="x")
    backbone = keras_hub.models.DistilBertBackbone(5, 1, 2, 8, 16, max_sequence_length=8, name="backbone")
    real = keras.ops.cast(keras.ops.not_equal(ids, 0), "int32")
    return ids, backbone, backbone({"token_ids": ids, "padding_mask": real})[:, 0], IDS


def classifier(make):
    inputs, backbone, features, x = make()
    backbone.trainable = False
    return keras.Model(inputs, keras.layers.Dense(3, name="head")(features)), x


@pytest.mark.parametrize(("make", "maps"), [(resnet, 3), (dinov2, 7), (vit, 7), (distilbert, 6)])
def test_a_lora_ensemble_starts_as_the_backbone_trains_reloads_and_exports(make, maps, tmp_path):
    trained, x = classifier(make)
    conversion = bl.models.convert(trained, "lora-ensemble", ensemble_size=2, rank=2)
    network = conversion.network
    assert len(conversion.changed) == maps + 1
    np.testing.assert_allclose(network(x), trained(x), atol=1e-5)
    assert sorted(w.name for w in network.trainable_weights) == [
        "bias",
        *["down"] * maps,
        *["up"] * (maps + 1),
    ]

    with tf.GradientTape() as tape:
        loss = tf.reduce_sum(network(x, training=True) ** 2)
    ups = [weight for weight in network.trainable_weights if weight.name == "up"]
    gradients = tape.gradient(loss, ups)
    assert all(np.any(gradient[member]) for gradient in gradients for member in range(2))
    keras.optimizers.Adam(0.05).apply(gradients, ups)

    bl.BayesianModel(network, "categorical").save(tmp_path / "model.keras")
    loaded = keras.models.load_model(tmp_path / "model.keras", safe_mode=True)
    assert len(loaded.trainable_weights) == len(network.trainable_weights)
    loaded.export(tmp_path / "1")
    served = tf.saved_model.load(tmp_path / "1").signatures["serving_default"](x=tf.constant(x))
    members = [keras.ops.softmax(rows) for rows in np.split(network(np.concatenate([x, x])), 2)]
    np.testing.assert_allclose(served["mean"], np.mean(members, 0), atol=1e-5)
    assert np.min(served["mutual_information"]) > 0


def test_a_transformers_dropout_is_left_on_and_ignores_padding():
    trained, x = classifier(distilbert)
    conversion = bl.models.convert(trained, "mc-dropout")
    assert (len(conversion.changed), conversion.skipped) == (4, {})
    model = bl.BayesianModel(conversion.network, "categorical", samples=4)
    draws = model.predictive(x).draws.numpy()
    assert draws.std(1).min() > 1e-4
    np.testing.assert_allclose(model.predictive(x[1:2, :2]).draws, draws[1:2], atol=1e-5)
