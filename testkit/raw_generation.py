"""Greedy generation in ONNX Runtime alone, as the docs describe a file's cache to any client."""

from collections.abc import Iterator

import numpy as np
import onnxruntime

DTYPES = {"tensor(float)": np.float32, "tensor(float16)": np.float16}


def open_session(model: str, library: str | None) -> onnxruntime.InferenceSession:
    """Load the file on the CPU, with the kernels of `library` if there is one."""
    options = onnxruntime.SessionOptions()
    if library:
        options.register_custom_ops_library(library)
    return onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])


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
