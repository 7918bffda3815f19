"""Twins and kernels against what real HF eager and FLA gave on a Hopper GPU."""

import json
from pathlib import Path

import numpy as np
import pytest

import lastbit as lb
from lastbit import _core
from lastbit._base.profiles import DEFAULT_PROFILE
from lastbit._evidence import headline, recorded
from lastbit._evidence.trials import Trial

ENTRIES = [entry for name in recorded.RECORDED_PROFILES for entry in recorded.load(name).entries]
WHOLE = dict(np.load(Path(__file__).parents[2] / "recorded" / "results.npz"))


def label(entry):
    return f"{entry.profile} {entry.trial.name}"


def marked(entry):
    """The profiles share the code that the large trials reach."""
    slow = entry.large and entry.profile == "hf-4.57-hopper"
    return pytest.param(entry, marks=[pytest.mark.slow] * slow, id=label(entry))


@pytest.mark.parametrize("entry", [marked(entry) for entry in ENTRIES])
def test_the_twin_has_the_recorded_bits(entry):
    assert entry.holds()


@pytest.mark.gpu
@pytest.mark.parametrize(
    "entry", [e for e in ENTRIES if _core.profiles[e.profile].on_gpu], ids=label
)
def test_the_kernel_has_the_recorded_bits(entry):
    assert entry.holds("cuda")


@pytest.mark.parametrize("key", WHOLE, ids=lambda key: json.loads(key)["op"])
def test_whole_recorded_results(key, device):
    trial = Trial(**json.loads(key))
    lb.assert_bit_equal(trial.ours(trial.inputs(device))[0], WHOLE[key])


def test_a_digest_sees_one_bit_and_the_sign_of_zero_but_no_nan_payload():
    def digest(*bits):
        return recorded.digest([np.array(bits, np.uint32).view(np.float32)])

    assert digest(0x3F800000) != digest(0x3F800001)
    assert digest(0) != digest(0x80000000)
    assert digest(0x7FC00000, 1) == digest(0xFFFFFFFF, 1) != digest(0x7F800000, 1)


def test_the_recordings_tell_the_orders_apart():
    """Were a threshold invisible in its trials, they would hold nothing."""
    few = [
        e
        for e in ENTRIES
        if e.trial.op == "prefill" and not e.large and e.profile == DEFAULT_PROFILE
    ]
    differing = [e for e in few if not e.matches(e.trial.ours(e.trial.inputs(), "invariant-1"))]
    matrices = {e.trial.case.get("heads", 2) * -(-e.trial.case["tokens"] // 64) for e in differing}
    assert {8, 9, 32} <= matrices
    assert 33 not in matrices


def test_the_headline_finds_no_differing_bit():
    rows = headline.measure()
    assert [row.differing for row in rows] == [0, 0, 0, 0]
    assert all(0 < row.rel_l2_error < 3e-3 for row in rows)
    assert "GDN prefill" in headline.format_table(rows)
