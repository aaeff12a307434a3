"""`export`: trace, capture, translate, decide the sizes, write, check, and only then publish."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import onnx
import onnx_ir as ir

from mhc_export.capture.result import Captured, near_miss_lines, source_of
from mhc_export.capture.rewrite import capture
from mhc_export.commands.collector import building_graphs
from mhc_export.commands.export_report import ExportReport
from mhc_export.commands.export_target import Deployment, fitted, published_beside
from mhc_export.errors import InputError, MismatchError, UnavailableError
from mhc_export.failures import first_line
from mhc_export.files import keeping_inputs, output_file, user_path
from mhc_export.generation import folder, genai
from mhc_export.model_loader import Model, trace
from mhc_export.onnx import batch_record, inlining, provenance, storage
from mhc_export.onnx.guards import add_guards
from mhc_export.options import LoadOptions, Target
from mhc_export.parity import record
from mhc_export.parity.comparison import Pair, graph_agrees
from mhc_export.parity.running import named_as
from mhc_export.parity.site_checks import SiteCheck, check_sites, real_inputs
from mhc_export.parity.whole import WholeCheck, check_whole
from mhc_export.progress import log
from mhc_export.runtimes import Backend, providers
from mhc_export.sizes.contract import Contract
from mhc_export.trace.inputs.specs import parse_specs
from mhc_export.trace.rows.proof import first_mixing
from mhc_export.trace.tracing import refuse_fixed_axes
from mhc_export.trace.valid_sizes.decide import decide
from mhc_export.translator.convert import convert

_DEFAULTS = LoadOptions()
_UNCHECKED = WholeCheck(False, skipped="--no-check was given. Run `mhc-export verify` before use.")


@keeping_inputs()
def export(
    model: Model,
    inputs: Any,
    path: Path | str,
    options: LoadOptions = _DEFAULTS,
    strict: bool = False,
    *,
    check: bool = True,
    inline: bool = False,
    target: Target | str | None = None,
    archs: Sequence[str] = (),
) -> ExportReport:
    """Write a model as an ONNX file with its mHC as custom ops, if the file matches PyTorch.

    Args:
        model: A module, an `ExportedProgram`, a path or a hub id. It is never changed.
        inputs: An example call: a tensor, a tuple or a dict of keywords. With None it is taken
            from the model's file, or inferred.
        path: The file to write, or a folder for it. An earlier file is replaced only on success.
            With `kv_cache`, a folder also gets the model's tokenizer and generation settings.
        options: How to load and call the model.
        strict: Make it an error if anything that resembles mHC is not captured.
        check: With False the file is written without a comparison, and records that.
        inline: Write standard ops only, for runtimes that have no functions. Kernel libraries
            then have nothing to take over.
        target: "cpu", "cuda" or "tensorrt". The whole file is fitted to that runtime, and its
            library is written beside it, with ".so" added. By default it is standard ONNX.
        archs: For a GPU target, architectures such as "sm_90". By default, this machine's.

    Returns:
        What was written, the sizes that it takes, and the results of its checks.

    Raises:
        InputError: The model cannot be loaded, traced or translated, or `path` cannot be written.
        MismatchError: The file differs from PyTorch.
        UnavailableError: The file could not be compared with PyTorch, or a package or a compiler
            is missing.
    """
    deployment = Deployment.of(target, archs, inline)
    options = deployment.loading(model, options)
    given, path = user_path(path), output_file(path, model, ".onnx")
    source = str(model) if isinstance(model, Path | str) else type(model).__name__
    with building_graphs():
        traced = trace(model, inputs, options)
    with_folder = options.kv_cache and (path != given or folder.has_companions(path))
    contents = folder.contents_of(model) if with_folder else {}
    folder.Companions(path, contents)  # a file that is in the way is refused before the long steps
    try:
        captured = capture(traced.program)
        if strict and captured.near_misses:
            lines = "\n".join(near_miss_lines(captured.near_misses))
            raise InputError(f"--strict: {lines}\nChange that code, or export without --strict.")
        onnx_model, fused = fitted(traced, captured, deployment.target)
        # Where this machine cannot run some of the target's ops, their standard form is compared.
        unrun = deployment.unrunnable(onnx_model)
        standard = convert(traced, captured) if unrun and check else None
        contract = decide(traced, partial(graph_agrees, traced))
        refuse_fixed_axes(traced, parse_specs(options.input_specs), contract.ranges)
    except InputError as error:
        raise InputError(f"{source}: {error}") from error
    library = deployment.library(onnx_model)
    for each in filter(None, (onnx_model, standard)):
        provenance.write(each, options, deployment.target)
        each.metadata_props.update(contract.metadata())
        add_guards(each, contract)
    with_sites = onnx_model.clone() if inline else None
    if inline:
        inlining.inline(onnx_model)
    if (mixing := first_mixing(traced.program, traced.axes)) is None:
        batch_record.write(onnx_model)

    no_genai = None
    if with_folder:
        contents, no_genai = genai.with_config(contents, onnx_model, path, bool(library))
    companions = folder.Companions(path, contents)
    companions.record(onnx_model)

    with (
        companions.published(),
        published_beside(library, path) as beside,
        storage.staged(onnx_model, path) as draft,
    ):
        _refuse_invalid(draft, path)
        whole, sites, compared = _UNCHECKED, list[SiteCheck](), draft
        if standard:
            storage.save(standard, compared := draft.parent / "standard" / draft.name)
        if check:
            backend = deployment.backend
            pair = Pair(traced, compared, backend, None if backend is Backend.PORTABLE else library)
            whole, sites = _compare(pair, captured, contract, with_sites, path)
        record.append(draft, whole.longest if check else None)
        loadings = () if deployment.target else providers.loadable(draft)
    if needed := contract.refusal(traced.sizes):
        log.warning("The file refuses the example's own sizes, as it needs %s.", needed)
    return ExportReport(
        path=path,
        data_files=tuple(storage.data_files(path)),
        sites=captured.sites,
        inlined=inline,
        near_misses=captured.near_misses,
        standard_nodes=sum(not node.domain for node in onnx_model.graph),
        ranges=contract.ranges,
        conditions=tuple(relation.text for relation in contract.relations),
        whole=whole,
        site_checks=tuple(sites),
        providers=loadings,
        independent_rows=mixing is None,
        mixing=source_of(mixing) or None if mixing else None,
        target=deployment.target,
        library=beside,
        companions=companions.files,
        no_genai=no_genai,
        fused=fused,
        checked_on=deployment.backend if check else None,
        standard_form_only=unrun,
    )


def _refuse_invalid(draft: Path, path: Path) -> None:
    """Raise InputError if onnx's checker rejects the draft of `path`."""
    try:
        onnx.checker.check_model(draft, full_check=True)
    except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError) as error:
        raise InputError(
            f"{path}: was not written, as the model has no valid ONNX form: "
            f"{first_line(error)}. Rewrite that step with other ops."
        ) from error


def _compare(
    pair: Pair, captured: Captured, contract: Contract, with_sites: ir.Model | None, path: Path
) -> tuple[WholeCheck, list[SiteCheck]]:
    """Check the draft of `path`, and raise unless it passes.

    If the draft's mHC nodes were inlined, `with_sites` is the model as it was before that.
    """
    draft = pair.path
    real, file = real_inputs(captured, pair.traced.example), storage.load(draft)
    try:
        with named_as(draft, "It"):
            nodes = with_sites or file
            sites = check_sites(captured, real, nodes, draft, pair.backend, pair.library)
            whole = check_whole(pair, captured, contract, model=file)
    except (InputError, UnavailableError) as error:
        raise _not_compared(path, str(error)) from error
    wrong = [str(site) for site in sites if not site.passed]
    if wrong or not (whole.passed or whole.skipped):
        title = f"{path}: was not written, as it differs from PyTorch."
        raise MismatchError("\n".join([title, *whole.lines(), *wrong]))
    if whole.skipped:
        raise _not_compared(path, "\n".join(whole.lines()))
    return whole, sites


def _not_compared(path: Path, reason: str) -> UnavailableError:
    return UnavailableError(
        f"{path}: was not written, as it could not be compared with PyTorch.\n{reason}\n"
        "To write it all the same, add --no-check."
    )
