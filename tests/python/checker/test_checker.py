"""What `lastbit.check` promises beside naming faults: its contract, its views and its cases."""

import json
import subprocess
import sys

import numpy as np
import pytest
import torch

import lastbit as lb
from lastbit import cases
from lastbit.checker import _layouts, declare, replay
from zoo import gdn, inverse, rope


def check(op, fn, **options):
    usual = {"dtypes": "float32" if op == "tri_inverse" else "bfloat16", "quick": True}
    return lb.check(op, fn, **usual | {"save_to": False, "progress": False} | options)


def statuses(verdict):
    return {name: part.status for name, part in verdict.parts.items()}


def names(verdict):
    return [finding.name for finding in verdict.findings]


@pytest.mark.parametrize(
    ("op", "fn", "exact"),
    [
        ("rope", lb.rope, True),
        ("rope_tables", lb.rope_tables, True),
        ("gated_delta_rule", lb.gated_delta_rule, True),
        ("tri_inverse", lb.tri_inverse, "substitution"),
    ],
)
def test_the_twins_pass_every_part_on_numpy_arrays(op, fn, exact):
    verdict = check(op, fn, arrays="numpy", exact=exact)
    assert set(statuses(verdict).values()) == {"pass"}, verdict
    assert verdict
    assert verdict.exit_code == 0


def test_it_needs_no_torch():
    program = (
        "import sys; sys.modules['torch'] = None; import lastbit as lb; "
        "v = lb.check('rope', lb.rope, dtypes='bfloat16', quick=True); "
        " v.assert_ok(); print(v.not_tested)"
    )
    run = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert "'gradients': 'they need torch tensors'" in run.stdout, run.stderr


def test_parity_and_accuracy_are_separate():
    fused = rope.kernel(rope.wide)
    assert check("rope", fused).ok
    assert "wide" in check("rope", fused).recipes
    verdict = check("rope", fused, exact=True)
    assert statuses(verdict) == dict.fromkeys(verdict.parts, "pass") | {"parity": "fail"}
    assert "first at [" in verdict.findings[0].evidence
    assert "the recipe wide gives this one" in verdict.findings[0].evidence


def test_bits_that_no_case_is_promised_for_are_no_pass():
    verdict = check("tri_inverse", lb.tri_inverse, sizes=16, exact=True)
    assert (verdict.parts["parity"].status, verdict.exit_code) == ("not tested", 3)


def test_the_tightest_class_is_reported():
    assert check("gated_delta_rule", gdn.plain).precision == {"bfloat16": "float32"}
    verdict = check("gated_delta_rule", gdn.tensor_cores)
    assert verdict.precision == {"bfloat16": "bfloat16"}
    assert {row.output for row in verdict.accuracy} == {
        *("out", "final_state", "grad_initial_state"),
        *(f"grad_{name}" for name in ("q", "k", "v", "g", "beta")),
    }
    assert all(0 < row.error <= row.bound for row in verdict.accuracy)


def test_a_convention_is_read_off_and_can_then_be_declared():
    fn = rope.kernel(rope.neighbours_from_halves)
    verdict = check("rope", fn)
    assert (verdict.parts["structure"].status, verdict.parts["accuracy"].status) == (
        "pass",
        "inconclusive",
    )
    assert verdict.conventions["pairing"] == "adjacent"
    assert check("rope", fn, conventions=verdict.conventions).ok


def test_a_refused_feature_counts_only_if_declared():
    verdict = check("rope", rope.whole_heads)
    assert verdict.ok
    assert "RuntimeError" in verdict.not_tested["partial_width"]
    assert names(check("rope", rope.whole_heads, supports="partial_width")) == ["raises"]
    one_angle = rope.kernel(rope.one_angle)
    assert "lane_angles" in check("rope", one_angle).not_tested
    assert not check("rope", one_angle, supports="lane_angles").ok


def test_a_kernel_without_a_feature_need_not_take_its_keyword():
    def bare(q, k, v, g, beta, output_final_state):
        return gdn.plain(q, k, v, g, beta, None, output_final_state, False)

    verdict = check("gated_delta_rule", bare, lacks=["l2norm", "initial_state"], sizes=32)
    verdict.assert_ok()
    assert verdict.not_tested["l2norm"] == "declared as lacking"
    assert "epsilon" not in verdict.conventions


def test_a_keyword_that_vanishes_into_kwargs_is_a_refusal():
    def swallowing(q, k, v, g, beta, initial_state, output_final_state, **kwargs):
        state = initial_state if initial_state is None else initial_state[: len(q)]
        l2norm = kwargs["use_qk_l2norm_in_kernel"]
        return gdn.plain(q, k, v, g, beta, state, output_final_state, l2norm)

    verdict = check("gated_delta_rule", swallowing, sizes=8)
    verdict.assert_ok()
    for feature in ("packing", "scale", "state_pool"):
        assert "silently ignores" in verdict.not_tested[feature]


def test_parity_names_a_recipe_that_holds_up_to_an_edge():
    flushing = rope.before(lambda x: x * (x.abs() >= 2**-126), rope.kernel(rope.wide))
    assert "It has wide's bits on" in check("rope", flushing).parts["parity"].detail


@pytest.mark.slow
def test_a_decode_kernel_is_fed_token_by_token():
    def decode(q, k, v, **options):
        assert q.shape[1] == 1
        return lb.recurrent_gated_delta_rule(q, k, v, **options)

    options = {"arrays": "numpy", "sizes": 64, "heads": (4, 2), "max_tokens": 1}
    check("gated_delta_rule", decode, exact=True, **options).assert_ok()


@pytest.mark.parametrize("error", [RuntimeError("no"), SystemExit(0), NotImplementedError()])
def test_a_kernel_that_always_raises_passes_nothing(error):
    def fn(l):
        raise error

    verdict = check("tri_inverse", fn)
    assert "pass" not in statuses(verdict).values()
    assert (verdict.exit_code, names(verdict)) == (1, ["raises"])
    assert type(error).__name__ in verdict.findings[0].evidence


@pytest.mark.parametrize(
    "fn",
    [
        lambda q, k, v, **_: None,
        lambda q, k, v, **_: ("out", 3),
        lambda q, k, v, **_: (None, None),
        lambda q, k, v, **_: (v.long(), v.long()),
        lambda q, k, v, **_: (v.sum(), v[:0]),
        lambda q, k, v, **_: (v * torch.nan, v * torch.inf),
    ],
)
def test_nonsense_is_a_verdict_and_no_crash(fn):
    verdict = check("gated_delta_rule", fn, sizes=8)
    assert verdict.exit_code == 1
    assert json.loads(verdict.to_json())["findings"]


def test_a_dtype_that_raises_is_a_failure_with_a_hint():
    def fn(l):
        return torch.from_numpy(np.linalg.inv(np.eye(l.shape[-1]) + l.numpy()))

    verdict = check("tri_inverse", fn, dtypes=[torch.float32, "bfloat16"])
    assert "declare dtypes=['float32']" in verdict.findings[0].evidence
    assert check("tri_inverse", fn).ok


def test_an_in_place_kernel_gets_copies_and_is_said_to_write():
    case = cases.tri_inverse(count=2, size=16)
    before = case["l"].copy()
    verdict = check("tri_inverse", inverse.in_place, inplace=True, cases=[case])
    assert verdict.ok
    assert "It overwrote l" in str(verdict)
    lb.assert_bit_equal(case["l"], before)


def test_an_ill_conditioned_case_proves_nothing_either_way():
    case = {"l": -np.tri(64, k=-1, dtype=np.float32)}
    verdict = check("tri_inverse", inverse.plain, cases=[case])
    assert (verdict.exit_code, verdict.findings) == (3, ())
    assert "Ill-conditioned" in verdict.notes[0]
    assert replay(cases.Case("tri_inverse", "", case), inverse.plain).exit_code == 3


def test_the_users_own_tensors_are_judged(tmp_path):
    def wrong_at_77(q, k, cos, sin):
        return rope.eager(q, k, cos, -sin if q.shape[2] == 77 else sin)

    case = cases.to_torch(cases.rope(tokens=77, unsqueeze_dim=2))
    path = cases.save(tmp_path / "a.safetensors", "rope", case, label="layers.3")
    assert check("rope", wrong_at_77).ok
    assert check("rope", rope.eager, cases=[path, case]).ok
    assert "user-0-layers-3" in check("rope", wrong_at_77, cases=path).findings[0].evidence


def test_a_users_state_is_read_in_the_declared_layout():
    def kernel(q, k, v, initial_state, **options):
        out, state = gdn.plain(q, k, v, initial_state=initial_state.mT, **options)
        return out, state.mT

    inputs = cases.gated_delta_rule(tokens=5, key_size=16, value_size=32, with_state=True)
    inputs["initial_state"] = inputs["initial_state"].swapaxes(2, 3)
    case = cases.Case("gated_delta_rule", "", inputs)
    replay(case, kernel, conventions={"state_layout": "vk"}).assert_ok()


@pytest.mark.parametrize("limit", ["max_tokens", "token_multiple"])
def test_a_packed_case_is_not_held_against_a_kernel_that_is_fed_in_pieces(limit):
    case = cases.gated_delta_rule(tokens=20, key_size=16) | {"cu_seqlens": [0, 7, 20]}
    with pytest.raises(ValueError, match=rf"cases\[0\]: got cu_seqlens, wanted none .*{limit}"):
        replay(cases.Case("gated_delta_rule", "", case), gdn.packing(), **{limit: 8})


def test_what_is_no_case_is_named():
    with pytest.raises(TypeError, match="cases: got NoneType, wanted dicts"):
        check("rope", rope.eager, cases=None)
    with pytest.raises(TypeError, match="case: got dict, wanted a Case or a path"):
        replay(cases.rope(), rope.eager)


def test_a_failure_is_shrunk_saved_and_replayed(tmp_path):
    faulty = gdn.kernel(slip="ratio")
    (finding,) = check("gated_delta_rule", faulty, save_to=tmp_path / "failures").findings
    assert list((tmp_path / "failures").iterdir()) == [finding.path]
    batch, tokens, heads, _ = cases.load(finding.path).inputs["v"].shape
    assert (batch, heads) == (1, 1)
    assert tokens <= 64
    assert replay(finding.path, faulty).parts["health"].status == "fail"
    assert replay(finding.path, gdn.plain).ok


def test_offsets_that_wrap_are_found(monkeypatch):
    monkeypatch.setattr(_layouts, "FAR", 2**20)

    def wrapping(l):
        offsets = torch.arange(l.numel()).view(l.shape) % 2**20
        return inverse.plain(l.flatten()[offsets])

    assert check("tri_inverse", wrapping).ok
    assert check("tri_inverse", inverse.plain, supports="large_offsets").ok
    assert names(check("tri_inverse", wrapping, supports="large_offsets")) == ["32-bit offsets"]


def test_the_views_agree_and_keep_a_kernels_text_as_text():
    def fn(l):
        raise ValueError("<script>\x1b[2J")

    verdict = check("tri_inverse", fn)
    data = json.loads(verdict.to_json())
    assert (data["format"], data["version"], data["ok"]) == ("lastbit-verdict", 1, False)
    assert {name: part["status"] for name, part in data["parts"].items()} == statuses(verdict)
    assert "<script>" not in verdict._repr_html_()
    assert "&lt;script&gt;" in verdict._repr_html_()
    assert "\x1b" not in str(verdict)
    with pytest.raises(AssertionError, match=r"(?s)FAIL: fn as tri_inverse.*interface: raises"):
        verdict.assert_ok()


def test_a_seed_fixes_the_verdict_and_progress_rises_to_one():
    shares = []
    first = check("tri_inverse", inverse.plain, seed=5, progress=shares.append)
    assert first.to_json() == check("tri_inverse", inverse.plain, seed=5).to_json()
    assert first.accuracy != check("tri_inverse", inverse.plain, seed=6).accuracy
    assert shares == sorted(shares)
    assert shares[-1] == 1


def test_declarations_stay_with_a_kernel_and_can_be_overridden():
    fn = declare("tri_inverse", inplace=True)(lambda l: inverse.in_place(l))
    assert check("tri_inverse", fn).ok
    assert not check("tri_inverse", fn, inplace=False).ok
    with pytest.raises(ValueError, match="op: got 'rope', wanted 'tri_inverse'"):
        check("rope", fn)


@pytest.mark.parametrize(
    ("op", "options", "message"),
    [
        ("gdn", {}, "op: got 'gdn', wanted one of rope"),
        ("rope", {"dtypes": []}, "dtypes: got none"),
        ("rope", {"dtypes": "float64"}, "dtypes: got 'float64'"),
        ("rope", {"sizes": 63}, "sizes: got a rotary width of 63"),
        ("rope", {"sizes": 10**9}, "sizes: got 1000000000, wanted 1 to 256"),
        ("rope", {"max_tokens": 1}, "max_tokens: got 1, wanted None for rope"),
        ("rope", {"conventions": {"pairing": "odd"}}, r"conventions\['pairing'\]: got 'odd'"),
        ("rope", {"conventions": {"gate": "log"}}, "conventions: got 'gate'"),
        ("rope", {"supports": "packing"}, "supports: got 'packing'"),
        ("rope", {"supports": "nan", "lacks": "nan"}, "lacks: got 'nan'"),
        ("rope", {"supports": "odd_sizes", "sizes": 64}, "supports: got 'odd_sizes'"),
        ("rope", {"supports": "gradients", "arrays": "numpy"}, "arrays: got 'numpy'"),
        ("rope", {"exact": "eager"}, "exact: got 'eager'"),
        ("rope", {"seed": -1}, "seed: got -1"),
        ("rope", {"device": "abacus"}, "device: got 'abacus'"),
        ("rope", {"cases": [{"q": np.ones(2)}]}, r"cases\[0\]: got no 'k'"),
        ("rope", {"cases": [cases.Case("tri_inverse", "", {})]}, "got a case of tri_inverse"),
        ("tri_inverse", {"cases": [{"l": np.ones((2, 3), "f")}]}, r"cases\[0\]: l: got"),
        ("gated_delta_rule", {"heads": (3, 2)}, "heads: got"),
        ("gated_delta_rule", {"conventions": {"scale": 0}}, "wanted a positive number"),
        ("gated_delta_rule", {"conventions": {"epsilon": "1e-6"}}, "as in 'root 1e-5'"),
        ("gated_delta_rule", {"like": {"head_dim": 64}}, "like: linear_key_head_dim: got"),
        ("rope", {"budget": -1}, "budget: got -1"),
    ],
)
def test_bad_options_are_named(op, options, message):
    with pytest.raises(ValueError, match=message):
        check(op, rope.eager, **options)
