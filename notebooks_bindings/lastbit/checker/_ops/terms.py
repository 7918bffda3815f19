"""A gradient as the terms that add up to it. Their sum is the truth, and their sizes say how far
rounding can put it off, however much they cancel."""

import math

import numpy as np

from lastbit._base.arrays import Array
from lastbit.checker._reference import UNIT_ROUNDOFF


def stacked(like: Array, *terms: Array) -> Array:
    """[terms, *like's shape]. Each of the `terms` may have leading axes to be summed over."""
    return np.concatenate([x.reshape(-1, *like.shape) for x in terms])


def rounded_sum(terms: Array, dtype: str) -> Array:
    """The sum, off by the typical error of rounding each term to `dtype` and adding them up in
    FP32, one after another."""
    total, size = terms.sum(0), np.sqrt((terms * terms).sum(0))
    unit = max(UNIT_ROUNDOFF[dtype] / 2, 2 * UNIT_ROUNDOFF["float32"])
    chain = UNIT_ROUNDOFF["float32"] * math.sqrt(len(terms)) / 8
    subnormal = 2.0**-26 * np.sqrt(np.count_nonzero(terms, 0)) if dtype == "float16" else 0
    return total + unit * size + subnormal + chain * np.maximum(size, np.abs(total))
