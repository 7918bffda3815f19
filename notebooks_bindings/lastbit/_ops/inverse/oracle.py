"""The oracles of unit lower-triangular systems."""

from lastbit import _core
from lastbit._base.arrays import Array, DTypeLike
from lastbit._base.progress import Progress
from lastbit._ops.evaluation import Answer, Settings, evaluate


def tri_inverse(
    l: Array,
    *,
    precision: int = 53,
    dtype: DTypeLike = None,
    estimate_error: bool = False,
    progress: Progress = True,
) -> Answer:
    """A^-1, where A is I plus the strictly lower part of each matrix of l, with n up to 1024."""
    settings = Settings(precision, dtype, estimate_error, progress)
    return evaluate(_core.oracle_tri_inverse, l, settings, l)


def tri_solve(
    l: Array,
    b: Array,
    *,
    precision: int = 53,
    dtype: DTypeLike = None,
    estimate_error: bool = False,
    progress: Progress = True,
) -> Answer:
    """A^-1 b, for the A of `tri_inverse`, and b of shape [..., n, m] with l's leading axes."""
    settings = Settings(precision, dtype, estimate_error, progress)
    return evaluate(_core.oracle_tri_solve, l, settings, l, b)


def condition_number(
    l: Array,
    *,
    precision: int = 53,
    dtype: DTypeLike = None,
    estimate_error: bool = False,
    progress: Progress = True,
) -> Answer:
    """|A| |A^-1| in the infinity norm, where A is I plus the strictly lower part of l."""
    settings = Settings(precision, dtype, estimate_error, progress)
    return evaluate(_core.oracle_condition_number, l, settings, l)
