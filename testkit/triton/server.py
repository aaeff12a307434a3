"""Starts the real Triton Inference Server from nvidia-pytriton's wheel, on loopback only.

That wheel has no ONNX Runtime backend, so backend.cc stands in for it. To use NVIDIA's own,
set MHC_TEST_TRITON_BACKENDS to the folder that holds its `onnxruntime` folder.
"""

import http.client
import json
import os
import shutil
import socket
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np
import onnxruntime

from mhc_export.errors import UnavailableError
from mhc_export.toolchain import cxx, ort_headers

# tools/setup installs it apart from the main packages, as it pins old versions of several.
_WHEEL = Path(sys.prefix, "apart/triton")
_SERVER = _WHEEL / "pytriton/tritonserver/bin/tritonserver"
_LOOPBACK, _START_S = "127.0.0.1", 60
_TYPES = {"FP32": np.float32, "INT64": np.int64}


class Client:
    """Speaks Triton's HTTP protocol, in JSON."""

    def __init__(self, port, process):
        self._port, self.url, self.pid = port, f"http://{_LOOPBACK}:{port}", process.pid

    def call(self, path, body=None):
        """The answer to a GET, or to a POST of `body`. An error's status raises RuntimeError."""
        connection = http.client.HTTPConnection(_LOOPBACK, self._port, timeout=_START_S)
        try:
            connection.request("POST" if body else "GET", f"/v2/{path}", body and json.dumps(body))
            response = connection.getresponse()
            content = response.read()
        finally:
            connection.close()
        if response.status != 200:
            raise RuntimeError(f"{path}: {response.status} {content.decode()}")
        return json.loads(content or "null")

    def infer(self, model, parameters=None, /, **arrays):
        """The outputs by name. `parameters` are the request's, such as its `sequence_id`."""
        names = {np.dtype(dtype): name for name, dtype in _TYPES.items()}
        inputs = [
            {"name": name, "shape": a.shape, "datatype": names[a.dtype], "data": a.ravel().tolist()}
            for name, a in arrays.items()
        ]
        request = {"inputs": inputs, "parameters": parameters or {}}
        outputs = self.call(f"models/{model}/infer", request)["outputs"]
        return {
            o["name"]: np.array(o.get("data", []), _TYPES[o["datatype"]]).reshape(o["shape"])
            for o in outputs
        }

    def executions(self, model):
        """How often the model has run. Requests that were joined count once."""
        return self.call(f"models/{model}/stats")["model_stats"][0]["execution_count"]


@contextmanager
def serving(repository, scratch):
    """A `Client` of a server that has loaded every model in `repository`."""
    if not _SERVER.is_file():
        raise UnavailableError(f"{_SERVER}: is missing. Run tools/setup, on x86-64 Linux.")
    backends = os.environ.get("MHC_TEST_TRITON_BACKENDS") or _stand_in(scratch / "backends")
    with socket.socket() as probe:
        probe.bind((_LOOPBACK, 0))
        port = probe.getsockname()[1]
    command = [_SERVER, f"--model-repository={repository}"]
    command += [f"--backend-directory={backends}", "--exit-timeout-secs=5"]
    command += [f"--http-address={_LOOPBACK}", f"--http-port={port}"]
    command += ["--allow-grpc=false", "--allow-metrics=false"]
    (runtime,) = Path(onnxruntime.__file__).parent.glob("capi/libonnxruntime.so.*")
    environment = os.environ | {
        "MHC_TEST_ONNXRUNTIME": str(runtime),
        "LD_LIBRARY_PATH": f"{_WHEEL}/nvidia_pytriton.libs",
    }
    log = scratch / "server.log"
    with log.open("wb") as file:
        process = subprocess.Popen(command, env=environment, stdout=file, stderr=file)
    try:
        client, deadline = Client(port, process), time.monotonic() + _START_S
        while not _is_ready(client):
            if process.poll() is not None or time.monotonic() > deadline:
                raise RuntimeError(f"The server did not start:\n{log.read_text()}")
            time.sleep(0.05)
        yield client
    finally:
        process.terminate()
        process.wait()


def _is_ready(client):
    with suppress(ConnectionError, RuntimeError):
        return client.call("health/ready") is None
    return False


def _stand_in(backends):
    """A folder of backends, in which `onnxruntime` is our own."""
    include = ort_headers.include_dir()
    flags = ["-std=c++17", f"-I{include}", "-ldl"]
    built = cxx.shared_object(Path(__file__).with_name("backend.cc"), flags, "a stand-in backend")
    (backends / "onnxruntime").mkdir(parents=True)
    shutil.copyfile(built, backends / "onnxruntime/libtriton_onnxruntime.so")
    return backends
