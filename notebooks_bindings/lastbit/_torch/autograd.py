"""An operator's `Derivative` as a node of torch's autograd graph."""

from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

import torch
from torch.autograd.function import FunctionCtx, once_differentiable

from lastbit._base.arrays import Array

from .operator import Operator, flatten


def save(operator: Operator, ctx: FunctionCtx, inputs: Sequence[object], output: object) -> None:
    assert operator.derivative is not None
    sources, saves, _ = operator.derivative
    given = dict(zip(operator.fields, inputs, strict=True))
    tensors: dict[str, torch.Tensor] = {
        name: x for name, x in given.items() if isinstance(x, torch.Tensor)
    }
    kept = {name: tensors[name] for name in saves if name in tensors}
    # Autograd refuses to save a tensor that was made in inference mode.
    ctx.save_for_backward(*[x.clone() if x.is_inference() else x for x in kept.values()])
    for name, x in tensors.items():
        given[name] = SimpleNamespace(dtype=x.dtype, shape=x.shape)
    ctx.operator, ctx.given, ctx.kept = operator, given, list(kept)
    ctx.set_materialize_grads(False)
    tracked = {name for name, x in tensors.items() if x.requires_grad}
    results = zip(output if isinstance(output, tuple) else [output], sources, strict=True)
    constant = [y for y, names in results if y is not None and tracked.isdisjoint(names)]
    ctx.mark_non_differentiable(*constant)


def _backward(ctx: FunctionCtx, *grads: Array | None) -> tuple[Array | None, ...]:
    given = ctx.given | dict(zip(ctx.kept, ctx.saved_tensors, strict=True))
    found = ctx.operator.derivative.backward(grads, *ctx.operator.regroup(given.values()))
    return tuple(map(found.get, given))


backward = once_differentiable(_backward)


class _Node(torch.autograd.Function):  # type: ignore[misc]
    """Does what a registered operator does, with much less overhead."""

    @staticmethod
    def forward(ctx: FunctionCtx, *values: Any) -> object:
        *inputs, operator, arguments = values
        output = operator.run(*arguments)
        save(operator, ctx, inputs, output)
        ctx.mark_dirty(*[getattr(arguments[0], name) for name in operator.writes])
        return output

    @staticmethod
    def backward(ctx: FunctionCtx, *grads: Array | None) -> tuple[Array | None, ...]:
        return *backward(ctx, *grads), None, None


def call(operator: Operator, *arguments: object) -> Any:
    return _Node.apply(*flatten(*arguments), operator, arguments)
