"""The gates of the gated delta rule, with eager's bits."""

import sys
from typing import NamedTuple

from lastbit import _core
from lastbit._base.arrays import Array, Tensor, empty_like
from lastbit._base.profiles import warn_of_gap
from lastbit._torch import dispatch
from lastbit._torch.operator import Operator
from lastbit._torch.recompute import through_torch


class GateInputs(NamedTuple):
    a: Tensor
    b: Tensor
    A_log: Tensor
    dt_bias: Tensor


class GateOptions(NamedTuple):
    softplus: str = "log1p"
    lower_bound: float | None = None
    beta_factor: float = 1.0


def _run(inputs: GateInputs, options: GateOptions) -> tuple[Array, Array]:
    g, beta, gap = _core.gdn_gates(inputs, options)
    if gap:
        warn_of_gap("gdn_gates", gap)
    return g, beta


def _shapes(inputs: GateInputs, _: GateOptions) -> tuple[Array, Array]:
    a, b = inputs.a, inputs.b
    return empty_like(a, "float32", a.shape), empty_like(b, None, b.shape)


def in_torch(inputs: GateInputs, options: GateOptions) -> tuple[Array, Array]:
    """HF has no function for the gates. The tests hold this one to what its layers compute."""
    torch = sys.modules["torch"]
    a, b, a_log, dt_bias = inputs
    rate = a_log.float().exp()
    if a.ndim > b.ndim:
        x = (a.flatten(-2).float() + dt_bias.float()).view(a.shape)
        rate = rate[:, None]
    else:
        x = a.float() + dt_bias
    if options.lower_bound is not None:
        g = options.lower_bound * (rate * x).sigmoid()
    elif options.softplus == "log":
        g = -rate * torch.where(x > 20, x, (1 + x.exp()).log())
    else:
        g = -rate * torch.nn.functional.softplus(x)
    beta = b.sigmoid()
    return g, beta if options.beta_factor == 1 else beta * options.beta_factor


_DERIVATIVE = through_torch(in_torch, (("a", "A_log", "dt_bias"), ("b",)))
MAKE_GATES = Operator("gdn_gates", _run, _shapes, derivative=_DERIVATIVE)


def gdn_gates(
    a: Array,
    b: Array,
    A_log: Array,
    dt_bias: Array,
    *,
    softplus: str = "log1p",
    lower_bound: float | None = None,
    beta_factor: float = 1.0,
) -> tuple[Array, Array]:
    """g = -exp(A_log) softplus(a + dt_bias) in FP32, and beta = sigmoid(b) in b's dtype.

    Args:
        a: b's shape or, with a gate for each of a head's K channels, [..., H, K].
        b: [B, T, H], [T, H] or [H].
        A_log: [H].
        dt_bias: [H], or [H * K].
        softplus: "log1p" is torch's own, which HF's GDN models use. "log" is log(1 + exp(x)), which
            its KDA models use.
        lower_bound: With it, g = lower_bound sigmoid(exp(A_log) (a + dt_bias)), as in GLM-5.
        beta_factor: A factor on beta. OLMo's is 2.
    """
    options = GateOptions(softplus, lower_bound, beta_factor)
    g, beta = dispatch.call(MAKE_GATES, GateInputs(a, b, A_log, dt_bias), options)
    return g, beta
