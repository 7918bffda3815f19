"""Kernels on torch tensors: HF eager, torch.compile, Liger and FLA."""

import functools

from lastbit._base import eager
from lastbit._base.arrays import Array, DType, Tensor
from lastbit._base.foreign import Foreign, Function, Keywords
from lastbit._ops.gdn.spec import eager_decode, eager_prefill
from lastbit._ops.inverse.spec import eager_inverse
from lastbit._ops.rope.spec import eager_rope
from lastbit.checker._check import declare

from ._shared import needs

_AUTOTUNING = 1800
"""The seconds that one of FLA's calls may take, since it may compile dozens of kernels."""


@declare("rope", supports=("gradients", "partial_width"))
def hf_rope(q: Array, k: Array, cos: Array, sin: Array, unsqueeze_dim: int = 1) -> Foreign:
    """Qwen3.5's `apply_rotary_pos_emb`."""
    return eager_rope(q, k, cos, sin, unsqueeze_dim)


@functools.cache
def _compiled_rope() -> Function:
    import torch

    compiled: Function = torch.compile(
        eager.function("apply_rotary_pos_emb"), dynamic=True, fullgraph=True
    )
    return compiled


@declare("rope")
def compiled_rope(q: Array, k: Array, cos: Array, sin: Array) -> Foreign:
    """`hf_rope` under `torch.compile`, which compiles it anew for many of the cases."""
    import torch

    # Past its usual limit, torch would stop compiling.
    with torch._dynamo.config.patch(cache_size_limit=256):
        return _compiled_rope()(q, k, cos, sin)


@needs("liger_kernel")
@declare("rope", device="cuda", inplace=True, lacks="strides")
def liger_rope(q: Array, k: Array, cos: Array, sin: Array) -> Foreign:
    """It steps through the tables by their token stride, which for one token may be anything."""
    from liger_kernel.transformers.rope import liger_rotary_pos_emb

    return liger_rotary_pos_emb(q, k, cos, sin)


@declare("rope_tables", lacks=("mrope", "mrope_interleaved", "partial_width"))
def hf_rope_tables(config: Keywords, position_ids: Tensor, dtype: DType) -> Foreign:
    """Llama's rotary embedding, which has one position axis and turns the whole head."""
    from transformers.models.llama import LlamaConfig, modeling_llama

    module = modeling_llama.LlamaRotaryEmbedding(LlamaConfig(**config)).to(position_ids.device)
    return module(position_ids.new_zeros(1, dtype=dtype), position_ids)


@declare("gated_delta_rule")
def hf_chunk_gated_delta_rule(
    q: Array, k: Array, v: Array, g: Array, beta: Array, **options: Foreign
) -> Foreign:
    """`torch_chunk_gated_delta_rule`'s eager body, with key heads expanded as in its layer."""
    return eager_prefill(q, k, v, g, beta, **options)


@declare("gated_delta_rule")
def hf_recurrent_gated_delta_rule(
    q: Array, k: Array, v: Array, g: Array, beta: Array, **options: Foreign
) -> Foreign:
    """Likewise `torch_recurrent_gated_delta_rule`."""
    return eager_decode(q, k, v, g, beta, **options)


@needs("fla")
@declare(
    "gated_delta_rule",
    device="cuda",
    dtypes="bfloat16",
    sizes=128,
    supports=("packing", "scale"),
    timeout=_AUTOTUNING,
)
def fla_chunk_gated_delta_rule(q: Array, k: Array, v: Array, **options: Foreign) -> Foreign:
    """FLA's `chunk_gated_delta_rule`."""
    from fla.ops.gated_delta_rule import chunk_gated_delta_rule

    return chunk_gated_delta_rule(q, k, v, **options)


@needs("fla")
@declare("gated_delta_rule", device="cuda", supports=("packing", "scale"))
def fla_recurrent_gated_delta_rule(q: Array, k: Array, v: Array, **options: Foreign) -> Foreign:
    """FLA's `fused_recurrent_gated_delta_rule`."""
    from fla.ops.gated_delta_rule import fused_recurrent_gated_delta_rule

    return fused_recurrent_gated_delta_rule(q, k, v, **options)


@needs("fla")
@declare(
    "gated_delta_rule",
    device="cuda",
    dtypes="bfloat16",
    sizes=128,
    supports=("channel_gates", "packing", "scale"),
    timeout=_AUTOTUNING,
)
def fla_chunk_kda(q: Array, k: Array, v: Array, **options: Foreign) -> Foreign:
    """FLA's `chunk_kda`, the chunked rule with a gate for each channel."""
    from fla.ops.kda import chunk_kda

    return chunk_kda(q, k, v, **options)


@needs("fla")
@declare(
    "gated_delta_rule",
    device="cuda",
    conventions={"gate": "raw", "state_layout": "vk"},
    supports=("channel_gates", "packing", "scale", "state_pool", "token_states"),
    lacks=("padding", "strides"),
)
def fla_recurrent_kda(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    a: Tensor,
    b: Tensor,
    state_indices: Tensor | None = None,
    accepted_tokens: Tensor | None = None,
    inplace_state: bool = False,
    **options: Foreign,
) -> Foreign:
    """FLA's `fused_recurrent_kda_fwd` as a server calls it. It wants a slot for each token."""
    from fla.ops.kda.fused_recurrent import fused_recurrent_kda_fwd

    if state_indices is not None and accepted_tokens is None:
        state_indices = state_indices[:, None].expand(-1, q.shape[1])
    return fused_recurrent_kda_fwd(
        *(q, k, v, a, b),
        ssm_state_indices=state_indices,
        num_accepted_tokens=accepted_tokens,
        inplace_final_state=inplace_state,
        use_gate_in_kernel=True,
        use_beta_sigmoid_in_kernel=True,
        state_v_first=True,
        **options,
    )


@needs("fla")
@declare("gated_rms_norm", device="cuda", supports=("eps", "gradients"), timeout=_AUTOTUNING)
def fla_gated_rms_norm(x: Array, gate: Array, weight: Array, eps: float) -> Array:
    """FLA's `rms_norm_gated`, which its `FusedRMSNormGated` calls."""
    from fla.modules.norm.fused_norm_gate import rms_norm_gated

    return rms_norm_gated(x, gate, weight, None, eps=eps)


@declare("tri_inverse")
def hf_tri_inverse(l: Array) -> Array:
    """`solve_triangular(I + L, I)`, in FP32 as HF solves."""
    return eager_inverse(l)


@needs("fla")
@declare("tri_inverse", device="cuda", sizes=(64, 32, 16), timeout=_AUTOTUNING)
def fla_solve_tril(l: Array) -> Array:
    """Each matrix is one chunk of a sequence with one head."""
    from fla.ops.utils import solve_tril

    chunks = l.reshape(1, -1, 1, l.shape[-1])
    return solve_tril(chunks, output_dtype=l.dtype).reshape(l.shape)
