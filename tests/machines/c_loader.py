"""Serves SavedModels as TF Serving does: through TensorFlow's C++ loader, with XLA off, from eight threads.

Usage: c_loader.py TENSORFLOW_FOLDER. Each line of standard input is a job in JSON, and gets a line in reply.
It imports neither TensorFlow nor this package. `tf_serving.py` is its client.
"""

import ctypes
import json
import sys
from concurrent.futures import ThreadPoolExecutor
from ctypes import POINTER, c_char_p, c_int, c_int64, c_size_t, c_void_p
from pathlib import Path

import numpy as np

library = ctypes.CDLL(str(Path(sys.argv[1], "libtensorflow_cc.so.2")))
library["_ZN10tensorflow21DisableXlaCompilationEv"]()  # tensorflow::DisableXlaCompilation()

STRING, STRING_BYTES = 7, 24
NUMBERS = {1: np.float32, 2: np.float64, 3: np.int32, 4: np.uint8, 9: np.int64, 10: np.bool_}


class Endpoint(ctypes.Structure):
    _fields_ = (("operation", c_void_p), ("index", c_int))


def api(name, result, *arguments):
    function = getattr(library, f"TF_{name}")
    function.restype, function.argtypes = result, arguments
    return function


def checked(function, *arguments):
    status = api("NewStatus", c_void_p)()
    result = function(*arguments, status)
    if api("GetCode", c_int, c_void_p)(status):
        raise RuntimeError(api("Message", c_char_p, c_void_p)(status).decode())
    return result


def to_tensor(dtype, shape, values):
    content = (
        bytes(STRING_BYTES * len(values)) if dtype == STRING else np.array(values, NUMBERS[dtype]).tobytes()
    )
    allocate = api("AllocateTensor", c_void_p, c_int, POINTER(c_int64), c_int, c_size_t)
    tensor = allocate(dtype, (c_int64 * len(shape))(*shape), len(shape), len(content))
    start = api("TensorData", c_void_p, c_void_p)(tensor)
    ctypes.memmove(start, content, len(content))  # Zeros make an empty string.
    for place, text in enumerate(map(bytes.fromhex, values) if dtype == STRING else ()):
        api("StringCopy", None, c_void_p, c_char_p, c_size_t)(start + STRING_BYTES * place, text, len(text))
    return tensor


def from_tensor(tensor):
    rank, dtype = api("NumDims", c_int, c_void_p)(tensor), api("TensorType", c_int, c_void_p)(tensor)
    start, size = (
        api("TensorData", c_void_p, c_void_p)(tensor),
        api("TensorByteSize", c_size_t, c_void_p)(tensor),
    )
    shape = [api("Dim", c_int64, c_void_p, c_int)(tensor, axis) for axis in range(rank)]
    if dtype == STRING:
        places = range(np.prod(shape, dtype=int))
        return "object", shape, [string_at(start + STRING_BYTES * place).hex() for place in places]
    values = np.frombuffer(ctypes.string_at(start, size), NUMBERS[dtype])
    return values.dtype.name, shape, values.tolist()


def string_at(address):
    size = api("StringGetSize", c_size_t, c_void_p)(address)
    return ctypes.string_at(api("StringGetDataPointer", c_void_p, c_void_p)(address), size)


def serve(path, requests):
    graph, options = api("NewGraph", c_void_p)(), api("NewSessionOptions", c_void_p)()
    load = api(
        "LoadSessionFromSavedModel", c_void_p, c_void_p, c_void_p, c_char_p, c_void_p, c_int, *[c_void_p] * 3
    )
    session = checked(load, options, None, path.encode(), (c_char_p * 1)(b"serve"), 1, graph, None)
    find = api("GraphOperationByName", c_void_p, c_void_p, c_char_p)
    run = api(
        "SessionRun",
        None,
        c_void_p,
        c_void_p,
        *[c_void_p, c_void_p, c_int] * 2,
        c_void_p,
        c_int,
        c_void_p,
        c_void_p,
    )

    def endpoints(names):
        parts = [name.split(":") for name in names]
        return (Endpoint * len(parts))(*((find(graph, name.encode()), int(index)) for name, index in parts))

    def answer(request):
        inputs, outputs = request["inputs"], request["outputs"]
        fed = (c_void_p * len(inputs))(*(to_tensor(*tensor) for tensor in inputs.values()))
        results = (c_void_p * len(outputs))()
        feeds, fetches = (
            (endpoints(inputs), fed, len(fed)),
            (endpoints(outputs.values()), results, len(results)),
        )
        checked(run, session, None, *feeds, *fetches, None, 0, None)
        return dict(zip(outputs, map(from_tensor, results), strict=True))

    with ThreadPoolExecutor(8) as pool:
        answers = list(pool.map(answer, requests))
    checked(api("DeleteSession", None, c_void_p, c_void_p), session)
    return answers


for line in sys.stdin:
    try:
        reply = {"answers": serve(**json.loads(line))}
    except RuntimeError as error:
        reply = {"error": str(error)}
    assert not {"tensorflow", "bayesian_layers"} & sys.modules.keys()
    print(json.dumps(reply), flush=True)
