"""Turns a plan into the files of a stand-alone CMake project."""

from collections.abc import Sequence
from functools import cache
from importlib import import_module

import jinja2

from mhc_export.codegen.plan import Part, Plan
from mhc_export.files import PLUGINS, TEMPLATES
from mhc_export.spec import DType, Size

_SOURCE_SUFFIXES = (".h", ".cc", ".cu", ".cuh")


def parts_of(plan: Plan) -> list[Part]:
    """Return the parts of the plan's project."""
    return [import_module(f"{__package__}.parts.{name}").part(plan) for name in plan.part_names]


def render(plan: Plan, parts: Sequence[Part]) -> dict[str, bytes]:
    """Return the content of every file of the project, by its relative path."""
    project = {
        name: _expand(f"{name}.j2", plan=plan, parts=parts)
        for name in ("CMakeLists.txt", "exports.map")
    }
    for part in parts:
        for template in (TEMPLATES / part.name).glob("*.j2"):
            text = _expand(f"{part.name}/{template.name}", plan=plan, **part.variables)
            project[f"generated/{template.stem}"] = text
        for folder in part.folders:
            for source in (PLUGINS / folder).iterdir():
                if source.suffix in _SOURCE_SUFFIXES:
                    project[f"plugins/{folder}/{source.name}"] = source.read_bytes()
        project |= {place: source.read_bytes() for place, source in part.files.items()}
    return dict(sorted(project.items()))


def cpp(value: object) -> str:
    """Write a value as a C++ initialiser inside namespace mhc. Strings are taken as code."""
    match value:
        case bool():
            return str(value).lower()
        case float():
            return f"{value!r}f"
        case DType():
            return f"DType::k{value.title()}"
        case Size():
            return cpp((value.m, value.h, value.dtype))
        case list() | tuple():
            return "{" + ", ".join(map(cpp, value)) + "}"
    return str(value)


def _expand(template: str, **variables: object) -> bytes:
    return _environment().get_template(template).render(variables).encode()


@cache
def _environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(TEMPLATES),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters["cpp"] = cpp
    return environment
