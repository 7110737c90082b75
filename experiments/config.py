"""The settings of a run: the flags of `bayesian-layers run`, checked, with their defaults."""

import dataclasses
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from bayesian_layers._files import local_path
from bayesian_layers.training.options import DEFAULT_BERT, TrainingOptions

EXTRA_SCORES = ("knn", "relative-mahalanobis", "mahalanobis", "odin")
EXPORTS = ("litert", "onnx")
STRATEGIES = ("default", "mirrored", "multi-worker", "tpu")
_MODEL = re.compile(r"mlp|lenet(?:-[1-9]\d*)?|bert|wrn-(\d+)-(\d+)")
# `run.json` has these only if they are set, since that of an earlier release has no entry for them.
STORED_IF_SET = ("likelihood", "conformal", "conformal_by", "groups", "time", "exposure", "false_alarm_rate")
_SHARED_KERNELS = ("batch-ensemble", "rank1", "rank1-cauchy")


class RunError(Exception):
    """A run that cannot start or go on. The message names the cause and the fix."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class Settings(TrainingOptions):
    """One field for each flag; `cli/flags.py` describes them. None leaves the choice to the data."""

    data: Sequence[str] = ("digits",)
    validation: Sequence[str] = ()
    test: Sequence[str] = ()
    ood: Sequence[str] = ()
    extra_scores: Sequence[str] = EXTRA_SCORES[:2]
    shift: str | None = None
    shift_rows: int = 1000
    label_counts: str | None = None
    task: str | None = None
    split_by: str | None = None
    groups: str | None = None
    time: str | None = None
    exposure: str | None = None
    target: str | None = None
    text_column: str | None = None
    categorical: Sequence[str] = ()
    ignore: Sequence[str] = ()
    decimal: str | None = None
    date_order: str | None = None

    method: Sequence[str] = ("deterministic", "mc-dropout", "rank1", "sngp")
    conformal: float | None = None
    conformal_by: str | None = None
    false_alarm_rate: float | None = None  # 0, which no flag can give, leaves `is_ood` out.

    replicas: int | None = None
    tpu: str | None = None
    tensorboard: bool = False
    export: Sequence[str] = ()
    show_rows: bool = False
    out: str | None = None

    def __post_init__(self) -> None:
        if self.out:
            local_path(self.out)  # Refuses a URL.
        model = _MODEL.fullmatch(self.model)
        if not model or (model[1] and (int(model[1]) % 6 != 4 or int(model[1]) < 10 or not int(model[2]))):
            raise RunError(
                "Expected --model mlp, lenet, lenet-WIDTH, bert or wrn-DEPTH-WIDTH with a depth of 10, 16, "
                f"22, 28, ... (such as wrn-28-10); got {self.model!r}."
            )
        if not set(self.extra_scores) <= set(EXTRA_SCORES):
            raise RunError(
                f"Expected --extra-scores to list some of {', '.join(EXTRA_SCORES)}, or to be empty; "
                f"got {','.join(self.extra_scores)}."
            )
        if not set(self.export) <= set(EXPORTS):
            raise RunError(
                f"Expected --export to list some of {', '.join(EXPORTS)}; got {','.join(self.export)}."
            )
        if self.heteroscedastic and self.likelihood not in (None, "heteroscedastic"):
            raise RunError(
                f"--heteroscedastic is a likelihood itself; got --likelihood {self.likelihood} too."
            )
        if self.conformal_by and not self.conformal:
            raise RunError("--conformal-by needs --conformal LEVEL.")
        if self.recipe and self.architecture != "wrn":
            raise RunError(f"--recipe {self.recipe} is for Wide-ResNets; got --model {self.model}.")
        if self.model == "bert" and self._works_on_pixels:
            raise RunError(
                "--crop-and-flip, --augmix and --shift are for images; got --model bert. Leave them out."
            )
        if self.diversity and not set(self.method) <= set(_SHARED_KERNELS):
            raise RunError(
                f"--diversity is for {', '.join(_SHARED_KERNELS)}; got --method {','.join(self.method)}."
            )
        if self.diversity_weight is not None and not self.diversity:
            raise RunError("--diversity-weight needs --diversity weights or --diversity functions.")
        for flag, strategy in ("replicas", "mirrored"), ("tpu", "tpu"):
            if getattr(self, flag) is not None and self.strategy != strategy:
                raise RunError(f"--{flag} needs --strategy {strategy}; got --strategy {self.strategy}.")

    @property
    def _works_on_pixels(self) -> bool:
        return bool(self.crop_and_flip or self.augmix or self.shift)

    @property
    def folder(self) -> Path:
        """`--out`, or else `runs/DATA-MODEL`."""
        model = Path(str(self.pretrained)).name if self.names_backbone else self.model
        return Path(self.out or Path("runs", f"{Path(self.data[0]).stem or 'data'}-{model}"))

    @property
    def reading(self) -> dict[str, Any]:
        """The keyword arguments of `read_files`."""
        names: tuple[str, ...] = (
            "validation",
            "test",
            "ood",
            "task",
            "split_by",
            "seed",
            "target",
            "text_column",
        )
        names += (
            "categorical",
            "ignore",
            "decimal",
            "date_order",
            "image_size",
            "groups",
            "time",
            "exposure",
        )
        wants = {"lenet": "image", "wrn": "image", "bert": "text"}.get(self.architecture)
        wants = "text" if self.names_backbone and self.text_column else wants
        wants = "image" if self._works_on_pixels else wants
        return {name: getattr(self, name) for name in names} | {"wants": wants}

    @property
    def scoring(self) -> dict[str, Any]:
        """The flags that only add to the scores, and so may change between runs in one folder."""
        return {name: getattr(self, name) for name in ("extra_scores", "shift", "shift_rows", "label_counts")}

    @property
    def identity(self) -> dict[str, Any]:
        """The settings that must not change when a run resumes. Data is compared by content, elsewhere."""
        free = {"data", "validation", "test", "ood", "method", "tpu", "tensorboard", "export", "out"}
        free |= {"show_rows", *self.scoring}
        free |= {name for name in STORED_IF_SET if getattr(self, name) in (None, 0)}
        values = dataclasses.asdict(self) | {"pretrained": self.pretrained or DEFAULT_BERT}
        return {name: value for name, value in values.items() if name not in free}
