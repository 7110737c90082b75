"""The estimator for classes."""

from typing import Any

import numpy as np
import pandas as pd
from sklearn.base import ClassifierMixin
from sklearn.utils import assert_all_finite, column_or_1d
from sklearn.utils.multiclass import check_classification_targets

from bayesian_layers import likelihoods
from bayesian_layers.estimators.base import TableEstimator


class BayesianClassifier(ClassifierMixin, TableEstimator):
    """Predicts a class from a raw table, with calibrated probabilities.

    ```python
    classifier = bl.estimators.BayesianClassifier(random_state=0).fit(frame, labels)
    probabilities = classifier.predict_proba(new)
    uncertainty = classifier.predictive(new).mutual_information
    ```

    Args:
        method: `"auto"`, or another of the command's methods, such as `"tabm"`, `"ensemble"` or `"sngp"`.
        likelihood: a likelihood for classes, by name or as an object. By default `"categorical"`.
            `"bernoulli"` is refused, since even two classes get an output each.
        ensemble_size: the number of members, for `tabm`, `ensemble`, `batch-ensemble` and `rank1`.
        epochs: the number of passes over the rows. By default it is chosen from their number.
        batch_size: the rows in each training step. By default it is chosen from their number.
        learning_rate: by default it is chosen from the number of rows.
        random_state: fixes the validation rows, the initial weights and the order of the rows.
        verbose: whether to print progress and what was chosen. By default, only for a fit of over 20 seconds.

    Attributes:
        classes_: the sorted labels.
        model_: the `BayesianModel`, with the encoding inside. It takes what `model_inputs` returns.
        notes_: sentences on how the columns were read, and on each choice that was made for you.
    """

    def _encode_targets(self, y: Any) -> tuple[np.ndarray, list[str]]:
        if isinstance(likelihoods.get(self.likelihood or "categorical"), likelihoods.Bernoulli):
            raise ValueError(
                "The classifier gives each class an output, even of two. Leave out `likelihood`."
            )
        y = column_or_1d(y, warn=True)
        if (missing := pd.isna(y)).any():
            raise ValueError(f"Input y contains NaN or a gap, in {missing.sum()} rows. Drop those rows.")
        assert_all_finite(y, input_name="y")
        check_classification_targets(y)
        self.classes_, numbers = np.unique(y, return_inverse=True)
        if len(self.classes_) < 2:
            raise ValueError(f"Expected at least two classes in y; got one class, {self.classes_[0]}.")
        return numbers, list(map(str, self.classes_))

    def predict_proba(self, X: Any) -> np.ndarray:
        """Returns each class's probability, `[rows, classes]`, in the order of `classes_`.

        Args:
            X: new rows, with the columns of the training table.
        """
        return self._summary(X)["mean"]

    def predict(self, X: Any) -> np.ndarray:
        """Returns the most probable class of each row.

        Args:
            X: new rows, with the columns of the training table.
        """
        chosen = self.predict_proba(X).argmax(1)
        return self.classes_[chosen]
