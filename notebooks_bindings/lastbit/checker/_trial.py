"""One call of a kernel, and what came of it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Any, TypeAlias

import numpy as np

from lastbit._base.arrays import Array
from lastbit._base.compare import compare

Arrays: TypeAlias = dict[str, Array]
"""Inputs or results, by name."""

Reading: TypeAlias = Mapping[str, Any]
"""One way to understand an op: a value for each convention, and for each known slip."""

UPSTREAM = "upstream_"
"""An input so named is the gradient of an output, and asks for the results named `GRADIENT`."""
GRADIENT = "grad_"


@dataclass(frozen=True, eq=False)
class Trial:
    """A case, with its purpose and the way to hand it over.

    The families that every op shares:

        probe     unit inputs that isolate one convention
        hint      inputs outside the op's domain: evidence for a convention, and never judged
        ordinary  mild random values, at many shapes
        nan       a NaN that must reach the output
        gradient  a backward pass
        user      the user's own tensors

    A family in `RELATIONS` must reproduce its control. Any other is hard in one way of the op's.
    """

    name: str
    family: str
    dtype: str
    inputs: Arrays = field(repr=False)
    features: tuple[str, ...] = ()
    control: str = ""
    region: Mapping[str, tuple[int, int]] = field(default_factory=dict)
    """The part of the control's results to reproduce: a range for some of the axes."""
    layout: str = "dense"
    cuts: tuple[int, ...] = ()
    """The tokens at which a new call takes over the state."""

    @property
    def backward(self) -> bool:
        return any(name.startswith(UPSTREAM) for name in self.inputs)

    @property
    def elements(self) -> int:
        return sum(x.size for x in self.inputs.values() if isinstance(x, np.ndarray))

    def notes(self) -> dict[str, Any]:
        """Everything but the inputs, for a case file."""
        return {f.name: getattr(self, f.name) for f in fields(self) if f.name != "inputs"}

    @classmethod
    def from_notes(cls, notes: Mapping[str, Any], inputs: Arrays) -> "Trial":
        tuples: dict[str, Any] = {name: tuple(notes[name]) for name in ("features", "cuts")}
        return cls(inputs=inputs, **{**notes, **tuples})


RELATIONS = ("causal", "rows", "heads", "strides", "far", "split", "flag", "again")
FATAL = ("crashes", "exits", "hangs", "device fault")
"""The problems that cost the kernel its process."""


@dataclass(eq=False)
class Outcome:
    trial: Trial
    results: Arrays = field(default_factory=dict)
    problem: str = ""
    """Why there are no results: "raises", "wrong return", "unreadable output", one of `FATAL`, or
    "not run" after too many of those."""
    error: str = ""
    overwritten: tuple[str, ...] = ()
    overrun: tuple[str, ...] = ()
    """The inputs beside which memory was written."""
    unrepeatable: str = ""

    @property
    def fatal(self) -> bool:
        return self.problem in FATAL

    @property
    def refused(self) -> bool:
        """Whether it could be the kernel's way to decline an optional feature."""
        return self.problem in ("raises", "wrong return")


def difference(results: Arrays, others: Arrays) -> str:
    """How the bits of two calls' results differ, if they do."""
    for name, x in results.items():
        other = others.get(name)
        if other is None or (x.shape, x.dtype) != (other.shape, other.dtype):
            return f"{name} changes its shape or dtype"
        if first := (comparison := compare(other, x)).first:
            return (
                f"{comparison.differing} of {comparison.count} elements of {name} change, first "
                f"at {list(first.position)}, from {first.expected:.9g} to {first.actual:.9g}"
            )
    return ""


def by_stem(outcomes: Sequence[Outcome]) -> dict[str, Outcome]:
    """Those with results, by their names less the dtype. The first dtype wins."""
    return {o.trial.name.rpartition("-")[0]: o for o in reversed(outcomes) if not o.problem}


@dataclass(frozen=True)
class Fault:
    """A finding before it is shrunk and saved."""

    part: str
    kind: str
    name: str
    evidence: str
    trial: Trial | None
    shown_by: Callable[[Outcome], bool] | None = None
    """Whether a smaller case still shows it. Without this the case stays as it is."""
