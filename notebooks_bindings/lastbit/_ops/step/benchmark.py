"""The decode step's rows of the benchmark, at Qwen3.5-9B's sizes."""

from functools import partial

from lastbit._base.arrays import Array
from lastbit._base.timing import Call
from lastbit._ops.spec import Benchmark, Contenders, Keywords, copying, peer

from .call import gdn_decode_step


def _arguments(rule: Keywords) -> Keywords:
    """A step's arguments, made from the rule's for one token."""
    q, k, v = rule["q"], rule["k"], rule["v"]
    x = peer("torch", "cat")([q, k, v], dim=2).flatten(1)
    normal = partial(peer("torch", "randn"), device=x.device, dtype=x.dtype)
    batch, _, heads, size = v.shape
    return {
        "x": x,
        "a": normal(batch, heads),
        "b": normal(batch, heads),
        "z": normal(batch, heads, size),
        "conv_state": normal(*x.shape, 4),
        "state": rule["initial_state"].clone(),
        "conv_weight": normal(x.shape[1], 4),
        "A_log": normal(heads),
        "dt_bias": normal(heads),
        "norm_weight": normal(size),
    }


def _flas_kernels(step: Keywords, key_heads: int) -> Call:
    convolve = peer("fla.modules.causal_conv1d.ops", "causal_conv1d_update")
    rule = peer("fla.ops.gated_delta_rule", "fused_recurrent_gated_delta_rule")
    norm = peer("fla.modules.norm.fused_norm_gate", "rms_norm_gated")
    batch, heads, size = step["z"].shape

    def call() -> Array:
        mixed, _ = convolve(step["x"], step["conv_state"], None, step["conv_weight"], None, "silu")
        out, _ = rule(
            *mixed.view(batch, 1, -1, size).split([key_heads, key_heads, heads], dim=2),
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

    return call


def _contenders(rule: Keywords) -> Contenders:
    return {
        "lastbit": lambda: partial(gdn_decode_step, **_arguments(rule)),
        "FLA": lambda: _flas_kernels(_arguments(rule), rule["k"].shape[2]),
        "copy": partial(copying, rule["initial_state"]),
    }


_CASE = {"tokens": 1, "heads": 32, "key_heads": 16, "with_state": True}
STEP_ROWS = [
    Benchmark(
        f"layer's step, B{batch}, 16/32 heads", _CASE | {"batch": batch}, contenders=_contenders
    )
    for batch in (1, 64)
]
