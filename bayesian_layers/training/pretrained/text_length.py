"""How many tokens of each text a pretrained model reads."""

from collections.abc import Callable
from typing import Any

import numpy as np

from bayesian_layers.data import Dataset

_USUAL_LENGTH = 128
_MULTIPLE, _BATCH_SIZE = 32, 512


def choose_length(
    dataset: Dataset, count_tokens: Callable[[Any], Any], *, positions: int, given: int | None
) -> tuple[int, list[str]]:
    """Room for the longest text that is learned from, as far as the model goes; and the notes on that.

    Args:
        count_tokens: from a batch of texts to their lengths, which it may cut to `positions`.
        given: the user's `--max-length`.
    """
    batches = (texts for rows in (dataset.train, dataset.validation) for texts in rows.inputs(_BATCH_SIZE))
    lengths = np.concatenate([count_tokens(texts) for texts in batches])
    longest = int(lengths.max())
    length = given or min(max(_USUAL_LENGTH, -(-longest // _MULTIPLE) * _MULTIPLE), positions)
    if cut := int(np.sum((lengths > length) | (lengths >= positions))):
        cause = "all that the model can read" if length == positions else "see --max-length"
        return length, [
            f"{cut:,} of {len(lengths):,} texts are cut to their first {length} tokens ({cause})."
        ]
    if length > _USUAL_LENGTH and not given:
        return length, [f"The longest text has {longest} tokens, so {length} are read (see --max-length)."]
    return length, []
