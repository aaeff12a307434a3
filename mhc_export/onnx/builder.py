"""A short way to write standard ONNX nodes."""

from collections.abc import Callable, Sequence
from typing import Any

import onnx_ir as ir

# On ONNX Runtime 1.24 the CUDA provider has no Equal, Pad or ReduceMax at later opsets.
OPSET = 18
IR_VERSION = 10
RUNTIME_DOMAIN = "com.microsoft"  # ONNX Runtime's own ops


class Builder:
    """Records nodes: `op.Add(a, b)`, `op.Softmax(x, axis=-1)`. Names start with `prefix`."""

    def __init__(self, prefix: str) -> None:
        self.nodes: list[ir.Node] = []
        self._prefix = prefix
        self._constants: dict[tuple[str, Any], ir.Value] = {}

    def __getattr__(self, op_type: str) -> Callable[..., ir.Value]:
        if not op_type[0].isupper():
            raise AttributeError(op_type)
        return lambda *inputs, **attributes: self.node(op_type, inputs, 1, **attributes)[0]

    def node(
        self,
        op_type: str,
        inputs: Sequence[ir.Value | None],
        outputs: int,
        domain: str = "",
        **attributes: Any,
    ) -> Sequence[ir.Value]:
        """Record a node that has `outputs` results, and return them."""
        name = f"{self._prefix}{len(self.nodes)}"
        values = [ir.Value(name=f"{name}_{index}" if index else name) for index in range(outputs)]
        self.nodes.append(
            ir.node(op_type, inputs, attributes, domain=domain, outputs=values, name=name)
        )
        return values

    def constant(self, kind: str, value: Any) -> ir.Value:
        """Return a Constant with the attribute `kind`, such as value_int. Equal ones are shared."""
        if (kind, value) not in self._constants:
            self._constants[kind, value] = self.Constant(**{kind: value})
        return self._constants[kind, value]

    def ints(self, *values: int) -> ir.Value:
        """Return a constant vector of int64."""
        return self.constant("value_ints", values)

    def replace(self, node: ir.Node, result: ir.Value) -> None:
        """Put the recorded nodes in the place of `node`, and give its readers `result`."""
        assert node.graph is not None
        ir.convenience.replace_nodes_and_values(
            node.graph, node, [node], self.nodes, node.outputs, [result]
        )
