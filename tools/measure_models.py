"""Times two whole models in ONNX Runtime, with and without the CPU kernels.

python -m tools.measure_models
"""

import tempfile
from pathlib import Path

import torch

from examples.small_model import plain_model
from mhc_export import export
from mhc_export.cli.app import run
from testkit.tiny_hf import deepseek_v4

SUBLAYERS = {
    "num_attention_heads": 16,
    "head_dim": 128,
    "index_head_dim": 64,
    "q_lora_rank": 256,
    "o_lora_rank": 256,
    "moe_intermediate_size": 512,
    "n_routed_experts": 8,
}
MODELS = {
    "small_model": (plain_model(h=256, depth=6), torch.randint(50, (2, 7))),
    "deepseek_v4": (deepseek_v4(h=1024, **SUBLAYERS), None),
}

with tempfile.TemporaryDirectory() as folder:
    for name, (model, inputs) in MODELS.items():
        path = export(model, inputs, Path(folder, f"{name}.onnx")).path
        run(["bench", str(path), "--threads", "2", "--seconds", "2"])
