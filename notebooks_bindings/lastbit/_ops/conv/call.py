"""The causal depthwise convolution that feeds the gated delta rule, with eager's bits."""

from lastbit import _core
from lastbit._base.arrays import Array
from lastbit._base.profiles import warn_once
from lastbit._torch import gradients

_NAMES = ("x", "weight", "bias", "state")


def convolve(*inputs: Array) -> Array:
    """Takes x, weight, bias, state and activation."""
    out, gap = _core.causal_conv1d(inputs)
    if gap:
        warn_once("causal_conv1d", gap, stacklevel=3)
    return out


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
    gradients.refuse("causal_conv1d", _NAMES, (x, weight, bias))
    if gradients.compiling(x):
        from lastbit._torch import library as _torch_ops

        return _torch_ops.causal_conv1d(x, weight, bias, activation)
    return convolve(x, weight, bias, None, activation)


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
    gradients.refuse("causal_conv1d_update", _NAMES, (x, weight, bias, state))
    if gradients.compiling(x):
        from lastbit._torch import library as _torch_ops

        return _torch_ops.causal_conv1d_update(x, weight, bias, state, activation)
    out = convolve(x, weight, bias, state, activation)
    gradients.mark_written(state)
    return out
