"""Continues a text with transformers' own `generate`, on a file exported with --kv-cache.

mhc-export MODEL --kv-cache --out model.onnx
mhc-export kernels model.onnx --target cpu --out kernels
python examples/generate.py model.onnx kernels/libmhc_ort.so MODEL "Once upon a time"

Give `none` as the library to have one built, if the model needs any.
"""

import argparse

from transformers import AutoTokenizer, TextStreamer

from mhc_export import OnnxDecoder


def main() -> None:
    """Print a prompt and its continuation."""
    parser = argparse.ArgumentParser(description="Greedy generation in ONNX Runtime.")
    for name in ("model", "library", "tokenizer", "prompt"):
        parser.add_argument(name)
    parser.add_argument("--max-new-tokens", type=int, default=64)
    given = parser.parse_args()

    model = OnnxDecoder(given.model, None if given.library == "none" else given.library)
    tokenizer = AutoTokenizer.from_pretrained(given.tokenizer, trust_remote_code=False)
    model.generate(
        tokenizer.encode(given.prompt, return_tensors="pt"),
        streamer=TextStreamer(tokenizer, skip_special_tokens=True),
        max_new_tokens=given.max_new_tokens,
        eos_token_id=tokenizer.eos_token_id,
        do_sample=False,
    )


if __name__ == "__main__":
    main()
