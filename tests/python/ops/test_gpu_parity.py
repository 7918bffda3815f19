"""Kernel = twin = live HF eager, over seeded random shapes inside the envelope."""

import pytest

import lastbit as lb
from lastbit._evidence.trials import Trial
from lastbit._ops.registry import MODES

pytestmark = pytest.mark.gpu

COUNTS = {"prefill": 150, "decode": 100, "inverse": 30}
SEEDS = [(op, seed) for op in MODES for seed in range(COUNTS.get(op, 60))]


@pytest.mark.parametrize(("op", "seed"), SEEDS)
def test_kernel_twin_and_eager_agree(op, seed):
    trial = Trial.draw(op, seed)
    inputs = trial.inputs("cuda")
    kernel = trial.ours(inputs)
    lb.assert_bit_equal(
        kernel, trial.ours(trial.inputs()), name=f"kernel against twin, {trial.name}"
    )
    lb.assert_bit_equal(kernel, trial.eager(inputs), name=f"kernel against eager, {trial.name}")
