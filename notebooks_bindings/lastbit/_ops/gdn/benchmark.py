"""The rule's rows in the benchmark, and the peers that are timed beside it."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial

from lastbit._base.arrays import Tensor
from lastbit._base.profiles import FLA_PROFILE
from lastbit._base.timing import Call
from lastbit._ops.spec import Benchmark, Contenders, Keywords, copying, peer

from . import call, oracle


def _flashinfer(inputs: Keywords) -> Call:
    """FlashInfer takes packed tokens and FP32 gates, and returns the state as [V, K]."""
    rule = peer("flashinfer.gdn_prefill", "chunk_gated_delta_rule")
    batch, tokens = inputs["q"].shape[:2]
    q, k, v, g, beta = (inputs[name].flatten(0, 1) for name in ("q", "k", "v", "g", "beta"))
    offsets = peer("torch", "arange")(batch + 1, device=q.device) * tokens
    prepared = partial(
        rule,
        *(q, k, v, g.exp(), beta.float()),
        cu_seqlens=inputs.get("cu_seqlens", offsets),
        output_final_state=True,
        use_qk_l2norm_in_kernel=inputs["use_qk_l2norm_in_kernel"],
    )

    def run() -> tuple[Tensor, Tensor]:
        out, state = prepared()
        return out.unflatten(0, (batch, tokens)), state.mT

    return run


def prefill_peers(inputs: Keywords) -> Contenders:
    def rule_of(module: str) -> Call:
        return partial(peer(module, "chunk_gated_delta_rule"), **inputs)

    return {
        "FLA": partial(rule_of, "fla.ops.gated_delta_rule"),
        "FlashQLA": partial(rule_of, "flash_qla"),
        "FlashInfer": partial(_flashinfer, inputs),
    }


def decode_peers(inputs: Keywords) -> Contenders:
    per_channel = inputs["g"].ndim == 4
    rule = "kda" if per_channel else "gated_delta_rule"
    return {
        "FLA": lambda: partial(peer(f"fla.ops.{rule}", f"fused_recurrent_{rule}"), **inputs),
        "copy": partial(copying, inputs["initial_state"]),
    }


def _token_loop(q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor) -> tuple[Tensor, Tensor]:
    """The reference that people write for themselves: the definition, in torch, in FP64."""
    einsum = peer("torch", "einsum")
    q, k, v, g, beta = (x.double().transpose(0, 1) for x in (q, k, v, g, beta))
    q, k = (x * (x.square().sum(-1, keepdim=True) + 1e-6).rsqrt() for x in (q, k))
    state = v.new_zeros(*k.shape[1:], v.shape[-1])
    outputs = []
    for t in range(len(q)):
        state = state * g[t].exp()[..., None, None]
        delta = (v[t] - einsum("bhk,bhkv->bhv", k[t], state)) * beta[t][..., None]
        state = state + k[t][..., None] * delta[..., None, :]
        outputs.append(einsum("bhk,bhkv->bhv", q[t], state) * q.shape[-1] ** -0.5)
    return peer("torch", "stack")(outputs, 1), state


def _oracles(inputs: Keywords) -> Contenders:
    arrays = [inputs[name] for name in ("q", "k", "v", "g", "beta")]
    return {
        "lastbit": lambda: partial(oracle.gated_delta_rule, **inputs, progress=False),
        "torch FP64 loop": lambda: partial(_token_loop, *arrays),
    }


def _with_flas_bits(inputs: Keywords, sequences: int = 1) -> Contenders:
    """The profile that follows FLA, beside FLA. Packed sequences grow evenly in length."""
    tokens = inputs["q"].shape[1]
    if sequences > 1:
        offsets = [tokens * n**2 // sequences**2 for n in range(sequences + 1)]
        inputs = inputs | {"cu_seqlens": peer("torch", "tensor")(offsets, device="cuda")}
    rule: Callable[..., object]
    if tokens == 1:
        rule, peers = call.recurrent_gated_delta_rule, decode_peers(inputs)
    else:
        rule, peers = call.chunk_gated_delta_rule, prefill_peers(inputs)
    return {"lastbit": lambda: partial(rule, **inputs, profile=FLA_PROFILE), **peers}


def _and_with_flas_bits(rows: Iterable[Benchmark]) -> Iterator[Benchmark]:
    for row in rows:
        yield row
        yield row._replace(name=f"FLA's bits, {row.name}", contenders=_with_flas_bits)


def _prefill(batch: int, tokens: int, heads: int = 32) -> Benchmark:
    case = {"batch": batch, "tokens": tokens, "heads": heads}
    return Benchmark(f"prefill, B{batch} T{tokens}, {heads} heads", case)


def decode_case(batch: int, tokens: int = 1) -> Keywords:
    return {"batch": batch, "tokens": tokens, "heads": 32, "with_state": True}


_ON_CPU = {"tokens": 2048, "heads": 16}
PREFILL_ROWS = [
    *_and_with_flas_bits([_prefill(1, 8192), _prefill(8, 2048)]),
    *_and_with_flas_bits(_prefill(1, 8192, heads) for heads in (16, 48, 64)),
    *_and_with_flas_bits(_prefill(1, tokens) for tokens in (128, 512, 81920)),
    Benchmark(
        "FLA's bits, prefill, T16384 in 64 sequences, 32 heads",
        {"tokens": 16384, "heads": 32},
        contenders=partial(_with_flas_bits, sequences=64),
    ),
    Benchmark("cpu prefill twin, B1 T2048, 16 heads", _ON_CPU, "cpu"),
    Benchmark("cpu oracle, B1 T2048, 16 heads", _ON_CPU, "cpu", contenders=_oracles),
]
DECODE_ROWS = [
    *_and_with_flas_bits(
        Benchmark(f"decode, B{batch}, 32 heads", decode_case(batch)) for batch in (1, 8, 64, 256)
    ),
    Benchmark("decode call, B1, 32 heads", decode_case(1), host_bound=True),
    Benchmark("recurrent, B1 T8192, 32 heads", decode_case(1, 8192)),
    Benchmark("recurrent, B8 T2048, 32 heads", decode_case(8, 2048)),
]
CHANNEL_ROWS = [Benchmark("channel gates, decode, B64", decode_case(64) | {"channel_gates": True})]
