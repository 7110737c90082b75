"""Notes on the data, as they are stored: they quote no cell."""

import re

from bayesian_layers.data.errors import listed
from bayesian_layers.data.schema import Schema

_QUOTED = r"""(?<!\w)(?:'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*")"""
_OWN_WORDS = ("point", "comma", "dmy", "mdy", "id", "date", "category")  # Quoted by notes, not cells.


def without_cells(note: str, schema: Schema) -> str:
    """A note on the data, with `…` for all that it quotes but the model does not hold."""
    categories = [value for values in schema.categories.values() for value in values]
    held = [*schema.header, *schema.columns, schema.target, *schema.class_names, *categories, *_OWN_WORDS]
    kept = {*map(repr, map(str, held)), *(listed([value]) for value in held)}
    return re.sub(_QUOTED, lambda found: found[0] if found[0] in kept else "…", note)
