"""The causal depthwise convolution that feeds the gated delta rule, with eager's bits."""

import sys
from itertools import pairwise
from typing import NamedTuple

from lastbit import _core
from lastbit._base.arrays import Array, Tensor, empty_like, indices
from lastbit._base.profiles import warn_of_gap, warnings_raise
from lastbit._torch import dispatch
from lastbit._torch.operator import Operator
from lastbit._torch.recompute import through_torch


class ConvInputs(NamedTuple):
    x: Array
    weight: Array
    bias: Array | None
    state: Array | None
    activation: str | None
    cu_seqlens: Array | None = None
    state_indices: Array | None = None
    padding_slot: int = -1


def _run(inputs: ConvInputs) -> Array:
    if inputs.state is not None and warnings_raise():  # before the state moves
        warn_of_gap("causal_conv1d", _core.conv_parity_gap(inputs))
    out, gap = _core.causal_conv1d(inputs)
    if gap:
        warn_of_gap("causal_conv1d", gap)
    return out


def _in_torch(inputs: ConvInputs) -> Array:
    torch = sys.modules["torch"]
    channels, width = inputs.weight.shape

    def alone(x: Tensor) -> Tensor:
        y = torch.nn.functional.conv1d(
            x.to(inputs.weight.dtype),
            inputs.weight[:, None],
            inputs.bias,
            1,
            width - 1,
            1,
            channels,
        )[:, :, : x.shape[2]]
        return (y if inputs.activation is None else torch.nn.functional.silu(y)).to(x.dtype)

    if inputs.cu_seqlens is None:
        return alone(inputs.x)
    spans = pairwise(inputs.cu_seqlens.tolist())
    return torch.cat([alone(inputs.x[:, :, start:end]) for start, end in spans if start < end], 2)


_DERIVATIVE = through_torch(_in_torch, (("x", "weight", "bias"),))
PREFILL = Operator("causal_conv1d", _run, lambda inputs: empty_like(inputs.x), (), _DERIVATIVE)
UPDATE = Operator("causal_conv1d_update", _run, PREFILL.shapes, writes=("state",))


def causal_conv1d(
    x: Array,
    weight: Array,
    bias: Array | None = None,
    activation: str | None = "silu",
    *,
    cu_seqlens: Array | None = None,
) -> Array:
    """The causal convolution of each channel, with the bits of HF's `causal_conv1d_fn`.

    Args:
        x: [B, C, T].
        weight: [C, taps], with up to 8 taps. The last one meets the current token.
        bias: [C].
        activation: "silu" or None.
        cu_seqlens: N + 1 offsets that rise from 0 to T, with B = 1. Each sequence gets the bits
            that it would get alone.
    """
    offsets = indices(x, cu_seqlens, "cu_seqlens")
    return dispatch.call(PREFILL, ConvInputs(x, weight, bias, None, activation, offsets))


def causal_conv1d_update(
    x: Array,
    state: Array,
    weight: Array,
    bias: Array | None = None,
    activation: str | None = "silu",
    *,
    cu_seqlens: Array | None = None,
    state_indices: Array | None = None,
    padding_slot: int = -1,
) -> Array:
    """The convolution from a state, as in decode, with the bits of HF's `causal_conv1d_update`.

    The other arguments are those of `causal_conv1d`.

    Args:
        state: [N, C, kept]: the last inputs of each of N sequences, oldest first. It keeps from
            taps - 1 to 8 of them, and is shifted in place to end with x.
        state_indices: Each sequence's slot in `state`, which is then a pool.
        padding_slot: An index that marks padding, as any negative one does: no slot is touched, and
            the output is 0.
    """
    if state is None:
        raise TypeError("state: got None, wanted an array [B, C, L] of the last inputs")
    offsets, slots = (
        indices(x, cu_seqlens, "cu_seqlens"),
        indices(x, state_indices, "state_indices"),
    )
    inputs = ConvInputs(x, weight, bias, state, activation, offsets, slots, padding_slot)
    return dispatch.call(UPDATE, inputs)
