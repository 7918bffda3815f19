"""The decode step's spec."""

from collections.abc import Callable
from functools import partial
from random import Random

from lastbit._base.arrays import Array, Tensor, is_tensor
from lastbit._base.foreign import Foreign, Keywords
from lastbit._base.timing import Call
from lastbit._ops.conv.spec import eager_update
from lastbit._ops.gates.spec import eager_gates
from lastbit._ops.gdn.spec import eager_decode
from lastbit._ops.norm.spec import eager_gated_norm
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

from . import call, cases, oracle


def eager_step(
    x: Tensor, a: Tensor, b: Tensor, z: Tensor, conv_state: Tensor, state: Tensor, **rest: Foreign
) -> Tensor:
    """HF's functions, in the order of its layer. Both states are updated in place."""

    def given(*names: str) -> Keywords:
        return {name: rest[name] for name in names if name in rest}

    mixed = eager_update(x[..., None], conv_state, rest["conv_weight"], rest["conv_bias"])
    g, beta = eager_gates(
        a, b, **given("A_log", "dt_bias", "softplus", "lower_bound", "beta_factor")
    )
    out, new_state = eager_decode(
        *oracle.split_heads(mixed, state),
        g[:, None],
        beta[:, None],
        initial_state=state,
        output_final_state=True,
        use_qk_l2norm_in_kernel=True,
    )
    state.copy_(new_state)
    norm_options = given("eps", "activation", "rounding")
    return eager_gated_norm(out[:, 0], z, rest["norm_weight"], **norm_options)


def _copied_states(inputs: Keywords) -> Keywords:
    states = {name: inputs[name] for name in ("conv_state", "state")}
    return {name: x.clone() if is_tensor(x) else x.copy() for name, x in states.items()}


def _with_states(step: Callable[..., Array], **inputs: Foreign) -> tuple[Array, ...]:
    states = _copied_states(inputs)
    return step(**inputs | states), states["state"], states["conv_state"]


def _draw(rng: Random) -> Keywords:
    key_heads = rng.choice([2, 3, 16])
    return {
        "batch": rng.choice([1, 2, 7]),
        "heads": key_heads * rng.choice([1, 2, 2, 3, 4]),
        "key_heads": key_heads,
        "head_size": rng.choice([64, 96, 128, 128, 128, 128, 128]),
        "width": rng.choice([3, 4, 4, 4, 4]),
        "with_bias": rng.random() < 0.3,
        "channel_gates": rng.random() < 0.25,
    }


def _flas_kernels(step: Keywords) -> Call:
    convolve = peer("fla.modules.causal_conv1d.ops", "causal_conv1d_update")
    rule = peer("fla.ops.gated_delta_rule", "fused_recurrent_gated_delta_rule")
    norm = peer("fla.modules.norm.fused_norm_gate", "rms_norm_gated")

    def kernels() -> Array:
        mixed, _ = convolve(step["x"], step["conv_state"], None, step["conv_weight"], None, "silu")
        out, _ = rule(
            *oracle.split_heads(mixed, step["state"]),
            g=step["a"][:, None],
            beta=step["b"][:, None],
            A_log=step["A_log"],
            dt_bias=step["dt_bias"],
            initial_state=step["state"],
            output_final_state=True,
            use_qk_l2norm_in_kernel=True,
            use_gate_in_kernel=True,
            use_beta_sigmoid_in_kernel=True,
        )
        return norm(out[:, 0], step["z"], step["norm_weight"], None)

    return kernels


def _peers(inputs: Keywords) -> Contenders:
    """Each works in place, on states of its own."""
    return {
        "lastbit": lambda: partial(call.gdn_decode_step, **inputs | _copied_states(inputs)),
        "eager": lambda: partial(eager_step, **inputs | _copied_states(inputs)),
        "FLA": lambda: _flas_kernels(inputs | _copied_states(inputs)),
        "copy": partial(copying, inputs["state"]),
    }


def _in_a_pool(inputs: Keywords, dtype: str) -> Contenders:
    """The states in the layout [V, K], with the rows' slots in reverse."""
    state = inputs["state"].to(peer("torch", dtype))
    slots = peer("torch", "arange")(len(state), device=state.device).flip(0)
    pool = {"state": state, "state_indices": slots, "state_layout": "vk", "state_dtype": dtype}
    return {
        "lastbit": lambda: partial(call.gdn_decode_step, **inputs | pool),
        "copy": partial(copying, state),
    }


_GROUPED = {"batch": 2, "heads": 4, "key_heads": 2}
_KIMI = {"softplus": "log", "activation": "sigmoid", "rounding": "wide", "eps": 1e-5}
_QWEN = {"heads": 32, "key_heads": 16}
_MODE = Mode(
    ours=partial(_with_states, call.gdn_decode_step),
    eager=partial(_with_states, eager_step),
    draw=_draw,
    recorded=[
        Recorded({"heads": 2, "head_size": 64, "width": 3}),
        *(Recorded(_GROUPED | {"dtype": dtype}) for dtype in DTYPES),
        *(Recorded(_GROUPED | {"dtype": dtype, "with_bias": True}) for dtype in DTYPES),
        Recorded({"heads": 6, "key_heads": 2}, {"beta_factor": 2.0, "eps": 1e-5}),
        Recorded({"channel_gates": True}, _KIMI),
        Recorded({"channel_gates": True}, _KIMI | {"lower_bound": -5.0}),
    ],
    benchmarks=[
        *(Benchmark(f"layer's step, B{n}, 16/32 heads", _QWEN | {"batch": n}) for n in (1, 64)),
        *(
            Benchmark(
                f"layer's step, B64, a {dtype} pool of [V, K]",
                _QWEN | {"batch": 64},
                contenders=partial(_in_a_pool, dtype=dtype),
            )
            for dtype in ("float32", "bfloat16")
        ),
    ],
    peers=_peers,
)
STEP = Spec(
    "gdn_decode_step",
    oracle.gdn_decode_step,
    cases.gdn_decode_step,
    (call.STEP,),
    {"step": _MODE},
    fused=True,
)
