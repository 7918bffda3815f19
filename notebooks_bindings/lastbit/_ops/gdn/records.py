"""The gated delta rule's arguments and gradients, as records."""

from typing import NamedTuple

from lastbit._base.arrays import Array
from lastbit._base.profiles import DEFAULT_PROFILE


class GdnInputs(NamedTuple):
    q: Array
    k: Array
    v: Array
    g: Array
    beta: Array
    initial_state: Array | None = None
    cu_seqlens: Array | None = None
    state_indices: Array | None = None
    accepted_tokens: Array | None = None


class GdnOptions(NamedTuple):
    use_qk_l2norm_in_kernel: bool = False
    scale: float | None = None
    chunk_size: int = 64
    profile: str = DEFAULT_PROFILE
    state_layout: str = "kv"
    state_dtype: str = "float32"
    padding_slot: int = -1


class GdnGradients(NamedTuple):
    """The gradient of each input of the gated delta rule, in that input's shape."""

    q: Array
    k: Array
    v: Array
    g: Array
    beta: Array
    initial_state: Array
