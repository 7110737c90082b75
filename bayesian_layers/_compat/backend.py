"""Refuses Keras's other backends, on which the layers would fail later and obscurely."""

_OTHER_BACKENDS = ("jax", "torch", "openvino")


def require_tensorflow_backend() -> None:
    try:
        import keras
    except ModuleNotFoundError as error:
        if error.name not in _OTHER_BACKENDS:
            raise
        backend = error.name  # Keras is set to a backend that is not installed.
    else:
        backend = keras.config.backend()
    if backend != "tensorflow":
        raise ImportError(
            f"bayesian_layers needs Keras's TensorFlow backend, but Keras is set to {backend!r}. "
            "Set KERAS_BACKEND=tensorflow before Keras is imported."
        )
