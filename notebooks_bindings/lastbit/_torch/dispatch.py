"""Runs an op in the cheapest way that keeps torch's graphs true."""

from typing import Any, NamedTuple

from lastbit._base.arrays import is_tensor

from . import state
from .operator import Operator


def call(operator: Operator, inputs: NamedTuple, *options: object) -> Any:
    """`operator.run(inputs, *options)`: through `torch.library` while torch compiles or traces, as
    an autograd node if a gradient is wanted, and otherwise as it is. Through `torch.library`, an
    empty tensor stands for a result of None."""
    tracked = state.tracked(inputs)
    if tracked:
        require_differentiable(operator, inputs)
    if state.needs_operator(inputs[0]):
        from . import library

        return library.call(operator, inputs, *options)
    if tracked:
        from . import autograd

        return autograd.call(operator, inputs, *options)
    results = operator.run(inputs, *options)
    for name in operator.writes:
        state.mark_written(getattr(inputs, name))
    return results


def require_differentiable(operator: Operator, inputs: NamedTuple) -> None:
    for name, x in zip(inputs._fields, inputs, strict=True):
        if name not in operator.differentiable and getattr(x, "shape", None) is not None:
            state.refuse_gradients(**{name: x})
    for name, x in zip(inputs._fields, inputs, strict=True):
        if not is_tensor(x) and hasattr(x, "__array_interface__") and x.ndim:
            raise TypeError(f"{name}: got {type(x).__name__}, wanted a torch tensor for autograd")
