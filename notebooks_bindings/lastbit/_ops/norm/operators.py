"""The norms' arguments as records, and the norms as operators."""

import sys
from typing import NamedTuple

from lastbit import _core
from lastbit._base.arrays import Tensor, empty_like
from lastbit._base.profiles import warn_of_gap
from lastbit._torch.operator import Operator
from lastbit._torch.recompute import through_torch


class GatedNormInputs(NamedTuple):
    x: Tensor
    gate: Tensor
    weight: Tensor


class GatedNormOptions(NamedTuple):
    eps: float
    activation: str
    rounding: str
    profile: str


class NormRopeInputs(NamedTuple):
    q: Tensor
    k: Tensor | None
    q_weight: Tensor
    k_weight: Tensor | None
    cos: Tensor
    sin: Tensor
    unsqueeze_dim: int


class NormRopeOptions(NamedTuple):
    eps: float
    one_plus_weight: bool
    rounding: str
    profile: str


def _run_gated(inputs: GatedNormInputs, options: GatedNormOptions) -> Tensor:
    out, gap = _core.gated_rms_norm(inputs, options)
    if gap:
        warn_of_gap("gated_rms_norm", gap)
    return out


def _run_norm_rope(
    inputs: NormRopeInputs, options: NormRopeOptions
) -> tuple[Tensor, Tensor | None]:
    q, k, gap = _core.norm_rope(inputs, options)
    if gap:
        warn_of_gap("norm_rope", gap)
    return q, k


def _norm_rope_shapes(inputs: NormRopeInputs, _: NormRopeOptions) -> tuple[Tensor, Tensor | None]:
    return empty_like(inputs.q), None if inputs.k is None else empty_like(inputs.k)


def _weighted_in_torch(x: Tensor, weight: Tensor, eps: float, rounding: str) -> Tensor:
    wide = x.float()
    normed = wide * (wide.pow(2).mean(-1, keepdim=True) + eps).rsqrt()
    return weight * normed.to(x.dtype) if rounding == "step" else weight.float() * normed


def gated_in_torch(inputs: GatedNormInputs, options: GatedNormOptions) -> Tensor:
    activation = getattr(sys.modules["torch"].nn.functional, options.activation)
    weighted = _weighted_in_torch(inputs.x, inputs.weight, options.eps, options.rounding)
    return (weighted * activation(inputs.gate.float())).to(inputs.x.dtype)


def norm_rope_in_torch(
    inputs: NormRopeInputs, options: NormRopeOptions
) -> tuple[Tensor, Tensor | None]:
    join = sys.modules["torch"].cat
    cos, sin = (table.unsqueeze(inputs.unsqueeze_dim) for table in (inputs.cos, inputs.sin))
    width = cos.shape[-1]

    def one(x: Tensor, weight: Tensor) -> Tensor:
        if options.one_plus_weight:
            weight = 1 + weight.float()
        x = _weighted_in_torch(x, weight, options.eps, options.rounding).to(x.dtype)
        front = x[..., :width]
        partners = join((-front[..., width // 2 :], front[..., : width // 2]), -1)
        return join((front * cos + partners * sin, x[..., width:]), -1)

    q = one(inputs.q, inputs.q_weight)
    return q, None if inputs.k is None else one(inputs.k, inputs.k_weight)


GATED_NORM = Operator(
    "gated_rms_norm",
    _run_gated,
    lambda inputs, _: empty_like(inputs.x, None, inputs.x.shape),
    derivative=through_torch(gated_in_torch, (GatedNormInputs._fields,)),
)
NORM_ROPE = Operator(
    "norm_rope",
    _run_norm_rope,
    _norm_rope_shapes,
    derivative=through_torch(norm_rope_in_torch, (("q", "q_weight"), ("k", "k_weight"))),
)
