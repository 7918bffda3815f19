"""Rotary position embedding with eager's bits."""

from lastbit import _core
from lastbit._base.arrays import Array, DTypeLike, Tensor, dtype_name, indices
from lastbit._base.foreign import Keywords
from lastbit._torch import dispatch, state

from .operators import ROTATE, ROTATE_BACK, ROTATED, Recipe, RopeInputs, require_rows


def recipe_of(keywords: Keywords) -> Recipe:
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
        q, k: [B, H, T, D] with `unsqueeze_dim=1`, [B, T, H, D] with 2, or any 2 to 4 axes that the
            unsqueezed tables broadcast against. k may have fewer heads, or be None.
        cos, sin: [B, T, entries] or [1, T, entries]; with `positions`, [rows, entries].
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
        positions: Integers [B, T] that pick the tables' rows. One out of range is a ValueError on
            the CPU, and makes its rows NaN on the GPU.
        check_positions: Raise that ValueError on the GPU too, at the price of waiting for it.
        inplace: Overwrite q and k.
    """
    if positions is not None:
        positions = indices(q, positions, "positions")
    inputs = RopeInputs(q, k, cos, sin, positions, unsqueeze_dim)
    recipe = Recipe(
        pairing, rounding, table, rotated, round_tables, negate_sin, backward, grad_zeros
    )
    if inplace:
        _rotate_in_place(inputs, recipe, check_positions)
        return q, k
    new_q, new_k = dispatch.call(ROTATE, inputs, recipe, check_positions)
    return new_q, None if k is None else new_k


def _rotate_in_place(inputs: RopeInputs, recipe: Recipe, check_positions: bool) -> None:
    given: dict[str, Tensor] = (
        {"q": inputs.q} if inputs.k is None else {"q": inputs.q, "k": inputs.k}
    )
    observed = not state.unobserved(inputs)
    if observed and state.needs_operator(inputs.q):
        new_q, new_k = dispatch.call(ROTATE, inputs, recipe, check_positions)
        new: dict[str, Tensor] = {"q": new_q, "k": new_k}
        for name, x in given.items():
            if x.dtype != (wanted := new[name].dtype):
                raise TypeError(f"{name}: got {x.dtype}, wanted {wanted}, the result's, in place")
        for name, x in given.items():
            x.copy_(new[name])
        return
    tracked = []
    if observed and dispatch.needs_gradients(ROTATE, inputs):
        tracked = [name for name, x in given.items() if state.tracked([x])]
    for name in tracked:
        state.require_overwritable(name, given[name])
    if check_positions:
        require_rows(inputs.positions, inputs.cos)
    _core.rope(inputs, recipe, True)
    state.mark_written(inputs.q, inputs.k)
    for name in tracked:
        dispatch.call(ROTATED, inputs._replace(q=given[name], k=None), recipe)


def rope_backward(
    grad_q: Array,
    grad_k: Array | None,
    cos: Array,
    sin: Array,
    unsqueeze_dim: int = 1,
    *,
    positions: Array | None = None,
    dtype: DTypeLike = None,
    **recipe: str | bool | None,
) -> tuple[Array, Array]:
    """The gradients of q and k from those of `rope`'s results, without autograd.

    `dtype` is that of the original q and k, needed only if the tables promoted the results. The
    other keywords are `rope`'s recipe.
    """
    state.refuse_gradients(grad_q=grad_q, grad_k=grad_k)
    name = None if dtype is None else dtype_name(dtype)
    rows = indices(grad_q, positions, "positions")
    grads = RopeInputs(grad_q, grad_k, cos, sin, rows, unsqueeze_dim)
    new_q, new_k = dispatch.call(ROTATE_BACK, grads, recipe_of(recipe), name, name)
    return new_q, None if grad_k is None else new_k
