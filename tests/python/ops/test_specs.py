"""What every op's spec must hold, whichever ops there are."""

import pytest

from lastbit._base.profiles import DEFAULT_PROFILE
from lastbit._evidence import recorded
from lastbit._evidence.trials import Trial
from lastbit._ops.registry import MODES, SPECS
from lastbit.checker._ops import OPS, told_by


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


def test_the_checker_has_every_op_that_has_a_spec():
    checked = {spec.gradients_of or name for name, spec in SPECS.items() if not spec.fused}
    assert checked == set(OPS)
    assert all(op.spec is SPECS[name] for name, op in OPS.items())


@pytest.mark.parametrize(
    ("parameters", "op"),
    [
        ("q k v cos sin", "rope"),
        ("q k q_weight k_weight cos sin", "norm_rope"),
        ("config position_ids dtype", "rope_tables"),
        ("q k position_ids config", "rope_positions"),
        ("q k v a b A_log dt_bias", "gated_delta_rule"),
        ("a b A_log dt_bias", "gdn_gates"),
        ("x y", None),
    ],
)
def test_a_kernels_parameters_tell_its_op(parameters, op):
    assert told_by(parameters.split()) == op
