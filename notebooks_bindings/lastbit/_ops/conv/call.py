"""The causal depthwise convolution that feeds the gated delta rule, with eager's bits."""

from typing import NamedTuple

from lastbit import _core
from lastbit._base.arrays import Array, empty_like
from lastbit._base.profiles import warn_of_gap
from lastbit._torch import dispatch
from lastbit._torch.operator import Operator


class ConvInputs(NamedTuple):
    x: Array
    weight: Array
    bias: Array | None
    state: Array | None
    activation: str | None


def _run(inputs: ConvInputs) -> Array:
    out, gap = _core.causal_conv1d(inputs)
    if gap:
        warn_of_gap("causal_conv1d", gap)
    return out


PREFILL = Operator("causal_conv1d", _run, lambda inputs: empty_like(inputs.x))
UPDATE = Operator("causal_conv1d_update", _run, PREFILL.shapes, writes=("state",))


def causal_conv1d(
    x: Array, weight: Array, bias: Array | None = None, activation: str | None = "silu"
) -> Array:
    """Prefill, with the bits of HF's `causal_conv1d_fn`.

    Args:
        x: [B, C, T].
        weight: [C, W] with W up to 8; its last tap meets the current token.
        bias: [C]. With one, the result is as accurate, but eager's bits are not promised.
        activation: "silu" or None.
    """
    return dispatch.call(PREFILL, ConvInputs(x, weight, bias, None, activation))


def causal_conv1d_update(
    x: Array,
    state: Array,
    weight: Array,
    bias: Array | None = None,
    activation: str | None = "silu",
) -> Array:
    """Decode, with the bits of HF's `causal_conv1d_update`.

    `state` is [B, C, L] with L from W - 1 to 8: the last inputs, oldest first. It is shifted in
    place to end with x. The other arguments are those of `causal_conv1d`.
    """
    if state is None:
        raise TypeError("state: got None, wanted an array [B, C, L] of the last inputs")
    return dispatch.call(UPDATE, ConvInputs(x, weight, bias, state, activation))
