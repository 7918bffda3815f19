"""Reads a wrong inverse block by block, as most kernels compute it.

Of [[I + L11, 0], [L21, I + L22]], the inverse is [[X11, 0], [X21, X22]] with X21 = -X22 L21 X11.
"""

from functools import reduce
from itertools import product

import numpy as np

from lastbit._base.arrays import Array
from lastbit.checker._op import Label

_TILE = 16
_LEAST_BLOCK = 4
_NEAR = 0.03


def _near(got: Array, wanted: Array) -> bool:
    return bool(np.linalg.norm(got - wanted) <= _NEAR * np.linalg.norm(wanted))


def _formula(got: Array, factors: dict[str, Array]) -> str:
    """The shortest product of up to three factors that a block equals, with its sign."""
    if not got.any():
        return "0"
    for length in (1, 2, 3):
        for names in product(factors, repeat=length):
            value = reduce(np.matmul, (factors[name] for name in names))
            for sign, signed in (("", value), ("-", -value)):
                if _near(got, signed):
                    return sign + " ".join(names)
    return ""


def _first_join(l: Array, got: Array, wanted: Array) -> str:
    """What the blocks hold where the first wrong row's half is joined to the right one above."""
    row = next((i for i in range(len(l)) if not _near(got[i], wanted[i])), 0)
    size = 1 << max(row.bit_length() - 1, 0)
    if size < _LEAST_BLOCK or 2 * size > len(l):
        return ""
    halves = {"1": slice(0, size), "2": slice(size, 2 * size)}
    places = {i + j: (halves[i], halves[j]) for i, j in ("11", "21", "22")}
    factors = {f"L{name}": l[place] for name, place in places.items()}
    factors |= {f"X{name}": wanted[places[name]] for name in ("11", "22")}
    factors |= {f"{name}^T": x.T for name, x in factors.items()}
    found = [
        f"X{name} holds {formula}"
        for name, place in places.items()
        if not _near(got[place], wanted[place]) and (formula := _formula(got[place], factors))
    ]
    rule = f"In blocks of {size}, X21 should be -X22 L21 X11, with X22 the inverse of I + L22"
    return f"{rule}. But {', and '.join(found)}" if found else ""


def _wrong_tiles(got: Array, wanted: Array) -> str:
    """If some tiles are wrong throughout, and the others are right."""
    count = len(got) // _TILE
    if count < 2 or len(got) % _TILE:
        return ""
    off = np.abs(got - wanted) > _NEAR * np.abs(np.tril(wanted, -1)).mean()
    shares = off.reshape(count, _TILE, count, _TILE).mean((1, 3))
    wrong = np.argwhere(shares > 0.25)
    if not 0 < len(wrong) < count * (count + 1) // 2 or (shares[shares <= 0.25] > 0.02).any():
        return ""
    listed = ", ".join(f"({i}, {j})" for i, j in wrong[:10]) + ", ..." * (len(wrong) > 10)
    return f"Of its {count} x {count} blocks of {_TILE}, only {listed} are wrong, counting from 0"


def label_of(l: Array, got: Array, wanted: Array) -> Label | None:
    """For one matrix, in FP64."""
    texts = [text for text in (_first_join(l, got, wanted), _wrong_tiles(got, wanted)) if text]
    return Label("formula", "block join", ". ".join(texts)) if texts else None
