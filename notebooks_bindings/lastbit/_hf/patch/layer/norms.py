"""Stands in for the modules of the gated norm and of the attention layers' q and k norms."""

import itertools
from collections.abc import Iterable, Sequence

from torch import Tensor
from torch.nn import Module

from lastbit import _core
from lastbit._base.foreign import Function
from lastbit._ops.norm.operators import (
    GatedNormInputs,
    GatedNormOptions,
    NormRopeInputs,
    NormRopeOptions,
    gated_in_torch,
    norm_rope_in_torch,
)

from .modules import Prototype, is_watched
from .op_swap import Launched, OpSwap, Options, Policy
from .operators import Tensors


def is_norm(module: object) -> bool:
    """Whether its one tensor is a vector called weight. Its arithmetic is proven later."""
    package = type(module).__module__.partition(".")[0]
    if not isinstance(module, Module) or package in ("torch", "fla"):  # these run fused kernels
        return False
    tensors = dict(module.named_parameters()) | dict(module.named_buffers())
    return tensors.keys() == {"weight"} and module.weight.ndim == 1


class Norm(OpSwap[Options]):
    """Its tensors are the arguments of the module's `forward`, and then the weight."""

    arguments: int

    def __init__(self, prototype: Prototype, policy: Policy) -> None:
        super().__init__(prototype.forward, policy)
        self.prototype = prototype
        self.members = {"forward": self._forward()}
        """What the module's class gets."""

    def _forward(self) -> Function:
        def forward(module: Module, *args: Tensor, **keywords: Tensor) -> Tensor:
            tensors = (*args, module.weight)
            if keywords or len(args) != self.arguments:
                reason = "its arguments are not those of a known form"
            elif not self.prototype.describes(module):
                reason = "one of its attributes has changed since it was patched"
            else:
                reason = self.refusal(tensors)
            if not reason:
                return self.serve(*tensors)[0]
            self.refuse(reason)
            return self.prototype.forward(module, *args, **keywords)

        return forward

    def may_skip(self, module: Module) -> bool:
        """Whether the norm may be fused with other ops, so that the module is not called."""
        own = type(module).forward is self.members["forward"]
        return own and not is_watched(module) and self.prototype.describes(module)

    def eager(self, *tensors: Tensor) -> Tensors:
        return [self.prototype.run({"weight": tensors[-1]}, *tensors[:-1])]

    def axes(self, *tensors: Tensor) -> Sequence[str]:
        return [*["TBH"[: x.ndim - 1] for x in tensors[:-1]], ""]


class GatedNorm(Norm[GatedNormOptions]):
    op, arguments = "gated_rms_norm", 2

    def choices(self) -> Iterable[GatedNormOptions]:
        activations, roundings = _core.choices["activation"], _core.choices["norm_rounding"]
        lists = (self.prototype.numbers(), activations, roundings)
        return [GatedNormOptions(*x, self.policy.profile) for x in itertools.product(*lists)]

    def formula(self, options: GatedNormOptions, *tensors: Tensor) -> Tensors:
        return [gated_in_torch(GatedNormInputs(*tensors), options)]

    def kernel(self, options: GatedNormOptions, *tensors: Tensor) -> Launched:
        return _core.gated_rms_norm(GatedNormInputs(*tensors), options)


class HeadNorm(Norm[NormRopeOptions]):
    """The norm of q or k by itself, for calls in which it cannot be fused with RoPE. It is
    `norm_rope` with tables of no entries."""

    op, arguments = "norm_rope", 1

    def choices(self) -> Iterable[NormRopeOptions]:
        lists = (self.prototype.numbers(), (True, False), _core.choices["norm_rounding"])
        return [NormRopeOptions(*x, self.policy.profile) for x in itertools.product(*lists)]

    def _inputs(self, x: Tensor, weight: Tensor) -> NormRopeInputs:
        tables = x.new_empty(1, x.shape[1], 0)
        return NormRopeInputs(x, None, weight, None, tables, tables, 2)

    def formula(self, options: NormRopeOptions, *tensors: Tensor) -> Tensors:
        return norm_rope_in_torch(self._inputs(*tensors), options)[:1]

    def kernel(self, options: NormRopeOptions, *tensors: Tensor) -> Launched:
        out, _, gap = _core.norm_rope(self._inputs(*tensors), options)
        return out, gap
