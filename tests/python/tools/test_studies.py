import functools
import math

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import lastbit as lb
from lastbit import cases, studies
from lastbit._base import tabular
from lastbit.studies._angles import rounded
from lastbit.studies._plans import STAGE_KEYS, first_tokens, together
from lastbit.studies._shared import select

SMALL = {"tokens": 130, "key_size": 16}


def one(study, table, **wanted):
    [row] = select(study.tables[table], **wanted)
    return row


def distance(actual, expected):
    return np.linalg.norm(actual.astype(np.float64) - expected) / np.linalg.norm(expected)


def half_turned(x):
    low, high = np.split(x, 2, -1)
    return np.concatenate([-high, low], -1)


def fused_rope(q, k, cos, sin):
    return lb.rope(q, k, cos, sin, rounding="wide")


@functools.cache
def inverse_study():
    return studies.inverse(progress=False)


def test_rounding_shares_are_those_of_plain_numpy():
    case = cases.rope(tokens=32)
    x, cos, sin = np.concatenate([case["q"], case["k"]]), case["cos"], case["sin"]
    step = x * cos + half_turned(x) * sin
    x, cos, sin = (y.astype(np.float64) for y in (x, cos, sin))
    wide = (x * cos + half_turned(x) * sin).astype(np.float32).astype(ml_dtypes.bfloat16)
    share = np.mean(step.view(np.uint16) != wide.view(np.uint16))

    study = studies.rope_rounding(case)
    assert one(study, "pairs", recipe="step", other="wide")["differing_share"] == share > 0.2
    assert one(study, "errors", recipe="once")["misrounded_share"] == 0
    for row in study.tables["histograms"]:
        assert sum(x for x in row.values() if isinstance(x, int)) == x.size


def test_rounding_names_the_recipe_of_a_kernel():
    case = cases.rope(tokens=16)
    assert "has the very bits of wide" in studies.rope_rounding(case, kernel=fused_rope).finding
    backwards = functools.partial(lb.rope, negate_sin=True)
    assert "none of the recipes" in studies.rope_rounding(case, kernel=backwards).finding


@given(st.floats(2**-10, 2**15, width=32))
def test_rounded_is_the_cast_to_a_narrow_format(x):
    assert rounded(x, 8) == float(ml_dtypes.bfloat16(x))
    assert rounded(x, 11) == float(np.float16(x))


def test_angles_of_a_lone_frequency_of_one_lose_only_the_position():
    study = studies.rope_angles({"head_dim": 2, "rope_theta": 1e4})

    def error(way, positions):
        return one(study, "errors", arithmetic=way, positions=positions)["error_in_radians"]

    assert error("FP32 angles", 2**20) == error("BF16 inv_freq", 2**20) == 0
    assert (error("BF16 angles", 256), error("BF16 angles", 512)) == (0, 1)  # 257 is the first lost
    assert (error("TF32 angles", 2048), error("TF32 angles", 4096)) == (0, 1)
    assert "4,096 positions with TF32 angles and 512 positions with BF16 angles." in study.finding


def test_angles_follow_the_config():
    plain = {"head_dim": 64, "rope_theta": 1e4, "max_position_embeddings": 2048}
    stretched = plain | {"rope_scaling": {"rope_type": "linear", "factor": 8}}
    errors = [studies.rope_angles(x).tables["errors"] for x in (plain, stretched)]
    for a, b in zip(*(select(rows, arithmetic="FP32 angles") for rows in errors), strict=True):
        assert a["error_in_radians"] == pytest.approx(8 * b["error_in_radians"], rel=1e-4)


def test_length_measures_starts_of_the_case():
    case = cases.gated_delta_rule(**SMALL, with_state=True)
    study = studies.gdn_length(case)
    start = {
        name: x[:, :32] if name in ["q", "k", "v", "g", "beta"] else x for name, x in case.items()
    }
    state = lb.simulate.gated_delta_rule(**start, operands="bfloat16", output_final_state=True)[1]
    true = lb.oracle.gated_delta_rule(**start, output_final_state=True)[1]
    row = one(study, "errors", plan="BF16 operands", tokens=32)
    assert row["state_error"] == pytest.approx(distance(state, true))
    assert study.finding.startswith("Between 32 and 130 tokens")


def test_a_kernel_gets_what_it_declares():
    calls = []

    @lb.checker.declare("gated_delta_rule", dtypes="float16", sizes=[(16, 32)], heads=(4, 2))
    def narrow(q, k, v, **options):
        calls.append((k.shape[2:], v.shape[2:], str(q.dtype)))
        return lb.simulate.gated_delta_rule(q, k, v, **options)

    assert "4 heads of 16 x 32 in FP16" in studies.gdn_length(kernel=narrow).method
    assert set(calls) == {((2, 16), (4, 32), "torch.float16")}

    adjacent = lb.checker.declare("rope", conventions={"pairing": "adjacent"})(lambda *x: x[:2])
    with pytest.raises(ValueError, match="kernel: got one with the conventions"):
        studies.rope_rounding(kernel=adjacent)


def test_the_first_sequence_of_a_packed_case_keeps_its_own_state():
    case = cases.gated_delta_rule(**SMALL) | {"cu_seqlens": np.array([0, 0, 7, 130])}
    case["initial_state"] = cases.random((3, 2, 16, 16))
    alone = lb.oracle.gated_delta_rule(**first_tokens(case))[0]
    lb.assert_bit_equal(alone, lb.oracle.gated_delta_rule(**case)[0][:, :7])


def test_the_map_shows_where_a_kernel_with_squaring_fails():
    kernel = functools.partial(lb.simulate.gated_delta_rule, inverse_method="squaring")
    study = studies.gdn_map(kernel=kernel)

    def error(plan, similarity, decay):
        return one(study, "errors", plan=plan, similarity=similarity, decay=decay)["state_error"]

    assert error("your kernel", 0.8, 0.001) == error("FP32, repeated squaring", 0.8, 0.001) > 1
    assert max(error("your kernel", 0, 0.001), error("your kernel", 0.8, 1)) < 1e-5
    assert error("HF eager", 0.8, 0.001) < 1e-5


def test_stages_find_where_each_plan_departs():
    assert {row["plan"]: row["enters_at"] for row in studies.gdn_stages().tables["errors"]} == {
        "HF eager": None,
        "profile=hf-4.57-hopper": "q",
        "operands=bfloat16": "l",
        "accumulate=float16": "l",
        "inverse_method=squaring": "u",
        "state=bfloat16": "delta",
    }


def test_stages_find_a_fault_in_a_dump():
    case = cases.gated_delta_rule(**SMALL)
    sound = lb.simulate.gated_delta_rule_stages(**case)
    dump = {name: sound[name] for name in ("w", "l")}
    assert "nothing else" in studies.gdn_stages(case=case, dump=dump).finding
    dump["w"] = dump["w"] * np.float32(1.001)
    study = studies.gdn_stages(case=case, dump=dump)
    assert study.finding.endswith("enter at w for your kernel.")
    assert one(study, "errors", plan="your kernel")["w"] == pytest.approx(1e-3, rel=0.01)
    assert len(study.figures()) == 1


def test_a_dump_with_eagers_cast_output_is_not_blamed():
    case = cases.gated_delta_rule(tokens=70, key_size=64)
    dump = {"out": lb.chunk_gated_delta_rule(**case)[0]}
    assert "nothing else" in studies.gdn_stages(case=case, dump=dump).finding
    dump["out"] = (dump["out"] * 1.1).astype(case["q"].dtype)
    assert "enter at out" in studies.gdn_stages(case=case, dump=dump).finding


def test_a_plan_that_fails_in_a_combination_is_not_cleared():
    plans = {"chunk_size": 128}, {"inverse_method": "newton_schulz"}
    case = cases.gated_delta_rule(tokens=256, similarity=0.8, decay=0.001, beta_range=(0.5, 1))
    finding = studies.what_if(*plans, case=case, together=True).finding
    both = "chunk_size=128, inverse_method=newton_schulz"
    assert finding.startswith(f"Not safe: the plan {both}.")
    assert finding.count(f" fails within the plan {both}.") == 2


def test_plans_are_combined_wherever_they_do_not_clash():
    core = {"operands": "tf32", "product": "tensor_core"}
    narrow, small, wide = {"accumulate": "float16"}, {"chunk_size": 32}, {"chunk_size": 128}
    method = {"inverse_method": "doubling"}
    tried = together((core, narrow, small, wide, method))
    assert core | wide | method in tried
    assert narrow | small | method in tried
    assert not any(plan.items() >= (core | narrow).items() for plan in tried)
    assert together(({"state": "float32"},)) == ({"state": "float32"},)


@pytest.mark.parametrize("channel_gates", [False, True])
@pytest.mark.parametrize(
    "plan",
    [
        *({stage: "bfloat16"} for stage in STAGE_KEYS),
        {"rule": "recurrent", "state": "bfloat16"},
    ],
)
def test_each_key_of_a_plan_costs_a_rounding(plan, channel_gates):
    case = cases.gated_delta_rule(**SMALL, channel_gates=channel_gates)
    _, row = studies.what_if(plan, case=case).tables["errors"]
    assert 3e-4 < row["output_error"] < 3e-2


def test_a_narrow_state_is_also_rounded_as_a_server_rounds_it():
    case = cases.gated_delta_rule(tokens=1024, key_size=32, decay=1e-3, beta_range=(0, 0.02))
    study = studies.gdn_cases([case], {"state": "bfloat16"})
    server = one(study, "answers", subject="rule=recurrent, state=bfloat16")
    assert not server["safe"]
    wider = {"state": "bfloat16", "chunk_size": 256}
    assert "chunk_size=256 fails with its state rounded at every token" in (
        studies.gdn_cases([case], wider).finding
    )
    assert server["error"] > 2 * one(study, "answers", subject="state=bfloat16")["error"]


@pytest.mark.parametrize("magnitude", [1, 1e-37])
def test_subnormals_are_flushed_only_where_they_do_not_count(magnitude):
    case = cases.gated_delta_rule(**SMALL, decay=2, magnitude=magnitude)
    row = one(studies.gdn_cases([case], {"chunk_size": 32}), "errors", plan="chunk_size=32")
    out, _ = lb.simulate.gated_delta_rule(**case, chunk_size=32, dtype="float32")
    true, _ = lb.oracle.gated_delta_rule(**case)
    assert row["output_error"] == pytest.approx(distance(out, true))


def test_flushing_leaves_the_subnormals_of_fp16_alone():
    case = cases.gated_delta_rule(**SMALL, decay=2, magnitude=1e-5, dtype="float16")
    flushed, _ = lb.simulate.gated_delta_rule(**case, flush_subnormals=True)
    lb.assert_bit_equal(flushed, lb.simulate.gated_delta_rule(**case)[0])


def test_gradients_are_as_accurate_as_their_dtype_allows():
    study = studies.gdn_gradients(cases.gated_delta_rule(**SMALL))
    rows = select(study.tables["errors"], plan="HF eager")
    errors = {row["gradient"]: row["error"] for row in rows}
    assert errors.pop("g") < 1e-5  # g is FP32, and the others BF16
    assert errors == pytest.approx(dict.fromkeys(("q", "k", "v", "beta"), 1.7e-3), rel=0.2)


def test_a_case_with_a_gate_for_each_channel_is_judged_too():
    case = cases.gated_delta_rule(**SMALL, channel_gates=True)
    study = studies.gdn_cases([case], {"chunk_size": 32})
    assert one(study, "answers")["safe"]
    assert one(study, "heads", head=1)["decay"] == pytest.approx(0.02, rel=0.1)


def test_flas_profile_is_a_plan_inside_its_envelope_only():
    plan, case = {"profile": "fla-0.6-hopper"}, cases.gated_delta_rule(tokens=70, key_size=64)
    out, _ = lb.chunk_gated_delta_rule(**case, **plan)
    row = one(studies.what_if(plan, case=case), "errors", plan="profile=fla-0.6-hopper")
    true, _ = lb.oracle.gated_delta_rule(**case)
    assert row["output_error"] == pytest.approx(distance(out, true))
    assert len(studies.gdn_cases([case], plan, {"chunk_size": 32}).tables["answers"]) == 2
    with pytest.raises(ValueError, match="wanted a case inside its envelope"):
        studies.what_if(plan, case=cases.gated_delta_rule(**SMALL))


def test_a_kernels_fault_is_placed_in_its_packed_sequence():
    def kernel(q, k, v, g, beta, **options):
        out, state = lb.simulate.gated_delta_rule(q, k, v, g, beta, **options)
        if q.shape[1] == 100:
            out[0, 70, 1] *= 2
        return out, state

    case = cases.gated_delta_rule(**SMALL) | {"cu_seqlens": np.array([0, 0, 30, 130])}
    study = studies.gdn_cases([case], kernel=kernel)
    assert "Not safe: your GDN kernel." in study.finding
    assert study.finding.endswith("(case 1, sequence 2, head 1, tokens 64 to 99).")


def test_a_worst_final_state_comes_with_the_token_at_which_its_head_went_wrong():
    def kernel(q, k, v, g, beta, **options):
        out, state = lb.simulate.gated_delta_rule(q, k, v, g, beta, **options)
        out[:, 64:, 1] *= 1.5
        state[:, 1] *= 3
        return out, state

    finding = studies.gdn_cases([cases.gated_delta_rule(**SMALL)], kernel=kernel).finding
    assert finding.endswith("head 1 of the final state, its output over the limit from token 64).")


def test_nothing_is_called_safe_where_nothing_was_judged():
    case = cases.gated_delta_rule(tokens=2, key_size=16)
    case["v"][:] = math.nan
    study = studies.gdn_cases([case], {"operands": "tf32"})
    assert one(study, "answers")["safe"] is None
    assert study.finding.endswith("is not finite there: 4.")


def test_a_rope_kernel_is_judged_head_by_head():
    def kernel(q, k, cos, sin):
        q_out, k_out = fused_rope(q, k, cos, sin)
        k_out[:, 1, 64:] = k[:, 1, 64:]
        return q_out, k_out

    case = cases.rope(tokens=70, unsqueeze_dim=2)
    assert one(studies.layer_cases("rope", [case], kernel=fused_rope), "answers")["safe"]
    row = one(studies.layer_cases("rope", [case], kernel=kernel), "answers")
    assert (row["safe"], row["part"], row["head"], row["first_token"]) == (False, "k", 1, 64)


LAYER_OPS = {  # the axes of tokens and of heads, and the head or channel that a test spoils
    "causal_conv1d": ({"channels": 200}, 2, 1, 130),
    "gdn_gates": ({}, 1, 2, 1),
    "gated_rms_norm": ({}, 1, 2, 1),
    "norm_rope": ({}, 2, 1, 1),
    "rope_positions": ({"largest_position": 500}, 2, 1, 1),
}


@pytest.mark.parametrize("op", LAYER_OPS)
def test_a_kernel_of_the_layer_is_judged_by_head_and_stretch(op):
    sizes, token_axis, head_axis, head = LAYER_OPS[op]
    case = getattr(cases, op)(tokens=70, **sizes)

    def spoiled(*arguments):
        results = getattr(lb, op)(*arguments)
        first = results[0] if isinstance(results, tuple) else results
        first.movedim((token_axis, head_axis), (0, 1))[64:, head] *= 2
        return results

    sound = studies.layer_cases(op, [case], kernel=getattr(lb, op))
    assert one(sound, "answers")["safe"]
    assert sound.finding.endswith("differs from HF eager in no bit.")
    study = studies.layer_cases(op, [case], kernel=spoiled)
    rows = select(study.tables["by head"], recipe="your kernel")
    [row] = [row for row in rows if row["error"] > row["limit"]]
    assert (row["head"], row["first_token"]) == (1, 64)
    assert f"Not safe: your {op} kernel." in study.finding


def test_a_case_of_the_layer_brings_its_models_options():
    case = cases.norm_rope(tokens=5, unsqueeze_dim=2)
    case = cases.Case("norm_rope", "", case, {"recipe": {"one_plus_weight": False}})

    def verdict(**options):
        kernel = functools.partial(lb.norm_rope, **options)
        return one(studies.layer_cases("norm_rope", [case], kernel=kernel), "answers")["safe"]

    assert (verdict(one_plus_weight=False), verdict()) == (True, False)


def test_the_layers_recipes_are_those_of_plain_numpy():
    case = cases.gdn_gates(tokens=64, parameter_dtype="float32")
    study = studies.layer_cases("gdn_gates", [case])
    a, rate, bias = (case[name].astype(np.float64) for name in ("a", "A_log", "dt_bias"))

    def g(keep):
        return keep(-np.exp(keep(rate)) * np.logaddexp(0, a + keep(bias)))

    expected = distance(g(lambda x: rounded(x, 8)), g(lambda x: x))
    row = one(study, "errors", recipe="narrow", part="g")
    assert row["error"] == pytest.approx(expected, rel=0.01)
    assert one(study, "errors", recipe="wide", part="g")["differing_share"] == 0


def test_a_fault_in_a_kernels_gradients_is_placed():
    def kernel(q, k, v, g, beta, **options):
        if beta.requires_grad:
            beta.register_hook(lambda grad: grad.index_fill(2, beta.new_ones(1).long(), 0))
        return lb.chunk_gated_delta_rule(q, k, v, g, beta, **options)

    case = cases.gated_delta_rule(tokens=70, key_size=64, key_heads=1)
    assert one(studies.gdn_cases([case], kernel=kernel), "answers")["safe"]
    plans = {"operands": "tf32"}, {"state": "tf32"}
    study = studies.gdn_cases([case], *plans, kernel=kernel, gradients=True)
    row = one(study, "answers", subject="Your GDN kernel")
    assert (row["safe"], row["part"], row["head"], row["error"]) == (
        False,
        "gradient of beta",
        1,
        1,
    )
    assert one(study, "answers", subject="operands=tf32")["safe"]
    assert "Judged without gradients, for want of a model: state=tf32;" in study.finding


def test_an_inverse_kernel_is_judged_beyond_the_sample():
    def kernel(l):
        x = lb.tri_inverse(l)
        x[abs(l).sum((1, 2)) == 0] *= 2  # the matrix of least norm
        return x

    case = cases.gated_delta_rule(tokens=64 * 17, key_size=16)
    case["beta"][:, 128:192, 1] = 0
    study = studies.inverse_cases([case], kernel=kernel)
    row = one(study, "answers")
    assert (row["safe"], row["head"], row["first_token"]) == (False, 1, 128)
    assert "Those peaks are of a sample" in study.finding


def test_a_fault_in_one_faint_head_is_not_hidden_by_the_others():
    case = cases.gated_delta_rule(**SMALL, dtype="float32")
    case["v"][:, :, 1] *= 1e-6
    dump = {"u": lb.simulate.gated_delta_rule_stages(**case)["u"]}
    dump["u"][:, 1] *= 1.01
    row = one(studies.gdn_stages(case=case, dump=dump), "errors", plan="your kernel")
    assert (row["enters_at"], row["head"], row["u"] < 1e-6) == ("u", 1, True)


def test_what_if_costs_the_plan_that_it_is_given(tmp_path):
    case = cases.gated_delta_rule(**SMALL)
    plan = {"operands": "float16", "chunk_size": 32, "inverse_method": "doubling"}
    loaded = cases.load(cases.save(tmp_path / "case", "gated_delta_rule", case))
    study = studies.what_if(plan, case=loaded)
    eager, row = study.tables["errors"]
    out = lb.simulate.gated_delta_rule(**case, **plan, dtype="float32")[0]
    assert row["output_error"] == pytest.approx(
        distance(out, lb.oracle.gated_delta_rule(**case)[0])
    )
    assert eager["differing_share"] == 0 < row["differing_share"]
    assert study.finding.startswith("Safe: the plan operands=float16, chunk_size=32, inverse_")
    assert studies.what_if(plan, case=cases.to_torch(case)).tables == study.tables


@pytest.mark.parametrize("fill", [0, math.nan])
def test_degenerate_inputs_are_shown_all_the_same(fill):
    case = cases.gated_delta_rule(tokens=1, key_size=16)
    case["v"][:] = fill
    for study in (studies.what_if({}, case=case), studies.gdn_length(case)):
        assert "<img" in study._repr_html_()


def test_squaring_fails_on_correlated_keys_while_substitution_holds():
    study = inverse_study()
    squaring = one(study, "on keys", precision="FP32", method="repeated squaring")
    assert squaring["error_on_random_keys"] < 1e-6 < 1 < squaring["worst_error"]
    assert "repeated squaring breaks the textbook bound" in study.finding
    assert "; forward substitution" in study.finding
    assert "But Newton-Schulz breaks it at n = 128, and in TF32, FP16 and BF16." in study.finding


def test_substitution_is_inside_its_bound_unless_it_overflows():
    rows = select(inverse_study().tables["errors"], method="forward substitution")
    assert len(rows) == 4 * 4 * 15
    for row in rows:
        if math.isfinite(row["error"]):
            assert row["residual"] <= row["residual_bound"]
            assert row["error"] <= row["error_bound"]
        else:
            assert row["precision"] == "FP16"
            assert row["condition"] > 65504


def test_the_finding_on_the_inverse_follows_the_data():
    unstable = functools.partial(lb.simulate.tri_inverse, precision="bfloat16")
    finding = studies.inverse(size=2, kernel=unstable).finding
    assert "your kernel breaks" in finding
    assert "repeated squaring and Newton-Schulz stay inside" in finding


GDN = cases.gated_delta_rule(tokens=2, key_size=16)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (
            lambda: studies.what_if({"stat": "tf32"}),
            "plan: got the key 'stat', wanted one of state",
        ),
        (lambda: studies.what_if("tf32"), "plan: got str"),
        (lambda: studies.what_if({"state": "fp8"}, case=GDN), "state: got .fp8., wanted"),
        (lambda: studies.what_if({"rule": "recurrent", "inverse": "tf32"}), "with the recurrent"),
        (lambda: studies.what_if(case={"q": GDN["q"]}), r"case\['k'\]: got NoneType"),
        (lambda: studies.gdn_length("a.safetensors"), "case: got str"),
        (lambda: studies.gdn_length(cases.gated_delta_rule(tokens=0)), "wanted some elements"),
        (lambda: studies.rope_rounding(cases.Case("tri_inverse", "", {})), "wanted one of rope"),
        (lambda: studies.gdn_stages({"chunk_size": 32}), "in chunks of 64"),
        (lambda: studies.gdn_stages(dump={"l": GDN["q"]}), "case: got None"),
        (lambda: studies.gdn_stages(case=GDN, dump={"L": GDN["q"]}), "got the stage 'L'"),
        (lambda: studies.gdn_stages(case=GDN, dump={"l": GDN["q"]}), r"wanted \[1, 2, 64, 64\]"),
        (lambda: studies.gdn_cases("captured"), "cases: got .captured., wanted a list"),
        (lambda: studies.layer_cases("softmax", [GDN]), "op: got 'softmax', wanted one of rope"),
        (lambda: studies.layer_cases("gdn_gates", [GDN]), r"case 1: case\['a'\]: got NoneType"),
        (lambda: studies.inverse(size=257), "size: got 257"),
        (lambda: studies.rope_angles(seed=-1), "seed: got -1"),
    ],
)
def test_bad_arguments_are_named(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()


def test_figures_never_round_to_all_or_nothing():
    shares = (0, 1e-7, 0.004, 0.25, 0.3333, 0.99999, 1)
    shown = ["0%", "1.0e-5%", "0.4%", "25%", "33.3%", ">99.9%", "100%"]
    assert list(map(tabular.percent, shares)) == shown


def test_a_comparison_shows_its_histogram_in_a_notebook():
    x = np.ones(4, np.float32)
    y = (x.view(np.int32) + np.array([0, 0, 3, 600], np.int32)).view(np.float32)
    page = lb.compare(y, x)._repr_html_()
    assert "2 of 4 float32 elements differ" in page
    assert [text in page for text in (">3-4<", ">&gt;512<", ">5-8<")] == [True, True, False]
    assert "<table" not in lb.compare(x, x)._repr_html_()
