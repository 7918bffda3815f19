"""Seeded inputs for RoPE from positions."""

import numpy as np

from lastbit._base.arrays import DTypeLike
from lastbit._base.foreign import Keywords
from lastbit._base.host import in_default_environment
from lastbit._ops.draws import require_counts, uniform
from lastbit._ops.rope.cases import rope
from lastbit._ops.tables.call import rope_frequencies


@in_default_environment
def rope_positions(
    *,
    batch: int = 1,
    tokens: int = 128,
    heads: int = 4,
    key_heads: int | None = None,
    head_size: int = 256,
    largest_position: int = 262143,
    mrope: bool = False,
    dtype: DTypeLike = "bfloat16",
    seed: int = 0,
) -> Keywords:
    """q, k, random position_ids, and a config of Qwen3.5's with its inv_freq. With `mrope`, the
    positions have three axes."""
    require_counts(largest_position=largest_position)
    sizes: Keywords = {"batch": batch, "tokens": tokens, "head_size": head_size}
    case = rope(**sizes, heads=heads, key_heads=key_heads, rotary_size=0, dtype=dtype, seed=seed)
    shape = (3, batch, tokens) if mrope else (batch, tokens)
    positions = uniform(shape, (0, largest_position + 1), seed, "positions", "float64")
    parameters = {"rope_type": "default", "rope_theta": 1e7, "partial_rotary_factor": 0.25}
    config = {"model_type": "qwen3_5_text", "head_dim": head_size, "rope_parameters": parameters}
    return {
        "q": case["q"],
        "k": case["k"],
        "position_ids": positions.astype(np.int64),
        "config": config,
        "inv_freq": rope_frequencies(config)[0],
    }
