"""Wraps torch's tracing: fake tensors, symbolic sizes, and the settings of torch.export."""

import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from traceback import StackSummary
from types import FrameType
from typing import Any
from unittest import mock

import sympy
import torch
from torch._dispatch.python import enable_python_dispatcher
from torch._guards import detect_fake_mode
from torch._subclasses import FakeTensor, FakeTensorMode, fake_impls
from torch._subclasses.fake_tensor import DataDependentOutputException, DynamicOutputShapeException
from torch.export import ExportedProgram
from torch.fx.experimental import _config, sym_node, symbolic_shapes
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.experimental.symbolic_shapes import (
    GuardOnDataDependentSymNode,
    ShapeEnv,
    statically_known_true,
)
from torch.fx.proxy import TracerBase
from torch.utils._sympy import functions as size_functions
from torch.utils._sympy.functions import FloorDiv
from torch.utils._sympy.numbers import int_oo
from torch.utils._sympy.value_ranges import ValueRanges, bound_sympy

from mhc_export.patching import replaced

__all__ = [
    "DataDependentOutputException",
    "FakeTensor",
    "FakeTensorMode",
    "FloorDiv",
    "GuardOnDataDependentSymNode",
    "ShapeEnv",
    "ValueRanges",
    "bound_sympy",
    "detect_fake_mode",
    "enable_python_dispatcher",
    "make_fx",
    "size_functions",
    "statically_known_true",
]

_SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)
_DERIVED = (
    size_functions.Min,
    size_functions.Max,
    size_functions.Mod,
    size_functions.PythonMod,
    FloorDiv,
)


def expression(number: Any) -> Any:
    """Return a symbolic number, or a plain integer, as a sympy expression."""
    return number.node.expr if isinstance(number, _SYMBOLIC) else sympy.Integer(number)


def traced_value(number: Any) -> Any:
    """Return the value that a number had in the traced call, or None if that depended on data."""
    return number.node.hint if isinstance(number, _SYMBOLIC) else number


def plain_type(number: Any) -> type:
    """Return int, float or bool: the type that a symbolic number stands for."""
    return number.node.pytype


def shape_env_of(number: Any) -> ShapeEnv:
    """Return torch's record of the symbols and guards that a symbolic number belongs to."""
    return number.node.shape_env


def fake_mode_of(values: Iterable[Any]) -> Any:
    """Return the mode that made the first fake tensor among `values`, or None if there is none.

    Unlike `detect_fake_mode`, this ignores any mode that is active, as under `torch.compile`.
    """
    return next((value.fake_mode for value in values if isinstance(value, FakeTensor)), None)


def without_guards(values: Iterable[Any]) -> AbstractContextManager[Any]:
    """Add no guard on sizes to the trace that the fake tensors among `values` belong to."""
    mode = fake_mode_of(values)
    return mode.shape_env.suppress_guards() if mode and mode.shape_env else nullcontext()


def assume(condition: Any) -> None:
    """Tell the tracer that a relation between sizes holds. Run eagerly, it is checked."""
    torch._check(condition)


def size_oblivious() -> AbstractContextManager[Any]:
    """Keep the tracer from assuming that no dynamic size is 0 or 1."""
    return _config.patch(backed_size_oblivious=True)  # type: ignore[attr-defined]


def is_never_negative(size: Any) -> bool:
    """Whether `size` is an integer that is 0 or more even where a dynamic axis is empty."""
    if not isinstance(size, torch.SymInt):
        return isinstance(size, int) and size >= 0
    known = size.node.shape_env.var_to_range
    ranges = {
        symbol: ValueRanges(min(0, known[symbol].lower), int_oo)
        for symbol in size.node.expr.free_symbols
    }
    return bool(bound_sympy(size.node.expr, ranges).lower >= 0)


def is_derived(value: Any) -> bool:
    """Whether a size, or a claim about sizes, holds a rounded division, a minimum or a maximum."""
    return isinstance(value, torch.SymInt | torch.SymBool) and value.node.expr.has(*_DERIVED)


def no_shortcuts_on_derived_sizes() -> AbstractContextManager[Any]:
    """Make torch take its general path on sizes such as n // 8 or min(n, 8), and add no guard.

    This answers only the questions that torch asks in order to take a shortcut, such as whether a
    tensor happens to be contiguous.
    """
    stock = symbolic_shapes._guard_or

    def answer(a: Any, default: bool) -> bool:
        if not isinstance(a, torch.SymBool) or not is_derived(a):
            return stock(a, default)
        if isinstance(a.node.expr, sympy.Eq) and 1 in a.node.expr.args and a.node.hint:
            return stock(a, default)  # the example may rely on broadcasting this axis
        with size_oblivious():
            return stock(a, default)

    return replaced(symbolic_shapes, "_guard_or", answer)


def fake_rule(op: Any, rule: Callable[..., Any]) -> AbstractContextManager[Any]:
    """Let `rule` give the fake result of `op`. Its first argument is torch's own rule."""
    stock = fake_impls.op_implementations_dict.get(op, lambda *_, **__: NotImplemented)

    def either(mode: FakeTensorMode, func: Any, *args: Any, **kwargs: Any) -> Any:
        return rule(lambda: stock(mode, func, *args, **kwargs), *args, **kwargs)

    return mock.patch.dict(fake_impls.op_implementations_dict, {op: either})


@contextmanager
def composite_rule(op: Any, rule: Callable[..., Any]) -> Iterator[None]:
    """Let `rule` define `op` for fake tensors, unless it returns NotImplemented.

    This is for operators that torch defines by others, which have no fake rule of their own.
    """
    key = torch._C.DispatchKey.CompositeImplicitAutograd
    stock = op.py_kernels.get(key, lambda *args, **kwargs: op._op_dk(key, *args, **kwargs))

    def either(*args: Any, **kwargs: Any) -> Any:
        result = rule(*args, **kwargs) if detect_fake_mode(args) else NotImplemented
        return stock(*args, **kwargs) if result is NotImplemented else result

    op._dispatch_cache.clear()
    try:
        with mock.patch.dict(op.py_kernels, {key: either}):
            yield
    finally:
        op._dispatch_cache.clear()


@contextmanager
def mended_shape_rules() -> Iterator[None]:
    """Mend two rules of torch 2.11, in a way that changes nothing in later releases.

    Its pooling guards on whether a length divides evenly, and its unrolled LSTM gives the final
    states an axis too many.
    """
    from torch import _meta_registrations
    from torch._decomp import decompositions

    stock = decompositions.one_layer_lstm

    def layer(inp: Any, hidden: Any, params: Any, has_biases: bool, reverse: bool = False) -> Any:
        rows, (h, c) = stock(inp, hidden, params, has_biases, reverse)
        return rows, (h.reshape(hidden[0].shape), c.reshape(hidden[1].shape))

    with (
        replaced(_meta_registrations, "div_rtn", lambda x, y: x // y),
        replaced(decompositions, "one_layer_lstm", layer),
    ):
        yield


def guards_of(env: ShapeEnv) -> list[Any]:
    """Return every relation between sizes that a trace relies on, as sympy expressions."""
    checks = (check for group in env.deferred_runtime_asserts.values() for check in group)
    return [guard.expr for guard in env.guards] + [check.expr for check in checks]


@contextmanager
def watching_sizes(
    answered: Callable[[FrameType, Any, list[Any]], None], fixed: Callable[[int], None]
) -> Iterator[None]:
    """Report each time that a symbolic size gives a plain answer, and each that becomes fixed.

    `answered` gets the frame that asked, the claim that the answer makes, and the guards that
    torch added for it. It is not called where guards are suppressed.
    """
    stock_evaluate, stock_replace = sym_node.SymNode.evaluate, ShapeEnv._set_replacement
    plumbing = (sym_node.__file__, torch.__file__)

    def evaluate(self: Any, size_oblivious: bool = False) -> Any:
        env, question = self.shape_env, self.expr
        known = len(env.guards)
        answer = stock_evaluate(self, size_oblivious)
        if not env._suppress_guards_tls():
            asker = sys._getframe(1)
            while asker.f_back and asker.f_code.co_filename in plumbing:
                asker = asker.f_back
            if self.pytype is bool:
                claim = question if answer else sympy.Not(question)
            else:
                claim = sympy.Eq(question, answer)
            answered(asker, claim, [guard.expr for guard in env.guards[known:]])
        return answer

    def set_replacement(self: ShapeEnv, a: Any, tgt: Any, msg: str) -> None:
        if sympy.sympify(tgt).is_Integer:
            fixed(int(tgt))
        stock_replace(self, a, tgt, msg)

    with (
        replaced(sym_node.SymNode, "evaluate", evaluate),
        replaced(ShapeEnv, "_set_replacement", set_replacement),
    ):
        yield


@contextmanager
def failures_to_read_values() -> Iterator[list[BaseException]]:
    """Collect each error that says that a fake tensor has no values, whoever catches it."""
    failures: list[BaseException] = []

    def noting(stock: Callable[..., None]) -> Callable[..., None]:
        def initialise(self: BaseException, *args: Any, **kwargs: Any) -> None:
            stock(self, *args, **kwargs)
            failures.append(self)

        return initialise

    def numpy(self: FakeTensor, *, force: bool = False) -> Any:
        try:
            return torch.Tensor.numpy(self, force=force)
        except (RuntimeError, TypeError) as error:
            failures.append(error)
            raise

    kinds = GuardOnDataDependentSymNode, DataDependentOutputException, DynamicOutputShapeException
    with ExitStack() as stack:
        for kind in kinds:
            stack.enter_context(mock.patch.object(kind, "__init__", noting(kind.__init__)))
        stack.enter_context(mock.patch.object(FakeTensor, "numpy", numpy))
        yield failures


def no_fake_tensor_cache() -> AbstractContextManager[Any]:
    """Turn off a cache whose entries cost more than they save when sizes are symbolic."""
    from torch._dynamo import config

    return config.patch(fake_tensor_cache_enabled=False)  # type: ignore[attr-defined]


def recorded_frames(choose: Callable[[StackSummary], StackSummary]) -> AbstractContextManager[Any]:
    """Let `choose` pick the frames that the tracer records for each node."""

    def filter_frames(self: TracerBase, user_stack_summary: StackSummary) -> StackSummary:
        return choose(user_stack_summary)

    return replaced(TracerBase, "_filter_traceback_frames", filter_frames)


def saved_guards_of(program: ExportedProgram) -> list[str]:
    """Return the Python source of the shape guards that were saved with `program`."""
    return program._guards_code
