"""Our own ONNX forms of the PyTorch operators that onnxscript gets wrong, or ties to one size.

`python -m tools.check_operators` finds such operators. There are four ways to mend one:

- TRANSLATIONS: a function that writes ONNX nodes.
- WRAPPERS: a function that writes ONNX nodes around onnxscript's translation, its argument `stock`.
- REWRITES: the same operator in terms of other PyTorch ones. It returns NotImplemented to leave
  a call as it is, and raises NotImplementedError, with the reason, to refuse it.
- DECOMPOSED: PyTorch's own definition in simpler operators takes the translation's place.
"""

from mhc_export.translator.operators import (
    arithmetic,
    attention,
    extremes,
    layers,
    layout,
    recurrent,
    resizing,
    scans,
    sizes,
)

TRANSLATIONS = {
    target: translation
    for module in (arithmetic, attention, extremes, layout, recurrent, scans, sizes)
    for target, translation in module.TRANSLATIONS.items()
}
REWRITES = {
    target: rewrite
    for module in (arithmetic, layers, layout, recurrent, resizing)
    for target, rewrite in module.REWRITES.items()
}
DECOMPOSED = layers.DECOMPOSED
WRAPPERS = extremes.WRAPPERS | arithmetic.WRAPPERS
