"""lastbit's functions as `torch.library` operators, which `torch.compile` keeps whole.

An operator costs more than a plain call takes, so the public functions come here only while they
are being compiled. Arguments are checked when the operator runs, by the same code as ever; the
shape functions below only have to get a valid call right.
"""

from collections.abc import Callable
from typing import Any

import torch

from lastbit import _core
from lastbit._base.arrays import Array, dtype_name
from lastbit._ops.conv.call import convolve
from lastbit._ops.gdn import call as _gdn
from lastbit._ops.inverse import call as _inverse
from lastbit._ops.rope import call as _rope


def operator(
    name: str, schema: str, run: Callable[..., Any], shapes: Callable[..., Any], *written: str
) -> Any:
    op = torch.library.custom_op(f"lastbit::{name}", run, mutates_args=written, schema=schema)
    op.register_fake(shapes)
    return op


def both(first: Array, second: Array | None) -> tuple[Array, Array]:
    """An operator cannot return None, so an empty tensor stands for it."""
    return first, first.new_empty(0) if second is None else second


def _integers(like: Array, values: Any) -> Array:
    listed = isinstance(values, (list, tuple, range))
    return torch.tensor(list(values), device=like.device) if listed else values


# RoPE

_ROPE = (
    "Tensor q, Tensor? k, Tensor cos, Tensor sin, Tensor? positions, int unsqueeze_dim, "
    "str pairing, str rounding, str table, str rotated, bool round_tables, bool negate_sin, "
    "str? backward, str grad_zeros"
)
_ROPE_INPUTS = 6


def rope_dtype(x: Array, cos: Array, recipe: _rope.Recipe) -> Any:
    """Under "step", tables of another dtype promote the result."""
    promotes = x.dtype != cos.dtype and recipe.rounding == "step" and not recipe.round_tables
    return torch.float32 if promotes else x.dtype


def _rope_run(*args: Any) -> tuple[Array, Array]:
    *fields, check_positions = args
    if check_positions:
        _rope.require_rows(fields[4], fields[2])
    return both(*_core.rope(tuple(fields[:_ROPE_INPUTS]), tuple(fields[_ROPE_INPUTS:]), False))


def _rope_shapes(q: Array, k: Array, cos: Array, *args: Any) -> tuple[Array, Array]:
    recipe = _rope.Recipe(*args[3:-1])
    like = [
        x if x is None else torch.empty_like(x, dtype=rope_dtype(x, cos, recipe)) for x in (q, k)
    ]
    return both(*like)


def _rope_backward_run(*args: Any) -> tuple[Array, Array]:
    return both(*_core.rope_backward(args[:_ROPE_INPUTS], args[_ROPE_INPUTS:-2], args[-2:]))


def _rope_backward_shapes(q: Array, k: Array, *args: Any) -> tuple[Array, Array]:
    like = [
        x if x is None else torch.empty_like(x, dtype=name and getattr(torch, name))
        for x, name in zip((q, k), args[-2:], strict=True)
    ]
    return both(*like)


def _rope_save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Array, Array]) -> None:
    ctx.save_for_backward(*inputs[2:5])
    ctx.settings = inputs[5:-1]
    ctx.dtypes = [None if x is None else dtype_name(x.dtype) for x in inputs[:2]]
    ctx.mark_non_differentiable(
        *(y for y, needs in zip(output, ctx.needs_input_grad, strict=False) if not needs)
    )


def _rope_gradients(ctx: Any, grad_q: Array, grad_k: Array) -> tuple[Array, ...]:
    with_k = ctx.dtypes[1] is not None
    grad_q, grad_k = _rope_backward(
        grad_q, grad_k if with_k else None, *ctx.saved_tensors, *ctx.settings, *ctx.dtypes
    )
    return grad_q, grad_k if with_k else None, *[None] * (len(ctx.needs_input_grad) - 2)


_rope_forward = operator(
    "rope", f"({_ROPE}, bool check_positions) -> (Tensor, Tensor)", _rope_run, _rope_shapes
)
_rope_backward = operator(
    "rope_backward",
    f"({_ROPE}, str? q_dtype, str? k_dtype) -> (Tensor, Tensor)",
    _rope_backward_run,
    _rope_backward_shapes,
)
_rope_forward.register_autograd(_rope_gradients, setup_context=_rope_save)


def rope(
    inputs: tuple[Any, ...], recipe: _rope.Recipe, check_positions: bool, inplace: bool
) -> tuple[Array, Array]:
    q, k, cos, sin, positions, unsqueeze_dim = inputs
    tables = (cos, sin, _integers(q, positions), unsqueeze_dim)
    new_q, new_k = _rope_forward(q, k, *tables, *recipe, check_positions)
    if not inplace:
        return new_q, None if k is None else new_k
    for name, x, new in (("q", q, new_q), ("k", k, new_k)):
        if x is not None and x.dtype != new.dtype:
            raise TypeError(f"{name}: got {x.dtype}, wanted {new.dtype}, the result's, in place")
    return q.copy_(new_q), None if k is None else k.copy_(new_k)


def rope_backward(
    inputs: tuple[Any, ...], recipe: _rope.Recipe, dtype: str | None
) -> tuple[Array, Array]:
    inputs = (*inputs[:4], _integers(inputs[0], inputs[4]), inputs[5])
    grad_q, grad_k = _rope_backward(*inputs, *recipe, dtype, dtype)
    return grad_q, None if inputs[1] is None else grad_k


# The gated delta rule

_GDN = (
    "str rule, Tensor q, Tensor k, Tensor v, Tensor g, Tensor beta, {} initial_state, "
    "Tensor? cu_seqlens, Tensor? state_indices, bool l2norm, float? scale, int chunk_size, "
    "str profile"
)


def gdn_results(q: Array, v: Array, sequences: int, with_state: bool) -> tuple[Array, Array]:
    """Empty tensors laid out as the rule's output and final state."""
    shape = (sequences, v.shape[-2], q.shape[-1], v.shape[-1])
    return both(
        q.new_empty(v.shape), q.new_empty(shape, dtype=torch.float32) if with_state else None
    )


def _gdn_run(rule: str, *args: Any, inplace_state: bool = False) -> tuple[Array, Array]:
    return both(*_gdn.launch(rule, args[:8], args[8:12], args[12], inplace_state))


def _gdn_shapes(_: str, q: Array, k: Array, v: Array, *args: Any) -> tuple[Array, Array]:
    cu_seqlens, with_state = args[3], args[-1]
    sequences = q.shape[0] if cu_seqlens is None else cu_seqlens.shape[0] - 1
    return gdn_results(q, v, sequences, with_state)


_gdn_pure = operator(
    "gated_delta_rule",
    f"({_GDN.format('Tensor?')}, bool output_final_state) -> (Tensor, Tensor)",
    _gdn_run,
    _gdn_shapes,
)
_gdn_in_place = operator(
    "gated_delta_rule_",
    f"({_GDN.format('Tensor(a!)')}) -> Tensor",
    lambda *args: _gdn_run(*args, True, inplace_state=True)[0],
    lambda _, q, k, v, *args: q.new_empty(v.shape),
    "initial_state",
)


def gated_delta_rule(
    rule: str,
    inputs: tuple[Array, ...],
    options: tuple[Any, ...],
    output_final_state: bool,
    inplace_state: bool,
) -> tuple[Array, Array]:
    inputs = (*inputs[:6], *(_integers(inputs[0], values) for values in inputs[6:]))
    if inplace_state:
        if inputs[5] is None:
            raise TypeError("initial_state: got None, wanted a tensor with inplace_state=True")
        return _gdn_in_place(rule, *inputs, *options), inputs[5]
    out, state = _gdn_pure(rule, *inputs, *options, output_final_state)
    return out, state if output_final_state else None


# The inverse and the convolution

tri_inverse = operator(
    "tri_inverse",
    "(Tensor l, str method, str? dtype) -> Tensor",
    _inverse.launch,
    lambda l, method, dtype: l.new_empty(l.shape, dtype=dtype and getattr(torch, dtype)),
)
causal_conv1d = operator(
    "causal_conv1d",
    "(Tensor x, Tensor weight, Tensor? bias, str? activation) -> Tensor",
    lambda x, weight, bias, activation: convolve(x, weight, bias, None, activation),
    lambda x, *args: torch.empty_like(x),
)
causal_conv1d_update = operator(
    "causal_conv1d_update",
    "(Tensor x, Tensor weight, Tensor? bias, Tensor(a!) state, str? activation) -> Tensor",
    convolve,
    lambda x, *args: torch.empty_like(x),
    "state",
)
