"""The products with stored matrices and the attention, on an emulated Arm CPU."""

import itertools
import shutil
import subprocess
from pathlib import Path

import pytest
import torch

from mhc_export.files import PLUGINS
from mhc_export.onnx.linear_ops import Storage
from mhc_export.weights.stored_matrices import as_stored
from testkit.compiling import compiled
from testkit.matrices import assert_attention, assert_product, attention_inputs, stack_of

ARM = "aarch64-linux-gnu"
# Outputs, depth and a block of scales: whole units, then blocks and a depth that cut units.
SHAPES = [(18, 576, (6, 64)), (7, 38, (1, 2))]


def test_products(command):
    """Matrix i has i + 1 rows, which reaches every routine, and the last has several groups."""
    torch.manual_seed(0)
    owners = torch.arange(7).repeat_interleave(torch.tensor([1, 2, 3, 4, 5, 6, 14]))
    request, cases = b"", []
    for (number, storage), (outputs, depth, block) in itertools.product(enumerate(Storage), SHAPES):
        stack, numbers = stack_of(storage, 7, outputs, depth, block)
        stored, x = as_stored(stack), torch.randn(len(owners), depth)
        tensors = [stored.codes, torch.empty(0) if stored.scales is None else stored.scales]
        data = [t.contiguous().view(torch.uint8).numpy().tobytes() for t in (*tensors, x, owners)]
        sizes = [*numbers.shape, *(stored.block or (outputs, depth)), len(x), *map(len, data[:2])]
        request += " ".join(map(str, [number, *sizes])).encode() + b"\n" + b"".join(data)
        cases.append((x, numbers[owners]))
    answer = subprocess.run(command, input=request, stdout=subprocess.PIPE, check=True).stdout
    results = torch.frombuffer(bytearray(answer), dtype=torch.float32)
    for result, case in zip(
        results.split([m[..., 0].numel() for _, m in cases]), cases, strict=True
    ):
        assert_product(result.view(len(owners), -1), *case)


@pytest.fixture(scope="module")
def command():
    if missing := [name for name in ("qemu-aarch64", f"{ARM}-g++") if not shutil.which(name)]:
        pytest.skip(f"{', '.join(missing)}: not installed")
    sources = [*(PLUGINS / "kernels/linear").iterdir(), *(PLUGINS / "kernels").glob("**/*.h")]
    files = {str(path.relative_to(PLUGINS)): path.read_bytes() for path in sorted(sources)}
    files["host.cc"] = Path(__file__).with_name("host.cc").read_bytes()
    flags = ["-std=c++17", "-I.", "-DMHC_ISA=neon", "-DMHC_ISA_neon", '-DISA="neon"']
    flags += ["-DRun_baseline=Run_neon", "-DAttend_baseline=Attend_neon"]  # one build is enough
    units = [name for name in files if name.endswith(".cc")]
    host = compiled("host", [f"{ARM}-g++", *flags, *units], files)
    return ["qemu-aarch64", "-L", f"/usr/{ARM}", host]


def test_attention(command):
    torch.manual_seed(0)
    sizes = batch, heads, tokens, _, width = 2, 5, 3, 131, 16
    inputs = attention_inputs(*sizes)
    request = " ".join(map(str, [-1, *sizes])).encode() + b"\n"
    request += b"".join(tensor.numpy().tobytes() for tensor in inputs.values())
    answer = subprocess.run(command, input=request, stdout=subprocess.PIPE, check=True).stdout
    result = torch.frombuffer(bytearray(answer), dtype=torch.float32)
    assert_attention(result.view(batch, tokens, heads, width), **inputs)
