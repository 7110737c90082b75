"""Image files as a source: one sub-folder for each class, in any mix of sizes and modes."""

import contextlib
import os
import unicodedata
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageOps

from bayesian_layers.data.errors import DataError, listed
from bayesian_layers.data.files import limits
from bayesian_layers.data.files.photos import Photos, for_backbone
from bayesian_layers.data.files.read_options import ReadOptions
from bayesian_layers.data.files.source import Labels, Role, Source
from bayesian_layers.data.schema import Schema

SUFFIXES = (
    ".png",
    ".jpg",
    ".jpeg",
    ".jfif",
    ".bmp",
    ".gif",
    ".tif",
    ".tiff",
    ".webp",
    ".avif",
    ".ppm",
    ".pgm",
)
DEFAULT_SIDE = 64
_FORMATS = ("PNG", "JPEG", "BMP", "GIF", "TIFF", "WEBP", "AVIF", "PPM")
_SPLIT_FOLDERS = {
    "train": ("train", "training"),
    "validation": ("val", "valid", "validation"),
    "test": ("test", "testing"),
}


def image_shape(schema: Schema, name: str) -> tuple[int, int, int]:
    """The height, width and channels that images are brought to, if the model takes images at all."""
    if schema.kind != "image" or schema.shape[2] not in (1, 3) or schema.pixel_max is None:
        raise DataError(
            f"{name} holds images, and the model takes {schema.kind} data of shape {schema.shape}, not grey "
            "or RGB pixels. Give data of the kind it was trained on."
        )
    return schema.shape[0], schema.shape[1], schema.shape[2]


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[Image.Image]:
    try:
        with warnings.catch_warnings(action="ignore"), Image.open(path, formats=_FORMATS) as image:
            limits.check_size(
                limits.IMAGE_PIXELS, image.width * image.height, "pixels", str(path), "Shrink it."
            )
            yield image
    except DataError:
        raise
    except (OSError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
        raise DataError(f"{path} is not a readable image ({error}). Remove or replace it.") from error


def _upright(file: Image.Image, name: Any) -> Image.Image:
    """Upright, 8-bit, and with white behind any transparency."""
    image = ImageOps.exif_transpose(file)
    if image.mode[0] in "IF":  # Pillow would clip these at 255.
        scale = 255 if image.mode == "F" else 1 / 257
        levels = np.asarray(image, np.float64) * scale
        if not (levels.min() >= 0 and levels.max() < 255.5):
            raise DataError(f"{name} has pixels outside the range of its mode. Save it with 8 or 16 bits.")
        image = Image.fromarray(levels.round().astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image


def read_rgb(photo: str | bytes | os.PathLike[str] | Image.Image) -> np.ndarray:
    """A file or a Pillow image at its full size, as uint8 `[height, width, 3]`."""
    if isinstance(photo, Image.Image):
        return np.asarray(_upright(photo, "An image").convert("RGB"))
    if isinstance(photo, bytes) and b"\0" in photo:
        raise DataError(
            "Expected a path; got a file's contents. Pass `PIL.Image.open(io.BytesIO(contents))`."
        )
    with _opened(path := Path(os.fsdecode(photo))) as file:
        return np.asarray(_upright(file, path).convert("RGB"))


def _decode(path: Path, height: int, width: int, channels: int, resampling: Image.Resampling) -> np.ndarray:
    """uint8 `[height, width, channels]`."""
    with _opened(path) as file:
        file.draft(None, (2 * max(height, width),) * 2)  # JPEG decodes far faster at a fraction of its size.
        image = _upright(file, path).convert("L" if channels == 1 else "RGB")
        return np.asarray(image.resize((width, height), resampling)).reshape(height, width, channels)


def _visible(name: str) -> bool:
    return not name.startswith(".") and name.lower() != "__macosx"


def _split_folder(root: Path, role: Role) -> Path | None:
    folders = (path for path in sorted(root.iterdir()) if path.is_dir())
    return next((path for path in folders if path.name.lower() in _SPLIT_FOLDERS.get(role, ())), None)


def _holds_splits(root: Path) -> bool:
    """Whether `root` is laid out as train/CLASS/..., rather than having a class called "train"."""
    train = _split_folder(root, "train") if root.is_dir() else None
    return train is not None and any(path.is_dir() and _visible(path.name) for path in train.iterdir())


class ImageSource(Source):
    """A folder of images, a folder of `train`, `val` and `test` folders, or one image."""

    def __init__(self, path: Path, options: ReadOptions, role: Role) -> None:
        self._parent = path if _holds_splits(path) else None
        if self._parent:
            path = _split_folder(path, "test" if role == "ood" else role) or path
            if path == self._parent:
                raise DataError(
                    f"{path} has a folder of training images and none for {role}. Name the folder."
                )
        super().__init__(str(path), options)
        self.root = path if path.is_dir() else path.parent
        found = [] if path.is_dir() else [path]
        for folder, subfolders, names in os.walk(path, followlinks=True):
            here = Path(folder).resolve()
            subfolders[:] = [
                s for s in subfolders if _visible(s) and not here.is_relative_to((here / s).resolve())
            ]
            found += [Path(folder, name) for name in names if _visible(name)]
        self.files = sorted(file for file in found if file.suffix.lower() in SUFFIXES)
        if not self.files:
            raise DataError(f"{path} holds no images ({', '.join(SUFFIXES)}).")
        if others := sorted(file.name for file in found if file.suffix.lower() not in SUFFIXES):
            options.note(f"{path}: passed over files that are not images: {listed(others, 3)}.")

    def own_split(self, role: Role) -> Source | None:
        if self._parent and _split_folder(self._parent, role):
            return ImageSource(self._parent, self.options, role)
        return None

    def describe(self) -> Schema:
        sizes, grey = [], True
        for path in self.files:
            with _opened(path) as image:
                sizes.append((image.height, image.width))
                grey &= image.mode in ("1", "L", "LA") or image.mode[0] in "IF"
        if self.options.backbone_size:
            size = list(self.options.backbone_size())
            return Schema("image", (*size, 3), 255.0, backbone_size=size)
        median = np.median(sizes, axis=0)
        sides = np.maximum(1, np.round(median * min(1, DEFAULT_SIDE / median.max()))).astype(int).tolist()
        if self.options.image_size:
            sides = [self.options.image_size] * 2
        if set(sizes) != {tuple(sides)}:
            self.options.note(f"Images are resized to {sides[1]} x {sides[0]} pixels (see --image-size).")
        return Schema("image", (*sides, 1 if grey else 3), 255.0)

    def features(self, schema: Schema) -> Any:
        shape, paths = image_shape(schema, self.name), np.array(self.files, object)
        if size := schema.backbone_size or (self.options.backbone_size and self.options.backbone_size()):
            (height, width), white = size, schema.pixel_max or 255
            shape = height, width, shape[2]
            return Photos(paths, shape, lambda path: for_backbone(read_rgb(path), shape, white), np.float32)
        resampling = Image.Resampling.BICUBIC if schema.for_backbone else Image.Resampling.BILINEAR
        photos = Photos(paths, shape, lambda path: _decode(path, *shape, resampling))
        if schema.for_backbone:
            return photos
        x = photos.decoded(self.name)
        return x if schema.pixel_max == 255 else x * np.float32((schema.pixel_max or 255) / 255)

    def labels(self, schema: Schema) -> Labels:
        if loose := [file for file in self.files if file.parent == self.root]:
            raise DataError(f"{loose[0]} has no class. Put each image in a sub-folder named after its class.")
        names = [unicodedata.normalize("NFC", file.relative_to(self.root).parts[0]) for file in self.files]
        return Labels(np.array(names, object), lambda row: str(self.files[row]), are_classes=True)
