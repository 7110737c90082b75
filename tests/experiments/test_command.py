import json
import shutil
import signal
import subprocess
import sys
from unittest import mock

import keras
import numpy as np
import pytest
import tensorflow as tf

from bayesian_layers.data import read_files
from bayesian_layers.experiments.cli import main
from bayesian_layers.experiments.config import RunError, Settings
from bayesian_layers.experiments.running import folder
from bayesian_layers.experiments.running.run import run
from bayesian_layers.training.job import Job
from bayesian_layers.training.methods import METHODS
from bayesian_layers.variational import WeightDiversity
from tests.experiments.processes import die_during_the_third_save

METHOD = "rank1-cauchy"  # It draws noise and anneals its KL, so a resumed run has both to restore.
RUN = ["run", "--data", "digits", "--method", METHOD, "--epochs", "4", "--samples", "4"]


@pytest.fixture(autouse=True)
def errors_as_messages(monkeypatch):
    monkeypatch.delenv("BAYESIAN_LAYERS_DEBUG", raising=False)


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    out = tmp_path_factory.mktemp("unbroken")
    assert main([*RUN, "--tensorboard", "--out", str(out)]) == 0
    return out


def test_help_lists_the_methods_without_tensorflow():
    command = [sys.executable, "-X", "importtime", "-m", "bayesian_layers", "run", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "deterministic, " in " ".join(done.stdout.split())
    assert not {"tensorflow", "keras", "numpy"} & set(done.stderr.split())


def test_the_results_are_those_of_the_exported_model(unbroken):
    x, y = read_files().test.arrays()
    served = tf.saved_model.load(unbroken / METHOD / "serving/1").signatures["serving_default"](
        tf.constant(x)
    )
    results = json.loads((unbroken / "results.json").read_text())
    scores, mean = results["methods"][METHOD]["test"], served["mean"].numpy()
    assert results["format"] == 1
    assert scores["accuracy"] == pytest.approx(np.mean(mean.argmax(-1) == y))
    assert scores["nll"] == pytest.approx(-np.log(mean[np.arange(len(y)), y]).mean(), rel=1e-4)
    assert scores["accuracy"] > 0.9
    choices = results["methods"][METHOD]["training"]["choices"]
    chosen = {name for choice in choices for name in choice["values"]}
    assert {
        "learning_rate",
        "weight_decay",
        "input_noise",
        "kl_annealing",
    } <= chosen and "epochs" not in chosen
    assert all(choice["reason"].endswith(".") for choice in choices)
    assert METHOD in (unbroken / "report.html").read_text()
    assert list((unbroken / METHOD / "tensorboard").glob("**/events.*"))


def test_a_run_killed_during_a_save_ends_with_the_unbroken_weights(
    unbroken, tmp_path, start, saved_weights, capsys
):
    arguments = [*RUN, "--out", str(tmp_path)]
    status, output = start(arguments, prepare=die_during_the_third_save).wait()
    assert status == -signal.SIGKILL, output
    assert list(tmp_path.glob("**/.partial-*"))
    run(Settings(method=[METHOD], epochs=4, samples=4, out=str(tmp_path)), scores_only=True)
    assert "resumes after epoch 2" in capsys.readouterr().out
    np.testing.assert_equal(saved_weights(tmp_path / METHOD), saved_weights(unbroken / METHOD))
    assert not list(tmp_path.glob("**/.partial-*"))


def test_a_finished_method_is_left_alone_and_others_can_join_it(unbroken, tmp_path, capsys):
    out = shutil.copytree(unbroken, tmp_path / "copy")
    written = (out / METHOD / "model.keras").stat().st_mtime_ns
    assert main([*RUN, "--method", f"deterministic,{METHOD}", "--out", str(out)]) == 0
    lines = [line for line in capsys.readouterr().out.splitlines() if "trained" in line or "epoch" in line]
    assert [line.split(" in ")[0] for line in lines] == [
        "deterministic  trained",
        f"{METHOD}  is already trained",
    ]
    assert (out / METHOD / "model.keras").stat().st_mtime_ns == written
    assert list(json.loads((out / "results.json").read_text())["methods"]) == ["deterministic", METHOD]


def test_other_settings_or_data_are_refused(unbroken, capsys):
    before = (unbroken / "results.json").read_bytes()
    for change, message in (
        (["--epochs", "5"], "--epochs was 4, now 5"),
        (["--test", "digits"], "data differs"),
    ):
        assert main([*RUN, *change, "--out", str(unbroken)]) == 1
        assert message in capsys.readouterr().err
    assert (unbroken / "results.json").read_bytes() == before


@pytest.mark.parametrize("flag", [{"conformal": 0.9}, {"likelihood": "poisson"}, {"false_alarm_rate": 0.1}])
def test_a_run_is_not_resumed_without_one_of_its_flags(tmp_path, flag):
    for _ in range(2):
        with folder.claimed(Settings(out=str(tmp_path), **flag), "a"):
            pass
    with pytest.raises(RunError, match="now unset"), folder.claimed(Settings(out=str(tmp_path)), "a"):
        pass


def test_a_folder_with_other_files_or_a_live_run_is_refused(tmp_path):
    settings = Settings(out=str(tmp_path))
    (tmp_path / "report.html").write_text("mine")
    with pytest.raises(RunError, match="not part of a run"), folder.claimed(settings, "a"):
        pass
    (tmp_path / "report.html").unlink()
    with (
        folder.claimed(settings, "a"),
        pytest.raises(RunError, match="Another run"),
        folder.claimed(settings, "a"),
    ):
        pass


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--method", "rank2"], "got 'rank2'"),
        (["--model", "wrn-11-1"], "depth of 10, 16"),
        (["--extra-scores", "energy"], "got energy"),
        (["--heteroscedastic", "--likelihood", "poisson"], "is a likelihood itself"),
        (["--recipe", "cifar"], "for Wide-ResNets"),
        (["--diversity", "weights"], "is for batch-ensemble"),
        (["--diversity-weight", "0.5"], "needs --diversity"),
        (["--export", "onnx"], "bayesian-layers[onnx]"),
        (["--replicas", "2"], "needs --strategy mirrored"),
        (["--strategy", "multi-worker"], "expects TF_CONFIG"),
        (["--strategy", "mirrored", "--batch-size", "1"], "multiple of 2"),
    ],
)
def test_bad_flags_get_one_line_and_write_nothing(flags, message, tmp_path, capsys, monkeypatch):
    monkeypatch.delenv("TF_CONFIG", raising=False)
    monkeypatch.setitem(sys.modules, "bayesian_layers.export.onnx", None)  # As without that extra.
    assert main(["run", *flags, "--out", str(tmp_path / "out")]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line
    assert not (tmp_path / "out").exists()


class Counter(keras.callbacks.Callback):
    """Counts steps, as a sampler counts its samples, and does `act(model)` as one epoch begins."""

    def __init__(self, epoch=None, act=None):
        super().__init__()
        self.steps, self.epoch, self.act = 0, epoch, act

    def on_epoch_begin(self, epoch, logs=None):
        if epoch == self.epoch:
            self.act(self.model)

    def on_train_batch_end(self, batch, logs=None):
        self.steps += 1

    def get_state(self):
        return {"steps": np.array(self.steps)}

    def set_state(self, state):
        self.steps = int(state["steps"])


def test_a_non_finite_loss_stops_the_run_and_it_resumes_from_the_last_good_checkpoint(make_job):
    def poison(model):
        model.trainable_weights[-1].assign(model.trainable_weights[-1] * np.nan)

    job = make_job("deterministic", epochs=4)
    with pytest.raises(ValueError, match=r"loss is not finite .* in epoch 3.*epoch 2 is kept"):
        job.fit(job.wrap(job.network()), callbacks=[Counter(2, poison)])
    with np.load(job.workspace.path / "checkpoints/fit0.npz") as saved:
        assert saved["epochs_done"] == 2
        assert all(np.isfinite(saved[name]).all() for name in saved)

    job, counter = make_job("deterministic", epochs=4), Counter()
    model = job.fit(job.wrap(job.network()), callbacks=[counter])
    assert model.history.epoch == [2, 3]
    assert counter.steps == 4 * job.plan.steps_per_epoch  # Half of them come from the checkpoint.


def test_each_ensemble_member_has_its_own_start_and_data_order(make_job):
    job = make_job("ensemble")
    with mock.patch.object(Job, "fit", autospec=True, side_effect=lambda job, model: model) as fit:
        members = METHODS.get("ensemble").train(job).network.members
    assert len({member.get_weights()[0].tobytes() for member in members}) == 4
    assert len({call.args[0].seed for call in fit.call_args_list}) == 4


def test_the_flags_for_the_kl_and_the_members_reach_the_model_and_the_kl_anneals(make_job):
    model = METHODS.get("mfvi").train(make_job("mfvi", epochs=5, kl_weight=0.1, split_batch=True))
    assert model.network.get_layer("head").get_config()["kl_weight"] == 0.1
    assert model._objective.options.split_batch
    logs = model.history.history
    weights = (np.array(logs["loss"]) - logs["nll"]) / logs["kl"]
    np.testing.assert_allclose(weights[[0, -1]], [0.1 * 2.5 / 16, 0.1], rtol=0.02)  # Four steps an epoch.


def test_the_diversity_weight_scales_the_penalty(make_job):
    def train(**flags):
        job = make_job("batch-ensemble", epochs=1, learning_rate=1e-9, diversity="weights", **flags)
        return METHODS.get("batch-ensemble").train(job)

    logs = train(diversity_weight=2.0).history.history
    cosine = (logs["loss"][0] - logs["nll"][0]) / 2
    assert 0.7 < cosine < 0.9  # Factors start with a mean of 0.9 and a mean square of 1.
    with mock.patch.object(Job, "fit") as fit:
        train()
    (penalty,) = fit.call_args.kwargs["penalties"]
    assert (type(penalty), penalty.weight) == (WeightDiversity, 0.1)


def test_a_heteroscedastic_run_gives_each_row_its_own_noise(make_job, tmp_path, capsys):
    x, noise = np.linspace(0, 1, 600), np.random.default_rng(0).normal(size=600)
    table = str(tmp_path / "fan.csv")
    np.savetxt(table, np.c_[x, 100 + 5 * x + (0.2 + 2 * x) * noise], delimiter=",", header="x,y", comments="")
    job = make_job("ensemble", data=[table], heteroscedastic=True, ensemble_size=2, epochs=10)
    predictive = METHODS.get("ensemble").train(job).predictive(np.array([[0.1], [0.9]]))
    np.testing.assert_allclose(np.sqrt(predictive.aleatoric_variance[:, 0]), [0.4, 2.0], rtol=0.3)

    assert main(["run", "--data", table, "--heteroscedastic", "--method", "gp", "--out", str(tmp_path)]) == 1
    assert "got --method gp" in capsys.readouterr().err
