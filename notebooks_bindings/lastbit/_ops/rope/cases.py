"""Seeded inputs for RoPE."""

import numpy as np

from lastbit._base.arrays import DTypeLike
from lastbit._base.foreign import Keywords
from lastbit._base.host import in_default_environment
from lastbit._ops.draws import narrow, random, require_counts


@in_default_environment
def rope(
    *,
    batch: int = 1,
    tokens: int = 128,
    heads: int = 4,
    key_heads: int | None = None,
    head_size: int = 64,
    rotary_size: int | None = None,
    dtype: DTypeLike = "bfloat16",
    table_dtype: DTypeLike = None,
    table_batch: int | None = None,
    angles: str = "halves",
    unsqueeze_dim: int = 1,
    magnitude: float = 1.0,
    seed: int = 0,
) -> Keywords:
    """q, k, cos, sin and unsqueeze_dim. As in a model, q and k are [B, T, H, D] in memory.

    The angles are random. `angles` is "halves" (HF's duplicated halves), "doubled" (each entry
    twice in a row), "lanes" (another angle in every lane) or "pairs" (half-width tables).
    """
    require_counts(batch=batch, table_batch=table_batch, tokens=tokens, heads=heads)
    require_counts(key_heads=key_heads, head_size=head_size, rotary_size=rotary_size)
    if unsqueeze_dim not in (1, 2):
        raise ValueError(f"unsqueeze_dim: got {unsqueeze_dim!r}, wanted 1 or 2")
    width = head_size if rotary_size is None else rotary_size
    lanes = np.arange(width)
    entries = {
        "halves": lanes % max(width // 2, 1),
        "doubled": lanes // 2,
        "lanes": lanes,
        "pairs": lanes[: width // 2],
    }
    if angles not in entries:
        raise ValueError(f"angles: got {angles!r}, wanted one of {', '.join(entries)}")

    case: Keywords = {}
    for name, count in (("q", heads), ("k", heads if key_heads is None else key_heads)):
        x = random(
            (batch, tokens, count, head_size), seed=seed, stream=name, dtype=dtype, scale=magnitude
        )
        case[name] = x.swapaxes(1, 2) if unsqueeze_dim == 1 else x
    # With t = tan(angle / 2), the cosine and sine need no transcendental function.
    shape = (batch if table_batch is None else table_batch, tokens, width)
    t = random(shape, seed=seed, stream="angle", dtype="float64", scale=1.5).take(
        entries[angles], -1
    )
    for name, numerator in (("cos", 1 - t * t), ("sin", 2 * t)):
        case[name] = narrow(numerator / (1 + t * t), dtype if table_dtype is None else table_dtype)
    return case | {"unsqueeze_dim": unsqueeze_dim}
