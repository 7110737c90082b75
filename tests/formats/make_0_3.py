"""Made the files in `0.3/`, one for each kind of saved thing that version 0.3 added.

`python -m tests.formats.make_0_3 FOLDER` writes into a new folder.
"""

import sys
from pathlib import Path

import numpy as np

import bayesian_layers as bl
from tests.formats.make_0_2 import CLASSES, X, small


def distance_scaling():
    model = small("deterministic")
    labels = model.predict(X)["mean"].argmax(1)
    bl.calibration.fit_temperature(model, X, labels)
    bl.calibration.fit_distance_scaling(model, X, labels, training_data=X)
    return model, np.concatenate([X[:4], 9 * X[:4]])


def label_shift_and_flags():
    model = small()
    bl.calibration.fit_label_shift(model, X[X[:, 0] > 0], reference=(X, CLASSES))
    bl.evaluation.NearestNeighbors(model, X[:30]).attach(X[30:])
    model.attach(bl.decisions.Deferral.fit(model.predictive(X), budget=0.3))
    return model, X[:8]


if __name__ == "__main__":
    (folder := Path(sys.argv[1])).mkdir()
    for make in distance_scaling, label_shift_and_flags:
        (model, x), name = make(), make.__name__.replace("_", "-")
        model.save(folder / f"{name}.keras")
        np.savez(folder / f"{name}.npz", x, **model.predict(x))
