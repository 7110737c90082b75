"""Wrote `monitor/`. Never run it again for the same format: the files are what later versions must open."""

import json
from pathlib import Path

import keras
import numpy as np

import bayesian_layers as bl

FOLDER = Path(__file__).with_name("monitor")


def rows(count, seed, shift=0.0):
    x = np.sin(np.arange(count * 2).reshape(count, 2) * (1.7 + seed)).astype(np.float32)
    return x + np.float32([0, shift]), (x[:, 0] + 0.5 * np.cos(np.arange(count)) > 0).astype(int)


if __name__ == "__main__":
    FOLDER.mkdir()
    dense = keras.layers.Dense(2, use_bias=False)
    model = bl.BayesianModel(keras.Sequential([keras.Input((2,)), dense]), "categorical")
    dense.set_weights([np.float32([[0, 4], [0, 0]])])
    model.save(FOLDER / "model.keras")
    monitor = bl.monitoring.Monitor(model, *rows(500, 0))
    monitor.update(*rows(20, 1, shift=0.7))
    monitor.save(FOLDER / "monitor.npz")
    checks = [monitor.update(*rows(20, 1, shift=0.7)) for _ in range(10)]
    expected = {"columns": [check.columns for check in checks], "estimated": checks[-1].estimated}
    (FOLDER / "expected.json").write_text(json.dumps(expected) + "\n")
