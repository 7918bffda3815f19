"""The norms' specs."""

from functools import partial
from random import Random

from lastbit._base.arrays import Array
from lastbit._base.foreign import Foreign, Keywords
from lastbit._base.timing import Call
from lastbit._ops.rope.operators import Pair
from lastbit._ops.rope.spec import eager_rope
from lastbit._ops.spec import (
    DTYPES,
    Benchmark,
    Contenders,
    Mode,
    Recorded,
    Spec,
    copying,
    peer,
)

from . import call, cases, operators, oracle

_SIZES = (64, 96, 128, 128, 192, 256, 256)


def _hf_norm(family: str, name: str, weight: Array, eps: float) -> Foreign:
    """One of HF's norm modules, around the given weight."""
    module = peer(f"transformers.models.{family}.modeling_{family}", name)(len(weight), eps)
    del module.weight
    module.weight = weight
    return module


def eager_gated_norm(
    x: Array,
    gate: Array,
    weight: Array,
    eps: float = 1e-6,
    activation: str = "silu",
    rounding: str = "step",
) -> Array:
    if rounding == "step":
        norm = _hf_norm("qwen3_next", "Qwen3NextRMSNormGated", weight, eps)
    else:
        norm = _hf_norm("kimi_linear", "KimiLinearRMSNormGated", weight, eps)
    norm.activation = activation
    return norm(x, gate)


def eager_norm_rope(
    q: Array,
    k: Array,
    q_weight: Array,
    k_weight: Array,
    cos: Array,
    sin: Array,
    eps: float = 1e-6,
    one_plus_weight: bool = True,
    rounding: str = "wide",
    unsqueeze_dim: int = 1,
) -> Pair:
    family, name = {
        (True, "wide"): ("qwen3_next", "Qwen3NextRMSNorm"),
        (False, "wide"): ("olmo3", "Olmo3RMSNorm"),
        (False, "step"): ("qwen3", "Qwen3RMSNorm"),
    }[one_plus_weight, rounding]
    q, k = (_hf_norm(family, name, w, eps)(x) for x, w in ((q, q_weight), (k, k_weight)))
    return eager_rope(q, k, cos, sin, unsqueeze_dim)


def _draw(rng: Random) -> Keywords:
    return {
        "batch": rng.randint(1, 3),
        "tokens": rng.choice([1, 1, rng.randint(2, 200)]),
        "heads": rng.randint(1, 9),
        "head_size": rng.choice(_SIZES),
        "weight_dtype": rng.choice([None, "float32"]),
        "magnitude": rng.choice([1, 1, 1e-3, 1e-20, 100]),
    }


def _draw_with_rope(rng: Random) -> Keywords:
    return _draw(rng) | {"key_heads": rng.randint(1, 4), "rotary_size": rng.choice([10, 32, 64])}


def _recorded(*recipes: Keywords) -> list[Recorded]:
    """The mean's sum changes order at 16 rows."""
    few_rows = [
        Recorded({"tokens": 1, "heads": rows, "head_size": size, "dtype": "float32"})
        for rows in (15, 16)
        for size in (64, 96, 192, 256)
    ]
    by_dtype = [{"tokens": 9, "head_size": 128, "dtype": dtype} for dtype in DTYPES]
    return [
        *few_rows,
        *(Recorded(case, recipe) for case in by_dtype for recipe in ({}, *recipes)),
        Recorded({"tokens": 9, "head_size": 256, "weight_dtype": "float32", "magnitude": 1e-3}),
    ]


def _gated_peers(inputs: Keywords) -> Contenders:
    x, gate = inputs["x"], inputs["gate"]

    def fla() -> Call:
        norm = peer("fla.modules.norm.fused_norm_gate", "rms_norm_gated")
        return partial(norm, x, gate, inputs["weight"], None, "silu", eps=1e-6)

    # A copy reads and writes each byte, so the three arrays' worth is one and a half.
    return {"FLA": fla, "copy": lambda: copying(x, gate.flatten()[: gate.numel() // 2])}


_GATED = Mode(
    ours=call.gated_rms_norm,
    eager=eager_gated_norm,
    draw=_draw,
    recorded=_recorded({"activation": "sigmoid"}, {"activation": "sigmoid", "rounding": "wide"}),
    benchmarks=[Benchmark("gated norm, T8192, 32 heads of 128", {"tokens": 8192, "heads": 32})],
    peers=_gated_peers,
)
_QWEN = {"tokens": 8192, "heads": 16, "key_heads": 4, "head_size": 256, "rotary_size": 64}
_NORM_ROPE = Mode(
    ours=call.norm_rope,
    eager=eager_norm_rope,
    draw=_draw_with_rope,
    recorded=_recorded({"one_plus_weight": False}, {"one_plus_weight": False, "rounding": "step"}),
    benchmarks=[Benchmark("norm and RoPE, T8192, 16/4 heads, 64 of 256", _QWEN)],
    peers=lambda inputs: {"copy": lambda: copying(inputs["q"], inputs["k"])},
)
GATED_NORM = Spec(
    "gated_rms_norm",
    oracle.gated_rms_norm,
    cases.gated_rms_norm,
    (operators.GATED_NORM,),
    {"gated_norm": _GATED},
)
NORM_ROPE = Spec(
    "norm_rope",
    oracle.norm_rope,
    cases.norm_rope,
    (operators.NORM_ROPE,),
    {"norm_rope": _NORM_ROPE},
)
