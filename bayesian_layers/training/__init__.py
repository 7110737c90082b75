"""`train(method, dataset, options)`: the one way from a `Dataset` to a trained model.

The estimators and the command both train through here. Each part imports only those listed below it.

| Part | Job |
|---|---|
| `flag.py`, `few_labels.py` | A model's `is_ood` flag; training on all of a few labels |
| `update.py` | What `partial_fit` does |
| `trainer.py`, `suitability.py` | `train`; and the refusal of a method that does not suit the data |
| `methods/` | A file for each method |
| `job.py` | What a method is given: the data, the plan, its networks and `fit` |
| `defaults.py`, `families.py`, `probes.py`, `cifar.py` | Every choice that the user left, with its reason |
| `unfamiliar.py`, `meter.py`, `trial.py` | How much to widen for blanks, new groups and later dates |
| `softening.py`, `class_shares.py` | The same for classes, which fall back on their shares |
| `noise.py`, `folds.py`, `out_of_fold.py` | What is fitted to held-out rows after the weights |
| `networks.py`, `coded_table.py`, `pretrained/` | The start of a network for each form of rows |
| `loop/` | Batches, the optimiser, and the call of Keras's `fit` |
| `options.py`, `plan.py`, `workspace.py` | What the user chose; what follows from it; where training runs |
"""

from typing import TYPE_CHECKING, Any

from bayesian_layers.training.options import TrainingOptions

if TYPE_CHECKING:
    from bayesian_layers.training.trainer import train

__all__ = ["TrainingOptions", "train"]


def __getattr__(name: str) -> Any:
    """`train` loads TensorFlow, for which the command's `--help` must not wait."""
    if name != "train":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from bayesian_layers.training.trainer import train

    return train
