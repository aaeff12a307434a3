"""The TensorRT adapter."""

from dataclasses import replace
from functools import partial
from pathlib import Path

from mhc_export.codegen.build import build
from mhc_export.codegen.plan import Part, Plan
from mhc_export.codegen.render import parts_of, render
from mhc_export.errors import UnavailableError
from mhc_export.spec import DOMAIN_VERSION
from mhc_export.toolchain import Toolchain, tensorrt_headers

_HEADERS = "third_party/tensorrt"
_EXPORTS = ("getCreators", "setLoggerFinder", "MhcTensorRtMajor")


def part(plan: Plan) -> Part:
    """Return the plugins' sources. Without TensorRT's headers they cannot be built here."""
    variables = {"headers": _HEADERS, "plugin_version": DOMAIN_VERSION, "static": False}
    sources = Part("tensorrt", ("tensorrt",), variables, exports=_EXPORTS)
    try:
        found = tensorrt_headers.files_in(tensorrt_headers.include_dir(plan.tensorrt_include))
    except UnavailableError as error:
        return replace(sources, toolchain=partial(_refuse, error))
    copies = {f"{_HEADERS}/{header.name}": header for header in found}
    return replace(sources, files=copies)


def static_library(plan: Plan) -> Path:
    """Return the cached build that registers its plugins as soon as it is opened."""
    parts = [
        replace(part, variables={**part.variables, "static": True})
        if part.name == "tensorrt"
        else part
        for part in parts_of(plan)
    ]
    return build(plan, parts, render(plan, parts))


def _refuse(error: UnavailableError) -> Toolchain:
    raise error
