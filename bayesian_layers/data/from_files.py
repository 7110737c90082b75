"""From the files that the command's flags name to a `Dataset`."""

import dataclasses
import hashlib
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, cast

import numpy as np

from bayesian_layers._progress import progress
from bayesian_layers.data.columns.description import FEWEST_ROWS, learn_categories
from bayesian_layers.data.copies import are_copies_of, group_copies, repeated_inputs
from bayesian_layers.data.dataset import Dataset
from bayesian_layers.data.errors import DataError, listed
from bayesian_layers.data.files import limits
from bayesian_layers.data.files.opening import open_source
from bayesian_layers.data.files.photos import PhotoRows, Photos
from bayesian_layers.data.files.read_options import ReadOptions
from bayesian_layers.data.files.source import Labels, Role, Source
from bayesian_layers.data.files.split_by import held_out_rows
from bayesian_layers.data.files.tables import TableSource
from bayesian_layers.data.roles import exposed_rows, role_notes, subjects_of
from bayesian_layers.data.rows import (
    ArrayRows,
    Rows,
    StoredRows,
    count_rows,
    take_rows,
)
from bayesian_layers.data.schema import Schema, Task
from bayesian_layers.data.split import split_rows, split_table
from bayesian_layers.data.splitters import splitter_for
from bayesian_layers.data.targets import describe_target, encode_target

_FEW_ROWS = 5

Names = str | os.PathLike[str] | Sequence[str | os.PathLike[str]] | None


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
    return labels.without_missing(), rows


def _gather(sources: Sequence[Source], schema: Schema, *, labelled: bool = True) -> StoredRows:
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
    if not labelled and schema.task == "regression":
        ys = [y[:, None].astype(np.float32) for y in ys]
    if any(isinstance(x, Photos) for x in xs) and len({x.shape[1:] for x in xs}) > 1:
        raise DataError(
            "Expected only arrays or only image files under --pretrained, since each keeps its own size; "
            f"got {listed(source.name for source in sources)}. Give them all in one form."
        )
    kind = PhotoRows if all(isinstance(x, Photos) for x in xs) else ArrayRows
    split = kind.joined([kind(x, y) for x, y in zip(xs, ys, strict=True)])
    if len(sources) > 1:
        split.parts = tuple((source.name, len(part)) for source, part in zip(sources, ys, strict=True))
    return split


def _with_subjects(pool: Any, sources: Sequence[Source], schema: Schema, options: ReadOptions) -> Any:
    if schema.groups:
        tables = [source for source in sources if isinstance(source, TableSource)]
        ids = [
            one.values(one.table.find(schema.groups, "--groups"), "category")[one.labels(schema).present]
            for one in tables
        ]
        pool.subjects = subjects_of(np.concatenate(ids))
    elif schema.is_table and options.roles.groups is None:
        pool.subjects = repeated_inputs(pool)
    return pool


def _describe(sources: Sequence[Source], task: Task | None, options: ReadOptions, as_before: bool) -> Schema:
    schema, name = sources[0].describe(), sources[0].name
    if options.wants not in (None, schema.kind):
        model = "bert" if schema.kind == "text" else "mlp"
        raise DataError(
            f"{name} holds {schema.kind} data, and the model or options need {options.wants} data. "
            f"Use --model {model}, without options for images."
        )
    if schema.kind == "text" and options.wants is None and not options.backbone_size:
        raise DataError(f"{name} holds text. Add --model bert, or --pretrained NAME.")
    if not schema.columns and (options.categorical or options.ignore):
        raise DataError(f"--categorical and --ignore name a table's columns, and {name} is not a table.")
    if schema.kind != "table" and any(vars(options.roles)[role] for role in ("groups", "time", "exposure")):
        raise DataError(
            f"--groups, --time and --exposure name a table's columns; {name} holds {schema.kind} data."
        )
    if stream := _stream(sources):
        if task == "regression":
            raise DataError(f"{name} is streamed for classification only. For regression save it as .npz.")
        return dataclasses.replace(schema, class_names=stream.class_names)
    return describe_target(
        schema, [_known_labels(source, schema)[0] for source in sources], task, as_before=as_before
    )


def _hold_out(pool: Any, mask: np.ndarray, schema: Schema) -> tuple[StoredRows, StoredRows]:
    y = pool.y
    if mask.all() or not mask.any():
        raise DataError("--split-by leaves no labelled rows on one side. Choose other values.")
    if schema.task == "classification" and len(lost := np.setdiff1d(y, y[~mask])):
        raise DataError(
            f"--split-by leaves no training rows labelled {listed(schema.class_names[i] for i in lost)}. "
            "Choose another column or other values."
        )
    return pool.take(np.flatnonzero(~mask)), pool.take(np.flatnonzero(mask))


def _split(
    pool: StoredRows, schema: Schema, roles: list[Role], seed: int, as_before: bool, options: ReadOptions
) -> dict[str, StoredRows]:
    splitter = splitter_for(schema, seed)
    if as_before or not isinstance(pool, ArrayRows):
        return split_rows(pool, roles, splitter)
    if schema.is_table:
        return split_table(pool, roles, splitter, options.note)
    return split_rows(group_copies(pool, is_table=False), roles, splitter)


def _exposed(rows: Any, schema: Schema, options: ReadOptions) -> Any:
    return exposed_rows(rows, schema, options.note)


def _copies(validation: Any, train: Any, schema: Schema) -> np.ndarray:
    """For each validation row, whether it is a copy of a training row. Streams are not compared."""
    if type(validation) is not type(train) or not isinstance(train, ArrayRows):
        return np.zeros(validation.rows, bool)
    return are_copies_of(validation, train, is_table=schema.is_table)


def _without_training_rows(validation: Any, train: Any, schema: Schema, options: ReadOptions) -> StoredRows:
    """The user's validation rows, less those that are copies of training rows."""
    copies = _copies(validation, train, schema)
    if copies.all():
        raise DataError(
            "Every validation row is also a training row. Give others, or leave out --validation."
        )
    if not copies.any():
        return validation
    options.note(f"Left out {copies.sum():,} validation rows that are copies of training rows.")
    return validation.take(np.flatnonzero(~copies))


def _summary(schema: Schema, splits: dict[str, StoredRows], inferred: bool) -> list[str]:
    what = (
        f"{len(schema.class_names)} classes ({listed(schema.class_names, 5)})"
        if schema.class_names
        else "a number"
    )
    hint = " Pass --task to change that." if inferred and schema.columns else ""
    lines = [f"Task: {schema.task}; the target {schema.target!r} is {what}.{hint}"]
    for kind in ("number", "date", "category", "text"):
        if names := schema.named(kind):
            lines.append(f"Columns read as {kind}: {listed(names, 20)}.")
    return [*lines, "Rows: " + ", ".join(f"{split.rows:,} {role}" for role, split in splits.items()) + "."]


def _rare_classes(schema: Schema, pool: Rows) -> list[str]:
    if schema.task != "classification" or not isinstance(pool, ArrayRows):
        return []
    counts = np.bincount(pool.y, minlength=len(schema.class_names))
    if not (
        rare := [name for name, count in zip(schema.class_names, counts, strict=True) if count < _FEW_ROWS]
    ):
        return []
    return [
        f"These classes have fewer than {_FEW_ROWS} rows, so they may never be predicted, nor be in a "
        f"prediction set: {listed(rare, 10)}. Add rows, or merge them into others."
    ]


@progress("Reading the data")
def read_files(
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
    as_before: bool = False,
    without_roles: bool = False,
    **reading: Any,
) -> Dataset:
    """Reads, checks and splits the data. Arguments are the flags of the same names (docs/command.md).

    Args:
        wants: "image" or "text" if the model needs that kind of input.
        schema: That of a run to resume, in place of the one that the data suggests.
        as_before: To resume a run of version 0.1 or 0.2. The rows are then split as they stand, with no
            regard to copies, and the targets are float32, less any origin.
        without_roles: To resume a run from before groups and time, which also learned the rarest categories.
        **reading: further fields of `ReadOptions`.

    Raises:
        DataError: For anything in the data or the flags that would spoil training.
    """
    if task not in (None, "classification", "regression"):
        raise DataError(f"--task is classification or regression, not {task!r}.")
    split_column, _, held_values = (split_by or "").partition("=")
    if without_roles := without_roles or as_before:
        reading |= {"groups": "none", "time": "none"}
    options = ReadOptions(split_column=split_column, task=task, wants=wants, **reading)
    sources = _open(data or "digits", options, "train")
    if schema:
        schema = dataclasses.replace(schema, categories={})
    else:
        schema = _describe(sources, cast(Task | None, task), options, as_before)
    pool, splits = _with_subjects(_gather(sources, schema), sources, schema, options), {}
    is_latest = False
    if split_column:
        mask, is_latest = held_out_rows(sources, split_column, held_values, seed, options)
        labelled = np.concatenate([source.labels(schema).present for source in sources])
        pool, splits["shifted"] = _hold_out(pool, mask[labelled], schema)
        splits["shifted"] = _exposed(splits["shifted"], schema, options)
    pool = _exposed(pool, schema, options)
    if pool.rows < limits.MIN_ROWS:
        raise DataError(
            f"{sources[0].name} has {pool.rows} rows to learn from; {limits.MIN_ROWS} are the least."
        )

    flags: dict[Role, Names] = {"validation": validation, "test": test, "ood": ood}
    given = {
        role: _open(names, options, role) or [part for source in sources if (part := source.own_split(role))]
        for role, names in flags.items()
    }
    own = _split(pool, schema, [role for role in flags if not given[role]], seed, as_before, options)
    train = own["train"]
    if schema.named("category"):
        schema = learn_categories(
            schema, train.arrays()[0], options.note, fewest_rows=1 if without_roles else FEWEST_ROWS
        )
    read = {role: _gather(found, schema, labelled=role != "ood") for role, found in given.items() if found}
    read = {role: rows if role == "ood" else _exposed(rows, schema, options) for role, rows in read.items()}
    if "validation" in read and not as_before:
        read["validation"] = _without_training_rows(read["validation"], train, schema, options)
    if as_before and "validation" in own and _copies(own["validation"], train, schema).any():
        options.note(
            "This run keeps the split that an earlier version made, which validates on copies of training "
            "rows. Its models may be too sure: train them again with a new --out."
        )
    held_out = own | {str(role): rows for role, rows in read.items()}
    splits = {"train": train} | {str(role): held_out[role] for role in flags if role in held_out} | splits

    if as_before and schema.task == "regression":
        for rows in splits.values():
            rows.y = rows.y.astype(np.float32)  # type: ignore[attr-defined]
    is_latest &= not without_roles
    digest = hashlib.sha256(schema.identity() + b"with the latest rows" * is_latest)
    for name, split in splits.items():
        digest.update(name.encode() + split.digest())
    return Dataset(
        name=" + ".join(Path(source.name).name for source in sources),
        schema=schema,
        train=train,
        validation=splits["validation"],
        validation_is_given="validation" in read or as_before,
        test=splits["test"],
        test_is_given="test" in read,
        ood=splits.get("ood"),
        shifted=splits.get("shifted"),
        shifted_is_latest=is_latest,
        fingerprint=digest.hexdigest(),
        notes=(
            *_summary(schema, splits, task is None),
            *_rare_classes(schema, pool),
            *options.notes,
            *role_notes(schema, pool, options.roles, validation_is_given="validation" in read),
        ),
    )


def read_test_rows(dataset: Dataset, names: Names) -> Rows:
    """Further labelled test rows in the dataset's form, such as `cifar10_corrupted/fog_1`."""
    return _gather(_open(names, ReadOptions(), "test"), dataset.schema)
