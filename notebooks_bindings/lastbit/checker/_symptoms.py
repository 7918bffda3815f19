"""Names failures by what sets them apart from the cases that pass.

Each detector states a fact that it has seen, with a control that lacks it, and settles the failures
that the fact accounts for. What is left at the end is called unexplained.
"""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import numpy as np

from lastbit._base.arrays import Array

from . import _health
from ._bounds import worst
from ._examination import Examination, part_of
from ._op import Label, gain
from ._readings import Deviation
from ._relations import broken_relations
from ._trial import GRADIENT, Fault, Outcome


def faults_of(examination: Examination) -> list[Fault]:
    detectors: list[Callable[[Examination], Iterator[Fault]]] = [
        _health.problems,
        _health.writes,
        _health.races,
        _deviations,
        _truncation,
        lambda e: iter(e.op.diagnose(e)),
        _missing,
        _stale_inputs,
        lambda e: broken_relations(e, ("rows", "heads", "causal")),
        _local_deviations,
        _gain,
        _narrow_arithmetic,
        _hardships,
        _gradients,
        _shapes,
        lambda e: broken_relations(e, ("strides", "far", "split", "flag")),
        _lost_nan,
        _unexplained,
    ]
    return [fault for detector in detectors for fault in detector(examination)]


def _deviation(examination: Examination, deviation: Deviation, remark: str) -> Fault:
    reader, witness, without = examination.reader, deviation.witness, deviation.without
    entry, _, kind, name, text = deviation.alternative
    before, after = (examination.op.model(witness.trial, r) for r in (without, deviation.reading))
    gaps = {
        output: np.nan_to_num(np.abs(before[output] - after[output]))
        for output, miss in reader.misses(witness, deviation.reading).items()
        if miss.excess <= 1 and output in before and before[output].shape == after[output].shape
    }
    shown = str(worst(examination.misses_of(witness)))
    if gaps and gaps[output := max(gaps, key=lambda output: gaps[output].max())].any():
        at = np.unravel_index(np.argmax(gaps[output]), gaps[output].shape)
        got, wanted = float(witness.results[output][at]), before[output][at]
        shown = f"{output}{list(map(int, at))} is {got:.5g}, not {wanted:.5g}"
    found = {**reader.reading, entry: deviation.alternative.value}

    def shown_by(outcome: Outcome) -> bool:
        lacking = outcome.results and reader.excess(outcome, {**found, entry: without[entry]}) > 2
        return bool(lacking) and reader.excess(outcome, found) <= 1

    evidence = f"{text}. On {witness.trial.name}, {shown}.{remark}"
    return Fault(part_of(kind), kind, name, evidence, witness.trial, shown_by)


def _deviations(examination: Examination) -> Iterator[Fault]:
    failing = [o for o in examination.ordinary() if o in examination.misses]
    doubt = ""
    if failing and sum(o in examination.wrong for o in failing) > len(failing) / 2:
        doubt = " Most random cases fail even so: there is more, or this is only part of the cause."
    for deviation in examination.reader.deviations:
        entry, value = deviation.alternative[:2]
        allowed = examination.op.conventions.get(entry, [None])
        declarable = value in allowed if allowed else not isinstance(value, str) and value > 0
        hint = f" If that is intended, declare conventions={{{entry!r}: {value!r}}}."
        yield _deviation(examination, deviation, doubt + hint * declarable)


def _local_deviations(examination: Examination) -> Iterator[Fault]:
    """One that only some cases show is a fault of its own if it fits every ordinary failure."""
    reader = examination.reader
    for deviation in reader.local:
        if deviation.witness not in examination.open:
            continue
        fitting = [o for o in examination.open if reader.excess(o, deviation.reading) <= 1]
        if fitting and set(examination.family("ordinary")) <= set(fitting):
            where = " and ".join(_rare_traits(examination, fitting))
            remark = f" Only {len(fitting)} cases show this{where and f', all with {where}'}."
            examination.settle([*fitting, *(o for o in examination.open if o.trial.cuts)])
            yield _deviation(examination, deviation, remark)


def _truncated(got: Array, truth: Array) -> bool:
    """Whether it nearly always has the value below, where rounding to nearest goes up."""
    if got is None or got.itemsize != 2 or got.shape != truth.shape:
        return False
    nearest = truth.astype(np.float32).astype(got.dtype)
    up = np.abs(nearest.astype(np.float64)) > np.abs(truth)
    below = nearest.view(np.uint16)[up] - 1
    return len(below) >= 64 and bool(np.mean(got.view(np.uint16)[up] == below) > 0.95)


def _truncation(examination: Examination) -> Iterator[Fault]:
    def outputs(outcome: Outcome) -> list[str]:
        truth = examination.op.reference(outcome.trial).truth
        return [name for name in truth if _truncated(outcome.results.get(name), truth[name])]

    for outcome in examination.judged:
        if outcome.trial.family in ("ordinary", "rounding") and (names := outputs(outcome)):
            text = (
                f"Results are cut toward zero, not rounded to nearest, so their errors add up. On "
                f"{outcome.trial.name}, {names[0]} has the value below wherever it should round up."
            )
            examination.settle(o for o in examination.open if examination.miss(o).excess < 2)
            trial = outcome.trial
            yield Fault(
                "accuracy", "rounding", "truncation", text, trial, lambda o: bool(outputs(o))
            )
            return


def _missing(examination: Examination) -> Iterator[Fault]:
    for flaw, kind, name, text in (
        ("missing", "flag", "result missing", "A result that was asked for does not come"),
        ("shape", "interface", "wrong shape", "A result has the wrong shape"),
    ):
        flawed = [
            o
            for o in examination.open
            if (miss := examination.miss(o)).flaw == flaw
            and not miss.output.startswith(GRADIENT)
            and o.trial.family not in examination.op.hardships
        ]
        if flawed:
            others = [o for o in examination.open if examination.miss(o).flaw == flaw]
            yield examination.fault(kind, name, text, list(dict.fromkeys(flawed + others)))


def _shapes_of(outcome: Outcome) -> list[tuple[int, ...]]:
    return [x.shape for x in outcome.trial.inputs.values() if isinstance(x, np.ndarray)]


def _stale_inputs(examination: Examination) -> Iterator[Fault]:
    """A case's results are those for some inputs of the first call that had its shapes."""
    for outcome in examination.family("ordinary")[:1]:
        trial, op = outcome.trial, examination.op
        alike = (o for o in examination.judged if o.trial.dtype == trial.dtype)
        first = next(o for o in alike if _shapes_of(o) == _shapes_of(outcome))
        if first in examination.wrong:
            return
        for names in (*((name,) for name in trial.inputs), op.read_only, tuple(trial.inputs)):
            old = {name: x for name, x in first.trial.inputs.items() if name in names}
            expected = op.model(
                replace(trial, inputs=trial.inputs | old), examination.reader.reading
            )
            misses = op.reference(trial).misses(
                outcome.results, examination.accepted(trial), expected
            )
            if misses and worst(misses).excess <= 1 < examination.miss(outcome).excess / 2:
                examination.settle(examination.open)
                text = (
                    f"The results of {trial.name} are those for the {', '.join(old)} of the "
                    f"earlier {first.trial.name}, as from a cache that goes by shape. No case "
                    "shows it alone."
                )
                yield Fault("health", "carry", "stale inputs", text, None)
                return


def _gain(examination: Examination) -> Iterator[Fault]:
    """Every result is the true one times a factor, which may be too near 1 for a probe to show."""
    op, failing = examination.op, [o for o in examination.open if not o.trial.backward]
    if len(failing) < 2 or examination.reader.deviations:
        return
    control = max(examination.ordinary() or failing, key=lambda o: o.trial.elements)
    truth = op.reference(control.trial).truth
    factors = {name: gain(control.results.get(name), x) or 1.0 for name, x in truth.items()}
    off = [
        f"{name} is {f:.4g} times the true one" for name, f in factors.items() if abs(f - 1) > 2**-9
    ]

    def fits(outcome: Outcome) -> bool:
        reference = op.reference(outcome.trial)
        expected = {name: x * factors.get(name, 1) for name, x in reference.truth.items()}
        tightest = op.classes(outcome.trial.dtype)[0]
        return worst(reference.misses(outcome.results, tightest, expected)).excess <= 1

    if off and fits(control) and len(fitting := list(filter(fits, failing))) > len(failing) / 2:
        examination.settle(examination.open)
        yield examination.fault("formula", "scale", f"On most cases, {' and '.join(off)}", fitting)


def _controls_pass(examination: Examination, outcome: Outcome) -> bool:
    """The controls are the ordinary cases of its shape and dtype, or else all that it builds on."""
    features = set(outcome.trial.features)
    ordinary = examination.ordinary(outcome.trial.dtype)
    controls = [o for o in ordinary if _shapes_of(o) == _shapes_of(outcome)] or [
        o for o in ordinary if features.issuperset(o.trial.features)
    ]
    return bool(controls) and not any(o in examination.wrong for o in controls)


def _hardships(examination: Examination) -> Iterator[Fault]:
    for family, label in examination.op.hardships.items():
        failing = examination.family(family)
        clear = [o for o in failing if examination.miss(o).excess > 2]
        if named := [o for o in clear if _controls_pass(examination, o)]:
            text = f"Ordinary cases pass, and it fails {label.text}"
            yield examination.fault(label.kind, label.name, text, [*dict.fromkeys(named + failing)])
            optional = set.intersection(*(set(o.trial.features) for o in named)) - {
                f for o in examination.ordinary() for f in o.trial.features
            }
            examination.settle(
                o
                for o in examination.open
                if optional & set(o.trial.features) or examination.op.touches(o.trial, family)
            )


def _narrow_arithmetic(examination: Examination) -> Iterator[Fault]:
    """Most ordinary cases are imprecise, and none is worse than some class allows."""
    classes = []
    failing = [o for o in examination.open if examination.tightest[o]]
    for dtype in dict.fromkeys(o.trial.dtype for o in failing):
        ordinary = examination.ordinary(dtype)
        loose = [o for o in ordinary if examination.tightest[o] != examination.op.classes(dtype)[0]]
        if len(loose) > len(ordinary) / 2 and examination.class_met(ordinary):
            met = examination.class_met(o for o in failing if o.trial.dtype == dtype)
            classes.append(f"{met} for {dtype} inputs")
    if classes:
        text = f"The errors are those of a looser class than the contract's: {', '.join(classes)}"
        yield examination.fault("narrow arithmetic", "precision class", text, failing)


def _gradients(examination: Examination) -> Iterator[Fault]:
    failing = [o for o in examination.open if o.trial.backward and examination.forward_is_right(o)]
    if not failing:
        return
    first = failing[0]
    wrong = [name for name, miss in examination.misses[first].items() if miss.excess > 1]
    reference = examination.op.reference(first.trial)
    factors = {name: gain(first.results.get(name), reference.truth[name]) for name in wrong}
    scaled = {name: factor * reference.truth[name] for name, factor in factors.items() if factor}
    misses = reference.misses(first.results, examination.accepted(first.trial), scaled)
    if all(o.trial.layout == "broadcast" for o in failing):
        name, text = "broadcast gradient", "Only a gradient of stride 0, as from a sum, goes wrong"
    elif not any(np.any(first.results.get(name, 0)) for name in wrong):
        name, text = "zero gradient", f"The forward pass is right, but {', '.join(wrong)} stays 0"
    elif len(scaled) == len(wrong) and worst(misses).excess <= 1:
        name = "scaled gradient"
        text = ", ".join(f"{n} is {factor:.4g} times the true one" for n, factor in factors.items())
    else:
        name, text = "wrong gradient", f"The forward pass is right, but not {', '.join(wrong)}"
    yield examination.fault("backward", name, text, failing, "accuracy")


def _common_traits(examination: Examination, outcomes: Sequence[Outcome]) -> list[Label]:
    traits = [list(examination.op.traits(o.trial)) for o in outcomes]
    return [trait for trait in traits[0] if all(trait in others for others in traits)]


def _rare_traits(examination: Examination, failing: Sequence[Outcome]) -> list[str]:
    """What these cases share, and few of those that pass."""
    op = examination.op
    passing = [
        o for o in examination.judged if o not in examination.wrong and o.trial.family != "nan"
    ]
    counts = Counter(trait for o in passing for trait in op.traits(o.trial))
    traits = sorted(_common_traits(examination, failing), key=lambda trait: counts[trait])
    rare = [trait.text for trait in traits[:1] if counts[trait] < len(passing) / 4]
    dtypes = {o.trial.dtype for o in failing}
    return [f"{dtypes.pop()} inputs", *rare] if len(dtypes) == 1 < len(op.contract.dtypes) else rare


def _shapes(examination: Examination) -> Iterator[Fault]:
    """A trait of the shape that every failing ordinary case has, and hardly any passing one."""
    op, failing = examination.op, examination.family("ordinary")
    dtypes = {o.trial.dtype for o in failing}
    passing = [
        o for o in examination.ordinary() if o not in examination.wrong and o.trial.dtype in dtypes
    ]
    if len(failing) < 2 or not (traits := _common_traits(examination, failing)):
        return
    counts = Counter(trait for o in passing for trait in op.traits(o.trial))
    trait = min(traits, key=lambda trait: counts[trait])
    if counts[trait] <= len(failing) // 4 and len(passing) - counts[trait] >= 2:
        others = [o for o in examination.open if trait in op.traits(o.trial) or o.trial.cuts]
        text = (
            f"Of the ordinary cases, {len(failing)} of the {len(failing) + counts[trait]} with "
            f"{trait.text} fail, and none of the other {len(passing) - counts[trait]}"
        )
        yield examination.fault(trait.kind, trait.name, text, [*dict.fromkeys(failing + others)])


def _lost_nan(examination: Examination) -> Iterator[Fault]:
    if failing := [o for o in examination.open if examination.miss(o).flaw == "NaN lost"]:
        text = "A NaN comes out as a number, as after a clamp or a rounding with no NaN guard"
        yield examination.fault("rounding", "NaN lost", text, failing)


def _unexplained(examination: Examination) -> Iterator[Fault]:
    failing = sorted(examination.open, key=lambda o: o.trial.family != "ordinary")
    fringe = len(failing) < len(examination.misses) / 4  # of a fault that has its name
    if not failing or (fringe and all(examination.miss(o).excess < 2 for o in failing)):
        return
    text = "No known fault accounts for this"
    outputs = {n for o in failing for n, miss in examination.misses[o].items() if miss.excess > 1}
    if len(outputs) == 1 < len(examination.op.outputs):
        text += f". Only {outputs.pop()} is wrong"
    if len(failing) > 1 and (rare := _rare_traits(examination, failing)):
        text += f". Every failing case has {' and '.join(rare)}"
    yield examination.fault("unexplained", "unexplained", text, failing)
