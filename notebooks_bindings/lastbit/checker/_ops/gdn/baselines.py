"""The sound algorithms of each precision class, as keywords for `lastbit.simulate`."""

from collections.abc import Callable
from functools import partial

import numpy as np

from lastbit import cases
from lastbit._base.arrays import Array
from lastbit.checker._reference import UNIT_ROUNDOFF
from lastbit.checker._trial import Arrays

_LONGEST_CHUNK = 256
_WHOLE_SEQUENCE = 2**31

Plan = Callable[[Arrays], Arrays]
"""From a case's keywords to those that one algorithm adds or changes."""


def _with_gates_nudged(span: int, draw: int, case: Arrays) -> Arrays:
    """Gates that err as FP32 may. An exp's last bit can always err one way, as a fast one's does.
    Each step of a running sum over `span` tokens is rounded, by up to half a unit of that sum."""
    g = case["g"].astype(np.float64)
    sums = np.abs(g).cumsum(1)
    sums[:, span:] -= sums[:, :-span].copy()
    signs = np.sign(cases.random(g.shape, seed=draw, stream="gate signs"))
    nudged = g + 2.0**-23 * (1 - g) + 2.0**-24 * signs * sums
    return {"rule": "recurrent", "g": nudged.astype(np.float32)}


def _widened(case: Arrays) -> Arrays:
    return {name: case[name].astype(np.float32) for name in "qkv"}


def _chunked(size: int, case: Arrays, **plan: str) -> Arrays:
    """A chunk is no longer than the case, since padding takes time and changes nothing."""
    return {"chunk_size": min(size, max(case["v"].shape[1], 2)), **plan}


def _by_rows(case: Arrays) -> Arrays:
    return _chunked(64, case, profile="hf-4.57-hopper") | _widened(case)


def _truncated(case: Arrays) -> Arrays:
    """Tensor cores truncate their operands to TF32, so products come out a little short."""
    wide = _widened(case)
    plan = _chunked(64, case, operands="tf32", inverse_method="doubling", inverse="tf32")
    return plan | wide | {"v": wide["v"] * np.float32(1 - 2**-9)}


def _jittered(precision: str, draw: int, case: Arrays) -> Arrays:
    """Inputs rounded in another way. Where q . k nearly cancels, the way decides the error."""
    unit = UNIT_ROUNDOFF[precision]

    def jitter(name: str, x: Array) -> Array:
        uniform = cases.random(x.shape, seed=draw, stream=name, distribution="uniform")
        return x * (1 + unit * (2 * uniform - 1))

    return _chunked(64, case) | {name: jitter(name, x) for name, x in _widened(case).items()}


def plans(dtype: str, precision: str, *, erratic: bool) -> list[Plan]:
    """An `erratic` case is one in which few roundings may decide the error."""
    if precision == "float32":
        return [
            partial(_with_gates_nudged, _LONGEST_CHUNK, 0),
            partial(_chunked, 64),
            _by_rows,
            partial(_chunked, 16, inverse_method="substitution"),
            partial(_chunked, _LONGEST_CHUNK, inverse_method="doubling"),
            partial(_with_gates_nudged, _WHOLE_SEQUENCE, 1),
        ]
    narrow = "tf32" if precision == "float16" and dtype != "float16" else precision
    found: list[Plan] = [_truncated] if narrow == "tf32" else []
    found.append(partial(_chunked, 64, operands=narrow, inverse_method="doubling", inverse=narrow))
    for size in (16, 128):
        found.append(partial(_chunked, size, operands=narrow, inverse_method="substitution"))
    if precision == dtype:  # that profile has the l2norm in the inputs' dtype
        found.append(partial(_chunked, 64, profile="hf-4.57-hopper", operands=narrow))
    return found + [partial(_jittered, precision, draw) for draw in range(3 if erratic else 0)]
