"""A user's own cases, opened one at a time, so that memory does not grow with their number."""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import TypeAlias

from lastbit._base.progress import Progress
from lastbit._base.tabular import Row
from lastbit._evidence.case_file import Case, PathLike, load

from ._shared import CaseLike, Inputs, inputs_of, steps

Cases: TypeAlias = Sequence[CaseLike | PathLike]


@contextmanager
def naming(name: object) -> Iterator[None]:
    """What goes wrong in the block names the case."""
    try:
        yield
    except (TypeError, ValueError) as error:
        raise ValueError(f"{name}: {error}") from error


def opened(cases: Cases, ops: tuple[str, ...], progress: Progress) -> Iterator[tuple[Row, Inputs]]:
    """Each case's number and name, and its inputs. A dict without `l` is of the last op."""
    if isinstance(cases, str) or not isinstance(cases, Sequence) or not cases:
        raise TypeError(f"cases: got {cases!r:.80}, wanted a list of cases or of their paths")
    for index, case in enumerate(steps(cases, progress, f"your {ops[0]} cases"), 1):
        name = f"case {index}"
        if isinstance(case, str | os.PathLike):
            name, case = os.path.basename(case), load(case)
        op = ops[0] if isinstance(case, Mapping) and "l" in case else ops[-1]
        if isinstance(case, Case):
            name, op = case.label or name, case.op if case.op in ops else op
        with naming(name):
            inputs = inputs_of(op, case)
        yield {"number": index, "case": name}, inputs


def files(cases: Cases) -> list[str]:
    return [str(x) for x in cases if isinstance(x, str | os.PathLike)]


def counted(cases: Cases, kind: str) -> str:
    return f"{len(cases):,} {kind} cases" if len(cases) > 1 else f"one {kind} case"
