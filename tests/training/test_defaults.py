"""What is chosen for the user."""

import json
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from sklearn.linear_model import BayesianRidge

import bayesian_layers as bl
from bayesian_layers.data import Dataset, Schema, read_frame
from bayesian_layers.training import TrainingOptions
from bayesian_layers.training.defaults import basic_planner
from bayesian_layers.training.loop.optimizers import Schedule
from bayesian_layers.training.methods import METHODS
from bayesian_layers.training.probes import input_noise, regularization_strength
from bayesian_layers.training.trainer import plan_job
from bayesian_layers.training.workspace import Workspace


def plan_for(rows, method="deterministic", **options):
    rows = SimpleNamespace(rows=rows)
    dataset = Dataset(schema=Schema("numeric", (1,), class_names=("a", "b")), train=rows, validation=rows)
    return basic_planner(method, dataset, TrainingOptions(**options)).plan


@given(st.integers(2, 10**8))
def test_any_number_of_rows_gets_enough_steps_and_few_checkpoints(rows):
    plan = plan_for(rows)
    steps_per_pass = rows // plan.batch_size
    assert 2000 <= plan.steps < 50_000 + plan.steps_per_epoch
    assert plan.epochs <= 20
    assert plan.steps_per_epoch % steps_per_pass == 0


def test_epochs_that_the_user_gives_are_single_passes():
    plan = plan_for(95, epochs=3, batch_size=10)
    assert (plan.epochs, plan.steps_per_epoch, plan.batch_size) == (3, 9, 10)


@pytest.mark.parametrize(
    ("method", "batch_size", "peak", "epochs", "milestones"),
    [
        ("deterministic", 512, 0.4, 200, (60, 120, 160)),
        ("mc-dropout", 512, 0.2, 200, (60, 120, 160)),
        ("batch-ensemble", 128, 0.1, 250, (100, 200, 225)),
        ("rank1", 128, 0.1, 250, (100, 200, 225)),
        ("mfvi", 512, 0.4, 250, (75, 150, 200)),
        ("sngp", 256, 0.16, 250, (75, 150, 200)),
    ],
)
def test_cifar_schedules_are_the_published_ones(method, batch_size, peak, epochs, milestones):
    plan = plan_for(50_000, method, model="wrn-28-10", recipe="cifar")
    steps, rate = 50_000 // batch_size, Schedule(plan)
    assert (plan.batch_size, plan.epochs) == (batch_size, epochs)
    assert float(rate(steps // 2)) == pytest.approx(peak / 2, rel=0.03)
    for passed, epoch in enumerate(milestones):
        assert float(rate(epoch * steps - 1)) == pytest.approx(peak * 0.2**passed)
        assert float(rate(epoch * steps)) == pytest.approx(peak * 0.2 ** (passed + 1))


def table(x, y):
    if y.dtype.kind == "i":
        return read_frame(x, y, class_names=[str(label) for label in range(y.max() + 1)])
    return read_frame(x, y[:, None])


@pytest.fixture(scope="module")
def clusters():
    labels = np.arange(100) % 2
    return table(np.random.default_rng(0).normal(size=(100, 3)) + 8 * labels[:, None], labels)


@pytest.mark.parametrize("method", METHODS.names())
def test_every_method_gets_the_same_help_keeps_the_users_choices_and_gives_reasons(method, clusters):
    options = TrainingOptions(epochs=3, batch_size=7, learning_rate=0.123)
    plain, _ = plan_job("deterministic", clusters, options, Workspace())
    job, choices = plan_job(method, clusters, options, Workspace())
    assert min(plain.plan.input_noise) > 0
    assert job.plan.input_noise == pytest.approx(plain.plan.input_noise, rel=0.2)  # `auto` has more rows.
    assert (job.plan.epochs, job.plan.batch_size, job.plan.learning_rate) == (3, 7, 0.123)
    names = [name for choice in choices for name in choice.values]
    assert len(names) == len(set(names)) and not {"epochs", "batch_size", "learning_rate"} & set(names)
    for choice in choices:
        assert json.loads(json.dumps(choice.as_json()))["reason"].endswith(".")
        for name, value in choice.values.items():
            assert value is job.plan.own.get(name, getattr(job.plan, name, None))


def test_an_epoch_is_judged_more_loosely_where_the_validation_rows_hold_few_mistakes(clusters):
    noise = table(np.random.default_rng(0).normal(size=(100, 3)), np.arange(100) % 2)
    clear, noisy = (
        plan_job("deterministic", t, TrainingOptions(), Workspace())[0] for t in (clusters, noise)
    )
    assert clear.plan.tolerance == 1
    assert noisy.plan.tolerance == pytest.approx(noise.validation.rows**-0.5, rel=0.2)


def test_a_table_needs_regularising_unless_its_signal_is_clear_and_curved():
    x, noise = np.split(np.random.default_rng(0).normal(size=(120, 3)), [2], 1)
    line, noise = x[:, 0], noise[:, 0]
    for y in 1000 + 50 * (line + 0.3 * noise), noise, 1 * (noise > 0), np.zeros(120):
        assert regularization_strength(table(x, y)) > 0.8
    for y in line**2 + 0.1 * noise, np.digitize(line, [-0.7, 0, 0.7]):
        assert regularization_strength(table(x, y)) < 0.25
    assert regularization_strength(table(x[:10], noise[:10])) is None


def test_a_network_on_a_small_noisy_table_is_as_good_as_bayesian_ridge():
    random = np.random.default_rng(0)
    x = np.float32(random.normal(size=(2350, 10)))
    y = x @ random.normal(size=10) / 3 + 0.5 * random.normal(size=len(x))
    network = bl.estimators.BayesianRegressor("deterministic", random_state=0).fit(x[:350], y[:350])
    ours, ridge = (
        -stats.norm.logpdf(y[350:], *fitted.predict(x[350:], return_std=True)).mean()
        for fitted in (network, BayesianRidge().fit(x[:350], y[:350]))
    )
    assert ours < ridge + 0.1


def test_input_noise_follows_each_columns_units_and_vanishes_where_classes_overlap():
    random, labels = np.random.default_rng(0), np.arange(200) % 2
    x = (random.normal(size=(200, 3)) + 8 * labels[:, None]) * [1, 100, 0]
    dataset = table(x, labels)
    dataset.train.x[0, 0] = np.nan
    small, large, constant = input_noise(dataset)
    assert 0.2 < small < 8 / 4 and large == pytest.approx(100 * small, rel=0.1) and constant == 0
    assert max(input_noise(table(x, random.permutation(labels)))[:1], default=0) < 0.01 * small
    assert input_noise(table(x, x[:, 0])) == ()


def test_tabm_gets_few_bins_where_a_class_has_few_rows():
    x = np.random.default_rng(0).normal(size=(4000, 2))
    datasets = (read_frame(x, np.int32(x[:, 0] > cut), class_names="ab") for cut in (0, 2))
    even, rare = (
        plan_job("tabm", one, TrainingOptions(), Workspace())[0].plan.own["bins"] for one in datasets
    )
    assert even > 10 and rare == 1
