"""`generate`: answers from a decoder that was exported with `--kv-cache`."""

import math
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from mhc_export.errors import InputError, needing_transformers
from mhc_export.files import user_path
from mhc_export.generation.folder import model_in
from mhc_export.progress import log, step

if TYPE_CHECKING:
    from mhc_export.generation.conversation import Answer


def generate(
    path: Path | str,
    prompts: str | Iterable[str],
    *,
    system: str | None = None,
    max_new_tokens: int | None = None,
    temperature: float | None = None,
    seed: int | None = None,
    tokenizer: Path | str | None = None,
    library: Path | str | None = None,
    threads: int | None = None,
    on_text: Callable[[str], object] | None = None,
    on_answer: Callable[["Answer"], object] | None = None,
) -> list["Answer"]:
    """Answer a prompt, or each turn of a conversation. For more control, use `OnnxDecoder`.

    Args:
        path: The folder that `export` wrote, or an ONNX file with a cache.
        prompts: One prompt, or the user's turns. Each is taken once the last is answered.
        system: A system message, for a tokenizer that has a chat template.
        max_new_tokens: The longest answer. By default the model's own setting, or 512.
        temperature: 0 takes the likeliest token. By default, the model's own settings apply.
        seed: Seeds torch, for sampling.
        tokenizer: A folder that holds the tokenizer. By default, that of the file.
        library: A kernel library, or the folder that `kernels` wrote. By default the one that
            was exported with the file, or else a cached build.
        threads: How many ONNX Runtime may use. By default, one for each core.
        on_text: Called with each piece of an answer, as it comes.
        on_answer: Called with each finished answer.

    Returns:
        The answers, with their speeds.

    Raises:
        InputError: The file, the tokenizer or a setting is at fault, or the text is too long.
        UnavailableError: transformers, the file's runtime or a compiler is missing.
    """
    for name, count in (("--max-new-tokens", max_new_tokens), ("--threads", threads)):
        if count is not None and count < 1:
            raise InputError(f"{name} {count} is not a positive number.")
    settings: dict[str, Any] = {"max_new_tokens": max_new_tokens}
    if temperature is not None:
        if not 0 <= temperature < math.inf:
            raise InputError(f"--temperature {temperature} is not 0 or a positive number.")
        settings |= {"do_sample": temperature > 0, "temperature": float(temperature or 1)}
    file = model_in(user_path(path))
    with needing_transformers("generate"), step(f"Opening {file.name}"):
        import torch

        from mhc_export.generation.conversation import Conversation
        from mhc_export.generation.decoder import OnnxDecoder
        from mhc_export.generation.settings import tokenizer_in

        decoder = OnnxDecoder(file, library, threads)
        words = tokenizer_in(user_path(tokenizer) if tokenizer else file.parent)
    conversation, answers = Conversation(decoder, words, system), []
    if not words.chat_template:
        log.info("The tokenizer has no chat template, so the model continues the text.")
    if seed is not None:
        torch.manual_seed(seed % 2**64)
    for prompt in [prompts] if isinstance(prompts, str) else prompts:
        answers.append(conversation.say(prompt, on_text, **settings))
        if on_answer:
            on_answer(answers[-1])
    return answers
