"""RoPE from positions and a config, with no table stored."""

from lastbit import _core
from lastbit._base.arrays import Array, empty_like, indices
from lastbit._ops.rope.call import recipe_of
from lastbit._ops.rope.operators import Pair, Recipe
from lastbit._ops.tables.call import positions_of
from lastbit._ops.tables.config import RopeConfig, read_rope_config
from lastbit._ops.tables.hf_config import ConfigLike
from lastbit._ops.tables.oracle import AngleInputs
from lastbit._torch import dispatch
from lastbit._torch.operator import Derivative, Operator


def _run(inputs: AngleInputs, config: RopeConfig, recipe: Recipe, is_gradient: bool) -> Pair:
    return _core.rope_positions(config, inputs, recipe, is_gradient)


def _shapes(inputs: AngleInputs, *_: object) -> Pair:
    return empty_like(inputs.q), None if inputs.k is None else empty_like(inputs.k)


def _backward(
    grads: tuple[Array | None, ...],
    inputs: AngleInputs,
    config: RopeConfig,
    recipe: Recipe,
    backward: bool,
) -> dict[str, Array | None]:
    given = {name: x for name, x in zip("qk", grads, strict=False) if x is not None}
    if not given:
        return {}
    first, second, *_ = [*given.values(), None]  # k's gradient may have to go in q's place
    results = dispatch.call(ROTATE, inputs._replace(q=first, k=second), config, recipe, True)
    return dict(zip(given, results, strict=False))


_DERIVATIVE = Derivative((("q",), ("k",)), ("position_ids", "inv_freq"), _backward)
ROTATE = Operator("rope_positions", _run, _shapes, derivative=_DERIVATIVE)


def rope_positions(
    q: Array,
    k: Array | None,
    position_ids: Array,
    config: ConfigLike | RopeConfig,
    *,
    unsqueeze_dim: int = 1,
    inv_freq: Array | None = None,
    layer_type: str | None = None,
    seq_len: int | None = None,
    **recipe: str | bool | None,
) -> tuple[Array, Array]:
    """`rope` of `rope_tables`, with the same bits, in one kernel that stores no table.

    `position_ids`, `config`, `inv_freq`, `layer_type` and `seq_len` are those of `rope_tables`, and
    the other arguments those of `rope`, with its recipe keywords. As in HF, cos and sin are rounded
    to the dtype of q or k under the rounding "step" or `round_tables`, and are otherwise FP32.
    """
    positions = positions_of(indices(q, position_ids, "position_ids"))
    parameters = read_rope_config(config, layer_type, seq_len, positions, inv_freq)
    inputs = AngleInputs(q, k, positions, inv_freq, unsqueeze_dim)
    new_q, new_k = dispatch.call(ROTATE, inputs, parameters, recipe_of(recipe), False)
    return new_q, None if k is None else new_k
