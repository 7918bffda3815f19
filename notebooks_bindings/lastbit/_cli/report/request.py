"""What the user asks of a report. All of it is tried on a small scale before any study starts."""

import argparse
import functools
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from lastbit import cases
from lastbit._cli import case_flag, check
from lastbit._evidence.runs import RESULTS
from lastbit._ops.tables.call import rope_frequencies
from lastbit.checker import _check
from lastbit.checker._kernel import ThisProcess
from lastbit.checker._loading import load
from lastbit.studies import _inverse_cases, _kernel, _layer, _plans, _rule_cases
from lastbit.studies._cases import naming
from lastbit.studies._plans import Plan
from lastbit.studies._shared import Inputs, inputs_of

RULE, INVERSE = "gated_delta_rule", "tri_inverse"
OPS = (RULE, *_layer.TITLES, INVERSE)
SURVEYED = ("rope", RULE, INVERSE)  # the ops whose kernels the survey draws


@dataclass(frozen=True)
class Request:
    seed: int
    config: Path | None
    layer_type: str | None
    plans: list[Plan]
    gradients: bool
    kernels: dict[str, Callable[..., object]]
    cases: dict[str, list[Path]]
    """By the op that they serve: a GDN case also holds matrices to invert."""
    skipped: dict[Path, str]
    """Files that no study can take, and why."""


def read(arguments: argparse.Namespace) -> Request:
    cases.random((), seed=arguments.seed)
    if arguments.config is not None:
        rope_frequencies(arguments.config, layer_type=arguments.layer_type)
    elif arguments.layer_type is not None:
        raise ValueError("--config: got none, wanted one beside --layer-type")
    if arguments.device is not None and not arguments.kernel:
        raise ValueError("--kernel: got none, wanted one beside --device")
    plans = list(map(_plan, arguments.plan or ()))

    kernels = {}
    for text in arguments.kernel or ():
        op, kernel = _kernel_in(text, arguments.device)
        if op in kernels:
            raise ValueError(f"--kernel: got two for {op}, wanted one for each op")
        kernels[op] = kernel

    asked = Request(
        arguments.seed,
        arguments.config,
        arguments.layer_type,
        plans,
        arguments.gradients,
        kernels,
        {op: [] for op in OPS},
        {},
    )
    _sort_files(arguments, asked)
    for op, kernel in kernels.items():
        if not asked.cases[op] or (op in SURVEYED and not arguments.no_survey):
            _try_on_generated(op, kernel)
    if arguments.no_survey and not (plans or kernels or any(asked.cases.values())):
        raise ValueError("--no-survey: got it alone, wanted --cases, a --plan or a --kernel")
    if asked.gradients and not (plans or RULE in kernels or asked.cases[RULE]):
        raise ValueError("--gradients: got it alone, wanted a GDN case, plan or kernel beside it")
    return asked


def _try_out(op: str, inputs: Inputs, asked: Request | None = None) -> None:
    """Raises at once what the case's study would raise, with what was `asked` or with nothing."""
    kernel = asked.kernels.get(op) if asked else None
    if op == RULE:
        _rule_cases.try_out(
            inputs, asked.plans if asked else [], kernel, bool(asked and asked.gradients)
        )
    elif op == INVERSE:
        _inverse_cases.try_out(inputs, kernel)
    else:
        _layer.try_out(op, inputs, kernel)


def _sort_files(arguments: argparse.Namespace, asked: Request) -> None:
    """Enters each file under its op, or as skipped. A bad file that was named itself is an error,
    and so is a good case on which a plan or a kernel cannot run."""
    files, named = case_flag.files_in(arguments), [*(arguments.cases or ()), *arguments.case]
    for path in sorted(
        {x for folder in named if folder.is_dir() for x in folder.iterdir()} - {*files}
    ):
        if not (path.is_dir() and (path.name == RESULTS or path in named)):
            asked.skipped[path] = "it is a folder" if path.is_dir() else "it is not named as a case"
    for path in files:
        try:
            case = cases.load(path)
            if case.op not in OPS or case.notes.get("recipe", {}) is None:
                reason = (
                    "no recipe matches its model" if case.op in OPS else "no study covers its op"
                )
                asked.skipped[path] = reason
                continue
            with naming(path):
                _try_out(case.op, inputs := inputs_of(case.op, case))
        except (ValueError, OSError) as error:
            if path in named:
                raise
            asked.skipped[path] = str(error).removeprefix(f"{path}: ")
            continue
        if case.op == RULE or case.op in asked.kernels:
            with naming(path):
                _try_out(case.op, inputs, asked)
        asked.cases[case.op].append(path)
        if case.op == RULE and inputs["g"].ndim == 3:  # else it has no stages
            asked.cases[INVERSE].append(path)
    if files and not any(asked.cases.values()):
        first = f"{files[0]}: {asked.skipped[files[0]]}"
        raise ValueError(f"--cases: got no usable case, wanted one at least ({first})")


def _plan(text: str) -> Plan:
    plan: dict[str, str | int] = {}
    for setting in filter(str.strip, text.split(",")):
        key, equals, value = map(str.strip, setting.partition("="))
        if not equals or key in plan:
            raise ValueError(f"--plan: got {text!r}, wanted KEY=VALUE,... with each key once")
        if key == "chunk_size" and not value.isdecimal():
            raise ValueError(f"chunk_size: got {value!r}, wanted a whole number")
        plan[key] = int(value) if key == "chunk_size" else value
    _plans.check(plan)
    return plan


def _kernel_in(text: str, device: str | None) -> tuple[str, Callable[..., object]]:
    op, _, source = text.partition("=")
    kernel = load(source if op in OPS else text)
    description = ThisProcess(kernel).description
    op = op if op in OPS else check.op_of(description) or ""
    if op not in OPS:
        raise ValueError(f"--kernel: got {text!r}, wanted OP={text}, with one of {', '.join(OPS)}")
    if device is not None:
        options = {**description.declaration, "device": device}
        kernel = _check.declare(op, **options)(functools.partial(kernel))
    return op, kernel


def _try_on_generated(op: str, kernel: Callable[..., object]) -> None:
    _kernel.require_usual(op, kernel)
    if op == INVERSE:
        inputs = cases.tri_inverse(count=1)
    elif op in SURVEYED:
        inputs = getattr(cases, op)(**_kernel.fitting(op, kernel))
    else:
        inputs = _kernel.usual_case(op, kernel, 0)
    _kernel.results(op, kernel, inputs)
