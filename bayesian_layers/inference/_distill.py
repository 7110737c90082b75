"""Distillation of a posterior into one pass (Hinton et al. 2015; Korattikara et al. 2015)."""

import dataclasses
import math
import warnings
from collections.abc import Mapping
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf
from scipy import special, stats

from bayesian_layers._arguments import require_count, require_positive
from bayesian_layers._checks import as_value_errors
from bayesian_layers._inputs.batch import join, rows_in, slice_rows
from bayesian_layers._inputs.origins import require_float32_is_enough
from bayesian_layers._inputs.signature import Signature
from bayesian_layers._inputs.weights import spread
from bayesian_layers._progress import progress
from bayesian_layers.calibration import VarianceScale
from bayesian_layers.inference._perturbation import perturbed
from bayesian_layers.inference._posterior import require_plain
from bayesian_layers.inference._student import DRAWS, Student, features_for
from bayesian_layers.likelihoods import Bernoulli, Categorical, Gaussian, Heteroscedastic, Likelihood
from bayesian_layers.model import BayesianModel
from bayesian_layers.model.access import likelihoods_of, reader_of
from bayesian_layers.model.held_out import batch_predictive, input_batches
from bayesian_layers.model.outputs import SINGLE, output_key
from bayesian_layers.predictive import Parameters, Predictive

EPISTEMIC_WEIGHT = 0.05  # Of the squared error in the epistemic part's logarithm, beside a divergence.
PERTURBED_ROWS = 100_000
_PERTURBED_ENTRIES = 10**8  # Large images get fewer such rows, to fit in memory.
_TARGET_SAMPLES = 8


class Lesson(NamedTuple):
    """A model's predictions for some rows and one output, which the student is trained to match.

    Attributes:
        epistemic: the mutual information for classes, and otherwise the epistemic variance.
        samples: of the target, `[rows, some, ...]`; empty where the mean and variance are enough.
        weight: 0 at padding.
    """

    mean: tf.Tensor
    variance: tf.Tensor
    epistemic: tf.Tensor
    samples: tf.Tensor
    weight: tf.Tensor


@progress("Distilling")
def distill(
    teacher: BayesianModel,
    network: keras.Layer,
    x: Any,
    *,
    epochs: int = 20,
    batch_size: int = 128,
    learning_rate: float = 0.003,
    perturbed_rows: int | None = None,
    noise: float = 0.5,
    validation_data: Any = None,
    seed: int = 0,
) -> BayesianModel:
    """Trains one plain network to imitate a `BayesianModel`, so that uncertainty costs one forward pass.

    The student returns the same keys as the teacher, including the epistemic uncertainty. Its last layer
    predicts a centre and a spread, so its draws cost no further pass. If it takes its inputs in the
    teacher's structure, it has the teacher's `schema`.

    ```python
    features = keras.Sequential([keras.Input((8,)), keras.layers.Dense(128, activation="relu")])
    student = bl.inference.distill(model, features, x)
    print(student.network.diagnostics)
    ```

    The diagnostics compare it with the teacher on rows that it has not seen. `kl` is the divergence between
    their predictions, `rank_correlation` that of their epistemic uncertainties, and for classes `agreement`
    is the share of rows with the same top class.

    The student learns the teacher's recalibration, but not its guarantees or decision rules. Its draws are
    not consistent across rows, so use the teacher for Thompson sampling and BatchBALD. Its `confidence` is
    the largest probability, even if the teacher's is a raw score.

    Args:
        teacher: the model to imitate.
        network: ordinary Keras layers from the teacher's inputs to features, without an output layer. It is
            trained in place.
        x: inputs like those that the student will meet. They need no labels, and are held in memory.
        epochs: the number of passes over those rows and the perturbed ones.
        batch_size: the rows in each training step.
        learning_rate: Adam's initial rate. It falls along a cosine.
        perturbed_rows: how many synthetic rows to add between and around the real ones. By default 100,000 if
            they fit in 400 MB, and never fewer than there are real ones.
        noise: how far from the real rows they reach, in each column's standard deviations.
        validation_data: inputs for the diagnostics. By default a tenth of `x`, up to 1,000 rows, is held out.
        seed: fixes the held-out rows, the perturbations and the order of training.
    """
    require_count(epochs=epochs, batch_size=batch_size, perturbed_rows=perturbed_rows or None)
    require_positive(learning_rate=learning_rate, noise=noise or None)
    _require_own_network(network, teacher)
    random = np.random.default_rng(seed)
    rows = _in_memory(teacher, x)
    if validation_data is None:
        rows, unseen = _split(rows, random)
    else:
        unseen = _in_memory(teacher, validation_data)
    _require_precision(network, rows)
    has_same_inputs = _takes_as_they_are(network, rows)
    if reader_of(teacher).signature.origins and not has_same_inputs:
        raise ValueError(
            f"Expected a network that takes a dict of {sorted(rows)}, as the teacher does, which subtracts "
            "an offset from some of them. Give its `keras.Model` such a dict of inputs."
        )
    count = _enough_perturbed(rows) if perturbed_rows is None else perturbed_rows
    added = perturbed(rows, count, noise, random)
    rows = tf.nest.map_structure(lambda *parts: np.concatenate(parts), rows, added)
    # These are less any origin already. As arrays, they would have it subtracted again.
    rows, unseen = tf.nest.map_structure(tf.convert_to_tensor, (rows, unseen))
    lessons = _lessons(teacher, rows, seed)
    student = _new_student(teacher, network, slice_rows(rows, slice(2)), lessons)
    orders = [random.permutation(_count(rows)) for _ in range(epochs)]
    scales = _variance_scales(teacher)
    _train(student, rows, lessons, scales, orders, batch_size, learning_rate)
    for stage in (*scales.values(), *(stage for stage in teacher.stages if not stage.depends_on)):
        student.attach(dataclasses.replace(stage))
    theirs, own = _lessons(teacher, unseen, seed), _lessons(student, unseen, seed)
    student.network.record(
        {
            output_key(name, key): value
            for name, likelihood in likelihoods_of(student).items()
            for key, value in _closeness(likelihood, theirs[name], own[name]).items()
        }
    )
    student.schema = teacher.schema if has_same_inputs else None
    if lost := [type(stage).__name__ for stage in teacher.stages if stage.depends_on and not stage.adjusts]:
        warnings.warn(
            f"The student has no {lost}, which were fitted to the teacher. Fit them again on held-out rows.",
            stacklevel=3,
        )
    return student


def _require_own_network(network: Any, teacher: BayesianModel) -> None:
    likelihoods_of(teacher)
    if not isinstance(network, keras.Layer) or isinstance(network, BayesianModel):
        raise ValueError(f"Expected the student's `network` to be a bare Keras model. Received: {network!r}")
    require_plain(network)
    if set(map(id, network.trainable_weights)) & set(map(id, teacher.weights)):
        raise ValueError(
            "Expected a network that shares no trainable weights with the teacher, which training would "
            "change. Use `keras.models.clone_model`, or freeze the shared layers."
        )


def _require_precision(network: keras.Layer, rows: Any) -> None:
    """A teacher may take float64 inputs, as a GP on Unix times does."""
    taken = tf.nest.flatten(Signature(network).tensors(slice_rows(rows, slice(1))))
    for part, tensor in zip(tf.nest.flatten(rows), taken, strict=True):
        if part.dtype == np.float64 and tensor.dtype == tf.float32:
            fix = "Give the student a float64 `keras.Input`, and subtract an offset in its first layer."
            require_float32_is_enough(part.reshape(len(part), -1), "inputs", fix)


def _takes_as_they_are(network: keras.Layer, rows: Any) -> bool:
    """A network may take the teacher's named inputs as a list, in any order."""
    taken = Signature(network).tensors(slice_rows(rows, slice(1)))
    return not isinstance(rows, Mapping) or (isinstance(taken, Mapping) and set(taken) == set(rows))


def _in_memory(teacher: BayesianModel, x: Any) -> Any:
    batches = list(input_batches(teacher, x, None))
    if len({str([part.shape[1:] for part in tf.nest.flatten(batch)]) for batch in batches}) > 1:
        raise ValueError("Expected rows of one size. Pad all batches to the same length.")
    return tf.nest.map_structure(lambda part: part.numpy(), join(batches))


def _count(rows: Any) -> int:
    return len(tf.nest.flatten(rows)[0])


def _enough_perturbed(rows: Any) -> int:
    entries = sum(part[0].size for part in tf.nest.flatten(rows))
    return max(_count(rows), min(PERTURBED_ROWS, _PERTURBED_ENTRIES // entries))


def _split(rows: Any, random: np.random.Generator) -> tuple[Any, Any]:
    order = random.permutation(_count(rows))
    if len(order) < 20:
        raise ValueError(f"Expected 20 rows or more, or `validation_data`. Received: {len(order)} rows")
    unseen, seen = np.split(order, [min(len(order) // 10, 1000)])
    return tf.nest.map_structure(lambda x: x[seen], rows), tf.nest.map_structure(lambda x: x[unseen], rows)


def _is_normal(likelihood: Likelihood) -> bool:
    return isinstance(likelihood, Gaussian | Heteroscedastic)


def _epistemic(predictive: Predictive) -> tf.Tensor:
    is_classes = predictive.likelihood.is_classification
    return predictive.mutual_information if is_classes else predictive.epistemic_variance


def _lessons(model: BayesianModel, rows: Any, seed: int) -> dict[str, Lesson]:
    parts: dict[str, list[Lesson]] = {name: [] for name in likelihoods_of(model)}
    for number, inputs in enumerate(input_batches(model, rows, 1024)):
        for name, likelihood in likelihoods_of(model).items():
            found = batch_predictive(model, inputs, name)
            samples = found.mean[:, None][:, :0]
            if not (likelihood.is_classification or _is_normal(likelihood)):
                drawn = found.distribution.sample(_TARGET_SAMPLES, seed=[seed, number])
                samples = tf.experimental.numpy.moveaxis(tf.cast(drawn, tf.float32), 0, 1)
            weight = tf.ones(len(found)) if found.mask is None else tf.cast(found.mask, tf.float32)
            parts[name].append(Lesson(found.mean, found.variance, _epistemic(found), samples, weight))
    return {name: join(lessons) for name, lessons in parts.items()}


def _likelihood_for(source: Likelihood, lesson: Lesson) -> Likelihood:
    """The teacher's kind. A Normal's noise may vary by row, and class scores become probabilities."""
    ignoring = {name: value for name, value in source.get_config().items() if name.startswith("ignore_")}
    if isinstance(source, Categorical | Bernoulli):
        return (Categorical if isinstance(source, Categorical) else Bernoulli)(**ignoring)
    if _is_normal(source):
        axes, mean = tuple(range(len(lesson.mean.shape) - 1)), np.asarray(lesson.mean, np.float64)
        scale = np.sqrt(mean.var(axes) + np.mean(lesson.variance, axes))
        return Heteroscedastic(
            origin=source.origin, target_mean=mean.mean(axes), target_scale=scale, **ignoring
        )
    return type(source).from_config(source.get_config())


def _variance_scales(teacher: BayesianModel) -> dict[str, VarianceScale]:
    """By output, those that widen a likelihood beyond its own family, as a Poisson's does.

    The student keeps them. Otherwise it could match the teacher's spread only by its epistemic part.
    """
    found = {}
    for stage in (stage for stage in teacher.stages if isinstance(stage, VarianceScale)):
        likelihood = likelihoods_of(teacher)[name := stage.output or SINGLE]
        widened = likelihood.widened(stage.factor)
        if widened is None or widened[0] is not likelihood:
            found[name] = stage
    return found


def _new_student(
    teacher: BayesianModel, network: keras.Layer, rows: Any, lessons: dict[str, Lesson]
) -> BayesianModel:
    returned, likelihoods, sizes = network(Signature(network).tensors(rows), training=False), {}, []
    for name, lesson in lessons.items():
        likelihoods[name] = _likelihood_for(likelihoods_of(teacher)[name], lesson)
        shape, wanted = features_for(returned, name).shape, lesson.mean.shape
        if shape[1:-1] != wanted[1:-1] or len(shape) != len(wanted):
            raise ValueError(
                f"Expected features of shape {(None, *wanted[1:-1], 'any')}, to match the teacher's outputs. "
                f"Received: {(None, *shape[1:])}"
            )
        sizes.append((name, shape[-1], likelihoods[name].units(wanted[-1])))
    student = BayesianModel(
        Student(network, sizes=sizes), likelihoods.get(SINGLE, likelihoods), samples=DRAWS, mc_dropout=False
    )
    signature = reader_of(student).signature
    signature.set_state(reader_of(teacher).signature.get_state())
    signature.remember(next(input_batches(student, rows, None)), trained=True)
    return student


def _train(
    student: BayesianModel,
    rows: Any,
    lessons: dict[str, Lesson],
    scales: dict[str, VarianceScale],
    orders: list[np.ndarray],
    size: int,
    rate: float,
) -> None:
    steps = math.ceil(len(orders[0]) / size)
    optimizer = keras.optimizers.Adam(
        keras.optimizers.schedules.CosineDecay(rate, steps * len(orders)), global_clipnorm=1.0
    )
    optimizer.build(variables := student.trainable_weights)

    def predictive(name: str, outputs: tf.Tensor) -> Predictive:
        likelihood = likelihoods_of(student)[name]
        own = Predictive(likelihood, Parameters(likelihood.parameters(outputs)))
        return scales[name].adjust(own) if name in scales else own

    def step(inputs: Any, taught: dict[str, Lesson]) -> None:
        with tf.GradientTape() as tape:
            draws = student.network.all_draws(inputs)
            terms = [_loss(predictive(name, draws[name]), taught[name]) for name in taught]
            loss = tf.add_n([*terms, *(tf.cast(term, tf.float32) for term in student.network.network.losses)])
        optimizer.apply(tape.gradient(loss, variables, unconnected_gradients="zero"), variables)

    @tf.function(autograph=False)
    def epoch(data: Any, order: tf.Tensor) -> None:
        def on_batch(start: tf.Tensor) -> list[tf.Tensor]:
            step(*tf.nest.map_structure(lambda part: tf.gather(part, order[start : start + size]), data))
            return [start + size]

        tf.while_loop(lambda start: start < tf.size(order), on_batch, [0], parallel_iterations=1)

    data = (reader_of(student).signature.tensors(rows), lessons)
    with as_value_errors():
        for order in orders:
            epoch(data, tf.constant(order))


def _loss(own: Predictive, lesson: Lesson) -> tf.Tensor:
    """The expected NLL of the teacher's targets, and the error in the logarithm of the epistemic part."""
    likelihood, parameters = own.likelihood, own.parameters.draws
    if likelihood.is_classification:
        probabilities = likelihood.class_probabilities(lesson.mean)
        nll = _mean(
            -probabilities * tf.math.log(likelihood.class_probabilities(own.mean) + 1e-12), lesson.weight
        )
    elif _is_normal(likelihood):
        nll = _mean(_normal_divergence(lesson, own), lesson.weight)
    else:
        targets = tf.unstack(lesson.samples, axis=1)
        nll = -tf.reduce_mean([likelihood.mixture_log_prob(parameters, y, lesson.weight) for y in targets])
    floor = 1e-6 if likelihood.is_classification else 1e-4 * lesson.variance
    error = tf.math.log((_epistemic(own) + floor) / (lesson.epistemic + floor))
    return nll + EPISTEMIC_WEIGHT * _mean(tf.square(error), lesson.weight)


def _mean(values: tf.Tensor, weight: tf.Tensor) -> tf.Tensor:
    """Over the rows, of each one's weighted sum."""
    return tf.reduce_sum(values * spread(weight, len(values.shape))) / tf.cast(rows_in(values), tf.float32)


def _normal_divergence(teacher: Any, student: Any) -> tf.Tensor:
    """KL(teacher ‖ student) of the Normals that have their means and variances."""
    ratio = teacher.variance / student.variance
    return (ratio - 1 - tf.math.log(ratio) + tf.square(teacher.mean - student.mean) / student.variance) / 2


def _closeness(likelihood: Likelihood, teacher: Lesson, student: Lesson) -> dict[str, float]:
    def counted(values: Any) -> np.ndarray:
        values = np.asarray(values)
        return values[np.broadcast_to(spread(teacher.weight, values.ndim), values.shape) > 0]

    with warnings.catch_warnings(action="ignore", category=stats.ConstantInputWarning):  # It is then NaN.
        found = {
            "rank_correlation": stats.spearmanr(counted(teacher.epistemic), counted(student.epistemic))[0]
        }
    if likelihood.is_classification:
        p, q = (likelihood.class_probabilities(one.mean).numpy() for one in (teacher, student))
        found["kl"] = counted(special.rel_entr(p, q.clip(1e-12)).sum(-1)).mean()
        found["agreement"] = counted(p.argmax(-1) == q.argmax(-1)).mean()
    else:
        found["kl"] = counted(_normal_divergence(teacher, student)).mean()
    return {key: float(value) for key, value in found.items()}
