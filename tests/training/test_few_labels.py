"""Heads on a frozen backbone's features. Gaussian clusters stand in for those."""

import numpy as np
import pytest
from scipy import linalg, spatial

from bayesian_layers.data import ArrayRows, Dataset, Schema
from bayesian_layers.evaluation.centre_distance import CentreDistance
from bayesian_layers.models.backbones.heads import Precomputed
from bayesian_layers.training import TrainingOptions, flag
from bayesian_layers.training.few_labels import cut_folds, learned_rows, train_on_all
from bayesian_layers.training.pretrained.backbone import Frozen

WIDTH = 100


def clusters(rows, seed, apart=1.0):
    centres, y = np.random.default_rng(0).normal(size=(3, WIDTH)), np.arange(rows, dtype=np.int32) % 3
    return (1 + apart * centres[y] + np.random.default_rng(seed).normal(size=(rows, WIDTH))).astype("f4"), y


def unit(rows):
    return rows / np.linalg.norm(rows, axis=1, keepdims=True)


def dataset_of(x, y):
    parts = np.split(np.arange(len(y)), [len(y) * 7 // 10, len(y) * 8 // 10])
    return Dataset(
        schema=Schema("image", (8, 8, 3), 255.0, class_names=("a", "b", "c")),
        **{
            name: ArrayRows(x[p], y[p])
            for name, p in zip(("train", "validation", "test"), parts, strict=True)
        },
        test_is_given=False,
        form="features",
        pretrained=Frozen(Precomputed(WIDTH)),
    )


def test_every_label_trains_the_head_and_none_scores_its_own():
    """The labels are noise, which a head with more weights than rows learns by heart."""
    x, y = clusters(60, 1, apart=0)
    trained, validated = train_on_all("temperature", dataset_of(x, y), TrainingOptions(epochs=30))
    assert (trained.model.predict(x)["mean"].argmax(1) == y).all()
    assert (np.argmax(validated.predictive.mean, 1) == y).mean() < 0.55
    assert trained.model.stages[0].temperature == validated.temperature > 2
    assert validated.nll == pytest.approx(np.log(3), abs=0.1)
    np.testing.assert_allclose(
        validated.predictive.mean[48:], validated.without_test.predict(x[48:])["mean"], atol=1e-5
    )


def test_a_row_and_its_copies_share_a_fold():
    rows = ArrayRows(*clusters(60, 1), groups=np.arange(60) % 30)
    folds = cut_folds(rows, 5, 0)
    assert sorted(np.concatenate(folds)) == list(range(60))
    assert [len(set(rows.groups[fold])) for fold in folds] == [6] * 5


def test_the_class_distance_is_a_cosine_under_the_shrunk_covariance():
    (x, y), new = clusters(45, 1), unit(clusters(9, 2)[0])
    x, centres = unit(x), np.stack([unit(x)[y == k].mean(0) for k in range(3)])
    covariance = np.cov((x - centres[y]).T)
    whitening = linalg.inv(linalg.sqrtm(covariance / 4 + 0.75 * np.trace(covariance) / WIDTH * np.eye(WIDTH)))
    moved = ((part - x.mean(0) / 2) @ whitening for part in (new, centres))
    logs = np.sort(np.log(spatial.distance.cdist(*moved, "cosine") + 1e-3))
    with_a_single = CentreDistance.of(np.r_[x, new[[0, 0, 0]]], np.r_[y, 3, 3, 3])  # It must not be stored.
    np.testing.assert_allclose(with_a_single(new), logs[:, 0] - logs[:, 1:].mean(1) / 2, atol=1e-4)


def test_a_threshold_from_out_of_fold_scores_keeps_its_rate():
    new, rates = unit(clusters(900, 100)[0]), []
    for seed in range(1, 21):
        dataset = dataset_of(*clusters(75, seed))
        threshold, rows = flag._threshold(flag.out_of_fold_scores(dataset, True), 0.1), learned_rows(dataset)
        rates.append(np.mean(CentreDistance.of(unit(rows.x), rows.y)(new) > threshold))
    assert np.mean(rates) == pytest.approx(0.1, abs=0.025)


def test_a_rate_that_the_rows_cannot_give_is_refused():
    with pytest.raises(ValueError, match=r"needs at least 99 rows .* got 75"):
        flag.require_rows(dataset_of(*clusters(75, 1)), 0.01, True)
