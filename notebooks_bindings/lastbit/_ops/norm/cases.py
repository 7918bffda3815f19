"""Seeded inputs for the norms."""

from lastbit._base.arrays import DTypeLike
from lastbit._base.foreign import Foreign, Keywords
from lastbit._base.host import in_default_environment
from lastbit._ops.draws import random, require_counts
from lastbit._ops.rope.cases import rope


@in_default_environment
def gated_rms_norm(
    *,
    batch: int = 1,
    tokens: int = 128,
    heads: int = 4,
    head_size: int = 128,
    dtype: DTypeLike = "bfloat16",
    weight_dtype: DTypeLike = None,
    magnitude: float = 1.0,
    seed: int = 0,
) -> Keywords:
    """x and gate [B, T, H, D], and weight. `magnitude` is the size of x; at 1e-3, eps counts."""
    require_counts(batch=batch, tokens=tokens, heads=heads, head_size=head_size)
    shape = (batch, tokens, heads, head_size)
    weights = dtype if weight_dtype is None else weight_dtype
    return {
        "x": random(shape, seed=seed, stream="x", dtype=dtype, scale=magnitude),
        "gate": random(shape, seed=seed, stream="gate", dtype=dtype, scale=2),
        "weight": random((head_size,), seed=seed, stream="w", dtype=weights, scale=0.25, shift=1),
    }


@in_default_environment
def norm_rope(*, weight_dtype: DTypeLike = None, seed: int = 0, **sizes: Foreign) -> Keywords:
    """The case of `rope`, whose keywords it takes, with q_weight and k_weight."""
    case = rope(seed=seed, **sizes)
    q = case["q"]
    weights = q.dtype if weight_dtype is None else weight_dtype
    return case | {
        name: random(q.shape[-1:], seed=seed, stream=name, dtype=weights, scale=0.4)
        for name in ("q_weight", "k_weight")
    }
