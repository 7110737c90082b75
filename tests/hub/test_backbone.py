import json

import keras
import numpy as np
import pandas as pd
import pytest
import tensorflow as tf
from PIL import Image

import bayesian_layers as bl
from bayesian_layers.data.files.images import read_rgb
from bayesian_layers.model.exporting import converter_for
from bayesian_layers.models.backbones import hub as loading


@pytest.fixture(scope="module")
def backbone(tiny_vit):
    return bl.models.Backbone.load(tiny_vit)


def test_features_are_the_class_token_of_normalised_pixels(hub, tiny_vit, backbone, pictures):
    expected = hub.models.Backbone.from_preset(tiny_vit)(pictures[0] / 127.5 - 1)[:, 0]
    np.testing.assert_allclose(backbone.features(pictures[0]), expected, atol=1e-5)
    assert not backbone.trainable_weights


def test_a_row_is_computed_once_for_each_set_of_weights(tiny_vit, pictures, monkeypatch, cache):
    backbone, x, counts = bl.models.Backbone.load(tiny_vit), pictures[0], []
    first, encode = bl.models.Backbone.load(tiny_vit).features(x[:20]), backbone._frozen
    monkeypatch.setitem(vars(backbone), "_frozen", lambda r: counts.append(len(r)) or encode(r))
    np.testing.assert_array_equal(backbone.features(x[24::-1])[:4:-1], first)
    assert sum(counts) == 5
    backbone.weights[-1].assign(backbone.weights[-1] + 1)
    np.testing.assert_allclose(backbone.features(x[:20]), first + 1, atol=1e-5)
    (cache / f"{backbone.digest()}.sqlite").write_bytes(b"damaged" * 99)
    np.testing.assert_allclose(backbone.features(x[:20]), first + 1, atol=1e-5)


@pytest.mark.parametrize(
    ("change", "message"),
    [(lambda x: x / 255, "pixel_max"), (lambda x: x - 128.0, "pixel_max"), (lambda x: x[0], "height, width")],
)
def test_images_of_another_kind_are_refused(backbone, pictures, change, message):
    with pytest.raises(ValueError, match=message):
        backbone.features(change(pictures[0]))


def test_a_model_refuses_what_is_no_photo_in_its_range(backbone, pictures, files):
    model, x = bl.BayesianModel(bl.models.pretrained(backbone, 3), "categorical"), pictures[0]
    for other in x / 255, x / 127.5 - 1, x * 257.0, tf.data.Dataset.from_tensor_slices(x / 255).batch(8):
        with pytest.raises(ValueError, match="pixel_max"):
            model.predict(other)
    for row, message in (None, "got None"), (np.nan, "got nan"), (files[0].read_bytes(), "contents"):
        with pytest.raises(ValueError, match=message):
            model.predict([files[0], row])
    assert np.isfinite(model.predict(np.zeros_like(x))["mean"]).all()


def plain(width):
    return bl.models.mlp([width], 3, hidden_units=())


@pytest.mark.parametrize("method", ["mcd-gp", "laplace", "ensemble"])
def test_a_head_answers_the_same_above_its_backbone_which_runs_once(
    method, backbone, pictures, tmp_path, monkeypatch
):
    (x, y), features = pictures, backbone.features(pictures[0])
    if method == "mcd-gp":
        head = bl.BayesianModel(bl.models.mlp([12], 3, hidden_units=(), method="mcd-gp"), "categorical")
        head.fit_posterior(features, y)
    elif method == "laplace":
        head = bl.inference.laplace(bl.BayesianModel(plain(12), "categorical"), features, y)
    else:
        head = bl.BayesianModel([plain(12), plain(12)], "categorical")
    head.attach(bl.calibration.Temperature(2.0))
    backbone.with_head(head).save(tmp_path / "model.keras")
    model, expected = keras.models.load_model(tmp_path / "model.keras"), head.predict(features)
    for name, values in model.predict(x).items():
        np.testing.assert_allclose(values, expected[name], atol=1e-4)

    passes, encode = [], model.network.layers[1]._frozen

    def counted(pixels):
        same = tf.numpy_function(lambda p: passes.append(len(p)) or p, [pixels], tf.float32, stateful=False)
        return encode(tf.ensure_shape(same, [None, 8, 8, 3]))

    monkeypatch.setitem(vars(model.network.layers[1]), "_frozen", counted)
    model.predict(x, samples=6)
    assert passes.count(len(x)) == 1


@pytest.mark.parametrize("preset", ["tiny_vit", "tiny_distilbert"])
def test_lora_members_adapt_the_backbone_and_leave_its_weights(preset, pictures, request, tmp_path):
    x, y = pictures if preset == "tiny_vit" else (np.array(["a cat", "a dog"] * 4, object), np.arange(8) % 2)
    backbone = bl.models.Backbone.load(request.getfixturevalue(preset))
    network = bl.models.pretrained(backbone, 3, method="lora-ensemble", ensemble_size=2, rank=2)
    adapted, before = network.get_layer("backbone"), backbone.digest()
    np.testing.assert_allclose(adapted(tf.constant(x)), backbone.features(x), atol=1e-4)
    assert {weight.name for weight in adapted.trainable_weights} == {"down", "up"}
    model = bl.BayesianModel(network, "categorical")
    model.compile(keras.optimizers.Adam(0.05), jit_compile=False)
    model.fit(x, y, epochs=3, verbose=0)
    assert np.abs(adapted(tf.constant(x)) - backbone.features(x)).max() > 0.05 and backbone.digest() == before
    model.save(tmp_path / "model.keras")
    loaded = keras.models.load_model(tmp_path / "model.keras")
    np.testing.assert_allclose(loaded.predict(x)["mean"], model.predict(x)["mean"], atol=1e-5)
    assert len(loaded.trainable_weights) == len(model.trainable_weights)


def test_a_head_of_another_width_is_refused(backbone):
    with pytest.raises(ValueError, match="12 features"):
        backbone.with_head(bl.BayesianModel(plain(5), "categorical"))


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    """Sharp photos of several sizes, on which two resizers would differ."""
    folder, random = tmp_path_factory.mktemp("files"), np.random.default_rng(0)
    shapes = {"a.jpg": (90, 60, 3), "b.png": (5, 7, 4), "c.png": (8, 8), "d.bmp": (20, 33, 3)}
    for name, shape in shapes.items():
        Image.fromarray(255 * random.integers(0, 2, shape, dtype=np.uint8)).save(folder / name)
    return [folder / name for name in shapes]


def test_every_route_reads_a_photo_alike(backbone, files, tmp_path):
    model = bl.BayesianModel(bl.models.pretrained(backbone, 3, method="mfvi"), "categorical", samples=2)
    model.compile("adam")
    model.fit(files, np.arange(4) % 3, verbose=0)
    arrays, names = [read_rgb(file) for file in files], [str(file) for file in files]
    expected = np.concatenate([model.predict(one[None])["mean"] for one in arrays])
    stream = tf.data.Dataset.from_tensor_slices(names).batch(3)
    for photos in files, np.array(names), pd.DataFrame(names), arrays, [*map(Image.open, files)], stream:
        np.testing.assert_allclose(model.predict(photos)["mean"], expected, atol=1e-5)
        np.testing.assert_allclose(backbone.features(photos)[3], backbone(arrays[3][None])[0], atol=1e-5)
    with pytest.raises(ValueError, match="Put it in a list"):
        model.predict(names[0])
    assert model.export(tmp_path / "1", validation_data=names[:2])["largest_difference"] < 1e-4
    serve = tf.saved_model.load(str(tmp_path / "1")).signatures["image_bytes"]
    served = serve(image_bytes=tf.constant([file.read_bytes() for file in files]))
    np.testing.assert_allclose(served["mean"], expected, atol=1e-5)


@pytest.mark.parametrize(("format", "size"), [("litert", None), ("onnx", None), ("onnx", (20, 33))])
def test_a_device_file_takes_the_backbones_size_or_one_that_is_given(format, size, backbone, files, tmp_path):
    model, photo = (
        bl.BayesianModel(bl.models.pretrained(backbone, 3), "categorical"),
        read_rgb(files[3])[None],
    )
    spec = size and tf.TensorSpec([None, *size, 3], name="image")
    model.export(tmp_path / "file", format, input_signature=spec)
    run = converter_for(format).load((tmp_path / "file").read_bytes())
    found = run({"image": np.float32(photo) if size else backbone.at_own_size(photo).numpy()})
    np.testing.assert_allclose(found["mean"], model.predict(files[3:])["mean"], atol=1e-4)


def test_byte_pairs_are_the_tokenizers_own_without_its_table(hub, tiny_roberta):
    texts = tf.constant(["a cat a cat", "Café <mask> au lait", ""])
    expected = hub.tokenizers.RobertaTokenizer.from_preset(tiny_roberta)(texts)
    ids = bl.models.Backbone.load(tiny_roberta)._tokenize(texts)["token_ids"].numpy()
    assert [row[1 : 1 + len(own)].tolist() for row, own in zip(ids, expected, strict=True)] == [
        [*map(int, own)] for own in expected
    ]


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("preset", ["tiny_distilbert", "tiny_roberta"])
def test_a_text_model_takes_strings_when_trained_saved_and_served(preset, request, tmp_path):
    texts = np.array(["a cat", "Cafe au lait on the table", "", "Café au lait on the table"], object)
    network = bl.models.pretrained(request.getfixturevalue(preset), 2, method="mc-dropout")
    model = bl.BayesianModel(network, "categorical", samples=2)
    model.compile()
    model.fit(texts, np.array([0, 1, 0, 1]), verbose=0)
    expected = model.predict(texts)["mean"]
    assert np.abs(expected[0] - expected[1]).max() > 1e-4
    assert np.allclose(expected[1], expected[3], atol=1e-6) == (preset == "tiny_distilbert")
    model.save(tmp_path / "model.keras")
    model = keras.models.load_model(tmp_path / "model.keras")
    np.testing.assert_allclose(model.predict(texts[:1])["mean"], expected[:1], atol=1e-5)  # Less padding.
    model.export(tmp_path / "1")
    served = tf.saved_model.load(str(tmp_path / "1")).signatures["serving_default"]
    np.testing.assert_allclose(served(text=tf.constant(texts))["mean"], expected, atol=1e-5)
    unreadable = served(text=tf.constant(["a cat", "", " ", "👍!"]))["unreadable"]
    assert unreadable.numpy().tolist() == [False, True, True, True]
    assert b"MutableHashTable" not in (tmp_path / "1/saved_model.pb").read_bytes()
    for takes_texts in model.predict, model.network.get_layer("backbone").features:
        with pytest.raises(ValueError, match="got nan in row 1"):
            takes_texts(["hi", np.nan])
    with pytest.raises(ValueError, match="Its tokenizer needs"):
        model.export(tmp_path / "model.onnx", "onnx")


@pytest.mark.parametrize(
    ("sizes", "side"),
    [({"size": 224}, 224), ({"size": {"shortest_edge": 256}, "do_center_crop": True, "crop_size": 200}, 200)],
)
def test_a_transformers_checkpoint_gives_its_own_preprocessing(hub, tmp_path, sizes, side):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "dinov2"}))
    config = sizes | {"image_mean": [0.5, 0.4, 0.3], "image_std": [0.25] * 3}
    (tmp_path / "preprocessor_config.json").write_text(json.dumps(config))
    pixels = loading._pixels(hub, str(tmp_path))
    assert pixels.size == (side, side)
    np.testing.assert_allclose(255 * np.array(pixels.scale) + pixels.offset, [2, 2.4, 2.8])


def test_without_the_network_one_line_says_where_to_put_the_files(hub, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    with pytest.raises(ValueError, match=r"^Cannot load the backbone 'nobody/nothing'.* in a folder.*\.$"):
        bl.models.Backbone.load("nobody/nothing")


def test_max_length_is_held_to_the_encoders_positions(hub, tiny_distilbert, tmp_path):
    tokenizer = hub.tokenizers.DistilBertTokenizer.from_preset(tiny_distilbert)
    encoder = hub.models.DistilBertBackbone(tokenizer.vocabulary_size(), 1, 2, 8, 16, max_sequence_length=6)
    for part in encoder, tokenizer:
        part.save_to_preset(tmp_path / "short")
    with pytest.raises(ValueError, match=r"^Expected max_length of at most 6, .* got 7"):
        bl.models.Backbone.load(tmp_path / "short", max_length=7)
    long, cut = bl.models.Backbone.load(tmp_path / "short").features(["a b c d e f g h", "a b c d"])
    np.testing.assert_allclose(long, cut, atol=1e-6)


@pytest.mark.parametrize("preset", ["tiny_vit", "tiny_distilbert"])
def test_the_default_compile_trains_and_predicts_where_there_is_a_gpu(preset, request, monkeypatch):
    """Keras turns XLA on by default if a GPU is listed, and XLA can neither resize these nor read text."""
    images = np.random.default_rng(0).uniform(0, 255, (4, 11, 13, 3)).astype("float32")
    x = images if preset == "tiny_vit" else np.array(["a cat", "a dog"] * 2, object)
    model = bl.BayesianModel(bl.models.pretrained(request.getfixturevalue(preset), 2), "categorical")
    devices = [*tf.config.list_physical_devices(), tf.config.PhysicalDevice("/physical_device:GPU:0", "GPU")]
    with monkeypatch.context() as patch:
        patch.setattr(tf.config, "list_physical_devices", lambda kind=None: devices)
        without_backbone = bl.BayesianModel(plain(2), "categorical")
        without_backbone.compile("adam")
        model.compile("adam")
    assert without_backbone.jit_compile and not model.jit_compile
    assert np.isfinite(model.fit(x, np.arange(4) % 2, verbose=0).history["loss"]).all()
    np.testing.assert_allclose(model.predict(x, verbose=0)["mean"].sum(1), 1, rtol=1e-5)
