"""The choices that a recipe reads."""

import dataclasses


@dataclasses.dataclass(frozen=True, kw_only=True)
class TrainingOptions:
    """Each is a flag of the command; see `experiments/cli/flags.py`. None leaves the choice to the data."""

    model: str = "mlp"
    likelihood: str | None = None
    heteroscedastic: bool = False
    ensemble_size: int = 4
    split_batch: bool = False
    diversity: str | None = None
    diversity_weight: float | None = None

    recipe: str | None = None
    epochs: int | None = None
    batch_size: int | None = None
    learning_rate: float | None = None
    kl_weight: float = 1.0
    crop_and_flip: bool = False
    augmix: bool = False
    samples: int = 32
    strategy: str = "default"

    @property
    def architecture(self) -> str:
        """`mlp`, `lenet`, `wrn` or `bert`."""
        return self.model.split("-")[0]
