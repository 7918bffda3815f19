"""What `lastbit check` and `lastbit cases` share: the contract's flags and the verdict's output."""

import argparse
import contextlib
import json
import sys
from pathlib import Path

from lastbit._base.files import prepare_file, write_text
from lastbit._base.foreign import Foreign, Keywords
from lastbit.checker._contract import KEYWORDS, PRECISIONS
from lastbit.checker._loading import attribute
from lastbit.checker._op import Op
from lastbit.checker._ops import OPS, class_of
from lastbit.checker._verdict import Verdict

from . import case_flag

FAILURES = Path("lastbit-failures")
OP_HELP = f"{', '.join(OPS)}, or file.py:NAME for an op of your own"


def _words(text: str) -> list[str]:
    return text.replace(",", " ").split()


def _size(text: str) -> int | tuple[int, ...]:
    try:
        numbers = tuple(map(int, text.lower().split("x")))
    except ValueError:
        raise argparse.ArgumentTypeError(f"got {text!r}, wanted N or NxM") from None
    return numbers[0] if len(numbers) == 1 else numbers


def _sizes(text: str) -> list[int | tuple[int, ...]]:
    return [_size(word) for word in _words(text)]


def _convention(text: str) -> tuple[str, object]:
    name, equals, value = (part.strip() for part in text.partition("="))
    if not equals:
        raise argparse.ArgumentTypeError(f"got {text!r}, wanted NAME=VALUE")
    try:
        return name, json.loads(value.lower())
    except ValueError:
        return name, value


def op_in(text: str | None) -> type[Op] | None:
    """One of lastbit's ops, or the user's own, which is imported into this process."""
    if text is None:
        return None
    with contextlib.redirect_stdout(sys.stderr):  # what its module prints must not spoil the JSON
        found: Foreign = attribute("op", text) if ":" in text else text
    return class_of(found)


def add_contract(parser: argparse.ArgumentParser, *, calls: bool) -> "argparse._ArgumentGroup":
    """`calls` is for a command that can call a kernel."""
    group = parser.add_argument_group("what the kernel supports, and what is asked of it")
    add = group.add_argument
    add("--dtypes", type=_words, action="extend", metavar="A,B", help="the inputs' dtypes")
    add("--sizes", type=_sizes, action="extend", metavar="N,NxM", help="head or matrix sizes")
    add("--heads", type=_size, metavar="N[xM]", help="its only head count, x that of the keys")
    add(
        "--convention",
        type=_convention,
        action="append",
        metavar="NAME=VALUE",
        help="where it differs from HF on purpose, as in pairing=adjacent; it may be repeated",
    )
    add("--supports", type=_words, action="extend", metavar="A,B", help="features it must have")
    add("--lacks", type=_words, action="extend", metavar="A,B", help="features not to try")
    add("--precision", choices=PRECISIONS, help="the loosest precision class that passes")
    bits = group.add_mutually_exclusive_group().add_argument
    bits("--exact", action="store_const", const=True, help="ask for eager's bits")
    bits("--recipe", dest="exact", metavar="NAME", help="ask for this recipe's bits")
    if calls:
        bits("--exact-as", dest="exact", metavar="KERNEL", help="ask for this other kernel's bits")
    case_flag.add_to(group)
    add(
        "--like",
        "--config",  # as `lastbit report` spells it
        type=Path,
        metavar="PATH",
        help="a model's config.json, which gives the sizes, the heads and the dtype",
    )
    add("--quick", action="store_const", const=True, help="leave out large and crossed cases")
    add("--seed", type=int, metavar="N", help="picks the suite's random values (default: 0)")
    return group


def contract_in(arguments: argparse.Namespace) -> Keywords:
    given = {name: x for name, x in vars(arguments).items() if name in KEYWORDS}
    return given | {"conventions": arguments.convention and dict(arguments.convention)}


def add_output(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", metavar="FILE", help="write the verdict as JSON; - prints it")
    parser.add_argument(
        "--save-to",
        type=Path,
        default=FAILURES,
        metavar="DIR",
        help="where failing cases go (default: %(default)s)",
    )
    parser.epilog = "Exit code: 0 passed, 1 failed, 2 bad usage, 3 undecided."


def prepare_output(arguments: argparse.Namespace) -> None:
    """Finds out now, and not after the check, that the JSON cannot be written."""
    if arguments.json not in (None, "-"):
        prepare_file("--json", Path(arguments.json))


def show(verdict: Verdict, arguments: argparse.Namespace) -> int:
    print(verdict.to_json() if arguments.json == "-" else verdict)
    if arguments.json not in (None, "-"):
        write_text(Path(arguments.json), verdict.to_json() + "\n")
    return verdict.exit_code
