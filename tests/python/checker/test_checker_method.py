"""The checker's method: what its suite covers, what a pass proves, and how a trigger is found."""

import itertools
import weakref

import numpy as np
import pytest
import torch

import lastbit as lb
from lastbit import cases
from lastbit.checker import replay
from lastbit.checker._ops import op_for
from zoo import gdn, rope, tables

QUIET = {"save_to": False, "progress": False}
SMALL = {"sizes": 16, "dtypes": "float32", "arrays": "numpy", "quick": True} | QUIET
QWEN = {
    "text_config": {
        "dtype": "bfloat16",
        "head_dim": 32,
        "num_attention_heads": 6,
        "num_key_value_heads": 2,
        "rope_parameters": {"rope_theta": 1e7, "partial_rotary_factor": 0.25},
        "linear_key_head_dim": 16,
        "linear_value_head_dim": 8,
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 4,
    }
}


def rule_with(change):
    def kernel(q, k, v, g, beta, cu_seqlens=None, **options):
        inputs = {"q": q, "k": k, "v": v, "g": g, "beta": beta, "cu_seqlens": cu_seqlens}
        return lb.recurrent_gated_delta_rule(**inputs | options | change(**inputs))

    return kernel


def only_finding(verdict):
    (finding,) = verdict.findings
    return finding


@pytest.mark.parametrize("regime", ["prefill", "decode"])
def test_every_hard_value_meets_every_real_size(regime):
    op = op_for("gated_delta_rule", {})
    suite = [op.space.full(settings) for settings in op.crossings]
    suite = [s for s in suite if (s["tokens"] == 1) == (regime == "decode")]
    values = [
        (choice.name, level.value)
        for choice in op.space.choices.values()
        for level in choice.levels[1:]
        if choice.hard and level.crossed
    ]
    shapes = [("heads", 128), ("rows", 64), ("packing", "ragged"), ("state", "padded-pool")]
    shapes += [("tokens", 8192), ("tokens", 65)] * (regime == "prefill")
    assert len(values) >= 15
    for pair in itertools.product(values, shapes):
        assert any(dict(pair).items() <= settings.items() for settings in suite), pair
    assert any(s["packing"] != "none" and s["rows"] == 64 for s in suite)


def test_a_pass_says_what_it_covered():
    verdict = lb.check("rope", lb.rope, sizes=16, arrays="numpy", dtypes="float32", **QUIET)
    assert verdict.coverage.largest == {"tokens": 65537, "heads": 128, "rows": 1025}
    assert verdict.coverage.bias["float32"] < 1e-4
    assert "Covered: up to 65537 tokens" in str(verdict)


@pytest.mark.parametrize("gate", [-1e9, -1e30])
def test_zeros_never_pass_a_case_that_chunked_algorithms_lose(gate):
    inputs = cases.gated_delta_rule(tokens=64, key_size=32)
    inputs["g"][0, 0] = gate
    case = cases.Case("gated_delta_rule", "", inputs)

    def zeros(*arrays, **options):
        out, state = lb.recurrent_gated_delta_rule(*arrays, **options)
        return 0 * out, state

    verdict = replay(case, zeros, arrays="numpy")
    assert verdict.exit_code == 3
    assert "prove nothing" in verdict.notes[0]
    replay(case, lb.recurrent_gated_delta_rule, arrays="numpy").assert_ok()


def test_a_kernel_is_held_to_its_own_class_unless_another_is_asked_for():
    def sloppy_at_zero(g, v, **_):
        return {} if g is None or g.any() else {"v": v.astype(np.float16).astype(v.dtype)}

    verdict = lb.check("gated_delta_rule", rule_with(sloppy_at_zero), **SMALL)
    assert "only when g is exactly 0" in only_finding(verdict).evidence
    assert (
        replay(verdict.findings[0].case, rule_with(sloppy_at_zero), arrays="numpy").exit_code == 1
    )
    lb.check(
        "gated_delta_rule", rule_with(sloppy_at_zero), precision="float16", **SMALL
    ).assert_ok()


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_one_rounding_that_a_group_of_heads_shares_is_no_bias(dtype):
    op = op_for("gated_delta_rule", {"sizes": 16})
    fn = gdn.kernel(norm=gdn.narrow_l2norm)
    settings = {"dtype": dtype, "rows": 1, "heads": 64, "grouping": "all", "tokens": 1}
    for draw in range(4):
        trial = op.case(settings | {"state": "none", "draw": draw})
        replay(cases.Case(op.name, "", trial.inputs, {"trial": trial.notes()}), fn).assert_ok()


@pytest.mark.slow
def test_an_edge_off_the_ladder_is_bisected():
    def fn(q, k, cos, sin):
        q_out, k_out = lb.rope(q, k, cos, sin)
        q_out[:, :, 1500:] = 0.5
        return q_out, k_out

    finding = only_finding(lb.check("rope", fn, **SMALL))
    assert "right up to 1500 tokens, wrong from 1501" in finding.evidence
    assert finding.case.inputs["q"].shape[:3] == (1, 1, 1501)


def test_a_fault_that_needs_two_properties_is_blamed_on_both_and_on_no_other():
    def many_heads_at_zero(g, v, **_):
        return {"v": v[..., ::-1]} if g is not None and not g.any() and g.shape[2] > 100 else {}

    options = SMALL | {"quick": False, "sizes": 8}
    finding = only_finding(lb.check("gated_delta_rule", rule_with(many_heads_at_zero), **options))
    assert "only when g is exactly 0; right up to 100 heads, wrong from 101." in finding.evidence


@pytest.mark.parametrize(
    ("change", "convention"),
    [
        (lambda g, **_: {"g": 0.37 * g}, {"gate_factor": 0.37}),
        (lambda beta, **_: {"beta": np.float32(0.9998) * beta}, {"beta_factor": 0.9998}),
    ],
)
def test_a_fitted_number_is_quoted_and_can_be_declared(change, convention):
    verdict = lb.check("gated_delta_rule", rule_with(change), **SMALL)
    assert f"declare conventions={convention}" in only_finding(verdict).evidence
    lb.check(
        "gated_delta_rule", rule_with(change), conventions=verdict.conventions, **SMALL
    ).assert_ok()


def test_an_epsilon_is_fitted():
    fn = gdn.kernel(norm=lambda x: x / (x.norm(dim=-1, keepdim=True) + 3e-7))
    verdict = lb.check("gated_delta_rule", fn, **SMALL | {"arrays": "torch", "lacks": "gradients"})
    assert (only_finding(verdict).name, verdict.conventions["epsilon"]) == ("epsilon", "sum 3e-7")


def test_a_fault_without_a_name_is_described():
    def times_norm(q, k, cos, sin):
        q_out, k_out = lb.rope(q, k, cos, sin)
        return q_out * np.square(q).mean(-1, keepdims=True).clip(1e-3, 1e3), k_out

    def cross_wired(q, k, cos, sin):
        q_out, k_out = lb.rope(q, k, cos, sin)
        q_out[:, :1, :, 8:] = k_out[:, :1, :, 8:]
        return q_out, k_out

    evidence = lb.check("rope", times_norm, **SMALL).findings[0].evidence
    assert "goes as the size of q to the power 2" in evidence
    assert "are those of k_out" in lb.check("rope", cross_wired, **SMALL).findings[0].evidence


def test_lanes_that_are_only_misplaced_are_listed():
    def fn(q, k, cos, sin):
        q_out, k_out = lb.rope(q, k, cos, sin)
        return q_out[..., [0, 1, 2, 7, 3, *range(5, 7), 4, *range(8, 16)]], k_out

    finding = only_finding(lb.check("rope", fn, **SMALL))
    assert (
        "the lanes 3, 4, 7 (axis 3) hold the true results of the lanes 7, 3, 4" in finding.evidence
    )


def test_a_result_that_depends_on_another_head_is_told_so():
    def fn(q, k, cos, sin):
        return lb.rope(q + np.roll(q, 1, 1) * np.float32(0.3), k, cos, sin)

    evidence = lb.check("rope", fn, **SMALL).findings[0].evidence
    assert "A change in head 1 of q reaches the heads 1-2 of q_out" in evidence


def test_a_backward_pass_that_lacks_an_input_is_told_which():
    def fn(q, k, v, initial_state, **options):
        right = gdn.plain(q, k, v, initial_state=initial_state, **options)
        if initial_state is None or not q.requires_grad or right[1] is None:
            return right
        lacking = gdn.plain(
            q, k, v, initial_state=initial_state - initial_state.detach(), **options
        )
        return [x.detach() + (y - y.detach()) for x, y in zip(right, lacking, strict=True)]

    evidence = lb.check("gated_delta_rule", fn, **SMALL | {"arrays": "torch"}).findings[0].evidence
    assert "as if initial_state were 0" in evidence


def test_an_accident_is_no_refusal_of_a_keyword_that_the_kernel_names():
    def failing(how):
        def fn(q, k, cos, sin, unsqueeze_dim=1):
            return lb.rope(q, k, cos, sin) if unsqueeze_dim == 1 else how()

        return lb.check("rope", fn, **SMALL)

    def on_purpose():
        raise RuntimeError("unsupported")

    assert only_finding(failing(lambda: [][0])).name == "raises"
    assert "unsupported" in failing(on_purpose).not_tested["unsqueeze_dim"]


@pytest.mark.parametrize("step", ["explain", "Bisection", "symptoms.where"])
def test_an_error_in_the_diagnosis_does_not_cost_the_verdict(step, monkeypatch):
    monkeypatch.setattr(f"lastbit.checker._diagnosis.diagnose.{step}", lambda *_: 1 / 0)
    verdict = lb.check("tri_inverse", lambda l: lb.tri_inverse(l)[:, ::-1], **SMALL)
    assert (verdict.exit_code, len(verdict.findings) > 0) == (1, True)
    assert "ZeroDivisionError" in verdict.notes[0]


def test_a_configs_number_is_fitted():
    def fn(config, position_ids):
        if config["rope_parameters"]["rope_type"] == "llama3":
            config["rope_scaling"]["original_max_position_embeddings"] = 3000
        return lb.rope_tables(config, position_ids)

    evidence = lb.check("rope_tables", fn, **SMALL | {"sizes": 64}).findings[0].evidence
    assert "if original_max_position_embeddings is 3000, not 8192" in evidence


def test_a_misread_position_is_measured():
    fn = tables.kernel(positions=lambda x: x.clamp(max=2047))
    evidence = lb.check("rope_tables", fn, sizes=64, quick=True, **QUIET).findings[0].evidence
    assert " as 2047" in evidence


def test_a_table_entry_is_named_with_its_frequency():
    fn = tables.kernel(rates=lambda x: x * (1 - 0.5 * (torch.arange(len(x)) == 30)))
    evidence = lb.check("rope_tables", fn, sizes=64, quick=True, **QUIET).findings[0].evidence
    assert "entries 30, 62 turn at other frequencies" in evidence
    assert f"has {0.5 * 1e4 ** (-30 / 32):.3g}"[:-5] in evidence


def test_a_yarn_variant_that_is_lacking_is_quoted():
    verdict = lb.check("rope_tables", tables.kernel("always truncates"), quick=True, **QUIET)
    assert "declare lacks=['yarn_truncate']" in only_finding(verdict).evidence


def test_a_budget_finds_what_the_suite_does_not_reach():
    def fn(q, k, cos, sin):
        return lb.rope(q, k, cos, -sin if 9 <= q.shape[2] <= 14 else sin)

    assert lb.check("rope", fn, **SMALL).ok
    assert "tokens" in only_finding(lb.check("rope", fn, budget=600, **SMALL)).evidence
    assert lb.check("rope", lb.rope, budget=0.5, **SMALL).ok


@pytest.mark.parametrize(
    ("op", "fn", "sizes", "heads"),
    [("rope", rope.eager, (32, 8), (6, 2)), ("gated_delta_rule", gdn.plain, (16, 8), (4, 2))],
)
def test_like_takes_a_models_shapes(op, fn, sizes, heads):
    verdict = lb.check(op, fn, like=QWEN, quick=True, **QUIET)
    verdict.assert_ok()
    found = [verdict.contract[name] for name in ("dtypes", "sizes", "heads")]
    assert found == [("bfloat16",), (sizes,), heads]


@pytest.mark.parametrize(
    ("op", "config", "sizes", "heads"),
    [
        (
            "rope",
            {"model_type": "gptj", "n_embd": 4096, "n_head": 16, "rotary_dim": 64},
            (256, 64),
            (16, 16),
        ),
        (
            "rope",
            {"model_type": "gemma3", "text_config": {"hidden_size": 2560}},
            (256, 256),
            (8, 4),
        ),
        ("rope", {"model_type": "llama", "num_attention_heads": 16}, (256, 256), (16, 16)),
        (
            "gated_delta_rule",
            {"linear_attn_config": {"head_dim": 96, "num_heads": 8}},
            (96, 96),
            (8, 8),
        ),
        (
            "gated_delta_rule",
            {"linear_head_dim": 128, "linear_num_heads": 64},
            (128, 128),
            (64, 64),
        ),
    ],
)
def test_like_reads_other_keys_and_a_models_defaults(op, config, sizes, heads):
    contract = op_for(op, {"like": config | {"torch_dtype": "float16"}}).contract
    assert contract.dtypes == ("float16",)
    assert (contract.sizes, contract.heads) == ((sizes,), heads)


def test_the_callers_torch_settings_leave_the_bounds_alone():
    op = op_for("gated_delta_rule", {"sizes": 8, "seed": 9})
    trial = op.case({"backward": "yes", "tokens": 5, "state": "none"})
    usual = op.baselines(trial, "float32")[0]()
    torch.set_default_dtype(torch.bfloat16)
    try:
        with torch.inference_mode(), torch.autocast("cpu"):
            lb.assert_bit_equal(op.baselines(trial, "float32")[0]()["grad_k"], usual["grad_k"])
    finally:
        torch.set_default_dtype(torch.float32)


def test_a_verdict_does_not_depend_on_the_check_before_it():
    """Checks share their cases and bounds only where those are the same."""

    def narrow(a, b, log, dt_bias):
        g, beta = lb.gdn_gates(a, b, log, dt_bias)
        return g.bfloat16().float(), beta

    options = {"dtypes": "bfloat16", "quick": True} | QUIET
    verdicts = [lb.check("gdn_gates", narrow, precision=x, **options) for x in (None, "bfloat16")]
    assert [verdict.ok for verdict in verdicts] == [False, True]


def test_the_last_checks_cases_are_freed_without_a_collection():
    options = {"dtypes": "bfloat16", "quick": True}
    lb.check("rope", rope.eager, **options, **QUIET)
    library = weakref.ref(op_for("rope", options).library)
    assert library().cases
    op_for("rope", options | {"seed": 1})
    assert library() is None
