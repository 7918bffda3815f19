"""One call of a kernel, and what came of it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields
from functools import cached_property
from typing import TypeAlias

import numpy as np

from lastbit._base.compare import compare
from lastbit._base.foreign import Fields, Keywords

Arrays: TypeAlias = Keywords
"""Inputs or results, by name."""

UPSTREAM = "upstream_"
"""An input so named is the gradient of an output, and asks for the results named `GRADIENT`."""
GRADIENT = "grad_"


@dataclass(frozen=True, eq=False)
class Trial:
    """A case, with its purpose and the way to hand it over.

    Its family is one of these. Stored cases of version 1 have more, which count as hard.

        ordinary  mild random values, at any shape
        hard      values that are hard in some way
        nan       a NaN that must reach the output
        again     a copy of its control, by which files can show a race
        user      the user's own tensors
    """

    name: str
    family: str
    dtype: str
    inputs: Arrays = field(repr=False)
    features: tuple[str, ...] = ()
    control: str = ""
    layout: str = "dense"
    cuts: tuple[int, ...] = ()
    """The tokens at which a new call takes over the state."""
    settings: Mapping[str, int | str] | None = None
    """If the op built it, the settings of its factors that are not the usual ones."""

    @property
    def backward(self) -> bool:
        return any(name.startswith(UPSTREAM) for name in self.inputs)

    @property
    def elements(self) -> int:
        return sum(x.size for x in self.inputs.values() if isinstance(x, np.ndarray))

    def notes(self) -> Keywords:
        """Everything but the inputs, for a case file."""
        return {f.name: getattr(self, f.name) for f in fields(self) if f.name != "inputs"}

    @classmethod
    def from_notes(cls, notes: Fields, inputs: Arrays) -> "Trial":
        tuples: Keywords = {name: tuple(notes[name]) for name in ("features", "cuts")}
        kept = {name: x for name, x in notes.items() if name != "region"}  # 0.1.0 wrote it
        return cls(inputs=inputs, **kept | tuples)


FATAL = ("crashes", "exits", "hangs", "device fault")
"""The problems that cost the kernel its process."""


@dataclass(eq=False)
class Outcome:
    trial: Trial
    results: Arrays = field(default_factory=dict)
    problem: str = ""
    """Why there are no results: "raises", "wrong return", "wrong shape", "unreadable output", one
    of `FATAL`, or "not run" after too many of those."""
    error: str = ""
    overwritten: tuple[str, ...] = ()
    overrun: tuple[str, ...] = ()
    """The inputs beside which memory was written."""
    accident: bool = False
    """It raised an error that nobody wrote in order to refuse a case, such as an IndexError."""
    unrepeatable: str = ""

    @cached_property
    def elements(self) -> int:
        return self.trial.elements + sum(x.size for x in self.results.values())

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
        if x.tobytes() != other.tobytes() and (first := (comparison := compare(other, x)).first):
            return (
                f"{comparison.differing} of {comparison.count} elements of {name} change, first "
                f"at {list(first.position)}, from {first.expected:.9g} to {first.actual:.9g}"
            )
    return ""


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
    precision: str = ""
    """The class that the case fails, if that is tighter than the contract's."""
