"""The arguments and options that several commands share."""

import functools
import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import typer

from mhc_export.options import LoadOptions
from mhc_export.spec import DType

ModelArgument = Annotated[
    str,
    typer.Argument(
        metavar="MODEL",
        help="A torch.save or torch.export.save file, a state dict, "
        "a transformers folder or a hub id.",
    ),
]
ArchOption = Annotated[
    list[str] | None,
    typer.Option(help="A GPU architecture such as sm_90; repeatable.  [default: this GPU's]"),
]
ShapeOption = Annotated[
    list[str] | None,
    typer.Option(
        "--shape",
        metavar="AXIS=MIN:OPT:MAX",
        help="The sizes that an axis may take, as in seq=1:256:4096, seq=1:4096 or batch=8; "
        "repeatable. Defaults are printed.",
    ),
]
TensorRtIncludeOption = Annotated[
    Path | None, typer.Option(help="The folder that holds NvInfer.h.")
]


def _options(
    code: Annotated[
        list[Path] | None,
        typer.Option(metavar="FILE.py", help="Defines the model's classes. Repeatable."),
    ] = None,
    factory: Annotated[
        str | None,
        typer.Option(
            "--model",
            metavar="FILE.py:NAME",
            help="The function or class that builds the model, when MODEL is a state dict.",
        ),
    ] = None,
    input_specs: Annotated[
        list[str] | None,
        typer.Option(
            "--input",
            metavar="SPEC",
            help="An input, as 'x:float32[batch,seq,4,64]'. Named axes are dynamic. Repeatable.",
        ),
    ] = None,
    sample_inputs: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Example inputs: .pt, .safetensors, .npz or .npy."),
    ] = None,
    dtype: Annotated[
        DType | None, typer.Option(help="Convert the model. mHC parameters stay fp32.")
    ] = None,
    trust_pickle: Annotated[
        bool, typer.Option("--trust-pickle", help="Run any code that the model file holds.")
    ] = False,
    kv_cache: Annotated[
        bool, typer.Option("--kv-cache", help="Take and return the attention cache.")
    ] = False,
    only_mhc: Annotated[
        bool, typer.Option("--only-mhc", help="Read only the mHC weights of a checkpoint.")
    ] = False,
    dequantize: Annotated[
        bool, typer.Option("--dequantize", help="Write plain weights for an FP8 or FP4 checkpoint.")
    ] = False,
    last_logits: Annotated[
        bool, typer.Option("--last-logits", help="Give logits for the last position only.")
    ] = False,
) -> LoadOptions:
    return LoadOptions(
        code=tuple(code or ()),
        factory=factory,
        input_specs=tuple(input_specs or ()),
        sample_inputs=sample_inputs,
        dtype=dtype,
        trust_pickle=trust_pickle,
        kv_cache=kv_cache,
        only_mhc=only_mhc,
        dequantize=dequantize,
        last_logits=last_logits,
    )


def with_model_options(command: Callable[..., None]) -> Callable[..., None]:
    """Show a command's parameter `options: LoadOptions` as the options that fill it."""
    shared = inspect.signature(_options).parameters
    own = dict(inspect.signature(command, eval_str=True).parameters)
    del own["options"]
    parameters = [p.replace(kind=p.KEYWORD_ONLY) for p in (*own.values(), *shared.values())]

    @functools.wraps(command)
    def expanded(**values: Any) -> None:
        options = _options(**{name: values.pop(name) for name in shared})
        command(options=options, **values)

    expanded.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    expanded.__annotations__ = {p.name: p.annotation for p in parameters}
    return expanded
