"""From the command's flags to a `Problem`."""

import hashlib
from collections.abc import Sequence

import numpy as np

from bayesian_layers.experiments.data.problem import Problem
from bayesian_layers.experiments.data.schema import Schema
from bayesian_layers.experiments.data.splits import ArraySplit


def _read(sources: Sequence[str], images: bool) -> tuple[np.ndarray, np.ndarray]:
    parts = []
    for source in sources:
        if source == "digits":
            from sklearn.datasets import load_digits

            digits = load_digits()
            parts.append(
                ((digits.images[..., None] if images else digits.data).astype(np.uint8), digits.target)
            )
        else:
            file = np.load(source)
            parts.append(
                (file["image" if "image" in file else "x"], file["label" if "label" in file else "y"])
            )
    return np.concatenate([x for x, _ in parts]), np.concatenate([y for _, y in parts]).astype(np.int32)


def load_problem(
    data: Sequence[str] = ("digits",),
    *,
    validation: Sequence[str] = (),
    test: Sequence[str] = (),
    ood: Sequence[str] = (),
    target: str | None = None,
    task: str | None = None,
    split_by: str | None = None,
    text_column: str | None = None,
    categorical: Sequence[str] = (),
    ignore: Sequence[str] = (),
    decimal: str | None = None,
    date_order: str | None = None,
    image_size: int | None = None,
    wants: str | None = None,
    seed: int = 0,
) -> Problem:
    """Reads, checks and splits the data."""
    x, y = _read(data, wants == "image")
    order = np.random.default_rng(seed).permutation(len(y))
    splits = {}
    for name, sources, share in (("test", test, 0.2), ("validation", validation, 0.1)):
        if sources:
            splits[name] = ArraySplit(*_read(sources, wants == "image"))
        else:
            rows, order = np.split(order, [int(share * len(y))])
            splits[name] = ArraySplit(x[rows], y[rows])
    outliers = _read(ood, wants == "image")[0] if ood else None
    names = tuple(map(str, range(y.max() + 1)))
    schema = Schema("image" if x.ndim == 4 else "numeric", x.shape[1:], float(x.max()), class_names=names)
    mean, scale = float(x[order[:5000]].mean()), float(x[order[:5000]].std())
    return Problem(
        name=" + ".join(data),
        schema=schema,
        train=ArraySplit(x[order], y[order]),
        ood=None if outliers is None else ArraySplit(outliers, np.zeros(len(outliers), np.int32)),
        statistics={"scale": 1 / scale, "offset": -mean / scale},
        target_mean=0.0,
        target_scale=1.0,
        fingerprint=hashlib.sha256(x[order].tobytes()).hexdigest(),
        notes=(),
        **splits,
    )
