"""Reads a BERT checkpoint in Hugging Face's format: its sizes, its tokenizer and its weights."""

import dataclasses
import importlib
import json
import os
import re
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np

from bayesian_layers.models.bert_tokenizer import BertTokenizer

_FILES = ["config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json", "vocab.txt"]
_ACTIVATIONS = ("gelu", "relu", "silu")


@dataclasses.dataclass(frozen=True, kw_only=True)
class BertConfig:
    """The sizes of an encoder, under the names of Hugging Face's `config.json`. Defaults are BERT-base's."""

    tokenizer: BertTokenizer
    vocab_size: int = 30522
    hidden_size: int = 768
    num_hidden_layers: int = 12
    num_attention_heads: int = 12
    intermediate_size: int = 3072
    max_position_embeddings: int = 512
    type_vocab_size: int = 2
    hidden_act: str = "gelu"
    hidden_dropout_prob: float = 0.1
    attention_probs_dropout_prob: float = 0.1
    layer_norm_eps: float = 1e-12

    def __post_init__(self) -> None:
        if self.hidden_act not in _ACTIVATIONS:
            raise ValueError(f"Expected hidden_act to be one of {_ACTIVATIONS}; got {self.hidden_act!r}.")
        if self.hidden_size % self.num_attention_heads:
            raise ValueError(
                f"Expected hidden_size divisible by {self.num_attention_heads} heads; got {self.hidden_size}."
            )
        if (tokens := max(self.tokenizer.ids.values()) + 1) > self.vocab_size:
            raise ValueError(
                f"Expected at most vocab_size={self.vocab_size} tokens; the vocabulary has {tokens}. "
                "Use the tokenizer that the model was trained with."
            )
        if self.tokenizer.max_length > self.max_position_embeddings:
            raise ValueError(
                f"Expected max_length of at most {self.max_position_embeddings}, the positions that this "
                f"model has; got {self.tokenizer.max_length}."
            )


def locate(source: str | os.PathLike[str]) -> Path:
    """The folder of a checkpoint: `source` itself, or the cached download of that Hugging Face name."""
    if Path(source).is_dir():
        return Path(source)
    hub = _optional("huggingface_hub")
    try:
        return Path(hub.snapshot_download(str(source), allow_patterns=_FILES))
    except (OSError, ValueError) as error:
        raise ValueError(
            f"Expected a folder or a Hugging Face model name such as google-bert/bert-base-uncased; "
            f"{str(source)!r} is no folder and could not be downloaded ({str(error).splitlines()[0]})"
        ) from error


def read_config(folder: Path, max_length: int | None = None) -> BertConfig:
    """The sizes and tokenizer in `folder`. `max_length` defaults to 128, or the model's limit if lower."""
    fields = _read_json(folder / "config.json")
    supported = {"model_type": "bert", "position_embedding_type": "absolute", "is_decoder": False}
    for key, expected in supported.items():
        if fields.get(key, expected) != expected:
            raise ValueError(
                f"Expected {key}={expected!r} in {folder / 'config.json'}; got {fields[key]!r}. "
                "Choose a BERT encoder, such as google-bert/bert-base-uncased."
            )
    sizes = {
        field.name: fields[field.name] for field in dataclasses.fields(BertConfig) if field.name in fields
    }
    _existing(folder / "model.safetensors")
    if max_length is None:
        max_length = min(BertTokenizer.max_length, sizes.get("max_position_embeddings", 512))
    return BertConfig(tokenizer=_read_tokenizer(folder, max_length), **sizes)


def read_weights(folder: Path) -> dict[str, np.ndarray]:
    """Arrays by name, without a task model's `bert.` prefix and with `gamma` and `beta` in today's names."""
    path = _existing(folder / "model.safetensors")
    safetensors = _optional("safetensors")
    try:
        arrays = _optional("safetensors.numpy").load_file(path)
    except safetensors.SafetensorError as error:
        raise ValueError(f"Cannot read {path} ({error}). Download or save it again.") from error

    def rename(name: str) -> str:
        return re.sub(r"\.beta$", ".bias", re.sub(r"\.gamma$", ".weight", name.removeprefix("bert.")))

    return {rename(name): array for name, array in arrays.items()}


def _read_tokenizer(folder: Path, max_length: int) -> BertTokenizer:
    if (folder / "tokenizer.json").exists():
        vocabulary = _wordpiece_vocabulary(folder / "tokenizer.json")
    else:
        vocabulary = _existing(folder / "vocab.txt").read_text(encoding="utf-8").removesuffix("\n")
    path = folder / "tokenizer_config.json"
    options = {key: v for key, v in _read_json(path).items() if v is not None} if path.exists() else {}
    lowercase = options.get("do_lower_case", True)
    return BertTokenizer(
        vocabulary=vocabulary,
        lowercase=lowercase,
        strip_accents=options.get("strip_accents", lowercase),
        split_ideographs=options.get("tokenize_chinese_chars", True),
        max_length=max_length,
    )


def _wordpiece_vocabulary(path: Path) -> str:
    tokenizer = _read_json(path)
    model = tokenizer["model"]
    if model.get("continuing_subword_prefix") != "##":
        raise ValueError(
            f"Expected a WordPiece tokenizer in {path}; got {model.get('type', 'another kind')}. "
            "Choose a model with BERT's own tokenizer."
        )
    if added := [token["content"] for token in tokenizer.get("added_tokens", ()) if not token["special"]]:
        raise ValueError(
            f"Expected a tokenizer without added words in {path}; it has {len(added)}, such as {added[0]!r}. "
            "Choose a model with BERT's own tokenizer."
        )
    tokens = {number: token for token, number in model["vocab"].items()}
    return "\n".join(tokens.get(number, "") for number in range(max(tokens) + 1))


def _existing(path: Path) -> Path:
    if not path.is_file():
        raise ValueError(
            f"Expected {path.name} in {path.parent}; it is not there. A checkpoint needs config.json, "
            "model.safetensors and vocab.txt or tokenizer.json, as `save_pretrained` writes them."
        )
    return path


def _read_json(path: Path) -> dict[str, Any]:
    try:
        return json.loads(_existing(path).read_text(encoding="utf-8"))
    except json.JSONDecodeError as error:
        raise ValueError(f"Expected JSON in {path}; {error}.") from error


def _optional(module: str) -> ModuleType:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise ImportError(
            f"Pretrained BERT weights need {module}. In the project's folder, run: pip install '.[bert]'"
        ) from error
