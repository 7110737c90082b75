"""People's votes on the test rows, as CIFAR-10H has them (Peterson et al., 2019)."""

from pathlib import Path

import numpy as np

from bayesian_layers.data.dataset import Dataset
from bayesian_layers.data.errors import DataError, listed
from bayesian_layers.data.files.archives import open_npz


def read_votes(path: str, dataset: Dataset) -> np.ndarray:
    """`counts`, `[test rows, classes]`, from an `.npz`. Its order is checked against the test labels."""
    if dataset.task != "classification" or dataset.kind == "text":
        raise DataError("--label-counts is for classes of images or of a table's rows. Leave it out.")
    with open_npz(Path(path)) as file:
        if (counts := file.read(["counts"]).get("counts")) is None:
            raise DataError(f"Expected {path} to have an array 'counts'. It has {listed(file.names)}.")
    if counts.shape != (shape := (dataset.test.rows, dataset.num_outputs)):
        raise DataError(f"{path}: expected counts of shape {shape}, for the test rows; got {counts.shape}.")
    if (agreed := np.mean(counts.argmax(1) == dataset.test.arrays()[1])) < 0.5:
        raise DataError(
            f"{path}: the most voted class is the label of only {agreed:.0%} of the test rows, so they are "
            "in different orders. Give --test a file in the order of the counts."
        )
    return counts
