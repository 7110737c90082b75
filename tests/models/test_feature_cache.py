"""The cache of features gives the computed values, whatever happens to its file."""

import numpy as np
import pytest

from bayesian_layers.models.backbones.feature_cache import cache_folder, cached

ROWS = np.random.default_rng(0).normal(size=(48, 64)).astype("float32")


@pytest.fixture(autouse=True)
def own_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("KERAS_HOME", str(tmp_path))


def rows_computed():
    counts = []

    def compute(rows):
        counts.append(len(rows))
        return np.tanh(rows)

    with cached(compute, "key") as encode:
        np.testing.assert_array_equal(np.concatenate([*map(encode, np.split(ROWS, 3))]), np.tanh(ROWS))
    return sum(counts)


def test_only_a_damaged_row_is_computed_again():
    assert [rows_computed(), rows_computed()] == [48, 0]
    path = cache_folder() / "key.sqlite"
    path.write_bytes(path.read_bytes().replace(np.tanh(ROWS)[20, 5:8].tobytes(), bytes(12)))
    assert [rows_computed(), rows_computed()] == [1, 0]


def test_damage_anywhere_in_the_file_changes_no_feature():
    rows_computed()
    path, random = cache_folder() / "key.sqlite", np.random.default_rng(0)
    whole = path.read_bytes()
    # The header, the table's definition, the start of each page, and anywhere.
    places = [*range(0, 100, 6), *range(3950, 4096, 12), *range(0, len(whole), 4096)]
    for place in [*places, *random.integers(len(whole), size=10)]:
        for content in whole[:place], whole[:place] + random.bytes(12) + whole[place + 12 :]:
            path.write_bytes(content)
            assert any(rows_computed() == 0 for _ in range(3))  # A new file lacks the earlier batches.
