from tests.linear_models import classes, line, linear_model  # noqa: F401
