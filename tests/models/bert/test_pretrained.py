import json
import shutil
import sys

import keras
import numpy as np
import pytest

import bayesian_layers as bl
from bayesian_layers.models.bert.checkpoint import locate, read_weights
from bayesian_layers.models.bert.network import bert

TINY = "google/bert_uncased_L-2_H-128_A-2"


def assert_states_match(network, reference, name, *, pooled=False, copies=1):
    """All the reference's rows in one padded batch, `copies` times over for the members of an ensemble."""
    rows, stride = reference["models"][name]["states"] * copies, reference["stride"]
    ids = keras.utils.pad_sequences([row["ids"] for row in rows], padding="post")
    outputs = [network.get_layer(layer).output for layer in ["hidden_states"] + ["pooler"] * pooled]
    hidden, *pooler = keras.tree.flatten(keras.Model(network.input, outputs)(ids))
    for index, row in enumerate(rows):
        np.testing.assert_allclose(
            hidden[index, : len(row["ids"]), ::stride], row["hidden"], atol=1e-4, rtol=0
        )
        if pooled:
            np.testing.assert_allclose(pooler[0][index, ::stride], row["pooled"], atol=1e-4, rtol=0)


@pytest.mark.parametrize("name", [TINY, "sentence-transformers/all-MiniLM-L6-v2"])
def test_hidden_states_and_pooler_match_pytorch(name, reference, download):
    download(name)
    assert_states_match(bert(name, 3, pooling="cls"), reference, name, pooled=True)


@pytest.mark.parametrize(
    ("method", "options"),
    [
        ("sngp", {"spectral_bound": 0.95}),
        ("mcd-gp", {"dropout_rate": 0.0}),
        ("batch-ensemble", {"factor_spread": 0}),
        ("lora-ensemble", {"factor_spread": 0}),
        (
            "rank1",
            {"factor_spread": 0, "layer_options": {"posterior": bl.posteriors.Normal(initial_scale=1e-9)}},
        ),
    ],
)
def test_a_method_without_its_noise_is_the_pretrained_encoder(method, options, reference, download):
    assert_states_match(bert(download(), 3, method=method, **options), reference, TINY, copies=4)


@pytest.fixture
def folder(tmp_path, download):
    return shutil.copytree(download(), tmp_path / "checkpoint")


def rewrite_weights(folder, change):
    from safetensors.numpy import save_file

    save_file(change(read_weights(folder)), folder / "model.safetensors")


def test_old_weight_names_load_from_shards(folder, reference):
    from safetensors.numpy import save_file

    def old(name):
        return name.replace("LayerNorm.weight", "LayerNorm.gamma").replace("LayerNorm.bias", "LayerNorm.beta")

    weights = {old(name): array for name, array in read_weights(folder).items()}
    (folder / "model.safetensors").unlink()
    places = {name: f"model-0000{1 + place % 2}-of-00002.safetensors" for place, name in enumerate(weights)}
    for shard in set(places.values()):
        save_file({name: array for name, array in weights.items() if places[name] == shard}, folder / shard)
    index = folder / "model.safetensors.index.json"
    index.write_text(json.dumps({"weight_map": places}))
    assert_states_match(bert(folder, 3), reference, TINY)

    (folder / "model-00002-of-00002.safetensors").unlink()
    with pytest.raises(ValueError, match="Expected model-00002-of-00002"):
        bert(folder, 3)
    index.write_text(json.dumps({"weight_map": {"a": "../model.safetensors"}}))
    with pytest.raises(ValueError, match="files beside it"):
        bert(folder, 3)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model_type": "roberta"}, "model_type='bert'.*got 'roberta'"),
        ({"position_embedding_type": "relative_key"}, "got 'relative_key'"),
        ({"hidden_act": "gelu_new"}, "hidden_act"),
        ({"vocab_size": 10}, "vocabulary has 30522"),
        ({"intermediate_size": 64}, r"intermediate.dense.weight of shape \(64, 128\).*got \(512, 128\)"),
        ({"num_hidden_layers": 3}, "layer.2.*no such entry"),
    ],
)
def test_a_config_that_cannot_be_followed_is_refused(change, message, folder):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    with pytest.raises(ValueError, match=message):
        bert(folder, 3)


def test_missing_and_broken_files_are_named(folder):
    with pytest.raises(ValueError, match="max_length of at most 512"):
        bert(folder, 3, max_length=513)
    rewrite_weights(folder, lambda weights: {k: v for k, v in weights.items() if "pooler" not in k})
    with pytest.raises(ValueError, match="Use pooling='mean'"):
        bert(folder, 3, pooling="cls")
    (folder / "model.safetensors").write_bytes(b"cut short")
    with pytest.raises(ValueError, match=r"Cannot read .*model\.safetensors"):
        bert(folder, 3)
    (folder / "tokenizer.json").write_text('{"model": {"type": "Unigram"}}')
    with pytest.raises(ValueError, match=r"WordPiece.*got Unigram"):
        bert(folder, 3)
    (folder / "config.json").unlink()
    with pytest.raises(ValueError, match=r"Expected config\.json"):
        bert(folder, 3)
    with pytest.raises(ValueError, match="is no folder"):
        bert(folder / "absent", 3)


def test_the_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "huggingface_hub", None)
    with pytest.raises(ImportError, match=r"pip install 'bayesian-layers\[bert\]'"):
        locate(TINY)
