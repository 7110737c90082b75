"""A pretrained model as one layer, from raw images or text to a vector of features."""

import contextlib
import functools
import hashlib
import json
import os
import sys
from collections.abc import Iterator
from typing import Any, Self

import keras
import numpy as np
import tensorflow as tf
from PIL import Image
from tqdm import tqdm

from bayesian_layers._arguments import require_count, require_positive
from bayesian_layers._checks import require
from bayesian_layers._compat.private import layers_of
from bayesian_layers._config import register
from bayesian_layers._draws.noise import UNREADABLE, current_draw, flag_rows
from bayesian_layers._inputs.signature import to_array
from bayesian_layers.data.files.images import read_rgb
from bayesian_layers.data.files.photos import Photos, for_backbone, resized
from bayesian_layers.layers.base import FeatureLayer, Layer
from bayesian_layers.model import BayesianModel
from bayesian_layers.models.backbones import encoded_images, hub
from bayesian_layers.models.backbones.byte_pairs import forget_words
from bayesian_layers.models.backbones.feature_cache import cached
from bayesian_layers.models.backbones.heads import mount
from bayesian_layers.models.texts import as_texts, has_no_words, word_pieces

ROWS_AT_ONCE = 16
_OTHER_PIXELS = "Give them without normalising, or load the backbone with another `pixel_max`."
_FILE_OR_IMAGE = str | bytes | os.PathLike | Image.Image


class Backbone(FeatureLayer):
    """A frozen, pretrained model with its preprocessing: raw images or text in, `[rows, width]` out.

    Make one with `Backbone.load`. It needs the extra `hub`.

    ```python
    backbone = bl.models.Backbone.load("facebook/dinov2-small")
    network = bl.models.mlp([backbone.width], 20, hidden_units=(), method="rank1")
    head = bl.BayesianModel(network, "categorical")
    head.compile("adam")
    head.fit(backbone.features(photos), labels, epochs=50)
    model = backbone.with_head(head)  # It takes photos.
    ```
    """

    def __init__(self, encoder: keras.Model, **kwargs: Any) -> None:
        super().__init__(**{"trainable": False, **kwargs, "autocast": False})
        self.set_options(encoder=encoder)
        if not self.trainable:
            encoder.trainable = False
        self.supports_jit = False  # XLA has neither strings nor antialiased resizing.
        self.built = True

    @staticmethod
    def load(
        name: str | os.PathLike[str],
        *,
        image_size: int | None = None,
        pixel_max: float = 255,
        max_length: int | None = None,
    ) -> "Backbone":
        """Loads a ResNet, ViT, DINOv2, DistilBERT, RoBERTa or other encoder that KerasHub knows.

        Args:
            name: a KerasHub preset, a Hugging Face name such as `"timm/resnet18.a1_in1k"`, or a folder.
            image_size: the side that images are resized to; by default, the one that it was trained on.
            pixel_max: the value of white in your images.
            max_length: the most tokens that are read of a text; by default 128, or fewer if the model has
                fewer positions. More than it has are refused.
        """
        require_count(image_size=image_size, max_length=max_length)
        require_positive(pixel_max=pixel_max)
        encoder, preprocessing = hub.load_parts(name, image_size, max_length)
        if not isinstance(preprocessing, hub.Pixels):
            return TextBackbone(encoder, preprocessor=preprocessing, flags_unreadable=True, name="backbone")
        options: dict[str, Any] = preprocessing._asdict() | {"class_token": hub.has_class_token(encoder)}
        return ImageBackbone(encoder, **options, pixel_max=pixel_max, name="backbone")

    @property
    def width(self) -> int:
        """The number of features."""
        return _tokens_or_map(self.encoder.output).shape[-1]

    def compute_output_spec(self, inputs: Any, training: bool | None = None) -> keras.KerasTensor:
        return keras.KerasTensor((inputs.shape[0], self.width), "float32")

    def call(self, inputs: tf.Tensor, training: bool | None = None) -> tf.Tensor:
        if self.trainable_weights or layers_of(self.encoder, Layer):  # It is fine-tuned, or was converted.
            return self._encode(self._prepared(inputs), training)
        known, key = draw.constants if (draw := current_draw()) else {}, (id(self), inputs.ref())
        if key not in known:
            known[key] = self._frozen(self._prepared(inputs))
        return known[key]

    def _prepared(self, inputs: tf.Tensor) -> tf.Tensor:
        """What must see the inputs' own static shape, and so comes before the one trace of the encoder."""
        return inputs

    def _encode(self, inputs: tf.Tensor, training: bool | None) -> tf.Tensor:
        raise NotImplementedError

    @functools.cached_property
    def _frozen(self) -> Any:
        """The whole encoder as one operation, traced once: a model's graphs are then small."""

        def encode(inputs: tf.Tensor) -> tf.Tensor:
            with keras.StatelessScope():  # The trace must read the variables, not a caller's values for them.
                return self._encode(inputs, False)

        return tf.function(encode, reduce_retracing=True, autograph=False)

    def features(self, x: Any, *, cache: bool = True, verbose: bool = True) -> np.ndarray:
        """Computes each row's features, `[rows, width]`, for a head to train on.

        Args:
            x: texts; or photos, as paths, Pillow images or arrays of any sizes; or a data set of batches.
            cache: keeps them under `~/.keras/bayesian_layers/features`, by the weights and each row's
                content, so that no row is computed twice.
            verbose: shows a progress bar on standard error, if it takes more than a moment.
        """

        def compute(rows: np.ndarray) -> np.ndarray:
            return self._frozen(self._prepared(tf.constant(rows))).numpy()

        found, seconds = [], 0.2 if sys.stderr.isatty() else 30
        bar = tqdm(
            desc="Features", total=_count(x), unit=" rows", disable=not verbose, delay=2, mininterval=seconds
        )
        with bar, cached(compute, self.digest()) if cache else contextlib.nullcontext(compute) as encode:
            for rows in self._batches(x):
                found.append(encode(self._checked(rows)))
                bar.update(len(rows))
        if not found:
            raise ValueError("Expected some rows to compute the features of; got none.")
        return np.concatenate(found)

    def with_head(self, head: BayesianModel) -> BayesianModel:
        """A model that takes raw inputs, from one that was trained on this backbone's `features`.

        All the draws of a prediction share one pass of the backbone.

        Args:
            head: a model of any method. It is shared, not copied, and its calibration is kept.
        """
        return mount(self, head)

    def with_options(self, **changes: Any) -> Self:
        """A backbone of the same options but for these. It shares the weights."""
        options = {name: getattr(self, name) for name in (*self._option_names, "name", "trainable")}
        return type(self)(**options | changes)

    def digest(self) -> str:
        """A hash of all that the features depend on, besides the inputs."""
        digest = hashlib.sha256(json.dumps(_without_names(self._identity()), sort_keys=True).encode())
        for weight in self.weights:
            digest.update(np.ascontiguousarray(weight.numpy()).tobytes())
        return digest.hexdigest()

    def _identity(self) -> Any:
        return self.get_config()

    def _batches(self, x: Any) -> Iterator[Any]:
        """A few rows at a time, without any labels."""
        if isinstance(x, tf.data.Dataset) and x.cardinality() == tf.data.INFINITE_CARDINALITY:
            raise ValueError("Expected a data set that ends; got an endless one. Remove `repeat()`.")
        is_whole = isinstance(x, list | tuple | _FILE_OR_IMAGE) or hasattr(x, "shape")
        for batch in [x] if is_whole else (one[0] if isinstance(one, tuple) else one for one in x):
            rows = self.as_rows(batch)
            for start in range(0, len(rows), ROWS_AT_ONCE):
                yield rows[start : start + ROWS_AT_ONCE]

    def _checked(self, rows: Any) -> np.ndarray:
        raise NotImplementedError

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        hub.import_hub()
        return cls(**keras.saving.deserialize_keras_object(config))


@register
class ImageBackbone(Backbone):
    """Resizes whole images, without cropping, and gives the class token or else the mean over positions.

    Args:
        size, scale, offset: as in `hub.Pixels`.
    """

    def __init__(
        self,
        encoder: keras.Model,
        *,
        size: Any,
        scale: Any,
        offset: Any,
        pixel_max: float,
        class_token: bool,
        channels: int = 3,
        **kwargs: Any,
    ) -> None:
        super().__init__(encoder, **kwargs)
        self.set_options(size=tuple(size), scale=tuple(scale), offset=tuple(offset))
        self.set_options(pixel_max=float(pixel_max), class_token=class_token, channels=channels)

    def new_input(self) -> keras.KerasTensor:
        return keras.Input((None, None, self.channels), name="image")

    def _prepared(self, images: tf.Tensor) -> tf.Tensor:
        return resized(tf.cast(images, tf.float32) * (255 / self.pixel_max), self.size)

    def at_own_size(self, images: Any) -> tf.Tensor:
        """The images, resized as the layer would do it."""
        return self._prepared(images) * (self.pixel_max / 255)

    def _encode(self, pixels: tf.Tensor, training: bool | None) -> tf.Tensor:
        pixels = pixels * tf.constant(list(self.scale)) + tf.constant(list(self.offset))
        inputs = keras.tree.pack_sequence_as(self.encoder.input, [pixels])
        outputs = tf.cast(_tokens_or_map(self.encoder(inputs, training=training)), tf.float32)
        if self.class_token:
            return outputs[:, 0]
        return tf.reduce_mean(outputs, range(1, len(outputs.shape) - 1))

    @property
    def fixed_shape(self) -> tuple[int, int, int]:
        """Of a row that needs no resizing. LiteRT and ONNX files take this."""
        return self.size[0], self.size[1], self.channels

    def as_rows(self, x: Any) -> Any:
        if isinstance(x, _FILE_OR_IMAGE):
            raise ValueError(f"Expected a list of photos; got one {type(x).__name__}. Put it in a list.")
        if not isinstance(x, list | tuple):
            x = to_array(x) if hasattr(x, "iloc") else x
            return x[:, 0] if isinstance(x, np.ndarray) and x.shape[1:] == (1,) else x  # A column of paths.
        if not any(isinstance(row, _FILE_OR_IMAGE) for row in x) and len(set(map(np.shape, x))) == 1:
            return np.asarray(x)
        return np.fromiter(x, object, len(x))

    def as_batch(self, rows: Any) -> Any:
        if tf.is_symbolic_tensor(rows) and rows.dtype == tf.string:
            pixels = tf.numpy_function(self.as_batch, [rows], tf.float32)
            return tf.ensure_shape(pixels, [rows.shape[0], *self.fixed_shape])
        if not _are_one_by_one(rows):
            return rows
        return np.asarray(Photos(np.asarray(rows), self.fixed_shape, self._read, np.float32))

    def _read(self, photo: Any) -> tf.Tensor:
        if isinstance(photo, _FILE_OR_IMAGE):
            return for_backbone(read_rgb(photo), self.fixed_shape, self.pixel_max)
        if (pixels := np.asarray(photo)).ndim < 2:
            raise ValueError(f"Expected a path or an image in each row; got {photo!r:.60}. Drop that row.")
        pixels = self._checked(pixels[None, ..., None] if pixels.ndim == 2 else pixels[None])[0]
        return for_backbone(pixels * np.float32(255 / self.pixel_max), self.fixed_shape, self.pixel_max)

    def check_pixels(self, images: tf.Tensor) -> None:
        """Refuses a model's batch that is plainly in another range. Resizing may overshoot this one."""
        least, most = tf.reduce_min(images), tf.reduce_max(images)
        is_scaled = (most <= 1) & (self.pixel_max > 1) & tf.reduce_any(images % 1 > 0)
        is_centred = (least < -most / 2) & (least < -self.pixel_max / 1000)
        require(
            ~(is_scaled | is_centred | (most > 4 * self.pixel_max))[None],
            most[None],
            f"Expected pixels from 0 to {self.pixel_max:g}; got some that end at {{}}. {_OTHER_PIXELS}",
        )

    def serving_signatures(self) -> dict[str, Any]:
        def decode_one(contents: tf.Tensor) -> tf.Tensor:
            return for_backbone(encoded_images.decode(contents), self.fixed_shape, self.pixel_max)

        @tf.function(input_signature=[tf.TensorSpec([None], tf.string, "image_bytes")], autograph=False)
        def decode(image_bytes: tf.Tensor) -> tf.Tensor:
            return tf.map_fn(decode_one, image_bytes, fn_output_signature=tf.TensorSpec(self.fixed_shape))

        return {"image_bytes": decode}

    def _checked(self, rows: Any) -> np.ndarray:
        are_read_here = isinstance(rows, Photos) or _are_one_by_one(rows)
        rows = np.asarray(rows if isinstance(rows, Photos) else self.as_batch(rows))
        if rows.ndim != 4 or rows.shape[-1] not in (1, 3) or rows.dtype.kind not in "iuf":
            raise ValueError(
                "Expected paths, or images `[rows, height, width, channels]` with 1 or 3 channels. Received: "
                f"{rows.dtype} of shape {rows.shape}"
            )
        seems_scaled = not are_read_here and rows.max() <= 1 < self.pixel_max and (rows % 1).any()
        if seems_scaled or not 0 <= rows.min() <= rows.max() <= 1.001 * self.pixel_max:
            raise ValueError(
                f"Expected pixels from 0 to {self.pixel_max:g}. Received: {rows.min():g} to {rows.max():g}. "
                + _OTHER_PIXELS
            )
        return np.broadcast_to(rows, (*rows.shape[:3], 3)).astype(np.float32)


@register
class TextBackbone(Backbone):
    """Tokenises strings, and gives the mean over each one's tokens.

    Args:
        preprocessor: KerasHub's, from strings to `token_ids` and a `padding_mask`.
        flags_unreadable: whether a model's answers say which texts are `unreadable`.
    """

    def __init__(
        self,
        encoder: keras.Model,
        *,
        preprocessor: keras.Layer,
        flags_unreadable: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(encoder, **kwargs)
        self.set_options(preprocessor=preprocessor, flags_unreadable=flags_unreadable)

    def new_input(self) -> keras.KerasTensor:
        return keras.Input((), dtype="string", name="text")

    def as_rows(self, x: Any) -> Any:
        return as_texts(x)

    def call(self, inputs: tf.Tensor, training: bool | None = None) -> tf.Tensor:
        if self.flags_unreadable and not training:
            flag_rows(UNREADABLE, self.unreadable(inputs))
        return super().call(inputs, training)

    def unreadable(self, texts: tf.Tensor) -> tf.Tensor:
        """`[rows]`: whether a text has no letter or digit that the tokenizer knows."""
        if self._reads_bytes:
            return tf.strings.regex_replace(texts, r"[\p{L}\p{N}]", "", replace_global=False) == texts
        return has_no_words(self._tokenize(texts)["token_ids"], self._word_pieces)

    @property
    def _reads_bytes(self) -> bool:
        return isinstance(self.preprocessor.tokenizer, hub.import_hub().tokenizers.BytePairTokenizer)

    @functools.cached_property
    def _word_pieces(self) -> np.ndarray:
        return word_pieces(self.preprocessor.tokenizer.get_vocabulary())

    def _encode(self, texts: tf.Tensor, training: bool | None) -> tf.Tensor:
        tokens = self._tokenize(texts)
        outputs = tf.cast(_tokens_or_map(self.encoder(tokens, training=training)), tf.float32)
        mask = tf.cast(tokens["padding_mask"], tf.float32)[..., None]
        return tf.reduce_sum(outputs * mask, 1) / tf.reduce_sum(mask, 1)

    @functools.cached_property
    def _tokenize(self) -> Any:
        if self._reads_bytes:
            forget_words(self.preprocessor.tokenizer)

        def tokenize(texts: tf.Tensor) -> dict[str, tf.Tensor]:
            tokens = self.preprocessor(texts)
            longest = tf.reduce_max(tf.math.count_nonzero(tokens["padding_mask"], 1, dtype=tf.int32))
            return {name: values[:, :longest] for name, values in tokens.items()}  # Padding costs time.

        return tf.function(tokenize, [tf.TensorSpec([None], tf.string)], autograph=False)

    def _identity(self) -> Any:
        config = {name: value for name, value in self.get_config().items() if name != "flags_unreadable"}
        return [config, list(self.preprocessor.tokenizer.get_vocabulary())]

    def _checked(self, rows: Any) -> np.ndarray:
        return np.array([tf.compat.as_bytes(row) for row in as_texts(np.asarray(rows))], object)


def _tokens_or_map(outputs: Any) -> Any:
    return outputs["sequence_output"] if isinstance(outputs, dict) else outputs


def _without_names(config: Any) -> Any:
    """Keras numbers the names of layers in the order in which a program makes them."""
    if isinstance(config, dict):
        return {k: _without_names(v) for k, v in config.items() if k not in ("name", "build_config")}
    return [_without_names(part) for part in config] if isinstance(config, list | tuple) else config


def _count(x: Any) -> int | None:
    return None if isinstance(x, tf.data.Dataset) or not hasattr(x, "__len__") else len(x)


def _are_one_by_one(rows: Any) -> bool:
    """Whether the photos are files or have sizes of their own, and so are not yet one array of pixels."""
    is_numeric = rows.dtype != tf.string if tf.is_tensor(rows) else np.dtype(rows.dtype).kind not in "OSUT"
    return len(rows.shape) == 1 and not is_numeric
