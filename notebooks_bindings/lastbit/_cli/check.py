"""Calls a kernel on seeded, hard cases, and says whether it is right and, if not, why."""

import argparse
from pathlib import Path

from lastbit._evidence import case_file
from lastbit.checker import adapters
from lastbit.checker._check import check, replay
from lastbit.checker._kernel import Description
from lastbit.checker._loading import child_for
from lastbit.checker._ops import OPS, told_by

from . import case_flag, verdict_flags


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "kernel",
        help="module:function, file.py:function, library.so:symbol, or one of "
        + ", ".join(adapters.__all__),
    )
    parser.add_argument(
        "--op", help=f"{verdict_flags.OP_HELP}; by default, told from the kernel's parameters"
    )
    parser.add_argument("--replay", type=Path, metavar="FILE", help="run one saved case alone")
    add = verdict_flags.add_contract(parser, calls=True).add_argument
    add("--device", help="a torch device (default: cpu)")
    add("--arrays", choices=("torch", "numpy"), help="the kind of array that it takes")
    add("--inplace", action="store_const", const=True, help="it may overwrite its inputs")
    add("--max-tokens", type=int, metavar="N", help="the longest GDN call that it takes")
    add("--token-multiple", type=int, metavar="N", help="what a GDN length must be a multiple of")
    add("--budget", type=float, metavar="SECONDS", help="go on with fresh random cases for so long")
    add("--timeout", type=float, metavar="SECONDS", help="when a call has hung (default: 120)")
    verdict_flags.add_output(parser)


def op_of(kernel: Description) -> str | None:
    """The op that a kernel declares, or else that its parameters or its name point to."""
    if kernel.op or kernel.parameters:
        return kernel.op or told_by(kernel.parameters)
    return max((op for op in OPS if kernel.name.endswith(op)), key=len, default=None)


def run(arguments: argparse.Namespace) -> int:
    cases = case_flag.files_in(arguments)
    if arguments.replay and cases:
        raise ValueError("--cases: got a file, wanted none beside --replay")
    if arguments.replay and arguments.budget is not None:
        raise ValueError("--budget: got a time, wanted none beside --replay")
    verdict_flags.prepare_output(arguments)
    names = ("device", "arrays", "inplace", "max_tokens", "token_multiple", "timeout")
    options = verdict_flags.contract_in(arguments) | {
        name: getattr(arguments, name) for name in names
    }
    case = arguments.replay and case_file.load(arguments.replay)
    op = verdict_flags.op_in(arguments.op)
    with child_for(arguments.kernel) as child:
        if case:
            # The case has a file already, so a failure is saved again only on request.
            save_to = arguments.save_to is not verdict_flags.FAILURES and arguments.save_to
            verdict = replay(case, child, op=op, save_to=save_to, **options)
        elif told := op or op_of(child.description):
            verdict = check(
                told,
                child,
                cases=cases,
                budget=arguments.budget,
                save_to=arguments.save_to,
                **options,
            )
        else:
            raise ValueError(f"--op: got none, wanted one of {', '.join(OPS)}")
    return verdict_flags.show(verdict, arguments)
