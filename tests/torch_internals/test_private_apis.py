"""Private torch APIs stand in one package, and still have the form that it relies on."""

import ast
import inspect
import re
from pathlib import Path
from pkgutil import resolve_name

import pytest
import torch

import mhc_export
from mhc_export.torch_internals import dispatch, module_tables, symbolic

PACKAGE = Path(mhc_export.__file__).parent
PRIVATE = re.compile(r"torch\.(?!ops\.)(\w+\.)*(_[A-Za-z]|experimental)")
# The state behind a symbolic number, which torch does not document.
SYMBOLIC = re.compile(r".*\.node\.(expr|hint|pytype|shape_env)$")
# The arguments that we pass: so many by position, then these by name.
CALLS = {
    "torch:_check": (1, ""),
    "torch:Tensor._make_wrapper_subclass": None,
    "torch._dispatch.python:enable_python_dispatcher": None,
    "torch._export.serde.serialize:_dict_to_dataclass": (2, ""),
    "torch._export.serde.serialize:deserialize_scalar_type": (1, ""),
    "torch._export.serde.serialize:ExportedProgramDeserializer.deserialize": (5, ""),
    "torch._export.serde.serialize:GraphModuleDeserializer.deserialize_operator": (2, ""),
    "torch._subclasses.fake_impls:op_implementations_dict.get": None,
    "torch._guards:detect_fake_mode": (1, ""),
    "torch._subclasses:FakeTensorMode": (0, "allow_non_fake_inputs shape_env static_shapes"),
    "torch._tensor:_rebuild_from_type_v2": (4, ""),
    "torch._utils:_set_obj_state": (2, ""),
    "torch.fx:Node._rename": (2, ""),
    "torch.fx.experimental.proxy_tensor:make_fx": (1, "decomposition_table"),
    "torch.fx.experimental.symbolic_shapes:_guard_or": (2, ""),
    "torch.fx.experimental.symbolic_shapes:ShapeEnv.replace": (2, ""),
    "torch.fx.experimental.symbolic_shapes:ShapeEnv.suppress_guards": (1, ""),
    "torch.onnx._internal.exporter._core:_translate_fx_graph": (
        2,
        "graph_like owned_graphs lower registry",
    ),
    "torch.onnx._internal.exporter._decomp:create_onnx_friendly_decomposition_table": (1, ""),
    "torch.onnx._internal.exporter._decomp:get_onnx_implemented_overloads": (1, ""),
    "torch.onnx._internal.exporter._ir_passes:add_opset_imports": (1, ""),
    "torch.onnx._internal.exporter._registration:ONNXRegistry.from_torchlib": (1, ""),
    "torch.onnx._internal.exporter._registration:ONNXRegistry.register_op": (3, ""),
    "torch.onnx._internal.fx.passes.type_promotion:get_type_promotion_rule": (2, ""),
    "torch.onnx._internal.fx.passes.type_promotion:_TypePromotionInterpreter._maybe_promote_node": (
        3,
        "",
    ),
    "torch.serialization:_is_zipfile": (1, ""),
    "torch.serialization:_open_file_like": (2, ""),
    "torch.utils._pytree:tree_map_only": (3, ""),
    "torch.utils._pytree:tree_unflatten": (2, ""),
    "torch.utils._sympy.value_ranges:bound_sympy": (2, ""),
}


def nodes(path):
    return list(ast.walk(ast.parse(path.read_text())))


def private_attributes():
    """Those that the package reads from torch's objects, such as `_schema`."""
    found = (n for path in (PACKAGE / "torch_internals").glob("*.py") for n in nodes(path))
    return {n.attr for n in found if isinstance(n, ast.Attribute) and re.match("_[a-z]", n.attr)}


def private_uses(path, attributes):
    for node in nodes(path):
        names = []
        if isinstance(node, ast.Import | ast.ImportFrom):
            home = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            names = [home + alias.name for alias in node.names]
        elif isinstance(node, ast.Attribute):
            names = [ast.unparse(node)]
            private = node.attr in attributes and ast.unparse(node.value) != "self"
            if private or SYMBOLIC.match(names[0]):
                yield names[0]
        yield from filter(PRIVATE.match, names)


def test_no_other_module_uses_a_private_api():
    attributes = private_attributes()
    found = {
        f"{path.relative_to(PACKAGE)}: {use}"
        for path in PACKAGE.rglob("*.py")
        if path.parent.name != "torch_internals"
        for use in private_uses(path, attributes)
    }
    assert not found, "Move these behind mhc_export/torch_internals."


def test_the_search_finds_each_kind_of_use(tmp_path):
    path = tmp_path / "sample.py"
    path.write_text(
        "from torch.utils import _pytree\ntorch._C\nop._schema\n"
        "n.node.hint\ntorch.ops.aten._to_copy"
    )
    found = set(private_uses(path, private_attributes()))
    assert found == {"torch.utils._pytree", "torch._C", "op._schema", "n.node.hint"}


@pytest.mark.parametrize("name", CALLS)
def test_torch_takes_the_arguments_that_we_pass(name):
    function = resolve_name(name)
    assert callable(function)
    if CALLS[name]:  # native functions have no signature
        count, keywords = CALLS[name]
        inspect.signature(function).bind(*[None] * count, **dict.fromkeys(keywords.split()))


def test_a_module_keeps_its_parts_in_the_tables_that_we_write_to():
    norm = torch.nn.BatchNorm1d(2)
    norm.register_buffer("cache", torch.ones(1), persistent=False)
    assert module_tables.parameter_table(norm)["weight"] is norm.weight
    assert module_tables.buffer_table(norm)["cache"] is norm.cache
    assert module_tables.unsaved_buffers(norm) == {"cache"}
    assert module_tables.child_table(torch.nn.Sequential(norm)) == {"0": norm}
    assert module_tables.with_forward(norm, lambda x: x + 1)(1) == 2


def test_operators_describe_themselves():
    assert dispatch.schema_of(torch.ops.aten.add_.Tensor).is_mutable
    assert dispatch.can_decompose(torch.ops.aten.linear.default)
    assert not dispatch.can_decompose(torch.ops.aten.mm.default)


def test_the_tracer_asks_us_which_frames_to_record():
    asked = []
    with symbolic.recorded_frames(lambda stack: asked.append(stack) or stack):
        torch.export.export(torch.nn.ReLU(), (torch.ones(2),))
    assert asked
