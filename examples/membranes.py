"""Segment cell membranes with a U-Net, and see whether its uncertainty points at the wrong pixels.

The data is the training stack of the ISBI 2012 challenge (Cardona et al., 2010; Arganda-Carreras et al.,
2015) as a `.npz` file: `image` is uint8 `[30, height, width, 1]`; `mask` is 1 on a membrane and 0 elsewhere.
"""

from pathlib import Path
from typing import NamedTuple

import keras
import numpy as np
from _comparison import save
from _results import DOCS, formatted, run, write_result
from matplotlib.figure import Figure

import bayesian_layers as bl

UNLABELLED = 255
CROP, BATCH, STEPS = 64, 8, 800
METHOD = "mc-dropout"


class Slices(NamedTuple):
    """Images `[slices, height, width, 1]` from 0 to 1, and labels `[slices, height, width]`."""

    images: np.ndarray
    labels: np.ndarray


def load(path: Path | str) -> tuple[Slices, Slices, Slices]:
    """Training, validation and test slices. Neighbours look alike, so each part is one block of the stack."""
    with np.load(path) as data:
        images, masks = data["image"], data["mask"]
    if images.ndim != 4 or len(images) != 30 or masks.size != images.size:
        raise ValueError(f"Expected 30 grey slices and their masks; got {images.shape} and {masks.shape}.")
    images, labels = (images / 255).astype("float32"), masks.reshape(images.shape[:3]).astype("int32")
    return tuple(Slices(images[part], labels[part]) for part in (np.s_[:20], np.s_[20:24], np.s_[24:]))


def with_few_labels(slices: Slices, share: float, seed: int) -> Slices:
    """Keeps the labels of a random `share` of the pixels."""
    kept = np.random.default_rng(seed).random(slices.labels.shape) < share
    return slices._replace(labels=np.where(kept, slices.labels, UNLABELLED))


def random_crops(slices: Slices, count: int, seed: int) -> Slices:
    """Squares from anywhere in the slices, turned and mirrored at random."""
    generator, crops = np.random.default_rng(seed), []
    for _ in range(count):
        index, top, left = generator.integers(np.subtract(slices.labels.shape, [0, CROP - 1, CROP - 1]))
        turns, direction = generator.integers(4), generator.choice([-1, 1])
        squares = (part[index, top : top + CROP, left : left + CROP] for part in slices)
        crops.append([np.rot90(square, turns)[::direction] for square in squares])
    return Slices(*map(np.stack, zip(*crops, strict=True)))


def train(slices: Slices, method: str = METHOD, steps: int = STEPS, seed: int = 0) -> bl.BayesianModel:
    """Trains on small crops. The network has no fixed size, so it then predicts whole slices."""
    keras.utils.set_random_seed(seed)
    network = bl.models.unet((None, None, 1), 2, filters=(16, 32, 64), method=method)
    model = bl.BayesianModel(network, bl.likelihoods.Categorical(ignore_class=UNLABELLED), samples=8)
    # The crops overlap, so N is the number of them that the slices would hold side by side.
    bl.set_num_examples(model, slices.labels.size // CROP**2)
    schedule = keras.optimizers.schedules.CosineDecay(0.01, steps)
    model.compile(keras.optimizers.Adam(schedule), split_batch=True, jit_compile=False)
    model.fit(*random_crops(slices, steps * BATCH, seed), batch_size=BATCH, verbose=0)
    return model


def score(predictions: dict[str, np.ndarray], labels: np.ndarray) -> dict[str, float]:
    """Figures over all pixels. The AUROC is that of the entropy, as a detector of wrong pixels."""
    probabilities, entropy = predictions["mean"].reshape(-1, 2), predictions["entropy"].ravel()
    labels = labels.ravel()
    wrong = probabilities.argmax(1) != labels
    return {
        "accuracy": 1 - wrong.mean(),
        "NLL": float(bl.metrics.NegativeLogLikelihood()(labels, probabilities)),
        "ECE": float(bl.metrics.ExpectedCalibrationError()(labels, probabilities)),
        "AUROC": bl.metrics.ood_detection(entropy[~wrong], entropy[wrong])["auroc"],
    }


def picture(slices: Slices, predictions: dict[str, np.ndarray]) -> Figure:
    """A corner of the first slice."""
    corner = np.s_[0, :128, :128]
    membrane, labels = predictions["mean"][corner][..., 1], slices.labels[corner]
    panels = {
        "Image": (slices.images[corner][..., 0], "gray"),
        "Label": (labels, "gray_r"),
        "Probability of membrane": (membrane, "gray_r"),
        "Entropy": (predictions["entropy"][corner], "gray_r"),
        "Wrong pixels": ((membrane > 0.5) != labels, "gray_r"),
    }
    figure = Figure(figsize=(9, 2.05), layout="constrained")
    for axis, (title, (values, colours)) in zip(figure.subplots(1, len(panels)), panels.items(), strict=True):
        axis.imshow(values, cmap=colours, interpolation="nearest")
        axis.set_title(title, fontsize=9)
        axis.set(xticks=[], yticks=[])
    return figure


def main(data: Path, steps: int = STEPS, seed: int = 0, out: Path = DOCS) -> dict[str, dict[str, float]]:
    training, validation, test = load(data)
    runs = {
        "plain": ("deterministic", 1.0),
        METHOD: (METHOD, 1.0),
        f"{METHOD}, a tenth of the labels": (METHOD, 0.1),
    }
    table, tempered = {}, {}
    for name, (method, share) in runs.items():
        model = train(with_few_labels(training, share, seed), method, steps, seed)
        table[name] = score(model.predict(test.images, batch_size=2, verbose=0), test.labels)
        bl.calibration.fit_temperature(model, *with_few_labels(validation, share, seed + 1), batch_size=2)
        tempered[name] = model.predict(test.images, batch_size=2, verbose=0)
        table[f"{name}, with a temperature"] = score(tempered[name], test.labels)
    formats = {"accuracy": ".3f", "NLL": ".3f", "ECE": ".4f", "AUROC": ".3f"}
    write_result("membranes", formatted("U-Net", table, formats), data, out=out)
    save(picture(test, tempered[METHOD]), out / "images/membranes.png")
    return table


if __name__ == "__main__":
    run(main, "the .npz file")
