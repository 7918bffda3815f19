"""The convolution's spec."""

from collections.abc import Callable
from functools import partial
from random import Random

from lastbit._base import eager
from lastbit._base.arrays import Array, is_tensor
from lastbit._base.foreign import Foreign, Keywords
from lastbit._ops.spec import DTYPES, Benchmark, Mode, Recorded, Spec, copying

from . import call, cases, oracle


def eager_conv(
    x: Array, weight: Array, bias: Array | None = None, activation: str | None = "silu"
) -> Array:
    return eager.function("causal_conv1d_fn")(x, weight, bias, activation)


def eager_update(x: Array, state: Array, weight: Array, bias: Array | None = None) -> Array:
    return eager.function("causal_conv1d_update")(x, state, weight, bias, "silu")


def _convolve(
    prefill: Callable[..., Array], update: Callable[..., Array], **inputs: Foreign
) -> Array | tuple[Array, Array]:
    if "state" not in inputs:
        return prefill(**inputs)
    state = inputs["state"].clone() if is_tensor(inputs["state"]) else inputs["state"].copy()
    return update(**inputs | {"state": state}), state


def _draw(rng: Random) -> Keywords:
    with_state = rng.random() < 0.5
    case: Keywords = {
        "batch": rng.choice([1, 2, 8, 33]),
        "tokens": rng.choice([1, 3] if with_state else [1, 2, 3, 17, 300]),
        "channels": rng.choice([6, 64, 1536]),
        "width": rng.choice([2, 3, 4, 4, 4]),
        "with_state": with_state,
        "with_bias": rng.random() < 0.3,
    }
    if case["tokens"] == 1 and not with_state:  # eager may give it to cuDNN
        return case | {"with_bias": False, "dtype": rng.choice(["bfloat16", "float16"])}
    return case


_RECORDED = (
    {"batch": 2, "tokens": 50},
    {"tokens": 2, "width": 3},
    {"batch": 3, "tokens": 1, "with_state": True},
    # From 32 channels on, FP16 goes to cuDNN, which adds the bias last.
    {"tokens": 40, "channels": 31, "with_bias": True},
    {"tokens": 40, "channels": 32, "with_bias": True},
    {"tokens": 1, "with_bias": True, "with_state": True},
)
_MODE = Mode(
    ours=partial(_convolve, call.causal_conv1d, call.causal_conv1d_update),
    eager=partial(_convolve, eager_conv, eager_update),
    draw=_draw,
    recorded=[Recorded(case | {"dtype": dtype}) for dtype in DTYPES for case in _RECORDED],
    benchmarks=[
        Benchmark("convolution, B1 T8192, 8192 channels", {"tokens": 8192, "channels": 8192})
    ],
    peers=lambda inputs: {"copy": lambda: copying(inputs["x"])},
)
CONV = Spec(
    "causal_conv1d",
    oracle.causal_conv1d,
    cases.causal_conv1d,
    (call.PREFILL, call.UPDATE),
    {"conv": _MODE},
)
