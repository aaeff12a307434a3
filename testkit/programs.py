"""Gate programs that between them use every step, for the kernels of every device."""

import itertools
from functools import cache, partial

import numpy as np

from mhc_export.gates.program import Code
from mhc_export.gates.tape import Tape
from mhc_export.parity.cases import OFFSET
from mhc_export.spec import Gate, Kind, Mix, Op

__all__ = ["DIAGONAL", "OFFSET", "SAMPLES", "ops_of", "sample"]


class _Formula:
    """A tape, with the parts that the samples share. `f.exp(x)` is a step."""

    def __init__(self, m, h, diagonal):
        self.diagonal = diagonal
        self.m, self.h, self.tape, self.sums = m, h, Tape(m), []
        self._stored = itertools.count(1)

    def __getattr__(self, name):
        return partial(self.tape.apply, Code[name.upper()])

    def stored(self, *shape):
        return self.tape.values(np.full(shape, next(self._stored)))

    def logits(self, inverse_norm, *shape):
        streams = np.indices(shape)[0].ravel().tolist() if self.diagonal else ()
        z = self.tape.products(int(np.prod(shape)), streams=streams).reshape(shape)
        return self.add(self.mul(self.mul(z, inverse_norm), self.stored()), self.stored(*shape))

    def rms(self):
        mean = self.div(self.tape.all_squares, self.m * self.h)
        return self.div(1.0, self.sqrt(self.add(mean, 1e-6)))

    def layer_norm(self, squares, count):
        sums = self.tape.products(squares.size)
        self.sums = sums.tolist()
        mean = self.div(sums.reshape(squares.shape), count)
        variance = self.max(self.sub(self.div(squares, count), self.mul(mean, mean)), 0.0)
        return self.div(1.0, self.sqrt(self.add(variance, 1e-5)))

    def sigmoids(self, inverse_norm):
        pre, post = (self.sigmoid(self.logits(inverse_norm, self.m, 1)) for _ in range(2))
        return pre, self.mul(post, 2.0)

    def sinkhorn(self, comb, axes, guard):
        for axis in axes:
            comb = self.div(comb, guard(self.tape.reduce(Code.SUM, comb, [axis])))
        return comb


def _eps_outside(f):
    inverse = f.div(1.0, f.add(f.div(f.sqrt(f.tape.all_squares), (f.m * f.h) ** 0.5), 1e-6))
    pre, post = f.sigmoids(inverse)
    comb = f.add(f.tape.softmax(Code.SOFTMAX, f.logits(inverse, f.m, f.m), 1), 1e-6)
    return f.add(pre, 1e-6), post, f.sinkhorn(comb, [0] + [1, 0] * 19, partial(f.add, 1e-6))


def _each_stream(f):
    inverse = f.div(f.h**0.5, f.max(f.sqrt(f.tape.squares), 1e-12))[:, None]
    pre, post = f.sigmoids(inverse)
    logits = f.logits(inverse, f.m, f.m)
    comb = f.exp(f.sub(logits, f.tape.reduce(Code.LARGEST, logits, [0])))
    return pre, post, f.sinkhorn(comb, [0, 1] * 20, lambda sums: f.max(sums, 1e-12))


def _layer_norm(f):
    inverse = f.layer_norm(f.tape.shifted_squares, f.h)[:, None]
    return [
        f.add(f.mul(f.tanh(f.logits(inverse, f.m, n)), f.stored()), f.stored(f.m, n))
        for n in (1, 1, f.m)
    ]


def _whole_layer_norm(f):
    inverse = f.layer_norm(f.tape.all_shifted_squares, f.m * f.h)
    pre, post = f.sigmoids(inverse)
    logits = f.logits(inverse, f.m, f.m)
    for axis in [0, 1] * 5:
        logits = f.tape.softmax(Code.LOG_SOFTMAX, logits, axis)
    return pre, post, f.exp(logits).T


def _permutations(f):
    matrices = np.eye(f.m)[list(itertools.islice(itertools.permutations(range(f.m)), 24))]
    inverse = f.rms()
    pre, post = f.sigmoids(inverse)
    shares = f.tape.softmax(Code.SOFTMAX, f.logits(inverse, len(matrices), 1, 1), 0)
    return pre, post, f.tape.reduce(Code.SUM, f.mul(shares, f.tape.numbers(matrices)), [0])


def _static(f):
    return f.stored(f.m), f.stored(f.m), f.stored(f.m, f.m)


def _functions(f):
    """Here pre reads post's rows too, and C reads pre's."""
    inverse = f.rms()
    a, b, c = f.logits(inverse, f.m), f.logits(inverse, f.m), f.logits(inverse, f.m, f.m)
    pre = f.mul(f.erf(f.mul(a, 0.3)), f.cos(f.mul(b, 0.2)))
    post = f.where(f.less(b, 0.0), f.tanh(b), f.log(f.add(f.abs(b), 1.0)))
    comb = f.min(f.softplus(f.mul(c, 0.3)), 1.5)
    return pre, post, np.concatenate([f.sin(f.mul(a, 0.2))[None], comb[1:]])


def _no_comb(f):
    return f.sigmoids(f.div(1.0, f.sqrt(f.add(f.div(f.tape.squares, f.h), 1e-6)))[:, None])


def _head(f):
    return [f.tape.softmax(Code.SOFTMAX, f.logits(f.rms(), f.m), 0)]


_FORMULAS = {
    formula.__name__[1:]: formula
    for formula in (
        _eps_outside,
        _each_stream,
        _layer_norm,
        _whole_layer_norm,
        _permutations,
        _static,
        _functions,
        _no_comb,
        _head,
    )
}
SAMPLES = tuple(_FORMULAS)
# These can project each stream by itself: with its squares, its variance, and all streams' squares.
DIAGONAL = ("each_stream", "layer_norm", "eps_outside")


@cache
def sample(name, m, h, diagonal=False):
    """The program of this name in SAMPLES. It runs at any H, but normalises for this one."""
    formula = _Formula(m, h, diagonal)
    return formula.tape.finish(_FORMULAS[name](formula), formula.sums).program


def ops_of(program):
    """A few ops with this program, the most fused one first."""
    if program.post is None:
        return Op(Kind.POST_HEAD, norm=True, program=program), Op(Kind.HEAD, program=program)
    mix = Mix.IDENTITY if program.comb is None else Mix.DEEPSEEK
    return (
        Op(Kind.POST_PRE, mix, norm=True, program=program),
        Op(Kind.PRE, mix, equal=True, program=program),
        Op(Kind.POST_PRE, mix, Gate.DELAYED, program=program),
    )
