"""Guesses which axes of an example are dynamic, where the user has not said.

Tracing finds most axes that a model fixes, but not all: on fake tensors, convolutions and norms
take any number of channels. Nor can it make an axis dynamic that was guessed to be fixed. So a
guess that the weights put in doubt is tried on real tensors.
"""

import functools
import itertools
from collections.abc import Collection, Iterator, Mapping, Sequence

import torch
from torch import Tensor, nn

from mhc_export.failures import describe, quiet
from mhc_export.progress import log
from mhc_export.spec import MAX_STREAMS
from mhc_export.trace.inputs.samplers import tiled
from mhc_export.trace.loaded import Axes, Loaded, named_sizes, shape_at

MAX_GUESSES = 8  # tried for one axis

Place = tuple[int, int]  # an input, and one of its axes
Guess = tuple[Axes, ...]  # the axes of every input

_TOKENS = ("batch", "seq")


def weight_sizes(module: nn.Module) -> set[int]:
    """Return the lengths of the weights' axes, and each count of streams that they suggest."""
    sizes = {size for weight in module.parameters() for size in weight.shape}
    return sizes | {m for m in range(1, MAX_STREAMS + 1) if {2 * m + m * m, m * m} & sizes}


def guess_axes(names: Sequence[str], tensors: Sequence[Tensor], widths: set[int]) -> list[Axes]:
    """Name the axes that may be batch or sequence, from the shapes alone."""
    main = max(tensors, key=_leading)
    tokens = dict(zip(_TOKENS, main.shape[: _leading(main)], strict=False))
    result: list[Axes] = []
    for name, tensor in zip(names, tensors, strict=True):
        axes: list[int | str] = []
        for index, size in enumerate(tensor.shape):
            same = [axis for axis, length in tokens.items() if length == size]
            if index < len(tokens) and list(tokens)[index] in same and tensor.ndim > 1:
                axes.append(list(tokens)[index])
            elif same and size > 1 and size not in widths and tensor is not main:
                axes.append(same[-1])
            elif tensor is main and index < len(tokens):
                axes.append(list(tokens)[index])
            elif index < _leading(tensor) and size > 1 and size not in widths:
                axes.append(f"{name.replace('.', '_')}_{index}")
            else:
                axes.append(size)
        result.append(tuple(axes))
    return result


def _leading(tensor: Tensor) -> int:
    """Return how many axes may count tokens: two at most, and never a float matrix's last."""
    features = tensor.is_floating_point() and tensor.ndim > 1
    return min(tensor.ndim - features, 2)


def settled_axes(loaded: Loaded, given: Collection[str]) -> Guess:
    """Return the axes of `loaded`, with each doubtful guess corrected by running the model.

    The inputs named in `given` were not guessed, and keep their axes. If nothing is in doubt, the
    model is not run.
    """
    doubts = _Doubts(loaded, given)
    axes = loaded.axes
    doubtful = [name for name in loaded.sizes if any(doubts.places(axes, name))]
    if not doubtful:
        return axes
    small = dict(zip(doubtful, doubts.small_sizes(), strict=False))

    @functools.cache
    def runs(shapes: tuple[tuple[int, ...], ...]) -> bool:
        return _runs(loaded, shapes)

    def takes(guess: Guess, sizes: Mapping[str, int]) -> bool:
        return runs(tuple(shape_at(own, loaded.sizes | dict(sizes)) for own in guess))

    if takes(axes, small):
        return axes
    # Lengths of other inputs may be multiples of the one in doubt, and must then grow with it.
    others = {n: 2 * size for n, size in loaded.sizes.items() if n not in (*doubtful, "batch")}
    for name in doubtful:
        size = loaded.sizes[name]
        # Not 1, at which a channel axis passes by broadcasting.
        moves = [{name: other} for other in (small[name], 2 * size, size // 2) if other > 1]
        moves.append(others | {name: 2 * size})
        for guess in doubts.alternatives(axes, name):
            if any(takes(guess, move) for move in moves):
                axes = guess
                break
        else:
            if not takes(axes, {}):
                return loaded.axes  # tracing explains what is wrong with the example
            if name not in doubts.named:
                axes = tuple(tuple(size if a == name else a for a in own) for own in axes)
    return axes


class _Doubts:
    """Finds the axes of the guessed inputs that could be read in another way."""

    def __init__(self, loaded: Loaded, given: Collection[str]) -> None:
        self._example = loaded.example
        self._guessed = [i for i, name in enumerate(loaded.input_names) if name not in given]
        self.named = {a for i, own in enumerate(loaded.axes) if i not in self._guessed for a in own}
        stored = itertools.chain(loaded.module.parameters(), loaded.module.buffers())
        self._channels = {size for tensor in stored for size in tensor.shape}
        self._widths = weight_sizes(loaded.module)
        self._main = max(loaded.example, key=_leading)

    def places(self, axes: Guess, name: str) -> tuple[list[Place], list[Place]]:
        """Return the places that may have to join axis `name`, and those that may have to leave it.

        A fixed size that equals the axis's may be that axis after all. And a place of the axis
        whose size is also a weight's may hold channels.
        """
        size = named_sizes(axes, self._example)[name]
        joining, leaving = [], []
        for i in self._guessed if size else ():
            tensor = self._example[i]
            # Most axes of size 1 are there to broadcast, but a vector's may be the batch.
            ambiguous = size in self._widths if size > 1 else tensor.ndim == 1
            may_join = ambiguous and name in _TOKENS and tensor is not self._main
            for index, axis in enumerate(axes[i]):
                if axis == name and tensor.is_floating_point() and size in self._channels:
                    leaving.append((i, index))
                elif axis == size and may_join:
                    joining.append((i, index))
        return joining, leaving

    def alternatives(self, axes: Guess, name: str) -> Iterator[Guess]:
        """Yield `axes`, then other guesses in which `name` is dynamic, the likeliest first."""
        size = named_sizes(axes, self._example)[name]
        joining, leaving = self.places(axes, name)
        places = joining + leaving
        subsets = (c for n in range(len(places)) for c in itertools.combinations(places, n + 1))
        likely = [(), tuple(p for p in joining if p[1] == 0), tuple(joining)]
        changes = dict.fromkeys([*likely, *itertools.islice(subsets, MAX_GUESSES)])
        for changed in itertools.islice(changes, MAX_GUESSES):
            new = [list(own) for own in axes]
            for i, index in changed:
                new[i][index] = size if axes[i][index] == name else name
            # An axis that has left all of its places would be another axis under the same name.
            if sum(own.count(name) for own in axes) > len(set(changed) & set(leaving)):
                yield tuple(map(tuple, new))

    def small_sizes(self) -> Iterator[int]:
        """Yield the odd sizes that no weight and no input has."""
        taken = self._channels | {size for tensor in self._example for size in tensor.shape}
        return (size for size in itertools.count(3, 2) if size not in taken)


def _runs(loaded: Loaded, shapes: Sequence[tuple[int, ...]]) -> bool:
    """Return whether the model takes the example's values, repeated or cut to these shapes."""
    try:
        with quiet(), torch.random.fork_rng(devices=[]):
            loaded.run(*map(tiled, loaded.example, shapes))
    except Exception as error:
        log.debug("The model does not take inputs of shapes %s: %s", shapes, describe(error))
        return False
    return True
