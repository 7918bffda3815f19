"""Seeded inputs for the gated delta rule."""

import math

from lastbit._base.arrays import DTypeLike
from lastbit._base.foreign import Keywords
from lastbit._base.host import in_default_environment
from lastbit._ops.draws import random, require_counts, similar_keys, uniform


@in_default_environment
def gated_delta_rule(
    *,
    batch: int = 1,
    tokens: int = 128,
    heads: int = 2,
    key_heads: int | None = None,
    key_size: int = 128,
    value_size: int | None = None,
    dtype: DTypeLike = "bfloat16",
    similarity: float = 0.0,
    decay: float = 0.02,
    beta_range: tuple[float, float] = (0.0, 1.0),
    magnitude: float = 1.0,
    with_state: bool = False,
    l2norm: bool = True,
    seed: int = 0,
    beta_dtype: DTypeLike = None,
    channel_gates: bool = False,
) -> Keywords:
    """q, k, v, g, beta, initial_state and use_qk_l2norm_in_kernel. g and the state are FP32.

    Args:
        similarity: The typical cosine between two keys of a head.
        decay: The mean of -g. The default keeps memory across chunks.
        magnitude: The size of v and of the state.
        l2norm: Without it, q and k are drawn with norms near 1.
        beta_dtype: `dtype` by default.
        channel_gates: Give g a last axis of K.
    """
    require_counts(batch=batch, tokens=tokens, heads=heads, key_heads=key_heads)
    require_counts(key_size=key_size, value_size=value_size)
    key_shape = (batch, tokens, heads if key_heads is None else key_heads, key_size)
    value_size = key_size if value_size is None else value_size
    gates = (batch, tokens, heads)
    g_shape = (*gates, key_size) if channel_gates else gates
    spread = 1.0 if l2norm else 1 / math.sqrt(key_size)
    state_shape = (batch, heads, key_size, value_size)
    return {
        "q": random(key_shape, seed=seed, stream="q", dtype=dtype, scale=spread),
        "k": similar_keys(key_shape, similarity, seed, dtype, spread),
        "v": random((*gates, value_size), seed=seed, stream="v", dtype=dtype, scale=magnitude),
        "g": random(g_shape, seed=seed, stream="g", distribution="uniform", scale=-2 * decay),
        "beta": uniform(gates, beta_range, seed, "beta", beta_dtype or dtype),
        "initial_state": random(state_shape, seed=seed, stream="state", scale=magnitude / 4)
        if with_state
        else None,
        "use_qk_l2norm_in_kernel": l2norm,
    }
