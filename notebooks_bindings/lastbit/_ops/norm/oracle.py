"""The oracles of the norms."""

from lastbit import _core
from lastbit._base.arrays import Array, DTypeLike
from lastbit._base.profiles import DEFAULT_PROFILE
from lastbit._base.progress import Progress
from lastbit._ops.evaluation import Answer, Settings, evaluate

from .operators import GatedNormInputs, GatedNormOptions, NormRopeInputs, NormRopeOptions


def gated_rms_norm(
    x: Array,
    gate: Array,
    weight: Array,
    eps: float = 1e-6,
    *,
    activation: str = "silu",
    rounding: str = "step",
    precision: int = 53,
    dtype: DTypeLike = None,
    estimate_error: bool = False,
    progress: Progress = True,
) -> Answer:
    """The result of `lastbit.gated_rms_norm`. `rounding` has no effect."""
    inputs = GatedNormInputs(x, gate, weight)
    options = GatedNormOptions(eps, activation, rounding, DEFAULT_PROFILE)
    settings = Settings(precision, dtype, estimate_error, progress)
    return evaluate(_core.oracle_gated_rms_norm, x, settings, inputs, options)


def norm_rope(
    q: Array,
    k: Array | None,
    q_weight: Array,
    k_weight: Array | None,
    cos: Array,
    sin: Array,
    eps: float = 1e-6,
    *,
    one_plus_weight: bool = True,
    rounding: str = "wide",
    unsqueeze_dim: int = 1,
    precision: int = 53,
    dtype: DTypeLike = None,
    estimate_error: bool = False,
    progress: Progress = True,
) -> Answer:
    """The results of `lastbit.norm_rope`. `rounding` has no effect."""
    inputs = NormRopeInputs(q, k, q_weight, k_weight, cos, sin, unsqueeze_dim)
    options = NormRopeOptions(eps, one_plus_weight, rounding, DEFAULT_PROFILE)
    settings = Settings(precision, dtype, estimate_error, progress)
    return evaluate(_core.oracle_norm_rope, q, settings, inputs, options)
