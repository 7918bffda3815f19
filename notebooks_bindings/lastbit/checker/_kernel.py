"""Drives a kernel that Python can call."""

import importlib.util
import inspect
import warnings
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from typing import Any

import numpy as np

from lastbit._base.arrays import FLOAT_DTYPES, Array, to_numpy
from lastbit._base.profiles import ParityWarning

from . import _layouts
from ._contract import one_of
from ._op import Need, Op, WrongReturnError
from ._trial import GRADIENT, UPSTREAM, Arrays, Outcome, Trial, by_stem, difference

_MAX_ERROR_LENGTH = 300
_EXTRA_REPEATS = 6


def parameters_of(fn: Callable[..., Any]) -> list[str]:
    try:
        return list(inspect.signature(fn).parameters)
    except (TypeError, ValueError):  # a compiled function may have no signature
        return []


def _device(arrays: str | None, device: Any) -> str | None:
    """The torch device, or None for NumPy."""
    name = "cpu" if device is None else str(device)
    if arrays is None:
        arrays = "torch" if name != "cpu" or importlib.util.find_spec("torch") else "numpy"
    if one_of("arrays", arrays, ("torch", "numpy")) == "numpy":
        one_of("device", name, ["cpu"])
        return None
    import torch

    try:
        torch.zeros(1, device=name).cpu()
    except (RuntimeError, AssertionError, ImportError) as error:
        reason = str(error).splitlines()[0]
        raise ValueError(
            f"device: got {name!r}, wanted one that torch can use ({reason})"
        ) from None
    return name


def _copied(name: str, x: Any) -> Array:
    array = to_numpy(x) if hasattr(x, "shape") else None
    if array is None or array.dtype.name not in FLOAT_DTYPES:
        got = type(x).__name__ if array is None else array.dtype.name
        raise WrongReturnError(f"{name}: got {got}, wanted an array of floats")
    return array.copy()


class Kernel:
    def __init__(self, op: Op, fn: Callable[..., Any], arrays: str | None, device: Any) -> None:
        self.op = op
        self.fn = fn
        self.device = _device(arrays, device)

    def call(self, trial: Trial) -> Outcome:
        """One call. Whatever the kernel raises is part of the outcome."""
        outcome = Outcome(trial)
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore", ParityWarning)
                results = self._far(trial) if trial.layout == "far" else self._near(outcome)
            copies = {name: _copied(name, x) for name, x in results.items() if x is not None}
            outcome.results = self.op.tidy(trial, copies)
        except WrongReturnError as error:
            outcome.problem, outcome.error = "wrong return", str(error)
        except (Exception, SystemExit) as error:
            text = " ".join(f"{type(error).__name__}: {error}".split()).removesuffix(":")
            outcome.problem, outcome.error = "raises", text[:_MAX_ERROR_LENGTH]
        return outcome

    def repeat(self, outcome: Outcome, times: int) -> Outcome:
        for _ in range(0 if outcome.problem else times):
            again = self.call(outcome.trial)
            outcome.unrepeatable = again.error or difference(outcome.results, again.results)
            if outcome.unrepeatable:
                break
        return outcome

    def run(
        self, trials: Sequence[Trial], advance: Callable[[float], None]
    ) -> tuple[list[Outcome], dict[str, str]]:
        """The outcomes that count, and why each feature that went untested did."""
        untested = self._out_of_reach(trials)
        trials = [trial for trial in trials if untested.keys().isdisjoint(trial.features)]
        outcomes = []
        for i, trial in enumerate(trials):
            outcomes.append(self.call(trial))
            advance((i + 1) / (2 * len(trials)))
        outcomes = self._without_refusals(outcomes, untested)
        # Backwards, so that each case follows another one than before, and meets what that left.
        for i, outcome in enumerate(reversed(outcomes)):
            if outcome.trial.layout != "far":
                alone = len(trials) == 1
                many = alone or outcome.trial.family == "again"
                self.repeat(outcome, _EXTRA_REPEATS if many else 1)
            advance(0.5 + (i + 1) / (2 * len(outcomes)))
        return outcomes, untested

    def _near(self, outcome: Outcome) -> Arrays:
        trial = outcome.trial
        placed = {}
        for name, x in trial.inputs.items():
            if isinstance(x, np.ndarray):
                dense = trial.layout == "broadcast" and not name.startswith(UPSTREAM)
                placed[name] = _layouts.place(x, "dense" if dense else trial.layout, self.device)
        arguments = trial.inputs | {name: x.array for name, x in placed.items()}
        if trial.backward:
            results = self._with_gradients(arguments, trial)
        else:
            with self._no_gradients():
                results = self.op.invoke(self.fn, arguments, trial)
        changes = {name: x.changes() for name, x in placed.items()}
        outcome.overwritten = tuple(name for name, (inside, _) in changes.items() if inside)
        outcome.overrun = tuple(name for name, (_, outside) in changes.items() if outside)
        return results

    def _far(self, trial: Trial) -> Arrays:
        """The case as the last rows of a batch whose largest array passes 2^31 elements."""
        arrays = {name: x for name, x in trial.inputs.items() if isinstance(x, np.ndarray)}
        rows = -(-_layouts.FAR // max(x[0].size for x in arrays.values()))
        far = {name: _layouts.behind_zeros(x, rows, self.device) for name, x in arrays.items()}
        with self._no_gradients():
            results = self.op.invoke(self.fn, trial.inputs | far, trial)
        return {name: x if x is None else x[rows:] for name, x in results.items()}

    def _no_gradients(self) -> AbstractContextManager[Any]:
        if self.device is None:
            return nullcontext()
        import torch

        context: AbstractContextManager[Any] = torch.no_grad()
        return context

    def _with_gradients(self, arguments: Arrays, trial: Trial) -> Arrays:
        import torch

        upstream = {
            name.removeprefix(UPSTREAM): arguments.pop(name)
            for name in trial.inputs
            if name.startswith(UPSTREAM)
        }
        leaves = {
            name: arguments[name].detach().requires_grad_()
            for name in self.op.differentiable
            if arguments.get(name) is not None
        }
        with torch.enable_grad():
            # Clones, since autograd forbids an in-place kernel to write to a leaf.
            clones = {name: x.clone() for name, x in leaves.items()}
            results = self.op.invoke(self.fn, arguments | clones, trial)
            tracked = [name for name in upstream if getattr(results[name], "requires_grad", False)]
            if not tracked:
                raise WrongReturnError("the results carry no gradient")
            gradients = torch.autograd.grad(
                [results[name] for name in tracked],
                list(leaves.values()),
                [upstream[name].to(results[name].dtype) for name in tracked],
                allow_unused=True,
            )
        if gradients[0] is None:
            raise WrongReturnError(f"no gradient reaches {next(iter(leaves))}")
        return results | {GRADIENT + name: x for name, x in zip(leaves, gradients, strict=True)}

    def _out_of_reach(self, trials: Sequence[Trial]) -> dict[str, str]:
        """The features that there is no use in trying."""
        untested = {}
        if self.device is None and any(trial.backward for trial in trials):
            if self.op.requires("gradients"):
                raise ValueError("arrays: got 'numpy', wanted 'torch' for a kernel with gradients")
            untested["gradients"] = "they need torch tensors"
        for feature, keyword in self.op.keywords.items():
            first = next((trial for trial in trials if feature in trial.features), None)
            if first is None or self.op.requires(feature) or keyword in parameters_of(self.fn):
                continue
            # HF's own functions swallow any keyword. That is a refusal, and no claim to support it.
            without = {name: x for name, x in first.inputs.items() if name != keyword}
            results = self.call(first).results
            others = self.op.tidy(first, self.call(replace(first, inputs=without)).results)
            if results and not difference(results, others):
                untested[feature] = f"the kernel does not name {keyword}, and silently ignores it"
        return untested

    def _without_refusals(self, outcomes: list[Outcome], untested: dict[str, str]) -> list[Outcome]:
        declined = dict(self.op.declined(by_stem(outcomes)))
        declined = {f: why for f, why in declined.items() if not self.op.requires(f)}
        untested.update(declined)
        served = {(f, o.trial.dtype) for o in outcomes if not o.problem for f in o.trial.features}
        kept = []
        for outcome in outcomes:
            trial = outcome.trial
            if not declined.keys().isdisjoint(trial.features):
                continue
            optional = [f for f in trial.features if not self.op.requires(f)]
            excuses = [f for f in optional if (f, trial.dtype) not in served] or [
                f for f in optional if self.op.features[f] is Need.PIECEMEAL
            ]
            if not outcome.problem or not excuses or trial.family == "user":
                kept.append(outcome)
            elif untested.keys().isdisjoint(excuses) and any(o.results for o in outcomes):
                in_part = any(feature == excuses[0] for feature, _ in served)
                extent = "refused in part, first" if in_part else "refused"
                untested[excuses[0]] = f"{extent} on {trial.name}: {outcome.error}"
        return kept
