"""Turns a PyTorch module into an ATen graph, and works out for which inputs that graph is right.

A model passes through these parts in order:

1. `inputs/` names the inputs and their dynamic axes, and can draw inputs of any size. The result
   is a `Loaded`, which `loaded.py` defines.
2. `tracing.py` runs torch.export under the hooks in `patches/`, at sizes that `trial_sizes.py`
   chooses. The result is a `Traced`. `programs.py` makes one from a graph that the user exported.
3. `state.py` refuses a model whose results depend on earlier calls or on chance.
4. `valid_sizes/` decides which input sizes the graph is right for.
5. `rows/` proves that the rows of a batch do not affect each other.

Two parts serve all of them. `shapes.py` reads a graph's symbolic shapes, and `undo/` puts back
whatever a call changes in the user's model.
"""
