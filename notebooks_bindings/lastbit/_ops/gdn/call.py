"""The gated delta rule with eager's bits."""

from typing import Any

from lastbit import _core
from lastbit._base.arrays import Array, indices
from lastbit._base.profiles import DEFAULT_PROFILE, warn_once
from lastbit._torch import gradients

_NAMES = ("q", "k", "v", "g", "beta", "initial_state")


def launch(
    rule: str,
    inputs: tuple[Array, ...],
    options: tuple[Any, ...],
    output_final_state: bool,
    inplace_state: bool,
) -> tuple[Array, Array]:
    out, state, gap = getattr(_core, rule)(inputs, options, output_final_state, inplace_state)
    if inplace_state:
        gradients.mark_written(state)
    if gap:
        warn_once(f"{rule} at K={inputs[0].shape[-1]}, V={out.shape[-1]}", gap, stacklevel=4)
    return out, state


def _run(
    rule: str,
    arrays: tuple[Array, ...],
    cu_seqlens: Array,
    state_indices: Array,
    options: tuple[Any, ...],
    output_final_state: bool,
    inplace_state: bool,
) -> tuple[Array, Array]:
    gradients.refuse(rule, _NAMES, arrays)
    q = arrays[0]
    if gradients.compiling(q):
        from lastbit._torch import library as _torch_ops

        inputs = (*arrays, cu_seqlens, state_indices)
        return _torch_ops.gated_delta_rule(rule, inputs, options, output_final_state, inplace_state)
    if cu_seqlens is not None:
        cu_seqlens = indices(q, cu_seqlens, "cu_seqlens")
    if state_indices is not None:
        state_indices = indices(q, state_indices, "state_indices")
    inputs = (*arrays, cu_seqlens, state_indices)
    return launch(rule, inputs, options, output_final_state, inplace_state)


def chunk_gated_delta_rule(
    q: Array,
    k: Array,
    v: Array,
    g: Array,
    beta: Array,
    chunk_size: int = 64,
    initial_state: Array | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    *,
    cu_seqlens: Array | None = None,
    profile: str = DEFAULT_PROFILE,
    scale: float | None = None,
    state_indices: Array | None = None,
    inplace_state: bool = False,
) -> tuple[Array, Array]:
    """Prefill, with the bits of HF's `torch_chunk_gated_delta_rule`.

    Args:
        q, k: [B, T, Hk, K]. Value head h uses key head h // (Hv // Hk).
        v: [B, T, Hv, V].
        g, beta: [B, T, Hv]; g is the log of the decay.
        chunk_size: 16, 32 and 64 are followed; any other is computed in chunks of 64.
        initial_state: [N, Hv, K, V], where N counts the sequences.
        cu_seqlens: N + 1 offsets that rise from 0 to T, with B = 1. Each sequence gets the bits
            that it would get alone.
        profile: "hf-5.17-hopper", "hf-4.57-hopper" (CPU only) or "invariant-1".
        scale: The factor on q; K ** -0.5 by default.
        state_indices: Each sequence's slot in `initial_state`, which is then a pool and needs
            `inplace_state`. A negative index is padding: no slot is touched, and its output is 0.
        inplace_state: Write the final state into `initial_state`, which must be FP32.

    Returns:
        The output [B, T, Hv, V] in q's dtype, and the FP32 final state or None.
    """
    return _run(
        "chunk_gated_delta_rule",
        (q, k, v, g, beta, initial_state),
        cu_seqlens,
        state_indices,
        (use_qk_l2norm_in_kernel, scale, chunk_size, profile),
        output_final_state,
        inplace_state,
    )


def recurrent_gated_delta_rule(
    q: Array,
    k: Array,
    v: Array,
    g: Array,
    beta: Array,
    initial_state: Array | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    *,
    cu_seqlens: Array | None = None,
    profile: str = DEFAULT_PROFILE,
    scale: float | None = None,
    state_indices: Array | None = None,
    inplace_state: bool = False,
) -> tuple[Array, Array]:
    """Decode, with the bits of HF's `torch_recurrent_gated_delta_rule`.

    The arguments and results are those of `chunk_gated_delta_rule`.
    """
    return _run(
        "recurrent_gated_delta_rule",
        (q, k, v, g, beta, initial_state),
        cu_seqlens,
        state_indices,
        (use_qk_l2norm_in_kernel, scale, 64, profile),
        output_final_state,
        inplace_state,
    )


def gated_delta_rule(
    q: Array,
    k: Array,
    v: Array,
    g: Array,
    beta: Array,
    initial_state: Array | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    *,
    cu_seqlens: Array | None = None,
    profile: str = DEFAULT_PROFILE,
    scale: float | None = None,
    state_indices: Array | None = None,
    inplace_state: bool = False,
) -> tuple[Array, Array]:
    """Decode for each sequence that is one token with a state, and otherwise prefill, as in HF.

    It also takes a server's inputs with one axis less, and then returns the output so. They are
    [B, H, D], one token for each sequence, if there is no `cu_seqlens` and a state (or a state
    index) for each of the B. Otherwise they are [tokens, H, D].
    """
    arrays = (q, k, v, g, beta)
    added: int | None = None
    if getattr(q, "ndim", None) == 3:
        per_sequence = initial_state if state_indices is None else state_indices
        decoding = cu_seqlens is None and per_sequence is not None and len(per_sequence) == len(q)
        added = 1 if decoding else 0
        for name, x, ndim in zip(_NAMES, arrays, (3, 3, 3, 2, 2), strict=False):
            if getattr(x, "ndim", None) != ndim:
                got = f"shape {list(x.shape)}" if hasattr(x, "shape") else type(x).__name__
                raise ValueError(f"{name}: got {got}, wanted {ndim} axes beside a q of 3")
        arrays = tuple(x[:, None] if decoding else x[None] for x in arrays)
    out, state = _run(
        "gated_delta_rule",
        (*arrays, initial_state),
        cu_seqlens,
        state_indices,
        (use_qk_l2norm_in_kernel, scale, 64, profile),
        output_final_state,
        inplace_state,
    )
    return (out if added is None else out.squeeze(added)), state
