"""Seeded inputs for each op, as dicts of NumPy arrays that can be passed on as keywords.

They come from an integer random stream and exactly rounded operations only, so a seed gives the
same bits on every machine. The recorded results in the tests depend on those bits.
`save` and `load` keep one case, generated or captured, in a safetensors file.
"""

import math
import zlib
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from . import _core
from ._base import arrays
from ._base.arrays import Array, DTypeLike, numpy_dtype
from ._evidence.case_file import Case, load, save

__all__ = [
    "Case",
    "causal_conv1d",
    "gated_delta_rule",
    "load",
    "random",
    "rope",
    "save",
    "to_torch",
    "tri_inverse",
]


def random(
    shape: Sequence[int],
    *,
    seed: int = 0,
    stream: str = "",
    dtype: DTypeLike = "float32",
    distribution: str = "bell",
    scale: float = 1.0,
    shift: float = 0.0,
) -> Array:
    """shift + scale * x, where x is "uniform" on [0, 1) or a "bell" of variance 1 within +-3.47.

    Each `stream` name draws other values from the same seed.
    """
    if not isinstance(seed, int | np.integer) or not 0 <= seed < 2**32:
        raise ValueError(f"seed: got {seed!r}, wanted an integer from 0 to 2**32 - 1")
    out = np.empty(shape, numpy_dtype(dtype))
    _core.fill_random(
        out, zlib.crc32(stream.encode()) << 32 | int(seed), distribution, scale, shift
    )
    return out


def to_torch(case: Mapping[str, Any], device: Any = "cpu") -> dict[str, Any]:
    """The case with its arrays as torch tensors. On the CPU they share the arrays' memory."""
    return {
        name: arrays.to_torch(x, device) if isinstance(x, np.ndarray) else x
        for name, x in case.items()
    }


def _require_counts(**counts: Any) -> None:
    """None stands for a default."""
    for name, count in counts.items():
        if count is not None and not (isinstance(count, int | np.integer) and count >= 0):
            raise ValueError(f"{name}: got {count!r}, wanted an integer of 0 or more")


def _narrow(x: Array, dtype: DTypeLike) -> Array:
    """Always through FP32, so that the bits do not depend on how a library narrows a double."""
    wanted = numpy_dtype(dtype)
    return x if wanted == np.float64 else x.astype(np.float32).astype(wanted)


def _keys(
    shape: Sequence[int], similarity: float, seed: int, dtype: DTypeLike, scale: float
) -> Array:
    """[B, T, H, K]; two keys of one head have a cosine near `similarity`."""
    if not 0 <= similarity <= 1:
        raise ValueError(f"similarity: got {similarity!r}, wanted 0 to 1")
    if similarity == 0:
        return random(shape, seed=seed, stream="k", dtype=dtype, scale=scale)
    own = random(shape, seed=seed, stream="k", dtype="float64")
    shared = random((shape[0], 1, *shape[2:]), seed=seed, stream="shared k", dtype="float64")
    return _narrow(
        scale * (math.sqrt(similarity) * shared + math.sqrt(1 - similarity) * own), dtype
    )


def rope(
    *,
    batch: int = 1,
    tokens: int = 128,
    heads: int = 4,
    key_heads: int | None = None,
    head_size: int = 64,
    rotary_size: int | None = None,
    dtype: DTypeLike = "bfloat16",
    table_dtype: DTypeLike = None,
    table_batch: int | None = None,
    angles: str = "halves",
    unsqueeze_dim: int = 1,
    magnitude: float = 1.0,
    seed: int = 0,
) -> dict[str, Any]:
    """q, k, cos, sin and unsqueeze_dim. As in a model, q and k are [B, S, H, D] in memory.

    The angles are random. `angles` is "halves" (HF's duplicated halves), "doubled" (each entry
    twice in a row), "lanes" (another angle in every lane) or "pairs" (half-width tables).
    """
    _require_counts(batch=batch, table_batch=table_batch, tokens=tokens, heads=heads)
    _require_counts(key_heads=key_heads, head_size=head_size, rotary_size=rotary_size)
    if unsqueeze_dim not in (1, 2):
        raise ValueError(f"unsqueeze_dim: got {unsqueeze_dim!r}, wanted 1 or 2")
    width = head_size if rotary_size is None else rotary_size
    lanes = np.arange(width)
    entries = {
        "halves": lanes % max(width // 2, 1),
        "doubled": lanes // 2,
        "lanes": lanes,
        "pairs": lanes[: width // 2],
    }
    if angles not in entries:
        raise ValueError(f"angles: got {angles!r}, wanted one of {', '.join(entries)}")

    case: dict[str, Any] = {}
    for name, count in (("q", heads), ("k", heads if key_heads is None else key_heads)):
        x = random(
            (batch, tokens, count, head_size), seed=seed, stream=name, dtype=dtype, scale=magnitude
        )
        case[name] = x.swapaxes(1, 2) if unsqueeze_dim == 1 else x
    # With t = tan(angle / 2), the cosine and sine need no transcendental function.
    shape = (batch if table_batch is None else table_batch, tokens, width)
    t = random(shape, seed=seed, stream="angle", dtype="float64", scale=1.5).take(
        entries[angles], -1
    )
    for name, numerator in (("cos", 1 - t * t), ("sin", 2 * t)):
        case[name] = _narrow(numerator / (1 + t * t), dtype if table_dtype is None else table_dtype)
    return case | {"unsqueeze_dim": unsqueeze_dim}


def gated_delta_rule(
    *,
    batch: int = 1,
    tokens: int = 128,
    heads: int = 2,
    key_heads: int | None = None,
    key_size: int = 128,
    value_size: int | None = None,
    dtype: DTypeLike = "bfloat16",
    similarity: float = 0.0,
    decay: float = 0.02,
    beta_range: tuple[float, float] = (0.0, 1.0),
    magnitude: float = 1.0,
    with_state: bool = False,
    l2norm: bool = True,
    seed: int = 0,
) -> dict[str, Any]:
    """q, k, v, g, beta, initial_state and use_qk_l2norm_in_kernel. g and the state are FP32.

    Args:
        similarity: The typical cosine between two keys of a head.
        decay: The mean of -g. The default keeps memory across chunks.
        magnitude: The size of v and of the state.
        l2norm: Without it, q and k are drawn with norms near 1.
    """
    _require_counts(batch=batch, tokens=tokens, heads=heads, key_heads=key_heads)
    _require_counts(key_size=key_size, value_size=value_size)
    key_shape = (batch, tokens, heads if key_heads is None else key_heads, key_size)
    value_size = key_size if value_size is None else value_size
    gates = (batch, tokens, heads)
    spread = 1.0 if l2norm else 1 / math.sqrt(key_size)
    low, high = beta_range
    state_shape = (batch, heads, key_size, value_size)
    return {
        "q": random(key_shape, seed=seed, stream="q", dtype=dtype, scale=spread),
        "k": _keys(key_shape, similarity, seed, dtype, spread),
        "v": random((*gates, value_size), seed=seed, stream="v", dtype=dtype, scale=magnitude),
        "g": random(gates, seed=seed, stream="g", distribution="uniform", scale=-2 * decay),
        "beta": random(
            gates,
            seed=seed,
            stream="beta",
            dtype=dtype,
            distribution="uniform",
            scale=high - low,
            shift=low,
        ),
        "initial_state": random(state_shape, seed=seed, stream="state", scale=magnitude / 4)
        if with_state
        else None,
        "use_qk_l2norm_in_kernel": l2norm,
    }


def tri_inverse(
    *,
    count: int = 16,
    size: int = 64,
    dtype: DTypeLike = "float32",
    similarity: float = 0.0,
    beta_range: tuple[float, float] = (0.0, 1.0),
    key_size: int = 16,
    seed: int = 0,
) -> dict[str, Any]:
    """l [count, size, size] as in the rule: beta_i k_i . k_j below the diagonal, with unit k."""
    _require_counts(count=count, size=size, key_size=key_size)
    keys = _keys((count, size, 1, key_size), similarity, seed, "float32", 1.0)[:, :, 0]
    low, high = beta_range
    beta = random(
        (count, size, 1),
        seed=seed,
        stream="beta",
        distribution="uniform",
        scale=high - low,
        shift=low,
    )
    # Summed term by term: a BLAS would add in an order of its own.
    gram = np.zeros((count, size, size), np.float32)
    for lane in np.ascontiguousarray(np.moveaxis(keys, -1, 0)):
        gram += lane[:, :, None] * lane[:, None, :]
    norms = np.sqrt(np.diagonal(gram, axis1=1, axis2=2))
    l = np.tril(gram * (beta / norms[:, :, None]) / norms[:, None, :], -1)
    return {"l": l.astype(numpy_dtype(dtype))}


def causal_conv1d(
    *,
    batch: int = 1,
    tokens: int = 128,
    channels: int = 64,
    width: int = 4,
    dtype: DTypeLike = "bfloat16",
    with_bias: bool = False,
    with_state: bool = False,
    seed: int = 0,
) -> dict[str, Any]:
    """x, weight, bias and, if asked for, state. As in a model, x is [B, T, C] in memory."""
    _require_counts(batch=batch, tokens=tokens, channels=channels, width=width)
    case = {
        "x": random((batch, tokens, channels), seed=seed, stream="x", dtype=dtype).swapaxes(1, 2),
        "weight": random((channels, width), seed=seed, stream="weight", dtype=dtype),
        "bias": random((channels,), seed=seed, stream="bias", dtype=dtype) if with_bias else None,
    }
    if with_state:
        case["state"] = random((batch, channels, width), seed=seed, stream="state", dtype=dtype)
    return case
