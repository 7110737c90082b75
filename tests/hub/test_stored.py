import pytest

from tests.formats.test_formats import ADDED, assert_answers_as_stored


@pytest.mark.parametrize("name", ["image", "image-lora", "text"])
def test_a_stored_model_on_a_backbone_answers_as_it_did(hub, name):
    assert_answers_as_stored(ADDED / "backbones" / f"{name}.keras")
