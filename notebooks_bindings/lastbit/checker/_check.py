"""Checks a kernel that Python can call."""

import os
import re
import tempfile
import zlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal, TypeAlias, TypeVar

import numpy as np

from lastbit._base.arrays import DTypeLike, is_tensor, to_numpy
from lastbit._base.progress import Progress, reporting
from lastbit._evidence import case_file
from lastbit._evidence.case_file import Case, PathLike

from ._contract import EXACT_AS_FUNCTION, PRECISIONS, one_of
from ._examination import Examination
from ._invariance import invariance_of
from ._judge import judge
from ._kernel import DECLARATION, Function, Handling, Host, Kernel
from ._loading import Source, hosted, names_a_kernel
from ._op import Need, Op
from ._ops import OPS, op_for
from ._run import run
from ._shrink import shrink
from ._trial import Fault, Trial
from ._verdict import Finding, Verdict

Declared = TypeVar("Declared", bound=Function)
Cases: TypeAlias = Iterable[PathLike | Case | Mapping[str, Any]]
SaveTo: TypeAlias = PathLike | Literal[False] | None

MAX_CASE_ELEMENTS = 2**28
_DAY = 86400


def declare(op: str, **options: Any) -> Callable[[Declared], Declared]:
    """A decorator that keeps `check`'s options with a kernel, where the command line finds them."""
    op_for(op, {name: x for name, x in options.items() if name not in Handling._fields})

    def decorate(fn: Declared) -> Declared:
        setattr(fn, DECLARATION, (op, options))
        return fn

    return decorate


def check(
    op: str,
    fn: Source,
    *,
    dtypes: Sequence[DTypeLike] | DTypeLike = None,
    sizes: Sequence[int | tuple[int, int]] | int | None = None,
    heads: int | tuple[int, int] | None = None,
    max_tokens: int | None = None,
    token_multiple: int | None = None,
    device: Any = None,
    arrays: str | None = None,
    conventions: Mapping[str, Any] | None = None,
    supports: Sequence[str] | None = None,
    lacks: Sequence[str] | None = None,
    inplace: bool | None = None,
    precision: str | None = None,
    exact: bool | Source | None = None,
    cases: Cases = (),
    seed: int | None = None,
    save_to: SaveTo = None,
    progress: Progress = True,
    isolate: bool = False,
    timeout: float | None = None,
) -> Verdict:
    """Says whether a kernel is right and, if it is not, why. There is no tolerance to choose.

    Args:
        op, fn: The op's name, and the kernel, which is called as HF calls its own:

            "rope"              fn(q, k, cos, sin) -> (q, k)
            "rope_tables"       fn(config, position_ids) -> (cos, sin)
            "gated_delta_rule"  fn(q, k, v, g=, beta=, initial_state=, output_final_state=,
                                   use_qk_l2norm_in_kernel=) -> (out, state)
            "tri_inverse"       fn(l) -> inverse

            It may be named as `lastbit check` names it, such as "libmine.so:symbol", and then
            runs in a child process.
        dtypes: Those of the inputs. The first gets the whole suite, the others its hard cases.
        sizes: Head or matrix sizes. A pair is (K, V), or RoPE's (head size, rotary width).
        heads: The only head count that it takes. A pair is (value or query heads, key heads).
        max_tokens, token_multiple: The lengths that a GDN kernel takes. It is fed longer cases in
            pieces, and shorter ones padded with tokens that change nothing.
        device: A torch device; the CPU by default.
        arrays: "torch" or "numpy"; torch if it is installed.
        conventions: Where it differs from HF on purpose, such as {"pairing": "adjacent"}.
        supports: Optional features that it must have, such as "packing" or "gradients".
        lacks: Features not to try.
        inplace: It may overwrite its inputs.
        precision: The loosest class that passes: "float32", "float16" or "bfloat16".
        exact: True asks for eager's bits, a recipe's name for that recipe's, and another kernel,
            given as `fn` is, for that kernel's.
        cases: More cases: dicts of keywords, `Case`s or files from `lastbit.cases.save`, all in
            the declared conventions, or files from `lastbit.capture`, which are in their model's.
        seed: Picks the suite's random values.
        save_to: The folder for failing cases: a new temporary one by default, and none if False.
        progress: True shows a bar once a run is long, False shows nothing, and a function is called
            with the share done.
        isolate: Call the kernel in a child process, so that a crash, a hang or a CUDA fault is a
            finding and the check goes on.
        timeout: The seconds after which a call counts as a hang; 120 by default. It implies
            `isolate`.
    """
    options = {
        "dtypes": dtypes,
        "sizes": sizes,
        "heads": heads,
        "max_tokens": max_tokens,
        "token_multiple": token_multiple,
        "device": device,
        "arrays": arrays,
        "conventions": conventions,
        "supports": supports,
        "lacks": lacks,
        "inplace": inplace,
        "precision": precision,
        "exact": exact,
        "seed": seed,
        "timeout": timeout,
    }
    with ExitStack() as stack, np.errstate(all="ignore"):
        kernel, original = _kernels(stack, op, fn, options, isolate)
        trials = [*kernel.op.trials, *user_trials(kernel.op, cases)]
        return _run(kernel, original, trials, left_out(kernel.op), save_to, progress)


def replay(
    case: PathLike | Case,
    fn: Source,
    *,
    device: Any = None,
    arrays: str | None = None,
    isolate: bool = False,
    save_to: SaveTo = False,
    **contract: Any,
) -> Verdict:
    """Checks a kernel on one case alone. A finding's case brings the contract that it failed under,
    which `check`'s keywords amend."""
    if not isinstance(case, Case | str | os.PathLike):
        raise TypeError(f"case: got {type(case).__name__}, wanted a Case or a path")
    loaded = case if isinstance(case, Case) else case_file.load(case)
    given = {name: x for name, x in contract.items() if x is not None}
    options = loaded.notes.get("contract", {}) | given | {"device": device, "arrays": arrays}
    with ExitStack() as stack, np.errstate(all="ignore"):
        kernel, original = _kernels(stack, loaded.op, fn, options, isolate)
        if "trial" in loaded.notes:
            # Whatever the case needs is no longer optional.
            trial = replace(trial_in(loaded, str(case)), features=())
        else:
            (trial,) = user_trials(kernel.op, [loaded])
        return _run(kernel, original, [trial], {}, save_to, False)


def trial_in(case: Case, source: str) -> Trial:
    try:
        return Trial.from_notes(case.notes["trial"], case.inputs)
    except (KeyError, TypeError):
        raise ValueError(
            f"{source}: got a case with no trial, wanted one of the checker's"
        ) from None


def left_out(op: Op) -> dict[str, str]:
    """The features that no case of the suite tries, and why."""
    tried = {feature for trial in op.trials for feature in trial.features}
    reasons = {}
    for feature in op.features:
        if feature in op.contract.lacks:
            reasons[feature] = "declared as lacking"
        elif not op.tries(feature):
            reasons[feature] = "tried only if declared"
        elif feature in op.contract.supports and feature not in tried:
            raise ValueError(f"supports: got {feature!r}, wanted one that the other options allow")
        elif feature not in tried:
            reasons[feature] = "the other options leave no case"
    return reasons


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


def _user_trial(
    op: Op, name: str, given: Mapping[str, Any], recipe: Mapping[str, Any] | None
) -> Trial:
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


def kernel_in(host: Host, op: str, options: Mapping[str, Any]) -> Kernel:
    """The host's kernel under its declaration, as amended by `check`'s keywords."""
    _, _, declared_op, declared, sees_every_input = host.description
    if declared_op not in (None, op):
        raise ValueError(f"op: got {op!r}, wanted {declared_op!r}, as the kernel declares")
    merged = {**declared, **{name: x for name, x in options.items() if x is not None}}
    handling = Handling(*(merged.pop(name, None) for name in Handling._fields))
    timeout = handling.timeout
    if timeout is not None and not (isinstance(timeout, int | float) and 0 < timeout <= _DAY):
        raise ValueError(f"timeout: got {timeout!r}, wanted more than 0 and up to {_DAY} seconds")
    checked = op_for(op, merged)
    if not sees_every_input:
        optional = {f for f, need in checked.features.items() if need is not Need.REQUIRED}
        optional |= checked.features.keys() & {"model_layout"}
        lacks = optional.difference(checked.contract.supports).union(checked.contract.lacks)
        checked = op_for(op, merged | {"lacks": lacks})
    return Kernel(checked, host, handling)


def _kernels(
    stack: ExitStack, op: str, fn: Source, options: Mapping[str, Any], isolate: bool
) -> tuple[Kernel, Kernel | None]:
    """The kernel, and the original whose bits it must have. Their processes end with `stack`."""
    one_of("op", op, OPS)
    isolate = one_of("isolate", isolate, (True, False)) or options.get("timeout") is not None
    host = stack.enter_context(hosted("fn", fn, isolate=isolate))
    exact = options.get("exact")
    if not names_a_kernel(exact):
        return kernel_in(host, op, options), None
    kernel = kernel_in(host, op, {**options, "exact": EXACT_AS_FUNCTION})
    theirs = stack.enter_context(hosted("exact", exact, isolate=isolate))
    # It gets the same cases, on its own kind of arrays if it declares one.
    own = {n: x for n, x in theirs.description.declaration.items() if n in Handling._fields}
    handling = Handling(**own) if own.keys() & {"arrays", "device"} else kernel.handling
    return kernel, Kernel(kernel.op, theirs, handling)


class Saver:
    """Turns faults into findings, each with its case, shrunk if the kernel can be called."""

    def __init__(self, save_to: SaveTo, kernel: Kernel | None) -> None:
        if not (save_to is None or save_to is False or isinstance(save_to, str | os.PathLike)):
            raise TypeError(f"save_to: got {save_to!r}, wanted a folder, None or False")
        if save_to and Path(save_to).is_file():
            raise NotADirectoryError(f"save_to: got the file {save_to}, wanted a folder")
        self.save_to = save_to
        self.kernel = kernel

    def __call__(self, examination: Examination, fault: Fault) -> Finding:
        op, trial = examination.op, fault.trial
        finding = Finding(fault.part, fault.kind, fault.name, fault.evidence, None, None)
        if trial is None:
            return finding
        if self.kernel and fault.shown_by and len(examination.outcomes) > 1:
            trial = shrink(self.kernel, trial, fault.shown_by)
        contract = op.contract.options() | {"precision": examination.accepted(trial)}
        notes = {"trial": trial.notes(), "contract": contract}
        inputs = {n: x.copy() if isinstance(x, np.ndarray) else x for n, x in trial.inputs.items()}
        case = Case(op.name, f"{fault.kind}: {fault.name}", inputs, notes)
        if self.save_to is False:
            return replace(finding, case=case)
        self.save_to = self.save_to or tempfile.mkdtemp(prefix="lastbit-")
        # The digest keeps another kernel's or seed's case from taking this one's place.
        digest = zlib.crc32(repr((notes, fault.evidence)).encode())
        name = f"{op.name}-{fault.name.replace(' ', '-')}-{digest:08x}.safetensors"
        try:
            return replace(finding, case=case, path=case_file.write(Path(self.save_to, name), case))
        except OSError as error:  # the verdict is worth more than the file
            return replace(finding, case=case, evidence=f"{fault.evidence}\nNot saved: {error}")


def _run(
    kernel: Kernel,
    original: Kernel | None,
    trials: Sequence[Trial],
    untested: Mapping[str, str],
    save_to: SaveTo,
    progress: Progress,
) -> Verdict:
    saver = Saver(save_to, kernel)
    with reporting(progress, f"checking {kernel.name}", delay=1.0) as report:
        advance = report or (lambda _: None)
        outcomes, refused = run(kernel, trials, lambda done: advance(0.6 * done))
        verdict = judge(
            kernel.op,
            kernel.name,
            outcomes,
            {**refused, **untested},
            saver,
            lambda d: advance(0.6 + 0.3 * d),
            original,
        )
        if len(trials) > 1 and all(finding.part == "parity" for finding in verdict.findings):
            holds, notes = invariance_of(kernel, outcomes)
            verdict = replace(verdict, invariance=holds, notes=(*verdict.notes, *notes))
        advance(1.0)
    return verdict
