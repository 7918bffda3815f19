"""ggml's CPU kernels, with the signatures of llama.cpp b9222."""

import ctypes
import functools
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import NewType

import numpy as np

from lastbit._base.arrays import Array, DTypeLike
from lastbit._base.foreign import Foreign, Keywords
from lastbit._ops.tables.config import read_rope_config
from lastbit.checker._check import declare

from ._shared import Pair, for_each_row, needs, with_unit_diagonal, zero_state

_Tensor = NewType("_Tensor", ctypes.c_void_p)

_TYPES = {"float32": 0, "float16": 1, "int32": 26, "bfloat16": 30}
_ROPE_MODES = {"none": 2, "blocks": 8, "interleaved": 40}  # NEOX, MROPE and IMROPE
_THREADS = 2
_SPARE_BYTES = 2**24
_EPSILON = 1e-6  # Qwen3.5's, which llama.cpp hands to ggml_l2_norm


class _InitParams(ctypes.Structure):
    _fields_ = (
        ("mem_size", ctypes.c_size_t),
        ("mem_buffer", ctypes.c_void_p),
        ("no_alloc", ctypes.c_bool),
    )


@functools.cache
def _library() -> ctypes.CDLL:
    """libggml-cpu, through which the loader finds libggml-base's functions too."""
    name = "libggml-cpu.dylib" if sys.platform == "darwin" else "libggml-cpu.so"
    beside_python = Path(sys.prefix, "lib", name)  # in a conda environment
    path = os.environ.get("LASTBIT_GGML") or (
        str(beside_python) if beside_python.exists() else name
    )
    try:
        return ctypes.CDLL(path)
    except OSError as error:
        raise ImportError(
            f"this needs ggml: set LASTBIT_GGML to the path of {name} ({error})"
        ) from None


def _call(name: str, *arguments: object, returns: Foreign = ctypes.c_void_p) -> Foreign:
    """Calls ggml_`name`. A Python float goes as a C float, and a pointer comes back as one."""
    function = _library()[f"ggml_{name}"]
    function.restype = returns
    result = function(*(ctypes.c_float(x) if isinstance(x, float) else x for x in arguments))
    return ctypes.c_void_p(result) if returns is ctypes.c_void_p else result


def _compute(build: Callable[..., _Tensor], inputs: list[Array], dtype: DTypeLike) -> Array:
    """The flat result of `build(op, *tensors)`, where `op(name, ...)` adds a node to the graph."""
    size = 4 * sum(x.nbytes for x in inputs) + _SPARE_BYTES
    context = _call("init", _InitParams(size, None, False))

    def op(name: str, *arguments: object) -> _Tensor:
        return _Tensor(_call(name, context, *arguments))

    def tensor(x: Array) -> _Tensor:
        lengths = (ctypes.c_int64 * x.ndim)(*reversed(x.shape))
        made = op("new_tensor", _TYPES[x.dtype.name], x.ndim, lengths)
        ctypes.memmove(_call("get_data", made), x.tobytes(), x.nbytes)
        return made

    try:
        result = build(op, *map(tensor, inputs))
        graph = _call("new_graph", context)
        _call("build_forward_expand", graph, result, returns=None)
        if status := _call(
            "graph_compute_with_ctx", context, graph, _THREADS, returns=ctypes.c_int
        ):
            raise RuntimeError(f"ggml's status is {status}")
        length = _call("nbytes", result, returns=ctypes.c_size_t)
        return np.frombuffer(ctypes.string_at(_call("get_data", result), length), dtype)
    finally:
        _call("free", context, returns=None)


@needs(_library)
@declare(
    "gated_delta_rule",
    arrays="numpy",
    dtypes="float32",
    conventions={"state_layout": "vk", "head_mapping": "tiled", "epsilon": "floor 1e-6"},
    supports="grouped_heads",
)
def ggml_gated_delta_net(
    q: Array,
    k: Array,
    v: Array,
    g: Array,
    beta: Array,
    initial_state: Array | None,
    output_final_state: bool,
    use_qk_l2norm_in_kernel: bool,
) -> Pair:
    """`ggml_gated_delta_net`, after `ggml_l2_norm` as in llama.cpp."""
    if k.shape[3] != v.shape[3]:
        raise ValueError("ggml takes only keys and values of one size")
    state = zero_state(k, v, len(v)) if initial_state is None else initial_state

    def build(op: Callable[..., _Tensor], q: _Tensor, k: _Tensor, *others: _Tensor) -> _Tensor:
        if use_qk_l2norm_in_kernel:
            q, k = op("l2_norm", q, _EPSILON), op("l2_norm", k, _EPSILON)
        return op("gated_delta_net", q, k, *others)

    inputs = [q, k, v, g[..., None], beta[..., None], state.reshape(len(v), 1, -1)]
    both = _compute(build, inputs, np.float32)
    return both[: v.size].reshape(v.shape), both[v.size :].reshape(state.shape)


@needs(_library)
@declare(
    "rope_positions",
    arrays="numpy",
    dtypes=("float32", "float16"),
    supports=("partial_width", "shared_positions", "linear", "yarn"),
    lacks=("yarn_mscale", "yarn_attention_factor", "yarn_truncate"),
)
def ggml_rope(q: Array, k: Array, position_ids: Array, config: Keywords) -> Pair:
    """`ggml_rope_ext` or, with three position axes, `ggml_rope_multi`."""
    parsed = read_rope_config(config, positions=position_ids)
    if parsed.rope_type not in ("default", "linear", "yarn"):
        raise NotImplementedError("a caller must work out other frequencies itself")
    mode, original = _ROPE_MODES[parsed.mrope], parsed.original_max_position_embeddings
    ramp = float(parsed.rope_type == "yarn")
    scaling = (parsed.rope_theta, 1 / parsed.factor, ramp, 1, parsed.beta_fast, parsed.beta_slow)
    node = "rope_ext"
    options: list[object] = [mode, original, *map(float, scaling)]
    if parsed.mrope != "none":  # ggml has a fourth axis, for which llama.cpp passes zeros
        position_ids = np.concatenate([position_ids, np.zeros_like(position_ids[:1])])
        node, options = "rope_multi", [(ctypes.c_int * 4)(*parsed.mrope_section), *options]

    def build(op: Callable[..., _Tensor], x: _Tensor, positions: _Tensor) -> _Tensor:
        return op(node, x, positions, None, parsed.width, *options)

    def rotated(x: Array) -> Array:
        by_token = x.swapaxes(1, 2)
        inputs = [by_token.reshape(-1, *by_token.shape[2:]), for_each_row(position_ids, x).ravel()]
        return _compute(build, inputs, x.dtype).reshape(by_token.shape).swapaxes(1, 2)

    return rotated(q), rotated(k)


@needs(_library)
@declare("tri_inverse", arrays="numpy", dtypes="float32")
def ggml_solve_tri(l: Array) -> Array:
    """`ggml_solve_tri` of I + L and I."""
    inputs = [with_unit_diagonal(l), with_unit_diagonal(np.zeros_like(l))]
    flat = _compute(lambda op, a, b: op("solve_tri", a, b, True, True, False), inputs, np.float32)
    return flat.reshape(l.shape)
