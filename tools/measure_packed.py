"""Exports and verifies a synthetic FP8 and FP4 DeepSeek V4 of real width, and reports memory.

    python -m tools.measure_packed FOLDER

The defaults need 2 GB in FOLDER. Everything is removed afterwards. Linux only.
"""

import tempfile
import time
from pathlib import Path

import typer

from tools.measure_memory import watched


def write_checkpoint(folder: Path, layers: int, experts: int, vocabulary: int) -> None:
    """DeepSeek V4 Flash's own sizes, but for these three."""
    import transformers

    from testkit.packed_hf import write_packed

    kinds = ["compressed_sparse_attention", "heavily_compressed_attention"]
    config = transformers.DeepseekV4Config(
        num_hidden_layers=layers,
        n_routed_experts=experts,
        vocab_size=vocabulary,
        layer_types=[kinds[layer % 2] for layer in range(layers)],
        mlp_layer_types=["hash_moe", *["moe"] * (layers - 1)],
    )
    write_packed(folder, transformers.DeepseekV4ForCausalLM, config)


def run(*arguments: str) -> tuple[int, float]:
    """The exit status of one command, and its seconds of CPU time."""
    from mhc_export.cli.app import run as command

    return command(list(arguments)), time.process_time()


def main(place: Path, layers: int = 2, experts: int = 12, vocabulary: int = 16000) -> None:
    """Print the sizes of the checkpoint and the file, and each command's time and peak memory."""
    with tempfile.TemporaryDirectory(dir=place) as scratch:
        source, out = Path(scratch, "model"), Path(scratch, "out", "model.onnx")
        out.parent.mkdir()
        watched(write_checkpoint, source, layers, experts, vocabulary)
        for name, paths in (("export", (source, "--out", out)), ("verify", (source, out))):
            (status, seconds), peak = watched(run, name, *map(str, paths))
            print(
                f"{name}: exit status {status}, {seconds:.0f} s of CPU time, "
                f"peak private memory {peak / 1e9:.2f} GB",
                flush=True,
            )
        given, written = (sum(f.stat().st_size for f in d.iterdir()) for d in (source, out.parent))
        print(f"checkpoint {given / 1e9:.3f} GB, file {written / given:.3f} times that")


if __name__ == "__main__":
    typer.run(main)
