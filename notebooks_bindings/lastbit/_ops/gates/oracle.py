"""The oracle of the gates."""

from lastbit import _core
from lastbit._base.arrays import Array, DTypeLike
from lastbit._base.progress import Progress
from lastbit._ops.evaluation import Answer, Settings, evaluate

from .call import GateInputs, GateOptions


def gdn_gates(
    a: Array,
    b: Array,
    A_log: Array,
    dt_bias: Array,
    *,
    softplus: str = "log1p",
    lower_bound: float | None = None,
    beta_factor: float = 1.0,
    precision: int = 53,
    dtype: DTypeLike = None,
    estimate_error: bool = False,
    progress: Progress = True,
) -> Answer:
    """g and beta of `lastbit.gdn_gates`. Softplus is exact, however it is spelled."""
    arguments = GateInputs(a, b, A_log, dt_bias), GateOptions(softplus, lower_bound, beta_factor)
    settings = Settings(precision, dtype, estimate_error, progress)
    return evaluate(_core.oracle_gdn_gates, a, settings, *arguments)
