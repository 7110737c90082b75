"""What the user has chosen."""

import dataclasses
from typing import Any

DEFAULT_BERT = "sentence-transformers/all-MiniLM-L6-v2"


@dataclasses.dataclass(frozen=True, kw_only=True)
class TrainingOptions:
    """Each is a flag of the command; see `experiments/cli/flags.py`. None leaves it to `defaults.py`."""

    model: str = "mlp"
    likelihood: Any = None
    heteroscedastic: bool = False
    ensemble_size: int = 4
    split_batch: bool = False
    diversity: str | None = None
    diversity_weight: float | None = None

    pretrained: str | None = None
    max_length: int | None = None
    pooling: str = "mean"
    image_size: int | None = None

    recipe: str | None = None
    epochs: int | None = None
    batch_size: int | None = None
    learning_rate: float | None = None
    kl_weight: float = 1.0
    crop_and_flip: bool = False
    augmix: bool = False
    samples: int = 32
    strategy: str = "default"
    seed: int = 0

    @property
    def architecture(self) -> str:
        """`mlp`, `lenet`, `wrn` or `bert`."""
        return self.model.split("-")[0]

    @property
    def names_backbone(self) -> bool:
        """Whether `pretrained` stands alone, and so puts a frozen backbone under images or text."""
        return self.model == "mlp" and self.pretrained is not None

    @property
    def names_likelihood(self) -> bool:
        return self.likelihood is not None or self.heteroscedastic
