"""The oracles of RoPE with given tables."""

from lastbit import _core
from lastbit._base.arrays import Array, DTypeLike, indices
from lastbit._base.progress import Progress
from lastbit._ops.evaluation import Answer, Settings, evaluate

from .call import recipe_of
from .operators import RopeInputs


def rope(
    q: Array,
    k: Array | None,
    cos: Array,
    sin: Array,
    unsqueeze_dim: int = 1,
    *,
    positions: Array | None = None,
    precision: int = 53,
    dtype: DTypeLike = None,
    estimate_error: bool = False,
    progress: Progress = True,
    **recipe: str | bool | None,
) -> Answer:
    """(q, k) rotated by the given tables. It takes `lastbit.rope`'s recipe keywords; the roundings
    among them play no part, except `round_tables`, which says what tables are meant."""
    inputs = RopeInputs(q, k, cos, sin, indices(None, positions, "positions"), unsqueeze_dim)
    settings = Settings(precision, dtype, estimate_error, progress)
    return evaluate(_core.oracle_rope, q, settings, inputs, recipe_of(recipe), False)


def rope_backward(
    grad_q: Array,
    grad_k: Array | None,
    cos: Array,
    sin: Array,
    unsqueeze_dim: int = 1,
    *,
    positions: Array | None = None,
    precision: int = 53,
    dtype: DTypeLike = None,
    estimate_error: bool = False,
    progress: Progress = True,
    **recipe: str | bool | None,
) -> Answer:
    """The gradients of (q, k), from those of `rope`'s results."""
    rows = indices(None, positions, "positions")
    inputs = RopeInputs(grad_q, grad_k, cos, sin, rows, unsqueeze_dim)
    settings = Settings(precision, dtype, estimate_error, progress)
    return evaluate(_core.oracle_rope, grad_q, settings, inputs, recipe_of(recipe), True)
