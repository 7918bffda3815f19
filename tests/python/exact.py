"""Exact rationals, 700-bit floats, and IEEE 754's rounding of either, from its definition."""

import math
from fractions import Fraction

import ml_dtypes
import mpmath
import numpy as np

from lastbit._base.arrays import numpy_dtype

DTYPES = ("bfloat16", "float16", "float32", "float64")

mp = mpmath.mp.clone()
mp.prec = 700


def rationals(x):
    return np.frompyfunc(Fraction, 1, 1)(np.asarray(x).astype(np.float64))


def wide(x):
    return np.frompyfunc(mp.mpf, 1, 1)(np.asarray(x).astype(np.float64))


def _round(x, info):
    if isinstance(x, mp.mpf):
        x = Fraction(*map(int, mpmath.libmp.to_rational(x._mpf_)))
    size, two = abs(Fraction(x)), Fraction(2)
    exponent = size.numerator.bit_length() - size.denominator.bit_length()
    exponent -= size < two**exponent
    spacing = two ** (max(exponent, int(info.minexp)) - int(info.nmant))
    size = round(size / spacing) * spacing  # Python rounds a tie to even
    return (-1 if x < 0 else 1) * (math.inf if size > float(info.max) else float(size))


def rounded(x, dtype="float64"):
    """An array of the nearest values of `dtype`."""
    dtype = numpy_dtype(dtype)
    info = ml_dtypes.finfo(dtype)
    x = np.asarray(x, object)
    return np.array([_round(each, info) for each in x.flat]).reshape(x.shape).astype(dtype)
