"""Seeded inputs for the decode step."""

from functools import partial

from lastbit._base.arrays import DTypeLike
from lastbit._base.foreign import Keywords
from lastbit._base.host import in_default_environment
from lastbit._ops.draws import random, require_counts
from lastbit._ops.gates.cases import gdn_gates


@in_default_environment
def gdn_decode_step(
    *,
    batch: int = 1,
    heads: int = 4,
    key_heads: int | None = None,
    head_size: int = 128,
    width: int = 4,
    dtype: DTypeLike = "bfloat16",
    with_bias: bool = False,
    channel_gates: bool = False,
    seed: int = 0,
) -> Keywords:
    """The arrays of a step, with a slot for each row. The rule's state is FP32.

    Args:
        head_size: K and V.
        width: The convolution's taps, and the inputs that its state keeps.
        channel_gates: Give a a last axis of K.
    """
    require_counts(batch=batch, heads=heads, key_heads=key_heads, head_size=head_size, width=width)
    draw = partial(random, seed=seed, dtype=dtype)
    channels = (2 * (heads if key_heads is None else key_heads) + heads) * head_size
    gates = gdn_gates(
        batch=batch,
        tokens=1,
        heads=heads,
        channels=head_size if channel_gates else None,
        dtype=dtype,
        seed=seed,
    )
    state_shape = (batch, heads, head_size, head_size)
    return {
        "x": draw((batch, channels), stream="x"),
        "a": gates["a"][:, 0],
        "b": gates["b"][:, 0],
        "z": draw((batch, heads, head_size), stream="z"),
        "conv_state": draw((batch, channels, width), stream="conv_state"),
        "state": random(state_shape, seed=seed, stream="state", scale=0.25),
        "conv_weight": draw((channels, width), stream="conv_weight", scale=0.5),
        "A_log": gates["A_log"],
        "dt_bias": gates["dt_bias"],
        "norm_weight": draw((head_size,), stream="norm_weight", scale=0.25, shift=1),
        "conv_bias": draw((channels,), stream="conv_bias") if with_bias else None,
    }
