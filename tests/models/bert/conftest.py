import functools
import json
from pathlib import Path

import pytest

from bayesian_layers.models.bert.checkpoint import BertConfig, locate
from bayesian_layers.models.bert.tokenizer import BertTokenizer


@pytest.fixture(scope="session")
def reference():
    """Ids and hidden states from PyTorch and Transformers; see make_reference.py."""
    return json.loads(Path(__file__).with_name("reference.json").read_text(encoding="utf-8"))


@pytest.fixture(scope="session")
def download():
    """Name to folder; skips the test where the model cannot be had."""
    pytest.importorskip("huggingface_hub")
    pytest.importorskip("safetensors")

    @functools.cache
    def folder(name="google/bert_uncased_L-2_H-128_A-2"):
        try:
            return locate(name)
        except ValueError as error:
            pytest.skip(str(error))

    return folder


@pytest.fixture(scope="session")
def toy():
    """A one-layer BERT over a dozen tokens."""
    tokens = "[PAD] [UNK] [CLS] [SEP] good bad film cafe very ##s ! a"
    return BertConfig(
        tokenizer=BertTokenizer(vocabulary=tokens.replace(" ", "\n"), max_length=12),
        vocab_size=12,
        hidden_size=8,
        num_hidden_layers=1,
        num_attention_heads=2,
        intermediate_size=16,
        max_position_embeddings=12,
    )
