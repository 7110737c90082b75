"""What a model expects of its inputs and what its outputs mean; saved as JSON beside the model."""

import dataclasses
import json
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Literal, Self

from bayesian_layers._files import atomic_path
from bayesian_layers.data.columns.description import Description
from bayesian_layers.data.errors import DataError

FILE_NAME = "schema.json"

Kind = Literal["numeric", "table", "image", "text"]
Task = Literal["classification", "multilabel", "regression"]

# A run folder is known by these fields and the rows. Later fields stay out, so that older runs resume.
_IDENTITY = ("kind", "shape", "pixel_max", "columns", "categories", "target", "task", "class_names")
_TUPLES = ("shape", "class_names", "target_names")


@dataclasses.dataclass(frozen=True)
class Schema(Description):
    """Describes a model's inputs and target, so that new files are read as the training data was.

    | kind | one row of `x` |
    |---|---|
    | `numeric` | float32 `shape` |
    | `image` | float32 `[height, width, channels]`, from 0 to `pixel_max` |
    | `table` | float32 `shape`, NaN where missing; or `{"numbers": that, "categories": strings}` |
    | `text` | a string |

    `target_names` are those of a regression's several targets, if they came with names.
    `target_origin` is 0, but in a run that version 0.2 began: its models predict the target less that.
    With a `backbone_size`, image files are read as they are needed, and resized by the backbone's resizer.
    A run that an earlier version began has `for_backbone` instead, and keeps Pillow's.
    """

    kind: Kind
    shape: tuple[int, ...] = ()
    pixel_max: float | None = None
    target: str = "label"
    task: Task = "classification"
    class_names: tuple[str, ...] = ()
    target_origin: float = 0.0
    for_backbone: bool = False
    backbone_size: Sequence[int] | None = None
    target_names: tuple[str, ...] = ()

    @property
    def is_table(self) -> bool:
        """Whether a row is a flat list of numbers and categories."""
        return self.kind in ("table", "numeric") and len(self.shape) == 1

    def identity(self) -> bytes:
        return json.dumps({name: getattr(self, name) for name in _IDENTITY}).encode()

    def to_json(self) -> str:
        return json.dumps({"format": 1, **dataclasses.asdict(self)}, indent=1)

    @classmethod
    def from_json(cls, text: str) -> Self:
        fields = json.loads(text)
        if fields.pop("format") != 1:
            raise ValueError("it was written by a newer version")
        return cls(**fields | {key: tuple(fields[key]) for key in _TUPLES if key in fields})

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Writes `folder/schema.json`, which `bayesian-layers predict` reads."""
        with atomic_path(Path(folder, FILE_NAME)) as path:
            path.write_text(self.to_json(), encoding="utf-8")

    @classmethod
    def load(cls, folder: str | os.PathLike[str]) -> Self:
        """Reads what `save` wrote."""
        path = Path(folder, FILE_NAME)
        try:
            return cls.from_json(path.read_text(encoding="utf-8"))
        except (json.JSONDecodeError, UnicodeDecodeError) as error:
            raise DataError(f"{path} is damaged. Repeat the `run` command, which writes it again.") from error
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise DataError(
                f"Cannot read {path} ({error}). Give the folder of one trained method, such as OUT/rank1."
            ) from error
