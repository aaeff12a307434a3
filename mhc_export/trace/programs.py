"""Makes a `Traced` from an ExportedProgram that the user has traced already."""

from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.export import ExportedProgram, ModuleCallEntry, ModuleCallSignature
from torch.export.graph_signature import (
    ExportGraphSignature,
    InputKind,
    OutputKind,
    OutputSpec,
    SymIntArgument,
    TensorArgument,
)
from torch.fx import Node

from mhc_export.errors import InputError
from mhc_export.failures import listed
from mhc_export.graphs import copy_of
from mhc_export.options import Range
from mhc_export.progress import log
from mhc_export.torch_internals.dispatch import tree_structure, tree_unflatten
from mhc_export.torch_internals.symbolic import (
    detect_fake_mode,
    expression,
    saved_guards_of,
    traced_value,
)
from mhc_export.trace import shapes
from mhc_export.trace.inputs.samplers import make_sampler
from mhc_export.trace.inputs.specs import InputSpec, reshaped
from mhc_export.trace.loaded import Axes, Loaded, named_sizes
from mhc_export.trace.saved_guards import replay
from mhc_export.trace.tracing import Traced, with_program
from mhc_export.trees import flat_name, in_order, number_dtype, numbers_in, tensors_in


def from_program(program: ExportedProgram, inputs: Any, specs: Sequence[InputSpec]) -> Traced:
    """Give a program flat inputs and named axes. It keeps the shapes that it was traced with."""
    arguments, results = _interface(program)
    flat = _flattened(program)
    env = shapes.shape_env(flat)
    if env is not None and not env.guards:  # it was saved and read again
        replay(saved_guards_of(program), arguments)
    names = tuple(map(flat_name, tensors_in(arguments)))
    values = shapes.input_values(flat)
    axes = _axes(names, values)
    # torch assumes sizes of 2 or more while tracing, whatever range it was given.
    ranges = {axis: Range(2, None) for own in axes for axis in own if isinstance(axis, str)}
    if not ranges:
        log.info("The program was exported with fixed shapes, and keeps them.")

    given = program.example_inputs if inputs is None else inputs
    example = _blank(values) if given is None else in_order(given, names)
    for name, tensor, value, own in zip(names, example, values, axes, strict=True):
        if not (wanted := InputSpec(name, value.dtype, own)).fits(tensor):
            found = InputSpec(name, tensor.dtype, tuple(tensor.shape))
            raise InputError(f"was exported for {wanted}, not {found}. Export it again for that.")
    module = runnable(flat)
    sampler = make_sampler(module, module.forward, names, axes, example, blank=given is None)
    loaded = Loaded(
        module=module,
        forward=module.forward,
        input_names=names,
        axes=axes,
        example=sampler(named_sizes(axes, example), 0) if given is None else example,
        example_origin="random" if given is None else "file" if inputs is None else "user",
        sampler=sampler,
        ranges=ranges,
    )
    renamed = reshaped(loaded, specs)
    if len(renamed.sizes) < len(loaded.sizes):
        raise InputError("is already traced, so --input can rename its axes but not fix them.")
    flat.example_inputs = (renamed.example, {})
    return with_program(renamed, flat, list(tensors_in(results)), list(numbers_in(results)))


def with_outputs_of(traced: Traced, names: Sequence[str | None]) -> Traced:
    """Drop the outputs that are plain numbers, if a file's output `names` lack exactly those.

    Earlier releases wrote such files.
    """
    count = len(traced.output_names) - traced.numbers
    if not traced.numbers or tuple(names) != traced.output_names[:count]:
        return traced
    log.warning(
        "The file lacks the outputs %s, which are plain numbers. Export it again to get them.",
        listed(list(traced.output_names[count:])),
    )
    program = _flattened(traced.program, dropped=traced.numbers)
    program.example_inputs = traced.program.example_inputs

    def forward(*tensors: Tensor) -> list[Tensor]:
        return list(tensors_in(traced.forward(*tensors)).values())[:count]

    return replace(
        traced,
        program=program,
        forward=forward,
        output_names=traced.output_names[:count],
        numbers=0,
    )


def runnable(program: ExportedProgram) -> nn.Module:
    """Return `program` as a module whose `forward` does not refuse sizes outside the trace."""
    return program.module(check_guards=False)


def _interface(program: ExportedProgram) -> tuple[dict[str, Any], Any]:
    """Return the arguments by name, and the results, nested as in the program's own call.

    Tensors are fake, and a returned number is 0.
    """
    values = {node.name: node.meta.get("val") for node in program.graph.nodes}

    def leaf(spec: Any) -> Any:
        if isinstance(spec.arg, TensorArgument):
            return values[spec.arg.name]
        number = getattr(spec.arg, "value", values.get(spec.arg.name))
        return 0 if spec.kind is OutputKind.USER_OUTPUT and number_dtype(number) else None

    def tree(specs: Any, kind: Any, structure: Any) -> Any:
        return tree_unflatten([leaf(spec) for spec in specs if spec.kind is kind], structure)

    signature, call = program.graph_signature, program.call_spec
    args, kwargs = tree(signature.input_specs, InputKind.USER_INPUT, call.in_spec)
    recorded = program.module_call_graph[0].signature
    names = (recorded and recorded.forward_arg_names) or [f"input_{i}" for i in range(len(args))]
    results = tree(signature.output_specs, OutputKind.USER_OUTPUT, call.out_spec)
    return dict(zip(map(str, names), args, strict=False)) | kwargs, results


def _blank(values: list[Tensor]) -> tuple[Tensor, ...]:
    """Return zeros of the shapes that were traced."""
    return tuple(
        torch.zeros([traced_value(size) for size in v.shape], dtype=v.dtype) for v in values
    )


def _axes(names: tuple[str, ...], values: list[Tensor]) -> tuple[Axes, ...]:
    """Name the dynamic axes, since a saved program keeps no names for them."""
    known: dict[Any, str] = {}

    def axis(name: str, index: int, size: Any) -> int | str:
        if size.is_number:
            return int(size)
        usual = ("batch", "seq")[index : index + 1]
        free = [n for n in usual if n not in known.values()]
        return known.setdefault(size, free[0] if free else f"{name.replace('.', '_')}_{index}")

    return tuple(
        tuple(axis(name, i, expression(size)) for i, size in enumerate(value.shape))
        for name, value in zip(names, values, strict=True)
    )


def _flattened(program: ExportedProgram, dropped: int = 0) -> ExportedProgram:
    """Return a copy that takes and returns only tensors. The export fixed all other arguments.

    Returned numbers become tensors, and follow the other outputs. The last `dropped` outputs are
    left out.
    """
    graph = copy_of(program.graph)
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
    mode = detect_fake_mode([node.meta.get("val") for node in graph.nodes])
    for value in output.args[0]:  # type: ignore[union-attr]
        number = value.meta.get("val") if isinstance(value, Node) else value
        if dtype := number_dtype(number):
            with graph.inserting_before(output), mode or nullcontext():
                made = graph.call_function(
                    torch.ops.aten.scalar_tensor.default, (value,), {"dtype": dtype}
                )
                made.meta["val"] = torch.empty((), dtype=dtype)
            results.append(
                (made, OutputSpec(OutputKind.USER_OUTPUT, TensorArgument(made.name), None))
            )
    del results[len(results) - dropped :]
    output.args = (tuple(value for value, _ in results),)
    flat = ExportGraphSignature(inputs, [spec for _, spec in results])
    call = ModuleCallSignature(
        inputs=[],
        outputs=[],
        in_spec=tree_structure((tuple(flat.user_inputs), {})),
        out_spec=tree_structure(tuple(flat.user_outputs)),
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
