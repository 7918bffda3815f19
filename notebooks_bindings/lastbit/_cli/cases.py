"""Exports the checker's cases for a back end that Python cannot call, or verifies its outputs."""

import argparse
from pathlib import Path

from lastbit.checker._exchange import export_cases, verify_cases

from . import case_flag, verdict_flags


def add_arguments(parser: argparse.ArgumentParser) -> None:
    actions = parser.add_subparsers(dest="action", required=True, metavar="ACTION")
    export = actions.add_parser(
        "export", help="write the cases, with their answers", allow_abbrev=False
    )
    export.add_argument("op", help=verdict_flags.OP_HELP)
    export.add_argument("directory", type=Path, help="a new or empty folder")
    export.add_argument(
        "--stages", action="store_true", help="add the chunked rule's intermediates"
    )
    verdict_flags.add_contract(export, calls=False)
    verify = actions.add_parser(
        "verify", help="give the verdict on a back end's outputs", allow_abbrev=False
    )
    verify.add_argument("directory", type=Path, help="the exported cases")
    verify.add_argument("outputs", type=Path, help="CASE.safetensors or CASE.OUTPUT.npy files")
    verify.add_argument("--op", help="file.py:NAME, if the op is your own")
    verdict_flags.add_output(verify)


def run(arguments: argparse.Namespace) -> int:
    op = verdict_flags.op_in(arguments.op)
    if arguments.action == "verify":
        verdict_flags.prepare_output(arguments)
        verdict = verify_cases(
            arguments.directory, arguments.outputs, op=op, save_to=arguments.save_to
        )
        return verdict_flags.show(verdict, arguments)
    assert op is not None
    manifest = export_cases(
        op,
        arguments.directory,
        stages=arguments.stages,
        cases=case_flag.files_in(arguments),
        **verdict_flags.contract_in(arguments),
    )
    print(f"Wrote {manifest}")
    return 0
