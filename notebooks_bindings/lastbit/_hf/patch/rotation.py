"""One RoPE function of HF's as a call of lastbit's kernel, with eager's strides.

Strides matter because torch picks the order of a later sum or matmul from them.
"""

import ast
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch.autograd.function import once_differentiable

from lastbit import _core
from lastbit._base.arrays import Array
from lastbit._ops.rope.call import Recipe
from lastbit._torch.library import both, operator, rope_dtype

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

    def apply(self, tensors: dict[str, Array], rotate: Rotate) -> Any:
        """What HF's function returns. `rotate` gets tables as `lastbit.rope` takes them."""

        def trimmed(table: Array) -> Array:
            if self.has_head_axis:
                table = table.squeeze(self.unsqueeze_dim)
            return table[..., : table.shape[-1] // 2] if self.halved else table

        def on_trimmed(q: Array, k: Array, cos: Array, sin: Array) -> tuple[Array, Array]:
            return rotate(q, k, trimmed(cos), trimmed(sin))

        turn = on_trimmed if self.has_head_axis or self.halved else rotate
        by_role = {ROLES[name]: x for name, x in tensors.items()}
        return FORMS[self.form](turn, *[by_role[role] for role in NEEDS[self.form]])

    def literals(self) -> tuple[Any, ...]:
        return *self[:4], tuple(self.recipe), *self[5:]

    def text(self) -> str:
        """The form in which an operator can receive it."""
        return repr(self.literals())


@functools.cache
def _plan_in(text: str) -> Plan:
    plan = Plan(*ast.literal_eval(text))
    return plan._replace(recipe=Recipe(*plan.recipe))


def _empty(x: Array, dtype: Any, order: Order | None) -> Array:
    if x is None:
        return None
    if order is None:
        return torch.empty_like(x, dtype=dtype)
    return empty_in(order, x.shape, dtype, x.device)


def _results(plan: Plan, q: Array, k: Array, cos: Array) -> tuple[Array, Array]:
    new_q = _empty(q, rope_dtype(q, cos, plan.recipe), plan.orders[0])
    return new_q, None if k is None else _empty(k, rope_dtype(k, cos, plan.recipe), plan.orders[1])


def _gradients(plan: Plan, q: Array, k: Array, q_dtype: Any, k_dtype: Any) -> tuple[Array, Array]:
    return _empty(q, q_dtype, plan.grad_orders[0]), _empty(k, k_dtype, plan.grad_orders[1])


def _turn(
    token: str, plan: Plan, q: Array, k: Array, cos: Array, sin: Array
) -> tuple[Array, Array]:
    results = _results(plan, q, k, cos)
    arguments = ((q, k, cos, sin, None, plan.unsqueeze_dim), plan.recipe, False, results)
    if token:
        SWAPS[token].launch(_core.rope_into, *arguments)
    else:
        _core.rope_into(*arguments)
    return results


def _turn_back(text: str, q: Array, k: Array, cos: Array, sin: Array, *dtypes: Any) -> Any:
    plan = _plan_in(text)
    results = _gradients(plan, q, k, *dtypes)
    _core.rope_into((q, k, cos, sin, None, plan.unsqueeze_dim), plan.recipe, True, results)
    return results


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Array, Array]) -> None:
    _, ctx.plan, q, k, cos, sin = inputs
    ctx.save_for_backward(cos, sin)
    ctx.dtypes = (q.dtype, None if k is None else k.dtype)
    ctx.set_materialize_grads(False)
    results = zip(output, ctx.needs_input_grad[2:4], strict=True)
    ctx.mark_non_differentiable(*[y for y, needed in results if y is not None and not needed])


def _differentiate(
    turn_back: Callable[..., Any], ctx: Any, grad_q: Array, grad_k: Array
) -> tuple[Array, ...]:
    tables, (q_dtype, k_dtype) = ctx.saved_tensors, ctx.dtypes
    if grad_q is not None:
        grad_q, new_k = turn_back(ctx.plan, grad_q, grad_k, *tables, q_dtype, k_dtype)
        grad_k = None if grad_k is None else new_k
    elif grad_k is not None:
        plan = _plan_in(ctx.plan)
        text = plan._replace(grad_orders=plan.grad_orders[::-1]).text()
        grad_k = turn_back(text, grad_k, None, *tables, k_dtype, None)[0]
    return None, None, grad_q, grad_k, None, None


class _Turn(torch.autograd.Function):  # type: ignore[misc]
    """Does what the operators below do, with much less overhead."""

    @staticmethod
    def forward(ctx: Any, token: str, text: str, *tensors: Array) -> tuple[Array, Array]:
        results = _turn(token, _plan_in(text), *tensors)
        _save(ctx, (token, text, *tensors), results)
        return results

    backward = staticmethod(once_differentiable(functools.partial(_differentiate, _turn_back)))


_TENSORS = "Tensor q, Tensor? k, Tensor cos, Tensor sin"
_forward = operator(
    "patched_rope",
    f"(str swap, str plan, {_TENSORS}) -> (Tensor, Tensor)",
    lambda token, text, *tensors: both(*_turn(token, _plan_in(text), *tensors)),
    lambda token, text, q, k, cos, sin: both(*_results(_plan_in(text), q, k, cos)),
)
_backward = operator(
    "patched_rope_backward",
    f"(str plan, {_TENSORS}, ScalarType q_dtype, ScalarType? k_dtype) -> (Tensor, Tensor)",
    lambda *args: both(*_turn_back(*args)),
    lambda text, q, k, cos, sin, *dtypes: both(*_gradients(_plan_in(text), q, k, *dtypes)),
)
_forward.register_autograd(functools.partial(_differentiate, _backward), setup_context=_save)


def directly(plan: Plan, token: str = "") -> Rotate:
    """A rotation that autograd does not see. The swap with this token counts it."""
    return functools.partial(_turn, token, plan)


def with_autograd(text: str, token: str = "") -> Rotate:
    """The same with gradients, from `Plan.text`."""
    return functools.partial(_Turn.apply, token, text)


def as_operator(text: str, token: str) -> Rotate:
    """The same for torch.compile."""

    def rotate(q: Array, k: Array, cos: Array, sin: Array) -> tuple[Array, Array]:
        q, new_k = _forward(token, text, q, k, cos, sin)
        return q, None if k is None else new_k

    return rotate
