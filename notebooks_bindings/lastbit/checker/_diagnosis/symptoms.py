"""What can be said of a failure without a model of it: where it is, and what stands there."""

import itertools
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from lastbit._base.arrays import Array
from lastbit.checker._changes import expected_under
from lastbit.checker._grading.bias import gain
from lastbit.checker._grading.examination import Examination
from lastbit.checker._op import Label, ranges
from lastbit.checker._reference import worst
from lastbit.checker._suite.factors import DRAW
from lastbit.checker._trial import Arrays, Outcome


def where(examination: Examination, outcome: Outcome) -> str:
    """Which outputs are wrong, which part of the worst one, and what that part holds."""
    op, miss, misses = examination.op, examination.miss(outcome), examination.misses(outcome)
    sentences = []
    if right := [name for name, other in misses.items() if other.excess <= 1]:
        sentences.append(f"{', '.join(right)} {'are' if right[1:] else 'is'} right.")
    if miss.flaw not in ("", "not finite"):
        return " ".join(sentences)
    got = outcome.results[miss.output].astype(np.float64)
    wanted = examination.expected(outcome)[miss.output]
    size = np.sqrt(np.mean(wanted * wanted, -1, keepdims=True))
    error = np.abs(got - wanted) / np.where(size > 0, size, size.max() or 1)
    wrong = ~np.isfinite(got) if miss.flaw else error > 0.04
    if not wrong.any() or (not miss.flaw and miss.error < 0.08):
        return " ".join(sentences)
    parts = []
    for axis, letter in enumerate(op.axes_of(miss.output, outcome.trial.inputs)):
        hit = np.flatnonzero(wrong.any(tuple(i for i in range(got.ndim) if i != axis)))
        # Where few elements are wrong, chance leaves gaps.
        if len(hit) < got.shape[axis] and (wrong.sum() >= 8 * len(hit) or len(hit) <= 2):
            noun = op.noun(letter) + "s" * (len(hit) > 1)
            parts.append(f"{noun} {ranges(hit)} of {got.shape[axis]} (axis {axis})")
    if parts:
        sentences.append(f"The wrong elements lie in {'; '.join(parts)}.")
    if not miss.flaw:
        others = {n: x for n, x in examination.expected(outcome).items() if n != miss.output}
        found = itertools.chain(
            _contents(outcome, got, wanted, wrong),
            _from_elsewhere(got, wrong, others),
            _factor_by_vector(examination, outcome, miss.output, wanted),
        )
        sentences.append(next(found, ""))
    return " ".join(sentences).strip()


def _contents(outcome: Outcome, got: Array, wanted: Array, wrong: Array) -> Iterator[str]:
    if not got[wrong].any():
        yield "They are all 0."
    for name, x in outcome.trial.inputs.items():
        if np.shape(x) == got.shape and np.array_equal(x[wrong].astype(np.float64), got[wrong]):
            yield f"They are those of the input {name}, unchanged."
    factor = gain(got[wrong], wanted[wrong])
    if factor and wrong.sum() > 8 and _near(got[wrong], factor * wanted[wrong]):
        yield f"They are {factor:.4g} times the true ones."
    at = tuple(np.argwhere(wrong.any(-1))[0].tolist())
    distances = np.linalg.norm(wanted - got[at], axis=-1)
    source = np.unravel_index(np.argmin(distances), distances.shape)
    if got.shape[-1] >= 8 and source != at and got[at].any() and _near(got[at], wanted[source]):
        yield f"{list(at)} holds the true result of {list(map(int, source))}."


def _from_elsewhere(got: Array, wrong: Array, others: Arrays) -> Iterator[str]:
    """Whether the wrong lanes of the first wrong vector belong to another output."""
    at = tuple(np.argwhere(wrong.any(-1))[0].tolist())
    lanes = wrong[at]
    for name, x in others.items():
        if lanes.sum() >= 8 and x.shape[-1:] == got.shape[-1:]:
            distances = np.linalg.norm(x[..., lanes] - got[at][lanes], axis=-1)
            source = np.unravel_index(np.argmin(distances), distances.shape)
            if _near(got[at][lanes], x[source][lanes]):
                yield f"The wrong lanes of {list(at)} are those of {name}{list(map(int, source))}."


def _vector_factors(got: Array | None, wanted: Array) -> Array | None:
    """If each vector along the last axis is the true one times a factor, those factors."""
    if got is None or got.shape != wanted.shape or got.shape[-1] < 8:
        return None
    got = got.astype(np.float64)
    factors = (got * wanted).sum(-1) / (wanted * wanted).sum(-1)
    return factors if _near(factors[..., None] * wanted, got) else None


def _factor_by_vector(
    examination: Examination, outcome: Outcome, output: str, wanted: Array
) -> Iterator[str]:
    """A wrong norm or gate leaves each vector's direction right. Doubling each input in turn shows
    what the factor depends on."""
    op, trial = examination.op, outcome.trial
    if (factors := _vector_factors(outcome.results[output], wanted)) is None:
        return
    text = (
        f"Each vector of {output} has the right direction, and is {factors.min():.3g} to "
        f"{factors.max():.3g} times the true one"
    )
    for name, x in trial.inputs.items():
        if examination.call and isinstance(x, np.ndarray) and x.dtype.kind not in "iub":
            doubled = replace(trial, inputs=trial.inputs | {name: x + x})
            true = expected_under(op, doubled, examination.reading).get(output, wanted)
            after = _vector_factors(examination.call(doubled).results.get(output), true)
            power = 0 if after is None else np.median(np.log2(np.abs(after / factors)))
            if abs(power) > 0.1:
                text += f"; that factor goes as the size of {name} to the power {power:.2g}"
    yield f"{text}."


def _near(got: Array, wanted: Array) -> bool:
    return bool(np.linalg.norm(got - wanted) < 0.02 * np.linalg.norm(wanted))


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
    return Label("backward", "wrong gradient", text)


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
    """Whether a 16-bit result nearly always has the value below, where rounding goes up."""
    for name, truth in examination.op.reference(outcome.trial).truth.items():
        got = outcome.results.get(name)
        if got is None or got.itemsize != 2 or got.shape != truth.shape:
            continue
        nearest = truth.astype(np.float32).astype(got.dtype)
        up = np.abs(nearest.astype(np.float64)) > np.abs(truth)
        below = nearest.view(np.uint16)[up] - 1
        if len(below) >= 64 and np.mean(got.view(np.uint16)[up] == below) > 0.95:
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
