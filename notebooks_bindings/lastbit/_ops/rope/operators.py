"""RoPE's arguments as records, and its forward and backward passes as operators."""

from typing import NamedTuple

from lastbit import _core
from lastbit._base.arrays import Array, dtype_name, empty_like, is_tensor
from lastbit._torch import dispatch
from lastbit._torch.operator import Derivative, Operator

Pair = tuple[Array, Array | None]
"""q and k, their results, or their gradients."""


class RopeInputs(NamedTuple):
    q: Array
    k: Array | None
    cos: Array
    sin: Array
    positions: Array | None = None
    unsqueeze_dim: int = 1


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


def require_rows(positions: Array | None, cos: Array) -> None:
    """The CPU always checks for itself, and malformed arguments are left to the same checks."""
    if is_tensor(positions) and positions.is_cuda and getattr(cos, "ndim", 0) == 2:
        outside = positions[(positions < 0) | (positions >= len(cos))]
        if len(outside):
            raise ValueError(
                f"positions: got {outside[0].item()}, wanted 0 to {len(cos) - 1} (the rows of cos)"
            )


def result_dtype(x: Array, cos: Array, recipe: Recipe) -> str | None:
    """Under "step", tables of another dtype promote the result. None stands for x's own dtype."""
    promotes = x.dtype != cos.dtype and recipe.rounding == "step" and not recipe.round_tables
    return "float32" if promotes else None


def _run(inputs: RopeInputs, recipe: Recipe, check_positions: bool) -> Pair:
    if check_positions:
        require_rows(inputs.positions, inputs.cos)
    return _core.rope(inputs, recipe, False)


def _shapes(inputs: RopeInputs, recipe: Recipe, _: bool) -> Pair:
    q, k, cos = inputs.q, inputs.k, inputs.cos
    new_q = empty_like(q, result_dtype(q, cos, recipe))
    return new_q, None if k is None else empty_like(k, result_dtype(k, cos, recipe))


def _run_back(grads: RopeInputs, recipe: Recipe, q_dtype: str | None, k_dtype: str | None) -> Pair:
    return _core.rope_backward(grads, recipe, (q_dtype, k_dtype))


def _shapes_back(grads: RopeInputs, _: Recipe, q_dtype: str | None, k_dtype: str | None) -> Pair:
    return empty_like(grads.q, q_dtype), None if grads.k is None else empty_like(grads.k, k_dtype)


def gradients(
    operator: Operator[Pair], grads: tuple[Array | None, ...], inputs: RopeInputs, *options: object
) -> dict[str, Array | None]:
    """Those of q and k, from one call of a backward operator. k's may have to go in q's place."""
    given = {name: x for name, x in zip("qk", grads, strict=False) if x is not None}
    if not given:
        return {}
    arrays = [*given.values(), None]
    dtypes = [*(dtype_name(getattr(inputs, name).dtype) for name in given), None]
    upstream = inputs._replace(q=arrays[0], k=arrays[1])
    results = dispatch.call(operator, upstream, *options, dtypes[0], dtypes[1])
    return dict(zip(given, results, strict=False))


def _backward(
    grads: tuple[Array | None, ...], inputs: RopeInputs, recipe: Recipe, _: bool = False
) -> dict[str, Array | None]:
    return gradients(ROTATE_BACK, grads, inputs, recipe)


def _rotated(inputs: RopeInputs, recipe: Recipe) -> Array:
    return inputs.q


TABLES = ("cos", "sin", "positions")
ROTATE_BACK = Operator("rope_backward", _run_back, _shapes_back)
ROTATE = Operator("rope", _run, _shapes, (), Derivative((("q",), ("k",)), TABLES, _backward))
# Only a node for autograd, which says that q has been rotated in place. A node may change one view.
ROTATED = Operator("rope_", _rotated, None, ("q",), Derivative((("q",),), TABLES, _backward))
