"""Gets a pretrained model, and the preprocessing that it was trained with, from KerasHub."""

import contextlib
import json
import os
import warnings
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np

from bayesian_layers._compat.private import layers_of
from bayesian_layers.models.extras import import_extra

_PREPROCESSOR_CONFIG = "preprocessor_config.json"
_DEFAULT_MAX_LENGTH = 128


class Pixels(NamedTuple):
    """What an image model takes: `pixels * scale + offset`, of pixels from 0 to 255, at this size."""

    size: tuple[int, int]
    scale: list[float]
    offset: list[float]


def import_hub() -> ModuleType:
    return import_extra("keras_hub", "hub")


def load_parts(
    name: str | os.PathLike[str], image_size: int | None, max_length: int | None
) -> tuple[Any, Any]:
    """KerasHub's backbone; and its `Pixels`, or for text its preprocessor."""
    hub, name = import_hub(), os.fspath(name)
    with _loading(name):
        preset = _preset(name)
        if (pixels := _pixels(hub, preset)) is not None:
            pixels = pixels._replace(size=(image_size, image_size)) if image_size else pixels
            return hub.models.Backbone.from_preset(preset, image_shape=(*pixels.size, 3)), pixels
        encoder = hub.models.Backbone.from_preset(preset)
    length = _text_length(hub, encoder, max_length)
    with _loading(name):
        return encoder, _text_preprocessor(hub, preset, length)


@contextlib.contextmanager
def _loading(name: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # Each hub's client and each file's reader has errors of its own.
        cause = " ".join(str(error).split())[:240]
        raise ValueError(
            f"Cannot load the backbone {name!r} ({cause}). Check the name and the network; or put the "
            "model's files, such as config.json and model.safetensors, in a folder, and give its path."
        ) from error


def _text_length(hub: ModuleType, encoder: Any, max_length: int | None) -> int:
    """The number of tokens to read. An encoder with relative positions has no table of them, and no limit."""
    positions = [table.sequence_length for table in layers_of(encoder, hub.layers.PositionEmbedding)]
    if max_length is None:
        return min([_DEFAULT_MAX_LENGTH, *positions])
    if positions and max_length > min(positions):
        raise ValueError(
            f"Expected max_length of at most {min(positions)}, the positions that this model has; "
            f"got {max_length}. Lower it, or choose a model for longer texts."
        )
    return max_length


def has_class_token(encoder: Any) -> bool:
    """Whether the first of an image model's tokens stands for the whole image."""
    is_transformer = type(encoder).__name__.startswith(("ViT", "DeiT", "DINO"))
    return is_transformer and getattr(encoder, "use_class_token", True)


def _preset(name: str) -> str:
    """What KerasHub calls it. A name with a slash is Hugging Face's, unless such a folder exists."""
    if (folder := Path(name).expanduser()).exists():
        return str(folder)
    if "://" in name or "/" not in name:
        return name
    if name.count("/") > 1 or name.startswith((".", "/", "~")):
        raise FileNotFoundError("there is no such folder")
    _file(f"hf://{name}", "config.json")  # KerasHub would report a lack of network as a lack of this file.
    return f"hf://{name}"


def _file(preset: str, name: str) -> Path:
    if not preset.startswith("hf://"):
        return Path(preset, name)
    from huggingface_hub import hf_hub_download

    return Path(hf_hub_download(preset.removeprefix("hf://"), name))


def _pixels(hub: ModuleType, preset: str) -> Pixels | None:
    try:
        converter = hub.layers.ImageConverter.from_preset(preset)
    except ValueError:  # It is not an image model.
        return None
    if converter is not None:
        scale, offset = converter.scale, converter.offset
        return Pixels(converter.image_size, _by_channel(scale or 1.0), _by_channel(offset or 0.0))
    # KerasHub leaves the preprocessing of a Transformers checkpoint to its caller.
    config = json.loads(_file(preset, _PREPROCESSOR_CONFIG).read_text(encoding="utf-8"))
    size = config["crop_size"] if config.get("do_center_crop") else config["size"]
    if isinstance(size, dict):
        size = size.get("shortest_edge") or (size["height"], size["width"])
    normalises = config.get("do_normalize", True)
    mean, deviation = np.array([config["image_mean"], config["image_std"]]) if normalises else (0.0, 1.0)
    height, width = np.broadcast_to(size, 2).tolist()
    return Pixels((height, width), _by_channel(1 / 255 / deviation), _by_channel(-mean / deviation))


def _by_channel(values: Any) -> list[float]:
    return np.broadcast_to(np.asarray(values, float), 3).tolist()


def _text_preprocessor(hub: ModuleType, preset: str, max_length: int) -> Any:
    with warnings.catch_warnings(action="ignore"):
        preprocessor = hub.models.TextClassifierPreprocessor.from_preset(preset, sequence_length=max_length)
    tokenizer = preprocessor.tokenizer
    # An uncased WordPiece vocabulary has no accents, so without this "café" is an unknown word.
    if isinstance(tokenizer, hub.tokenizers.WordPieceTokenizer) and tokenizer.lowercase:
        tokenizer.strip_accents = "é" not in tokenizer.get_vocabulary()
    return preprocessor
