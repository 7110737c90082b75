"""The names that are read from the source are those that importing it registers, and users can add more."""

import importlib
import pkgutil

import keras
import pytest

import bayesian_layers as bl
from bayesian_layers._registry import FACTORIES, KERNELS, LIKELIHOODS, POSTERIORS, PRIORS, Registry
from bayesian_layers.training.methods import METHODS

REGISTRIES = [FACTORIES, KERNELS, LIKELIHOODS, POSTERIORS, PRIORS, METHODS]


@pytest.mark.parametrize("registry", REGISTRIES, ids=lambda registry: registry.package)
def test_every_name_is_known_before_its_module_is_imported(registry):
    for module in pkgutil.iter_modules(importlib.import_module(registry.package).__path__):
        importlib.import_module(f"{registry.package}.{module.name}")
    assert Registry(registry.kind, registry.package).names() == sorted(registry._entries)


@pytest.mark.parametrize("for_classes", [True, False])
def test_likelihoods_for_classes_are_told_from_those_for_numbers(for_classes):
    expected = [
        name for name in LIKELIHOODS.names() if LIKELIHOODS.get(name).is_classification == for_classes
    ]
    assert LIKELIHOODS.names(for_classes=for_classes) == expected


def test_a_users_factory_builds_networks_by_name(monkeypatch):
    monkeypatch.setattr(FACTORIES, "_entries", {name: FACTORIES.get(name) for name in FACTORIES.names()})

    @FACTORIES.register("unbiased")
    class Unbiased(bl.models.LayerFactory):
        def dense(self, units, **kwargs):
            return keras.layers.Dense(units, use_bias=False, **kwargs)

    assert bl.models.mlp((3,), 2, hidden_units=[5], method="unbiased").count_params() == 3 * 5 + 5 * 2
    with pytest.raises(ValueError, match="'rank1' is already registered"):
        FACTORIES.register("rank1")(Unbiased)
    with pytest.raises(ValueError, match=r"one of the methods batch-ensemble, .*unbiased; got 'rank2'"):
        bl.models.layer_factory("rank2")
