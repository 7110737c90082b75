"""`BayesianModel`: draws, inputs, ensembles, and the messages for bad input."""

from pathlib import Path

import keras
import numpy as np
import pandas as pd
import pytest
import tensorflow as tf
from scipy import special

import bayesian_layers as bl

Dense = keras.layers.Dense
X = np.random.default_rng(0).normal(size=(19, 4)).astype("float32")
Y = np.arange(19) % 3


def network(*layers):
    return keras.Sequential([keras.Input((4,)), *layers])


def compiled(net, likelihood="categorical", optimizer="adam", **options):
    model = bl.BayesianModel(net, likelihood)
    model.compile(optimizer, **options)
    return model


@pytest.fixture(scope="module")
def dropout_model():
    keras.utils.set_random_seed(0)
    net = network(Dense(16), keras.layers.BatchNormalization(), bl.MCDropout(0.3), bl.DenseRank1(3))
    model = compiled(net, metrics=["accuracy", bl.metrics.NegativeLogLikelihood(from_logits=True)])
    model.fit(X, Y, batch_size=8, epochs=2, verbose=0)
    return model


def test_inference_has_variance_and_writes_nothing(dropout_model):
    before = [variable.numpy() for variable in dropout_model.network.variables]
    assert (dropout_model.predict(X)["epistemic_variance"] > 0).all()
    dropout_model.evaluate(X, Y, verbose=0)
    dropout_model(X)
    for variable, old in zip(dropout_model.network.variables, before, strict=True):
        np.testing.assert_array_equal(variable.numpy(), old)


def test_a_seed_is_a_set_of_functions(dropout_model):
    draws = dropout_model.predictive(X).draws
    np.testing.assert_array_equal(dropout_model.predictive(X, seed=0).draws, draws)
    np.testing.assert_allclose(dropout_model.predictive(X[5:6]).draws, draws[5:6], atol=1e-6)
    np.testing.assert_allclose(dropout_model.predictive(X, samples=5).draws, draws[:, :8], atol=1e-6)
    others = [dropout_model.predictive(X, seed=seed).draws for seed in (1, None, None)]
    assert len({value.numpy().tobytes() for value in (draws, *others)}) == 4


def test_predict_and_evaluate_see_the_model_average(dropout_model):
    p, outputs = dropout_model.predictive(X), dropout_model.predict(X, batch_size=4)
    assert sorted(outputs) == [
        "confidence",
        "entropy",
        "epistemic_variance",
        "mean",
        "mutual_information",
        "variance",
    ]
    for name, value in outputs.items():
        np.testing.assert_allclose(value, getattr(p, name), atol=1e-6)
    loss, accuracy, nll = dropout_model.evaluate(X, Y, batch_size=7, verbose=0)
    assert accuracy == pytest.approx(np.mean(outputs["mean"].argmax(1) == Y))
    assert nll == pytest.approx(-np.log(outputs["mean"][range(19), Y]).mean(), rel=1e-5)
    assert loss == pytest.approx(nll + float(sum(dropout_model.network.losses)), rel=1e-5)
    assert dropout_model.predict(X[:0])["mean"].shape == (0, 3)


def test_saving_keeps_the_predictions_and_training_goes_on(dropout_model, tmp_path):
    dropout_model.save(tmp_path / "model.keras")
    loaded = keras.models.load_model(tmp_path / "model.keras")
    np.testing.assert_array_equal(loaded.predictive(X).draws, dropout_model.predictive(X).draws)
    loaded.fit(X, Y, batch_size=8, verbose=0)
    assert loaded.optimizer.iterations == dropout_model.optimizer.iterations + 3
    with pytest.raises(ValueError, match="could not be loaded again"):
        dropout_model.save(tmp_path / "model.h5")


def test_a_network_with_no_noise_runs_once_a_member():
    assert bl.BayesianModel(network(Dense(3)), "categorical").predictive(X).draws.shape == (19, 1, 3)
    net = network(bl.DenseBatchEnsemble(3, ensemble_size=3))
    by_hand = special.softmax(net(np.tile(X, (3, 1))).numpy().reshape(3, 19, 3), -1)
    model = compiled(net, optimizer=keras.optimizers.SGD(0.0))
    np.testing.assert_allclose(model.predictive(X).draws, by_hand.transpose(1, 0, 2), atol=1e-6)
    loss = model.fit(X, Y, batch_size=8, verbose=0).history["loss"][0]
    assert loss == pytest.approx(-np.log(by_hand[:, range(19), Y]).mean(), rel=1e-5)


class Spy(keras.layers.Layer):
    """Records the first column of each batch that passes."""

    def __init__(self):
        super().__init__()
        self.record = (seen := []).append
        self.seen = lambda: seen

    def call(self, inputs):
        def record(values):
            self.record(values[:, 0].copy())
            return values

        return tf.ensure_shape(tf.numpy_function(record, [inputs], tf.float32), inputs.shape)


def test_what_comes_before_the_noise_runs_once():
    before, after = Spy(), Spy()
    model = bl.BayesianModel(network(before, bl.MCDropout(), after, Dense(3)), "categorical")
    model.predict(X)
    before.seen().clear(), after.seen().clear()
    model.predict(X)
    assert (len(before.seen()), len(after.seen())) == (1, 32)


@pytest.mark.parametrize("as_stream", [False, True])
def test_ensemble_members_see_their_own_order(as_stream):
    spies = [Spy(), Spy()]
    model = compiled([network(spy, Dense(3)) for spy in spies])
    data = (tf.data.Dataset.from_tensor_slices((X, Y)).batch(8),) if as_stream else (X, Y, 8)
    model.fit(*data, epochs=2, verbose=0)
    orders = np.stack([np.concatenate(spy.seen()[-6:]) for spy in spies]).reshape(4, 19)
    assert len(np.unique(orders, axis=0)) == 4
    assert (np.sort(orders) == np.sort(X[:, 0])).all()


@pytest.mark.filterwarnings("error:Skipping variable loading")
def test_an_ensemble_of_trained_networks_weighs_them_equally(tmp_path):
    plain, noisy = network(Dense(3)), network(bl.MCDropout(0.5), Dense(3))
    model = compiled([plain, noisy])
    model.fit(X, Y, verbose=0)
    draws = model.predictive(X).draws.numpy()
    assert draws.shape == (19, 32, 3) and (draws[:, 1::2].std(1) > 0).all()
    np.testing.assert_allclose(draws[:, ::2], special.softmax(plain(X), -1)[:, None].repeat(16, 1), atol=1e-6)
    model.save(tmp_path / "model.keras")
    np.testing.assert_array_equal(
        keras.models.load_model(tmp_path / "model.keras").predictive(X).draws, draws
    )


def test_members_that_start_equal_get_a_warning():
    start = keras.initializers.GlorotUniform(seed=1)
    with pytest.warns(UserWarning, match="same weights"):
        compiled([network(Dense(3, kernel_initializer=start)) for _ in range(2)]).fit(X, Y, verbose=0)


def test_a_frames_columns_are_matched_by_name():
    frame = pd.DataFrame(X, columns=list("abcd")).astype({"a": "Float64"})
    model = compiled(network(bl.DenseFlipout(3)))
    model.fit(frame, pd.Series(Y), validation_split=0.2, class_weight={0: 2.0}, verbose=0)
    np.testing.assert_array_equal(model.predict(frame[list("dcba")])["mean"], model.predict(X)["mean"])
    with pytest.raises(ValueError, match=r"Missing: \['b'\]"):
        model.predict(frame.drop(columns="b"))


@pytest.mark.parametrize("named", [False, True])
def test_several_inputs(named):
    size, kind = keras.Input((1,), name="size"), keras.Input((), dtype="int32", name="kind")
    joined = keras.layers.Concatenate()([size, keras.layers.Embedding(3, 2)(kind)])
    model = compiled(
        keras.Model({"size": size, "kind": kind} if named else [size, kind], bl.DenseRank1(3)(joined))
    )
    columns = {"size": X[:, 0], "kind": Y}
    x = columns if named else [X[:, 0], Y]
    model.fit(x, Y, validation_data=(x, Y), verbose=0)
    expected = model.predict(x)["mean"]
    for form in (columns, pd.DataFrame(columns), tf.data.Dataset.from_tensor_slices((columns, Y)).batch(5)):
        np.testing.assert_allclose(model.predict(form)["mean"], expected, atol=1e-6)


@keras.saving.register_keras_serializable("tests")
class Residual(keras.Model):
    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.inner, self.head = bl.DenseFlipout(4), Dense(3)

    def call(self, x):
        return self.head(x + self.inner(x))


def test_a_subclassed_network_from_a_generator_run_eagerly(tmp_path):
    model = compiled(Residual(), run_eagerly=True)
    bl.set_num_examples(model, 19)
    model.fit(((X, Y) for _ in range(9)), steps_per_epoch=2, validation_data=(X, Y), verbose=0)
    model.train_on_batch(X, Y)
    model.save(tmp_path / "model.keras")
    loaded = keras.models.load_model(tmp_path / "model.keras")
    np.testing.assert_array_equal(loaded.predict(X)["mean"], model.predict(X)["mean"])


def test_two_replicas_match_one_device_on_uneven_batches(two_replicas):
    def train(scope):
        keras.utils.set_random_seed(0)
        with scope:
            quiet = bl.posteriors.Normal(initial_scale=1e-7)
            head = bl.RandomFeatureGaussianProcess(3, num_features=8)
            net = network(bl.DenseReparameterization(4, posterior=quiet), bl.DenseBatchEnsemble(4), head)
            model = compiled(net, optimizer=keras.optimizers.SGD(0.01), metrics=["accuracy"])
        logs = model.fit(X, Y, batch_size=9, epochs=2, shuffle=False, verbose=0).history
        scores = model.evaluate(X, Y, batch_size=9, verbose=0)
        return [
            *logs.values(),
            scores,
            head.precision.numpy(),
            model.predict(X)["mean"],
            *net.trainable_weights,
        ]

    for one, two in zip(
        train(tf.distribute.get_strategy().scope()), train(two_replicas.scope()), strict=True
    ):
        np.testing.assert_allclose(one, two, atol=1e-4)


def test_an_empty_replica_does_not_spoil_batch_normalisation(two_replicas):
    with two_replicas.scope():
        model = compiled(network(keras.layers.BatchNormalization(), Dense(3)))
    model.fit(X, Y, batch_size=18, verbose=0)
    assert np.isfinite(model.predict(X)["mean"]).all()


class RefusesNoRows(keras.Layer):
    """Fails on any CPU where a convolution would under oneDNN."""

    def call(self, x):
        return x + 0 * tf.gather(x, 0)


def test_no_rows_get_no_answers_from_python_a_graph_or_an_export(tmp_path):
    model = bl.BayesianModel(network(RefusesNoRows(), bl.DenseRank1(3)), "categorical")
    model.export(tmp_path / "1")
    served = tf.saved_model.load(tmp_path / "1").signatures["serving_default"]
    graph = tf.function(model, input_signature=[tf.TensorSpec([None, X.shape[1]])])
    for answer in model.predict, graph, served:
        assert answer(tf.zeros([0, X.shape[1]]))["mean"].shape == (0, 3)


@pytest.mark.newest_only
def test_a_row_has_one_answer_whichever_replica_gets_it_and_though_one_gets_none(two_replicas):
    with two_replicas.scope():
        layers = [keras.layers.Conv2D(4, 3), keras.layers.BatchNormalization(), RefusesNoRows()]
        head = [keras.layers.Flatten(), bl.RandomFeatureGaussianProcess(3, num_features=8)]
        model = compiled(keras.Sequential([keras.Input((4, 4, 2)), *layers, *head]))
    images = np.random.rand(19, 4, 4, 2)
    model.fit(images, Y, batch_size=18, verbose=0)
    alone, shared = (model.predictive(images, batch_size=size) for size in (1, 19))
    np.testing.assert_allclose(shared.draws, alone.draws, atol=1e-5)
    nll = model.evaluate(images, Y, batch_size=18, verbose=0, return_dict=True)["nll"]
    assert nll == pytest.approx(-np.mean(alone.log_prob(Y)), abs=1e-6)


WITH_NAN = np.where(np.arange(19)[:, None] == 17, np.nan, X)


def late(x, y):
    return tf.data.Dataset.from_tensor_slices((x, y)).batch(8)


@pytest.mark.parametrize(
    ("act", "message"),
    [
        (lambda m: m.fit(WITH_NAN, Y), "finite inputs.*nan"),
        (lambda m: m.fit(late(WITH_NAN, Y)), "finite inputs.*nan"),
        (lambda m: m.fit(X, Y, validation_data=(WITH_NAN, Y)), "finite inputs"),
        (lambda m: m.predict(WITH_NAN), "finite inputs"),
        (lambda m: m.evaluate(late(X, np.arange(19) // 6)), "from 0 to 2.*Received: 3"),
        (lambda m: m.fit(X, Y + 1), "from 0 to 2.*Received: 3"),
        (lambda m: m.fit(X, Y / 2), "whole numbers"),
        (lambda m: m.fit(X, np.ones((19, 3))), "sum to 1"),
        (lambda m: m.fit(X, Y[:5]), "19 rows"),
        (lambda m: m.fit(X, Y.astype(str)), "numbers"),
        (lambda m: m.fit(X), "targets"),
        (lambda m: m.fit(X, Y, sample_weight=-Y), "weights of zero or more"),
        (lambda m: m.predict(X[:, :3]), r"shape \(None, 4\)"),
        (lambda m: m.predictive(X).log_prob(Y + 1), "from 0 to 2"),
        (lambda m: compiled(network(Dense(3)), "gaussian").fit(X, Y), r"shape \(None, 3\)"),
        (lambda m: compiled(network(Dense(1)), "bernoulli").fit(X, Y), "from 0 to 1"),
        (lambda m: compiled(network(Dense(1))), "bernoulli"),
        (lambda m: compiled(network(Dense(1)), "heteroscedastic"), "even number"),
        (
            lambda m: compiled(network(bl.DenseRank1(3), bl.DenseRank1(3, ensemble_size=2))),
            "one `ensemble_size`",
        ),
        (lambda m: compiled([m.network] * 2), "same one twice"),
    ],
)
def test_bad_input_gets_a_message(dropout_model, act, message):
    with pytest.raises(ValueError, match=message):
        act(dropout_model)


def test_a_layer_forced_into_training_mode_is_refused_and_not_run():
    class Forced(keras.Model):
        def __init__(self, inner):
            super().__init__()
            self.inner = inner

        def call(self, x):
            return self.inner(x, training=True)

    normalisation = keras.layers.BatchNormalization()
    with pytest.raises(ValueError, match="MCDropout"):
        bl.BayesianModel(Forced(keras.layers.Dropout(0.5)), "categorical").predict(X)
    with pytest.raises(ValueError, match="training=True"):
        bl.BayesianModel(Forced(normalisation), "categorical").predict(X)
    assert not normalisation.moving_mean.numpy().any()


def test_a_stock_recurrent_layer_with_dropout_is_deterministic_in_inference():
    net = keras.Sequential([keras.Input((4, 1)), keras.layers.LSTM(3, dropout=0.2, recurrent_dropout=0.2)])
    expected = special.softmax(net(X[..., None]), -1)
    before = [variable.numpy() for variable in net.variables]
    np.testing.assert_allclose(bl.BayesianModel(net, "categorical").predict(X)["mean"], expected, atol=1e-6)
    assert all(np.array_equal(v.numpy(), old) for v, old in zip(net.variables, before, strict=True))


def test_inside_a_users_graph_autograph_leaves_the_model_alone(monkeypatch):
    monkeypatch.setenv("AUTOGRAPH_STRICT_CONVERSION", "1")  # Its warning is then an error.
    model = bl.BayesianModel(keras.Sequential([keras.Input((2,)), bl.DenseFlipout(3)]), "categorical")
    x = np.ones((2, 2), "float32")
    for mean in tf.function(lambda x: (model(x)["mean"], model.predictive(x).mean))(x):
        np.testing.assert_allclose(mean, model.predict(x)["mean"], atol=1e-6)


def test_saving_unzipped_leaves_the_folders_other_files(tmp_path):
    (tmp_path / "notes.txt").touch()
    bl.BayesianModel(network(Dense(3)), "categorical").save(tmp_path, zipped=False)
    assert {"notes.txt", "config.json"} <= {path.name for path in tmp_path.iterdir()}


@pytest.mark.parametrize("failing", ["writing", "moving"])
def test_an_unzipped_save_that_fails_leaves_the_older_model_whole(failing, tmp_path, monkeypatch):
    def contents():
        return {path: path.is_file() and path.read_bytes() for path in tmp_path.rglob("*")}

    def fail(*args):
        monkeypatch.undo()
        raise OSError("The disk is gone.")

    def replace(path, target, real=Path.replace):
        return fail() if Path(target) == tmp_path / "model.weights.h5" else real(path, target)

    keras.utils.set_random_seed(0)
    old, new = (bl.BayesianModel(network(Dense(units)), "categorical") for units in (3, 2))
    old.save(tmp_path, zipped=False)
    (tmp_path / "assets").mkdir(exist_ok=True)
    (tmp_path / "assets" / "notes.txt").write_text("mine")
    before = contents()
    if failing == "writing":
        monkeypatch.setattr(Dense, "save_own_variables", fail)
    else:
        monkeypatch.setattr(Path, "replace", replace)
    with pytest.raises(OSError, match="The disk is gone"):
        new.save(tmp_path, zipped=False)
    assert contents() == before
    new.save(tmp_path, zipped=False)
    assert contents().keys() == before.keys()
    np.testing.assert_array_equal(
        keras.models.load_model(tmp_path).predict(X)["mean"], new.predict(X)["mean"]
    )
