"""The checker on sound kernels and imitations of faulty ones. `python -m zoo` gives the rates."""

import pytest

import zoo
from lastbit.checker import replay
from zoo.__main__ import main

# Of the GDN kernels, which cost most, CI takes these.
CHOSEN = {
    *("chunks-of-24", "sequential-sum", "bfloat16-products", "whole-chunks-only", "short-only"),
    *("multiplier-by-log", "no-nan-guard", "scale-bias"),
    *("factored-float16", "packing-shared", "undecayed-carry"),
    *("padding-slot-0", "peek", "decode-forgets-gate", "narrow-pool"),
}


def marked(specimens):
    slow = [s.op == "gated_delta_rule" and s.name not in CHOSEN for s in specimens]
    return [
        pytest.param(specimen, marks=[pytest.mark.slow] * later, id=str(specimen))
        for specimen, later in zip(specimens, slow, strict=True)
    ]


@pytest.mark.parametrize("specimen", marked(zoo.SOUND))
def test_a_sound_kernel_passes(specimen):
    verdict = specimen.check(quick=True)
    verdict.assert_ok()
    assert verdict.findings == ()


@pytest.mark.parametrize("specimen", marked(zoo.FAULTY))
def test_a_fault_is_named_and_its_case_fails_alone(specimen):
    verdict = specimen.check(quick=True)
    assert verdict.exit_code == 1
    assert not specimen.unnamed(verdict), verdict
    for finding in verdict.findings:
        assert verdict.parts[finding.part].status == "fail"
        if finding.kind != "race" and finding.name != "stale inputs":  # they need several calls
            assert replay(finding.case, specimen.fn).exit_code == 1, finding


@pytest.mark.slow
def test_no_false_alarm_on_any_seed_and_no_fault_missed():
    assert main([]) == 0


def test_a_logged_run_is_taken_up_where_it_stopped(tmp_path, capsys):
    flags = ["--quick", "--only", "tri_inverse-solve", "--log", str(tmp_path / "log"), "--sound"]
    assert main([*flags, "0"]) == main([*flags, "0", "1"]) == 0
    printed = capsys.readouterr().out
    assert (printed.count("seed 0"), printed.count("seed 1")) == (1, 1)
    assert "'sound runs': 2" in printed
