"""Ways to misread an input or miswrite an output. They are tried on every op."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import combinations
from typing import NamedTuple

import numpy as np

from lastbit._base.arrays import FLOAT_DTYPES, Array, numpy_dtype
from lastbit.checker._op import Op
from lastbit.checker._readings import Alternative, Fit, Reading
from lastbit.checker._trial import Arrays, Outcome, Trial


class Change(NamedTuple):
    """The value of a reading's entry for one of the op's suspects."""

    arrays: tuple[str, ...]
    how: str
    number: float = 0
    axis: str = ""
    """The letters of the axis along which it moves elements, if it does."""


class _Way(NamedTuple):
    """`name` and `text` have a place for the suspect, and `text` for a {number} or an {axis}."""

    name: str
    text: str
    apply: Callable[..., Array]


def _rounded(dtype: str, x: Array, _: float) -> Array:
    return x.astype(np.float32).astype(numpy_dtype(dtype)).astype(np.float64)


# Each takes the array and the change's number.
_POINTWISE = {
    "bfloat16": _Way("narrow {}", "{} is rounded to BF16", partial(_rounded, "bfloat16")),
    "float16": _Way("narrow {}", "{} is rounded to FP16", partial(_rounded, "float16")),
    "zero": _Way("{} ignored", "{} is taken as 0", lambda x, _: 0 * x),
    "one": _Way("{} ignored", "{} is taken as 1", lambda x, _: 0 * x + 1),
    "negated": _Way("{} form", "{} is negated", lambda x, _: -x),
    "complement": _Way("{} form", "{} is taken from 1", lambda x, _: 1 - x),
    "squared": _Way("{} form", "{} is squared, or applied twice", lambda x, _: x * x),
    "root": _Way("{} form", "The root of {} is used", lambda x, _: np.sqrt(np.abs(x))),
    "sigmoid": _Way("{} form", "{} goes through a sigmoid", lambda x, _: 1 / (1 + np.exp(-x))),
    "silu": _Way("{} form", "{} goes through SiLU", lambda x, _: x / (1 + np.exp(-x))),
    "exp": _Way("{} form", "{} goes through exp", lambda x, _: np.exp(x)),
    "minus exp": _Way("{} form", "{} goes through -exp", lambda x, _: -np.exp(x)),
    "softplus": _Way("{} form", "{} goes through -softplus", lambda x, _: -np.logaddexp(0, x)),
    "relu": _Way("{} form", "{} goes through relu", lambda x, _: np.maximum(x, 0)),
    "tanh": _Way("{} form", "{} goes through tanh", lambda x, _: np.tanh(x)),
    "absolute": _Way("{} form", "{} loses its sign", lambda x, _: np.abs(x)),
    "reciprocal": _Way("{} form", "The reciprocal of {} is used", lambda x, _: 1 / x),
    "plus one": _Way("{} form", "1 is added to {}", lambda x, _: x + 1),
    "minus one": _Way("{} form", "1 is taken from {}", lambda x, _: x - 1),
    "integer": _Way("{} form", "{} is cut to an integer", lambda x, _: np.trunc(x)),
    "transposed": _Way(
        "{} transposed", "{} has its last two axes swapped", lambda x, _: x.swapaxes(-1, -2)
    ),
}
_FITTED = {
    "factor": _Way("{} factor", "{} is multiplied by {number:.7g}", lambda x, f: x * f),
    "clamp": _Way("{} clamped", "{} is clamped to +-{number:.5g}", lambda x, c: x.clip(-c, c)),
    "raised": _Way("{} offset", "{number:.5g} is added to {}", lambda x, c: x + c),
    "lowered": _Way("{} offset", "{number:.5g} is taken from {}", lambda x, c: x - c),
    "away": _Way(
        "{} clamped",
        "{} is kept at least {number:.5g} away from 0",
        lambda x, c: np.copysign(np.maximum(np.abs(x), c), x),
    ),
}
# Each takes the indices along an axis and the change's number, and gives the indices to read. One
# outside the axis reads a zero.
_LATE = "Each {axis} takes the {} of the one before it"
_EARLY = "Each {axis} takes the {} of the one after it"
_MOVES = {
    "late": _Way("{} shifted", _LATE, lambda i, _: i - 1),
    "late, held": _Way("{} shifted", _LATE, lambda i, _: np.maximum(i - 1, 0)),
    "late, rolled": _Way("{} shifted", _LATE, lambda i, _: np.roll(i, 1)),
    "early": _Way("{} shifted", _EARLY, lambda i, _: i + 1),
    "early, held": _Way("{} shifted", _EARLY, lambda i, _: np.minimum(i + 1, i[-1])),
    "early, rolled": _Way("{} shifted", _EARLY, lambda i, _: np.roll(i, -1)),
    "first": _Way("{} index", "Every {axis} takes the {} of the first", lambda i, _: 0 * i),
    "last": _Way("{} index", "Every {axis} takes the {} of the last", lambda i, _: 0 * i + i[-1]),
    "reversed": _Way("{} index", "The {axis}s of {} are in reverse order", lambda i, _: i[::-1]),
    "halves": _Way(
        "{} index",
        "The halves of the {axis}s of {} are swapped",
        lambda i, _: np.roll(i, len(i) // 2),
    ),
    "neighbours": _Way("{} index", "Neighbouring {axis}s of {} are swapped", lambda i, _: i ^ 1),
    "evens first": _Way(
        "{} index",
        "The even {axis}s of {} come first, and then the odd ones",
        lambda i, _: np.argsort(i % 2, kind="stable"),
    ),
    "interleaved": _Way(
        "{} index",
        "The halves of the {axis}s of {} are interleaved",
        lambda i, _: np.argsort(np.argsort(i % 2, kind="stable")),
    ),
    "halved": _Way("{} index", "For {}, the {axis} index is halved", lambda i, _: i // 2),
    "first half": _Way(
        "{} index",
        "The first half of the {axis}s of {} serves for both halves",
        lambda i, _: i % max(len(i) // 2, 1),
    ),
}
_AT_AN_EDGE = {
    "wrapped": _Way("{} index", "For {}, the {axis} index wraps at {number}", lambda i, n: i % n),
    "stopped": _Way(
        "{} index",
        "For {}, the {axis} index stops short of {number}",
        lambda i, n: np.minimum(i, n - 1),
    ),
    "dropped": _Way(
        "{} index", "{} is 0 from {axis} {number} on", lambda i, n: np.where(i < n, i, -1)
    ),
}
_SWAPPED = _Way("{} index", "{} is indexed as if its head and token axes were swapped", np.copy)
_SUMMED = _Way("{} form", "The running sum of {} over the {axis}s is used", np.cumsum)
_WAYS = _POINTWISE | _FITTED | _MOVES | _AT_AN_EDGE | {"axes swapped": _SWAPPED, "summed": _SUMMED}
_AXES = {"t": "t", "h": "hg", "b": "b", "-": "-"}
_RARE = {"halves", "neighbours", "evens first", "interleaved", "halved", "first half"}
_RARE |= {"raised", "lowered"}
_EXCHANGE = "exchange"
"""The entry of a reading that names two inputs, or two outputs, which have changed places."""


def _changed(change: Change, x: Array, axes: str) -> Array:
    x, way = x.astype(np.float64), _WAYS[change.how]
    if not change.axis:
        return way.apply(x, change.number)
    found = [i for i, letter in enumerate(axes) if letter in change.axis]
    if way is _SWAPPED:
        return x.reshape(x.swapaxes(*found).shape).swapaxes(*found) if len(found) == 2 else x
    if not found:
        return x
    axis = found[-1] if change.axis == "-" else found[0]
    if way is _SUMMED:
        return way.apply(x, axis)
    length = x.shape[axis]
    indices = way.apply(np.arange(length), int(change.number))
    moved = x.take(indices, axis, mode="clip")
    np.moveaxis(moved, axis, 0)[(indices < 0) | (indices >= length)] = 0
    return moved


def expected_under(op: Op, trial: Trial, reading: Reading) -> Arrays:
    """The op's model, with the reading's changes; none if that makes no sense of the case."""

    def changed(arrays: Arrays) -> Arrays:
        arrays = dict(arrays)
        if isinstance(pair := reading.get(_EXCHANGE), tuple) and arrays.keys() >= set(pair):
            arrays |= {pair[0]: arrays[pair[1]], pair[1]: arrays[pair[0]]}
        for change in (value for value in reading.values() if isinstance(value, Change)):
            for name in change.arrays:
                if arrays.get(name) is not None:
                    arrays[name] = _changed(change, arrays[name], op.axes(name, trial.inputs))
        return arrays

    inputs = changed(trial.inputs)
    if any(np.shape(x) != np.shape(trial.inputs[name]) for name, x in inputs.items()):
        return {}
    return changed(op.model(replace(trial, inputs=inputs), reading))


def moves_tokens(reading: Reading) -> bool:
    return any(isinstance(value, Change) and "t" in value.axis for value in reading.values())


def _alternative(op: Op, noun: str, change: Change) -> Alternative:
    way, subject = _WAYS[change.how], " and ".join(change.arrays)
    kind, name = "formula", way.name.format(noun)
    if name.startswith("narrow"):
        kind = "narrow arithmetic"
    elif change.axis == "-":
        kind, name = "indexing", f"{noun} lanes"
    elif change.axis == "t":
        kind = "indexing" if name.endswith("index") else "formula"
        name = "long sequence" if change.how in _AT_AN_EDGE else name
    elif change.axis:
        kind, name = "indexing", "rows" if change.axis == "b" else "heads"
    axis = op.noun(change.axis[0]) if change.axis else ""
    text = way.text.format(subject, number=change.number, axis=axis)
    if len(change.arrays) > 1:
        text = text.replace(f"{subject} is", f"{subject} are").replace(" goes ", " go ")
    return Alternative(f"{noun} change", change, *op.renamed.get(name, (kind, name)), text)


def _suspects(op: Op, outcome: Outcome) -> Iterator[tuple[str, tuple[str, ...], Array]]:
    arrays = outcome.trial.inputs | outcome.results
    for noun, names in op.suspects.items():
        if all(arrays.get(name) is not None for name in names):
            yield noun, names, arrays[names[0]]


def at_edges(op: Op, outcome: Outcome, edges: Mapping[str, int]) -> Iterator[Alternative]:
    """For a failure that begins past these lengths of these axes."""
    for noun, names, _ in _suspects(op, outcome):
        for letter, edge in edges.items():
            if set(_AXES[letter]) & set(op.axes(names[0], outcome.trial.inputs)):
                for how in _AT_AN_EDGE:
                    yield _alternative(op, noun, Change(names, how, edge, _AXES[letter]))


def is_rare(candidate: Alternative | Fit) -> bool:
    """Whether one of `anywhere`'s is left until all the others have failed."""
    found = candidate.alternative(1) if isinstance(candidate, Fit) else candidate
    return isinstance(change := found.value, Change) and (change.how in _RARE or change.axis == "-")


def anywhere(op: Op, outcome: Outcome) -> Iterator[Alternative | Fit]:
    inputs, found = outcome.trial.inputs, []
    for noun, names, x in _suspects(op, outcome):
        axes = op.axes(names[0], inputs)
        changes = [Change(names, how) for how in _POINTWISE if how != "transposed" or x.ndim > 1]
        for letters in _AXES.values():
            if any(a in letters and n > 1 for a, n in zip(axes, x.shape, strict=False)):
                changes += [Change(names, how, 0, letters) for how in _MOVES]
        changes.append(Change(names, "axes swapped", 0, "hgt"))
        changes += [Change(names, "summed", 0, "t")] * (op.causal and "t" in axes)
        found += [(noun, change) for change in changes]
    # Of changes that fit alike, the first is taken, so the likelier ways go first.
    found.sort(key=lambda pair: list(_WAYS).index(pair[1].how))
    yield from _exchanges(inputs)
    yield from _exchanges(outcome.results)
    yield from (_alternative(op, noun, change) for noun, change in found)
    for noun, names, x in _suspects(op, outcome):
        sizes = np.abs(x.astype(np.float64))
        sizes = sizes[(sizes > 0) & np.isfinite(sizes)]
        if not sizes.size:
            continue
        starts: dict[str, Sequence[float]] = {
            "factor": (1.0,),
            **dict.fromkeys(("raised", "lowered"), (np.median(sizes) / 16,)),
            "clamp": np.quantile(sizes, (0.05, 0.3, 0.6, 0.9, 1)) * 0.99,
            "away": np.quantile(sizes, (0.02, 0.5, 1)) * 1.01,
        }
        for how in _FITTED:
            if how != "factor" or noun not in op.own_factors:
                yield Fit(partial(_fitted, op, noun, Change(names, how)), starts[how])


def _exchanges(arrays: Arrays) -> Iterator[Alternative]:
    floats = {n: x for n, x in arrays.items() if str(getattr(x, "dtype", "")) in FLOAT_DTYPES}
    for pair in combinations(floats, 2):
        if (x := floats[pair[0]]).shape == (y := floats[pair[1]]).shape and x.dtype == y.dtype:
            both = " and ".join(pair)
            yield Alternative(
                _EXCHANGE, pair, "formula", f"{both} swapped", f"{both} have changed places"
            )


def _fitted(op: Op, noun: str, change: Change, number: float) -> Alternative:
    return _alternative(op, noun, change._replace(number=number))
