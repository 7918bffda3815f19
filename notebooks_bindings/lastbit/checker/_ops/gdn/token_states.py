"""Speculative decoding: a call that stores the state after each of its few tokens.

`state_indices` is then [N, T]. A sequence starts from the slot of the last token that was accepted,
and the state after its token t goes to its slot t. To the oracle and the baselines this is a batch
with a row for each token: that token's sequence, with every later token idle.
"""

import numpy as np

from lastbit._base.arrays import Array
from lastbit.checker._ops.pools import is_padding
from lastbit.checker._readings import Alternative, Reading
from lastbit.checker._trial import Arrays

KEYWORD = "accepted_tokens"
MAX_TOKENS = 8

_START = ("indexing", "accepted token")
_STORED = ("carry", "token states")
ALTERNATIVES = (
    Alternative("start", "first", *_START, "It starts from the first slot, whatever was accepted"),
    Alternative("start", "last", *_START, "It starts from the last slot, whatever was accepted"),
    Alternative("start", "next", *_START, f"It takes {KEYWORD} for an index, without the - 1"),
    Alternative("start", "previous", *_START, "It starts one slot before the accepted token's"),
    Alternative("start", "shared", *_START, f"Every sequence takes the first one's {KEYWORD}"),
    Alternative("stored", "last", *_STORED, "Only the last token's state is stored"),
    Alternative("stored", "final", *_STORED, "Every slot gets the last token's state"),
    Alternative("stored", "before", *_STORED, "Each slot gets the state from before its token"),
)


def accepted(rows: int, tokens: int) -> Array:
    """They begin with 2, which is neither the first token nor usually the last, and then 1."""
    return ((1 - np.arange(rows)) % tokens + 1).astype(np.int32)


def _places(inputs: Arrays) -> tuple[Array, Array, Array]:
    """For each token of the call: its sequence, its place in that, and how many tokens follow."""
    rows, tokens = inputs["v"].shape[:2]
    offsets = inputs.get("cu_seqlens")
    offsets = tokens * np.arange(rows + 1) if offsets is None else offsets
    sequence = np.arange(len(offsets) - 1).repeat(np.diff(offsets))
    index = np.arange(len(sequence))
    return sequence, index - offsets[sequence], offsets[sequence + 1] - 1 - index


def _first_slots(inputs: Arrays, reading: Reading) -> Array:
    """The slot from which each sequence starts. Padding takes any."""
    slots, last = inputs["state_indices"], inputs[KEYWORD] - 1
    starts = {"first": 0, "last": slots.shape[1], "next": last + 1, "previous": last - 1}
    start = (starts | {"shared": last[0]}).get(str(reading.get("start")), last)
    found = slots[np.arange(len(slots)), np.clip(start, 0, slots.shape[1] - 1)]
    return np.where(is_padding(inputs, reading), 0, found)


def as_batch(case: Arrays, inputs: Arrays, reading: Reading) -> Arrays:
    """`case` has HF's conventions, and the whole pool as its initial state."""
    sequence, place, _ = _places(inputs)
    ahead = np.arange(inputs["state_indices"].shape[1]) - place[:, None]
    taken = np.arange(len(place))[:, None] + np.minimum(ahead, 0)
    batch = {n: case[n].reshape(-1, *case[n].shape[2:])[taken] for n in (*"qkv", "g", "beta")}
    batch["g"][ahead > 0] = batch["beta"][ahead > 0] = 0
    states = case["initial_state"][_first_slots(inputs, reading)[sequence]]
    return case | batch | {"initial_state": states, "cu_seqlens": None}


def from_batch(inputs: Arrays, reading: Reading, out: Array, states: Array) -> tuple[Array, Array]:
    """The call's output, and the pool after it."""
    sequence, place, later = _places(inputs)
    index, pool = np.arange(len(place)), inputs["initial_state"].astype(states.dtype)
    stored = ~is_padding(inputs, reading)[sequence]
    if reading.get("stored") == "last":
        stored &= later == 0
    elif reading.get("stored") == "final":
        states = states[index + later]
    elif reading.get("stored") == "before":
        states = states[index - 1]
        states[place == 0] = pool[_first_slots(inputs, reading)[sequence[place == 0]]]
    pool[inputs["state_indices"][sequence, place][stored]] = states[stored]
    return out[index, place].reshape(inputs["v"].shape), pool
