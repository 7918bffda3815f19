"""What every op's spec must hold, whichever ops there are."""

import pytest

from lastbit._base.profiles import DEFAULT_PROFILE
from lastbit._evidence import recorded
from lastbit._evidence.trials import Trial
from lastbit._ops.registry import MODES, SPECS


def test_no_two_ops_share_a_modes_name():
    assert len(MODES) == sum(len(spec.modes) for spec in SPECS.values())


@pytest.mark.parametrize("op", MODES)
def test_every_trial_that_a_spec_lists_has_been_recorded(op):
    stored = [entry.trial for entry in recorded.load(DEFAULT_PROFILE).entries]
    listed = [Trial(op, each.case, each.options) for each in MODES[op].recorded]
    assert listed
    assert [trial.name for trial in listed if trial not in stored] == []


@pytest.mark.parametrize("op", MODES)
def test_drawn_trials_are_seeded_and_inside_the_envelope(op):
    """Outside it, the ParityWarning would be an error."""
    trials = [Trial.draw(op, seed) for seed in range(3)]
    assert trials[0] == Trial.draw(op, 0) != trials[1]
    assert all(trial.ours(trial.inputs()) for trial in trials)
