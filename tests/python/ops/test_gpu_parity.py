"""Kernel = twin = live HF eager, over seeded random shapes inside the envelope."""

import random

import pytest

import lastbit as lb
from lastbit._evidence.trials import Trial

pytestmark = pytest.mark.gpu

DTYPES = ("bfloat16", "float16", "float32")
HEAD_SIZES = (64, 96, 128, 128, 128, 192, 256)


def gdn_trial(op, rng):
    key_heads = rng.choice([1, 2, 3, 4, 16])
    tokens = rng.choice([rng.randint(1, 8), rng.randint(60, 70), rng.randint(1, 700)])
    case = {
        "batch": rng.randint(1, 3),
        "tokens": tokens if op == "prefill" else rng.randint(1, 5),
        "heads": max(2, key_heads * rng.choice([1, 2, 3])),
        "key_heads": key_heads,
        "key_size": rng.choice(HEAD_SIZES),
        "value_size": rng.choice(HEAD_SIZES),
        "similarity": rng.choice([0, 0, 0.5, 0.999]),
        "decay": rng.choice([0, 1e-3, 0.05, 3, 50]),
        "beta_range": rng.choice([(0, 1), (0.9, 1), (0, 2)]),
        "magnitude": rng.choice([1, 1, 1, 30, 1e-6, 1e-39, 1e-44]),
        "with_state": rng.random() < 0.6,
        "l2norm": True,
    }
    if case["beta_range"][1] == 1 and case["similarity"] == 0:  # else the state may overflow
        case["l2norm"] = rng.random() < 0.5
    return case


def rope_trial(op, rng):
    head_size = rng.choice([2, 7, 32, 64, 80, 128, 256])
    batch = rng.randint(1, 3)
    widths = [w for w in (head_size // 2 * 2, 16, 32, 64, 10) if w <= head_size]
    return {
        "batch": batch,
        "tokens": rng.choice([1, rng.randint(2, 50), rng.randint(500, 1500)]),
        "heads": rng.randint(1, 9),
        "key_heads": rng.randint(1, 5),
        "head_size": head_size,
        "rotary_size": rng.choice(widths),
        "table_dtype": rng.choice([None, None, *DTYPES]),
        "table_batch": rng.choice([1, batch]),
        "angles": rng.choice(["halves", "lanes"]),
        "unsqueeze_dim": rng.choice([1, 2]),
        "magnitude": rng.choice([1, 1, 1e-7, 1e-40, 1.8e4]),
    }


def inverse_trial(op, rng):
    count = rng.choice([rng.randint(1, 12), rng.randint(1, 3000)])
    return {
        "count": count,
        "similarity": rng.choice([0, 0.9]),
        "beta_range": (0, rng.choice([1, 2])),
    }


def conv_trial(op, rng):
    with_state = rng.random() < 0.5
    return {
        "batch": rng.choice([1, 2, 8, 33]),
        "tokens": rng.choice([1, 3] if with_state else [1, 2, 17, 300]),
        "channels": rng.choice([6, 64, 1536]),
        "width": rng.choice([2, 3, 4, 4, 4]),
        "with_state": with_state,
    }


def trials():
    for op, draw, count in (
        ("prefill", gdn_trial, 150),
        ("decode", gdn_trial, 100),
        ("rope", rope_trial, 60),
        ("rope_backward", rope_trial, 60),
        ("inverse", inverse_trial, 30),
        ("conv", conv_trial, 60),
    ):
        for seed in range(count):
            rng = random.Random(f"{op} {seed}")
            trial = Trial(op, draw(op, rng) | {"dtype": rng.choice(DTYPES), "seed": seed})
            yield pytest.param(trial, id=f"{op}-{seed}")


@pytest.mark.parametrize("trial", list(trials()))
def test_kernel_twin_and_eager_agree(trial):
    inputs = trial.inputs("cuda")
    kernel = trial.ours(inputs)
    lb.assert_bit_equal(
        kernel, trial.ours(trial.inputs()), name=f"kernel against twin, {trial.name}"
    )
    lb.assert_bit_equal(kernel, trial.eager(inputs), name=f"kernel against eager, {trial.name}")
