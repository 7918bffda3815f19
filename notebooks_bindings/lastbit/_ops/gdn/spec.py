"""The gated delta rule's spec."""

from collections.abc import Iterator
from functools import partial
from random import Random

from lastbit._base import eager
from lastbit._base.arrays import Array, Tensor, on_device_of, to_cpu
from lastbit._base.foreign import Foreign, Keywords
from lastbit._ops.spec import (
    DTYPES,
    Headline,
    Mode,
    Recorded,
    Spec,
    peer,
)

from . import benchmark, call, cases, oracle

_KIMI_NAMES = {
    "torch_chunk_gated_delta_rule": "chunk_kimi_delta_attention",
    "torch_recurrent_gated_delta_rule": "recurrent_kimi_delta_attention",
}


def _eager(
    name: str, q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, **options: Foreign
) -> Foreign:
    if (group := v.shape[2] // k.shape[2]) > 1:  # HF's layer expands the key heads for the rule
        q, k = (x.repeat_interleave(group, dim=2) for x in (q, k))
    options = {"initial_state": None, "output_final_state": False} | options
    if g.ndim == 4:
        kimi = peer("transformers.models.kimi_linear.modeling_kimi_linear", _KIMI_NAMES[name])
        return eager.body_of(kimi)(q, k, v, g=g, beta=beta, **options)
    return eager.function(name)(q, k, v, g=g, beta=beta, **options)


eager_prefill = partial(_eager, "torch_chunk_gated_delta_rule")
eager_decode = partial(_eager, "torch_recurrent_gated_delta_rule")


def _draw(rng: Random, prefill: bool) -> Keywords:
    key_heads = rng.choice([1, 2, 3, 4, 16])
    tokens = rng.choice([rng.randint(1, 8), rng.randint(60, 70), rng.randint(1, 700)])
    head_sizes = (64, 96, 128, 128, 128, 192, 256)
    case: Keywords = {
        "batch": rng.randint(1, 3),
        "tokens": tokens if prefill else rng.randint(1, 5),
        "heads": max(2, key_heads * rng.choice([1, 2, 3])),
        "key_heads": key_heads,
        "key_size": rng.choice(head_sizes),
        "value_size": rng.choice(head_sizes),
        "similarity": rng.choice([0, 0, 0.5, 0.999]),
        "decay": rng.choice([0, 1e-3, 0.05, 3, 50]),
        "beta_range": rng.choice([(0, 1), (0.9, 1), (0, 2)]),
        "magnitude": rng.choice([1, 1, 1, 30, 1e-6, 1e-39, 1e-44]),
        "with_state": rng.random() < 0.6,
    }
    may_overflow = case["beta_range"][1] > 1 or case["similarity"] > 0
    return case | {"l2norm": may_overflow or rng.random() < 0.5}


def _recorded(tokens: int, hard_tokens: int) -> Iterator[Recorded]:
    """What both rules record."""
    for i, (keys, values) in enumerate(((64, 64), (96, 192), (128, 128), (192, 96), (256, 256))):
        sizes = {"key_size": keys, "value_size": values, "with_state": True}
        grouped = {"tokens": tokens, "heads": 4, "key_heads": 2, "dtype": DTYPES[i % 3]}
        yield Recorded(grouped | sizes)
        for dtype in ("bfloat16", "float32"):  # l2norm's sum changes order at 16 rows
            yield Recorded({"tokens": 5, "heads": 3, "dtype": dtype, **sizes})
            yield Recorded({"tokens": 4, "heads": 4, "dtype": dtype, **sizes})
    for dtype in DTYPES:
        yield Recorded({"batch": 2, "tokens": tokens, "dtype": dtype, "l2norm": False})
    hard = {"tokens": hard_tokens, "heads": 4, "dtype": "float32", "with_state": True}
    yield Recorded(hard | {"similarity": 0.99, "decay": 1e-4, "beta_range": [0.9, 1.0]})
    yield Recorded(hard | {"beta_range": [0.0, 2.0]})
    yield Recorded(hard | {"decay": 40.0})
    # Subnormals, and zeros of both signs.
    yield Recorded(hard | {"magnitude": 1e-39})
    yield Recorded(hard | {"magnitude": 1e-44})
    yield Recorded(hard | {"magnitude": 1e-44, "decay": 0.2, "tokens": 64})


def _recorded_prefill() -> Iterator[Recorded]:
    yield from _recorded(200, 130)
    for tokens in (1, 63, 64, 65):
        yield Recorded({"tokens": tokens, "dtype": "float32", "with_state": True})
    # The solve changes order after 8 matrices, and the cumsum after 32 and after 32768.
    for heads, chunks in ((2, 4), (3, 3), (8, 4), (11, 3)):
        yield Recorded({"tokens": 64 * chunks, "heads": heads, "key_size": 64, "decay": 0.1})
    for batch, heads in ((128, 256), (99, 331)):
        case: Keywords = {"batch": batch, "heads": heads, "key_heads": 1, "tokens": 35}
        case |= {"key_size": 64, "decay": 0.5}
        yield Recorded(case, {"output_final_state": False}, large=True)
    # Whether the state's update keeps a -0 follows from the heads, their sizes and k's layout.
    tiny: Keywords = {"tokens": 64, "key_heads": 1, "magnitude": 1e-44, "with_state": True}
    for heads in (115, 116):
        yield Recorded(tiny | {"heads": heads, "value_size": 256, "dtype": "float32"}, large=True)
    yield Recorded(tiny | {"heads": 151, "dtype": "float32"}, large=True)
    for batch, heads in ((1, 60), (2, 30), (2, 64)):
        yield Recorded(
            tiny | {"batch": batch, "heads": heads, "key_size": 256, "dtype": "float32"}, large=True
        )


def _draw_channels(rng: Random, prefill: bool) -> Keywords:
    """Eager's prefill holds 64 x K floats for each token and head, so these stay small."""
    case = _draw(rng, prefill) | {"channel_gates": True}
    if case["key_heads"] > 4:
        case |= {"key_heads": 2, "heads": 2}
    return case | {"tokens": min(case["tokens"], 200)}


def _with_channel_gates(recorded: Iterator[Recorded]) -> list[Recorded]:
    return [Recorded(each.case | {"channel_gates": True}) for each in recorded]


def _prefill_on_cpu(q: Array, **inputs: Foreign) -> tuple[Array, ...]:
    """A gate for each channel has no prefill kernel, so the twin answers on any device."""
    on_cpu: Keywords = {name: to_cpu(x) for name, x in inputs.items()}
    results = call.chunk_gated_delta_rule(to_cpu(q), **on_cpu)
    return tuple(on_device_of(q, x) for x in results)


_PREFILL = Mode(
    ours=call.chunk_gated_delta_rule,
    eager=eager_prefill,
    draw=partial(_draw, prefill=True),
    recorded=list(_recorded_prefill()),
    benchmarks=benchmark.PREFILL_ROWS,
    peers=benchmark.prefill_peers,
    headline=lambda n: Headline(
        "GDN prefill", f"T{n}, 32 heads of 128", {"tokens": n, "heads": 32}
    ),
    options={"output_final_state": True},
)
_DECODE = Mode(
    ours=call.recurrent_gated_delta_rule,
    eager=eager_decode,
    draw=partial(_draw, prefill=False),
    recorded=list(_recorded(3, 20)),
    benchmarks=benchmark.DECODE_ROWS,
    peers=benchmark.decode_peers,
    headline=lambda n: Headline(
        "GDN decode", f"B{n // 128}, 32 heads of 128", benchmark.decode_case(n // 128)
    ),
    options={"output_final_state": True},
)
_CHANNEL_PREFILL = Mode(
    ours=_prefill_on_cpu,
    eager=eager_prefill,
    draw=partial(_draw_channels, prefill=True),
    recorded=_with_channel_gates(_recorded(70, 70)),
    options={"output_final_state": True},
    default_profile_only=True,
)
_CHANNEL_DECODE = Mode(
    ours=call.recurrent_gated_delta_rule,
    eager=eager_decode,
    draw=partial(_draw_channels, prefill=False),
    recorded=_with_channel_gates(_recorded(3, 20)),
    benchmarks=benchmark.CHANNEL_ROWS,
    peers=benchmark.decode_peers,
    options={"output_final_state": True},
    default_profile_only=True,
)
GDN = Spec(
    "gated_delta_rule",
    oracle.gated_delta_rule,
    cases.gated_delta_rule,
    (call.RULE, call.RULE_IN_PLACE),
    {
        "prefill": _PREFILL,
        "decode": _DECODE,
        "channel_prefill": _CHANNEL_PREFILL,
        "channel_decode": _CHANNEL_DECODE,
    },
    has_profiles=True,
)
