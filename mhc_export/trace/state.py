"""Refuses a model whose results depend on earlier calls or on chance, as no ONNX file's can.

Tracing shows, at no cost, whether a call changes anything in the model. If it does, the model is
called a few times over to tell state from a cache, which leaves the results as they are.
"""

import random
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.export import ExportedProgram
from torch.export.graph_signature import OutputKind, TensorArgument
from torch.fx import GraphModule, Node

from mhc_export.aliasing import Aliases, named_arguments, targets
from mhc_export.errors import InputError, MhcError
from mhc_export.failures import describe, listed
from mhc_export.torch_internals.dispatch import OpOverload
from mhc_export.trace.loaded import Loaded
from mhc_export.trace.tracing import Traced
from mhc_export.trace.undo.backup import Backup

aten = torch.ops.aten

_ROUNDING = 1e-6  # of the largest result: a cache may hold what is first computed another way
_FAR_AHEAD = 1 << 20  # calls, by which counters are moved on
_DRAWS = 32  # calls, if the model draws from Python's or numpy's generator


class StateWatch:
    """Notes what a model changes while it is traced, and then judges it."""

    def __init__(self) -> None:
        self._traced: Loaded | None = None  # as it was before any conversion
        self._changed: set[str] = set()
        self._generators: set[str] = set()

    def watched(self, loaded: Loaded) -> Loaded:
        """Return the same model, wrapped to report its changes here whenever it is traced."""

        def forward(*tensors: Tensor) -> Any:
            if not torch.compiler.is_exporting():
                return loaded.forward(*tensors)
            backup, before = Backup(loaded.module), _generator_states()
            result = loaded.forward(*tensors)
            self._traced = loaded
            self._changed |= backup.changed()
            self._generators |= {
                k for k, state in _generator_states().items() if state != before[k]
            }
            return result

        return loaded if isinstance(loaded, Traced) else replace(loaded, forward=forward)

    def judge(self, traced: Traced) -> None:
        """Raise InputError, naming the cause, if equal inputs can give different results."""
        _refuse_random_operators(traced.program)
        self._changed |= _written_state(traced.program).keys()
        self._changed |= set(traced.program.graph_signature.buffers_to_mutate.values())
        self._traced = self._traced or traced
        self.judge_changes()

    def judge_changes(self) -> None:
        """Raise InputError if the changes seen so far make results vary.

        This needs no graph, so it can run when tracing has failed, of which state is a common
        cause.
        """
        loaded, changed = self._traced, self._changed
        if loaded is None:
            return
        if self._generators and not _is_repeatable(loaded):
            raise InputError(
                f"draws random numbers from {' and '.join(sorted(self._generators))}, and its "
                "results vary with them. Do that only `if self.training`."
            )
        if changed and not _is_unaffected_by_earlier_calls(loaded):
            raise InputError(
                f"keeps state between calls: forward changes {listed(sorted(changed))}, and later "
                "results differ. An ONNX file has no memory. Make the state an input and an "
                "output of forward, or change it only `if self.training`."
            )


def write_to_copies(program: ExportedProgram) -> None:
    """Make the graph copy each weight or buffer that it writes to, as those are the caller's."""
    graph = program.graph
    for node in _written_state(program).values():
        with graph.inserting_after(graph.find_nodes(op="placeholder")[-1]):
            copy = graph.call_function(aten.clone.default, (node,))
        copy.meta["val"] = node.meta["val"].clone()
        for user in [user for user in node.users if user is not copy]:
            user.replace_input_with(node, copy)
        for spec in program.graph_signature.output_specs:
            if spec.kind is OutputKind.USER_OUTPUT and spec.arg.name == node.name:
                spec.arg = TensorArgument(copy.name)
        program.graph_module.recompile()


def _written_state(program: ExportedProgram) -> dict[str, Node]:
    """Return the weights, buffers and constants that the graph writes to, by their own names."""
    names = {spec.arg.name: spec.target for spec in program.graph_signature.input_specs}
    written = Aliases(program.graph).written()
    inputs = program.graph.find_nodes(op="placeholder")
    return {name: node for node in inputs if node in written and (name := names[node.name])}


def _refuse_random_operators(program: ExportedProgram) -> None:
    for module in program.graph_module.modules():
        for node in filter(
            _is_random, _used_nodes(module) if isinstance(module, GraphModule) else ()
        ):
            line = " ".join(node.meta.get("stack_trace", "").strip().splitlines()[-2:])
            raise InputError(
                f"is random: {node.target} is active, so no two calls agree."
                + (f"\n  at {' '.join(line.split())}" if line else "")
                + "\nDo that only in training, as with F.dropout(x, p, self.training), or make the "
                "noise an input. Save a program from a model in eval mode."
            )


def _used_nodes(module: GraphModule) -> list[Node]:
    """Return the nodes that a result may depend on. LayerDrop draws a number that none reads."""
    used: set[Node] = set()
    for node in reversed(module.graph.nodes):
        if node.op == "output" or node in used or targets(node):
            used.add(node)
            zeroed = node.target is aten.mul.Tensor and node.args[1] == 0
            used.update(() if zeroed else node.all_input_nodes)
    return [node for node in module.graph.nodes if node in used]


def _is_random(node: Node) -> bool:
    op = node.target
    if not isinstance(op, OpOverload) or torch.Tag.nondeterministic_seeded not in op.tags:
        return False
    given = named_arguments(op, node.args, node.kwargs)
    off = any(given.get(switch) is False for switch in ("train", "training"))
    return not off and all(given.get(rate) != 0 for rate in ("p", "dropout", "dropout_p"))


def _generator_states() -> dict[str, Any]:
    _, keys, position, *spare = np.random.get_state()  # type: ignore[misc]
    return {"random": random.getstate(), "numpy.random": (keys.tobytes(), position, spare)}  # type: ignore[attr-defined]


def _is_repeatable(loaded: Loaded) -> bool:
    first = _fresh_results(loaded)
    return all(same_results(_fresh_results(loaded), first) for _ in range(_DRAWS))


def _is_unaffected_by_earlier_calls(loaded: Loaded) -> bool:
    """Return whether the example gives its first results again after other calls.

    A model may change its behaviour only after many calls. So each number that moves from call to
    call is also moved far ahead.
    """
    fresh, example = _fresh_results(loaded), loaded.example
    other = loaded.sample({}, seed=1)
    with loaded.calling() as call:
        with suppress(Exception):  # the model may not take made-up inputs
            call(*other)
        try:
            if not same_results(call(*example), fresh):
                return False
            places = Backup(loaded.module).numbers()
            counters = [(table, key, table[key] * 1) for table, key in places]
            if not same_results(call(*example), fresh):
                return False
        except Exception:
            return False
        with suppress(Exception):  # these values are made up too, so only a result counts
            moving = [(table, key, old) for table, key, old in counters if table[key] != old]
            for table, key, old in moving:
                table[key] = old + (table[key] - old) * _FAR_AHEAD
            return not moving or same_results(call(*example), fresh)
    return True


def _fresh_results(loaded: Loaded) -> tuple[Tensor, ...]:
    try:
        return loaded.run(*loaded.example)
    except MhcError:
        raise
    except Exception as error:
        raise InputError(f"fails on its example inputs: {describe(error)}") from error


def same_results(results: Sequence[Tensor], expected: Sequence[Tensor]) -> bool:
    """Return whether two calls gave the same results, but for rounding."""

    def close(got: Tensor, wanted: Tensor) -> bool:
        if got.shape != wanted.shape or not (wanted.is_floating_point() and wanted.numel()):
            return torch.equal(got, wanted)
        margin = _ROUNDING * wanted.nan_to_num(0, 0, 0).abs().max().item()
        return torch.allclose(got.to(wanted.dtype), wanted, 0, margin, equal_nan=True)

    return len(results) == len(expected) and all(map(close, results, expected))
