"""What users do with the algorithms: other networks, saving, replicas, resuming and bad input."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from scipy import signal

import bayesian_layers as bl
from bayesian_layers import inference, models
from bayesian_layers.inference._diagnostics import convergence
from bayesian_layers.inference._hyper_ensemble import select_greedily

RNG = np.random.default_rng(0)
X, IMAGES = RNG.normal(size=(24, 2)).astype("float32"), RNG.normal(size=(24, 8, 8, 1)).astype("float32")
Y, LABELS = 50 + 10 * X[:, 0] + RNG.normal(size=24).astype("float32"), np.arange(24) % 3
SHORT_HMC = {"chains": 2, "warmup": 2, "draws": 4, "leapfrog_steps": 2}


@keras.saving.register_keras_serializable("inference_tests")
class Subclassed(keras.Model):
    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.hidden, self.head = keras.layers.Dense(4, "tanh"), keras.layers.Dense(1)

    def build(self, input_shape):
        self.hidden.build(input_shape)
        self.head.build((None, 4))

    def call(self, x):
        return self.head(self.hidden(x))


def regression(network=None):
    network = network or models.mlp((2,), 1, hidden_units=(4,))
    return bl.BayesianModel(network, bl.likelihoods.Gaussian(target_mean=50, target_scale=10), samples=6)


def trained(model, optimizer, callback=None, x=X, y=Y, epochs=2):
    model.compile(optimizer, jit_compile=False)
    model.fit(x, y, batch_size=8, epochs=epochs, shuffle=False, callbacks=callback and [callback], verbose=0)
    return callback or model


def search(**options):
    def train(width, noise):
        model = regression(models.mlp((2,), 1, hidden_units=(width,)))
        model.likelihood.fit_noise([noise**2])
        return model

    return inference.hyper_ensemble(train, {"width": [2, 3], "noise": (5, 20)}, X, Y, **options)


POSTERIORS = {
    "svgd": lambda: inference.svgd(regression(Subclassed()), X, Y, particles=3, steps=2),
    "laplace": lambda: inference.laplace(regression(), X, Y, layers="all"),
    "hyper-ensemble": lambda: search(trials=2, ensemble_size=2, restarts=0),
}


@pytest.mark.parametrize("name", POSTERIORS)
def test_each_kind_of_posterior_saves_and_exports(name, tmp_path):
    posterior = POSTERIORS[name]()
    expected = posterior.predict(X, verbose=0)
    assert expected["epistemic_variance"].min() > 0
    noise = posterior.predictive(X).parameters.draws[0, :, 0, 1]
    assert len(np.unique(noise)) == {"svgd": 3, "laplace": 1, "hyper-ensemble": 2}[name]
    posterior.save(tmp_path / "model.keras")
    loaded = keras.models.load_model(tmp_path / "model.keras")
    loaded.export(tmp_path / "1")
    served = tf.saved_model.load(str(tmp_path / "1")).signatures["serving_default"](tf.constant(X[5:6]))
    for key, values in loaded.predict(X, batch_size=7, verbose=0).items():
        np.testing.assert_allclose(values, expected[key], rtol=1e-4)
        np.testing.assert_allclose(served[key], expected[key][5:6], rtol=1e-4)


def test_short_chains_on_lenet_warn_and_leave_the_model_alone():
    model = bl.BayesianModel(models.lenet((8, 8, 1), 3), "categorical")
    before = model.get_weights()
    with pytest.warns(UserWarning, match="effective sample size"):
        posterior = inference.hmc(model, IMAGES, LABELS, **SHORT_HMC)
    assert all(map(np.array_equal, before, model.get_weights()))
    draws = posterior.predictive(IMAGES).draws
    assert draws.shape == (24, 8, 3)
    model.set_weights([0 * weight for weight in before])
    np.testing.assert_array_equal(posterior.predictive(IMAGES).draws, draws)
    with pytest.raises(ValueError, match="cannot be trained"):
        posterior.network(IMAGES, training=True)


def test_laplace_passes_through_pooling_and_normalisation():
    norm, pool = keras.layers.BatchNormalization(), keras.layers.MaxPooling2D()
    body = [keras.layers.Conv2D(2, 3, use_bias=False), norm, pool, keras.layers.Flatten()]
    network = keras.Sequential([keras.Input((8, 8, 1)), *body, keras.layers.Dense(3)])
    posterior = inference.laplace(bl.BayesianModel(network, "categorical"), IMAGES, LABELS, layers="all")
    logits = np.asarray(posterior.predictive(IMAGES).parameters.draws)
    np.testing.assert_allclose(logits.mean(1), network(IMAGES), atol=1e-4)
    assert logits.std(1).min() > 0


@pytest.mark.parametrize("kind", [inference.SampleCollector, inference.SWAG])
def test_each_sample_has_its_own_batch_statistics(kind):
    """Normalised by the right statistics, the training rows have a mean of 0 and a variance of 1."""
    norm = keras.layers.BatchNormalization(center=False, scale=False, epsilon=1e-7)
    network = keras.Sequential([keras.Input((2,)), keras.layers.Dense(3), norm])
    optimizer = inference.SGLD(0.1, num_examples=24)
    callback = trained(bl.BayesianModel(network, "categorical"), optimizer, kind(thin=1), y=LABELS)
    uneven = tf.data.Dataset.from_tensor_slices(X).batch(10)
    logits = np.asarray(callback.posterior(uneven).predictive(X).parameters.draws)
    np.testing.assert_allclose(logits.mean(0), 0, atol=1e-3)
    np.testing.assert_allclose(logits.var(0), 1, atol=1e-3)
    if kind is inference.SWAG:
        with pytest.raises(ValueError, match="batch-normalisation"):
            callback.posterior()
    else:
        np.testing.assert_allclose(
            callback.posterior().predictive(X).parameters.draws[:, -1], network(X), 1e-4
        )


def test_two_replicas_follow_the_same_chain_as_one(two_replicas):
    draws = []
    for strategy in tf.distribute.get_strategy(), two_replicas:
        keras.utils.set_random_seed(0)
        with strategy.scope():
            model, optimizer = regression(), inference.CyclicalSGHMC(0.01, num_examples=24, cycle_steps=3)
            collector = trained(model, optimizer, inference.SampleCollector(thin=1))
        draws.append(collector.posterior().predictive(X).parameters.draws)
    assert draws[0].shape[1] == 4  # The first of each cycle's three steps explores.
    np.testing.assert_allclose(*draws, rtol=1e-4)
    for weight in model.trainable_weights:
        np.testing.assert_array_equal(*two_replicas.experimental_local_results(weight.value))


def test_a_bare_network_under_xla_keeps_a_bounded_even_sample_and_resumes(tmp_path):
    network = keras.Sequential([keras.Input((2,)), keras.layers.Dense(3)])
    options = {"num_examples": 24, "temperature": 0.5, "prior_scale": 2.0, "seed": 3, "cycle_steps": 5}
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    network.compile(inference.CyclicalSGHMC(0.01, exploration=0, **options), loss, jit_compile=True)
    biases = []
    watch = keras.callbacks.LambdaCallback(
        on_train_batch_end=lambda *_, **__: biases.append(network.get_weights()[1])
    )
    first, second = (inference.SampleCollector(burn_in=3, thin=2, max_samples=5) for _ in range(2))
    network.fit(X, LABELS, batch_size=2, callbacks=[first, watch], verbose=0)
    second.set_state(first.get_state())
    network.fit(X, LABELS, batch_size=2, epochs=2, callbacks=[second, watch], verbose=0)
    kept = second.posterior(likelihood="categorical").predictive(np.zeros((1, 2))).parameters.draws[0]
    np.testing.assert_array_equal(kept, biases[4::8])
    assert isinstance(second.posterior().likelihood, bl.likelihoods.Categorical)  # From the compiled loss.
    with pytest.raises(ValueError, match="learns no noise"):
        second.posterior(likelihood="gaussian")
    network.save(tmp_path / "chain.keras")
    loaded = keras.models.load_model(tmp_path / "chain.keras").optimizer
    assert options.items() <= loaded.get_config().items()
    assert all(map(np.array_equal, loaded.variables, network.optimizer.variables))


def test_refit_noise_finds_the_held_out_residuals():
    model = regression()
    posterior = inference.laplace(model, X, Y, prior_precision=1e9)
    before = posterior.predictive(X)
    inference.refit_noise(posterior, X, np.asarray(before.mean) + np.resize([3.0, -3.0], (24, 1)))
    np.testing.assert_allclose(posterior.predictive(X).aleatoric_variance, 9, rtol=1e-3)
    np.testing.assert_array_equal(posterior.predictive(X).draws, before.draws)
    inference.refit_noise(model, X, np.asarray(before.mean) + np.resize([500.0, -500.0], (24, 1)))
    np.testing.assert_allclose(model.likelihood.scale, 500, rtol=1e-3)
    with pytest.raises(ValueError, match="learned its noise"):
        inference.refit_noise(bl.BayesianModel(model.network, bl.likelihoods.Gaussian(1.0)), X, Y)


def test_greedy_selection_prefers_a_complement_to_the_runner_up():
    probabilities = [[0.9, 0.9, 0.2], [0.9, 0.89, 0.2], [0.3, 0.3, 0.9], [0.01] * 3, [np.nan] * 3]
    assert select_greedily(np.log(probabilities), 2) == [0, 2]
    assert select_greedily(np.log(probabilities), 5) == [0, 2, 1]


def test_chosen_settings_are_trained_again_and_a_luckier_start_replaces_the_first():
    noises = []

    def train(noise):
        """Its error is 30 among the trials, and 0 when it is trained again."""
        noises.append(noise)
        model = bl.BayesianModel(keras.Sequential([keras.Input((2,)), keras.layers.Dense(1)]), "gaussian")
        model.network.set_weights([np.array([[10.0], [0.0]]), np.array([80.0 if len(noises) <= 3 else 50.0])])
        model.likelihood.fit_noise([noise**2])
        return model

    posterior = inference.hyper_ensemble(train, {"noise": (1, 20)}, X, Y, trials=3, ensemble_size=2)
    assert noises[3:] == sorted(noises[:3], reverse=True)[:2]  # A wide noise best explains that error.
    np.testing.assert_allclose(posterior.predictive(X).mean[:, 0], 50 + 10 * X[:, 0], rtol=1e-5)


def test_a_trial_that_diverges_is_passed_over():
    biases = iter([np.nan, 49.0, 51.0])

    def train():
        network = keras.Sequential([keras.Input((2,)), keras.layers.Dense(1)])
        network.set_weights([np.array([[10.0], [0.0]]), np.array([next(biases)])])
        return bl.BayesianModel(network, bl.likelihoods.Gaussian(1.0))

    ensemble = inference.hyper_ensemble(train, {}, X, Y, trials=3, ensemble_size=2, restarts=0)
    assert sorted(member.get_weights()[1][0] for member in ensemble.network.members) == [49, 51]


def ensemble_of(*likelihoods):
    """Each trial predicts the same mean, in its own units."""
    left = iter(likelihoods)

    def train():
        likelihood = next(left)
        network = keras.Sequential([keras.Input((2,)), keras.layers.Dense(likelihood.units())])
        kernel, bias = map(np.zeros_like, network.get_weights())
        kernel[0, 0], bias[0] = np.array([10, 50 - likelihood.target_mean]) / likelihood.target_scale
        network.set_weights([kernel, bias])
        model = bl.BayesianModel(network, likelihood)
        for raw_noise in likelihood.weights:
            raw_noise.assign([1e-9])  # At 0 it counts as not learned.
        return model

    return inference.hyper_ensemble(train, {}, X, Y, trials=len(likelihoods), ensemble_size=2, restarts=0)


def test_trials_may_differ_in_what_validation_made_of_their_noise():
    trials = [bl.likelihoods.Heteroscedastic(target_mean=50, target_scale=10, noise_factor=f) for f in (1, 4)]
    found = ensemble_of(*trials).predict(X)
    np.testing.assert_allclose(found["mean"][:, 0], 50 + 10 * X[:, 0], rtol=1e-5)
    np.testing.assert_allclose(found["variance"] ** 0.5, 2 * 10 * np.log(2), rtol=0.01)


@pytest.mark.parametrize(
    ("kind", "options", "noises"),
    [
        (bl.likelihoods.Gaussian, {}, [2, 10]),
        (bl.likelihoods.Gaussian, {"scale": 3.0}, [3, 3]),
        (bl.likelihoods.Heteroscedastic, {"noise_factor": 1 / np.log(2)}, [2, 10]),
    ],
)
def test_the_best_trial_is_a_member_whatever_its_units(kind, options, noises, tmp_path):
    trials = [kind(target_mean=m, target_scale=s, **options) for m, s in [(0, 2), (50, 10), (50, 10)]]
    ensemble_of(*trials[: 2 if "scale" in options else 3]).save(tmp_path / "model.keras")
    draws = np.asarray(keras.models.load_model(tmp_path / "model.keras").predictive(X).parameters.draws)
    np.testing.assert_allclose(draws[:, :, 0, 0], np.tile(50 + 10 * X[:, :1], 2), rtol=1e-5)
    np.testing.assert_allclose(np.sort(draws[0, :, 0, 1]), noises, rtol=1e-4)


def test_members_whose_units_cannot_be_shared_are_refused():
    def trials(*scales):
        return [bl.likelihoods.StudentT(target_mean=50, target_scale=scale) for scale in scales]

    assert ensemble_of(*trials(100, 10, 10)).likelihood.target_scale == 10
    with pytest.raises(ValueError, match="scaled_to"):
        ensemble_of(*trials(2, 10, 10))


def test_trials_with_other_origins_are_refused():
    times, starts = 1.7e9 + 100 * np.float64(X), iter([0, 12])

    def train():
        rows = slice(start := next(starts), start + 12)
        model = bl.BayesianModel(keras.Sequential([keras.Input((2,)), keras.layers.Dense(3)]), "categorical")
        return trained(model, "sgd", x=times[rows], y=LABELS[rows], epochs=1)

    keras.utils.set_random_seed(0)
    with pytest.raises(ValueError, match="same offsets"):
        inference.hyper_ensemble(train, {}, times, LABELS, trials=2, ensemble_size=2, restarts=0)


def test_diagnostics_of_an_autoregression():
    chains = signal.lfilter([1], [1, -0.8], RNG.normal(size=(5000, 4, 1)), axis=0)
    found = convergence(chains)
    assert found["effective_samples"] == pytest.approx(20_000 * 0.2 / 1.8, rel=0.15)
    assert found["r_hat"] < 1.01
    apart = chains + np.array([-1, -1, 1, 1])[:, None] * chains.std()
    assert convergence(apart)["r_hat"] == pytest.approx((1 + 8 / 7) ** 0.5, rel=0.05)
    assert convergence(np.ones((8, 2, 1))) == {"r_hat": np.inf, "effective_samples": 0}


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: inference.hmc(regression().network, X, Y), "Expected a BayesianModel"),
        (lambda: inference.hmc(regression(), X * np.nan, Y), "finite inputs"),
        (lambda: inference.hmc(regression(), X, Y, draws=2), "at least 4 draws"),
        (lambda: inference.hmc(regression(), tf.data.Dataset.from_tensors((X, Y)).repeat()), "finite `tf"),
        (lambda: inference.svgd(regression(models.mlp((2,), 1, method="mc-dropout")), X, Y), "plain network"),
        (lambda: inference.svgd(regression(), X, Y, prior_scale=0), "prior_scale"),
        (lambda: inference.svgd(regression(), X, Y, prior_scale=1, prior_gain=1), "Received both"),
        (lambda: inference.IVON(num_examples=24, beta_2=2.0), "beta_2"),
        (lambda: inference.laplace(regression(), X, Y, layers="first"), "'last' or 'all'"),
        (lambda: inference.laplace(regression(), X), "Expected targets"),
        (lambda: inference.SGLD(num_examples=24, temperature=-1), "temperature"),
        (lambda: inference.SampleCollector().posterior(), "Pass the callback to `fit`"),
        (lambda: search(trials=2), "ensemble_size <= trials"),
        (lambda: inference.hyper_ensemble(regression, {"rate": (0, 1)}, X, Y), "0 < low <= high"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(ValueError, match=message):
        call()
