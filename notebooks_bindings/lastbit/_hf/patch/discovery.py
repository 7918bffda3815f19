"""Finds the recipe that gives a RoPE function's bits, by running the function.

The function runs on its own device. The search runs on the CPU, whose twin has the kernel's bits;
`confirm` then holds the kernel itself to the same results.
"""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from lastbit import _core
from lastbit._base.compare import compare
from lastbit._base.foreign import Foreign
from lastbit._ops.rope.operators import Recipe

from . import forms, rotation
from .rotation import Plan
from .sketch import VALUES, Order, Sketch, Values, arguments_like, draw, laid_out, order_of
from .swap import StaysEager

# "once" is left out: an FP64 formula differs from it too rarely for a test to tell them apart.
_ROUNDINGS = ("step", "wide", "complex", "addcmul", "addcmul_cos", "fma", "fma_cos")
_LANES = 1024
"""At least this many lanes of q are drawn with each kind of values, in at most `_MOST_DRAWS`."""
_MOST_DRAWS = 32
_CLOSE = 0.05
"""The relative error that tells another rounding from another formula."""
_MISFITS = (ValueError, TypeError, IndexError, RuntimeError)


@dataclass
class Probe:
    """One call of the eager function, with its gradients if the sketch asks for any."""

    tensors: dict[str, Tensor]
    results: tuple[Tensor, ...]
    result_grads: list[Tensor]
    grads: tuple[Tensor, ...]


def _as_tuple(result: object) -> tuple[Tensor, ...]:
    return result if isinstance(result, tuple) else (result,)


def _gradients(
    tensors: dict[str, Tensor], results: tuple[Tensor, ...], grads: list[Tensor]
) -> tuple[Tensor, ...]:
    """Those of the tracked tensors, in the order q, k, v."""
    by_role = {forms.ROLES[name]: x for name, x in tensors.items() if x.requires_grad}
    leaves = [by_role[role] for role in forms.ROTATED if role in by_role]
    tracked = [(y, g.to(y.device)) for y, g in zip(results, grads, strict=True) if y.requires_grad]
    if not leaves:
        return ()
    return tuple(torch.autograd.grad([y for y, _ in tracked], leaves, [g for _, g in tracked]))


def _probe(
    body: Callable[..., object], sketch: Sketch, values: Values, rising: bool, seed: int
) -> Probe:
    generator = torch.Generator().manual_seed(seed)
    arguments = arguments_like(sketch, values, rising, generator)
    tensors = {name: x for name, x in arguments.items() if isinstance(x, Tensor)}
    results = _as_tuple(body(**arguments))
    result_grads = []
    for y in results:
        # What comes back from the rest of the model may have its leading axes in any order.
        order = (*reversed(range(y.ndim - 1)), y.ndim - 1) if seed % 2 else ()
        result_grads.append(
            laid_out(draw(values, y.shape, y.dtype, True, generator), order, y.device)
        )
    return Probe(tensors, results, result_grads, _gradients(tensors, results, result_grads))


def probes_of(body: Callable[..., object], sketch: Sketch) -> list[Probe]:
    """The first has ordinary values."""
    for rising in (False, True):  # a function may need q longer than its tables, or shorter
        try:
            first = _probe(body, sketch, VALUES[0], rising, 0)
            break
        except torch.OutOfMemoryError:
            raise
        except (*_MISFITS, AttributeError, AssertionError) as error:
            problem = error
    else:
        raise StaysEager(f"it cannot be tested, as it refuses small inputs: {problem}")
    floats = [x for x in first.tensors.values() if x.is_floating_point() or x.is_complex()]
    lanes = math.prod(first.results[0].shape[:-1]) * min(x.shape[-1] for x in floats)
    draws = VALUES * min(math.ceil(_LANES / lanes), _MOST_DRAWS)
    return [first, *(_probe(body, sketch, v, rising, i + 1) for i, v in enumerate(draws))]


def _equal(actual: tuple[Tensor, ...], expected: tuple[Tensor, ...]) -> bool:
    return len(actual) == len(expected) and all(
        x.dtype == y.dtype and x.shape == y.shape and compare(x, y).equal
        for x, y in zip(actual, expected, strict=True)
    )


def _strides(tensors: tuple[Tensor, ...]) -> list[list[int]]:
    return [[x.stride(i) for i in range(x.ndim) if x.shape[i] > 1] for x in tensors]


def _on_cpu(probe: Probe) -> Probe:
    tensors = {
        k: x.detach().cpu().requires_grad_(x.requires_grad) for k, x in probe.tensors.items()
    }
    return Probe(tensors, tuple(y.cpu() for y in probe.results), probe.result_grads, probe.grads)


def _forward(plan: Plan, probe: Probe) -> tuple[Tensor, ...]:
    with torch.no_grad():
        return _as_tuple(plan.apply(probe.tensors, rotation.directly(plan)))


def _backward(plan: Plan, probe: Probe) -> tuple[Tensor, ...]:
    rotate = rotation.through_torch(plan.text(), plan.unsqueeze_dim)
    results = _as_tuple(plan.apply(probe.tensors, rotate))
    return _gradients(probe.tensors, results, probe.result_grads)


def _geometries(form: str) -> Iterator[Plan]:
    """Every choice of which lanes and table entries meet, the commonest first."""
    both = (False, True)
    for rotated, negate_sin, has_head_axis, axis, halved, pairing, table in itertools.product(
        _core.choices["rotated"],
        both,
        both,
        (1, 2, 0),
        both,
        _core.choices["pairing"],
        _core.choices["table"],
    ):
        recipe = Recipe(pairing, "wide", table, rotated, negate_sin=negate_sin)
        yield Plan(form, axis, has_head_axis, halved, recipe)


def _is_close(plan: Plan, probe: Probe) -> bool:
    try:
        pairs = zip(_forward(plan, probe), probe.results, strict=True)
        return all(compare(x, y).rel_l2_error < _CLOSE for x, y in pairs)
    except _MISFITS:
        return False


def _variants(plan: Plan, **choices: Iterable[Foreign]) -> Iterator[Plan]:
    for chosen in itertools.product(*choices.values()):
        yield plan._replace(recipe=plan.recipe._replace(**dict(zip(choices, chosen, strict=True))))


def _first(plans: Iterable[Plan], fits: Callable[[Plan], bool], otherwise: str) -> Plan:
    if (plan := next(filter(fits, plans), None)) is None:
        raise StaysEager(otherwise)
    return plan


def _orders(tensors: tuple[Tensor, ...]) -> tuple[Order, ...]:
    """For q and k; if only one of them is there, its order stands for both."""
    orders = [order_of(x) for x in tensors] or [()]
    return orders[0], orders[1] if len(orders) > 1 else orders[0]


def _with_roundings(plan: Plan, twins: list[Probe]) -> Plan:
    plan = _first(
        _variants(plan, round_tables=(False, True), rounding=_ROUNDINGS),
        lambda plan: all(_equal(_forward(plan, probe), probe.results) for probe in twins),
        "no recipe has its roundings and its signs of zero",
    )
    if not twins[0].grads:
        return plan
    return _first(
        _variants(plan, backward=(None, *_ROUNDINGS), grad_zeros=_core.choices["grad_zeros"]),
        lambda plan: all(_equal(_backward(plan, probe), probe.grads) for probe in twins),
        "no recipe has its gradient's roundings and signs of zero",
    )


def _with_orders(plan: Plan, probes: list[Probe]) -> Plan:
    """The first two probes sent in gradients of different layouts."""
    pairs = zip(_orders(probes[0].grads), _orders(probes[1].grads), strict=True)
    grad_orders = tuple(first if first == second else None for first, second in pairs)
    return plan._replace(orders=_orders(probes[0].results), grad_orders=grad_orders)


def search(probes: list[Probe]) -> Plan:
    """The plan with the bits of every probe, or StaysEager."""
    twins = [_on_cpu(probe) for probe in probes]
    reason = "no recipe pairs lanes and table entries as it does"
    for form in forms.fitting({forms.ROLES[name] for name in twins[0].tensors}):
        if plan := next((p for p in _geometries(form) if _is_close(p, twins[0])), None):
            try:
                return _with_orders(_with_roundings(plan, twins), probes)
            except StaysEager as refusal:
                reason = str(refusal)
    raise StaysEager(reason)


def confirm(plan: Plan, probes: list[Probe]) -> None:
    """Runs the plan on the probes' own device."""
    for probe in probes:
        actual = _forward(plan, probe) + (_backward(plan, probe) if probe.grads else ())
        expected = probe.results + probe.grads
        if not _equal(actual, expected):
            raise StaysEager("the kernel's bits differ from eager's in the self-test")
        if _strides(actual) != _strides(expected):
            raise StaysEager("its results or gradients lie in memory in a way that is not covered")
