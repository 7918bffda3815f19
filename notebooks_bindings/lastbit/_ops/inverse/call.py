"""The unit lower-triangular inverse."""

from lastbit import _core
from lastbit._base.arrays import Array, DTypeLike, dtype_name
from lastbit._base.profiles import warn_once
from lastbit._torch import gradients


def launch(l: Array, method: str, dtype: str | None) -> Array:
    inverse, gap = _core.tri_inverse(l, method, dtype)
    if gap:
        warn_once(f"tri_inverse at n={l.shape[-1]}", gap, stacklevel=3)
    return inverse


def tri_inverse(l: Array, *, method: str = "substitution", dtype: DTypeLike = None) -> Array:
    """(I + the strictly lower part of l)^-1 for each matrix of l, computed in FP32.

    Args:
        l: [..., n, n] with n up to 128. Its diagonal and upper part have no effect.
        method: "substitution" (forward, by columns), "doubling" (block doubling), or "torch" for
            the bits of `solve_triangular(I + L, I)` on Hopper at n = 64. The first two are batch
            invariant; torch is not.
        dtype: The result's dtype; l's by default.
    """
    gradients.refuse("tri_inverse", ("l",), (l,))
    name = None if dtype is None else dtype_name(dtype)
    if gradients.compiling(l):
        from lastbit._torch import library as _torch_ops

        return _torch_ops.tri_inverse(l, method, name)
    return launch(l, method, name)
