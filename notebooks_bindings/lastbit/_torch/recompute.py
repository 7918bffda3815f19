"""Gradients by torch's own operators, for an op that has no backward kernel."""

import sys
from typing import NamedTuple

from lastbit._base.arrays import Array
from lastbit._base.foreign import Function, Keywords
from lastbit._base.host import in_default_environment

from .operator import Derivative


def through_torch(formula: Function, sources: tuple[tuple[str, ...], ...]) -> Derivative:
    """The backward pass runs `formula` again, under autograd. It takes the op's arguments, and
    uses the torch operators that HF does, in HF's order, so the gradients have eager's bits."""
    names = tuple(dict.fromkeys(sum(sources, ())))

    @in_default_environment
    def backward(grads: tuple[Array | None, ...], inputs: NamedTuple, *options: object) -> Keywords:
        torch = sys.modules["torch"]
        given = {name: x for name in names if (x := getattr(inputs, name)) is not None}
        leaves = {name: x.detach().requires_grad_() for name, x in given.items()}
        with torch.enable_grad(), torch._C._DisableAutocast():  # as the forward pass ignored it
            results = formula(inputs._replace(**leaves), *options)
            pairs = zip(results if isinstance(results, tuple) else [results], grads, strict=True)
            used = [(y, grad) for y, grad in pairs if y is not None and grad is not None]
            if not used:
                return {}
            outputs, upstream = zip(*used, strict=True)
            found = torch.autograd.grad(outputs, [*leaves.values()], upstream, allow_unused=True)
        return dict(zip(leaves, found, strict=True))

    fields = formula.__annotations__["inputs"]._fields
    return Derivative(sources, fields, backward)
