"""From the command's flags to a `Problem`."""

import dataclasses
import hashlib
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, cast

import numpy as np

from bayesian_layers.experiments.data import limits
from bayesian_layers.experiments.data.natural_shift import held_out_rows
from bayesian_layers.experiments.data.opening import open_source
from bayesian_layers.experiments.data.photos import Photos, PhotoSplit
from bayesian_layers.experiments.data.problem import Problem
from bayesian_layers.experiments.data.read_options import ReadOptions
from bayesian_layers.experiments.data.schema import Schema, Task
from bayesian_layers.experiments.data.source import Labels, Role, Source
from bayesian_layers.experiments.data.statistics import learn_statistics
from bayesian_layers.experiments.data.targets import describe_target, encode_target
from bayesian_layers.recipes.splits import (
    ArraySplit,
    Split,
    StoredSplit,
    count_rows,
    join_rows,
    take_rows,
)
from bayesian_layers.tabular.description import learn_categories
from bayesian_layers.tabular.errors import DataError, listed

Names = str | os.PathLike[str] | Sequence[str | os.PathLike[str]] | None

_SHARES: dict[Role, float] = {"validation": 0.1, "test": 0.2}
_MOST_HELD_OUT = 10_000


def _open(names: Names, options: ReadOptions, role: Role) -> list[Source]:
    names = [names] if isinstance(names, str | os.PathLike) else names or []
    return [open_source(os.fspath(name), options, role) for name in names]


def _stream(sources: Sequence[Source]) -> Any:
    """The source, if there is just one and it can be streamed."""
    return sources[0] if len(sources) == 1 and getattr(sources[0], "streams", False) else None


def _known_labels(source: Source, schema: Schema) -> tuple[Labels, np.ndarray]:
    """The labels that are not missing, and their rows."""
    labels = source.labels(schema)
    rows, missing = np.flatnonzero(labels.present), np.flatnonzero(~labels.present)
    if not len(rows):
        raise DataError(f"{source.name}: the target {schema.target!r} is empty in every row. Check --target.")
    if len(missing):
        source.options.note(
            f"Left out {len(missing):,} rows with no target; the first is {labels.where(missing[0])}."
        )
    return dataclasses.replace(
        labels, values=labels.values[rows], where=lambda i: labels.where(rows[i])
    ), rows


def _gather(sources: Sequence[Source], schema: Schema, *, labelled: bool = True) -> StoredSplit:
    """Reads each source as the schema describes, and concatenates the rows."""
    if stream := _stream(sources):
        return stream.stream(schema, labelled=labelled)
    xs: list[Any] = []
    ys = []
    for source in sources:
        if labelled:
            labels, rows = _known_labels(source, schema)
            ys.append(encode_target(labels, schema))
            x = source.features(schema)
            xs.append(x if len(rows) == count_rows(x) else take_rows(x, rows))
        else:
            xs.append(source.features(schema))
            ys.append(np.zeros(count_rows(xs[-1]), np.int32))
    y = np.concatenate(ys)
    if not labelled and schema.task == "regression":
        y = y[:, None].astype(np.float32)
    are_photos = all(isinstance(x, Photos) for x in xs)
    joined: Any = Photos.joined(xs) if are_photos else join_rows(xs)
    split = (PhotoSplit if are_photos else ArraySplit)(joined, y)
    if len(sources) > 1:
        split.parts = tuple((source.name, len(part)) for source, part in zip(sources, ys, strict=True))
    return split


def _describe(sources: Sequence[Source], task: Task | None, options: ReadOptions) -> Schema:
    schema, name = sources[0].describe(), sources[0].name
    if options.wants not in (None, schema.kind):
        model = "bert" if schema.kind == "text" else "mlp"
        raise DataError(
            f"{name} holds {schema.kind} data, and the model or options need {options.wants} data. "
            f"Use --model {model}, without options for images."
        )
    if schema.kind == "text" and options.wants is None and not options.backbone_size:
        raise DataError(f"{name} holds text. Add --model bert.")
    if not schema.columns and (options.categorical or options.ignore):
        raise DataError(f"--categorical and --ignore name a table's columns, and {name} is not a table.")
    if stream := _stream(sources):
        if task == "regression":
            raise DataError(f"{name} is streamed for classification only. For regression save it as .npz.")
        return dataclasses.replace(schema, class_names=stream.class_names)
    return describe_target(schema, [_known_labels(source, schema)[0] for source in sources], task)


def _hold_out(pool: Split, mask: np.ndarray, schema: Schema) -> tuple[StoredSplit, StoredSplit]:
    x, y = pool.arrays()
    if mask.all() or not mask.any():
        raise DataError("--split-by leaves no labelled rows on one side. Choose other values.")
    if schema.task == "classification" and len(lost := np.setdiff1d(y, y[~mask])):
        raise DataError(
            f"--split-by leaves no training rows labelled {listed(schema.class_names[i] for i in lost)}. "
            "Choose another column or other values."
        )
    return ArraySplit(take_rows(x, ~mask), y[~mask]), ArraySplit(take_rows(x, mask), y[mask])


def _summary(schema: Schema, splits: dict[str, StoredSplit], inferred: bool) -> list[str]:
    what = (
        f"{len(schema.class_names)} classes ({listed(schema.class_names, 5)})"
        if schema.class_names
        else "a number"
    )
    hint = " Pass --task to change that." if inferred and schema.columns else ""
    lines = [f"Task: {schema.task}; the target {schema.target!r} is {what}.{hint}"]
    if schema.target_origin:
        lines.append(
            f"The target varies too little for 32-bit floats, so {schema.target_origin:.15g} is "
            "subtracted from it. `predict` adds that back; plots and saved or exported models do not."
        )
    for meaning in ("number", "date", "category", "text"):
        if names := schema.named(meaning):
            lines.append(f"Columns read as {meaning}: {listed(names, 20)}.")
    return [*lines, "Rows: " + ", ".join(f"{split.rows:,} {role}" for role, split in splits.items()) + "."]


def load_problem(
    data: Names = "digits",
    *,
    validation: Names = (),
    test: Names = (),
    ood: Names = (),
    task: str | None = None,
    split_by: str | None = None,
    wants: str | None = None,
    seed: int = 0,
    schema: Schema | None = None,
    **reading: Any,
) -> Problem:
    """Reads, checks and splits the data. Arguments are the flags of the same names (docs/data.md).

    Args:
        wants: "image" or "text" if the model needs that kind of input.
        schema: That of a run to resume, in place of the one that the data suggests.
        **reading: further fields of `ReadOptions`.

    Raises:
        DataError: For anything in the data or the flags that would spoil training.
    """
    if task not in (None, "classification", "regression"):
        raise DataError(f"--task is classification or regression, not {task!r}.")
    split_column, _, held_values = (split_by or "").partition("=")
    options = ReadOptions(split_column=split_column, task=task, wants=wants, **reading)
    sources = _open(data or "digits", options, "train")
    if schema:
        schema = dataclasses.replace(schema, categories={})
    else:
        schema = _describe(sources, cast(Task | None, task), options)
    pool, splits = _gather(sources, schema), {}
    if split_column:
        mask = held_out_rows(sources, split_column, held_values, seed, options)
        labelled = np.concatenate([source.labels(schema).present for source in sources])
        pool, splits["shifted"] = _hold_out(pool, mask[labelled], schema)
    if pool.rows < limits.MIN_ROWS:
        raise DataError(
            f"{sources[0].name} has {pool.rows} rows to learn from; {limits.MIN_ROWS} are the least."
        )

    flags: dict[Role, Names] = {"validation": validation, "test": test, "ood": ood}
    given = {
        role: _open(names, options, role) or [own for source in sources if (own := source.own_split(role))]
        for role, names in flags.items()
    }
    counts = {
        role: min(round(share * pool.rows), _MOST_HELD_OUT)
        for role, share in _SHARES.items()
        if not given[role]
    }
    train, *held_out_splits = pool.partition(
        list(counts.values()), seed, stratify=schema.task == "classification"
    )
    if schema.named("category"):
        schema = learn_categories(schema, train.arrays()[0], options.note)
    read = {role: _gather(found, schema, labelled=role != "ood") for role, found in given.items() if found}
    held_out = dict(zip(counts, held_out_splits, strict=True)) | read
    splits = {"train": train} | {str(role): held_out[role] for role in flags if role in held_out} | splits

    digest = hashlib.sha256(schema.identity())
    for name, split in splits.items():
        digest.update(name.encode() + split.digest())
    statistics = learn_statistics(schema, train, options)
    return Problem(
        name=" + ".join(Path(source.name).name for source in sources),
        schema=schema,
        train=train,
        validation=splits["validation"],
        test=splits["test"],
        ood=splits.get("ood"),
        shifted=splits.get("shifted"),
        statistics=statistics,
        fingerprint=digest.hexdigest(),
        notes=(*_summary(schema, splits, task is None), *options.notes),
    )


def load_split(problem: Problem, names: Names) -> Split:
    """Further labelled test rows in the problem's form, such as `cifar10_corrupted/fog_1`."""
    return _gather(_open(names, ReadOptions(), "test"), problem.schema)
