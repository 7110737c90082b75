"""Size limits. Each is checked from sizes and headers, before the content is read."""

from bayesian_layers.data.errors import DataError

TEXT_BYTES = 2**29  # A CSV, TSV or JSON file.
CELLS = 50_000_000  # Rows times columns of a table.
ARRAY_BYTES = 2**31  # One source's arrays or images, decoded.
IMAGE_PIXELS = 64_000_000  # One image file.
MIN_ROWS = 10


def check_size(limit: int, size: float, unit: str, what: str, fix: str = "Use a sample of it.") -> None:
    """Raises if `size` is over `limit`."""
    if size > limit:
        raise DataError(f"{what} has {int(size):,} {unit}; the limit is {limit:,}. {fix}")
