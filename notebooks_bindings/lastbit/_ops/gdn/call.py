"""The gated delta rule with eager's bits."""

from lastbit import _core
from lastbit._base.arrays import Array, DTypeLike, dtype_name, empty_like, indices
from lastbit._base.profiles import DEFAULT_PROFILE, FLA_PROFILE, warn_of_gap, warnings_raise
from lastbit._torch import dispatch
from lastbit._torch.operator import Operator
from lastbit._torch.state import refuse_gradients, tracked

from .backward import DERIVATIVE
from .records import GdnInputs as GdnInputs
from .records import GdnOptions as GdnOptions

_RULES = {
    "chunk_gated_delta_rule": "chunked",
    "recurrent_gated_delta_rule": "recurrent",
    "gated_delta_rule": None,
}


def _warn(rule: str, inputs: GdnInputs, gap: str) -> None:
    warn_of_gap(f"{rule} at K={inputs.q.shape[-1]}, V={inputs.v.shape[-1]}", gap)


def _run(
    inputs: GdnInputs, options: GdnOptions, rule: str, with_state: bool, in_place: bool
) -> tuple[Array, Array | None]:
    if in_place and warnings_raise():
        _warn(rule, inputs, _core.gdn_parity_gap(_RULES[rule], inputs, options))
    out, state, gap = getattr(_core, rule)(inputs, options, with_state, in_place)
    if gap:
        _warn(rule, inputs, gap)
    return out, None if in_place else state


def results_like(inputs: GdnInputs, with_state: bool) -> tuple[Array, Array | None]:
    q, v, offsets = inputs.q, inputs.v, inputs.cu_seqlens
    sequences = q.shape[0] if offsets is None else offsets.shape[0] - 1
    state_shape = (sequences, v.shape[-2], q.shape[-1], v.shape[-1])
    out = empty_like(q, None, v.shape)
    return out, empty_like(q, "float32", state_shape) if with_state else None


RULE = Operator(
    "gated_delta_rule",
    _run,
    lambda inputs, _, rule, with_state, in_place: results_like(inputs, with_state),
    derivative=DERIVATIVE,
)
RULE_IN_PLACE = Operator(
    "gated_delta_rule_", _run, lambda inputs, *_: results_like(inputs, False), ("initial_state",)
)


def _has_gradients(rule: str, inputs: GdnInputs, options: GdnOptions) -> bool:
    """The gradients are the chunked rule's. They are not eager's for its recurrent rule, so that
    takes them only in the profile which follows no eager."""
    if options.profile == FLA_PROFILE or getattr(inputs.g, "ndim", None) == 4:
        return False
    if rule == "chunk_gated_delta_rule" or options.profile == "invariant-1":
        return True
    if rule == "recurrent_gated_delta_rule":
        return False
    return inputs.initial_state is None or (inputs.cu_seqlens is None and inputs.q.shape[1] > 1)


def _call(
    rule: str, inputs: GdnInputs, options: GdnOptions, with_state: bool, in_place: bool
) -> tuple[Array, Array]:
    if inputs.cu_seqlens is not None or inputs.state_indices is not None:
        offsets = indices(inputs.q, inputs.cu_seqlens, "cu_seqlens")
        slots = indices(inputs.q, inputs.state_indices, "state_indices")
        accepted = indices(inputs.q, inputs.accepted_tokens, "accepted_tokens")
        inputs = GdnInputs(
            inputs.q,
            inputs.k,
            inputs.v,
            inputs.g,
            inputs.beta,
            inputs.initial_state,
            offsets,
            slots,
            accepted,
        )
    if not in_place:
        if tracked(inputs) and not _has_gradients(rule, inputs, options):
            q, k, v, g, beta, initial, _, _, _ = inputs
            refuse_gradients(q=q, k=k, v=v, g=g, beta=beta, initial_state=initial)
        out, state = dispatch.call(RULE, inputs, options, rule, with_state, in_place)
        return out, state if with_state else None
    if inputs.initial_state is None:
        raise TypeError("initial_state: got None, wanted an array with inplace_state=True")
    out, _ = dispatch.call(RULE_IN_PLACE, inputs, options, rule, with_state, in_place)
    return out, inputs.initial_state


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
    state_layout: str = "kv",
    state_dtype: DTypeLike = "float32",
    padding_slot: int = -1,
) -> tuple[Array, Array]:
    """The chunked rule, with the bits of HF's `torch_chunk_gated_delta_rule` and its gradients.

    Args:
        q, k: [B, T, Hk, K]. Value head h uses key head h // (Hv // Hk).
        v: [B, T, Hv, V].
        g: The log of the decay: [B, T, Hv], or [B, T, Hv, K] for a gate on each channel. That has
            the bits of HF's `kimi_linear`, and is prefilled only on the CPU.
        beta: The step size, [B, T, Hv].
        chunk_size: 16, 32 and 64 are followed; any other is computed in chunks of 64.
        initial_state: [N, Hv, K, V], where N counts the sequences.
        output_final_state: Return the final state too.
        use_qk_l2norm_in_kernel: First divide q and k by sqrt(sum of squares + 1e-6).
        cu_seqlens: N + 1 offsets that rise from 0 to T, with B = 1. Each sequence gets the bits
            that it would get alone.
        profile: "hf-5.17-hopper", "hf-4.57-hopper" (CPU only), "invariant-1", or
            "fla-0.6-hopper", which has no gradients.
        scale: The factor on q; K ** -0.5 by default.
        state_indices: Each sequence's slot in `initial_state`, which is then a pool and needs
            `inplace_state`. A negative index is padding: no slot is touched, and its output is 0.
        inplace_state: Write the final state into `initial_state`, which must be of `state_dtype`.
            Such a call has no gradients.
        state_layout: "vk" for a pool of [slots, Hv, V, K]. It changes no bit.
        state_dtype: The pool's dtype. A state is rounded to it when it is stored.
        padding_slot: One more index that marks padding, such as vLLM's 0.

    Returns:
        The output [B, T, Hv, V] in q's dtype, and the FP32 final state or None.
    """
    inputs = GdnInputs(q, k, v, g, beta, initial_state, cu_seqlens, state_indices)
    options = GdnOptions(
        use_qk_l2norm_in_kernel,
        scale,
        chunk_size,
        profile,
        state_layout,
        dtype_name(state_dtype, "state_dtype"),
        padding_slot,
    )
    return _call("chunk_gated_delta_rule", inputs, options, output_final_state, inplace_state)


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
    state_layout: str = "kv",
    state_dtype: DTypeLike = "float32",
    padding_slot: int = -1,
    accepted_tokens: Array | None = None,
) -> tuple[Array, Array]:
    """The recurrent rule, with the bits of HF's `torch_recurrent_gated_delta_rule`.

    The arguments and results are those of `chunk_gated_delta_rule`. It has gradients only in the
    profile "invariant-1", where they are that function's.

    For speculative decoding, `state_indices` is [N, T], and the state after token t of sequence n
    goes to slot [n, t]. The sequence starts from slot [n, accepted_tokens[n] - 1], or from [n, 0]
    without `accepted_tokens`. Each token gets the bits of a call of its own.
    """
    inputs = GdnInputs(q, k, v, g, beta, initial_state, cu_seqlens, state_indices, accepted_tokens)
    options = GdnOptions(
        use_qk_l2norm_in_kernel,
        scale,
        64,
        profile,
        state_layout,
        dtype_name(state_dtype, "state_dtype"),
        padding_slot,
    )
    return _call("recurrent_gated_delta_rule", inputs, options, output_final_state, inplace_state)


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
    state_layout: str = "kv",
    state_dtype: DTypeLike = "float32",
    padding_slot: int = -1,
    accepted_tokens: Array | None = None,
) -> tuple[Array, Array]:
    """As in HF: the recurrent rule for a single token with a state, and otherwise the chunked one.

    It chooses for each sequence. The arguments are those of `recurrent_gated_delta_rule`.

    It also takes a server's inputs with one axis less, and then returns the output so. They are
    [B, H, D], one token for each sequence, if there is no `cu_seqlens` and a state (or a state
    index) for each of the B. Otherwise they are [tokens, H, D].
    """
    added: int | None = None
    if getattr(q, "ndim", None) == 3:
        per_sequence = initial_state if state_indices is None else state_indices
        decoding = cu_seqlens is None and per_sequence is not None and len(per_sequence) == len(q)
        added = 1 if decoding else 0
        g_axes = 3 if getattr(g, "ndim", None) == 3 else 2
        for name, x, ndim in (("k", k, 3), ("v", v, 3), ("g", g, g_axes), ("beta", beta, 2)):
            if getattr(x, "ndim", None) != ndim:
                got = f"shape {list(x.shape)}" if hasattr(x, "shape") else type(x).__name__
                raise ValueError(f"{name}: got {got}, wanted {ndim} axes beside a q of 3")
        q, k, v, g, beta = [x[:, None] if decoding else x[None] for x in (q, k, v, g, beta)]
    inputs = GdnInputs(q, k, v, g, beta, initial_state, cu_seqlens, state_indices, accepted_tokens)
    options = GdnOptions(
        use_qk_l2norm_in_kernel,
        scale,
        64,
        profile,
        state_layout,
        dtype_name(state_dtype, "state_dtype"),
        padding_slot,
    )
    out, state = _call("gated_delta_rule", inputs, options, output_final_state, inplace_state)
    return (out if added is None else out.squeeze(added)), state
