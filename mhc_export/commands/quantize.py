"""`quantize`: a copy of an exported file, or of its folder, with 4-bit weights."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from mhc_export.codegen.libraries import own_library
from mhc_export.commands.export_target import published_beside
from mhc_export.errors import InputError
from mhc_export.files import keeping_inputs, output_file, user_path
from mhc_export.generation import folder, genai
from mhc_export.onnx import provenance, storage
from mhc_export.onnx.cache_inputs import cache_inputs
from mhc_export.options import Target
from mhc_export.parity import record
from mhc_export.quantising.nodes import quantise


@dataclass(frozen=True)
class QuantizeReport:
    """What `quantize` wrote."""

    path: Path
    data_files: tuple[Path, ...]  # external data, which must travel with the file
    library: Path | None  # its kernels, which must travel with it too
    companions: tuple[Path, ...]  # the tokenizer and settings, for a decoder in a folder
    matrices: int  # how many were rounded
    weight_error: float  # the root mean square of their errors, as a share of their own
    bytes_before: int  # the size of all weights
    bytes_after: int

    def lines(self) -> Iterator[str]:
        """Yield the lines that the command prints."""
        files = filter(None, (self.path, *self.data_files, self.library))
        yield f"Wrote {' and '.join(map(str, files))}"
        if self.companions:
            yield f"Beside it: {', '.join(file.name for file in self.companions)}"
        yield (
            f"{self.matrices} matrices have 4 bits, with an error of {self.weight_error:.1%}. "
            f"Weights: {self.bytes_after / 2**20:,.1f} MiB, from {self.bytes_before / 2**20:,.1f}."
        )
        yield "It was not compared with PyTorch. `mhc-export verify --tolerance` shows the loss."


@keeping_inputs()
def quantize(source: Path | str, path: Path | str) -> QuantizeReport:
    """Write a copy of an exported file whose linear layers, experts and embedding have 4 bits.

    Args:
        source: The ONNX file, or a folder that holds only one.
        path: The file to write, or a folder for it. A folder also gets a decoder's tokenizer and
            settings.

    Returns:
        What was written, and how much smaller it is.

    Raises:
        InputError: The file cannot be read or has nothing to round, or `path` cannot be written.
    """
    source = folder.model_in(user_path(source))
    given, path = user_path(path), output_file(path, source, ".onnx")
    model = storage.load(source)
    if provenance.target_of(model) is Target.TENSORRT:
        raise InputError(f"{source}: is for TensorRT, which lacks ONNX Runtime's 4-bit ops.")
    with_folder = bool(cache_inputs(model)) and (path != given or folder.has_companions(path))
    contents = folder.contents_of(source) if with_folder else {}
    before = storage.weight_bytes(model)
    try:
        summary = quantise(model)
    except InputError as error:
        raise InputError(f"{source}: {error}") from error
    if not summary.matrices:
        raise InputError(
            f"{source}: has no plain matrix to round. If it is in bf16 or packed, export the model "
            "with --target cpu, or with --dtype fp32 and --dequantize."
        )
    library = own_library(model, source)
    if with_folder:
        contents, _ = genai.with_config(contents, model, path, bool(library))
    companions = folder.Companions(path, contents)
    companions.record(model)
    model.metadata_props.pop(record.KEY, None)
    with companions.published(), published_beside(library, path) as beside:
        storage.save(model, path)
    return QuantizeReport(
        path=path,
        data_files=tuple(storage.data_files(path)),
        library=beside,
        companions=companions.files,
        matrices=summary.matrices,
        weight_error=summary.error,
        bytes_before=before,
        bytes_after=storage.weight_bytes(model),
    )
