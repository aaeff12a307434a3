"""Stands in for Triton's ONNX Runtime backend, on the CPU. The server runs it as `model.py`.

Like NVIDIA's, it opens the config's libraries, joins a batch's requests along the first axis, and
takes a tensor of shape [1] for a scalar. Tensors pass as DLPack, since the server predates numpy 2.
"""

import json
from pathlib import Path

import numpy as np
import onnxruntime as ort
import triton_python_backend_utils as triton


class TritonPythonModel:
    def initialize(self, arguments):
        config, options = json.loads(arguments["model_config"]), ort.SessionOptions()
        options.intra_op_num_threads = 1
        for library in config.get("model_operations", {}).get("op_library_filename", ()):
            options.register_custom_ops_library(library)
        file = Path(arguments["model_repository"], arguments["model_version"], "model.onnx")
        self.session = ort.InferenceSession(file, options, ["CPUExecutionProvider"])
        self.batches = config["max_batch_size"] > 0

    def execute(self, requests):
        feeds = [self.feeds(request) for request in requests]
        if not self.batches:
            return [self.response(self.session.run(None, one)) for one in feeds]
        joined = {name: np.concatenate([one[name] for one in feeds]) for name in feeds[0]}
        ends = np.cumsum([len(next(iter(one.values()))) for one in feeds])[:-1]
        parts = [np.split(output, ends) for output in self.session.run(None, joined)]
        return [self.response(outputs) for outputs in zip(*parts, strict=True)]

    def feeds(self, request):
        feeds = {}
        for given in self.session.get_inputs():
            array = np.from_dlpack(triton.get_input_tensor_by_name(request, given.name))
            feeds[given.name] = array if given.shape else array.reshape(())
        return feeds

    def response(self, arrays):
        return triton.InferenceResponse(
            [
                triton.Tensor.from_dlpack(output.name, np.array(array, ndmin=1))
                for output, array in zip(self.session.get_outputs(), arrays, strict=True)
            ]
        )
