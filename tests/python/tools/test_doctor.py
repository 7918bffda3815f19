"""`lastbit doctor`."""

import subprocess
import sys

import pytest
import torch

import lastbit as lb
from lastbit import _cli, _core


@pytest.fixture
def doctor(monkeypatch, capsys):
    """Runs it as on a machine without a GPU."""
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    return lambda: (_cli.main(["doctor"]), capsys.readouterr().out)


def test_what_cannot_run_is_not_called_a_pass(doctor):
    code, text = doctor()
    assert code == 0
    assert (text.count("yes, in"), text.count("not run: ")) == (4, 6)
    for fact in (lb.__version__, torch.__version__.split("+")[0], "hf-4.57-hopper", "invariant-1"):
        assert fact in text


def test_one_wrong_bit_fails_all_recorded_profiles(monkeypatch, doctor):
    rule = _core.chunk_gated_delta_rule

    def wrong(*args):
        results = rule(*args)
        if results[1] is not None:
            results[1].view("uint32")[-1, -1, -1, -1] ^= 1
        return results

    monkeypatch.setattr(_core, "chunk_gated_delta_rule", wrong)
    code, text = doctor()
    assert code == 1
    assert text.count("trials differ; first: prefill") == 3
    assert "trials differ; first: chunk_gated_delta_rule" in text


@pytest.mark.slow
def test_a_failed_launch_is_shown_and_the_other_checks_go_on(monkeypatch, doctor):
    def fail(*_):
        raise RuntimeError("no kernel image")

    monkeypatch.setattr(_core, "tri_inverse", fail)
    code, text = doctor()
    assert code == 1
    assert "raised: no kernel image" in text
    assert "yes, in 2 trials" in text


def test_it_needs_neither_torch_nor_transformers():
    script = """
import sys
sys.modules.update(torch=None, transformers=None)
from lastbit import _cli
sys.exit(_cli.main(["doctor"]))
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (result.returncode, result.stdout.count("yes, in")) == (0, 4), result.stderr


@pytest.mark.gpu
def test_every_check_of_the_default_profile_passes_on_a_hopper(capsys):
    assert _cli.main(["doctor"]) == 0
    assert capsys.readouterr().out.count("yes, in") == 8
