"""The RMS norms of a hybrid model's layers, with eager's bits."""

from lastbit._base.arrays import Array
from lastbit._base.profiles import DEFAULT_PROFILE
from lastbit._torch import dispatch

from .operators import (
    GATED_NORM,
    NORM_ROPE,
    GatedNormInputs,
    GatedNormOptions,
    NormRopeInputs,
    NormRopeOptions,
)


def gated_rms_norm(
    x: Array,
    gate: Array,
    weight: Array,
    eps: float = 1e-6,
    *,
    activation: str = "silu",
    rounding: str = "step",
    profile: str = DEFAULT_PROFILE,
) -> Array:
    """weight x / sqrt(mean(x^2) + eps) activation(gate), with the bits of HF's gated norms.

    Args:
        x, gate: One shape, of up to 4 axes. The last is normalised.
        weight: One for each element of the last axis.
        activation: "silu", or "sigmoid" as in HF's KDA models.
        rounding: "step" rounds to x's dtype before and after the weight, as HF's GDN models do.
            "wide" rounds only the result, as its KDA models do.
        profile: Under "invariant-1", a row's bits do not depend on the number of rows.
    """
    options = GatedNormOptions(eps, activation, rounding, profile)
    return dispatch.call(GATED_NORM, GatedNormInputs(x, gate, weight), options)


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
    profile: str = DEFAULT_PROFILE,
) -> tuple[Array, Array]:
    """The RMS norm of each head of q and k, and then `rope` in its default recipe, in one pass.

    Args:
        q, k: [B, H, T, D], or [B, T, H, D] with `unsqueeze_dim=2`. k may be None.
        q_weight, k_weight: [D].
        cos, sin: [B, T, entries] or [1, T, entries], in q's dtype.
        one_plus_weight: Multiply by 1 + weight, as Qwen3.5 does. Qwen3 does not.
        rounding: "wide" rounds to q's dtype once, after the weight, as Qwen3.5 does. "step" also
            rounds before it, as Qwen3 does.
        profile: Under "invariant-1", a head's bits do not depend on the number of heads and tokens.
    """
    inputs = NormRopeInputs(q, k, q_weight, k_weight, cos, sin, unsqueeze_dim)
    options = NormRopeOptions(eps, one_plus_weight, rounding, profile)
    new_q, new_k = dispatch.call(NORM_ROPE, inputs, options)
    return new_q, None if k is None else new_k
