"""Greedy generation in ONNX Runtime, from an fp32 or fp16 model exported with --kv-cache.

mhc-export MODEL --kv-cache --out model.onnx
mhc-export kernels model.onnx --target cpu --out kernels
python examples/generate.py model.onnx kernels/libmhc_ort.so MODEL "Once upon a time"

Give `none` as the library to run without kernels.
"""

import argparse
from collections.abc import Iterator
from itertools import islice

import numpy as np
import onnxruntime

DTYPES = {"tensor(float)": np.float32, "tensor(float16)": np.float16}


def open_session(model: str, library: str | None) -> onnxruntime.InferenceSession:
    """Load the file on the CPU, with the kernels of `library` if there is one."""
    options = onnxruntime.SessionOptions()
    if library:
        options.register_custom_ops_library(library)
    session = onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
    if not any(entry.name.startswith("past_key_values.") for entry in session.get_inputs()):
        raise SystemExit(
            f"{model}: has no cache inputs, so each step would need the whole text again. "
            "Export the model with --kv-cache."
        )
    return session


def empty_cache(session: onnxruntime.InferenceSession, batch: int) -> dict[str, np.ndarray]:
    """Zeros, with a size of 0 on each axis that grows."""
    return {
        entry.name: np.zeros(
            [batch, *(size if isinstance(size, int) else 0 for size in entry.shape[1:])],
            DTYPES[entry.type],
        )
        for entry in session.get_inputs()
        if entry.name.startswith("past_key_values.")
    }


def generate(
    session: onnxruntime.InferenceSession, input_ids: np.ndarray, attention_mask: np.ndarray
) -> Iterator[np.ndarray]:
    """Yield the next token of each row, without end. Prompts are padded on the left."""
    cache = empty_cache(session, len(input_ids))
    names = ["logits", *(name.replace("past_key_values", "present") for name in cache)]
    while True:
        feeds = {"input_ids": input_ids, "attention_mask": attention_mask, **cache}
        logits, *present = session.run(names, feeds)
        cache = dict(zip(cache, present, strict=True))
        input_ids = logits[:, -1:].argmax(-1)
        attention_mask = np.concatenate([attention_mask, np.ones_like(input_ids)], axis=1)
        yield input_ids[:, 0]


def main() -> None:
    """Print a prompt and its continuation."""
    from transformers import AutoTokenizer

    parser = argparse.ArgumentParser(description="Greedy generation in ONNX Runtime.")
    for name in ("model", "library", "tokenizer", "prompt"):
        parser.add_argument(name)
    parser.add_argument("--max-new-tokens", type=int, default=64)
    arguments = parser.parse_args()

    library = None if arguments.library == "none" else arguments.library
    session = open_session(arguments.model, library)
    tokenizer = AutoTokenizer.from_pretrained(arguments.tokenizer, trust_remote_code=False)
    tokens = tokenizer.encode(arguments.prompt)
    prompt = np.array([tokens], np.int64)
    steps = generate(session, prompt, np.ones_like(prompt))
    for (token,) in islice(steps, arguments.max_new_tokens):
        if token == tokenizer.eos_token_id:
            break
        tokens.append(int(token))
    print(tokenizer.decode(tokens))


if __name__ == "__main__":
    main()
