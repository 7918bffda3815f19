"""One token's step through a GDN layer, in one launch."""

from typing import NamedTuple

from lastbit import _core
from lastbit._base.arrays import Array, DTypeLike, dtype_name, empty_like, indices
from lastbit._base.profiles import DEFAULT_PROFILE, warn_of_gap, warnings_raise
from lastbit._ops.gates.call import GateOptions
from lastbit._ops.norm.operators import GatedNormOptions
from lastbit._torch import dispatch
from lastbit._torch.operator import Operator


class StepInputs(NamedTuple):
    x: Array
    a: Array
    b: Array
    z: Array
    conv_state: Array
    state: Array
    conv_weight: Array
    A_log: Array
    dt_bias: Array
    norm_weight: Array
    conv_bias: Array | None
    state_indices: Array | None


class RuleOptions(NamedTuple):
    scale: float | None
    state_layout: str
    state_dtype: str
    padding_slot: int


def _run(
    inputs: StepInputs, gates: GateOptions, norm: GatedNormOptions, rule: RuleOptions
) -> Array:
    if warnings_raise():  # before the states move
        warn_of_gap("gdn_decode_step", _core.step_parity_gap(inputs, gates, norm, rule))
    out, gap = _core.gdn_decode_step(inputs, gates, norm, rule)
    if gap:
        warn_of_gap("gdn_decode_step", gap)
    return out


STEP = Operator(
    "gdn_decode_step",
    _run,
    lambda inputs, *_: empty_like(inputs.x, None, inputs.z.shape),
    writes=("conv_state", "state"),
)


def gdn_decode_step(
    x: Array,
    a: Array,
    b: Array,
    z: Array,
    conv_state: Array,
    state: Array,
    *,
    conv_weight: Array,
    A_log: Array,
    dt_bias: Array,
    norm_weight: Array,
    conv_bias: Array | None = None,
    state_indices: Array | None = None,
    state_layout: str = "kv",
    state_dtype: DTypeLike = "float32",
    padding_slot: int = -1,
    scale: float | None = None,
    softplus: str = "log1p",
    lower_bound: float | None = None,
    beta_factor: float = 1.0,
    eps: float = 1e-6,
    activation: str = "silu",
    rounding: str = "step",
    profile: str = DEFAULT_PROFILE,
) -> Array:
    """One token for each row, from a GDN layer's input projections to its output projection.

    It has the bits of `causal_conv1d_update`, `gdn_gates`, `recurrent_gated_delta_rule` with
    l2norm, and `gated_rms_norm`. Both states are updated in place.

    Args:
        x: [B, C]: q, k and v before the convolution, one after the other, so C = 2 Hk K + Hv V.
        a: [B, Hv], or [B, Hv, K] for a gate on each channel.
        b: [B, Hv].
        z: [B, Hv, V], the norm's gate.
        conv_state: [slots, C, L].
        state: [slots, Hv, K, V].
        state_indices: Each row's slot in both states. Without it there are B slots.
        conv_weight, conv_bias: [C, taps] and [C], as in `causal_conv1d_update`.
        A_log, dt_bias, softplus, lower_bound, beta_factor: As in `gdn_gates`.
        scale, state_layout, state_dtype, padding_slot: As in `recurrent_gated_delta_rule`.
        norm_weight, eps, activation, rounding: As in `gated_rms_norm`.
        profile: "hf-5.17-hopper" or "invariant-1".

    Returns:
        [B, Hv, V], in x's dtype.
    """
    slots = indices(x, state_indices, "state_indices")
    inputs = StepInputs(
        x, a, b, z, conv_state, state, conv_weight, A_log, dt_bias, norm_weight, conv_bias, slots
    )
    return dispatch.call(
        STEP,
        inputs,
        GateOptions(softplus, lower_bound, beta_factor),
        GatedNormOptions(eps, activation, rounding, profile),
        RuleOptions(scale, state_layout, dtype_name(state_dtype, "state_dtype"), padding_slot),
    )
