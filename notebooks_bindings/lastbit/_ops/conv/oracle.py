"""The oracle of the convolution."""

from lastbit import _core
from lastbit._base.arrays import Array, DTypeLike, indices
from lastbit._base.progress import Progress
from lastbit._ops.evaluation import Answer, Settings, evaluate

from .call import ConvInputs


def causal_conv1d(
    x: Array,
    weight: Array,
    bias: Array | None = None,
    activation: str | None = "silu",
    *,
    state: Array | None = None,
    cu_seqlens: Array | None = None,
    precision: int = 53,
    dtype: DTypeLike = None,
    estimate_error: bool = False,
    progress: Progress = True,
) -> Answer:
    """The output of `lastbit.causal_conv1d` or, with a `state` (left as it is), of the update."""
    inputs = ConvInputs(x, weight, bias, state, activation, indices(x, cu_seqlens, "cu_seqlens"))
    settings = Settings(precision, dtype, estimate_error, progress)
    return evaluate(_core.oracle_causal_conv1d, x, settings, inputs)
