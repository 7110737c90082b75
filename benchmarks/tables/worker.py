"""Fits one library on the splits that are not yet cached: `worker.py LIBRARY DATA CACHE [TABLE...]`.

It imports only the library that it is asked for, so the peers can have an environment of their own.
"""

import json
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from scipy import stats
from sklearn import compose, impute, linear_model, model_selection, pipeline, preprocessing
from table_data import SPLITS, Fold, load

PATIENCE = 50
LEVELS = (np.arange(50) + 0.5) / 50
Scores = dict[str, float]
Fit = Callable[[Fold], Callable[[], Scores]]  # Trains, and returns what scores the result.


def class_scores(fold: Fold, probabilities: np.ndarray) -> Scores:
    labels = np.searchsorted(np.unique(fold.y), fold.y_test)
    return {
        "accuracy": np.mean(probabilities.argmax(1) == labels),
        "nll": -np.mean(np.log(probabilities[np.arange(len(labels)), labels])),
    }


def number_scores(fold: Fold, mean: Any, log_density: Any, quantiles: Callable[[Any], Any]) -> Scores:
    """The CRPS is twice the mean pinball loss over 50 levels, so that all libraries are scored alike."""
    y = fold.y_test
    lower, upper, *inner = quantiles(np.r_[0.05, 0.95, LEVELS][:, None])
    errors = (y - np.array(inner)).T
    return {
        "rmse": np.sqrt(np.mean((y - mean) ** 2)),
        "nll": -np.mean(log_density),
        "crps": 2 * np.mean(np.maximum(LEVELS * errors, (LEVELS - 1) * errors)),
        "coverage": np.mean((lower <= y) & (y <= upper)),
    }


def normal_scores(fold: Fold, mean: np.ndarray, deviation: np.ndarray) -> Scores:
    normal = stats.norm(mean, deviation)
    return number_scores(fold, mean, normal.logpdf(fold.y_test), normal.ppf)


def quantiles_of(predictive: Any, levels: np.ndarray) -> np.ndarray:
    """`[levels, rows]`, by bisection of all levels at once, which is far quicker than one at a time."""
    tiled = predictive[np.tile(np.arange(len(predictive)), len(levels))]
    found, step = np.array(tiled.mean), 4 * np.sqrt(tiled.variance)
    wanted = np.repeat(levels, len(predictive), 0)
    for _ in range(18):
        found, step = found + np.where(tiled.cdf(found) < wanted, step, -step), step / 2
    return found.reshape(len(levels), -1)


def plain_columns(x: pd.DataFrame) -> pd.DataFrame:
    """For the peers: dates as days, and gaps in text as a category."""
    dates = {name: (x[name] - pd.Timestamp(0)).dt.days for name in x.select_dtypes("datetime")}
    x = x.assign(**dates)
    return x.fillna(dict.fromkeys(text_columns(x), ""))


def text_columns(x: pd.DataFrame) -> list[str]:
    return list(x.select_dtypes(exclude="number"))


def as_matrices(fold: Fold) -> tuple[np.ndarray, np.ndarray]:
    x = plain_columns(fold.x)
    encoder = compose.make_column_transformer(
        (preprocessing.OneHotEncoder(handle_unknown="ignore", sparse_output=False), text_columns(x)),
        remainder=pipeline.make_pipeline(
            impute.SimpleImputer(add_indicator=True), preprocessing.StandardScaler()
        ),
    )
    return encoder.fit_transform(x), encoder.transform(plain_columns(fold.x_test))


def for_early_stopping(x: Any, y: np.ndarray) -> list[Any]:
    return model_selection.train_test_split(x, y, test_size=0.1 if len(y) > 5000 else 0.2, random_state=0)


def ours() -> Fit:
    from bayesian_layers.estimators import BayesianClassifier, BayesianRegressor

    def fit(fold: Fold) -> Callable[[], Scores]:
        kind = BayesianClassifier if fold.has_classes else BayesianRegressor
        model = kind(random_state=0, verbose=False).fit(fold.x, fold.y)

        def score() -> Scores:
            if fold.has_classes:
                return class_scores(fold, model.predict_proba(fold.x_test))
            found = model.predictive(fold.x_test)
            mean, log_density = np.ravel(found.mean), found.log_prob(fold.y_test)
            return number_scores(fold, mean, log_density, lambda levels: quantiles_of(found, levels))

        return score

    return fit


def catboost() -> Fit:
    from catboost import CatBoostClassifier, CatBoostRegressor

    def fit(fold: Fold) -> Callable[[], Scores]:
        x, x_held, y, y_held = for_early_stopping(plain_columns(fold.x), fold.y)
        options = {
            "cat_features": text_columns(x),
            "thread_count": 1,
            "verbose": 0,
            "allow_writing_files": False,
        }
        if fold.has_classes:
            model = CatBoostClassifier(**options)
        else:
            model = CatBoostRegressor(loss_function="RMSEWithUncertainty", **options)
        model.fit(x, y, eval_set=(x_held, y_held), early_stopping_rounds=PATIENCE)

        def score() -> Scores:
            if fold.has_classes:
                return class_scores(fold, model.predict_proba(plain_columns(fold.x_test)))
            mean, variance = model.predict(plain_columns(fold.x_test)).T
            return normal_scores(fold, mean, np.sqrt(variance))

        return score

    return fit


def ngboost() -> Fit:
    from ngboost import NGBClassifier, NGBRegressor

    def fit(fold: Fold) -> Callable[[], Scores]:
        train, test = as_matrices(fold)
        targets = np.unique(fold.y, return_inverse=True)[1] if fold.has_classes else fold.y
        x, x_held, y, y_held = for_early_stopping(train, targets)
        # Its default of 500 steps of 0.01 stops far short on the large tables.
        kind = NGBClassifier if fold.has_classes else NGBRegressor
        model = kind(learning_rate=0.04, verbose=False, random_state=0)
        model.fit(x, y, x_held, y_held, early_stopping_rounds=PATIENCE)

        def score() -> Scores:
            found = model.pred_dist(test, max_iter=model.best_val_loss_itr + 1)
            if fold.has_classes:
                return class_scores(fold, found.class_probs())
            return normal_scores(fold, found.params["loc"], found.params["scale"])

        return score

    return fit


def linear() -> Fit:
    def fit(fold: Fold) -> Callable[[], Scores]:
        train, test = as_matrices(fold)
        if fold.has_classes:
            classifier = linear_model.LogisticRegression(max_iter=1000).fit(train, fold.y)
            return lambda: class_scores(fold, classifier.predict_proba(test))
        regressor = linear_model.BayesianRidge().fit(train, fold.y)
        return lambda: normal_scores(fold, *regressor.predict(test, return_std=True))

    return fit


LIBRARIES = {"ours": ours, "catboost": catboost, "ngboost": ngboost, "linear": linear}


def cached(cache: Path, library: str, table: str, split: int) -> Path:
    return cache / f"{library}-{table}-{split}.json"


def main(library: str, data: str, cache: str, *tables: str) -> None:
    fit = LIBRARIES[library]()
    for table in tables or SPLITS:
        for split in range(SPLITS[table]):
            if (path := cached(Path(cache), library, table, split)).exists():
                continue
            fold, started = load(Path(data), table, split), time.process_time()
            score = fit(fold)
            row = {"seconds": time.process_time() - started, "rows": len(fold.y), **score()}
            text = json.dumps({name: float(value) for name, value in row.items()})
            path.with_suffix(".partial").write_text(text)
            path.with_suffix(".partial").replace(path)
            print(path.stem, text, flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
