"""Systematic error. Rounding errors average out over a result, and a wrong factor does not."""

import math
from typing import NamedTuple

import numpy as np

from lastbit._base.arrays import Array
from lastbit.checker._reference import Reference
from lastbit.checker._trial import GRADIENT

SOUND_BIAS = 3.2e-3
"""Truncating to TF32 is sound, and makes each operand 3.5e-4 short. A result has passed through
about six operands."""
FLOAT32_BIAS = 3e-5
"""What is allowed to a kernel whose error is otherwise that of FP32."""
_FLOAT32_NOISE = 1e-5
_STANDARD_ERRORS = 6
_LEAST_SAMPLES = 32
_REMEMBERED_TOKENS = 32
_SHARED_TOKENS = 16
"""A gradient sums over later tokens, so that about this many share their roundings."""


class Bias(NamedTuple):
    factor: float
    """The one on the true result that fits best."""
    limit: float
    """The furthest from 1 that chance or sound arithmetic would put it."""


def gain(got: Array | None, wanted: Array) -> float | None:
    """The factor on `wanted` that fits `got` best, if there is one."""
    if got is None or got.shape != wanted.shape or not wanted.any():
        return None
    factor = float(np.vdot(got.astype(np.float64), wanted) / np.vdot(wanted, wanted))
    return factor if np.isfinite(factor) and factor else None


def bias_of(
    reference: Reference, name: str, got: Array, wanted: Array, *, may_be_float32: bool, first: bool
) -> Bias | None:
    """None if the result is too small to tell a bias from chance. Unless it is the `first` of its
    kind, whose limit a verdict states, also None if the factor is well within any limit."""
    op, inputs = reference.op, reference.trial.inputs
    # The roundings of one token of one head reach all of its lanes, and those of a key head reach
    # its whole group, so that is one sample.
    tokens = op.extent(inputs, "t")
    if "t" not in op.axes_of(name, inputs):
        tokens = min(tokens, _REMEMBERED_TOKENS)
    grouped = any("g" in op.axes_of(n, inputs) for n, x in inputs.items() if hasattr(x, "shape"))
    samples = op.extent(inputs, "b") * op.extent(inputs, "g" if grouped else "h") * tokens
    if is_gradient := name.startswith(GRADIENT):
        samples = min(samples // _SHARED_TOKENS, wanted.size)
    if samples < _LEAST_SAMPLES or not (factor := gain(got, wanted)):
        return None
    if not first and abs(factor - 1) < FLOAT32_BIAS / 2:
        return None

    def relative_rms(tile_norms: Array) -> float:
        return math.sqrt(np.mean(tile_norms[0] ** 2) / (np.vdot(wanted, wanted) / wanted.size))

    fitted = factor * wanted
    noise = _STANDARD_ERRORS * relative_rms(reference.norms(name, got, fitted))
    if is_gradient:  # it has passed through twice as many operands
        return Bias(factor, 2 * max(SOUND_BIAS, noise / math.sqrt(samples)))
    inner_noise = relative_rms(reference.norms(name, got, fitted, rounded=True))
    if may_be_float32 and inner_noise <= _FLOAT32_NOISE:
        # Only the last rounding is left. Each element has its own, and what it does to the true
        # result is known.
        factor /= gain(wanted.astype(np.float32).astype(got.dtype), wanted) or 1
        return Bias(factor, max(FLOAT32_BIAS, 2 * noise / math.sqrt(wanted.size)))
    return Bias(factor, max(SOUND_BIAS, noise / math.sqrt(samples)))
