"""`--pretrained` with `lora-ensemble`, which trains on the images or texts themselves."""

import dataclasses
from typing import Any

import keras
import numpy as np
from sklearn.linear_model import LogisticRegression

from bayesian_layers import models
from bayesian_layers.experiments.config import Settings
from bayesian_layers.experiments.data import Problem
from bayesian_layers.experiments.training.frozen_backbone import FeatureProblem, flag_foreign_rows
from bayesian_layers.model import BayesianModel
from bayesian_layers.recipes.training.plan import Plan, fit_to_rows

_PLAN = Plan(
    epochs=3, batch_size=16, learning_rate=0.0, warmup=0.1, clip_norm=1.0, validation_samples=1, xla=False
)


class AdaptedProblem(Problem):
    def for_saving(self, model: BayesianModel) -> BayesianModel:
        return flag_foreign_rows(model, self)


@dataclasses.dataclass(frozen=True)
class AdaptedBackbone:
    """The backbone of a `FeatureProblem`, as a job's pretrained model."""

    frozen: FeatureProblem
    preprocessors = None

    def job_fields(self, settings: Settings, replicas: int) -> dict[str, Any]:
        plan = fit_to_rows(_PLAN, settings, self.frozen.train.rows, replicas)
        shared: dict[str, Any] = {"fingerprint": self.frozen.fingerprint, "notes": self.frozen.notes}
        return {"problem": AdaptedProblem(**vars(self.frozen.raw) | shared), "plan": plan, "pretrained": self}

    def network(self, outputs: int, method: models.LayerFactory) -> keras.Model:
        """The head starts as a linear probe: a random one spoils the features (Kumar et al., 2022)."""
        backbone = self.frozen.backbone
        inputs, head = backbone.new_input(), keras.layers.Dense(outputs, name="head", dtype="float32")
        network = keras.Model(inputs, head(self.frozen.preprocess(backbone(inputs))), name="pretrained")
        x, y = self.frozen.train.arrays()
        if self.frozen.task == "classification" and outputs == len(np.unique(y)):
            probe = LogisticRegression(max_iter=500).fit(np.asarray(self.frozen.preprocess(x)), y)
            weights = [probe.coef_.T, probe.intercept_]
            head.set_weights([np.concatenate([-w, w], -1) / 2 for w in weights] if outputs == 2 else weights)
        return models.convert(network, method).network
