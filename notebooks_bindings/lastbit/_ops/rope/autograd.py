"""RoPE as a node of torch's autograd graph."""

from typing import Any

import torch

from lastbit import _core
from lastbit._base.arrays import Array, dtype_name


class _Rope(torch.autograd.Function):
    """`tables` is (cos, sin, positions, unsqueeze_dim)."""

    @staticmethod
    def forward(
        ctx: Any, q: Array, k: Array, tables: tuple[Any, ...], recipe: tuple[Any, ...]
    ) -> tuple[Array, Array]:
        result = _core.rope((q, k, *tables), recipe, False)
        ctx.save_for_backward(*tables[:3])
        ctx.unsqueeze_dim, ctx.recipe = tables[3], recipe
        ctx.dtypes = [None if x is None else dtype_name(x.dtype) for x in (q, k)]
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(
            *(
                y
                for y, needs in zip(result, ctx.needs_input_grad, strict=False)
                if y is not None and not needs
            )
        )
        return result

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad_q: Array, grad_k: Array) -> tuple[Array, ...]:
        tables = (*ctx.saved_tensors, ctx.unsqueeze_dim)
        q_dtype, k_dtype = ctx.dtypes
        if grad_q is not None:
            grad_q, grad_k = _core.rope_backward(
                (grad_q, grad_k, *tables), ctx.recipe, (q_dtype, k_dtype)
            )
        elif grad_k is not None:
            grad_k, _ = _core.rope_backward((grad_k, None, *tables), ctx.recipe, (k_dtype, None))
        return grad_q, grad_k, None, None


class _Overwritten(torch.autograd.Function):
    """Records that x has been rotated in place; autograd allows one such view in a node."""

    @staticmethod
    def forward(ctx: Any, x: Array, tables: tuple[Any, ...], recipe: tuple[Any, ...]) -> Array:
        ctx.save_for_backward(*tables[:3])
        ctx.unsqueeze_dim, ctx.recipe = tables[3], recipe
        ctx.mark_dirty(x)
        return x

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Array) -> tuple[Array, ...]:
        inputs = (grad, None, *ctx.saved_tensors, ctx.unsqueeze_dim)
        return _core.rope_backward(inputs, ctx.recipe, (None, None))[0], None, None


def _require_overwritable(name: str, x: torch.Tensor) -> None:
    """Autograd's own refusals, made before anything is written."""
    views = torch._C._autograd
    base = x._base
    if (x if base is None else base).is_leaf:
        got = "a leaf that requires a gradient, or a view of one"
    elif base is not None and views._get_creation_meta(x) != views.CreationMeta.DEFAULT:
        got = "a view that autograd forbids changing, such as one from split or chunk"
    else:
        return
    raise ValueError(
        f"{name}: got {got}, wanted an intermediate result or a slice with inplace=True"
    )


def rope_with_autograd(
    q: Array, k: Array, tables: tuple[Any, ...], recipe: tuple[Any, ...], inplace: bool
) -> tuple[Array, Array]:
    for name, x in zip(("q", "k", "cos", "sin", "positions"), (q, k, *tables), strict=False):
        if x is not None and not isinstance(x, torch.Tensor):
            raise TypeError(f"{name}: got {type(x).__name__}, wanted a torch tensor for autograd")
    if not inplace:
        result: tuple[Array, Array] = _Rope.apply(q, k, tables, recipe)
        return result

    for name, x in (("q", q), ("k", k)):
        if x is not None and x.requires_grad:
            _require_overwritable(name, x)
    _core.rope((q, k, *tables), recipe, True)
    for x in (q, k):
        if x is not None:
            _Overwritten.apply(x, tables, recipe)
    return q, k
