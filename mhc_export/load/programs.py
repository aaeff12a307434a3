"""A model that is already an ExportedProgram."""

import copy
from typing import Any

import torch
from torch import Tensor
from torch.export import ExportedProgram, ModuleCallEntry, ModuleCallSignature
from torch.export.graph_signature import (
    ExportGraphSignature,
    InputKind,
    OutputKind,
    SymIntArgument,
    TensorArgument,
)
from torch.utils import _pytree as pytree

from mhc_export.errors import InputError
from mhc_export.load import shapes
from mhc_export.load.examples import resampler
from mhc_export.load.loaded import Axes, Loaded, Origin
from mhc_export.load.tracing import Traced, with_program
from mhc_export.load.trees import flat_name, tensors_in


def from_program(program: ExportedProgram, inputs: Any, origin: Origin = "user") -> Traced:
    """The program keeps the shapes that it was exported with."""
    names, outputs = _interface(program)
    flat = _flattened(program)
    values = shapes.input_values(flat)
    if inputs is None:
        inputs, origin = program.example_inputs, "file"
    if inputs is None:
        raise InputError("holds no example inputs. Give them with --input or --sample-inputs.")
    example = _in_order(inputs, names)
    axes = _axes(names, values)
    for name, tensor, value, wanted in zip(names, example, values, axes, strict=True):
        fits = tensor.ndim == value.ndim and all(
            isinstance(axis, str) or axis == size
            for axis, size in zip(wanted, tensor.shape, strict=True)
        )
        if not fits or tensor.dtype != value.dtype:
            raise InputError(
                f"was exported for {name}: {value.dtype}{list(wanted)}, not "
                f"{tensor.dtype}{list(tensor.shape)}. Export it again for other shapes."
            )
    flat.example_inputs = (example, {})
    module = flat.module(check_guards=False)
    loaded = Loaded(
        module=module,
        forward=module.forward,  # without the hook that refuses sizes outside the traced ranges
        input_names=names,
        axes=axes,
        example=example,
        example_origin=origin,
        sampler=resampler(axes, example),
    )
    return with_program(loaded, flat, outputs)


def _interface(program: ExportedProgram) -> tuple[tuple[str, ...], list[Any]]:
    """The names of the tensor inputs, and the paths of the tensor outputs."""

    def tree(specs: Any, kind: Any, structure: Any) -> Any:
        arguments = [spec.arg for spec in specs if spec.kind is kind]
        leaves = [torch.empty(0) if isinstance(a, TensorArgument) else None for a in arguments]
        return pytree.tree_unflatten(leaves, structure)

    signature, call = program.graph_signature, program.call_spec
    args, kwargs = tree(signature.input_specs, InputKind.USER_INPUT, call.in_spec)
    recorded = program.module_call_graph[0].signature
    positional = (recorded and recorded.forward_arg_names) or [
        f"input_{i}" for i in range(len(args))
    ]
    inputs = tensors_in(dict(zip(positional, args, strict=False)) | kwargs)
    outputs = tensors_in(tree(signature.output_specs, OutputKind.USER_OUTPUT, call.out_spec))
    return tuple(map(flat_name, inputs)), list(outputs)


def _in_order(inputs: Any, names: tuple[str, ...]) -> tuple[Tensor, ...]:
    found = {flat_name(path): t.detach().cpu() for path, t in tensors_in(inputs).items()}
    if set(found) == set(names):
        return tuple(found[name] for name in names)
    if len(found) != len(names) or (isinstance(inputs, dict) and len(names) > 1):
        raise InputError(f"takes {', '.join(names)}, but was given {', '.join(found)}.")
    return tuple(found.values())


def _axes(names: tuple[str, ...], values: list[Tensor]) -> tuple[Axes, ...]:
    """A saved program keeps no names for its axes."""
    known: dict[Any, str] = {}

    def axis(name: str, index: int, size: Any) -> int | str:
        if size.is_number:
            return int(size)
        usual = ("batch", "seq")[index : index + 1]
        free = [n for n in usual if n not in known.values()]
        return known.setdefault(size, free[0] if free else f"{name.replace('.', '_')}_{index}")

    return tuple(
        tuple(axis(name, i, shapes.expression(size)) for i, size in enumerate(value.shape))
        for name, value in zip(names, values, strict=True)
    )


def _flattened(program: ExportedProgram) -> ExportedProgram:
    """A copy that takes and returns tensors only. Other arguments were fixed by the export."""
    graph = copy.deepcopy(program.graph)
    signature = program.graph_signature
    inputs = []
    for node, spec in zip(graph.find_nodes(op="placeholder"), signature.input_specs, strict=True):
        if spec.kind is not InputKind.USER_INPUT or isinstance(spec.arg, TensorArgument):
            inputs.append(spec)
        elif isinstance(spec.arg, SymIntArgument) or node.users:
            raise InputError(f"input {node.name} is not a tensor. Export with it fixed.")
        else:
            graph.erase_node(node)
    output = graph.output_node()
    results = [
        (value, spec)
        for value, spec in zip(output.args[0], signature.output_specs, strict=True)  # type: ignore[arg-type]
        if spec.kind is not OutputKind.USER_OUTPUT or isinstance(spec.arg, TensorArgument)
    ]
    output.args = (tuple(value for value, _ in results),)
    flat = ExportGraphSignature(inputs, [spec for _, spec in results])
    call = ModuleCallSignature(
        inputs=[],
        outputs=[],
        in_spec=pytree.tree_structure((tuple(flat.user_inputs), {})),
        out_spec=pytree.tree_structure(tuple(flat.user_outputs)),
        forward_arg_names=list(map(str, flat.user_inputs)),
    )
    return ExportedProgram(
        root=program.graph_module,
        graph=graph,
        graph_signature=flat,
        state_dict=program.state_dict,
        range_constraints=program.range_constraints,
        module_call_graph=[ModuleCallEntry("", call), *program.module_call_graph[1:]],
        constants=program.constants,
        verifiers=program.verifiers,
    )
