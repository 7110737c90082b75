"""Fails when Keras or TensorFlow renames something that we override or read, which might else go unseen."""

import ast
import functools
import importlib
import inspect
import re
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf

import bayesian_layers as bl
from bayesian_layers._compat import keras_calls, private, sublayers

PACKAGE = Path(bl.__file__).parent
FOLDERS = {PACKAGE, PACKAGE / "models", PACKAGE / "experiments"}  # `rglob` does not follow the two links.
PRIVATE_MODULE = re.compile(r"keras\.src|tensorflow\.(python|compiler)")

# Only the base class calls these, so under a new name our version would silently never run.
OVERRIDDEN = {
    keras.Model: "_maybe_symbolic_build _flatten_metrics_in_order train_step test_step compute_metrics "
    "get_compile_config compile_from_config",
    keras.Layer: "build compute_mask compute_output_shape compute_output_spec get_build_config "
    "load_own_variables save_own_variables losses metrics",
    keras.Optimizer: "apply update_step finalize_variable_values",
    tf.saved_model.experimental.TrackableResource: "_create_resource _initialize",
}


@functools.cache
def modules():
    paths = {path for folder in FOLDERS for path in folder.rglob("*.py")}
    return {path: ast.parse(path.read_bytes()) for path in paths}


def private_imports(nodes):
    for node in nodes:
        if isinstance(node, ast.Import | ast.ImportFrom) and PRIVATE_MODULE.search(ast.unparse(node)):
            yield node


def outside_functions(node):
    for child in ast.iter_child_nodes(node):
        if not isinstance(child, ast.FunctionDef):
            yield child
            yield from outside_functions(child)


@pytest.fixture(scope="module")
def holders():
    """For each private attribute that we read, an object of the kind that we read it from."""
    network = keras.Sequential([keras.Input((2,)), keras.layers.Dense(2, "softmax")])
    network.compile("sgd", "mse", metrics=["mae"])
    network._compile_metrics.build(np.ones((1, 2)), np.ones((1, 2)))
    names = {
        network: "_compile_metrics",
        network._compile_metrics: "_flat_metrics _flat_weighted_metrics",
        network.layers[0]: "_flatten_layers _get_own_losses _build_shapes_dict _tracker _inbound_nodes "
        "_dtype_policy",
        network.optimizer: "_var_key _get_variable_index",
        network.outputs[0]: "_keras_history",
        tf.Graph(): "_get_function",
        tf.function(lambda: 0, autograph=False).get_concrete_function(): "_call_flat",
    }
    masked = keras.layers.Embedding(3, 2, mask_zero=True)(tf.constant([[1, 0]]))
    found = {name: holder for holder, listed in names.items() for name in listed.split()}
    return found | {"_keras_mask": masked}


@pytest.mark.parametrize("base", OVERRIDDEN, ids=lambda base: base.__name__)
def test_the_methods_that_we_override_exist(base):
    assert [name for name in OVERRIDDEN[base].split() if not hasattr(base, name)] == []


def test_keras_still_calls_the_private_steps_that_we_replace():
    steps = vars(private.TrainerBase)
    source = inspect.getsource(keras.Model.evaluate)
    assert {name for name in steps if f"self.{name}(" in source} == {
        "_maybe_symbolic_build",
        "_flatten_metrics_in_order",
    }


def test_the_private_attributes_that_we_read_exist(holders):
    assert [name for name, holder in holders.items() if not hasattr(holder, name)] == []


def test_every_private_attribute_that_we_read_is_checked_here_and_listed_in_the_manual(holders):
    nodes = [node for module in modules().values() for node in ast.walk(module)]
    attributes = [node for node in nodes if isinstance(node, ast.Attribute)]
    ours = {node.name for node in nodes if isinstance(node, ast.FunctionDef)}
    ours |= {node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)}
    stored = (node for node in attributes if isinstance(node.ctx, ast.Store))
    ours |= {node.attr for node in stored if ast.unparse(node.value) in ("self", "cls")}
    of_named_tuples = {"_asdict", "_fields", "_make", "_replace"}
    read = {node.attr for node in attributes if re.match("_[a-z]", node.attr)} - ours - of_named_tuples
    of_keras_hub = {"_maybe_initialized_tf"}  # It is not installed here; tests/hub runs its tokenizers.
    assert read - set(holders) - of_keras_hub == set()
    page = (
        Path(__file__).absolute().parents[2].joinpath("docs", "architecture.md").read_text(encoding="utf-8")
    )
    assert [name for name in (*holders, *of_keras_hub) if f"{name}`" not in page] == []


def test_private_modules_are_imported_only_inside_functions():
    assert [p for p, module in modules().items() if any(private_imports(outside_functions(module)))] == []


def test_what_we_import_from_private_modules_exists():
    imports = [node for module in modules().values() for node in private_imports(ast.walk(module))]
    assert imports
    for node in imports:
        names = [alias.name for alias in node.names]
        module = importlib.__import__(node.module, fromlist=names)
        assert all(hasattr(module, name) for name in names), ast.unparse(node)


def test_tensors_still_carry_their_mask_and_their_logits():
    """We read both with a default, so a new name would raise nothing."""
    embedded = keras.layers.Embedding(3, 2, mask_zero=True)(tf.constant([[1, 0]]))
    np.testing.assert_array_equal(private.keras_mask(embedded), [[True, False]])
    for activation in keras.activations.softmax, keras.activations.sigmoid:
        assert keras_calls.logits_behind(activation(embedded)) is embedded
    assert keras_calls.logits_behind(embedded) is None


def test_the_arguments_of_a_running_fit_can_be_read():
    found = []

    def look(logs):
        found.append(private.running_method(["fit"]))

    network = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1)])
    network.compile("sgd", "mse")
    callback = keras.callbacks.LambdaCallback(on_train_begin=look)
    network.fit(np.ones((2, 1)), np.ones(2), epochs=0, callbacks=[callback], verbose=0)
    ((method, arguments),) = found
    assert method == "fit" and {"x", "steps_per_epoch", "callbacks"} <= set(arguments)


def test_a_layer_can_see_whether_the_whole_model_is_training():
    seen = []
    look = keras.layers.Lambda(lambda x: seen.append(keras_calls.outermost_call().get("training")) or x)
    keras.Sequential([look])(tf.ones((1, 1)), training=True)
    assert seen[-1] is True


def test_keras_keeps_sublayers_in_no_list_that_we_do_not_know():
    class Block(keras.Model):
        def __init__(self):
            super().__init__()
            self.dense = keras.layers.Dense(1)

    assert [key for key, _ in sublayers.held_layers(Block())] == ["dense"]
