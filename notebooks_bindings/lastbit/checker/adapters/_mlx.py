"""MLX's kernels, on its default device."""

import numpy as np

from lastbit._base.arrays import Array
from lastbit._base.foreign import Foreign, Keywords
from lastbit._ops.tables.config import read_rope_config
from lastbit.checker._check import declare

from ._shared import Pair, for_each_row, needs, with_unit_diagonal

_needs_mlx = needs("mlx.core")


def _array(x: Array | None) -> Foreign:
    """The same bits. MLX cannot see NumPy's BF16, but can reinterpret integers."""
    import mlx.core as mx

    if x is None:
        return None
    bits = mx.array(np.ascontiguousarray(x).view(f"u{x.itemsize}"))
    return bits.view(getattr(mx, x.dtype.name))


@_needs_mlx
@declare(
    "gated_delta_rule",
    arrays="numpy",
    conventions={"gate": "multiplier", "scale": 1, "state_layout": "vk"},
    supports="grouped_heads",
    lacks="l2norm",
)
def mlx_gated_delta_update(
    q: Array,
    k: Array,
    v: Array,
    g: Array,
    beta: Array,
    initial_state: Array | None,
    output_final_state: bool,
) -> Pair:
    """`mx.fast.gated_delta_update`."""
    import mlx.core as mx

    out, state = mx.fast.gated_delta_update(*map(_array, (q, k, v, g, beta, initial_state)))
    return out, state


@_needs_mlx
@declare("rope_positions", arrays="numpy", supports=("partial_width", "shared_positions"))
def mlx_rope(q: Array, k: Array, position_ids: Array, config: Keywords) -> Pair:
    """`mx.fast.rope`. It takes one offset for each row, so each token is made a row."""
    import mlx.core as mx

    parsed = read_rope_config(config, positions=position_ids)
    if (parsed.rope_type, parsed.mrope) != ("default", "none"):
        raise NotImplementedError("a caller must work out other frequencies itself")
    offsets = _array(for_each_row(position_ids, q).ravel())
    options = {"traditional": False, "base": parsed.rope_theta, "scale": 1.0, "offset": offsets}

    def rotated(x: Array) -> Foreign:
        rows, heads, tokens, size = x.shape
        by_token = _array(x.swapaxes(1, 2).reshape(-1, heads, 1, size))
        result = mx.fast.rope(by_token, parsed.width, **options)
        return result.reshape(rows, tokens, heads, size).swapaxes(1, 2)

    return rotated(q), rotated(k)


@_needs_mlx
@declare("tri_inverse", arrays="numpy", dtypes="float32")
def mlx_tri_inv(l: Array) -> Array:
    """`mx.linalg.tri_inv`, which runs only on the CPU."""
    import mlx.core as mx

    return mx.linalg.tri_inv(_array(with_unit_diagonal(l)), stream=mx.cpu)
