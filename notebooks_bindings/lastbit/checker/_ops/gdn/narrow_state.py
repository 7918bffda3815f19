"""Finds a state, or a decay, kept in too few bits, from the cases in which the state is idle."""

from collections.abc import Iterator

import numpy as np

from lastbit._base.arrays import Array
from lastbit.checker._examination import Examination
from lastbit.checker._op import Label
from lastbit.checker._trial import Fault, Outcome


def _fits_16_bits(state: Array) -> bool:
    """Whether many values all end in as many zero bits as FP16 or BF16 would leave."""
    state = np.ascontiguousarray(state, np.float32)
    usable = np.isfinite(state).all() and np.count_nonzero(state) >= 64
    return bool(usable and not (state.view(np.uint32) & 0x1FFF).any())


def narrow_state_faults(examination: Examination) -> Iterator[Fault]:
    def slight(outcome: Outcome, limit: float) -> bool:
        return examination.miss(outcome).error < limit

    def narrow(outcome: Outcome) -> bool:
        return _fits_16_bits(outcome.results.get("final_state", np.zeros(1)))

    idle = [
        o for o in examination.family("idle") if examination.misses[o]["final_state"].excess > 1
    ]
    drifting = [o for o in examination.open if slight(o, 0.1)]
    drifting += [o for o in examination.family("long") + idle if slight(o, np.inf)]
    rounded = [o for o in examination.family("idle", examination.judged) if narrow(o)]
    if not examination.op.tries("initial_state"):
        rounded = [o for o in examination.family("long", examination.judged) if narrow(o)]
    if rounded:
        examination.settle(drifting)
        trial = rounded[0].trial
        text = (
            "The state is kept in 16 bits, where small updates and slow decay are lost. On "
            f"{trial.name}, no element of final_state has more than 11 significant bits"
        )
        if idle:
            furthest = max(idle, key=lambda o: examination.miss(o).error)
            text += f"; on {furthest.trial.name}, {examination.miss(furthest)}"
        yield Fault("accuracy", "narrow state", "narrow state", text + ".", trial, narrow)
    elif close := [o for o in idle if slight(o, 2**-5)]:
        fading = [o for o in examination.misses if o.trial.name.startswith("fade")]
        held = [o for o in close if o.trial.name.startswith("hold")]
        if held:
            label = Label("narrow state", "narrow state", "A state that nothing touches drifts")
        elif len(close) == len(idle) and all(o in examination.wrong for o in fading):
            text = "The decay of an idle state is not found to FP32 accuracy"
            label = Label("narrow arithmetic", "narrow gate", text)
            drifting += [o for o in examination.family("decay") if slight(o, np.inf)]
        else:
            return
        yield examination.fault(*label, [*dict.fromkeys(held + close + drifting)])
