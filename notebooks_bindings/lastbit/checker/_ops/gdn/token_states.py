"""Speculative decoding: a call that stores the state after each of its few tokens.

`state_indices` is then [N, T]. A sequence starts from the slot of the last token that was accepted,
and the state after its token t goes to its slot t. To the oracle and the baselines this is a batch
of N T rows, in which row (n, t) is sequence n with every token after t idle.
"""

import numpy as np

from lastbit._base.arrays import Array
from lastbit.checker._readings import Alternative, Reading
from lastbit.checker._trial import Arrays

KEYWORD = "accepted_tokens"
MAX_TOKENS = 8

_START = ("indexing", "accepted token")
ALTERNATIVES = (
    Alternative("start", "first", *_START, "It starts from the first slot, whatever was accepted"),
    Alternative("start", "last", *_START, "It starts from the last slot, whatever was accepted"),
    Alternative("start", "next", *_START, f"It takes {KEYWORD} for an index, without the - 1"),
    Alternative("stored", "last", "carry", "token states", "Only the last token's state is stored"),
)


def as_batch(case: Arrays, inputs: Arrays, reading: Reading) -> Arrays:
    """`case` has HF's conventions, and the whole pool as its initial state."""
    slots, last = inputs["state_indices"], inputs[KEYWORD] - 1
    rows, tokens = slots.shape
    starts = {"first": 0, "last": tokens - 1, "next": np.minimum(last + 1, tokens - 1)}
    start = slots[np.arange(rows), starts.get(str(reading.get("start")), last)]
    batch = {name: case[name].repeat(tokens, 0) for name in ("q", "k", "v", "g", "beta")}
    idle = np.tile(~np.tri(tokens, dtype=bool), (rows, 1))
    batch["g"][idle] = batch["beta"][idle] = 0
    return case | batch | {"initial_state": case["initial_state"][start.repeat(tokens)]}


def from_batch(inputs: Arrays, reading: Reading, out: Array, states: Array) -> Arrays:
    slots = inputs["state_indices"]
    stored = np.s_[:, -1:] if "stored" in reading else np.s_[:]
    pool = inputs["initial_state"].astype(states.dtype)
    pool[slots[stored]] = states.reshape(*slots.shape, *states.shape[1:])[stored]
    return {"out": out[slots.shape[1] - 1 :: slots.shape[1]], "final_state": pool}
