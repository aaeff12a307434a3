"""A conversation with a decoder, in which each turn reads only the tokens that are new."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from itertools import takewhile
from typing import Any

import jinja2
import torch
from transformers import TextStreamer

from mhc_export.errors import InputError
from mhc_export.failures import first_line
from mhc_export.generation.decoder import OnnxDecoder
from mhc_export.generation.steps import Cache

MAX_NEW_TOKENS = 512  # unless the caller or the model's settings say otherwise


@dataclass(frozen=True)
class Answer:
    """One reply, and how fast it came."""

    text: str
    tokens: tuple[int, ...]
    cut_short: bool  # it reached the limit of tokens before the model ended it
    prompt_tokens: int  # how many tokens were read in this turn
    cached_tokens: int  # how many came from the cache of earlier turns
    first_token_seconds: float
    tokens_per_second: float | None  # counted from the first token; None if it was the only one

    def summary(self) -> str:
        """Describe the answer's length and speed, as the command prints it."""
        rate = f", {self.tokens_per_second:.1f} a second" if self.tokens_per_second else ""
        cached = f" after {self.cached_tokens} in the cache" * bool(self.cached_tokens)
        return (
            f"{len(self.tokens)} tokens{rate}. The prompt's {self.prompt_tokens} tokens{cached} "
            f"took {self.first_token_seconds:.2f} s."
            + " The answer was cut short at the limit of tokens."
            * self.cut_short
        )


class Conversation:
    """Writes turns in the tokenizer's chat template. With no template, it continues one text."""

    def __init__(self, decoder: OnnxDecoder, tokenizer: Any, system: str | None = None) -> None:
        if system and not tokenizer.chat_template:
            raise InputError("--system needs a chat template, which this tokenizer lacks.")
        self._decoder, self._tokenizer = decoder, tokenizer
        self._messages = [{"role": "system", "content": system}] if system else []
        self._cache, self._tokens = Cache(), list[int]()

    def say(
        self, prompt: str, on_text: Callable[[str], object] | None = None, **settings: Any
    ) -> Answer:
        """Answer `prompt`. `on_text` gets each piece, and `settings` go to `generate`."""
        messages = [*self._messages, {"role": "user", "content": prompt}]
        tokens = self._encoded(messages)
        self._check(tokens)
        settings = self._completed(settings, len(tokens))
        # A template may write an earlier answer otherwise than the model did.
        pairs = zip(self._tokens, tokens[:-1], strict=False)
        shared = sum(1 for _ in takewhile(lambda pair: pair[0] == pair[1], pairs))
        self._decoder.stepper.rewind(self._cache, shared)
        cached, self._tokens = self._cache.length, self._tokens[:shared]

        ids, streamer = torch.tensor([tokens]), _Timer(self._tokenizer, on_text)
        given = {"attention_mask": torch.ones_like(ids), "cache": self._cache}
        result: Any = self._decoder.generate(ids, streamer=streamer, **given, **settings)
        self._tokens = result[0].tolist()
        new = self._tokens[len(tokens) :]
        text = self._tokenizer.decode(new, skip_special_tokens=True)
        self._messages = [*messages, {"role": "assistant", "content": text}]
        start, first, *rest = streamer.times
        return Answer(
            text=text,
            tokens=tuple(new),
            cut_short=new[-1] not in _listed(settings["eos_token_id"]),
            prompt_tokens=len(tokens) - cached,
            cached_tokens=cached,
            first_token_seconds=first - start,
            tokens_per_second=len(rest) / (rest[-1] - first) if rest else None,
        )

    def _encoded(self, messages: list[dict[str, str]]) -> list[int]:
        tokenizer = self._tokenizer
        if not tokenizer.chat_template:
            new = tokenizer.encode(messages[-1]["content"], add_special_tokens=not self._tokens)
            return [*self._tokens, *new]
        try:
            return tokenizer.apply_chat_template(
                messages, add_generation_prompt=True, return_dict=False
            )
        except jinja2.TemplateError as error:
            raise InputError(
                f"{tokenizer.name_or_path}: its chat template fails: {first_line(error)}."
            ) from error

    def _check(self, tokens: list[int]) -> None:
        if not tokens:
            raise InputError("The prompt is empty.")
        stepper = self._decoder.stepper
        if max(tokens) >= stepper.vocabulary:
            raise InputError(
                f"{self._tokenizer.name_or_path}: its tokenizer gives the id {max(tokens)}, but "
                f"{stepper.path} has only {stepper.vocabulary} words. Use the model's tokenizer."
            )

    def _completed(self, settings: dict[str, Any], length: int) -> dict[str, Any]:
        """Complete `settings`, for one streamed answer that ends, and that fits the file."""
        own, stepper = self._decoder.generation_config, self._decoder.stepper
        most = settings.get("max_new_tokens") or own.max_new_tokens or MAX_NEW_TOKENS
        if stepper.longest is not None:  # the first step refuses a prompt that is too long
            most = min(most, max(stepper.longest + 1 - length, 1))
        ends = _listed(own.eos_token_id) or _listed(self._tokenizer.eos_token_id)
        usual = {"eos_token_id": ends or None, "pad_token_id": next(iter(ends), None)}
        one = {"num_beams": 1, "num_return_sequences": 1, "return_dict_in_generate": False}
        return usual | settings | one | {"max_new_tokens": most, "max_length": None}


class _Timer(TextStreamer):
    """Passes on text as it comes, and notes the time at which the prompt and each token came."""

    def __init__(self, tokenizer: Any, on_text: Callable[[str], object] | None) -> None:
        super().__init__(tokenizer, skip_prompt=True, skip_special_tokens=True)
        self.times, self._on_text = list[float](), on_text

    def put(self, value: Any) -> None:
        self.times.append(time.perf_counter())
        if self._on_text:
            super().put(value)

    def on_finalized_text(self, text: str, stream_end: bool = False) -> None:
        if self._on_text and text:
            self._on_text(text)


def _listed(ids: int | list[int] | None) -> list[int]:
    return [ids] if isinstance(ids, int) else list(ids or ())
