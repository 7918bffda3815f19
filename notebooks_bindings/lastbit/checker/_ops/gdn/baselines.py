"""The sound algorithms of each precision class, as keywords for `lastbit.simulate`."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from lastbit._base.arrays import Array
from lastbit.checker._bounds import UNIT_ROUNDOFF
from lastbit.checker._trial import Arrays

_LONGEST_CHUNK = 256


def _nudged(g: Array) -> Array:
    """Gates that err as FP32 may: by an exp whose last bit always errs one way, as a fast one's
    can, and by the rounding of their running sum in a long chunk."""
    g = g.astype(np.float32)
    pieces = np.split(g, range(_LONGEST_CHUNK, g.shape[1], _LONGEST_CHUNK), axis=1)
    sums = np.concatenate([piece.cumsum(1) for piece in pieces], axis=1)
    signs = np.resize(np.array([1, -1], np.float32), g.shape[1])[:, None]
    return g + np.float32(2**-23) * (1 - g) + np.float32(2**-24) * signs * sums


def _widened(case: Arrays) -> Arrays:
    return {name: case[name].astype(np.float32) for name in "qkv"}


def plans(case: Arrays, dtype: str, precision: str) -> Iterator[dict[str, Any]]:
    long_chunk = min(max(case["v"].shape[1], 16), _LONGEST_CHUNK)
    if precision == "float32":
        yield {}
        yield {"profile": "hf-4.57-hopper", **_widened(case)}
        yield {"chunk_size": 16, "inverse_method": "substitution"}
        yield {"chunk_size": long_chunk, "inverse_method": "doubling"}
        yield {"rule": "recurrent", "g": _nudged(case["g"])}
        return
    narrow = "tf32" if precision == "float16" and dtype != "float16" else precision
    doubling = {"operands": narrow, "inverse_method": "doubling", "inverse": narrow}
    yield doubling
    for chunk_size in (16, min(long_chunk, 128)):
        yield {"operands": narrow, "inverse_method": "substitution", "chunk_size": chunk_size}
    if precision == dtype:  # that profile has the l2norm in the inputs' dtype
        yield {"profile": "hf-4.57-hopper", "operands": narrow}
        yield {"profile": "hf-4.57-hopper"}
    if narrow == "tf32":  # tensor cores chop their operands, so products come out a little short
        wide = _widened(case)
        yield doubling | wide | {"v": wide["v"] * (1 - 2**-9)}


def jittered(case: Arrays, precision: str, random: Callable[..., Array]) -> Iterator[Arrays]:
    """Inputs rounded in other ways. Where q . k nearly cancels, the way decides the error."""
    unit = UNIT_ROUNDOFF[precision]
    how = {"distribution": "uniform", "scale": 2 * unit, "shift": 1 - unit}
    for draw in range(3):
        yield {n: x * random(f"{n}{draw}", x.shape, **how) for n, x in _widened(case).items()}
