"""The oracles of the gated delta rule."""

from lastbit import _core
from lastbit._base.arrays import Array, DTypeLike, indices, on_device_of
from lastbit._base.progress import Progress
from lastbit._ops.evaluation import Answer, Settings, evaluate, on_cpu

from .records import GdnGradients as GdnGradients
from .records import GdnInputs, GdnOptions


def gated_delta_rule(
    q: Array,
    k: Array,
    v: Array,
    g: Array,
    beta: Array,
    initial_state: Array | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    *,
    cu_seqlens: Array | None = None,
    scale: float | None = None,
    precision: int = 53,
    dtype: DTypeLike = None,
    estimate_error: bool = False,
    progress: Progress = True,
) -> Answer:
    """The rule's true (out, final state or None), found token by token. Both are of `dtype`."""
    inputs = GdnInputs(q, k, v, g, beta, initial_state, indices(None, cu_seqlens, "cu_seqlens"))
    options = GdnOptions(use_qk_l2norm_in_kernel, scale)
    settings = Settings(precision, dtype, estimate_error, progress)
    return evaluate(_core.oracle_gated_delta_rule, q, settings, inputs, options, output_final_state)


def gated_delta_rule_backward(
    q: Array,
    k: Array,
    v: Array,
    g: Array,
    beta: Array,
    grad_out: Array,
    *,
    grad_final_state: Array | None = None,
    initial_state: Array | None = None,
    use_qk_l2norm_in_kernel: bool = False,
    cu_seqlens: Array | None = None,
    scale: float | None = None,
    precision: int = 53,
    dtype: DTypeLike = None,
    estimate_error: bool = False,
    progress: Progress = True,
) -> Answer:
    """The `GdnGradients` of sum(out * grad_out) + sum(final_state * grad_final_state)."""
    inputs = GdnInputs(q, k, v, g, beta, initial_state, indices(None, cu_seqlens, "cu_seqlens"))
    arguments = (inputs, GdnOptions(use_qk_l2norm_in_kernel, scale), grad_out, grad_final_state)
    oracle = _core.oracle_gated_delta_rule_backward
    settings = Settings(precision, dtype, estimate_error, progress)
    return evaluate(oracle, q, settings, *arguments, arrange=GdnGradients)


def gated_delta_rule_stages(
    q: Array,
    k: Array,
    v: Array,
    g: Array,
    beta: Array,
    *,
    chunk_size: int = 64,
    initial_state: Array | None = None,
    use_qk_l2norm_in_kernel: bool = False,
    cu_seqlens: Array | None = None,
    scale: float | None = None,
) -> dict[str, Array]:
    """The true values of `lastbit.simulate.gated_delta_rule_stages`, in FP64 only."""
    inputs = GdnInputs(q, k, v, g, beta, initial_state, indices(None, cu_seqlens, "cu_seqlens"))
    options = GdnOptions(use_qk_l2norm_in_kernel, scale, chunk_size)
    stages = _core.oracle_gated_delta_rule_stages(on_cpu(inputs), options)
    return {name: on_device_of(q, x) for name, x in stages.items()}
