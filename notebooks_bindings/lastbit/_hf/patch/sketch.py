"""A call's kind, apart from its sizes, and small hard inputs of that kind.

Which arithmetic a RoPE function does, and how its results lie in memory, depend on the dtypes, the
head size, the order of the strides, and which sizes are 1 or equal. A sketch holds just that. It
is made of plain tuples, so that it can be a key, and a constant to torch.compile.
"""

import operator
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

import torch
from torch import Tensor

from lastbit._base.foreign import Foreign

from .forms import ROLES, ROTATED

Order: TypeAlias = tuple[int, ...]
"""Axes from the outermost in memory to the innermost; none for row-major order."""

Sketch: TypeAlias = tuple[tuple[tuple[Foreign, ...], ...], tuple[tuple[str, object], ...]]
"""The fields of an `Outline` for each tensor, and the other arguments with their names."""


class Outline(NamedTuple):
    name: str
    dtype: torch.dtype
    device: torch.device
    sizes: tuple[int, ...]
    """A size that is kept, or -n for the call's nth distinct size."""
    order: Order
    broadcast: tuple[bool, ...]
    requires_grad: bool


def order_of(x: Tensor) -> Order:
    """Among axes of equal stride, one of size 1 is further in."""
    order: list[int] = []
    for axis in range(x.ndim - 1, -1, -1):
        place = len(order)
        while place and _is_inside(x, axis, order[place - 1]):
            place -= 1
        order.insert(place, axis)
    return tuple(order[::-1])


def _is_inside(x: Tensor, axis: int, other: int) -> object:
    """A truth value, which may be symbolic: torch 2.6 can branch on one, but not cast it."""
    if x.stride(axis) == x.stride(other):
        return x.shape[axis] == 1 and x.shape[other] != 1
    return x.stride(axis) < x.stride(other)


def empty_in(
    order: Order, shape: Sequence[int], dtype: torch.dtype, device: torch.device
) -> Tensor:
    """Row-major if `order` is for another number of axes."""
    if len(order) != len(shape):
        return torch.empty(shape, dtype=dtype, device=device)
    return torch.empty_permuted(shape, order, dtype=dtype, device=device)


def sketch_of(tensors: dict[str, Tensor], others: dict[str, object]) -> Sketch:
    distinct: list[int] = []

    def label(size: int) -> int:
        if size == 1:
            return 1
        for i, earlier in enumerate(distinct):
            if size == earlier:
                return -1 - i
        distinct.append(size)
        return -len(distinct)

    outlines = []
    for name, x in tensors.items():
        sizes = [label(size) for size in x.shape[:-1]]
        if x.ndim:
            has_lanes = x.is_floating_point() or x.is_complex()
            sizes.append(operator.index(x.shape[-1]) if has_lanes else label(x.shape[-1]))
        # A branch makes the comparison of a symbolic stride a constant.
        broadcast = tuple([True if stride == 0 else False for stride in x.stride()])  # noqa: SIM210
        requires_grad = x.requires_grad and torch.is_grad_enabled()
        outlines.append(
            (name, x.dtype, x.device, tuple(sizes), order_of(x), broadcast, requires_grad)
        )
    plain = [(k, operator.index(x) if type(x) is int else x) for k, x in others.items()]
    return tuple(outlines), tuple(plain)


def _ordinary(x: Tensor, noise: Tensor, limits: torch.finfo, rotated: bool) -> Tensor:
    return x


def _cancelling(x: Tensor, noise: Tensor, limits: torch.finfo, rotated: bool) -> Tensor:
    """All of nearly one size, so that half of the sums cancel and lay their roundings bare."""
    return x.sign() * 0.7 * (1 + 3 * limits.eps * noise)


def _zeros(x: Tensor, noise: Tensor, limits: torch.finfo, rotated: bool) -> Tensor:
    return x * (noise < 0.4)


def _underflowing(x: Tensor, noise: Tensor, limits: torch.finfo, rotated: bool) -> Tensor:
    return x * (4 * limits.smallest_normal * limits.eps if rotated else 2 ** (-24 * noise**2))


def _overflowing(x: Tensor, noise: Tensor, limits: torch.finfo, rotated: bool) -> Tensor:
    return x * limits.max / 2 if rotated else x


Values: TypeAlias = Callable[[Tensor, Tensor, torch.finfo, bool], Tensor]
VALUES: tuple[Values, ...] = (_ordinary, _cancelling, _zeros, _underflowing, _overflowing)


def draw(
    values: Values,
    shape: Sequence[int],
    dtype: torch.dtype,
    rotated: bool,
    generator: torch.Generator,
) -> Tensor:
    """A CPU tensor. `rotated` tells q, k and their gradients from the tables."""
    if dtype.is_complex:
        return torch.view_as_complex(draw(values, (*shape, 2), dtype.to_real(), False, generator))
    if not dtype.is_floating_point:
        return torch.randint(2, tuple(shape), generator=generator).to(dtype)
    x = torch.randn(shape, dtype=torch.float64, generator=generator)
    noise = torch.rand(shape, dtype=torch.float64, generator=generator)
    return values(x, noise, torch.finfo(dtype), rotated).to(dtype)


def laid_out(x: Tensor, order: Order, device: torch.device) -> Tensor:
    return empty_in(order, x.shape, x.dtype, device).copy_(x)


def arguments_like(
    sketch: Sketch, values: Values, rising: bool, generator: torch.Generator
) -> dict[str, object]:
    """A call of this kind, whose distinct sizes are 2, 3, ... or, unless `rising`, ..., 3, 2."""
    outlines = [Outline(*fields) for fields in sketch[0]]
    labels = sorted({size for outline in outlines for size in outline.sizes if size < 0})
    small = {label: size for size, label in enumerate(labels[::-1] if rising else labels, 2)}
    arguments = dict(sketch[1])
    for name, dtype, device, sizes, order, broadcast, requires_grad in outlines:
        shape = [small.get(size, size) for size in sizes]
        stored = [1 if shared else size for size, shared in zip(shape, broadcast, strict=True)]
        x = laid_out(draw(values, stored, dtype, ROLES[name] in ROTATED, generator), order, device)
        arguments[name] = x.expand(shape).requires_grad_(requires_grad)
    return arguments
