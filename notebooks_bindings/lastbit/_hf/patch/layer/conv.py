"""Stands in for HF's two functions of the convolution."""

import dis
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from lastbit import _core
from lastbit._base.foreign import Function, Keywords
from lastbit._ops.conv.call import ConvInputs

from ..sketch import Order
from ..swap import package_within
from .op_swap import Launched, OpSwap, Policy
from .operators import Tensors


def _in_torch(x: Tensor, weight: Tensor, bias: Tensor | None, padding: int) -> Tensor:
    return functional.conv1d(x, weight[:, None], bias, padding=padding, groups=len(weight))


class _Convolution(OpSwap[None]):
    op = "causal_conv1d"
    names: tuple[str, ...]
    """Of the function's first parameters, which are its tensors."""

    def __init__(self, function: Function, policy: Policy) -> None:
        super().__init__(function, policy)
        self.package = package_within(function)
        rest = [x for x in self.__signature__.parameters.values() if x.kind is x.VAR_KEYWORD]
        operands = {str(x.argval) for x in dis.get_instructions(self.body)}
        self.ignores_the_rest = not any(x.name in operand for x in rest for operand in operands)
        """Whether the body never looks at its **kwargs, which hold whatever the model was given."""

    def strangeness(self, given: Keywords) -> str:
        """Why a call is not one of lastbit's convolution; empty if it may be."""
        known = (*self.names, "activation")
        if self.parameters[: len(known)] != known:
            return "its arguments are not those of a known form"
        if given.get("activation") != "silu":
            return "its activation is not silu"
        for name, x in given.items():
            is_read = name in self.parameters or not self.ignores_the_rest
            if is_read and name not in known and x is not None:
                return f"it has {name}"
        return ""

    def choices(self) -> list[None]:
        return [None]

    def tensors_in(self, args: Sequence[object], keywords: Keywords) -> Tensors | None:
        """Those of a call, or None if it has to stay with the model's function."""
        given = self.named(args, keywords)
        tensors = [given.get(name) for name in self.names]
        if self.package and not self.policy.strict:
            reason = f"the package {self.package} does its work, in its own arithmetic"
        else:
            reason = self.strangeness(given) or self.refusal(tensors)
        if reason:
            self.refuse(reason)
        return None if reason else tensors


class Conv(_Convolution):
    names = ("hidden_states", "weight", "bias")

    def __init__(self, function: Function, policy: Policy, any_layout: bool) -> None:
        super().__init__(function, policy)
        self.any_layout = any_layout

    def relays(self, x: Tensor) -> bool:
        """Whether the result keeps x's layout, which is the fast one for the rule. Eager's rule
        copies 16-bit inputs first, but in FP32 its sums follow their strides."""
        return self.any_layout and (x.dtype != torch.float32 or self.policy.strict)

    def eager(self, *tensors: Tensor) -> Tensors:
        return [self.body(*tensors, "silu")]

    def axes(self, *tensors: Tensor) -> Sequence[str]:
        return "B.T", "", ""

    def formula(self, options: None, *tensors: Tensor) -> Tensors:
        x, weight, bias = tensors
        sums = _in_torch(x.to(weight.dtype), weight, bias, weight.shape[1] - 1)
        return [functional.silu(sums[:, :, : x.shape[2]]).to(x.dtype)]

    def kernel(self, options: None, *tensors: Tensor) -> Launched:
        x, weight, bias = tensors
        return _core.causal_conv1d(ConvInputs(x, weight, bias, None, "silu"))

    def arranged(self, results: Tensors, orders: Sequence[Order]) -> Tensors:
        return results if self.relays(results[0]) else super().arranged(results, orders)

    def in_graph(self, results: Tensors, tensors: Tensors) -> Tensors:
        if not self.relays(tensors[0]):
            return results
        return [results[0].transpose(1, 2).contiguous().transpose(1, 2)]


class ConvUpdate(_Convolution):
    """The new state is its second result."""

    names = ("hidden_states", "conv_state", "weight", "bias")

    def update(self, tensors: Tensors) -> Tensor:
        """As HF's function: the state is overwritten."""
        x, state, weight, bias = tensors
        # Autograd needs the old state after that.
        out, new = self.serve(x, state.clone() if torch.is_grad_enabled() else state, weight, bias)
        state.copy_(new)
        return out

    def eager(self, *tensors: Tensor) -> Tensors:
        x, state, weight, bias = tensors
        state = state.clone()
        return self.body(x, state, weight, bias, "silu"), state

    def axes(self, *tensors: Tensor) -> Sequence[str]:
        return "B..", "B..", "", ""

    def formula(self, options: None, *tensors: Tensor) -> Tensors:
        x, state, weight, bias = tensors
        window = torch.cat((state, x), 2).to(weight.dtype)
        out = functional.silu(_in_torch(window, weight, bias, 0)[:, :, -x.shape[2] :])
        return out.to(x.dtype), window[:, :, x.shape[2] :].to(state.dtype)

    def kernel(self, options: None, *tensors: Tensor) -> Launched:
        x, state, weight, bias = tensors
        state = state.clone()
        out, gap = _core.causal_conv1d(ConvInputs(x, weight, bias, state, "silu"))
        return out, state, gap
