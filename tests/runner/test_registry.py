"""The tables of methods agree with the modules that define them, and users can add to them."""

import importlib
import pkgutil
import runpy

import keras
import pytest

from bayesian_layers import models
from bayesian_layers.experiments.cli import main
from bayesian_layers.models import factory
from bayesian_layers.recipes import methods


@pytest.mark.filterwarnings("ignore:.*found in sys.modules")
@pytest.mark.parametrize("registry", [methods.RECIPES, factory.FACTORIES], ids=["recipes", "factories"])
def test_each_module_registers_exactly_the_names_declared_for_it(registry, monkeypatch):
    modules = [
        found.name for found in pkgutil.iter_modules(importlib.import_module(registry.package).__path__)
    ]
    for module in modules:
        importlib.import_module(f"{registry.package}.{module}")
    registered = {}
    monkeypatch.setattr(registry, "add", lambda name, _: registered.setdefault(module, set()).add(name))
    for module in modules:
        runpy.run_module(f"{registry.package}.{module}")
    assert registered == {module: set(names) for module, names in registry.declared.items()}


@pytest.fixture
def restored(monkeypatch):
    """Forgets what a test registers. The built-in entries are loaded first, since they load only once."""
    for registry in methods.RECIPES, factory.FACTORIES:
        monkeypatch.setattr(registry, "_entries", {name: registry.get(name) for name in registry.names()})


def test_a_users_factory_builds_networks_by_name(restored):
    @factory.register("unbiased")
    class Unbiased(models.LayerFactory):
        def dense(self, units, **kwargs):
            return keras.layers.Dense(units, use_bias=False, **kwargs)

    assert models.mlp((3,), 2, hidden_units=[5], method="unbiased").count_params() == 3 * 5 + 5 * 2
    with pytest.raises(ValueError, match="'rank1' is already registered"):
        factory.register("rank1")(Unbiased)


def test_a_users_recipe_is_listed_and_run_by_the_command(restored, images, tmp_path, capsys):
    @methods.register("counting")
    def counting(job):
        raise SystemExit(f"{job.method} got {job.problem.train.rows} rows")

    with pytest.raises(SystemExit):
        main(["run", "--help"])
    assert "counting," in capsys.readouterr().out
    with pytest.raises(SystemExit, match="counting got 70 rows"):
        main(["run", "--data", images, "--method", "counting", "--out", str(tmp_path)])
