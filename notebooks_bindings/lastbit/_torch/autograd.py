"""An operator's `Derivative` as a node of torch's autograd graph."""

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple, NoReturn

import torch
from torch.autograd.function import FunctionCtx

from lastbit._base.arrays import Array
from lastbit._base.foreign import Foreign

from .operator import Operator, Results


class Unsaved(NamedTuple):
    """What a backward pass gets in place of a tensor whose values it does not need."""

    dtype: torch.dtype
    shape: torch.Size


def save(
    ctx: FunctionCtx,
    operator: Operator[object],
    arguments: Sequence[Foreign],
    output: object,
    edges: Iterable[str],
) -> None:
    """`edges` names the node's inputs, in the order in which torch wants their gradients."""
    assert operator.derivative is not None
    inputs, *ctx.options = arguments
    ctx.operator, ctx.record, ctx.edges = operator, type(inputs), edges
    ctx.inputs, saved, tracked = inputs._asdict(), {}, set()
    for name, x in ctx.inputs.items():
        if not isinstance(x, torch.Tensor):
            continue
        ctx.inputs[name] = Unsaved(x.dtype, x.shape)
        if x.requires_grad:
            tracked.add(name)
        if name in operator.derivative.saves:  # autograd saves nothing made in inference mode
            saved[name] = x.clone() if x.is_inference() else x
    ctx.saved_names = list(saved)
    ctx.save_for_backward(*saved.values())
    ctx.set_materialize_grads(False)
    results = output if isinstance(output, tuple) else (output,)
    pairs = zip(results, operator.derivative.sources, strict=True)
    ctx.mark_non_differentiable(*[y for y, x in pairs if y is not None and tracked.isdisjoint(x)])


class _Final(torch.autograd.Function):  # type: ignore[misc]
    """Finds an op's gradients while autograd records, and refuses to be differentiated. All that
    they depend on are its inputs, so that a second derivative is never taken for zero."""

    @staticmethod
    def forward(ctx: FunctionCtx, name: str, find: Callable[[], object], *_: Array) -> object:
        ctx.op = name
        return find()

    @staticmethod
    def backward(ctx: FunctionCtx, *_: Array) -> NoReturn:
        raise NotImplementedError(
            f"tried to differentiate twice through lastbit's {ctx.op}, which gives first "
            "derivatives only; use eager for a second derivative"
        )


def backward(ctx: FunctionCtx, *grads: Array | None) -> object:
    saved = ctx.saved_tensors
    inputs = ctx.record(**ctx.inputs | dict(zip(ctx.saved_names, saved, strict=True)))

    def find() -> tuple[Array | None, ...]:
        found = ctx.operator.derivative.backward(grads, inputs, *ctx.options)
        return tuple(map(found.get, ctx.edges))

    if not torch.is_grad_enabled():
        return find()
    return _Final.apply(ctx.operator.name, find, *grads, *saved)


class _Node(torch.autograd.Function):  # type: ignore[misc]
    """Does what a registered operator does, with much less overhead."""

    @staticmethod
    def forward(ctx: FunctionCtx, *values: Foreign) -> object:
        operator, arguments = values[-1]
        output = operator.run(*arguments)
        save(ctx, operator, arguments, output, (*operator.differentiable, "the call"))
        for name in operator.writes:
            ctx.mark_dirty(getattr(arguments[0], name))
        return output

    backward = staticmethod(backward)


def call(operator: Operator[Results], *arguments: object) -> Results:
    tensors = [getattr(arguments[0], name) for name in operator.differentiable]
    results: Results = _Node.apply(*tensors, (operator, arguments))
    return results
