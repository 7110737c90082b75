"""Runs the command of the guide to photos on a small folder and on a large one, with nothing cached.

It needs the extra `hub`, and Linux, whose peak memory is in KiB.
"""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from _results import DOCS, markdown, run, write_result
from PIL import Image

CLASSES, PHOTOS, FOREIGN, LARGE = 20, 30, 100, 20_000
SIZE = (400, 300)


def write(folder: Path, images: np.ndarray, labels: np.ndarray, copies: int = 1) -> Path:
    for number, (pixels, label) in enumerate(zip(images, labels, strict=True)):
        first = folder / str(label) / f"{number}.jpg"
        first.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).resize(SIZE, Image.Resampling.BICUBIC).save(first, quality=95)
        for copy in range(1, copies):
            first.with_stem(f"{number}-{copy}").hardlink_to(first)
    return folder


def train_on(data: Path, *flags: str) -> tuple[dict, float, float]:
    """The scores, the CPU minutes and the peak memory in GB."""
    out = data.with_suffix(".run")
    line = [sys.executable, "-m", "bayesian_layers", "run", "--data", str(data), "--out", str(out), *flags]
    line += ["--pretrained", "facebook/dinov2-small", "--method", "temperature"]
    process = subprocess.Popen(line, env=os.environ | {"KERAS_HOME": str(data.parent / "keras")})
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit("The run failed.")
    scores = json.loads((out / "temperature" / "scores.json").read_text(encoding="utf-8"))
    return scores, (usage.ru_utime + usage.ru_stime) / 60, usage.ru_maxrss * 1024 / 1e9


def main(data: Path, out: Path = DOCS) -> None:
    with np.load(data) as file:
        images, labels = file["image"], file["label"]
    known = np.random.default_rng(0).permutation(np.unique(labels))[:CLASSES]
    rows = np.concatenate([np.flatnonzero(labels == label)[:PHOTOS] for label in known])
    others = np.flatnonzero(~np.isin(labels, known))[:FOREIGN]
    with tempfile.TemporaryDirectory() as scratch:
        foreign = write(Path(scratch, "foreign"), images[others], labels[others])
        scores, minutes, memory = train_on(
            write(Path(scratch, "few"), images[rows], labels[rows]), "--ood", str(foreign)
        )
        some = rows[:: len(rows) // 100]
        _, _, large_memory = train_on(
            write(Path(scratch, "many"), images[some], labels[some], LARGE // len(some))
        )
    test, flagged = scores["test"], scores["flagged"]
    figures = {
        "Accuracy": f"{test['accuracy']:.1%}",
        "NLL": f"{test['nll']:.2f}",
        "ECE": f"{test['ece']:.3f}",
        "Foreign photos flagged": f"{flagged['ood']:.0%}",
        "Test photos flagged": f"{flagged['test']:.0%}",
        "CPU min": f"{minutes:.1f}",
        "Peak memory": f"{memory:.1f} GB",
        f"With {LARGE:,} files": f"{large_memory:.1f} GB",
    }
    write_result("photos", markdown(figures, [list(figures.values())]), data, out=out)


if __name__ == "__main__":
    run(main, "an .npz of CIFAR-100 images, with the arrays `image` and `label`")
