"""Pretrained models, and the form that each gives to a dataset's rows."""

from bayesian_layers.data import Dataset
from bayesian_layers.training.options import TrainingOptions
from bayesian_layers.training.pretrained.backbone import as_features
from bayesian_layers.training.pretrained.bert import as_tokens


def with_pretrained(dataset: Dataset, options: TrainingOptions) -> Dataset:
    """The dataset as the methods see it under `--model bert` or `--pretrained`; else as it is."""
    if dataset.pretrained:
        return dataset
    if options.architecture == "bert":
        return as_tokens(dataset, options)
    if options.names_backbone and dataset.kind in ("image", "text"):
        return as_features(dataset, options)
    if options.pretrained:
        return dataset.with_notes(
            "--pretrained is not used. It is for images or a --text-column, alone or with --model bert."
        )
    return dataset
