"""The unit lower-triangular inverse."""

from typing import NamedTuple

from lastbit import _core
from lastbit._base.arrays import Array, DTypeLike, dtype_name, empty_like
from lastbit._base.profiles import warn_of_gap
from lastbit._torch import dispatch
from lastbit._torch.operator import Operator


class InverseInputs(NamedTuple):
    l: Array
    method: str
    dtype: str | None


def _run(inputs: InverseInputs) -> Array:
    inverse, gap = _core.tri_inverse(inputs.l, inputs.method, inputs.dtype)
    if gap:
        warn_of_gap(f"tri_inverse at n={inputs.l.shape[-1]}", gap)
    return inverse


INVERT = Operator("tri_inverse", _run, lambda x: empty_like(x.l, x.dtype, x.l.shape))


def tri_inverse(l: Array, *, method: str = "substitution", dtype: DTypeLike = None) -> Array:
    """(I + the strictly lower part of l)^-1 for each matrix of l, computed in FP32.

    Args:
        l: [..., n, n] with n up to 128. Its diagonal and upper part have no effect.
        method: "substitution" (forward, by columns), "doubling" (block doubling), "torch" for
            the bits of `solve_triangular(I + L, I)` on Hopper at n = 64, or "fla" for those of
            FLA's `solve_tril`, with n up to 64. All but torch are batch invariant.
        dtype: The result's dtype; l's by default.
    """
    name = None if dtype is None else dtype_name(dtype)
    return dispatch.call(INVERT, InverseInputs(l, method, name))
