import json

import keras
import pytest

from bayesian_layers.monitoring import Monitor
from tests.formats.make_monitor import FOLDER, rows


def test_a_stored_monitor_goes_on_as_it_would_have():
    monitor = Monitor.load(FOLDER / "monitor.npz", keras.models.load_model(FOLDER / "model.keras"))
    checks = [monitor.update(*rows(20, 1, shift=0.7)) for _ in range(10)]
    expected = json.loads((FOLDER / "expected.json").read_text())
    assert [check.columns for check in checks] == expected["columns"]
    assert checks[-1].estimated == pytest.approx(expected["estimated"])
