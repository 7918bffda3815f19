"""Rotary position embedding with eager's bits."""

from typing import Any, NamedTuple

from lastbit import _core
from lastbit._base.arrays import Array, DTypeLike, dtype_name, indices, is_tensor
from lastbit._torch import gradients


class Recipe(NamedTuple):
    """The recipe keywords of `rope`, in the order of the C++ struct."""

    pairing: str = "half"
    rounding: str = "step"
    table: str = "lane"
    rotated: str = "front"
    round_tables: bool = False
    negate_sin: bool = False
    backward: str | None = None
    grad_zeros: str = "positive"


def recipe_of(keywords: dict[str, Any]) -> Recipe:
    for name in keywords:
        if name not in Recipe._fields:
            raise TypeError(f"got the keyword {name!r}, wanted one of {', '.join(Recipe._fields)}")
    return Recipe(**keywords)


def rope(
    q: Array,
    k: Array | None,
    cos: Array,
    sin: Array,
    unsqueeze_dim: int = 1,
    *,
    pairing: str = "half",
    rounding: str = "step",
    table: str = "lane",
    rotated: str = "front",
    round_tables: bool = False,
    negate_sin: bool = False,
    backward: str | None = None,
    grad_zeros: str = "positive",
    positions: Array | None = None,
    check_positions: bool = False,
    inplace: bool = False,
) -> tuple[Array, Array]:
    """Rotates q and k in one pass, with the bits of HF's `apply_rotary_pos_emb`.

    Gradients flow to q and k, with eager's bits too. Lanes beyond the tables' width pass through.

    Args:
        q, k: [B, H, S, D] with `unsqueeze_dim=1`, [B, S, H, D] with 2, or any 2 to 4 axes that the
            unsqueezed tables broadcast against. k may have fewer heads, or be None.
        cos, sin: [B, S, entries] or [1, S, entries]; with `positions`, [rows, entries].
        pairing: "half", "adjacent", or DeepSeek's "adjacent_to_half".
        rounding: "step", "wide", "addcmul", "addcmul_cos", "fma", "fma_cos", "complex" or "once".
            Under "step", tables of another dtype promote the result, as in HF.
        table: "lane" (an entry for each lane), "pair" (one for each pair) or "doubled" (lane j
            takes entry j // 2).
        rotated: Whether the rotated lanes are at the "front" or the "back" of a head.
        round_tables: Round the tables to the dtype of q or k first.
        negate_sin: Turn the other way.
        backward: The gradient's rounding, if it is not the same as `rounding`.
        grad_zeros: What becomes of a gradient of -0: "positive", "before_cast", "keep_rotated" or
            "keep".
        positions: Integers [B, S] that pick the tables' rows. One out of range is a ValueError on
            the CPU, and makes its rows NaN on the GPU.
        check_positions: Raise that ValueError on the GPU too, at the price of waiting for it.
        inplace: Overwrite q and k.
    """
    recipe = (pairing, rounding, table, rotated, round_tables, negate_sin, backward, grad_zeros)
    if gradients.compiling(q):
        from lastbit._torch import library as _torch_ops

        gradients.refuse("rope", ("cos", "sin"), (cos, sin))
        inputs = (q, k, cos, sin, positions, unsqueeze_dim)
        return _torch_ops.rope(inputs, Recipe(*recipe), check_positions, inplace)
    if positions is not None:
        positions = indices(q, positions, "positions")
        if check_positions:
            require_rows(positions, cos)
    if gradients.wanted(q, k, cos, sin):
        from .autograd import rope_with_autograd

        gradients.refuse("rope", ("cos", "sin"), (cos, sin))
        return rope_with_autograd(q, k, (cos, sin, positions, unsqueeze_dim), recipe, inplace)
    result = _core.rope((q, k, cos, sin, positions, unsqueeze_dim), recipe, inplace)
    if inplace:
        gradients.mark_written(q, k)
    return result


def rope_backward(
    grad_q: Array,
    grad_k: Array | None,
    cos: Array,
    sin: Array,
    unsqueeze_dim: int = 1,
    *,
    positions: Array | None = None,
    dtype: DTypeLike = None,
    **recipe: Any,
) -> tuple[Array, Array]:
    """The gradients of q and k from those of `rope`'s results, without autograd.

    `dtype` is that of the original q and k, needed only if the tables promoted the results. The
    other keywords are `rope`'s recipe.
    """
    arrays = (grad_q, grad_k, cos, sin)
    gradients.refuse("rope_backward", ("grad_q", "grad_k", "cos", "sin"), arrays)
    name = None if dtype is None else dtype_name(dtype)
    if gradients.compiling(grad_q):
        from lastbit._torch import library as _torch_ops

        return _torch_ops.rope_backward(
            (*arrays, positions, unsqueeze_dim), recipe_of(recipe), name
        )
    inputs = (*arrays, indices(grad_q, positions, "positions"), unsqueeze_dim)
    return _core.rope_backward(inputs, recipe_of(recipe), (name, name))


def require_rows(positions: Array, cos: Array) -> None:
    """The CPU always checks for itself, and malformed arguments are left to the same checks."""
    if is_tensor(positions) and positions.is_cuda and getattr(cos, "ndim", 0) == 2:
        outside = positions[(positions < 0) | (positions >= len(cos))]
        if len(outside):
            raise ValueError(
                f"positions: got {outside[0].item()}, wanted 0 to {len(cos) - 1} (the rows of cos)"
            )
