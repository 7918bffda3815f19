"""The twin of the gated delta rule under other precisions and methods."""

from typing import NamedTuple

from lastbit import _core
from lastbit._base.arrays import Array, DTypeLike, dtype_name, indices, on_device_of
from lastbit._base.foreign import Foreign
from lastbit._base.profiles import DEFAULT_PROFILE
from lastbit._ops.evaluation import on_cpu

from .records import GdnInputs, GdnOptions


class Precisions(NamedTuple):
    state: str
    operands: str
    accumulate: str
    inverse: str
    inverse_method: str
    product: str
    flush_subnormals: bool


def _simulate(
    inputs: GdnInputs,
    with_state: bool,
    with_stages: bool,
    *,
    rule: str = "chunked",
    chunk_size: int = 64,
    state: str = "float32",
    operands: str = "float32",
    accumulate: str = "float32",
    inverse: str = "float32",
    inverse_method: str = "solve",
    product: str = "fma_chain",
    flush_subnormals: bool = False,
    initial_state: Array | None = None,
    use_qk_l2norm_in_kernel: bool = False,
    cu_seqlens: Array | None = None,
    scale: float | None = None,
    profile: str = DEFAULT_PROFILE,
    dtype: DTypeLike = None,
) -> tuple[Array, Array, dict[str, Array]]:
    offsets = indices(None, cu_seqlens, "cu_seqlens")
    return _core.simulate_gated_delta_rule(
        rule,
        on_cpu(inputs._replace(initial_state=initial_state, cu_seqlens=offsets)),
        GdnOptions(use_qk_l2norm_in_kernel, scale, chunk_size, profile),
        Precisions(state, operands, accumulate, inverse, inverse_method, product, flush_subnormals),
        None if dtype is None else dtype_name(dtype),
        with_state,
        with_stages,
    )


def gated_delta_rule(
    q: Array,
    k: Array,
    v: Array,
    g: Array,
    beta: Array,
    *,
    output_final_state: bool = False,
    **plan: Foreign,
) -> tuple[Array, Array]:
    """(out, final state or None) under a plan. With no plan keyword, they are the twin's bits.

    Keyword Args:
        rule: "chunked" or "recurrent". The recurrent rule has no matrix products, so of the
            precisions it takes the state's alone.
        chunk_size: Any size up to 256.
        state: The precision of the state after each chunk or token.
        operands: That of both operands of every matrix product, the inverse method's too.
        accumulate: That of a product's running sum, after each term.
        inverse: That of every matrix that the inverse method reads or stores.
        inverse_method: How U and W are found.
        product: "fma_chain", or "tensor_core" for the sums of Hopper's tensor core in every matrix
            product. That needs narrow `operands`.
        flush_subnormals: Lets the chunked rule take any result below 2^-126 as zero. Under fast
            decay that is up to ten times as quick on x86, and the bits are no longer promised.
        dtype: The output's; q's by default.
        initial_state, use_qk_l2norm_in_kernel, cu_seqlens, scale, profile: As in the twin.
    """
    out, state, _ = _simulate(GdnInputs(q, k, v, g, beta), bool(output_final_state), False, **plan)
    return on_device_of(q, out), on_device_of(q, state) if output_final_state else None


def gated_delta_rule_stages(
    q: Array, k: Array, v: Array, g: Array, beta: Array, **plan: Foreign
) -> dict[str, Array]:
    """The chunked rule's FP32 intermediates under a plan, in the order in which they are found.

    Each is [n, Hv, ...], where n counts the chunks of all sequences in order. With C tokens in a
    chunk, and the last chunk of a sequence padded with zero tokens:

        q, k    [C, K]  normalised, and q scaled
        gamma   [C]     the running sum of g
        l       [C, C]  the strictly lower part of (beta k) k^T exp(gamma_i - gamma_j)
        scores  [C, C]  the lower part of q k^T exp(gamma_i - gamma_j)
        u       [C, V]  (I + l)^-1 beta v
        w       [C, K]  (I + l)^-1 beta k exp(gamma)
        delta   [C, V]  u - w S
        state   [K, V]  S after the chunk
    """
    _, _, stages = _simulate(GdnInputs(q, k, v, g, beta), False, True, **plan)
    return {name: on_device_of(q, x) for name, x in stages.items()}
