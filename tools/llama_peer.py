"""Converts a synthetic DeepSeek V4 with llama.cpp's own converter, and times its `llama-bench`."""

import json
import re
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest.mock import patch

# From the names that transformers saves to those of DeepSeek's release.
_RENAMED = {
    r"^model\.": "",
    "^embed_tokens": "embed",
    r"^hc_head\.hc_": "hc_head_",
    r"attn\.norm\.": "attn.kv_norm.",
}


def write_gguf(source: Path, checkpoint: Path, out: Path) -> None:
    """Convert `checkpoint` with the llama.cpp in the folder `source`. That rounds FP8 to int8."""
    from safetensors.torch import load_file, save_file

    sys.path[:0] = [str(source), str(source / "gguf-py")]
    import convert_hf_to_gguf
    from conversion.deepseek import DeepseekV4Model

    def no_tokenizer(model) -> None:
        model.gguf_writer.add_tokenizer_model("none")
        model.gguf_writer.add_vocab_size(config["vocab_size"])

    config = json.loads((checkpoint / "config.json").read_text())
    config["compress_ratios"] = [config["compress_rates"].get(k, 0) for k in config["layer_types"]]
    config["num_hash_layers"] = config["mlp_layer_types"].count("hash_moe")
    with TemporaryDirectory(dir=out.parent) as scratch:
        Path(scratch, "config.json").write_text(json.dumps(config))
        for shard in checkpoint.glob("*.safetensors"):
            tensors = {_released(name): tensor for name, tensor in load_file(shard).items()}
            save_file(tensors, Path(scratch, f"model-{shard.name}"))
        with (
            patch.object(sys, "argv", ["convert", scratch, "--outfile", str(out)]),
            patch.object(DeepseekV4Model, "set_vocab", no_tokenizer),
            patch("logging.basicConfig"),
        ):
            convert_hf_to_gguf.main()


def _released(name: str) -> str:
    for pattern, text in _RENAMED.items():
        name = re.sub(pattern, text, name)
    return name


def seconds(bench: Path, gguf: Path, threads: int, length: int, steps: int, runs: int) -> float:
    """Return the least time of a prompt of `length` tokens, or with `steps`, of a step after it."""
    sizes: Sequence[object] = ["-p", 0, "-d", length] if steps else ["-p", length]
    options = ["-m", gguf, "-t", threads, *sizes, "-n", steps, "-r", runs, "-o", "json"]
    warmup = ["--no-warmup"] * (runs == 1)
    result = subprocess.run([bench, *map(str, options), *warmup], capture_output=True, check=True)
    return min(json.loads(result.stdout)[0]["samples_ns"]) / 1e9 / (steps or 1)
