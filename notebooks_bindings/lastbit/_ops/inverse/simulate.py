"""The triangular inverse under other precisions and methods."""

from lastbit import _core
from lastbit._base.arrays import Array, on_device_of
from lastbit._ops.evaluation import on_cpu


def tri_inverse(l: Array, *, method: str = "substitution", precision: str = "float32") -> Array:
    """The inverse of `lastbit.tri_inverse`, for n up to 256, as an FP32 array.

    Sums run in FP32; `precision` holds l and every matrix or row that the method stores.
    """
    return on_device_of(l, _core.simulate_tri_inverse(on_cpu(l), method, precision))
