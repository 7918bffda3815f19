"""The flag by which every command takes the user's own cases."""

import argparse
import re
from collections.abc import Iterable
from pathlib import Path


def add_to(group: "argparse._ActionsContainer") -> None:
    group.add_argument(
        "--cases",
        type=Path,
        nargs="+",
        action="extend",
        metavar="PATH",
        help="case files of your own, or folders of them, as lastbit.capture writes them",
    )
    # The spelling that `check` and `cases export` were released with.
    group.add_argument("--case", type=Path, action="append", default=[], help=argparse.SUPPRESS)


def files_in(arguments: argparse.Namespace) -> list[Path]:
    paths = [*(arguments.cases or ()), *arguments.case]
    return list(dict.fromkeys(file for path in paths for file in _files(path)))


def _files(path: Path) -> Iterable[Path]:
    def layer_order(file: Path) -> list[str]:
        return [x.zfill(9) if x.isdecimal() else x for x in re.split(r"(\d+)", file.name)]

    if not path.is_dir():
        return [path]
    # macOS puts a hidden ._NAME beside each file that it copies to another system.
    if found := sorted(path.glob("[!.]*.safetensors"), key=layer_order):
        return found
    raise ValueError(f"--cases: got {path}, wanted a folder with .safetensors case files")
