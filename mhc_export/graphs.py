"""What loading and capture both need of torch.fx."""

import copy

from torch.fx import Graph


def copy_of(graph: Graph) -> Graph:
    """A plain copy would rename a node such as `input`, which a program's signature refers to."""
    copied = copy.deepcopy(graph)
    for node, original in zip(copied.nodes, graph.nodes, strict=True):
        node.name = original.name
    return copied
