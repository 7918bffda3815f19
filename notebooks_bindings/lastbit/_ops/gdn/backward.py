"""The gradients of the chunked rule, with the bits that autograd gives through HF eager."""

from typing import NamedTuple

from lastbit import _core
from lastbit._base.arrays import Array, empty_like, indices
from lastbit._base.profiles import DEFAULT_PROFILE, warn_of_gap
from lastbit._torch import dispatch
from lastbit._torch.operator import Derivative, Operator

from .records import GdnGradients, GdnInputs, GdnOptions

Gradients = tuple[Array, Array, Array, Array, Array, Array | None]


class BackwardInputs(NamedTuple):
    """The fields of `GdnInputs`, and the gradients of the two results."""

    q: Array
    k: Array
    v: Array
    g: Array
    beta: Array
    initial_state: Array | None
    cu_seqlens: Array | None
    state_indices: Array | None
    accepted_tokens: Array | None
    grad_out: Array | None
    grad_final_state: Array | None


def _run(inputs: BackwardInputs, options: GdnOptions) -> Gradients:
    gradients, gap = _core.chunk_gated_delta_rule_backward(inputs, options)
    if gap:
        sizes = f"K={inputs.q.shape[-1]}, V={inputs.v.shape[-1]}"
        warn_of_gap(f"chunk_gated_delta_rule_backward at {sizes}", gap)
    return gradients


def _shapes(inputs: BackwardInputs, _: GdnOptions) -> Gradients:
    def by_rows(x: Array) -> Array:
        return None if x is None else empty_like(x, None, x.shape)

    q, k, v, state = map(by_rows, (inputs.q, inputs.k, inputs.v, inputs.initial_state))
    g, beta = (by_rows(x.swapaxes(1, 2)).swapaxes(1, 2) for x in (inputs.g, inputs.beta))
    return q, k, v, g, beta, state


BACKWARD = Operator("chunk_gated_delta_rule_backward", _run, _shapes)


def _gradients(inputs: BackwardInputs, options: GdnOptions) -> GdnGradients:
    q, k, v, g, beta, state = dispatch.call(BACKWARD, inputs, options)
    return GdnGradients(q, k, v, g, beta, None if inputs.initial_state is None else state)


def _backward(
    grads: tuple[Array | None, ...],
    inputs: GdnInputs,
    options: GdnOptions,
    rule: str,
    with_state: bool,
    in_place: bool,
) -> dict[str, Array | None]:
    grad_out, grad_state = grads
    upstream = BackwardInputs(*inputs, grad_out, grad_state if with_state else None)
    return _gradients(upstream, options)._asdict()


_TO_STATE = ("k", "v", "g", "beta", "initial_state")
DERIVATIVE = Derivative((("q", *_TO_STATE), _TO_STATE), GdnInputs._fields, _backward)


def chunk_gated_delta_rule_backward(
    q: Array,
    k: Array,
    v: Array,
    g: Array,
    beta: Array,
    grad_out: Array | None,
    *,
    grad_final_state: Array | None = None,
    initial_state: Array | None = None,
    use_qk_l2norm_in_kernel: bool = False,
    cu_seqlens: Array | None = None,
    profile: str = DEFAULT_PROFILE,
    scale: float | None = None,
) -> GdnGradients:
    """What autograd gives through `chunk_gated_delta_rule`, without autograd: for NumPy too.

    Args:
        grad_out: The gradient of the output, [B, T, Hv, V], or None for zeros.
        grad_final_state: That of the final state, [N, Hv, K, V], or None for zeros.

    Returns:
        The gradients of q, k, v, g, beta and `initial_state`, by those names. Each has its input's
        shape and dtype, and the last is None without an initial state.
    """
    offsets = indices(q, cu_seqlens, "cu_seqlens")
    inputs = BackwardInputs(
        q, k, v, g, beta, initial_state, offsets, None, None, grad_out, grad_final_state
    )
    return _gradients(inputs, GdnOptions(use_qk_l2norm_in_kernel, scale, profile=profile))
