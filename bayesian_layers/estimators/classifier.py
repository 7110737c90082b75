"""The estimator for classes."""

from typing import Any, Self

import numpy as np
import pandas as pd
import scipy.sparse
from sklearn.base import ClassifierMixin
from sklearn.metrics import accuracy_score
from sklearn.utils import assert_all_finite, column_or_1d
from sklearn.utils.multiclass import check_classification_targets

from bayesian_layers import likelihoods
from bayesian_layers.data.errors import listed
from bayesian_layers.estimators.base import TableEstimator
from bayesian_layers.model.named_outputs import chosen_classes, guarantee_of


class BayesianClassifier(ClassifierMixin, TableEstimator):
    """Predicts a class from a raw table, with calibrated probabilities.

    For several labels a row, `y` has a column of 0 and 1 for each label.

    ```python
    classifier = bl.estimators.BayesianClassifier(random_state=0).fit(frame, labels)
    probabilities = classifier.predict_proba(new)
    uncertainty = classifier.predictive(new).mutual_information
    ```

    Args:
        method: `"auto"`, or another of the command's methods, such as `"tabm"`, `"ensemble"` or `"sngp"`.
        groups: the column that identifies repeated people or things, of which validation then holds out whole
            ones. By default it is looked for; False turns that off.
        time: the column of dates or numbers by which validation holds out the latest rows. By default a date
            is looked for; False turns that off.
        likelihood: a likelihood for classes, by name or as an object. By default `"categorical"`, even for
            two classes; for several labels a row, `"bernoulli"`.
        ensemble_size: the number of members, for `tabm`, `ensemble`, `batch-ensemble` and `rank1`.
        epochs: the number of passes over the rows. By default it is chosen from their number.
        batch_size: the rows in each training step. By default it is chosen from their number.
        learning_rate: by default it is chosen from the number of rows.
        random_state: fixes the validation rows, the initial weights and the order of the rows.
        verbose: whether to print progress and what was chosen. By default, only for a fit of over 10 seconds.

    Attributes:
        classes_: the sorted labels. For several labels a row, the names or numbers of the columns of `y`.
        model_: the `BayesianModel`, with the encoding inside. It takes what `model_inputs` returns.
        notes_: sentences on how the columns were read, and on each choice that was made for you.
    """

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.multi_label = True
        return tags

    def partial_fit(
        self, X: Any, y: Any, sample_weight: Any = None, *, classes: Any = None, groups: Any = None
    ) -> Self:
        """Learns from new rows without the old ones, and returns the estimator. If unfitted, it calls `fit`.

        Some of the rows are held out, to calibrate again and to renew any guarantee. The columns, their
        categories and the classes stay those of the first fit. If it fails, the estimator is as it was.

        Args:
            X: at least 20 new rows, with the columns of the training table.
            y: their labels.
            sample_weight: as in `fit`.
            classes: all the labels, if the first call's rows lack some.
            groups: as in `fit`.
        """
        if not self.__sklearn_is_fitted__():
            return self._fit(X, y, sample_weight, groups, classes=classes)
        if classes is not None and self._front().classes is not None and set(classes) != set(self.classes_):
            raise ValueError(
                f"Expected the classes of the first fit, {listed(self.classes_)}; got {listed(classes)}. For "
                "other classes, call `fit` on all the rows."
            )
        return super().partial_fit(X, y, sample_weight, groups=groups)

    def _encode_targets(self, y: Any, classes: Any = None) -> tuple[np.ndarray, list[str]]:
        if len(shape := getattr(y, "shape", None) or np.asarray(y).shape) == 2 and shape[1] > 1:
            return self._encode_labels(y)
        if isinstance(likelihoods.get(self.likelihood or "categorical"), likelihoods.Bernoulli):
            raise ValueError(
                "The classifier gives each class an output, even of two. Leave out `likelihood`."
            )
        y = column_or_1d(y, warn=True)
        if (missing := pd.isna(y)).any():
            raise ValueError(f"Input y contains NaN or a gap, in {missing.sum()} rows. Drop those rows.")
        assert_all_finite(y, input_name="y")
        check_classification_targets(y)
        self.classes_ = np.unique(y if classes is None else classes)
        if not np.isin(y, self.classes_).all():
            raise ValueError(f"Expected `classes` to hold every label; got {listed(self.classes_)}.")
        if len(self.classes_) < 2:
            found = f"one class, {self.classes_[0]}" if len(self.classes_) else "no rows"
            raise ValueError(f"Expected at least two classes in y; got {found}.")
        return np.searchsorted(self.classes_, y), list(map(str, self.classes_))

    def _encode_labels(self, y: Any) -> tuple[np.ndarray, list[str]]:
        values = y.toarray() if scipy.sparse.issparse(y) else np.asarray(y)
        if pd.isna(values).any() or not np.isin(values, [0, 1]).all():
            raise ValueError(
                "Expected a y of several columns to hold only 0 and 1, with a column for each label; got "
                f"{listed(pd.unique(values.ravel()))}. Use scikit-learn's MultiLabelBinarizer, or for "
                "several targets with classes of their own, its MultiOutputClassifier."
            )
        self.classes_ = np.array(getattr(y, "columns", range(values.shape[1])))
        self._label_dtype = np.dtype(bool) if values.dtype == object else values.dtype
        return values.astype(np.float32), list(map(str, self.classes_))

    def predict_proba(self, X: Any) -> np.ndarray:
        """Returns each class's probability, `[rows, classes]`, in the order of `classes_`.

        Args:
            X: new rows, with the columns of the training table.
        """
        return self._summary(self.model_inputs(X))["mean"]

    def predict(self, X: Any) -> np.ndarray:
        """Returns each row's most probable class, or under `bl.decisions.LeastCost` its cheapest.

        Between two classes, and for several labels a row, the threshold of `fit_miss_rate` decides if there
        is one.

        The first columns of the costs stand for `classes_`. A row that gets a further action, such as asking
        a person, gets None. With several labels a row, each gets 0 or 1, as in `y`.

        Args:
            X: new rows, with the columns of the training table.
        """
        summary = self._summary(self.model_inputs(X))
        chosen = chosen_classes(self.model_, summary).numpy()
        if chosen.ndim > 1:
            return chosen.astype(self._label_dtype)
        labels = self.classes_[chosen]
        return np.where(chosen < 0, np.array(None), labels) if (chosen < 0).any() else labels

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """Returns the accuracy of `predict`. A row that gets None counts as a mistake.

        Args:
            X: rows with the columns of the training table.
            y: their labels. A frame's columns are found by name.
            sample_weight: each row's weight.
        """
        chosen = self.predict(X)
        weight = np.ones(len(chosen)) if sample_weight is None else np.asarray(sample_weight, np.float64)
        if (has_none := pd.isna(chosen).reshape(len(chosen), -1).any(1)).any():
            chosen = np.where(has_none, self.classes_[0], chosen).astype(self.classes_.dtype)
        if has_none.all():
            return 0.0
        right = accuracy_score(
            self._front().in_order(y), chosen, normalize=False, sample_weight=weight * ~has_none
        )
        return float(right / weight.sum())

    def predict_set(self, X: Any) -> np.ndarray:
        """Returns whether each class is in the row's set, `[rows, classes]`. Call `calibrate` first.

        With several labels a row it is `[rows, labels, 2]`: whether each label may be off, and may be on.

        Args:
            X: new rows, with the columns of the training table.
        """
        x = self.model_inputs(X)
        if guarantee_of(self.model_) is None:
            raise ValueError("Expected a guarantee, which makes the sets. Call `calibrate(X, y)` first.")
        return self._summary(x)["prediction_set"]
