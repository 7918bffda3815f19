"""Each released profile keeps its bits. The hashes are of real HF eager on a Hopper GPU."""

import hashlib
import math

import numpy as np
import pytest

import lastbit as lb
from released import stored

RULES = {"prefill": lb.chunk_gated_delta_rule, "decode": lb.recurrent_gated_delta_rule}
RECORDED = {
    profile: stored(f"recordings/{profile}.json")["entries"]
    for profile in ("hf-5.17-hopper", "hf-4.57-hopper")
}


def digest(array):
    """Of the dtype, the shape and the bits. No recorded result holds a NaN."""
    header = f"{array.dtype.name}{array.shape}".encode()
    return hashlib.sha256(header + array.tobytes()).hexdigest()[:32]


def results(op, case, options, profile):
    if op in RULES:
        inputs = lb.cases.gated_delta_rule(**case) | {"output_final_state": True} | options
        return [x for x in RULES[op](**inputs, profile=profile) if x is not None]
    if op == "inverse":
        return [lb.tri_inverse(**lb.cases.tri_inverse(**case), method="torch")]
    if op == "conv":
        inputs = lb.cases.causal_conv1d(**case)
        if "state" in inputs:
            return [lb.causal_conv1d_update(**inputs), inputs["state"]]
        return [lb.causal_conv1d(**inputs)]
    inputs = lb.cases.rope(**case)
    if op == "rope":
        return lb.rope(**inputs)
    q, k, cos, sin, axis = (inputs[name] for name in ("q", "k", "cos", "sin", "unsqueeze_dim"))
    upstream = (x.astype(cos.dtype) for x in (q, k))
    return lb.rope_backward(*upstream, cos, sin, axis, dtype=q.dtype)


def misses(entries, profile):
    assert entries
    return [
        entry
        for entry in entries
        if [digest(x) for x in results(entry["op"], entry["case"], entry["options"], profile)]
        != entry["results"]
    ]


each_size = pytest.mark.parametrize(
    "large", [False, pytest.param(True, marks=pytest.mark.slow)], ids=["small", "large"]
)


@each_size
@pytest.mark.parametrize("profile", RECORDED)
def test_the_recorded_bits(profile, large):
    assert misses([e for e in RECORDED[profile] if e["large"] == large], profile) == []


def is_mid_sized(entry):
    """Whether eager takes the orders that invariant-1 always takes."""
    case = {"batch": 1, "heads": 2, "tokens": 128} | entry["case"]
    heads = case["batch"] * case["heads"]
    if entry["op"] == "prefill":
        return 32 < heads * math.ceil(case["tokens"] / 64) <= 32768
    return entry["op"] == "decode" and heads * case["tokens"] >= 16


@each_size
def test_invariant_1_has_the_recorded_bits_of_a_mid_sized_batch(large):
    entries = [e for e in RECORDED["hf-5.17-hopper"] if e["large"] == large and is_mid_sized(e)]
    assert {entry["op"] for entry in entries} == set(RULES)
    assert misses(entries, "invariant-1") == []


@pytest.mark.parametrize("key_size", [64, 96, 128, 192, 256])
@pytest.mark.parametrize(("op", "tokens"), [("prefill", 70), ("decode", 3)])
def test_invariant_1_gives_a_sequence_those_bits_alone_and_packed(op, tokens, key_size):
    batch = 9
    case = lb.cases.gated_delta_rule(
        batch=batch,
        tokens=tokens,
        key_size=key_size,
        value_size=64,
        dtype="float32",
        with_state=True,
    )

    def run(changes, **options):
        return RULES[op](**case | changes, output_final_state=True, **options)

    out, state = run({}, profile="hf-5.17-hopper")
    first = {name: x[:1] for name, x in case.items() if isinstance(x, np.ndarray)}
    lb.assert_bit_equal(run(first, profile="invariant-1"), (out[:1], state[:1]))

    def packed(x):
        return x.reshape(1, batch * tokens, *x.shape[2:])

    together = {name: packed(case[name]) for name in ("q", "k", "v", "g", "beta")}
    offsets = np.arange(batch + 1) * tokens
    lb.assert_bit_equal(
        run(together, cu_seqlens=offsets, profile="invariant-1"), (packed(out), state)
    )


def recorded_positions(config, length, tokens):
    axes = (3,) if "mrope_section" in repr(config) else ()
    counter = np.arange(math.prod(axes) * 2 * tokens).reshape(*axes, 2, tokens)
    positions = (counter * 0x9E3779B97F4B % length) >> (counter * 7 % length.bit_length() // 2)
    positions[..., 0, :4] = [0, 1, -3, length - 1]
    return positions


@pytest.mark.parametrize(
    "case", stored("recordings/rope_tables.json")["cases"], ids=lambda c: c["name"]
)
def test_the_recorded_tables(case):
    positions = recorded_positions(case["config"], case["length"], case["tokens"])
    inv_freq = np.frombuffer(bytes.fromhex(case["inv_freq"]), "<f4")
    for dtype, recorded in case["sha256"].items():
        tables = lb.rope_tables(
            case["config"], positions, dtype, inv_freq=inv_freq, layer_type=case["layer_type"]
        )
        assert hashlib.sha256(np.stack(tables).tobytes()).hexdigest() == recorded
