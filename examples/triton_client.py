"""Greedy generation through Triton, from a model that was packaged with --conversations.

mhc-export MODEL --kv-cache --last-logits --out chat.onnx
mhc-export package chat.onnx --out models --conversations 16
tritonserver --model-repository=models
python examples/triton_client.py http://localhost:8000 chat MODEL "Once upon a time"
"""

import argparse
import json
import urllib.error
import urllib.request
import uuid
from collections.abc import Iterator, Sequence

import numpy as np

# numpy has no bf16. Those 16 bits are the upper half of an fp32.
READERS = {
    "FP32": lambda data: np.frombuffer(data, "<f4"),
    "FP16": lambda data: np.frombuffer(data, "<f2"),
    "BF16": lambda data: (np.frombuffer(data, "<u2").astype("<u4") << 16).view("<f4"),
}


class Conversation:
    """One sequence of tokens, whose cache the server keeps until it ends."""

    def __init__(self, server: str, model: str) -> None:
        self.url = f"{server}/v2/models/{model}/infer"
        self.id = uuid.uuid4().hex  # whoever sends this id continues the conversation
        self.length = 0

    def send(self, tokens: Sequence[int], end: bool = False) -> np.ndarray:
        """Add `tokens`, and return the logits of the one that follows them."""
        feeds = {"input_ids": list(tokens), "attention_mask": [1] * (self.length + len(tokens))}
        request = {
            "parameters": {
                "sequence_id": self.id,
                "sequence_start": self.length == 0,
                "sequence_end": end,
            },
            "inputs": [
                {"name": name, "shape": [1, len(data)], "datatype": "INT64", "data": data}
                for name, data in feeds.items()
            ],
            "outputs": [{"name": "logits", "parameters": {"binary_data": True}}],
        }
        try:
            with urllib.request.urlopen(self.url, json.dumps(request).encode()) as response:
                header = response.read(int(response.headers["Inference-Header-Content-Length"]))
                (logits,), data = json.loads(header)["outputs"], response.read()
        except urllib.error.HTTPError as error:
            raise RuntimeError(f"{self.url}: {error.read().decode()}") from error
        self.length += len(tokens)
        return READERS[logits["datatype"]](data).reshape(logits["shape"])[0, -1]


def generate(
    server: str, model: str, prompt: Sequence[int], most: int, stop: int | None = None
) -> Iterator[int]:
    """Yield up to `most` tokens, until `stop`. Then give the conversation's place back."""
    conversation, tokens = Conversation(server, model), prompt
    for left in reversed(range(most)):
        tokens = [int(conversation.send(tokens, end=not left).argmax())]
        if tokens == [stop]:
            if left:
                conversation.send(tokens, end=True)
            return
        yield tokens[0]


def main() -> None:
    """Print a prompt and its continuation."""
    from transformers import AutoTokenizer

    parser = argparse.ArgumentParser(description="Greedy generation through Triton.")
    for name in ("server", "model", "tokenizer", "prompt"):
        parser.add_argument(name)
    parser.add_argument("--max-new-tokens", type=int, default=64)
    given = parser.parse_args()

    tokenizer = AutoTokenizer.from_pretrained(given.tokenizer, trust_remote_code=False)
    prompt = tokenizer.encode(given.prompt)
    new = generate(given.server, given.model, prompt, given.max_new_tokens, tokenizer.eos_token_id)
    print(tokenizer.decode([*prompt, *new]))


if __name__ == "__main__":
    main()
