"""What the studies share in measuring: inputs, names, rows and progress."""

import inspect
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple, TypeAlias, TypeVar

import numpy as np

from lastbit._base.arrays import Array, is_tensor, to_numpy
from lastbit._base.compare import compare
from lastbit._base.foreign import Fields, Foreign, Keywords
from lastbit._base.progress import Progress, reporting
from lastbit._base.tabular import Row
from lastbit._evidence.case_file import Case, captured_recipe, with_recipe

Inputs: TypeAlias = Keywords
CaseLike: TypeAlias = Case | Fields

KERNEL = "your kernel"


class Precision(NamedTuple):
    name: str
    bits: int
    """Significant bits."""


PRECISIONS = {
    "float32": Precision("FP32", 24),
    "tf32": Precision("TF32", 11),
    "float16": Precision("FP16", 11),
    "bfloat16": Precision("BF16", 8),
}

_Q_AND_K = {"q": "q", "k": "k"}
RESULTS = {
    "rope": _Q_AND_K,
    "tri_inverse": {"output": "l"},
    "causal_conv1d": {"channels": "x"},
    "gdn_gates": {"g": "a", "beta": "b"},
    "gated_rms_norm": {"output": "x"},
    "norm_rope": _Q_AND_K,
    "rope_positions": _Q_AND_K,
}
"""For each op but the rule, the names of its results, each with the input that has its shape."""
_ARRAYS = {op: [x for x in like.values() if x != "k"] for op, like in RESULTS.items()} | {
    "rope": ["q", "cos", "sin"],
    "gated_delta_rule": ["q", "k", "v", "g", "beta"],
}


def inputs_of(op: str, case: CaseLike) -> Inputs:
    """A user's case as keywords, with NumPy arrays."""
    if isinstance(case, Case):
        if case.op != op:
            raise ValueError(f"case: got one of {case.op}, wanted one of {op}")
        case = with_recipe(case.inputs, captured_recipe(case) or {})
    if not isinstance(case, Mapping):
        raise TypeError(f"case: got {type(case).__name__}, wanted a dict or a loaded case")
    inputs = {
        name: to_numpy(x) if is_tensor(x) or isinstance(x, np.ndarray) else x
        for name, x in case.items()
        if name != "output_final_state"
    }
    for name in _ARRAYS[op]:
        if not isinstance(x := inputs.get(name), np.ndarray):
            raise TypeError(f"case[{name!r}]: got {type(x).__name__}, wanted an array")
        if x.size == 0:
            raise ValueError(f"case[{name!r}]: got shape {list(x.shape)}, wanted some elements")
    return inputs


def shapes(inputs: Inputs) -> dict[str, str]:
    arrays = {name: x for name, x in inputs.items() if isinstance(x, np.ndarray)}
    return {name: f"{x.dtype} {list(x.shape)}" for name, x in arrays.items()}


def with_defaults(generate: Callable[..., Inputs], keywords: Inputs) -> Row:
    """All that decides a generator's case."""
    parameters = inspect.signature(generate).parameters.values()
    return {x.name: x.default for x in parameters if x.default is not x.empty} | keywords


def error(actual: Array, truth: Array) -> float:
    return compare(actual, truth).rel_l2_error


def head_errors(actual: Array, truth: Array, axis: int) -> list[float]:
    """The error of each head, where `axis` counts the heads."""
    heads = zip(np.moveaxis(to_numpy(actual), axis, 0), np.moveaxis(truth, axis, 0), strict=True)
    return [error(*pair) for pair in heads]


def ratio(x: float, to: float) -> float:
    return 1.0 if x == to else x / to if to else math.inf


def select(rows: Iterable[Row], **wanted: object) -> list[Row]:
    return [row for row in rows if all(row[name] == x for name, x in wanted.items())]


def distinct(rows: Iterable[Row], column: str) -> list[Foreign]:
    return list(dict.fromkeys(row[column] for row in rows))


def worst(rows: Iterable[Row], column: str) -> Row:
    return max(rows, key=lambda row: row[column])


def peaks(rows: list[Row], by: str, column: str) -> list[Row]:
    """The worst row for each value in the column `by`."""
    return [worst(select(rows, **{by: x}), column) for x in distinct(rows, by)]


Item = TypeVar("Item")


def steps(items: Sequence[Item], progress: Progress, label: str) -> Iterator[Item]:
    with reporting(progress, label) as report:
        for done, item in enumerate(items, 1):
            yield item
            if report:
                report(done / len(items))
