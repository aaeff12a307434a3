"""The options of `mhc-export generate`, and its prompt."""

import sys
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from mhc_export.cli.output import JsonFlag, print_json
from mhc_export.progress import log

if TYPE_CHECKING:
    from mhc_export.generation.conversation import Answer


def command(
    folder: Annotated[
        Path, typer.Argument(help="What `--kv-cache --out FOLDER/` wrote, or one such ONNX file.")
    ],
    prompt: Annotated[
        str | None, typer.Argument(help="Without it, each line of input is a turn.")
    ] = None,
    system: Annotated[str | None, typer.Option(metavar="TEXT", help="A system message.")] = None,
    max_new_tokens: Annotated[
        int | None,
        typer.Option(metavar="N", help="The longest answer.  [default: the model's, or 512]"),
    ] = None,
    temperature: Annotated[
        float | None,
        typer.Option(metavar="X", help="0 takes the likeliest token.  [default: the model's]"),
    ] = None,
    seed: Annotated[int | None, typer.Option(metavar="N", help="Makes sampling repeat.")] = None,
    tokenizer: Annotated[
        Path | None,
        typer.Option(metavar="FOLDER", help="Where the tokenizer is.  [default: with the file]"),
    ] = None,
    library: Annotated[
        Path | None,
        typer.Option(help="A kernel library.  [default: the file's own, or a cached build]"),
    ] = None,
    threads: Annotated[
        int | None, typer.Option(metavar="N", help="For the runtime.  [default: every core]")
    ] = None,
    json: JsonFlag = False,
) -> None:
    """Stream an exported decoder's answer to a prompt, or hold a conversation with it."""
    import torch

    from mhc_export import generate

    torch.set_num_threads(1)  # torch only samples, and its idle threads would slow the runtime's
    answers = generate(
        folder,
        _turns() if prompt is None else prompt,
        system=system,
        max_new_tokens=max_new_tokens,
        temperature=temperature,
        seed=seed,
        tokenizer=tokenizer,
        library=library,
        threads=threads,
        on_text=None if json else lambda text: print(text, end="", flush=True),
        on_answer=None if json else _finish,
    )
    if json:
        print_json(answers)


def _turns() -> Iterator[str]:
    """Yield each line of standard input that is not empty."""
    asks = sys.stdin.isatty()
    if asks:
        log.info("Type a message. Ctrl-D ends the conversation.")
    while True:
        print("> " * asks, end="", file=sys.stderr, flush=True)
        if not (line := sys.stdin.readline()):
            return
        if line.strip():
            yield line.rstrip("\r\n")


def _finish(answer: "Answer") -> None:
    print(flush=True)
    log.info("%s", answer.summary())
