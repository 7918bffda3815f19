import numpy as np
import pytest

import lastbit as lb
from exact import rationals, rounded
from lastbit import cases, oracle, simulate

DIGITS = {"float32": 24, "tf32": 11, "float16": 11, "bfloat16": 8}
NARROW = list(DIGITS)[1:]
METHODS = ("solve", "substitution", "doubling", "squaring", "newton_schulz")


def make(**keywords):
    defaults = {"tokens": 130, "key_size": 64, "dtype": "float32", "with_state": True}
    return cases.gated_delta_rule(**defaults | keywords)


def error(case, **plan):
    out, _ = simulate.gated_delta_rule(**case, **plan)
    return lb.compare(out, oracle.gated_delta_rule(**case)[0]).rel_l2_error


def fits(x, precision):
    """Whether no value has more significant bits than the precision."""
    return not (np.ldexp(np.frexp(x)[0], DIGITS[precision]) % 1).any()


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
@pytest.mark.parametrize("profile", ["hf-5.17-hopper", "hf-4.57-hopper", "invariant-1"])
@pytest.mark.parametrize(
    ("rule", "twin"),
    [("chunked", lb.chunk_gated_delta_rule), ("recurrent", lb.recurrent_gated_delta_rule)],
)
def test_no_plan_gives_the_twins_bits(rule, twin, profile, dtype):
    case = make(dtype=dtype, key_heads=1) | {"profile": profile, "output_final_state": True}
    lb.assert_bit_equal(simulate.gated_delta_rule(**case, rule=rule), twin(**case))


def test_narrow_operands_reach_the_products_inside_the_inverse():
    """Newton-Schulz amplifies the rounding of its own products, and substitution has none."""
    case = make(tokens=256, similarity=0.8, decay=0.001, beta_range=(0.5, 1))
    assert error(case, operands="tf32", inverse_method="substitution") < 0.005
    assert error(case, operands="tf32", inverse_method="newton_schulz") > 0.02


def test_packing_scale_and_the_outputs_dtype():
    case = make(dtype="bfloat16", with_state=False) | {"cu_seqlens": [0, 3, 130], "scale": 0.3}
    out, state = simulate.gated_delta_rule(**case, dtype="float32")
    assert not fits(out, "bfloat16")
    lb.assert_bit_equal((out.astype(case["q"].dtype), state), lb.chunk_gated_delta_rule(**case))


@pytest.mark.parametrize("chunk_size", [1, 7, 64, 256])
def test_any_chunk_size_is_followed_and_every_stage_is_accurate(chunk_size):
    case = make(key_size=8) | {"chunk_size": chunk_size}
    stages = simulate.gated_delta_rule_stages(**case)
    truth = oracle.gated_delta_rule_stages(**case)
    assert list(stages) == list(truth)
    assert stages["l"].shape == (-(-130 // chunk_size), 2, chunk_size, chunk_size)
    for name, stage in stages.items():
        assert lb.compare(stage, truth[name]).rel_l2_error < 2e-6, name
    _, state = simulate.gated_delta_rule(**case, output_final_state=True)
    lb.assert_bit_equal(stages["state"][-1:], state)


@pytest.mark.parametrize("precision", NARROW)
@pytest.mark.parametrize(
    ("knob", "first_changed"),
    [("state", "delta"), ("operands", "l"), ("accumulate", "l"), ("inverse", "l")],
)
def test_a_precision_costs_about_its_own_rounding_error(knob, first_changed, precision):
    case, plan = make(), {knob: precision}
    assert 0.05 < error(case, **plan) * 2 ** DIGITS[precision] < 8
    plain = simulate.gated_delta_rule_stages(**case)
    stages = simulate.gated_delta_rule_stages(**case, **plan)
    changed = [name for name in stages if not lb.compare(stages[name], plain[name])]
    assert changed[0] == first_changed
    assert ("scores" in changed) == (knob in ("operands", "accumulate"))
    assert fits(stages["state"], precision) == (knob == "state")
    assert fits(stages["u"], precision) == (knob == "inverse")


def test_tf32_has_the_range_that_fp16_lacks():
    case = make(magnitude=1e6)
    assert error(case, state="tf32") < 1e-3
    assert error(case, state="float16") == np.inf


def test_the_recurrent_rule_takes_the_states_precision_alone():
    case = make()
    assert error(case, rule="recurrent", state="bfloat16") > 2 * error(case, state="bfloat16")
    case["rule"] = "recurrent"
    others = dict.fromkeys(("operands", "accumulate", "inverse"), "bfloat16")
    lb.assert_bit_equal(
        simulate.gated_delta_rule(**case, **others), simulate.gated_delta_rule(**case)
    )


def test_every_method_has_bits_of_its_own_and_only_squaring_fails_on_similar_keys():
    easy, hard = make(), make(similarity=0.95, beta_range=(0.9, 1))
    outs = {simulate.gated_delta_rule(**easy, inverse_method=m)[0].tobytes() for m in METHODS}
    assert len(outs) == len(METHODS)
    l = cases.tri_inverse(count=2, similarity=0.95, beta_range=(0.9, 1))["l"]
    for method in METHODS:
        assert error(easy, inverse_method=method) < 1e-6
        inverse = lb.compare(simulate.tri_inverse(l, method=method), oracle.tri_inverse(l))
        for found in (inverse.rel_l2_error, error(hard, inverse_method=method)):
            assert found > 1 if method == "squaring" else found < 1e-5


@pytest.mark.parametrize(
    ("method", "twin"),
    [("substitution", "substitution"), ("doubling", "doubling"), ("solve", "torch")],
)
def test_an_fp32_inverse_has_the_twins_bits(method, twin):
    l = cases.tri_inverse(count=9)["l"]
    lb.assert_bit_equal(simulate.tri_inverse(l, method=method), lb.tri_inverse(l, method=twin))


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("precision", NARROW)
def test_a_narrow_inverse_is_stored_narrow(method, precision):
    l = cases.tri_inverse(count=2, size=19)["l"]
    inverse = simulate.tri_inverse(l, method=method, precision=precision)
    assert fits(inverse, precision)
    assert lb.compare(inverse, oracle.tri_inverse(l)).rel_l2_error < 2.0 ** (1 - DIGITS[precision])
    if precision != "tf32":
        first_row = rounded(-rationals(l[:, 1, 0]), precision).astype(np.float32)
        lb.assert_bit_equal(inverse[:, 1, 0], first_row)


@pytest.mark.parametrize(
    ("plan", "kind", "message"),
    [
        ({"state": "fp8"}, ValueError, "state: got 'fp8', wanted one of 'float32', 'tf32'"),
        ({"accumulate": None}, ValueError, "accumulate: got None"),
        ({"inverse_method": "lu"}, ValueError, "inverse_method: got 'lu'"),
        ({"rule": "fused"}, ValueError, "rule: got 'fused'"),
        ({"rule": "recurrent"}, ValueError, "the recurrent rule, which has no stages"),
        ({"chunk_size": 0}, ValueError, "chunk_size: got 0, wanted at least 1"),
        ({"chunk_size": 257}, ValueError, "chunk_size: got 257, wanted at most 256"),
        ({"dtype": "float64"}, TypeError, "got float64"),
        ({"operand": "tf32"}, TypeError, "'operand'"),
    ],
)
def test_a_bad_plan_is_named(plan, kind, message):
    with pytest.raises(kind, match=message):
        simulate.gated_delta_rule_stages(**make(tokens=2), **plan)


def test_a_bad_inverse_is_named():
    with pytest.raises(ValueError, match="l: got n = 257, wanted at most 256"):
        simulate.tri_inverse(np.zeros((257, 257), np.float32))
    with pytest.raises(ValueError, match="precision: got 'float64'"):
        simulate.tri_inverse(np.zeros((2, 2), np.float32), precision="float64")
