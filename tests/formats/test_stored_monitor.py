import json

import keras
import numpy as np
import pytest

from bayesian_layers.monitoring import Monitor
from bayesian_layers.monitoring.monitor import _SAVED
from tests.formats.make_0_3 import MONITORS, checks_of
from tests.formats.make_monitor import FOLDER, rows

OF_0_3 = FOLDER.with_name("0.3")


def test_a_stored_monitor_goes_on_as_it_would_have():
    monitor = Monitor.load(FOLDER / "monitor.npz", keras.models.load_model(FOLDER / "model.keras"))
    checks = [monitor.update(*rows(20, 1, shift=0.7)) for _ in range(10)]
    expected = json.loads((FOLDER / "expected.json").read_text())
    assert [check.columns for check in checks] == expected["columns"]
    assert checks[-1].estimated == pytest.approx(expected["estimated"])


@pytest.mark.parametrize("kind", MONITORS)
def test_a_stored_monitor_of_a_later_kind_finds_what_it_did(kind):
    found, expected = checks_of(OF_0_3, kind), json.loads((OF_0_3 / f"{kind}-checks.json").read_text())
    assert found.pop("figures") == pytest.approx(expected.pop("figures"), rel=1e-3)
    assert found == expected and found["alarms"]


def test_every_part_of_a_monitor_is_in_a_stored_one():
    files = [FOLDER / "monitor.npz", *(OF_0_3 / monitor for monitor, _ in MONITORS.values())]
    stored = "".join(np.load(path)["monitor"].tobytes().decode() for path in files)
    assert [kind for kind in _SAVED if f'"class": "{kind.__name__}"' not in stored] == []
