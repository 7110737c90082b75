from tests.linear_models import linear_model  # noqa: F401
