"""Cases that come from outside the suite: the user's own, and stored ones."""

import os
import re
from collections.abc import Iterable, Mapping
from typing import TypeAlias

import numpy as np

from lastbit._base.arrays import is_tensor, to_numpy
from lastbit._base.foreign import Fields
from lastbit._evidence import case_file
from lastbit._evidence.case_file import Case, PathLike

from ._contract import PRECISIONS, one_of
from ._op import Op
from ._trial import Trial

Cases: TypeAlias = Iterable[PathLike | Case | Fields]

MAX_CASE_ELEMENTS = 2**28


def trial_in(case: Case, source: str) -> Trial:
    try:
        return Trial.from_notes(case.notes["trial"], case.inputs)
    except (KeyError, TypeError):
        raise ValueError(
            f"{source}: got a case with no trial, wanted one of the checker's"
        ) from None


def user_trials(op: Op, cases: Cases) -> list[Trial]:
    several = not isinstance(cases, str | os.PathLike | Case | Mapping)
    if several and not isinstance(cases, Iterable):
        raise TypeError(f"cases: got {type(cases).__name__}, wanted dicts, Cases or paths")
    trials = []
    for i, given in enumerate(cases if several else [cases]):
        case = case_file.load(given) if isinstance(given, str | os.PathLike) else given
        if isinstance(case, Case) and case.op != op.name:
            raise ValueError(f"cases[{i}]: got a case of {case.op}, wanted one of {op.name}")
        if not isinstance(case, Case | Mapping):
            raise TypeError(f"cases[{i}]: got {type(case).__name__}, wanted a dict, Case or path")
        label, inputs = (case.label, case.inputs) if isinstance(case, Case) else ("", case)
        name = "-".join(["user", str(i), *re.findall(r"[A-Za-z0-9]+", label[:60])])
        try:
            recipe = case_file.captured_recipe(case) if isinstance(case, Case) else None
            trials.append(_user_trial(op, name, inputs, recipe))
        except KeyError as error:
            raise ValueError(
                f"cases[{i}]: got no {error}, wanted all inputs of {op.name}"
            ) from None
        except (TypeError, ValueError) as error:
            raise ValueError(f"cases[{i}]: {error}") from None
    return trials


def _user_trial(op: Op, name: str, given: Fields, recipe: Fields | None) -> Trial:
    arrays = {n: to_numpy(x) for n, x in given.items() if is_tensor(x) or isinstance(x, np.ndarray)}
    sizes = [x.size for x in arrays.values()]
    if 0 in sizes or sum(sizes) > MAX_CASE_ELEMENTS:
        got = "an empty array" if 0 in sizes else f"{sum(sizes)} elements"
        raise ValueError(f"got {got}, wanted 1 to {MAX_CASE_ELEMENTS} elements")
    inputs = {**given, **arrays}
    inputs, dtype = op.adopt(inputs if recipe is None else op.from_model(inputs, recipe))
    trial = Trial(name, "user", one_of("dtype", dtype, PRECISIONS), inputs)
    op.reference(trial).truth  # noqa: B018 (the oracle checks the shapes)
    return trial
