"""Seeded inputs for the gates."""

from lastbit._base.arrays import DTypeLike
from lastbit._base.foreign import Keywords
from lastbit._base.host import in_default_environment
from lastbit._ops.draws import random, require_counts, uniform


@in_default_environment
def gdn_gates(
    *,
    batch: int = 1,
    tokens: int = 128,
    heads: int = 4,
    channels: int | None = None,
    dtype: DTypeLike = "bfloat16",
    parameter_dtype: DTypeLike = None,
    magnitude: float = 2.0,
    seed: int = 0,
) -> Keywords:
    """a, b, A_log and dt_bias. With `channels`, a is [B, T, H, channels]. `magnitude` is the size
    of a and b; from about 6 on, softplus is taken on both sides of its threshold."""
    require_counts(batch=batch, tokens=tokens, heads=heads, channels=channels)
    shape = (batch, tokens, heads)
    gates = shape if channels is None else (*shape, channels)
    parameters = dtype if parameter_dtype is None else parameter_dtype
    return {
        "a": random(gates, seed=seed, stream="a", dtype=dtype, scale=magnitude),
        "b": random(shape, seed=seed, stream="b", dtype=dtype, scale=magnitude),
        "A_log": uniform((heads,), (-4, 2.8), seed, "A_log", parameters),
        "dt_bias": uniform((heads * (channels or 1),), (-7, 1), seed, "dt_bias", parameters),
    }
