"""Seeded arrays, from which each op's generator makes its cases."""

import functools
import math
import zlib
from collections.abc import Sequence

import numpy as np

from lastbit import _core
from lastbit._base import arrays
from lastbit._base.arrays import Array, Device, DTypeLike, numpy_dtype
from lastbit._base.foreign import Fields, Keywords


def random(
    shape: Sequence[int],
    *,
    seed: int = 0,
    stream: str = "",
    dtype: DTypeLike = "float32",
    distribution: str = "bell",
    scale: float = 1.0,
    shift: float = 0.0,
) -> Array:
    """shift + scale * x, where x is "uniform" on [0, 1) or a "bell" of variance 1 within +-3.47.

    Each `stream` name draws other values from the same seed.
    """
    if not isinstance(seed, int | np.integer) or not 0 <= seed < 2**32:
        raise ValueError(f"seed: got {seed!r}, wanted an integer from 0 to 2**32 - 1")
    out = np.empty(shape, numpy_dtype(dtype))
    _core.fill_random(
        out, zlib.crc32(stream.encode()) << 32 | int(seed), distribution, scale, shift
    )
    return out


def uniform(
    shape: Sequence[int], bounds: tuple[float, float], seed: int, stream: str, dtype: DTypeLike
) -> Array:
    low, high = bounds
    draw = functools.partial(random, shape, seed=seed, stream=stream, dtype=dtype)
    return draw(distribution="uniform", scale=high - low, shift=low)


def to_torch(case: Fields, device: Device | str = "cpu") -> Keywords:
    """The case with its arrays as torch tensors. On the CPU they share the arrays' memory."""
    return {
        name: arrays.to_torch(x, device) if isinstance(x, np.ndarray) else x
        for name, x in case.items()
    }


def require_counts(**counts: object) -> None:
    """None stands for a default."""
    for name, count in counts.items():
        if count is not None and not (isinstance(count, int | np.integer) and count >= 0):
            raise ValueError(f"{name}: got {count!r}, wanted an integer of 0 or more")


def narrow(x: Array, dtype: DTypeLike) -> Array:
    """Always through FP32, so that the bits do not depend on how a library narrows a double."""
    wanted = numpy_dtype(dtype)
    return x if wanted == np.float64 else x.astype(np.float32).astype(wanted)


def similar_keys(
    shape: Sequence[int], similarity: float, seed: int, dtype: DTypeLike, scale: float
) -> Array:
    """[B, T, H, K]; two keys of one head have a cosine near `similarity`."""
    if not 0 <= similarity <= 1:
        raise ValueError(f"similarity: got {similarity!r}, wanted 0 to 1")
    if similarity == 0:
        return random(shape, seed=seed, stream="k", dtype=dtype, scale=scale)
    own = random(shape, seed=seed, stream="k", dtype="float64")
    shared = random((shape[0], 1, *shape[2:]), seed=seed, stream="shared k", dtype="float64")
    return narrow(scale * (math.sqrt(similarity) * shared + math.sqrt(1 - similarity) * own), dtype)
