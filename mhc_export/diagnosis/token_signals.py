"""Computes the signals of each token.

Tokens are the last axis, and the arrays are numpy's: torch is several times slower on sums over
a few streams, and on small arrays.
"""

import math
from collections.abc import Iterator

import numpy as np

from mhc_export.reference import normalised
from mhc_export.spec import Recipe, Sinkhorn

FEWER_ROUNDS = (1, 2, 3, 5, 10)

_TINY = 1e-100


def likeness(products: np.ndarray, centred: np.ndarray) -> dict[str, np.ndarray]:
    """Return how alike the streams are, from their dot products [M, M, T].

    `centred` holds the dot products of the streams less their means.
    """
    cosines = _normalised(products)
    return {
        "cosines": cosines,
        "pearsons": _normalised(centred),
        "effective_streams": cosines.trace() ** 2 / (cosines**2).sum((0, 1)),
    }


def _normalised(products: np.ndarray) -> np.ndarray:
    """Turn dot products into cosines. A stream of zeros has a cosine of 0 with every other."""
    inverse = 1 / np.sqrt(products.diagonal().T + _TINY)
    return products * inverse * inverse[:, None]


def entropy(gates: np.ndarray) -> np.ndarray:
    """Return the entropy of gates [M, T], taken as shares of their sum, over its maximum ln M."""
    gates = abs(gates) + _TINY
    shares = gates / gates.sum(0)
    return (shares * np.log(1 / shares)).sum(0) / math.log(len(gates))


def distances(comb: np.ndarray) -> dict[str, np.ndarray]:
    """Return how far matrices [M, M, T] are from the identity, uniform and doubly stochastic."""
    m = len(comb)
    sums = np.concatenate((comb.sum(0), comb.sum(1)))
    return {
        "from_identity": np.sqrt(((comb - np.eye(m)[..., None]) ** 2).sum((0, 1))),
        "from_uniform": np.sqrt(((comb - 1 / m) ** 2).sum((0, 1))),
        "from_doubly_stochastic": np.maximum(abs(sums - 1).max(0), -comb.min((0, 1))),
    }


def shortened(comb: np.ndarray, form: Sinkhorn, recipe: Recipe) -> Iterator[tuple[int, np.ndarray]]:
    """Yield C after each smaller count of rounds, given C [M, M, T] after the first round."""
    rows_first = form.rows_first ^ bool(form.skipped_steps % 2) ^ bool(recipe.transpose_comb)
    eps = 0.0 if form.start == "log" else recipe.sinkhorn_eps
    for rounds in range(1, min(recipe.sinkhorn_iters - 1, FEWER_ROUNDS[-1]) + 1):
        if rounds in FEWER_ROUNDS:
            yield rounds, comb
        comb = normalised(comb, (1, 0) if rows_first else (0, 1), eps)
