"""Checks the JSON of a saved program before torch sees it.

torch evaluates its size expressions, looks its targets up anywhere under `torch`, imports what its
call structure names, and pastes its names into Python source that it then runs.
"""

import ast
import json
import re
from collections.abc import Iterator
from typing import Any

import sympy
import torch

from mhc_export.checkpoint.allowed import RefusedError
from mhc_export.errors import InputError
from mhc_export.torch_internals.dispatch import OpOverload
from mhc_export.torch_internals.serialization import saved_operator, size_operators
from mhc_export.torch_internals.symbolic import size_functions

_POWER = re.compile("Pow|Shift")
_SMALL_EXPONENT = re.compile(
    r"(Integer|Rational)\(-?[0-9]{1,2}(, [0-9]+)?\)|Float\('-?[0-9]{1,2}\.[0-9]*'[^()]*\)"
)
_OPERATOR = re.compile(r"torch\.ops\.(aten|prims|mhc)\.(\w+)\.\w+")
_NOT_ARITHMETIC = ("from_file", "save", "_print", "warn", "set_", "_reinterpret_tensor")
_CONTROL_FLOW = re.compile(
    r"torch\.ops\.higher_order\."
    r"(cond|while_loop|scan|map_impl|wrap_with_set_grad_enabled|wrap_with_autocast)"
)
_SIZE_FUNCTIONS = {
    *size_functions.__all__,
    *("Integer", "Rational", "Add", "Mul", "Pow", "Max", "Min", "Abs", "floor", "ceiling"),
    *("And", "Or", "Not", "Eq", "Ne", "Piecewise", "ExprCondPair", "Where", "TruncToInt"),
    *(r.__name__ for r in sympy.Rel.ValidRelationOperator.values()),
}
_SYMBOL = re.compile(r"[a-z]{1,3}[0-9]{1,6}")
_TEXT_ARGUMENTS = {"Symbol": _SYMBOL, "Float": re.compile(r"[-+0-9.]{1,40}(e[-+]?[0-9]{1,3})?")}
_KEPT_METADATA = ("stack_trace", "nn_module_stack", "torch_fn")
_WEIGHT_NAMES = ("parameter_name", "buffer_name", "tensor_constant_name")


def _objects(root: Any) -> Iterator[dict[str, Any]]:
    pending = [root]
    while pending:
        value = pending.pop()
        if isinstance(value, dict):
            yield value
        if isinstance(value, dict | list):
            pending.extend(value.values() if isinstance(value, dict) else value)


def make_portable(saved: dict[str, Any]) -> None:
    """Move the program to the CPU, and drop what needs the classes that it was exported with."""
    module = saved["graph_module"]
    for item in _objects(module["graph"]):
        for key in ("device", "as_device"):
            if isinstance(item.get(key), dict) and item[key].get("type") not in (None, "meta"):
                item[key] = {"type": "cpu", "index": None}
        if "target" in item and "metadata" in item:
            item["metadata"] = {k: v for k, v in item["metadata"].items() if k in _KEPT_METADATA}
    module["metadata"] = {}
    del module["module_call_graph"][1:]
    module["module_call_graph"][0]["fqn"] = ""
    call = module["module_call_graph"][0]["signature"]
    fields = {k: v["field_names"] for k, v in module.get("treespec_namedtuple_fields", {}).items()}
    for key in ("in_spec", "out_spec"):
        version, structure = json.loads(call[key])
        call[key] = json.dumps([version, _plain_structure(structure, fields)])


def _plain_structure(node: dict[str, Any], fields: dict[str, list[str]]) -> dict[str, Any]:
    """Return a saved call structure with the same nesting and keys, in plain tuples and dicts."""
    if node["type"] is None:
        return {"type": None, "context": None, "children_spec": []}
    children = [_plain_structure(child, fields) for child in node["children_spec"]]
    context = node["context"]
    if isinstance(context, dict):
        keys = context.get("dict_context")
    else:
        keys = fields[context] if context in fields else _json_or_none(context)
    if keys and isinstance(keys, list) and isinstance(keys[0], list):
        keys = keys[0]  # a dataclass lists the fields that are set, then those that are None
    keys = keys if isinstance(keys, list) and len(keys) == len(children) else None
    if keys is not None and all(isinstance(key, str | int) for key in keys):
        return {"type": "builtins.dict", "context": json.dumps(keys), "children_spec": children}
    return {"type": "builtins.tuple", "context": "null", "children_spec": children}


def _json_or_none(text: Any) -> Any:
    try:
        return json.loads(text)
    except (TypeError, ValueError):
        return None


def vet(saved: dict[str, Any]) -> None:
    """Refuse a program unless it is tensor arithmetic under plain names."""
    found: dict[str, set[str]] = {}
    for item in _objects(saved["graph_module"]):
        for key in _CHECKS.keys() & item.keys():
            if isinstance(item[key], str):
                found.setdefault(key, set()).add(item[key])
            elif isinstance(item[key], list):  # a dict is a value that happens to have this name
                raise RefusedError(f"a list as a {key}")
    for key, texts in found.items():
        for text in texts:
            if not _CHECKS[key](text):
                raise RefusedError(f"the {key.replace('_', ' ')} {text[:100]!r}")
    for symbol in saved["range_constraints"]:
        if re.search("[0-9]{7}", symbol) and symbol.startswith(("u", "zuf")):
            raise InputError(f"has the damaged symbol {symbol[:100]!r}. Export it again.")


def _is_identifier(name: str) -> bool:
    return not name or name.isidentifier()


def _is_weight_name(name: str) -> bool:
    return name.isprintable() and not re.search(r"""["'\\]|(^|\.)__""", name)


def _is_arithmetic(target: str) -> bool:
    if match := _OPERATOR.fullmatch(target):
        found = saved_operator(target)
        if isinstance(found, str):
            raise InputError(f"calls {target}, which torch {torch.__version__} does not have.")
        return isinstance(found, OpOverload) and match[2] not in _NOT_ARITHMETIC
    return bool(_CONTROL_FLOW.fullmatch(target)) or target in {
        "_operator.getitem",
        *size_operators(),
    }


def _is_size_expression(text: str) -> bool:
    try:
        return _is_size(ast.parse(text, mode="eval").body)
    except (SyntaxError, ValueError):
        return False


def _is_size(node: ast.expr) -> bool:
    """Return whether an expression is arithmetic on sizes, as sympy prints it."""
    match node:
        case ast.Constant(value=int() | float()):
            return True
        case ast.Name(id=name):
            return name in ("true", "false", "oo") or bool(_SYMBOL.fullmatch(name))
        case ast.UnaryOp(op=ast.USub(), operand=operand):
            return _is_size(operand)
        case ast.BinOp(left=left, op=ast.Add() | ast.Sub() | ast.Mult(), right=right):
            return _is_size(left) and _is_size(right)
        case ast.Call(func=ast.Name(id=name), args=arguments, keywords=keywords):
            if not all(k.arg and _is_size(k.value) for k in keywords):
                return False
            match arguments:
                case [ast.Constant(value=str(text))] if name in _TEXT_ARGUMENTS:
                    return bool(_TEXT_ARGUMENTS[name].fullmatch(text))
                case [base, exponent] if _POWER.search(name):
                    # Towers of powers would take for ever to work out.
                    small = _SMALL_EXPONENT.fullmatch(ast.unparse(exponent))
                    if not small or _POWER.search(ast.unparse(base)):
                        return False
            return name in _SIZE_FUNCTIONS and all(map(_is_size, arguments))
    return False


_CHECKS = {
    "name": _is_identifier,
    "as_name": _is_identifier,
    "target": _is_arithmetic,
    "as_operator": _is_arithmetic,
    "expr_str": _is_size_expression,
    "class_fqn": lambda name: False,
    **dict.fromkeys(_WEIGHT_NAMES, _is_weight_name),
}
