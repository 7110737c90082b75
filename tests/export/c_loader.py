"""Serves a SavedModel through TensorFlow's C API, the loader that TF Serving uses, from eight threads.

Usage: c_loader.py TENSORFLOW_FOLDER JOBS.json. It imports neither TensorFlow nor this package.
"""

import ctypes
import json
import sys
from concurrent.futures import ThreadPoolExecutor
from ctypes import POINTER, byref, c_char_p, c_int, c_int64, c_size_t, c_void_p
from pathlib import Path

import numpy as np

library = ctypes.CDLL(str(Path(sys.argv[1], "libtensorflow_cc.so.2")))


class Output(ctypes.Structure):
    _fields_ = (("operation", c_void_p), ("index", c_int))


def api(name, result, *arguments):
    function = getattr(library, f"TF_{name}")
    function.restype, function.argtypes = result, arguments
    return function


def check(status):
    assert not api("GetCode", c_int, c_void_p)(status), api("Message", c_char_p, c_void_p)(status)


def serve(job):
    graph, status = api("NewGraph", c_void_p)(), api("NewStatus", c_void_p)()
    load = api(
        "LoadSessionFromSavedModel", c_void_p, c_void_p, c_void_p, c_char_p, c_void_p, c_int, *[c_void_p] * 3
    )
    options = api("NewSessionOptions", c_void_p)()
    session = load(options, None, job["path"].encode(), (c_char_p * 1)(b"serve"), 1, graph, None, status)
    check(status)
    find = api("GraphOperationByName", c_void_p, c_void_p, c_char_p)

    def endpoint(name):
        operation, index = name.split(":")
        return Output(find(graph, operation.encode()), int(index))

    source, count = endpoint(job["input"]), len(job["outputs"])
    sinks = (Output * count)(*map(endpoint, job["outputs"].values()))
    allocate = api("AllocateTensor", c_void_p, c_int, POINTER(c_int64), c_int, c_size_t)
    data, size = api("TensorData", c_void_p, c_void_p), api("TensorByteSize", c_size_t, c_void_p)
    run = api(
        "SessionRun",
        None,
        *[c_void_p] * 4,
        c_int,
        c_void_p,
        c_void_p,
        c_int,
        c_void_p,
        c_int,
        c_void_p,
        c_void_p,
    )

    def request(rows):
        x, status = np.array(job["x"], np.float32)[:rows], api("NewStatus", c_void_p)()
        tensor = c_void_p(allocate(1, (c_int64 * x.ndim)(*x.shape), x.ndim, x.nbytes))
        ctypes.memmove(data(tensor), x.ctypes.data, x.nbytes)
        results = (c_void_p * count)()
        run(session, None, byref(source), byref(tensor), 1, sinks, results, count, None, 0, None, status)
        check(status)
        values = [np.frombuffer(ctypes.string_at(data(r), size(r)), np.float32).tolist() for r in results]
        return dict(zip(job["outputs"], values, strict=True))

    with ThreadPoolExecutor(8) as pool:
        return list(pool.map(request, job["sizes"]))


answers = [serve(job) for job in json.loads(Path(sys.argv[2]).read_text())]
assert not {"tensorflow", "bayesian_layers"} & sys.modules.keys()
print(json.dumps(answers))
