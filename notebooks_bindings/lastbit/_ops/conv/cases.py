"""Seeded inputs for the convolution."""

from lastbit._base.arrays import DTypeLike
from lastbit._base.foreign import Keywords
from lastbit._ops.draws import random, require_counts


def causal_conv1d(
    *,
    batch: int = 1,
    tokens: int = 128,
    channels: int = 64,
    width: int = 4,
    dtype: DTypeLike = "bfloat16",
    with_bias: bool = False,
    with_state: bool = False,
    seed: int = 0,
) -> Keywords:
    """x, weight, bias and, if asked for, state. As in a model, x is [B, T, C] in memory."""
    require_counts(batch=batch, tokens=tokens, channels=channels, width=width)
    case = {
        "x": random((batch, tokens, channels), seed=seed, stream="x", dtype=dtype).swapaxes(1, 2),
        "weight": random((channels, width), seed=seed, stream="weight", dtype=dtype),
        "bias": random((channels,), seed=seed, stream="bias", dtype=dtype) if with_bias else None,
    }
    if with_state:
        case["state"] = random((batch, channels, width), seed=seed, stream="state", dtype=dtype)
    return case
