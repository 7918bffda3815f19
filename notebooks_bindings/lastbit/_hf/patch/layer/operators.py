"""A call of any of the layer's ops as an autograd node, and as operators for torch.compile.

These only hand the call to its swap, which decides when they run whether a kernel can serve it. In
a graph, gradients are row-major.
"""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import NamedTuple, Protocol, TypeAlias

import torch

from lastbit._base.arrays import Tensor
from lastbit._torch import library
from lastbit._torch.operator import Derivative, Operator

from ..swap import SWAPS

Tensors: TypeAlias = Sequence[Tensor]
"""An op's tensors, with None for one that it lacks, such as a bias."""


class Server(Protocol):
    def run(self, tensors: Tensors) -> Tensors: ...
    def gradients(self, tensors: Tensors, upstream: Tensors) -> list[Tensor | None]: ...


def no_autocast(x: Tensor) -> AbstractContextManager[object]:
    context: AbstractContextManager[object] = torch.autocast(x.device.type, enabled=False)
    return context


class Slots(NamedTuple):
    """An operator has a fixed list of arguments. An op uses as many as it needs."""

    x0: Tensor
    x1: Tensor | None = None
    x2: Tensor | None = None
    x3: Tensor | None = None
    x4: Tensor | None = None
    x5: Tensor | None = None


class _Upstream(NamedTuple):
    grad0: Tensor | None
    grad1: Tensor | None


_Pair = tuple[Tensor, Tensor | None]
_Six = tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor]


def _pair(results: Tensors) -> _Pair:
    return results[0], results[1] if len(results) > 1 else None


def _run_node(slots: Slots, used: int, swap: Server) -> _Pair:
    return _pair(swap.run(slots[:used]))


def _run(slots: Slots, used: int, token: str) -> _Pair:
    swap, tensors = SWAPS[token], slots[:used]
    with torch.no_grad():
        return _pair(swap.in_graph(swap.serve(*tensors), tensors))


def _shapes(slots: Slots, used: int, token: str) -> _Pair:
    swap, tensors = SWAPS[token], slots[:used]
    with torch.no_grad(), no_autocast(slots.x0):
        return _pair(swap.in_graph(swap.eager(*tensors), tensors))


def _run_back(slots: Slots, upstream: _Upstream, used: int, token: str) -> _Six:
    """By torch.func, which unlike autograd also works inside an operator."""

    def results(given: dict[int, Tensor]) -> list[Tensor]:
        return list(SWAPS[token].eager(*map(given.get, range(used))))

    with no_autocast(slots.x0):
        ys, back = torch.func.vjp(results, {i: x for i, x in enumerate(slots) if x is not None})
        pairs = zip(ys, upstream, strict=False)
        (found,) = back([torch.zeros_like(y) if grad is None else grad for y, grad in pairs])
    return Slots(**{Slots._fields[i]: grad.contiguous() for i, grad in found.items()})[:]


def _shapes_back(slots: Slots, *_: object) -> Tensors:
    return tuple(x if x is None else x.new_empty(x.shape) for x in slots)


def _backward(
    grads: Tensors, slots: Slots, used: int, swap: Server | str
) -> dict[str, Tensor | None]:
    if isinstance(swap, str):
        found = library.call(_OP_BACK, slots, _Upstream(*grads), used, swap)
    else:
        found = swap.gradients(slots[:used], grads)
    each = zip(Slots._fields, slots, found, strict=False)
    return {name: grad for name, x, grad in each if x is not None}


_DERIVATIVE = Derivative((Slots._fields,) * 2, Slots._fields, _backward)
# The node holds its swap, so a backward pass may come after the patch is undone.
NODE = Operator("layer op", _run_node, None, derivative=_DERIVATIVE)
OP = Operator("patched_layer_op", _run, _shapes, derivative=_DERIVATIVE)
_OP_BACK = Operator("patched_layer_op_backward", _run_back, _shapes_back)
