"""Seeded inputs for the triangular inverse."""

import numpy as np

from lastbit._base.arrays import DTypeLike, numpy_dtype
from lastbit._base.foreign import Keywords
from lastbit._base.host import in_default_environment
from lastbit._ops.draws import require_counts, similar_keys, uniform


@in_default_environment
def tri_inverse(
    *,
    count: int = 16,
    size: int = 64,
    dtype: DTypeLike = "float32",
    similarity: float = 0.0,
    beta_range: tuple[float, float] = (0.0, 1.0),
    key_size: int = 16,
    seed: int = 0,
) -> Keywords:
    """l [count, size, size] as in the rule: beta_i k_i . k_j below the diagonal, with unit k."""
    require_counts(count=count, size=size, key_size=key_size)
    keys = similar_keys((count, size, 1, key_size), similarity, seed, "float32", 1.0)[:, :, 0]
    beta = uniform((count, size, 1), beta_range, seed, "beta", "float32")
    # Summed term by term: a BLAS would add in an order of its own.
    gram = np.zeros((count, size, size), np.float32)
    for lane in np.ascontiguousarray(np.moveaxis(keys, -1, 0)):
        gram += lane[:, :, None] * lane[:, None, :]
    norms = np.sqrt(np.diagonal(gram, axis1=1, axis2=2))
    l = np.tril(gram * (beta / norms[:, :, None]) / norms[:, None, :], -1)
    return {"l": l.astype(numpy_dtype(dtype))}
