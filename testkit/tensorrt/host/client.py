"""Gives jobs to host.cc, and reads what it reports."""

import os
import subprocess
import tempfile
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import torch

from mhc_export.spec import ATTRIBUTE_TYPES, Spec

EVERY_TACTIC, AUTO_TACTIC = 0, 1
# nvinfer1::DataType, and nvinfer1::PluginFieldType
_TYPES = {torch.float32: 0, torch.float16: 1, torch.int32: 3, torch.bfloat16: 7}
_FIELD_TYPES = {"float16": 0, "float32": 1, "float64": 2, "int32": 5, "uint8": 6, "int64": 10}


def fields_of(spec):
    """The plugin fields of `spec`, as TensorRT's parser gives them."""
    return [
        (name, np.array([value], np.int32 if ATTRIBUTE_TYPES[name] is int else np.float32))
        for name, value in spec.attributes.items()
    ]


@dataclass
class Job:
    """One plugin to create, build and run."""

    spec: Spec
    inputs: dict
    token_axes: int = 1  # they are dynamic
    tactic: int = AUTO_TACTIC
    fields: list | None = None  # names with arrays, if not the spec's


@dataclass
class Result:
    """What the host saw of one job."""

    metadata: str = ""
    timing_id: str = ""
    offered: list = field(default_factory=list)  # tactics
    outputs: dict = field(default_factory=dict)  # by tactic, then by slot
    refused: str = ""  # the call that failed, and the plugin's message
    logged: str = ""  # the messages of a job that was not refused


def run(host, library, jobs, **variables):
    """A `Result` for each job, from one process with these environment variables."""
    with tempfile.TemporaryDirectory() as scratch:
        folders = [Path(scratch, str(index)) for index in range(len(jobs))]
        for job, folder in zip(jobs, folders, strict=True):
            _write(job, folder)
        options = "detect_leaks=0:detect_stack_use_after_return=0:quarantine_size_mb=16"
        ended = subprocess.run(
            [host, library, *folders],
            env=os.environ | {"ASAN_OPTIONS": options} | variables,
            capture_output=True,
            text=True,
        )
        if ended.returncode:
            raise RuntimeError(f"the host ended with status {ended.returncode}: {ended.stderr}")
        return list(map(_read, jobs, folders))


def _write(job, folder):
    folder.mkdir()
    fields = fields_of(job.spec) if job.fields is None else job.fields
    words = [job.spec.op.name, job.spec.size.namespace, job.tactic, len(fields)]
    for index, (name, array) in enumerate(fields):
        (folder / f"field{index}").write_bytes(array.tobytes())
        words += [name, _FIELD_TYPES[array.dtype.name], array.size, f"field{index}"]
    words.append(len(job.inputs))
    for index, (slot, tensor) in enumerate(job.inputs.items()):
        content = tensor.contiguous().reshape(-1).view(torch.uint8).numpy().tobytes()
        (folder / f"input{index}").write_bytes(content)
        dynamic = 0 if slot.is_parameter else job.token_axes
        words += [_TYPES[tensor.dtype], dynamic, tensor.ndim, *tensor.shape]
    (folder / "job").write_text(" ".join(map(str, words)))


def _read(job, folder):
    result, described = Result(), []
    dtypes = {code: dtype for dtype, code in _TYPES.items()}
    for line in (folder / "report").read_text().splitlines():
        match line.partition(" "):
            case "metadata", _, text:
                result.metadata = text
            case "timing", _, text:
                result.timing_id = text
            case "refused", _, text:
                result.refused = text
            case "logged", _, text:
                result.logged = text
            case "offered", _, text:
                result.offered = list(map(int, text.split()))
            case "output", _, text:
                code, *shape = map(int, text.split())
                described.append((dtypes[code], shape))
            case "ran", _, tactic:
                result.outputs[int(tactic)] = {
                    slot: _tensor(folder / f"output{index}_{tactic}", *described[index])
                    for index, slot in enumerate(job.spec.op.outputs)
                }
    return result


def _tensor(path, dtype, shape):
    tensor = torch.empty(shape, dtype=dtype)
    if tensor.numel():
        tensor.view(-1).view(torch.uint8).numpy()[:] = np.fromfile(path, np.uint8)
    return tensor
