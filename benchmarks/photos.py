"""Measures classifiers from few labels, of photos and of text: the NLL, and how well `is_ood` keeps its word.

Each is trained as the command trains it, and scored on rows that it was never given. The baseline holds out
a tenth of the labels to validate on and a fifth to test on, and flags by the nearest neighbours.
It needs the extras `hub` and `bert`.
"""

import argparse
import csv
import json
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from _results import DOCS, formatted, write_result
from PIL import Image

from bayesian_layers.data import Dataset
from bayesian_layers.evaluation import NearestNeighbors
from bayesian_layers.experiments.config import Settings
from bayesian_layers.experiments.running.loading import for_methods, read_dataset
from bayesian_layers.model import BayesianModel
from bayesian_layers.training.few_labels import has_few_labels, train_on_all
from bayesian_layers.training.flag import DEFAULT_RATE, attach_flag
from bayesian_layers.training.trainer import train

METHOD, MINILM = "temperature", "sentence-transformers/all-MiniLM-L6-v2"
KNOWN, FOREIGN, SIZE = 20, 300, (400, 300)
FORMATS = {"Draws": "d", "Accuracy": ".1%", "NLL": ".3f", "False alarms": ".1%", "Others flagged": ".0%"}


class Draw(NamedTuple):
    """The labels that a user has, in a file or a folder; new inputs of the same classes; and other inputs."""

    data: Path
    new: list[Any]
    classes: list[str]
    others: list[Any]


def jpeg(pixels: np.ndarray, path: Path) -> Path:
    Image.fromarray(pixels).resize(SIZE, Image.Resampling.BICUBIC).save(path, quality=95)
    return path


def write_photos(data: Path, scratch: Path) -> tuple[dict[str, list[Path]], list[Path]]:
    """Twenty of CIFAR-100's classes, and photos of fifty others. The score was chosen on the rest."""
    with np.load(data / "cifar100_test_5k.npz") as file:
        images, labels = file["image"], file["label"]
    order = np.random.default_rng(0).permutation(np.unique(labels))

    def files(rows: np.ndarray) -> list[Path]:
        return [jpeg(images[row], scratch / f"{row}.jpg") for row in rows]

    known = {str(label): files(np.flatnonzero(labels == label)) for label in order[:KNOWN]}
    return known, files(np.flatnonzero(np.isin(labels, order[-50:]))[:FOREIGN])


def photo_draws(photos: Any, scratch: Path, classes: int, each: int, count: int) -> Iterator[Draw]:
    known, others = photos
    for seed in range(count):
        random, draw = np.random.default_rng(seed), Draw(scratch / f"{classes}-{seed}", [], [], others)
        for name in random.permutation(list(known))[:classes]:
            (draw.data / name).mkdir(parents=True)
            files = [known[name][place] for place in random.permutation(len(known[name]))]
            for file in files[:each]:
                (draw.data / name / file.name).hardlink_to(file)
            draw.new.extend(files[each:])
            draw.classes.extend([name] * len(files[each:]))
        yield draw


def text_draws(data: Path, scratch: Path, count: int) -> Iterator[Draw]:
    """Ten of CLINC's intents. The score was chosen on other intents."""
    clinc = json.loads((data / "clinc150.json").read_text(encoding="utf-8"))
    intents = np.random.default_rng(0).permutation(sorted({intent for _, intent in clinc["train"]}))[:10]
    new = [row for row in clinc["val"] + clinc["test"] if row[1] in intents]
    for seed in range(count):
        random, rows = np.random.default_rng(seed), [["text", "intent"]]
        for intent in intents:
            rows += random.permutation([row for row in clinc["train"] if row[1] == intent])[:35].tolist()
        with (path := scratch / f"{seed}.csv").open("w", newline="", encoding="utf-8") as file:
            csv.writer(file).writerows(rows)
        yield Draw(
            path, [text for text, _ in new], [name for _, name in new], [t for t, _ in clinc["oos_test"]]
        )


def ours(dataset: Dataset, settings: Settings) -> BayesianModel:
    few = has_few_labels(METHOD, dataset, settings)
    trained = train_on_all(METHOD, dataset, settings)[0] if few else train(METHOD, dataset, settings)
    model = dataset.for_scoring(trained.model)
    attach_flag(model, dataset, None, own_score="confidence", few_labels=few)
    return model


def baseline(dataset: Dataset, settings: Settings) -> BayesianModel:
    model, held_out = dataset.for_scoring(train(METHOD, dataset, settings).model), dataset.validation
    rate = max(DEFAULT_RATE, 1 / (held_out.rows + 1))
    NearestNeighbors(model, dataset.train.inputs(64)).attach(held_out.inputs(64), false_alarm_rate=rate)
    return model


def measure(title: str, draws: Iterator[Draw], **flags: Any) -> dict[str, dict[str, float]]:
    found: dict[str, list[list[float]]] = {}
    for seed, draw in enumerate(draws):
        settings = Settings(
            data=[str(draw.data)], method=[METHOD], seed=seed, out=f"{draw.data}.run", **flags
        )
        dataset = for_methods(settings, read_dataset(settings))
        new, others = dataset.encode(draw.new), dataset.encode(draw.others)
        y = np.array([dataset.class_names.index(name) for name in draw.classes])
        ways = {title: ours} | ({f"{title}: baseline": baseline} if dataset.form == "features" else {})
        for name, make in ways.items():
            model = make(dataset, settings)
            answers, caught = model.predict(new), model.predict(others)["is_ood"].mean()
            right, nll = answers["mean"].argmax(1) == y, -np.log(answers["mean"][np.arange(len(y)), y])
            found.setdefault(name, []).append([right.mean(), nll.mean(), answers["is_ood"].mean(), caught])
            print(name, np.round(found[name][-1], 3), flush=True)
    return {
        name: dict(zip(FORMATS, [len(rows), *np.mean(rows, 0)], strict=True)) for name, rows in found.items()
    }


def main(data: Path, kind: str, out: Path) -> None:
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        if kind == "photos":
            photos = write_photos(data, scratch)
            few, more = photo_draws(photos, scratch, 5, 15, 10), photo_draws(photos, scratch, KNOWN, 30, 2)
            rows = measure("ResNet-18, 5 classes of 15", few, pretrained="timm/resnet18.a1_in1k")
            rows |= measure("DINOv2-small, 20 classes of 30", more, pretrained="facebook/dinov2-small")
        else:
            flags = {"pretrained": MINILM, "text_column": "text"}
            rows = measure("MiniLM, frozen", text_draws(data, scratch, 1), **flags)
            rows |= measure("MiniLM, fine-tuned", text_draws(data, scratch, 1), model="bert", **flags)
    write_result(kind, formatted("Labels", rows, FORMATS), data, kind, out=out)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a folder with cifar100_test_5k.npz and clinc150.json")
    parser.add_argument("kind", choices=("photos", "text"))
    parser.add_argument("--out", type=Path, default=DOCS, help="where results/ goes (default: docs)")
    main(**vars(parser.parse_args()))
