"""Real kernels, ready for `check`, each with its declarations.

An adapter converts arrays and names, and does no arithmetic. It imports its library only when it is
checked or called.
"""

from ._ggml import ggml_gated_delta_net, ggml_rope, ggml_solve_tri
from ._mlx import mlx_gated_delta_update, mlx_rope, mlx_tri_inv
from ._onnxruntime import (
    onnxruntime_causal_conv,
    onnxruntime_gated_delta_net,
    onnxruntime_gated_rms_norm,
    onnxruntime_linear_attention,
    onnxruntime_rope,
)
from ._torch import (
    compiled_rope,
    fla_chunk_gated_delta_rule,
    fla_chunk_kda,
    fla_gated_rms_norm,
    fla_recurrent_gated_delta_rule,
    fla_recurrent_kda,
    fla_solve_tril,
    hf_chunk_gated_delta_rule,
    hf_recurrent_gated_delta_rule,
    hf_rope,
    hf_rope_tables,
    hf_tri_inverse,
    liger_rope,
)
from ._vllm import vllm_cpu_decode

__all__ = [
    "compiled_rope",
    "fla_chunk_gated_delta_rule",
    "fla_chunk_kda",
    "fla_gated_rms_norm",
    "fla_recurrent_gated_delta_rule",
    "fla_recurrent_kda",
    "fla_solve_tril",
    "ggml_gated_delta_net",
    "ggml_rope",
    "ggml_solve_tri",
    "hf_chunk_gated_delta_rule",
    "hf_recurrent_gated_delta_rule",
    "hf_rope",
    "hf_rope_tables",
    "hf_tri_inverse",
    "liger_rope",
    "mlx_gated_delta_update",
    "mlx_rope",
    "mlx_tri_inv",
    "onnxruntime_causal_conv",
    "onnxruntime_gated_delta_net",
    "onnxruntime_gated_rms_norm",
    "onnxruntime_linear_attention",
    "onnxruntime_rope",
    "vllm_cpu_decode",
]
