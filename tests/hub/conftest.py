import string

import numpy as np
import pytest


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("KERAS_HOME", str(tmp_path / "home"))
    return tmp_path / "home" / "bayesian_layers" / "features"


@pytest.fixture(scope="session")
def hub():
    return pytest.importorskip("keras_hub", reason="needs the extra `hub`; `make test-hub` installs it")


@pytest.fixture(scope="session")
def tiny_vit(hub, tmp_path_factory):
    """The folder of a preset with random weights, for 8 x 8 images."""
    folder = tmp_path_factory.mktemp("vit")
    hub.models.ViTBackbone((8, 8, 3), (4, 4), 1, 2, 12, 16).save_to_preset(folder)
    hub.layers.ViTImageConverter(image_size=(8, 8), scale=1 / 127.5, offset=-1.0).save_to_preset(folder)
    return str(folder)


@pytest.fixture(scope="session")
def tiny_distilbert(hub, tmp_path_factory):
    folder, letters = tmp_path_factory.mktemp("distilbert"), string.ascii_lowercase
    vocabulary = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *letters, *(f"##{c}" for c in letters)]
    hub.models.DistilBertBackbone(len(vocabulary), 1, 2, 8, 16, max_sequence_length=128).save_to_preset(
        folder
    )
    hub.tokenizers.DistilBertTokenizer(vocabulary, lowercase=True).save_to_preset(folder)
    return str(folder)


@pytest.fixture(scope="session")
def tiny_roberta(hub, tmp_path_factory):
    folder, tokens = (
        tmp_path_factory.mktemp("roberta"),
        ["<s>", "<pad>", "</s>", "<mask>", "Ġ", "ca", "Ã", "©"],
    )
    vocabulary = {token: number for number, token in enumerate([*tokens, *string.ascii_letters])}
    hub.models.RobertaBackbone(len(vocabulary), 1, 2, 8, 16, max_sequence_length=128).save_to_preset(folder)
    hub.tokenizers.RobertaTokenizer(vocabulary, ["c a"]).save_to_preset(folder)
    return str(folder)


@pytest.fixture(scope="session")
def pictures():
    """Sixty 8 x 8 images, whose class is their brightest channel."""
    y = np.arange(60) % 3
    x = np.random.default_rng(0).integers(0, 100, (60, 8, 8, 3), dtype=np.uint8)
    x[np.arange(60), ..., y] += 150
    return x, y
