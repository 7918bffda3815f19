"""RoPE's cos and sin tables, with the FP32 arithmetic of HF's rotary embeddings on a Hopper GPU."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from lastbit import _core
from lastbit._base.arrays import (
    Array,
    DTypeLike,
    NumpyArray,
    dtype_name,
    empty_like,
    indices,
    is_tensor,
)
from lastbit._torch import dispatch
from lastbit._torch.operator import Operator

from .config import RopeConfig, read_rope_config
from .hf_config import ConfigLike


class TableInputs(NamedTuple):
    position_ids: Array
    inv_freq: Array | None
    dtype: str


def _run(inputs: TableInputs, config: RopeConfig) -> tuple[Array, Array]:
    return _core.rope_tables(config, inputs.position_ids, inputs.inv_freq, inputs.dtype)


def _shapes(inputs: TableInputs, config: RopeConfig) -> tuple[Array, Array]:
    pairs = (config.width + 1) // 2
    shape = (*inputs.position_ids.shape[-2:], pairs if config.layout == "pair" else 2 * pairs)
    cos = empty_like(inputs.position_ids, inputs.dtype, shape)
    return cos, empty_like(cos)


MAKE_TABLES = Operator("rope_tables", _run, _shapes)


def rope_tables(
    config: ConfigLike | RopeConfig,
    position_ids: Array,
    dtype: DTypeLike = "float32",
    *,
    inv_freq: Array | None = None,
    layer_type: str | None = None,
    layout: str | None = None,
    seq_len: int | None = None,
) -> tuple[Array, Array]:
    """(cos, sin), as the model's rotary embedding returns them, on the positions' device.

    Args:
        config: An HF config, a dict, the path of a config.json or of its folder, or what
            `rope_config` made of one.
        position_ids: [B, T] or [T]; for M-RoPE, [3, B, T].
        dtype: bfloat16, float16 or float32.
        inv_freq: The model's own frequencies. HF makes them with the host's `pow`, so only they
            promise its tables' bits; without them a frequency can be off in its last bits.
        layer_type: Which parameters to take from a config that has several sets.
        layout: Pair i of n fills entries i and i + n ("half"), 2i and 2i + 1 ("adjacent"), or i
            alone ("pair"). The default is the model's own.
        seq_len: The length that dynamic and longrope scale for. The default is the greatest
            position plus one, which on a GPU means waiting for it.
    """
    positions = positions_of(position_ids)
    parameters = read_rope_config(config, layer_type, seq_len, positions, inv_freq, layout)
    cos, sin = dispatch.call(
        MAKE_TABLES, TableInputs(positions, inv_freq, dtype_name(dtype)), parameters
    )
    return cos, sin


def rope_frequencies(
    config: ConfigLike, *, layer_type: str | None = None, seq_len: int | None = None
) -> tuple[NumpyArray, float]:
    """The `inv_freq`, in FP32, and the `attention_scaling` that `rope_tables` uses."""
    return _core.rope_frequencies(read_rope_config(config, layer_type, seq_len))


def positions_of(position_ids: Array | Sequence[object]) -> Array:
    positions = indices(None, position_ids, "position_ids")
    if not is_tensor(positions) and not isinstance(positions, np.ndarray):
        raise TypeError(
            f"position_ids: got {type(positions).__name__}, wanted a torch tensor, a NumPy array "
            "or a list of integers"
        )
    return positions
