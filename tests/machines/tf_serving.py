"""Stands in for TF Serving, whose loader is in TensorFlow's wheel. `c_loader.py` is the server's process."""

import atexit
import functools
import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf
from tensorflow.core.protobuf import saved_model_pb2
from tensorflow_serving.apis import prediction_log_pb2


def graph_of(path):
    (graph,) = saved_model_pb2.SavedModel.FromString(Path(path, "saved_model.pb").read_bytes()).meta_graphs
    return graph


def warmup_requests(path):
    records = tf.data.TFRecordDataset(str(Path(path, "assets.extra/tf_serving_warmup_requests")))
    return [prediction_log_pb2.PredictionLog.FromString(r.numpy()).predict_log.request for r in records]


def serve(path, *requests, signature="serving_default"):
    """Loads an export, replays its warm-up, and returns its answer to each dict of inputs."""
    signatures, warmup = graph_of(path).signature_def, warmup_requests(path)
    assert warmup, "the export has no warm-up request"
    jobs = [
        _job(
            signatures[one.model_spec.signature_name], {k: tf.make_ndarray(v) for k, v in one.inputs.items()}
        )
        for one in warmup
    ]
    jobs += [_job(signatures[signature], inputs) for inputs in requests]
    server = _server()
    print(json.dumps({"path": str(path), "requests": jobs}), file=server.stdin, flush=True)
    reply = json.loads(server.stdout.readline())
    if "error" in reply:
        raise RuntimeError(reply["error"])
    return [
        {name: _array(*tensor) for name, tensor in answer.items()}
        for answer in reply["answers"][len(warmup) :]
    ]


def _array(dtype, shape, values):
    """Strings travel in hex, and come back as bytes, as TensorFlow's do."""
    return np.array(list(map(bytes.fromhex, values)) if dtype == "object" else values, dtype).reshape(shape)


def _job(signature, inputs):
    assert inputs.keys() == set(signature.inputs)
    fed = {}
    for name, info in signature.inputs.items():
        values = np.ravel(inputs[name]).tolist()
        if info.dtype == tf.string.as_datatype_enum:
            values = [tf.compat.as_bytes(value).hex() for value in values]
        fed[info.name] = (info.dtype, np.shape(inputs[name]), values)
    return {"inputs": fed, "outputs": {name: info.name for name, info in signature.outputs.items()}}


@functools.cache
def _server():
    if sys.platform != "linux":
        pytest.skip("loads the Linux build of TensorFlow's C library")
    command = [sys.executable, Path(__file__).with_name("c_loader.py"), Path(tf.__file__).parent]
    server = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
    atexit.register(server.communicate)  # It ends when its input does.
    return server
