"""What the user asks of a report. All of it is tried on a small scale before any study starts."""

import argparse
import functools
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from lastbit import cases
from lastbit._cli import case_flag, check
from lastbit._ops.tables.call import rope_frequencies
from lastbit.checker import _check
from lastbit.checker._kernel import ThisProcess
from lastbit.checker._loading import load
from lastbit.studies import _kernel, _plans
from lastbit.studies._cases import naming, try_out
from lastbit.studies._plans import Plan
from lastbit.studies._shared import inputs_of

OPS = ("rope", "gated_delta_rule", "tri_inverse")


@dataclass(frozen=True)
class Request:
    seed: int
    config: Path | None
    layer_type: str | None
    plans: list[Plan]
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

    by_op: dict[str, list[Path]] = {op: [] for op in OPS}
    files, named = case_flag.files_in(arguments), [*(arguments.cases or ()), *arguments.case]
    strays = {x for path in named if path.is_dir() for x in path.iterdir()} - {*files}
    skipped = dict.fromkeys(sorted(strays), "it is not named as a case file")
    for path in files:
        try:
            case = cases.load(path)
        except (ValueError, OSError) as error:
            if path in named:
                raise
            skipped[path] = str(error).removeprefix(f"{path}: ")
            continue
        if case.op not in OPS or case.notes.get("recipe", {}) is None:
            skipped[path] = "no study covers its op or its way of rotating"
            continue
        with naming(path):
            try_out(case.op, inputs_of(case.op, case), kernels.get(case.op))
        by_op[case.op].append(path)
        if case.op == "gated_delta_rule" and case.inputs["g"].ndim == 3:  # else it has no stages
            by_op["tri_inverse"].append(path)
    if arguments.no_survey and not (plans or kernels or any(by_op.values())):
        raise ValueError("--no-survey: got it alone, wanted a usable case, a --plan or a --kernel")
    return Request(
        arguments.seed, arguments.config, arguments.layer_type, plans, kernels, by_op, skipped
    )


def _plan(text: str) -> Plan:
    plan: dict[str, str | int] = {}
    for setting in filter(str.strip, text.split(",")):
        key, equals, value = map(str.strip, setting.partition("="))
        if not equals or key in plan:
            raise ValueError(f"--plan: got {text!r}, wanted KEY=VALUE,... with each key once")
        if key == "chunk_size" and not value.isdecimal():
            raise ValueError(f"chunk_size: got {value!r}, wanted a whole number")
        plan[key] = int(value) if key == "chunk_size" else value
    _plans.named((plan,))
    _plans.run(cases.gated_delta_rule(tokens=1), plan)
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
    keywords = {"count": 1} if op == "tri_inverse" else _kernel.fitting(op, kernel)
    _kernel.results(op, kernel, getattr(cases, op)(**keywords))
    return op, kernel
