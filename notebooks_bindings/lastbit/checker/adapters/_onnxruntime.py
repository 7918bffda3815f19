"""ONNX Runtime's CPU kernels, each as a graph of one node. The onnx package builds the graph."""

import functools
from collections.abc import Sequence

import numpy as np

from lastbit._base.arrays import Array
from lastbit._base.foreign import Foreign
from lastbit.checker._check import declare

from ._shared import Pair, needs, zero_state

_CONTRIB = "com.microsoft"
_OPSETS = {"": 23, _CONTRIB: 1}
_IR_VERSION = 11  # the first with those, so that an onnx newer than the runtime does no harm
_needs_runtime = needs("onnx", "onnxruntime")

_Tensors = tuple[tuple[str, int], ...]
"""Names and ONNX's types. An optional input that is left out has no name."""


@functools.lru_cache(maxsize=64)
def _session(
    op: str, inputs: _Tensors, outputs: _Tensors, attributes: tuple[tuple[str, object], ...]
) -> Foreign:
    import onnxruntime
    from onnx import helper

    domain, _, op_type = op.rpartition(".")
    names = [[name for name, _ in tensors] for tensors in (inputs, outputs)]
    types = [
        [helper.make_tensor_value_info(name, dtype, None) for name, dtype in tensors if name]
        for tensors in (inputs, outputs)
    ]
    node = helper.make_node(op_type, *names, domain=domain, **dict(attributes))
    opsets = [helper.make_opsetid(*opset) for opset in _OPSETS.items()]
    graph = helper.make_graph([node], op_type, *types)
    model = helper.make_model(graph, opset_imports=opsets, ir_version=_IR_VERSION)
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4  # a refusal is raised too, and need not be logged
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    return onnxruntime.InferenceSession(
        model.SerializeToString(), options, ["CPUExecutionProvider"]
    )


def _run(
    op: str, inputs: Sequence[Array | None], likes: Sequence[Array], **attributes: object
) -> list[Array]:
    """`likes` has the outputs' shapes and dtypes. Memory is bound, since `run` takes no BF16."""
    from onnx.helper import np_dtype_to_tensor_dtype as onnx_type

    given: list[tuple[str, Array]] = [
        ("" if x is None else f"x{i}", x if x is None else np.ascontiguousarray(x))
        for i, x in enumerate(inputs)
    ]
    outputs = [(f"y{i}", np.empty(x.shape, x.dtype)) for i, x in enumerate(likes)]
    types = [
        tuple((name, onnx_type(x.dtype) if name else 0) for name, x in tensors)
        for tensors in (given, outputs)
    ]
    session = _session(op, *types, tuple(attributes.items()))
    binding = session.io_binding()
    for bind, tensors in ((binding.bind_input, given), (binding.bind_output, outputs)):
        for name, x in tensors:
            if name:
                bind(name, "cpu", 0, onnx_type(x.dtype), x.shape, x.ctypes.data)
    session.run_with_iobinding(binding)
    return [x for _, x in outputs]


@_needs_runtime
@declare("rope", arrays="numpy", dtypes=("float32", "float16"), conventions={"table": "pair"})
def onnxruntime_rope(q: Array, k: Array, cos: Array, sin: Array) -> Pair:
    """The standard RotaryEmbedding."""
    tables = [np.broadcast_to(x, (len(q), *x.shape[1:])) for x in (cos, sin)]
    width = 2 * cos.shape[-1]
    q, k = (
        _run("RotaryEmbedding", [x, *tables], [x], rotary_embedding_dim=width)[0] for x in (q, k)
    )
    return q, k


@_needs_runtime
@declare("gated_rms_norm", arrays="numpy", supports="eps")
def onnxruntime_gated_rms_norm(x: Array, gate: Array, weight: Array, eps: float) -> Array:
    """GatedRMSNorm."""
    return _run(f"{_CONTRIB}.GatedRMSNorm", [x, weight, gate], [x], epsilon=eps)[0]


@_needs_runtime
@declare(
    "causal_conv1d",
    arrays="numpy",
    dtypes="float32",
    conventions={"state_length": "W-1"},
    supports=("bias", "state"),
)
def onnxruntime_causal_conv(
    x: Array, weight: Array, bias: Array | None = None, state: Array | None = None
) -> Array | list[Array]:
    """CausalConvWithState."""
    likes = [x, np.empty((*x.shape[:2], weight.shape[1] - 1), x.dtype)]
    inputs = [x, weight[:, None], bias, state]
    results = _run(f"{_CONTRIB}.CausalConvWithState", inputs, likes, activation="silu")
    return results[0] if state is None else results


@_needs_runtime
@declare("gated_delta_rule", arrays="numpy", dtypes="float32", lacks=("l2norm", "grouped_heads"))
def onnxruntime_linear_attention(
    q: Array,
    k: Array,
    v: Array,
    g: Array,
    beta: Array,
    initial_state: Array | None,
    output_final_state: bool,
    scale: float = 0.0,
) -> Pair:
    """LinearAttention, with its update rule gated_delta."""
    flat = [x.reshape(*x.shape[:2], -1) for x in (q, k, v)]
    likes = [flat[2], zero_state(k, v, len(v)).swapaxes(2, 3)]
    heads = {"q_num_heads": q.shape[2], "kv_num_heads": v.shape[2]}
    inputs = [*flat, initial_state, g, beta]
    out, state = _run(f"{_CONTRIB}.LinearAttention", inputs, likes, scale=scale, **heads)
    return out.reshape(v.shape), state


@_needs_runtime
@declare(
    "gated_delta_rule",
    arrays="numpy",
    conventions={"state_layout": "vk", "epsilon": "root 1e-12"},
    supports=("grouped_heads", "packing", "scale"),
)
def onnxruntime_gated_delta_net(
    q: Array,
    k: Array,
    v: Array,
    g: Array,
    beta: Array,
    initial_state: Array | None,
    output_final_state: bool,
    use_qk_l2norm_in_kernel: bool,
    cu_seqlens: Array | None = None,
    scale: float = 0.0,
) -> Pair:
    """GatedDeltaNet, which wants beta in g's dtype."""
    if initial_state is None:
        initial_state = zero_state(k, v, len(v) if cu_seqlens is None else len(cu_seqlens) - 1)
    offsets = None if cu_seqlens is None else cu_seqlens.astype(np.int32)
    flat = [x.reshape(-1, *x.shape[2:]) for x in (q, k, v, g, beta.astype(g.dtype))]
    out, state = _run(
        f"{_CONTRIB}.GatedDeltaNet",
        [*flat[:3], offsets, *flat[3:], initial_state],
        [flat[2], initial_state],
        qk_l2_norm=int(use_qk_l2norm_in_kernel),
        scale=scale,
    )
    return out.reshape(v.shape), state
