"""Reads a BERT checkpoint in Hugging Face's format: its sizes, its tokenizer and its weights."""

import dataclasses
import json
import os
import re
from pathlib import Path
from typing import Any

import numpy as np

from bayesian_layers.models.bert.tokenizer import BertTokenizer
from bayesian_layers.models.extras import import_extra

_INDEX = "model.safetensors.index.json"
_FILES = [
    *("config.json", "model.safetensors", _INDEX, "model-*-of-*.safetensors"),
    *("tokenizer.json", "tokenizer_config.json", "added_tokens.json", "vocab.txt"),
]
# Hugging Face's names for BERT's own tokenizer, less any `Fast`; and for whatever tokenizer.json describes.
_BERT_CLASSES = ("BertTokenizer", "DistilBertTokenizer", "ElectraTokenizer", "MobileBertTokenizer")
_GENERIC_CLASSES = ("PreTrainedTokenizer", "TokenizersBackend")
_SPECIAL = {f"{name}_token": f"[{name.upper()}]" for name in ("pad", "unk", "cls", "sep", "mask")}
_CASED_SHARE = 0.01  # A vocabulary is cased if more of its words than this have a capital.
_ACTIVATIONS = ("gelu", "relu", "silu")


@dataclasses.dataclass(frozen=True, kw_only=True)
class BertConfig:
    """The sizes of a BERT encoder, for `bert` with random weights. The defaults are BERT-base's.

    The names are those of Hugging Face's `config.json`.

    Args:
        tokenizer: the `BertTokenizer` to save with the network.
        vocab_size: the number of token embeddings.
        hidden_size: the width of each token's vector.
        num_hidden_layers: the number of transformer blocks.
        num_attention_heads: the number of heads. It must divide `hidden_size`.
        intermediate_size: the width of each block's feed-forward layer.
        max_position_embeddings: the most tokens in a text.
        type_vocab_size: the number of segment embeddings.
        hidden_act: the activation of the feed-forward layers.
        hidden_dropout_prob: the dropout rate after the embeddings and within each block.
        attention_probs_dropout_prob: the dropout rate of the attention weights.
        layer_norm_eps: the epsilon of layer normalisation.
    """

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
    hub = import_extra("huggingface_hub", "bert")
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
    weight_files(folder)
    if max_length is None:
        max_length = min(BertTokenizer.max_length, sizes.get("max_position_embeddings", 512))
    return BertConfig(tokenizer=_read_tokenizer(folder, fields.get("tokenizer_class"), max_length), **sizes)


def weight_files(folder: Path) -> list[Path]:
    """`model.safetensors`, or the shards that its index names."""
    if (folder / "model.safetensors").exists() or not (folder / _INDEX).exists():
        return [_existing(folder / "model.safetensors")]
    places = _read_json(folder / _INDEX).get("weight_map")
    names = sorted(set(map(str, places.values()))) if isinstance(places, dict) else []
    if not names or any(Path(name).name != name for name in names):
        raise ValueError(
            f"Expected a weight_map in {folder / _INDEX} that names files beside it; got {names}."
        )
    return [_existing(folder / name) for name in names]


def read_weights(folder: Path) -> dict[str, np.ndarray]:
    """Arrays by name, without a task model's `bert.` prefix and with `gamma` and `beta` in today's names."""
    safetensors = import_extra("safetensors", "bert")
    arrays: dict[str, np.ndarray] = {}
    for path in weight_files(folder):
        try:
            arrays |= import_extra("safetensors.numpy", "bert").load_file(path)
        except safetensors.SafetensorError as error:
            raise ValueError(f"Cannot read {path} ({error}). Download or save it again.") from error

    def rename(name: str) -> str:
        return re.sub(r"\.beta$", ".bias", re.sub(r"\.gamma$", ".weight", name.removeprefix("bert.")))

    return {rename(name): array for name, array in arrays.items()}


def _read_tokenizer(folder: Path, kind: str | None, max_length: int) -> BertTokenizer:
    """Options come from tokenizer_config.json, else from tokenizer.json; case, else from the vocabulary."""
    described, given, added = (
        _read_json(folder / name) if (folder / name).exists() else {}
        for name in ("tokenizer.json", "tokenizer_config.json", "added_tokens.json")
    )
    options = _without_nulls(given)
    kind = options.get("tokenizer_class", kind) or "BertTokenizer"
    is_generic = bool(described) and kind.removesuffix("Fast") in _GENERIC_CLASSES
    if not is_generic and kind.removesuffix("Fast") not in _BERT_CLASSES:
        raise _other_tokenizer(f"BertTokenizer as the tokenizer_class in {folder}; got {kind}")
    if described:
        vocabulary = _wordpiece_vocabulary(described, folder / "tokenizer.json")
    else:
        vocabulary = _existing(folder / "vocab.txt").read_text(encoding="utf-8").removesuffix("\n")
    _require_plain_options(options, folder / "tokenizer_config.json")
    entries = [*described.get("added_tokens", ()), *options.get("added_tokens_decoder", {}).values()]
    entries += [*added, *options.get("additional_special_tokens", ())]
    if words := [word for word in map(_content, entries) if word not in _SPECIAL.values()]:
        raise _other_tokenizer(f"a tokenizer without added words in {folder}; it has {words[0]!r}")

    normalizer = _without_nulls(described.get("normalizer", {}))
    options = {} if is_generic else options  # Such a tokenizer is all in tokenizer.json.
    lowercase = options.get("do_lower_case", normalizer.get("lowercase", not _is_cased(vocabulary)))
    return BertTokenizer(
        vocabulary=vocabulary,
        lowercase=lowercase,
        strip_accents=options.get("strip_accents", normalizer.get("strip_accents", lowercase)),
        split_ideographs=options.get("tokenize_chinese_chars", normalizer.get("handle_chinese_chars", True)),
        max_length=max_length,
    )


def _wordpiece_vocabulary(tokenizer: dict[str, Any], path: Path) -> str:
    model = tokenizer.get("model", {})
    if model.get("continuing_subword_prefix") != "##":
        raise _other_tokenizer(f"a WordPiece tokenizer in {path}; got {model.get('type', 'another kind')}")
    expected = [
        ("normalizer", "type", "BertNormalizer"),
        ("normalizer", "clean_text", True),
        ("pre_tokenizer", "type", "BertPreTokenizer"),
        ("model", "unk_token", "[UNK]"),
        ("model", "max_input_chars_per_word", 100),
    ]
    for part, key, value in expected:
        step = tokenizer.get(part, {})
        if (found := None if step is None else step.get(key, value)) != value:
            raise _other_tokenizer(f"{value} as the {part}'s {key} in {path}; got {found}")
    tokens = {number: token for token, number in model["vocab"].items()}
    return "\n".join(tokens.get(number, "") for number in range(max(tokens) + 1))


def _require_plain_options(options: dict[str, Any], path: Path) -> None:
    for key, value in (_SPECIAL | {"do_basic_tokenize": True, "never_split": []}).items():
        if (found := _content(options.get(key, value))) != value:
            raise _other_tokenizer(f"{key}={value!r} in {path}; got {found!r}")


def _is_cased(vocabulary: str) -> bool:
    words = [token for token in vocabulary.split("\n") if token.removeprefix("##").isalpha()]
    return sum(word != word.lower() for word in words) > _CASED_SHARE * len(words)


def _content(token: Any) -> Any:
    """A token is saved as its text, or as a dict of that and its options."""
    return token["content"] if isinstance(token, dict) else token


def _without_nulls(fields: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in fields.items() if value is not None}


def _other_tokenizer(expected: str) -> ValueError:
    return ValueError(f"Expected {expected}. Choose a model with BERT's own tokenizer.")


def _existing(path: Path) -> Path:
    if not path.is_file():
        raise ValueError(
            f"Expected {path.name} in {path.parent}; it is not there. A checkpoint needs config.json, "
            "model.safetensors or its shards, and vocab.txt or tokenizer.json."
        )
    return path


def _read_json(path: Path) -> dict[str, Any]:
    try:
        return json.loads(_existing(path).read_text(encoding="utf-8"))
    except json.JSONDecodeError as error:
        raise ValueError(f"Expected JSON in {path}; {error}.") from error
