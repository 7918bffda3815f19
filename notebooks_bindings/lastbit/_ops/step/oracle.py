"""The oracle of the decode step, which is that of each op in turn."""

import numpy as np

from lastbit._base.arrays import Array
from lastbit._base.progress import Progress
from lastbit._ops.conv.oracle import causal_conv1d
from lastbit._ops.gates.oracle import gdn_gates
from lastbit._ops.gdn.oracle import gated_delta_rule
from lastbit._ops.norm.oracle import gated_rms_norm


def split_heads(mixed: Array, state: Array) -> tuple[Array, Array, Array]:
    """q, k and v, as the rule takes them, from the convolution's [B, C, 1]."""
    batch, heads, key_size, value_size = state.shape
    key_heads, rest = divmod(mixed.shape[1] - heads * value_size, max(2 * key_size, 1))
    if len(mixed) != batch or key_heads <= 0 or rest:
        raise ValueError(
            f"x: got shape {list(mixed.shape[:2])}, wanted [B, 2 Hk K + Hv V] for a state "
            f"[B, Hv, K, V] of shape {list(state.shape)}"
        )
    keys = key_heads * key_size
    return (
        mixed[:, :keys].reshape(batch, 1, key_heads, key_size),
        mixed[:, keys : 2 * keys].reshape(batch, 1, key_heads, key_size),
        mixed[:, 2 * keys :].reshape(batch, 1, heads, value_size),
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
    scale: float | None = None,
    softplus: str = "log1p",
    lower_bound: float | None = None,
    beta_factor: float = 1.0,
    eps: float = 1e-6,
    activation: str = "silu",
    rounding: str = "step",
    progress: Progress = True,
) -> tuple[Array, Array]:
    """The output of `lastbit.gdn_decode_step` and the rule's new state, in double only.

    Both states have a slot for each row, and are left as they are. The convolution's new state is
    a copy of inputs. `softplus` and `rounding` have no effect.
    """
    for name, array, axes in (("x", x, 2), ("state", state, 4)):
        if np.ndim(array) != axes:
            raise ValueError(f"{name}: got {np.ndim(array)} axes, wanted {axes}")
    mixed = causal_conv1d(x[..., None], conv_weight, conv_bias, state=conv_state, progress=progress)
    q, k, v = split_heads(mixed, state)
    g, beta = gdn_gates(
        *(a, b, A_log, dt_bias), softplus=softplus, lower_bound=lower_bound, beta_factor=beta_factor
    )
    out, new_state = gated_delta_rule(
        *(q, k, v, g[:, None], beta[:, None], state),
        output_final_state=True,
        use_qk_l2norm_in_kernel=True,
        scale=scale,
        progress=progress,
    )
    y = gated_rms_norm(out[:, 0], z, norm_weight, eps, activation=activation, rounding=rounding)
    return y, new_state
