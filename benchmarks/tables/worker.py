"""Fits one library on the splits that are not yet cached: `worker.py LIBRARY DATA CACHE [TABLE...]`.

It imports only the library that it is asked for, so the peers can have an environment of their own.
"""

import json
import sys
import time
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from scipy import stats
from sklearn import compose, ensemble, impute, linear_model, metrics, model_selection, pipeline, preprocessing
from table_data import AMOUNTS, NEW_ROWS, SPLITS, TIDY, Fold, load

PATIENCE = 50
TWEEDIE_POWER = 1.5
BLANKED_ROWS = 1000
HELD_OUT_BY = ["person", "arrival_date"]  # Test rows have new values there, which only mislead trees.
ENDS = np.array([0.005, 0.05, 0.95, 0.995])
LEVELS = (np.arange(50) + 0.5) / 50
Scores = dict[str, float]
Fit = Callable[[Fold], Callable[[], Scores]]  # Trains, and returns what scores the result.


def class_scores(fold: Fold, probabilities: np.ndarray) -> Scores:
    labels = np.searchsorted(np.unique(fold.y), fold.y_test)
    return {
        "accuracy": np.mean(probabilities.argmax(1) == labels),
        "nll": -np.mean(np.log(probabilities[np.arange(len(labels)), labels])),
    }


def mean_scores(fold: Fold, mean: np.ndarray, on_training_rows: np.ndarray | None = None) -> Scores:
    y = fold.y_test
    scores = {"rmse": np.sqrt(np.mean((y - mean) ** 2)), "total": mean.sum() / y.sum()}
    if on_training_rows is not None:
        power = 1 if fold.exposure else TWEEDIE_POWER
        scores["deviance"] = metrics.mean_tweedie_deviance(y, mean, power=power)
        scores["training_total"] = on_training_rows.sum() / fold.y.sum()
    return scores


def interval_scores(fold: Fold, bounds: Any) -> Scores:
    """`bounds` are the quantiles at `ENDS`. The interval score is that of Gneiting and Raftery (2007)."""
    y, (lowest, lower, upper, highest) = fold.y_test, bounds
    return {
        "coverage": np.mean((lower <= y) & (y <= upper)),
        "coverage_99": np.mean((lowest <= y) & (y <= highest)),
        "interval_score": np.mean(upper - lower + 20 * np.abs(y - np.clip(y, lower, upper))),
    }


def number_scores(fold: Fold, mean: Any, log_density: Any, quantiles: Callable[[Any], Any]) -> Scores:
    """The CRPS is twice the mean pinball loss over 50 levels, so that all libraries are scored alike."""
    found = quantiles(np.r_[ENDS, LEVELS][:, None])
    errors = (fold.y_test - found[len(ENDS) :]).T
    crps = 2 * np.mean(np.maximum(LEVELS * errors, (LEVELS - 1) * errors))
    scores = mean_scores(fold, mean) | interval_scores(fold, found[: len(ENDS)])
    return scores | {"nll": -np.mean(log_density), "crps": crps}


def normal_scores(fold: Fold, mean: np.ndarray, deviation: np.ndarray) -> Scores:
    normal = stats.norm(mean, deviation)
    return number_scores(fold, mean, normal.logpdf(fold.y_test), normal.ppf)


def quantiles_of(predictive: Any, levels: np.ndarray) -> np.ndarray:
    """`[levels, rows]`, by bisection of all levels at once, which is far quicker than one at a time."""
    tiled = predictive[np.tile(np.arange(len(predictive)), len(levels))]
    found, step = np.array(tiled.mean), 4 * np.sqrt(tiled.variance)
    wanted, support = np.repeat(levels, len(predictive), 0), predictive.likelihood.support
    for _ in range(13):
        found, step = found + np.where(tiled.cdf(found) < wanted, step, -step), step / 2
    found = np.round(found) if support.discrete else found  # The CDF steps at the whole numbers.
    return np.clip(found, max(support.low, support.least), support.most).reshape(len(levels), -1)


def blank_scores(fold: Fold, model: Any) -> Scores:
    """The lowest coverage of 90% intervals when one column is blank, or holds an unknown category."""
    from bayesian_layers.metrics import IntervalCoverage

    rows = np.random.default_rng(0).permutation(len(fold.y_test))[:BLANKED_ROWS]
    x, y = fold.x_test.iloc[rows], np.float32(fold.y_test[rows])
    changes = [{name: None} for name in x] + [{name: "unknown"} for name in text_columns(plain_columns(x))]
    with warnings.catch_warnings(action="ignore"):
        found = [float(IntervalCoverage(0.9)(y, model.predictive(x.assign(**one)))) for one in changes]
    return {"blank_coverage": min(found)}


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


def for_early_stopping(x: Any, y: np.ndarray, fold: Fold) -> list[Any]:
    """Holds out rows as the test rows were: whole groups, the latest ones, or at random."""
    if fold.groups is not None:
        groups = np.random.default_rng(0).permutation(np.unique(fold.groups))
        held = np.isin(fold.groups, groups[: len(groups) // 5])
    elif fold.time is not None:
        held = fold.time > np.sort(fold.time)[-len(y) // 5]
    else:
        return model_selection.train_test_split(x, y, test_size=0.1 if len(y) > 5000 else 0.2, random_state=0)
    return [x[~held], x[held], y[~held], y[held]]


def covering_factor(errors: np.ndarray) -> float:
    """The standard deviation of a Normal whose 90% interval holds 90% of these errors."""
    return np.quantile(np.abs(errors), 0.9) / stats.norm.ppf(0.95)


def ours() -> Fit:
    from bayesian_layers.estimators import BayesianClassifier, BayesianRegressor

    def fit(fold: Fold) -> Callable[[], Scores]:
        if fold.has_classes:
            classifier = BayesianClassifier(random_state=0, verbose=False).fit(fold.x, fold.y)
            return lambda: class_scores(fold, classifier.predict_proba(fold.x_test))
        model = BayesianRegressor(exposure=fold.exposure, random_state=0, verbose=False)
        model.fit(fold.x, fold.y, groups=None if "person" in fold.x else fold.groups)

        def score() -> Scores:
            found = model.predictive(fold.x_test)
            mean = np.ravel(found.mean)
            if fold.name in AMOUNTS:
                bounds = [np.ravel(found.quantile(level)) for level in ENDS]
                scores = mean_scores(fold, mean, model.predict(fold.x)) | interval_scores(fold, bounds)
            elif fold.name in NEW_ROWS:
                scores = mean_scores(fold, mean) | interval_scores(fold, quantiles_of(found, ENDS[:, None]))
            else:
                scores = number_scores(
                    fold, mean, found.log_prob(fold.y_test), lambda p: quantiles_of(found, p)
                )
            return scores | blank_scores(fold, model)

        return score

    return fit


def catboost() -> Fit:
    from catboost import CatBoostClassifier, CatBoostRegressor, Pool

    def pool(fold: Fold, x: pd.DataFrame, y: np.ndarray | None = None) -> Any:
        x, offset = plain_columns(x.drop(columns=HELD_OUT_BY, errors="ignore")), None
        if fold.name in AMOUNTS:  # These losses start from a mean of 1 otherwise.
            exposure = (
                x.pop(fold.exposure) / fold.x[fold.exposure].mean() if fold.exposure else np.ones(len(x))
            )
            offset = np.log(np.asarray(exposure) * fold.y.mean())
        return Pool(x, y, cat_features=text_columns(x), baseline=offset)

    def fit(fold: Fold) -> Callable[[], Scores]:
        x, x_held, y, y_held = for_early_stopping(fold.x, fold.y, fold)
        options = {"thread_count": 1, "verbose": 0, "allow_writing_files": False}
        loss = "Poisson" if fold.exposure else f"Tweedie:variance_power={TWEEDIE_POWER}"
        if fold.has_classes:
            model = CatBoostClassifier(**options)
        else:
            model = CatBoostRegressor(
                loss_function=loss if fold.name in AMOUNTS else "RMSEWithUncertainty", **options
            )
        model.fit(pool(fold, x, y), eval_set=pool(fold, x_held, y_held), early_stopping_rounds=PATIENCE)

        def score() -> Scores:
            test = pool(fold, fold.x_test)
            if fold.has_classes:
                return class_scores(fold, model.predict_proba(test))
            if fold.name in AMOUNTS:
                return mean_scores(
                    fold, *(model.predict(rows, "Exponent") for rows in (test, pool(fold, fold.x)))
                )
            mean, variance = model.predict(pool(fold, x_held)).T
            factor = covering_factor((y_held - mean) / np.sqrt(variance))
            mean, variance = model.predict(test).T
            return normal_scores(fold, mean, factor * np.sqrt(variance))

        return score

    return fit


def realmlp() -> Fit:
    """Its tuned defaults (Holzmüller et al., 2024). It predicts a mean, so its spread is one for all rows."""
    from pytabkit import RealMLP_TD_Classifier, RealMLP_TD_Regressor

    def fit(fold: Fold) -> Callable[[], Scores]:
        train, test = plain_columns(fold.x), plain_columns(fold.x_test)
        medians = train.median(numeric_only=True)  # It takes no missing numbers.
        x, x_held, y, y_held = for_early_stopping(train.fillna(medians), fold.y, fold)
        options = {"device": "cpu", "n_threads": 1, "random_state": 0}
        if fold.has_classes:  # As its authors advise for probabilities.
            model = RealMLP_TD_Classifier(val_metric_name="cross_entropy", use_ls=False, **options)
        else:
            model = RealMLP_TD_Regressor(**options)
        model.fit(x, y, x_held, y_held, cat_col_names=text_columns(x))

        def score() -> Scores:
            if fold.has_classes:
                return class_scores(fold, model.predict_proba(test.fillna(medians)))
            deviation = covering_factor(y_held - model.predict(x_held))
            return normal_scores(fold, np.float64(model.predict(test.fillna(medians))), np.array(deviation))

        return score

    return fit


def boosting() -> Fit:
    """scikit-learn's, with split conformal intervals."""

    def fit(fold: Fold) -> Callable[[], Scores]:
        train, test = (
            plain_columns(x.drop(columns=HELD_OUT_BY, errors="ignore")) for x in (fold.x, fold.x_test)
        )
        types = {name: pd.CategoricalDtype(train[name].unique()) for name in text_columns(train)}
        x, x_held, y, y_held = for_early_stopping(train.astype(types), fold.y, fold)
        model = ensemble.HistGradientBoostingRegressor(random_state=0).fit(x, y)
        errors = np.abs(y_held - model.predict(x_held))
        mean, reach = (
            model.predict(test.astype(types)),
            np.quantile(errors, abs(2 * ENDS - 1), method="higher"),
        )
        return lambda: (
            mean_scores(fold, mean) | interval_scores(fold, mean + (np.sign(ENDS - 0.5) * reach)[:, None])
        )

    return fit


def ngboost() -> Fit:
    from ngboost import NGBClassifier, NGBRegressor

    def fit(fold: Fold) -> Callable[[], Scores]:
        train, test = as_matrices(fold)
        targets = np.unique(fold.y, return_inverse=True)[1] if fold.has_classes else fold.y
        x, x_held, y, y_held = for_early_stopping(train, targets, fold)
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
    def of_counts(fold: Fold) -> Callable[[], Scores]:
        """A Poisson regression of the rate, weighted by the exposure, is one with an offset."""
        exposure, exposure_test = (x[fold.exposure].to_numpy() for x in (fold.x, fold.x_test))
        x, x_test = (x.drop(columns=fold.exposure) for x in (fold.x, fold.x_test))
        train, test = as_matrices(fold._replace(x=x, x_test=x_test))
        model = linear_model.PoissonRegressor(alpha=1e-6, solver="newton-cholesky")
        model.fit(train, fold.y / exposure, exposure)
        return lambda: mean_scores(fold, model.predict(test) * exposure_test, model.predict(train) * exposure)

    def fit(fold: Fold) -> Callable[[], Scores]:
        if fold.exposure:
            return of_counts(fold)
        train, test = as_matrices(fold)
        if fold.has_classes:
            classifier = linear_model.LogisticRegression(max_iter=1000).fit(train, fold.y)
            return lambda: class_scores(fold, classifier.predict_proba(test))
        regressor = linear_model.BayesianRidge().fit(train, fold.y)
        return lambda: normal_scores(fold, *regressor.predict(test, return_std=True))

    return fit


# Each library, and the tables that it is run on.
LIBRARIES = {
    "ours": (ours, list(SPLITS)),
    "catboost": (catboost, list(SPLITS)),
    "realmlp": (realmlp, list(reversed(TIDY))),  # The small tables first, as it is slow.
    "ngboost": (ngboost, list(TIDY)),
    "boosting": (boosting, list(NEW_ROWS)),
    "linear": (linear, [*TIDY, "claim counts"]),
}


def cached(cache: Path, library: str, table: str, split: int) -> Path:
    return cache / f"{library}-{table.replace(' ', '_')}-{split}.json"


def main(library: str, data: str, cache: str, *tables: str) -> None:
    fit = LIBRARIES[library][0]()
    for table in tables or LIBRARIES[library][1]:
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
