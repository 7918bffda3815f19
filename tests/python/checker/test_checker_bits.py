"""A kernel's bits against another kernel's, and against its own when the work is cut otherwise."""

import json

import numpy as np
import pytest

import lastbit as lb
from lastbit._cli import main
from lastbit.checker import replay

QUIET = {"dtypes": "float32", "arrays": "numpy", "save_to": False, "progress": False, "quick": True}


def rope(rounding):
    return lambda q, k, cos, sin: lb.rope(q, k, cos, sin, rounding=rounding)


def test_a_rewrite_has_the_bits_of_the_original():
    verdict = lb.check("rope", rope("fma"), exact=rope("fma"), sizes=16, **QUIET)
    verdict.assert_ok()
    assert verdict.parts["parity"].required
    assert json.loads(verdict.to_json())["contract"]["exact"] == "function"


def test_a_rewrite_that_differs_on_one_shape_fails_parity_alone():
    def rewrite(q, k, cos, sin):
        return rope("fma_cos" if q.shape[2] == 1 else "fma")(q, k, cos, sin)

    verdict = lb.check("rope", rewrite, exact=rope("fma"), sizes=16, **QUIET)
    (finding,) = verdict.findings
    assert (finding.part, finding.name) == ("parity", "bits differ")
    assert verdict.invariance == {"batching": True, "splitting": False}
    assert replay(finding.case, rewrite, exact=rope("fma"), arrays="numpy").exit_code == 1
    assert replay(finding.case, rope("fma"), exact=rope("fma"), arrays="numpy").ok
    # Without the original, a replay cannot pass.
    assert replay(finding.case, rewrite, arrays="numpy").exit_code == 3


def test_an_original_that_gives_no_result_is_no_pass():
    verdict = lb.check("tri_inverse", lb.tri_inverse, exact=lambda l: 1 / 0, sizes=16, **QUIET)
    assert verdict.exit_code == 3
    assert "ZeroDivisionError" in verdict.parts["parity"].detail


@pytest.mark.slow
def test_the_command_takes_an_original(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    source = "import lastbit\ndef old(l): return lastbit.tri_inverse(l, method='doubling')"
    (tmp_path / "k.py").write_text(source)
    flags = [
        "--op",
        "tri_inverse",
        "--arrays",
        "numpy",
        "--dtypes",
        "float32",
        "--sizes",
        "16",
        "--exact-as",
        "k.py:old",
    ]
    assert main(["check", "k.py:old", *flags]) == 0
    assert main(["check", "lastbit:tri_inverse", *flags]) == 1


def rule(fn):
    return lb.check("gated_delta_rule", fn, sizes=16, supports="packing", **QUIET)


def test_the_recurrent_rule_is_invariant_and_the_chunked_one_only_between_chunks():
    def recurrent(q, k, v, **options):
        return lb.recurrent_gated_delta_rule(q, k, v, profile="invariant-1", **options)

    def chunked(q, k, v, **options):
        return lb.chunk_gated_delta_rule(q, k, v, profile="invariant-1", **options)

    assert rule(recurrent).invariance == {"batching": True, "packing": True, "splitting": True}
    verdict = rule(chunked)
    verdict.assert_ok()
    assert verdict.invariance == {"batching": True, "packing": True, "splitting": False}
    assert "multiples of 64 tokens change no bit" in verdict.notes[-1]


@pytest.mark.parametrize("way", ["batching", "packing"])
def test_a_kernel_that_picks_its_algorithm_by_the_work_is_not_invariant(way):
    def kernel(q, k, v, **options):
        many = len(q) > 1 if way == "batching" else np.size(options.get("cu_seqlens")) > 2
        fn = lb.chunk_gated_delta_rule if many else lb.recurrent_gated_delta_rule
        return fn(q, k, v, profile="invariant-1", **options)

    verdict = rule(kernel)
    verdict.assert_ok()
    assert [w for w in ("batching", "packing") if not verdict.invariance[w]] == [way]
