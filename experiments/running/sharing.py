"""People share a run's folder, so what it says of the data names no path."""

import os
import re
from pathlib import Path
from typing import Any

from bayesian_layers.experiments.config import Settings


def file_name(source: str) -> str:
    """A path's last part. The name of a data set or of a model on a hub stays whole."""
    path = os.path.expanduser(source)
    return Path(os.path.abspath(path)).name if os.path.isabs(path) or os.path.exists(path) else source


def _short_names(settings: Settings) -> dict[str, str]:
    """For each way in which the run may spell one of its paths, a name that no other source has."""
    sources = (*settings.data, *settings.validation, *settings.test, *settings.ood)
    names: dict[str, str] = {}
    namesakes: dict[str, list[str]] = {}
    for source in map(str, filter(None, (*sources, settings.label_counts, settings.pretrained))):
        name, path = file_name(source), os.path.abspath(os.path.expanduser(source))
        if path not in (paths := namesakes.setdefault(name, [])):
            paths.append(path)
        for spelling in source, str(Path(source).expanduser()), path:
            if spelling != name and ("/" in spelling or os.sep in spelling):
                names[spelling] = f"{name} ({paths.index(path) + 1})" if paths.index(path) else name
    return names


def without_paths(content: Any, settings: Settings) -> Any:
    """JSON content, with each path of the run cut to its file's name."""
    names = _short_names(settings)
    paths = "|".join(map(re.escape, sorted(names, key=len, reverse=True)))

    def cut(part: Any) -> Any:
        if isinstance(part, dict):
            return {cut(key): cut(value) for key, value in part.items()}
        if isinstance(part, list | tuple):
            return [cut(value) for value in part]
        if isinstance(part, str | os.PathLike) and names:
            return re.sub(rf"(?<!\w)(?:{paths})(?!\w)", lambda found: names[found[0]], os.fspath(part))
        return part

    return cut(content)
