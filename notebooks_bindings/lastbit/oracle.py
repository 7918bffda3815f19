"""The mathematics of each op, from its definition, in double or wider arithmetic.

The oracles share no arithmetic with the twins. They compute on the CPU, and their results, which
carry no autograd graph, come back on the device that the inputs were on. Unless noted, each takes:

    precision: Significant bits of the working arithmetic: 53 (double), 113, 256 or 512.
    dtype: What the result is rounded to, once and to nearest even; float64 by default.
    estimate_error: Run again at the next precision, and return an `Estimate`.
    progress: True shows a bar once a run is long, False shows nothing, and a function is called
        with the share done. Ctrl-C stops a run in any case.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from . import _core
from ._base.arrays import Array, DTypeLike, dtype_name, indices, on_device_of, to_cpu
from ._base.profiles import DEFAULT_PROFILE
from ._base.progress import Progress, reporting
from ._ops.rope.call import recipe_of
from ._ops.tables.call import positions_of
from ._ops.tables.config import read_rope_config
from ._ops.tables.hf_config import ConfigLike

__all__ = [
    "Estimate",
    "GdnGradients",
    "causal_conv1d",
    "condition_number",
    "gated_delta_rule",
    "gated_delta_rule_backward",
    "gated_delta_rule_stages",
    "rope",
    "rope_backward",
    "rope_exact_angles",
    "rope_frequencies",
    "rope_tables",
    "tri_inverse",
    "tri_solve",
]


class Estimate(NamedTuple):
    """An oracle's usual result, and FP64 arrays in the same arrangement with its own absolute error
    before the rounding to `dtype`."""

    value: Any
    error: Any


class GdnGradients(NamedTuple):
    q: Array
    k: Array
    v: Array
    g: Array
    beta: Array
    initial_state: Array


def _evaluate(
    oracle: Callable[..., tuple[tuple[Array, ...], tuple[Array, ...]]],
    like: Array,
    arguments: tuple[Any, ...],
    settings: tuple[int, DTypeLike, bool, Progress],
    arrange: Callable[..., Any] = lambda *results: results if len(results) > 1 else results[0],
) -> Any:
    precision, dtype, estimate_error, progress = settings
    name = dtype_name("float64" if dtype is None else dtype)
    with reporting(progress, oracle.__name__.replace("_", " ")) as report:
        results = oracle(*arguments, (precision, name, estimate_error, report))
    value, error = (arrange(*(on_device_of(like, x) for x in arrays)) for arrays in results)
    return Estimate(value, error) if estimate_error else value


def _on_cpu(*arguments: Any) -> tuple[Any, ...]:
    return tuple(map(to_cpu, arguments))


def _gdn_inputs(*arrays: Array, cu_seqlens: Array) -> tuple[Any, ...]:
    return _on_cpu(*arrays, indices(None, cu_seqlens, "cu_seqlens"), None)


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
    **recipe: Any,
) -> Any:
    """(q, k) rotated by the given tables. It takes `lastbit.rope`'s recipe keywords; the roundings
    among them play no part, except `round_tables`, which says what tables are meant."""
    inputs = _on_cpu(q, k, cos, sin, indices(None, positions, "positions"), unsqueeze_dim)
    settings = (precision, dtype, estimate_error, progress)
    return _evaluate(_core.oracle_rope, q, (inputs, recipe_of(recipe), False), settings)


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
    **recipe: Any,
) -> Any:
    """The gradients of (q, k), from those of `rope`'s results."""
    inputs = _on_cpu(grad_q, grad_k, cos, sin, indices(None, positions, "positions"), unsqueeze_dim)
    settings = (precision, dtype, estimate_error, progress)
    return _evaluate(_core.oracle_rope, grad_q, (inputs, recipe_of(recipe), True), settings)


def rope_frequencies(
    config: ConfigLike,
    *,
    layer_type: str | None = None,
    seq_len: int | None = None,
    precision: int = 53,
    dtype: DTypeLike = None,
    estimate_error: bool = False,
    progress: Progress = True,
) -> Any:
    """The true `inv_freq` of a config, as a NumPy array. Without `seq_len`, dynamic and longrope
    give those of a short sequence."""
    parameters = read_rope_config(config, layer_type, seq_len)
    settings = (precision, dtype, estimate_error, progress)
    return _evaluate(_core.oracle_rope_frequencies, None, (parameters,), settings)


def rope_tables(
    config: ConfigLike,
    position_ids: Array,
    dtype: DTypeLike = None,
    *,
    inv_freq: Array | None = None,
    layer_type: str | None = None,
    layout: str | None = None,
    seq_len: int | None = None,
    precision: int = 53,
    estimate_error: bool = False,
    progress: Progress = True,
) -> Any:
    """`lastbit.rope_tables` from exact frequencies and angles. An `inv_freq` is taken as exact."""
    positions = positions_of(position_ids)
    parameters = read_rope_config(config, layer_type, seq_len, positions, inv_freq, layout)
    settings = (precision, dtype, estimate_error, progress)
    arguments = _on_cpu(parameters, positions, inv_freq)
    return _evaluate(_core.oracle_rope_tables, positions, arguments, settings)


def rope_exact_angles(
    q: Array,
    k: Array | None,
    config: ConfigLike,
    position_ids: Array,
    unsqueeze_dim: int = 1,
    *,
    inv_freq: Array | None = None,
    layer_type: str | None = None,
    seq_len: int | None = None,
    precision: int = 53,
    dtype: DTypeLike = None,
    estimate_error: bool = False,
    progress: Progress = True,
    **recipe: Any,
) -> Any:
    """`rope` of `rope_tables`, with no table rounded on the way. Of the recipe keywords, `pairing`,
    `rotated`, `negate_sin` and `table="doubled"` have an effect."""
    positions = positions_of(position_ids)
    parameters = read_rope_config(config, layer_type, seq_len, positions, inv_freq)
    arguments = (parameters, _on_cpu(q, k, positions, inv_freq, unsqueeze_dim), recipe_of(recipe))
    settings = (precision, dtype, estimate_error, progress)
    return _evaluate(_core.oracle_rope_exact_angles, q, arguments, settings)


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
) -> Any:
    """(out, final state or None), token by token. Both have the dtype asked for."""
    inputs = _gdn_inputs(q, k, v, g, beta, initial_state, cu_seqlens=cu_seqlens)
    arguments = (inputs, (use_qk_l2norm_in_kernel, scale, 64, DEFAULT_PROFILE), output_final_state)
    settings = (precision, dtype, estimate_error, progress)
    return _evaluate(_core.oracle_gated_delta_rule, q, arguments, settings)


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
) -> Any:
    """The `GdnGradients` of sum(out * grad_out) + sum(final_state * grad_final_state)."""
    inputs = _gdn_inputs(q, k, v, g, beta, initial_state, cu_seqlens=cu_seqlens)
    options = (use_qk_l2norm_in_kernel, scale, 64, DEFAULT_PROFILE)
    arguments = (inputs, options, *_on_cpu(grad_out, grad_final_state))
    settings = (precision, dtype, estimate_error, progress)
    return _evaluate(_core.oracle_gated_delta_rule_backward, q, arguments, settings, GdnGradients)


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
    """The true values of `lastbit.simulate.gated_delta_rule_stages`, in double only."""
    inputs = _gdn_inputs(q, k, v, g, beta, initial_state, cu_seqlens=cu_seqlens)
    options = (use_qk_l2norm_in_kernel, scale, chunk_size, DEFAULT_PROFILE)
    stages = _core.oracle_gated_delta_rule_stages(inputs, options)
    return {name: on_device_of(q, x) for name, x in stages.items()}


def tri_inverse(
    l: Array,
    *,
    precision: int = 53,
    dtype: DTypeLike = None,
    estimate_error: bool = False,
    progress: Progress = True,
) -> Any:
    """A^-1, where A is I plus the strictly lower part of each matrix of l, with n up to 1024."""
    settings = (precision, dtype, estimate_error, progress)
    return _evaluate(_core.oracle_tri_inverse, l, _on_cpu(l), settings)


def tri_solve(
    l: Array,
    b: Array,
    *,
    precision: int = 53,
    dtype: DTypeLike = None,
    estimate_error: bool = False,
    progress: Progress = True,
) -> Any:
    """A^-1 b, for b of shape [..., n, m] with l's leading axes."""
    settings = (precision, dtype, estimate_error, progress)
    return _evaluate(_core.oracle_tri_solve, l, _on_cpu(l, b), settings)


def condition_number(
    l: Array,
    *,
    precision: int = 53,
    dtype: DTypeLike = None,
    estimate_error: bool = False,
    progress: Progress = True,
) -> Any:
    """|A| |A^-1| in the infinity norm, for each matrix of l."""
    settings = (precision, dtype, estimate_error, progress)
    return _evaluate(_core.oracle_condition_number, l, _on_cpu(l), settings)


def causal_conv1d(
    x: Array,
    weight: Array,
    bias: Array | None = None,
    activation: str | None = "silu",
    *,
    state: Array | None = None,
    precision: int = 53,
    dtype: DTypeLike = None,
    estimate_error: bool = False,
    progress: Progress = True,
) -> Any:
    """The output of `lastbit.causal_conv1d` or, with a `state` (left as it is), of the update."""
    inputs = _on_cpu(x, weight, bias, state, activation)
    settings = (precision, dtype, estimate_error, progress)
    return _evaluate(_core.oracle_causal_conv1d, x, (inputs,), settings)
