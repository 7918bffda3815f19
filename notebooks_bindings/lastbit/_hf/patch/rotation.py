"""One RoPE function of HF's as a call of lastbit's kernel, with eager's strides.

Strides matter because torch picks the order of a later sum or matmul from them.
"""

import ast
import functools
from typing import NamedTuple

import torch
from torch import Tensor

from lastbit import _core
from lastbit._base.arrays import empty_like
from lastbit._base.foreign import Foreign
from lastbit._ops.rope.operators import TABLES, Pair, Recipe, RopeInputs, gradients, result_dtype
from lastbit._torch import dispatch
from lastbit._torch.operator import Derivative, Operator

from .forms import FORMS, NEEDS, ROLES, Rotate
from .sketch import Order, empty_in
from .swap import SWAPS


class Plan(NamedTuple):
    form: str
    unsqueeze_dim: int
    has_head_axis: bool
    """The tables come with their head axis of size 1."""
    halved: bool
    """Only the first half of each table is read."""
    recipe: Recipe
    orders: tuple[Order, ...] = ((), ())
    grad_orders: tuple[Order | None, ...] = ((), ())
    """None if a gradient is laid out like the one that it comes from."""

    def apply(self, tensors: dict[str, Tensor], rotate: Rotate) -> object:
        """What HF's function returns. `rotate` gets tables as `lastbit.rope` takes them."""

        def trimmed(table: Tensor) -> Tensor:
            if self.has_head_axis:
                table = table.squeeze(self.unsqueeze_dim)
            return table[..., : table.shape[-1] // 2] if self.halved else table

        def on_trimmed(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> "tuple[Tensor, Tensor]":
            return rotate(q, k, trimmed(cos), trimmed(sin))

        turn = on_trimmed if self.has_head_axis or self.halved else rotate
        by_role = {ROLES[name]: x for name, x in tensors.items()}
        return FORMS[self.form](turn, *[by_role[role] for role in NEEDS[self.form]])

    def literals(self) -> tuple[Foreign, ...]:
        return tuple(self._replace(recipe=tuple(self.recipe)))  # type: ignore[arg-type]

    def text(self) -> str:
        """The form in which an operator can receive it."""
        return repr(self.literals())


@functools.cache
def _plan_in(text: str) -> Plan:
    plan = Plan(*ast.literal_eval(text))
    return plan._replace(recipe=Recipe(*plan.recipe))


def _empty(x: Tensor | None, dtype: str | None, order: Order | None) -> Tensor:
    if x is None:
        return None
    if order is None:
        return empty_like(x, dtype)
    return empty_in(order, x.shape, getattr(torch, dtype) if dtype else x.dtype, x.device)


def _results(inputs: RopeInputs, plan: Plan) -> Pair:
    q, k = inputs.q, inputs.k
    new_q = _empty(q, result_dtype(q, inputs.cos, plan.recipe), plan.orders[0])
    if k is None:
        return new_q, None
    return new_q, _empty(k, result_dtype(k, inputs.cos, plan.recipe), plan.orders[1])


def _turn(inputs: RopeInputs, plan: Plan, token: str) -> Pair:
    results = _results(inputs, plan)
    if token:
        SWAPS[token].launch(_core.rope_into, inputs, plan.recipe, False, results)
    else:
        _core.rope_into(inputs, plan.recipe, False, results)
    return results


def _run(inputs: RopeInputs, text: str, token: str) -> Pair:
    return _turn(inputs, _plan_in(text), token)


def _shapes_back(grads: RopeInputs, text: str, q_dtype: str | None, k_dtype: str | None) -> Pair:
    q_order, k_order = _plan_in(text).grad_orders
    return _empty(grads.q, q_dtype, q_order), _empty(grads.k, k_dtype, k_order)


def _run_back(grads: RopeInputs, text: str, q_dtype: str | None, k_dtype: str | None) -> Pair:
    results = _shapes_back(grads, text, q_dtype, k_dtype)
    _core.rope_into(grads, _plan_in(text).recipe, True, results)
    return results


def _backward(
    grads: tuple[Tensor | None, ...], inputs: RopeInputs, text: str, token: str
) -> dict[str, Tensor | None]:
    if grads[0] is None:  # k's gradient goes in q's place
        plan = _plan_in(text)
        text = plan._replace(grad_orders=plan.grad_orders[::-1]).text()
    return gradients(_TURN_BACK, grads, inputs, text)


_TURN_BACK = Operator("patched_rope_backward", _run_back, _shapes_back)
_TURN = Operator(
    "patched_rope",
    _run,
    lambda inputs, text, _: _results(inputs, _plan_in(text)),
    derivative=Derivative((("q",), ("k",)), TABLES, _backward),
)


def directly(plan: Plan, token: str = "") -> Rotate:
    """A rotation that torch does not see. The swap with this token counts it."""
    axis = plan.unsqueeze_dim
    return lambda q, k, cos, sin: _turn(RopeInputs(q, k, cos, sin, None, axis), plan, token)


def through_torch(text: str, axis: int, token: str = "") -> Rotate:
    """The same for autograd and torch.compile, from a plan's text and its `unsqueeze_dim`."""

    # In quotes, which torch 2.6 needs to compile a local function.
    def rotate(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> "tuple[Tensor, Tensor]":
        new_q, new_k = dispatch.call(_TURN, RopeInputs(q, k, cos, sin, None, axis), text, token)
        return new_q, None if k is None else new_k

    return rotate
