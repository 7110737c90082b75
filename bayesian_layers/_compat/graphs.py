"""The one private API that reading a traced graph needs."""

import tensorflow as tf


def called_graph(op: tf.Operation, attribute: str) -> tf.Graph:
    """The graph of a function that `op` calls, such as a loop's `body`, with its `inputs` and `outputs`."""
    from tensorflow.python.framework.function_def_to_graph import function_def_to_graph

    function = op.graph._get_function(op.get_attr(attribute).name)
    with op.graph.as_default():  # Where the functions that it calls in turn are found.
        return function_def_to_graph(function.cached_definition)
