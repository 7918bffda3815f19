"""What can be said of a failure without a model of it: where it is, and how it behaves."""

import re
import reprlib
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from lastbit._base.arrays import FLOAT_DTYPES, Array
from lastbit.checker._changes import expected_under
from lastbit.checker._grading.bias import gain
from lastbit.checker._grading.examination import Examination
from lastbit.checker._op import Label, Op, ranges
from lastbit.checker._reference import worst
from lastbit.checker._suite.factors import DRAW
from lastbit.checker._trial import Arrays, Outcome

GLARING = 0.08
"""From this error on, single elements can be told to be wrong."""


def wrong_elements(got: Array, wanted: Array) -> Array:
    """Those that are off by 4% of their vector's size, which no rounding explains."""
    size = np.sqrt(np.mean(wanted * wanted, -1, keepdims=True))
    return np.abs(got - wanted) > 0.04 * np.where(size > 0, size, size.max() or 1)


def where(examination: Examination, outcome: Outcome) -> str:
    """Which outputs are wrong, and which part of the worst one."""
    op, miss, misses = examination.op, examination.miss(outcome), examination.misses(outcome)
    sentences = []
    if right := [name for name, other in misses.items() if other.excess <= 1]:
        sentences.append(f"{', '.join(right)} {'are' if right[1:] else 'is'} right.")
    if miss.flaw != "not finite" and (miss.flaw or miss.error < GLARING):
        return " ".join(sentences)
    got = outcome.results[miss.output].astype(np.float64)
    wanted = examination.expected(outcome)[miss.output]
    wrong = ~np.isfinite(got) if miss.flaw else wrong_elements(got, wanted)
    parts = []
    for axis, noun in enumerate(nouns_of(op, miss.output, outcome.trial.inputs)):
        hit = np.flatnonzero(wrong.any(tuple(i for i in range(got.ndim) if i != axis)))
        # Where few elements are wrong, chance leaves gaps.
        if 0 < len(hit) < got.shape[axis] and (wrong.sum() >= 8 * len(hit) or len(hit) <= 2):
            noun = plural(noun) if len(hit) > 1 else noun
            parts.append(f"{noun} {ranges(hit)} of {got.shape[axis]} (axis {axis})")
    if parts:
        sentences.append(f"The wrong elements lie in {'; '.join(parts)}.")
        if (offsets := outcome.trial.inputs.get("cu_seqlens")) is not None:
            sentences.append(f"cu_seqlens is {reprlib.repr(offsets.tolist())}.")
    return " ".join(sentences)


def nouns_of(op: Op, name: str, inputs: Arrays) -> list[str]:
    """One for each axis of an array. A matrix's second axis of tokens is its columns."""
    letters = op.axes_of(name, inputs)
    nouns = [op.noun(letter) for letter in letters]
    return [*nouns[:-1], "column"] if letters.endswith("tt") else nouns


def plural(noun: str) -> str:
    return re.sub("ix$", "ice", re.sub("y$", "ie", noun)) + "s"


def gradient_label(examination: Examination, outcome: Outcome) -> Label:
    """For an outcome whose forward results are right."""
    misses, truth = examination.misses(outcome), examination.op.reference(outcome.trial).truth
    wrong = [name for name, miss in misses.items() if miss.excess > 1]
    factors = {name: gain(outcome.results.get(name), truth[name]) for name in wrong}
    scaled = {name: factor * truth[name] for name, factor in factors.items() if factor}
    if not any(np.any(outcome.results.get(name, 0)) for name in wrong):
        text = f"The forward pass is right, but {', '.join(wrong)} stays 0"
        return Label("backward", "zero gradient", text)
    if len(scaled) == len(wrong) and worst(examination.grader.misses(outcome, scaled)).excess <= 1:
        text = ", ".join(f"{n} is {factor:.4g} times the true one" for n, factor in factors.items())
        return Label("backward", "scaled gradient", text)
    text = f"The forward pass is right, but not {', '.join(wrong)}"
    for how, inputs in _simpler_calls(outcome.trial.inputs):
        try:
            others = examination.op.truth(replace(outcome.trial, inputs=inputs))
        except ValueError:  # there is no such call
            continue
        found = examination.grader.misses(outcome, {n: others[n] for n in wrong if n in others})
        if fitting := [name for name, miss in found.items() if miss.excess <= 1 and miss.proved]:
            text += f". The backward pass finds {', '.join(fitting)} as if {how}"
            break
    return Label("backward", "wrong gradient", text)


def _simpler_calls(inputs: Arrays) -> Iterator[tuple[str, Arrays]]:
    """Each lacks one input, as a backward pass does that was not handed it."""
    for name, x in inputs.items():
        if isinstance(x, bool):
            yield f"{name} were {not x}", inputs | {name: not x}
        elif isinstance(x, np.ndarray) and x.dtype.name in FLOAT_DTYPES:
            yield from ((f"{name} were {n}", inputs | {name: np.full_like(x, n)}) for n in (0, 1))
        elif x is not None:
            yield f"{name} were not given", {n: y for n, y in inputs.items() if n != name}


def sees_the_future(examination: Examination, outcome: Outcome) -> Label | None:
    """Gives the later tokens other values, and looks whether the earlier results change."""
    op, trial = examination.op, outcome.trial
    tokens = op.extent(trial.inputs, "t")
    if not op.causal or examination.call is None or trial.settings is None or tokens < 2:
        return None
    cut = tokens // 2 | 1
    other = op.case({**trial.settings, DRAW: 4999}).inputs
    inputs = {n: x.copy() if isinstance(x, np.ndarray) else x for n, x in trial.inputs.items()}
    later = op.cut(other, {"t": (cut, tokens)})
    for name, x in op.cut(inputs, {"t": (cut, tokens)}).items():
        if isinstance(x, np.ndarray) and "t" in op.axes_of(name, inputs):
            x[...] = later[name]
    results = examination.call(replace(trial, inputs=inputs)).results
    name = op.outputs[0]
    if name not in results or results[name].shape != np.shape(outcome.results.get(name, ())):
        return None
    before, after = (
        op.cut({name: x[name]}, {"t": (0, cut)}, inputs)[name].astype(np.float64)
        for x in (outcome.results, results)
    )
    if not np.linalg.norm(after - before) > 0.02 * np.linalg.norm(before):
        return None
    text = f"The results before token {cut} change with the inputs from that token on"
    return Label("causality", "not causal", text)


def truncation(examination: Examination, outcome: Outcome) -> Label | None:
    """Whether a 16-bit result is nearly always the true one cut toward zero."""
    for name, truth in examination.op.reference(outcome.trial).truth.items():
        got = outcome.results.get(name)
        if got is None or got.itemsize != 2 or got.shape != truth.shape:
            continue
        nearest = truth.astype(np.float32).astype(got.dtype)
        up = np.abs(nearest.astype(np.float64)) > np.abs(truth)
        is_cut = got.view(np.uint16) == nearest.view(np.uint16) - up
        if up.sum() >= 64 and is_cut[up].mean() > 0.95 and is_cut.mean() > 0.95:
            text = f"{name} is cut toward zero, not rounded to nearest, so its errors add up"
            return Label("rounding", "truncation", text)
    return None


def stale_inputs(examination: Examination, first: Outcome, second: Outcome) -> Label | None:
    """Whether the second of two cases of one shape got the results for inputs of the first."""
    op, trial = examination.op, second.trial
    arrays = [name for name, x in trial.inputs.items() if isinstance(x, np.ndarray)]
    for names in (*([name] for name in arrays), op.read_only, arrays):
        old = {name: x for name, x in first.trial.inputs.items() if name in names}
        stale = replace(trial, inputs=trial.inputs | old)
        expected = expected_under(op, stale, examination.reading)
        misses = examination.grader.misses(second, expected)
        if misses and worst(misses).excess <= 1:
            text = (
                f"The results of {trial.name} are those for the {', '.join(old)} of the earlier "
                f"{first.trial.name}, as from a cache that goes by shape. No case shows it alone"
            )
            return Label("carry", "stale inputs", text)
    return None
