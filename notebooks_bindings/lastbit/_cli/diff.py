"""Finds the first layer, op, token and head at which two captures of the same tokens differ.

The exit code is 1 if they differ, and 0 if they do not.
"""

import argparse
from pathlib import Path

from lastbit._evidence.diff import diff_captures


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("first", type=Path, help="a folder that lastbit.capture wrote")
    parser.add_argument("second", type=Path, help="another")
    parser.add_argument(
        "--rows",
        type=int,
        nargs=2,
        metavar=("FIRST", "SECOND"),
        help="the row of each batch that holds the same tokens",
    )


def run(arguments: argparse.Namespace) -> int:
    rows = (arguments.rows[0], arguments.rows[1]) if arguments.rows else None
    parting = diff_captures(arguments.first, arguments.second, rows=rows)
    print(parting or "No bit differs in the layers and tokens that both captures have.")
    return 0 if parting is None else 1
