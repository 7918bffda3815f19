"""The oracles of RoPE's frequencies and angles."""

from typing import NamedTuple

from lastbit import _core
from lastbit._base.arrays import Array, DTypeLike
from lastbit._base.progress import Progress
from lastbit._ops.evaluation import Answer, Settings, evaluate
from lastbit._ops.rope.call import recipe_of

from .call import positions_of
from .config import read_rope_config
from .hf_config import ConfigLike


class AngleInputs(NamedTuple):
    q: Array
    k: Array | None
    position_ids: Array
    inv_freq: Array | None
    unsqueeze_dim: int


def rope_frequencies(
    config: ConfigLike,
    *,
    layer_type: str | None = None,
    seq_len: int | None = None,
    precision: int = 53,
    dtype: DTypeLike = None,
    estimate_error: bool = False,
    progress: Progress = True,
) -> Answer:
    """The true `inv_freq` of a config, as a NumPy array. Without `seq_len`, dynamic and longrope
    give those of a short sequence."""
    parameters = read_rope_config(config, layer_type, seq_len)
    settings = Settings(precision, dtype, estimate_error, progress)
    return evaluate(_core.oracle_rope_frequencies, None, settings, parameters)


def rope_tables(
    config: ConfigLike,
    position_ids: Array,
    dtype: DTypeLike = None,
    *,
    inv_freq: Array | None = None,
    layer_type: str | None = None,
    layout: str | None = None,
    seq_len: int | None = None,
    precision: int = 53,
    estimate_error: bool = False,
    progress: Progress = True,
) -> Answer:
    """`lastbit.rope_tables` from exact frequencies and angles. An `inv_freq` is taken as exact."""
    positions = positions_of(position_ids)
    parameters = read_rope_config(config, layer_type, seq_len, positions, inv_freq, layout)
    settings = Settings(precision, dtype, estimate_error, progress)
    return evaluate(_core.oracle_rope_tables, positions, settings, parameters, positions, inv_freq)


def rope_exact_angles(
    q: Array,
    k: Array | None,
    config: ConfigLike,
    position_ids: Array,
    unsqueeze_dim: int = 1,
    *,
    inv_freq: Array | None = None,
    layer_type: str | None = None,
    seq_len: int | None = None,
    precision: int = 53,
    dtype: DTypeLike = None,
    estimate_error: bool = False,
    progress: Progress = True,
    **recipe: str | bool | None,
) -> Answer:
    """`rope` of `rope_tables`, with no table rounded on the way. Of the recipe keywords, `pairing`,
    `rotated`, `negate_sin` and `table="doubled"` have an effect."""
    positions = positions_of(position_ids)
    parameters = read_rope_config(config, layer_type, seq_len, positions, inv_freq)
    arguments = (
        parameters,
        AngleInputs(q, k, positions, inv_freq, unsqueeze_dim),
        recipe_of(recipe),
    )
    settings = Settings(precision, dtype, estimate_error, progress)
    return evaluate(_core.oracle_rope_exact_angles, q, settings, *arguments)
