"""Pools of states, which the rule and the convolution both update in place."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from lastbit._base.arrays import Array, numpy_dtype
from lastbit.checker._op import Inquiry, Label, Op
from lastbit.checker._readings import Open, Reading, number_in
from lastbit.checker._suite.factors import Blame, Level, Settings
from lastbit.checker._trial import Arrays

SPARE_SLOTS = 3
"""Those of a pool that no sequence names."""
ANY_SLOT = Open("an integer", lambda value: type(value) is int and abs(value) < 2**31)
POOL = Blame("indexing", "state pool")


def levels(prefix: str, text: str, blame: Blame, needs: Settings, *features: str) -> list[Level]:
    """A kind of pool, without padding and with it."""
    shows = (
        "a state for each token" if "token_states" in features else "only the named slots written"
    )
    padded = f"{text}, with padding among the sequences"
    return [
        Level(f"{prefix}pool", text, blame, features, True, needs, shows),
        Level(f"padded-{prefix}pool", padded, POOL, (*features, "padding"), True, needs, shows),
    ]


def padding_slot(reading: Reading) -> int:
    return int(number_in(reading, "padding_slot"))


def is_padding(inputs: Arrays, reading: Reading) -> Array:
    """For each sequence. One with a slot for each token is padding in all of them or in none."""
    slots = inputs["state_indices"]
    first = slots.reshape(len(slots), -1)[:, 0]
    return (first < 0) | (first == padding_slot(reading))


def indices(shape: Sequence[int], reading: Reading, *, padded: bool) -> Array:
    """Out of order, and with the first slot in use unless the case or that slot is padding."""
    count, padding = int(np.prod(shape)), padding_slot(reading)
    free = [slot for slot in range(count + SPARE_SLOTS) if slot != padding]
    # A stray write would go to the first or the last slot.
    slots = np.array([*free[count:1:-1], free[padded]], np.int32).reshape(shape)
    if padded:
        slots[1::4] = padding
    return slots


def label_of(op: Op, inquiry: Inquiry, name: str) -> Label | None:
    """What went wrong with the slots of the pool that the input `name` holds."""
    outcome = inquiry.outcome
    before, after = outcome.trial.inputs[name], outcome.results.get("final_state")
    if after is None or after.shape != before.shape:
        return None
    written = _changed(before, after)
    if written and (dtype := _narrower_dtype(before[sorted(written)], after[sorted(written)])):
        text = f"It rounds the states that it stores to {dtype}, though the pool is {before.dtype}"
        if "state_dtype" in op.conventions:
            text += f". If that is intended, declare conventions={{'state_dtype': {dtype!r}}}"
        return Label("narrow state", "narrow state", text)
    due = _changed(before, op.reference(outcome.trial).truth["final_state"])
    if written == due or not due:
        return None
    if written < due and len(due - written) == 1:
        (slot,) = due - written
        if _always_skips(slot, inquiry, name):
            text = (
                f"It leaves the pool's slot {slot} alone, as if that stood for padding. If that "
                f"is intended, declare conventions={{'padding_slot': {slot}}}"
            )
            return Label("convention", "padding slot", text)
    slots = outcome.trial.inputs["state_indices"].tolist()[:16]
    text = f"With the indices {slots}, it wrote the slots {sorted(written)[:16]}"
    return Label(*POOL, text)


def _changed(before: Array, after: Array) -> set[int]:
    differs = after.astype(before.dtype) != before
    return set(np.flatnonzero(differs.reshape(len(before), -1).any(1)).tolist())


def _narrower_dtype(before: Array, after: Array) -> str:
    """The 16-bit format that holds all of the new values, and not the old ones."""

    def holds(dtype: str, x: Array) -> bool:
        x = x.astype(np.float32)
        return np.array_equal(x.astype(numpy_dtype(dtype)).astype(np.float32), x)

    found = (d for d in ("bfloat16", "float16") if holds(d, after) and not holds(d, before))
    return next(found, "") if after.any() else ""


def _always_skips(slot: int, inquiry: Inquiry, name: str) -> bool:
    """Whether it is the slot that the kernel skips, and not that sequence. Files cannot tell, but 0
    is a common padding slot."""
    if inquiry.call is None:
        return slot == 0
    trial = inquiry.outcome.trial
    rolled = {"state_indices": np.roll(trial.inputs["state_indices"], 1, 0)}
    again = inquiry.call(replace(trial, inputs=trial.inputs | rolled))
    after = again.results.get("final_state")
    return after is not None and slot not in _changed(trial.inputs[name], after)
