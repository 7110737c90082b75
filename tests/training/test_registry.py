"""Users can add methods to the command."""

import pytest

from bayesian_layers.experiments.cli import main
from bayesian_layers.training import methods


@pytest.fixture
def restored(monkeypatch):
    """Forgets what a test registers. The built-in entries are loaded first, since they load only once."""
    registry = methods.METHODS
    monkeypatch.setattr(registry, "_entries", {name: registry.get(name) for name in registry.names()})


def test_a_users_method_is_listed_and_run_by_the_command(restored, images, tmp_path, capsys):
    @methods.METHODS.register("counting")
    def counting(job):
        raise SystemExit(f"{job.method} got {job.dataset.train.rows} rows")

    with pytest.raises(SystemExit):
        main(["run", "--help"])
    assert "counting," in capsys.readouterr().out
    with pytest.raises(SystemExit, match="counting got 70 rows"):
        main(["run", "--data", images, "--method", "counting", "--out", str(tmp_path)])
