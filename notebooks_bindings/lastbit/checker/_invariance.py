"""Whether a kernel's bits depend on how its work is batched, packed or split over calls.

Training with RL needs the sampler and the trainer to agree, and they cut the same sequences up in
different ways. A sound kernel need not be invariant, so this is reported and never a fault.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from ._kernel import Kernel
from ._op import Op
from ._trial import Outcome, Trial, difference

_CHUNK = 64
_MAX_ELEMENTS = 2**22


class Invariance(NamedTuple):
    holds: dict[str, bool]
    """For each of batching, packing and splitting that could be tried."""
    notes: list[str]


class _Experiment(NamedTuple):
    """A trial that should give the bits of a region of a whole case's results."""

    text: str
    trial: Trial
    region: Mapping[str, tuple[int, int]]


def _part(op: Op, whole: Trial, text: str, **region: tuple[int, int]) -> _Experiment:
    inputs = op.cut({n: x for n, x in whole.inputs.items() if n != "cu_seqlens"}, region)
    return _Experiment(text, replace(whole, inputs=inputs), region)


def _rows(op: Op, whole: Trial) -> Iterator[_Experiment]:
    rows = op.extent(whole.inputs, "b")
    if rows > 1 and "b" in op.shrinkable(whole):
        yield _part(op, whole, "its last row alone", b=(rows - 1, rows))
        yield _part(op, whole, f"the first {rows // 2} of its {rows} rows", b=(0, rows // 2))


def _sequences(op: Op, whole: Trial) -> Iterator[_Experiment]:
    offsets = whole.inputs.get("cu_seqlens")
    if offsets is None or whole.inputs.get("state_indices") is not None:
        return
    spans = [(i, span) for i, span in enumerate(pairwise(map(int, offsets))) if span[0] < span[1]]
    for i, span in spans[:2] + spans[2:][-2:] if len(spans) > 1 else ():
        yield _part(op, whole, f"its sequence {i} alone", b=(i, i + 1), t=span)


def _splits(op: Op, whole: Trial) -> Iterator[_Experiment]:
    tokens = op.extent(whole.inputs, "t")
    is_a_sequence = op.axes(op.outputs[0], whole.inputs).count("t") == 1  # and no matrix
    if tokens < 2 or not is_a_sequence or "t" not in op.shrinkable(whole):
        return
    for cut in dict.fromkeys((tokens - 1, tokens // 3 | 1)):
        if not op.causal:
            yield _part(op, whole, f"its tokens from {cut} on alone", t=(cut, tokens))
        elif "initial_state" in op.features and op.tries("initial_state"):
            yield _Experiment(f"a new call at token {cut}", replace(whole, cuts=(cut,)), {})


def _whole_chunks(op: Op, whole: Trial) -> Iterator[_Experiment]:
    tokens = op.extent(whole.inputs, "t")
    if tokens > _CHUNK and any(split.trial.cuts for split in _splits(op, whole)):
        cuts = tuple(sorted({_CHUNK, (tokens - 1) // _CHUNK * _CHUNK}))
        yield _Experiment(f"a new call at token {cuts[-1]}", replace(whole, cuts=cuts), {})


def _same_truth(op: Op, whole: Trial, part: Trial, region: Mapping[str, tuple[int, int]]) -> bool:
    """It is not where the op itself looks at the whole call, as dynamic RoPE does."""
    wanted, found = op.cut(op.reference(whole).truth, region, whole.inputs), op.truth(part)
    return all(
        x.shape == found[name].shape and np.abs(x - found[name]).max() <= 1e-9 * np.abs(x).max()
        for name, x in wanted.items()
    )


def _first_change(
    kernel: Kernel,
    wholes: Sequence[Outcome],
    experiments: Callable[[Op, Trial], Iterator[_Experiment]],
) -> str | None:
    """How the bits change, "" if they never do, and None if there was nothing to compare."""
    op, found = kernel.op, None
    usable = [o for o in wholes if any(experiments(op, o.trial))]
    # Kernels choose their tiles and their order of summation by the size of the work.
    chosen = [
        max((o for o in usable if o.trial.dtype == dtype), key=size)
        for dtype in dict.fromkeys(o.trial.dtype for o in usable)
        for size in (
            lambda o: (o.trial.name.startswith("plain"), -o.trial.elements),
            lambda o: o.trial.elements,
            lambda o: (op.extent(o.trial.inputs, "b"), o.trial.elements),
        )
    ]
    for whole in dict.fromkeys(chosen):
        for text, trial, region in experiments(op, whole.trial):
            if not (part := kernel.call(trial)).problem:
                wanted = op.cut(whole.results, region, whole.trial.inputs)
                if not (change := difference(wanted, part.results)):
                    found = ""
                elif _same_truth(op, whole.trial, trial, region):
                    return f"on {whole.trial.name}, with {text}, {change}"
    return found


def invariance_of(kernel: Kernel, outcomes: Sequence[Outcome]) -> Invariance:
    wholes = [
        o
        for o in outcomes
        if o.results
        and o.trial.family not in ("probe", "hint", "nan", "idle")  # their bits hardly can change
        and o.trial.layout == "dense"
        and not (o.trial.backward or o.trial.cuts)
        and o.trial.elements <= _MAX_ELEMENTS
        and kernel.op.worth_more_calls(o.trial)
    ]
    ways = {"batching": _rows, "packing": _sequences, "splitting": _splits}
    changes = {way: _first_change(kernel, wholes, experiments) for way, experiments in ways.items()}
    holds = {way: not change for way, change in changes.items() if change is not None}
    if changes["splitting"] and _first_change(kernel, wholes, _whole_chunks) == "":
        changes["splitting"] += f". Splits at multiples of {_CHUNK} tokens change no bit"
    notes = [f"Not bitwise invariant to {way}: {how}" for way, how in changes.items() if how]
    if invariant := [way for way in holds if holds[way]]:
        notes.insert(0, f"Bitwise invariant to {', '.join(invariant)}")
    return Invariance(holds, notes)
